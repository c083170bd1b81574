"""The measurements so far, in buffers of fixed size so that a new round compiles nothing."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel, GaussianChannel, PoissonChannel
from bregmi.core import checks
from bregmi.core.numerics import compiled
from bregmi.core.pytree import Pytree, assemble, unchecked_replace


class Log(Pytree):
    """The first `count` rows of `channel` gave `y`. The others are zero, with likelihood 1."""

    channel: Channel
    y: Array
    count: Array


def empty_log(like: Channel, dtype: Any, capacity: int) -> Log:
    """Room for `capacity` rows of a channel `like` this one, whose measurements are of `dtype`."""
    phi, zeros = np.zeros((capacity, like.phi.shape[1]), like.phi.dtype), np.zeros(capacity, dtype)
    channel: Channel
    if isinstance(like, PoissonChannel):
        channel = assemble(PoissonChannel, phi=phi, dark_current=zeros)
    else:
        # The variance whose density at zero is 1, which leaves the evidence as it is.
        variance = 1 / math.pi if zeros.dtype.kind == "c" else 0.5 / math.pi
        noise = {"noise_cov": np.diag(zeros + variance), "noise_mean": zeros, "input_noise": None}
        channel = assemble(GaussianChannel, phi=phi, **noise)
    return jax.device_put(Log(channel, zeros, np.int32(0)))  # type: ignore[arg-type]


def check_log(log: Log) -> None:
    rows = len(log.channel.phi)
    if log.count.shape or any(
        leaf.shape[:1] != (rows,) for leaf in jax.tree.leaves((log.channel, log.y))
    ):
        raise ValueError("log must have one measurement and one noise level for each row")
    log.channel.as_measurements(log.y)
    checks.require("count", log.count, lambda c: np.isin(c, range(rows + 1)), f"be 0 to {rows}")


@compiled()
def append(log: Log, channel: Channel, y: Array) -> Log:
    """`log` with more rows. If they do not fit, its measurements become NaN."""
    rows = len(y)

    def put(name: str, block: Array) -> Array:
        buffer = log.y if name == "y" else getattr(log.channel, name)
        block = jnp.broadcast_to(block, (rows,)) if buffer.ndim == 1 else block
        column = log.count if name == "noise_cov" else jnp.zeros_like(log.count)
        corner = (log.count, column)[: buffer.ndim]
        return jax.lax.dynamic_update_slice(buffer, block.astype(buffer.dtype), corner)

    blocks = {"phi": channel.phi}
    if isinstance(channel, GaussianChannel):
        blocks |= {"noise_cov": channel.noise_matrix, "noise_mean": channel.noise_mean}
    elif isinstance(channel, PoissonChannel):
        blocks |= {"dark_current": channel.dark_current}
    longer = unchecked_replace(log.channel, **{name: put(name, b) for name, b in blocks.items()})
    count = log.count + rows
    return Log(longer, jnp.where(count <= len(log.y), put("y", y), jnp.nan), count)


def used_rows(log: Log) -> tuple[Channel, np.ndarray]:
    """The channel and measurements of a concrete `log`, on the host and without unused rows."""
    channel, y, count = jax.device_get((log.channel, log.y, log.count))
    trimmed = jax.tree.map(lambda leaf: leaf[:count], channel)
    if isinstance(channel, GaussianChannel):
        trimmed = unchecked_replace(trimmed, noise_cov=channel.noise_cov[:count, :count])
    return trimmed, y[:count]
