"""The geometry of the graph of information over Φ (Wang et al., Theorem 9, corrected)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel, check_problem, raise_if_nan
from bregmi.core import checks
from bregmi.core.numerics import compiled
from bregmi.core.pytree import as_argument, unchecked_replace
from bregmi.inference import mutual_information
from bregmi.priors import Prior

MAX_ENTRIES = 16384


def information_metric(
    key: Array,
    channel: Channel,
    prior: Prior,
    *,
    target: str = "signal",
    num_samples: int = 16384,
    method: str = "auto",
) -> Array:
    """I + g gᵀ, the metric that makes Φ ↦ (Φ, information) an isometry; g is the gradient in Φ.

    Its coordinates are `phi.ravel()`; for a complex Φ, the real parts and then the imaginary ones.
    """
    check_problem(channel, prior)
    checks.as_count("the number of entries of phi", channel.phi.size, high=MAX_ENTRIES)
    metric = _metric(checks.as_key(key), channel, prior, target, num_samples, method)
    raise_if_nan(metric, channel)
    return metric


@compiled("target", "count", "method")
def _metric(
    key: Array, channel: Channel, prior: Prior, target: str, count: int, method: str
) -> Array:
    def information(phi: Array) -> Array:
        moved = unchecked_replace(channel, phi=phi)
        return mutual_information(
            key, moved, prior, target=target, num_samples=count, method=method
        )

    slope = jax.grad(information)(channel.phi).ravel()
    if jnp.iscomplexobj(slope):
        slope = jnp.concatenate([slope.real, -slope.imag])
    return jnp.eye(len(slope), dtype=slope.dtype) + jnp.outer(slope, slope)


def curve_length(
    key: Array,
    curve: Callable[[Array], Channel],
    prior: Prior,
    *,
    target: str = "signal",
    num_points: int = 32,
    num_samples: int = 65536,
    method: str = "auto",
) -> Array:
    """The length of t ↦ (Φ, information) for the channels `curve(t)`, from t = 0 to 1.

    This is the length of Φ's own path in `information_metric`, which is never formed.

    Args:
        curve: a smooth JAX function from a scalar to a channel.
        num_points: Gauss–Legendre nodes along the curve.
        num_samples: draws in total, shared among the nodes.
    """
    if not callable(curve):
        raise ValueError(
            f"curve must be a function from t to a channel, not {type(curve).__name__}"
        )
    points = checks.as_count("num_points", num_points, high=1024)
    count = -(-checks.as_count("num_samples", num_samples) // points)
    length = _length(checks.as_key(key), as_argument(curve), prior, target, points, count, method)
    checks.require("curve", length, np.isfinite, "give a valid channel at every t from 0 to 1")
    return length


@compiled("target", "points", "count", "method")
def _length(
    key: Array,
    curve: Callable[[Array], Channel],
    prior: Prior,
    target: str,
    points: int,
    count: int,
    method: str,
) -> Array:
    def speed(node: tuple[Array, Array]) -> Array:
        t, node_key = node

        def on_graph(t: Array) -> tuple[Array, Array]:
            channel = curve(t)
            value = mutual_information(
                node_key, channel, prior, target=target, num_samples=count, method=method
            )
            return channel.phi, value

        motion, rise = jax.jvp(on_graph, (t,), (jnp.ones_like(t),))[1]
        return jnp.hypot(jnp.linalg.norm(motion), rise)

    nodes, weights = np.polynomial.legendre.leggauss(points)
    speeds = jax.lax.map(speed, (jnp.asarray((nodes + 1) / 2), jax.random.split(key, points)))
    return speeds @ (weights / 2).astype(speeds.dtype)
