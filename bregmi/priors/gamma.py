"""Gamma variables on a grid: quadrature nodes, and quantiles differentiable in the shape."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import log1p_minus
from bregmi.priors.quantiles import look_up, tabulate

_CELLS, _REACH = 1024, 6


def log_nodes(shape: Array, spread: Array, count: int) -> tuple[Array, Array]:
    """Offsets δ of log g from a peak of width `spread`, and their spacings, both (..., count).

    The density of log g falls only as exp(shape δ) to the left, so the nodes widen on that side.
    """
    shape, spread = (jax.lax.stop_gradient(each)[..., None] for each in (shape, spread))
    # A narrow peak stands so far above that tail that the tail can be dropped.
    reach = jnp.where(spread < 0.02, 4, jnp.maximum(20 / (shape * spread), 4))
    first = -3 - jnp.log(reach)
    step = (_REACH - first) / count
    v = first + (jnp.arange(count, dtype=spread.dtype) + 0.5) * step
    stretch = jnp.exp(-3 - v)
    return spread * (v - stretch), spread * step * (1 + stretch)


def log_density_change(shape: Array, peak: Array, offsets: Array) -> Array:
    """The log-density of log g, for g ~ Gamma(shape, 1), at `peak` exp(δ) less that at `peak`."""
    return peak * log1p_minus(jnp.expm1(offsets), offsets) + (shape - peak) * offsets


def _cells(shape: Array, count: int) -> tuple[Array, Array, Array]:
    """Fine cells in log g, g ~ Gamma(`shape`, 1): offsets from log(shape + 1), widths, masses."""
    peak = jax.lax.stop_gradient(shape + 1)
    offsets, spacings = log_nodes(shape, jax.lax.rsqrt(peak), count)
    logs = log_density_change(shape[..., None], peak[..., None], offsets)
    return offsets, spacings, jax.nn.softmax(logs + jnp.log(spacings))


def gamma_quantile(shape: Array) -> Callable[[Array, Array], Array]:
    """A function from indices into `shape` and levels to g. It has no derivative, but is lean."""
    offsets, spacings, masses = _cells(shape, _CELLS // 4)
    edges = jnp.cumsum(masses, -1)
    cells = jnp.stack([offsets, spacings, masses, edges], -1)

    def quantile(index: Array, u: Array) -> Array:
        level = u * edges[index, -1]
        cell = (level[:, None] > edges[index, :-1]).sum(-1)
        offset, spacing, mass, edge = cells[index, cell].T
        within = jnp.clip((edge - level) / jnp.maximum(mass, 1e-30), 0, 1)
        return (shape[index] + 1) * jnp.exp(jnp.maximum(offset + (0.5 - within) * spacing, -40))

    return quantile


def quantile_table(shape: Array) -> Array:
    """log g at evenly spaced normal scores, (..., knots), for g ~ Gamma(`shape`, 1)."""
    offsets, _, masses = _cells(shape, _CELLS)
    peak = jnp.log(jax.lax.stop_gradient(shape + 1))
    return tabulate(offsets, masses, _REACH) + peak[..., None]


def log_gamma_at(table: Array, normals: Array) -> Array:
    return jnp.minimum(look_up(table, normals), 70)
