"""Quadrature for one row's light z under a Gaussian and its reading y: the tilted density

    N(z; c, b) p(y | max(z, 0) + λ).

The likelihood is constant below z = 0, and again far above a full well. Each of those tails, and
the smooth part between them, gets a Gauss-Legendre rule of its own, so no rule crosses the kink.
Arrays are (m, batch), or (nodes, m, batch).
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.conditioners.rates import Detector
from bregmi.core.numerics import log1p_minus
from bregmi.core.xla import computed_once, inner, unfused

# Each rule spans this many deviations either way, which leaves out 6e-7 of the mass. 16 nodes
# then integrate a Gaussian to 1e-6, and 12 only to 3e-4; cost is in proportion.
_REACH, _NODES = 5.0, 16


class Tilted(NamedTuple):
    """Nodes at z = c + `start` + `positions`, for the smooth part and then for each tail."""

    start: Array
    positions: list[Array]
    probs: list[Array]
    log_evidence: Array
    rates: Array  # at the smooth part's nodes, and then one for each tail
    log_likelihoods: Array  # at `rates`

    def expect(self, function: Callable[[Array], Array]) -> Array:
        """The mean of a function of the positions."""
        parts = zip(self.probs, self.positions, strict=True)
        return reduce(jnp.add, (inner(probs, function(each), 0) for probs, each in parts))

    def mean_of(self, values: Array) -> Array:
        """The mean of `values`, which are given at `rates`."""
        parts = zip(self.probs, _by_part(values), strict=True)
        return reduce(jnp.add, (inner(probs, each, 0) for probs, each in parts))

    def moments(self) -> tuple[Array, Array]:
        """The mean of z − c, and the variance."""
        mean = self.expect(lambda position: position)
        return self.start + mean, self.expect(lambda position: (position - mean) ** 2)

    def where_lit(self, values: Array) -> tuple[Array, Array]:
        """E[f] and E[f · (z − c)], for f that is `values` on the smooth part and else zero."""
        terms = self.probs[0] * values[:_NODES]
        total = unfused(terms).sum(0)
        return total, total * self.start + inner(terms, self.positions[0], 0)


def tilt(detector: Detector, y: Array, centre: Array, variance: Array, rough: bool) -> Tilted:
    """With `rough`, read noise σ is a dark current of σ², which is ten times cheaper."""
    rows, deviation = detector.by_row(), jnp.sqrt(variance)
    dark, read = rows.dark[..., 0], detector.read_variance[:, None]
    counts = jnp.maximum(y + read, 0)
    low, start, width = _window(counts, dark + read, centre, variance)
    if rows.full_well is not None:
        well = rows.full_well[..., 0]
        top = jnp.maximum(well + _REACH * (jnp.sqrt(well) + 1) - dark, 0)
        # A full well does not limit the light from above, so only the Gaussian does.
        is_full = y > well - _REACH * jnp.sqrt(read)
        width = jnp.where(is_full, jnp.maximum(width, _REACH * deviation - start), width)
        width = jnp.minimum(width, jnp.maximum(top - low, 0))
    low, start, width = (computed_once(each) for each in (low, start, width))

    # Nodes are spaced in √z, where a Poisson likelihood is nearly symmetric.
    ratio = computed_once(jnp.sqrt(low / jnp.maximum(low + width, 1e-30)))
    unit = width / (1 + ratio)
    nodes, weights = _legendre(y)

    def step(nodes: Array) -> Array:
        return unit * nodes * (2 * ratio + nodes * (1 - ratio))

    positions, scores = [step(nodes)], [(start + step(nodes)) * (1 / deviation)]
    lengths = [2 * unit / deviation * weights * (ratio + nodes * (1 - ratio))]
    edges = [(-1, jnp.zeros_like(low))] + ([] if rows.full_well is None else [(1, top)])
    # Selecting the tails' light into spare rows is several times faster than concatenating it.
    light = low + step(jnp.pad(nodes, ((0, len(edges)), (0, 0), (0, 0))))
    for index, (side, edge) in enumerate(edges, _NODES):
        depths, length, score = _tail(side * (edge - centre) / deviation)
        positions.append(edge - low + side * deviation * depths)
        lengths.append(length)
        scores.append(score)
        light = jnp.where(np.arange(len(light))[:, None, None] == index, edge, light)

    rates = rows.rates(light[..., None])
    if rough and rows.full_well is None:
        logs = _rough_log_likelihood(counts, rates[..., 0] + read)
    else:
        logs = rows.noise.log_likelihood(y[..., None], rates)
    logs = computed_once(logs)
    heights = [each - score**2 / 2 for each, score in zip(_by_part(logs), scores, strict=True)]
    heights[0] = jnp.where(width > 0, heights[0], -jnp.inf)
    peak = reduce(jnp.maximum, (each.max(0) for each in heights))
    pairs = zip(lengths, heights, strict=True)
    masses = [computed_once(length * jnp.exp(each - peak)) for length, each in pairs]
    total = reduce(jnp.add, (each.sum(0) for each in masses))
    probs = [each * (1 / total) for each in masses]
    log_evidence = peak + jnp.log(total / (2 * jnp.pi) ** 0.5)
    return Tilted(start, positions, probs, log_evidence, rates[..., 0], logs)


def _by_part(values: Array) -> list[Array]:
    return [values[:_NODES], *values[_NODES:]]


def _rough_log_likelihood(counts: Array, rates: Array) -> Array:
    """Poisson's, up to a constant and to five digits, with one logarithm."""
    origin = jnp.maximum(counts, 1)
    relative, logs = (rates - origin) * (1 / origin), jnp.log(rates * (1 / origin))
    return counts * log1p_minus(relative, logs) + (counts - origin) * relative


def _legendre(like: Array) -> tuple[Array, Array]:
    """Nodes and weights on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    rule = jnp.asarray(np.stack([nodes + 1, weights])[..., None, None] / 2, like.dtype)
    return rule[0], rule[1]


def _tail(edge: Array) -> tuple[Array, Array, Array]:
    """For a standard normal beyond `edge`: nodes as depths past it, weights, and the nodes."""
    nodes, weights = _legendre(edge)
    beyond = jnp.maximum(edge, 0)
    reach = _REACH**2 / (jnp.sqrt(beyond**2 + _REACH**2) + beyond)
    width = computed_once(reach + jnp.clip(-edge, 0, _REACH))
    depths = jnp.maximum(-edge - _REACH, 0) + width * nodes
    return depths, width * weights, jnp.maximum(edge, -_REACH) + width * nodes


def _window(
    counts: Array, dark: Array, centre: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """Where N(z; c, b) Pois(`counts`; z + `dark`) is not negligible in z ≥ 0.

    Returns its lower end, the same less c, and its width. The first two are found separately, as
    either can be a small difference of large numbers.
    """
    # The mode's rate r solves counts / r − 1 = (r − expected) / b.
    expected = centre + dark
    root = jnp.hypot(expected - variance, 2 * jnp.sqrt(variance * counts))
    rate = _larger_root(variance - expected, variance * counts, root)
    offset = _larger_root(variance + expected, variance * (counts - expected), root)
    mode, offset = jnp.maximum(rate - dark, 0), jnp.maximum(offset, -centre)
    rate = jnp.maximum(mode + dark, 1e-18)
    fall = jnp.where(mode > 0, 0, jnp.maximum(1 + offset / variance - counts / rate, 0))
    bend = counts / rate**2 + 1 / variance
    # The log-density is concave, and bends less with z. So its parabola at the mode is safe on the
    # left. On the right, Newton's method stays beyond the point where it has fallen enough.
    left = jnp.minimum(_REACH * jax.lax.rsqrt(bend), mode)
    right = _REACH**2 / (fall + jnp.sqrt(fall**2 + bend * _REACH**2))
    for _ in range(2):
        relative = right / rate
        drop = fall * right + counts * (relative - jnp.log1p(relative)) + right**2 / variance / 2
        slope = fall + counts / (rate + right) * relative + right / variance
        right += (_REACH**2 / 2 - drop) / slope
    return mode - left, offset - left, left + right


def _larger_root(linear: Array, constant: Array, root: Array) -> Array:
    """Of x² + `linear` x = `constant`, given the `root` of its discriminant."""
    return jnp.where(linear > 0, 2 * constant / (root + linear), (root - linear) / 2)
