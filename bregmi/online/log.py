"""The measurements so far, in buffers of fixed size so that a new round compiles nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel
from bregmi.core import checks
from bregmi.core.numerics import compiled
from bregmi.core.pytree import Pytree
from bregmi.online.rounds import Rounds


class Log(Pytree):
    """The first `count` rows of `channel` gave `y`. The others are zero, with likelihood 1."""

    channel: Channel
    y: Array
    count: Array


def empty_log(like: Channel, dtype: Any, capacity: int) -> Log:
    """Room for `capacity` rows of a channel `like` this one, whose measurements are of `dtype`."""
    channel = like.blank(capacity, dtype) or Rounds.empty(like, capacity)
    return jax.device_put(Log(channel, np.zeros(capacity, dtype), np.int32(0)))  # type: ignore[arg-type]


def check_log(log: Log, like: Channel) -> None:
    """Raise unless rounds `like` this one can be added to `log`."""
    if not isinstance(log, Log):
        raise ValueError(f"log must come from an experiment, but is a {type(log).__name__}")
    blank = like.blank(1, log.y.dtype)
    if type(log.channel) is not (Rounds if blank is None else type(blank)):
        raise ValueError("log must come from an experiment on the same kind of channel")
    rows = len(log.channel.phi)
    checks.check_shape("the rows in log", log.channel.phi, (None, like.phi.shape[1]))
    settings = [] if blank is None else jax.tree.leaves(log.channel)
    if log.count.shape or any(leaf.shape[:1] != (rows,) for leaf in [*settings, log.y]):
        raise ValueError("log must have one measurement and one noise level for each row")
    log.channel.as_measurements(log.y)
    checks.require("count", log.count, lambda c: np.isin(c, range(rows + 1)), f"be 0 to {rows}")


@compiled()
def append(log: Log, channel: Channel, y: Array) -> Log:
    """`log` with more rows. If they do not fit, its measurements become NaN."""
    count = log.count + len(y)
    longer = jax.lax.dynamic_update_slice(log.y, y.astype(log.y.dtype), (log.count,))
    longer = jnp.where(count <= len(log.y), longer, jnp.nan)
    return Log(log.channel.with_rows(log.count, channel), longer, count)


@compiled("capacity")
def enlarged(log: Log, capacity: int) -> Log:
    y = jnp.pad(log.y, (0, capacity - len(log.y)))
    return Log(log.channel.padded(capacity, y.dtype), y, log.count)
