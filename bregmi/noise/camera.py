"""A pixel's reading in electrons: y = min(N, W) + σ ε, with N ~ Pois(μ) and a full well W.

    p(y | μ) = Σ_{n < W} Pois(n; μ) N(y; n, σ²) + P(N ≥ W) N(y; W, σ²).

For any f, d/dμ E f(N) = E[f(N + 1) − f(N)], and one more electron adds 1 to y unless the well is
full. So Theorem 1 of Wang et al. holds with

    g = p(y + 1 | μ) / p(y | μ),    θ = log,    v = P(N < W | y, μ).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import epsilon
from bregmi.core.sampling import normal_quantile
from bregmi.core.xla import computed_once
from bregmi.noise.base import NoiseModel, differences
from bregmi.noise.exponential import PoissonNoise, log_ratio, poisson_deviance

_SHOT = PoissonNoise()
# Less read noise is treated as this much, which confuses 3 counts in 100,000 with a neighbour.
# Below it, g would leave the range of float32.
_LEAST_READ_NOISE = 0.12
# Terms of the sum over n. Against the whole sum, 10 give log p within 0.01; cost is in proportion.
_TERMS = 10
_LARGEST_LOG = 75.0  # of g


class _Reading(NamedTuple):
    """For each row, given its y and μ."""

    log_density: Array
    ratio: Array  # g
    unfilled: Array  # P(N < W)
    squared_noise: Array  # E (σε)²


class CameraNoise(NoiseModel):
    """Shot noise, then a full well, then read noise. Both are in electrons, scalars or (m,)."""

    read_noise: Array
    full_well: Array | None

    uniforms_per_row = 2
    width = 2
    counts_photons = True

    @property
    def _sigma(self) -> Array:
        return jnp.maximum(self.read_noise, _LEAST_READ_NOISE)

    def _held(self, counts: Array) -> Array:
        return counts if self.full_well is None else jnp.minimum(counts, self.full_well)

    def draw(self, u: Array, means: Array) -> Array:
        shot, read = jnp.split(u, 2, -1)
        return self._held(_SHOT.draw(shot, means)) + self.read_noise * normal_quantile(read)

    def weighted_draw(self, u: Array, means: Array) -> tuple[Array, Array]:
        shot, read = jnp.split(u, 2, -1)
        counts, weights = _SHOT.weighted_draw(shot, means)
        return self._held(counts) + self._sigma * normal_quantile(read), weights

    def log_likelihood(self, y: Array, means: Array) -> Array:
        return self._reading(y, means).log_density.sum(-1)

    def log_constant(self, y: Array) -> Array:
        """Puts the true read noise back in the density; with none, it is a probability."""
        rest = y - self._held(jnp.maximum(jnp.round(y), 0))
        noisy = self.read_noise > 0
        true = jnp.where(noisy, _log_normal(rest, jnp.where(noisy, self.read_noise, 1)), 0)
        return (true - _log_normal(rest, self._sigma)).sum(-1)

    def is_valid(self, means: Array) -> Array:
        return super().is_valid(means) & (self.read_noise >= 0).all()

    def floored(self, means: Array, typical: Array) -> Array:
        return _SHOT.floored(means, typical)

    def deviation(self, means: Array) -> Array:
        return jnp.sqrt(means + self._sigma**2)

    def statistic(self, y: Array, means: Array) -> Array:
        return self._reading(y, means).ratio

    def contrast(self, offset: Array, value: Array, origin: Array) -> Array:
        return log_ratio(offset, value, origin)

    def surrogate(self, y: Array, means: Array, slopes: Array, gains: Array) -> Array:
        reading = jax.lax.stop_gradient(self)._reading(y, jax.lax.stop_gradient(means))
        sigma = jax.lax.stop_gradient(self._sigma)
        score = (reading.squared_noise / sigma**2 - 1) / sigma  # of the read noise
        return (slopes * reading.unfilled * means).sum() + (
            gains[..., None] * score * self._sigma
        ).sum()

    def slopes_of(self, function: Callable[[Array], Array], y: Array, means: Array) -> Array:
        return differences(function, y)

    # Proposals take the read noise as a dark current of σ², which has the same variance.

    def link(self, means: Array, origin: Array) -> Array:
        return log_ratio(means - origin, means + self._sigma**2, origin + self._sigma**2)

    def working_terms(self, y: Array, means: Array) -> tuple[Array, Array]:
        variance = self._sigma**2
        slope, curvature = _SHOT.working_terms(y + variance, means + variance)
        if self.full_well is None:
            return slope, curvature
        # A full well says only that the light was at least as bright.
        excess = (means - self.full_well) / self.deviation(means)
        is_full = y > self.full_well - 2 * self._sigma
        says = jnp.where(is_full, jax.nn.sigmoid(-2 * excess), 1)
        return says * slope, says * curvature

    def _reading(self, y: Array, means: Array) -> _Reading:
        sigma = self._sigma
        below, inverse, squared_noise = _sum_below_well(y, means, sigma, self.full_well)
        # Pois(n + 1) = Pois(n) μ / (n + 1), so p(y + 1) has the same terms, and one for no count.
        ratio, others = means * inverse, _log_normal(y + 1, sigma) - means
        log_density, unfilled = below, jnp.ones_like(below)
        if (well := self.full_well) is not None:
            log_density = jnp.logaddexp(
                below, _log_upper_tail(well, means) + _log_normal(y - well, sigma)
            )
            unfilled = jnp.exp(below - log_density)
            others = jnp.logaddexp(
                others, _log_upper_tail(well + 1, means) + _log_normal(y + 1 - well, sigma)
            )
            squared_noise = unfilled * squared_noise + (1 - unfilled) * (y - well) ** 2
        ratio = unfilled * ratio + jnp.exp(
            jnp.clip(others - log_density, -_LARGEST_LOG, _LARGEST_LOG)
        )
        return _Reading(log_density, computed_once(ratio), unfilled, squared_noise)


def _sum_below_well(y: Array, means: Array, sigma: Array, well: Array | None) -> tuple[Array, ...]:
    """log Σ Pois(n; μ) N(y; n, σ²) over n < W, and the means of 1 / (n + 1) and (y − n)² in it.

    Every h-th term is taken about the largest, times h. That sums a smooth peak of width s to
    within about exp(−2π² s² / h²).
    """
    arrays = jnp.broadcast_arrays(y, means, sigma, *([] if well is None else [well]))
    # XLA vectorises a loop over flat arrays, but not over a short last axis.
    y, means, sigma, *limit = (array.ravel() for array in arrays)
    top, stride, peak = jax.lax.stop_gradient(_nodes(y, means, sigma, *limit))

    def log_term(n: Array) -> Array:
        return _log_poisson(n, means) - ((y - n) / sigma) ** 2 / 2

    def add(index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        n = top - index * stride
        term = jnp.exp(jnp.minimum(log_term(n) - largest, _LARGEST_LOG))
        term = computed_once(
            term * jnp.where(n > 0, jnp.sqrt(0.5 / jnp.pi / jnp.maximum(n, 0.5)), 1)
        )
        return sums[0] + term, sums[1] + term / jnp.maximum(n + 1, 1), sums[2] + term * (y - n) ** 2

    largest = jax.lax.stop_gradient(log_term(peak))
    total, *moments = jax.lax.fori_loop(0, _TERMS, add, (jnp.zeros_like(largest),) * 3)
    log_sum = largest + jnp.log(total * stride / (sigma * (2 * jnp.pi) ** 0.5))
    return tuple(each.reshape(arrays[0].shape) for each in (log_sum, *(m / total for m in moments)))


def _nodes(y: Array, means: Array, sigma: Array, well: Array | None = None) -> tuple[Array, ...]:
    """The highest count of the sum, the spacing below it, and the count nearest to the peak."""
    variance = sigma**2

    # The largest term has n + σ² log((n + ½) / μ) = y, whose root lies between μ and y + ½.
    def newton(_: Array, size: Array) -> Array:
        step = (size - 0.5 - y + variance * jnp.log(size / means)) / (size + variance)
        # A step that would pass zero shrinks the count geometrically instead.
        return jnp.maximum(size * jnp.maximum(1 - step, jnp.exp(-jnp.maximum(3 * step, 0))), 0.1)

    size = jax.lax.fori_loop(0, 4, newton, jnp.maximum(means, y + 0.5))
    # The peak's precision is the Poisson's plus the read noise's: s² = nσ² / (n + σ²).
    width = jnp.sqrt(size * variance / (size + variance))
    # With h = max(1, ⌊0.75 s + 0.9⌋), the terms reach about ±3.5 s or more. A smaller h would cut
    # off the tails, and a larger one would sample the peak too coarsely: h / s is at most 1.4
    # wherever counts are skipped. The step 2εn keeps huge counts apart after rounding.
    stride = jnp.maximum(jnp.floor(0.75 * width + 0.9), jnp.maximum(2 * epsilon(size) * size, 1))
    span = stride * (_TERMS - 1)
    top = jnp.maximum(jnp.round(size - 0.5 - span / 2), 0) + span
    if well is not None:  # the midpoint rule, whose last cell ends at the well
        last = well - (stride + 1) / 2
        top = last - stride * jnp.maximum(jnp.floor((last - top) / stride), 0)
    steps = jnp.clip(jnp.round((top - size + 0.5) / stride), 0, jnp.floor(top / stride))
    return top, stride, top - steps * stride


def _log_poisson(n: Array, means: Array) -> Array:
    """log(Pois(n; μ) √(2πn)) by Stirling's series, within 1.2e-4 from n = 1; −μ at n = 0."""
    positive = jnp.maximum(n, 0.5)  # the midpoint rule has counts that end in a half
    inverse = 1 / positive
    # The series has 1260 for 1600, which stands in for the terms left out. It cuts the error at
    # n = 1 from 2.9e-4, and adds under 1e-6 at any larger whole count.
    stirling = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1600))
    ratio = jnp.maximum((positive - means) / means, -1 + epsilon(n))
    logs = (positive - means) - positive * jnp.log1p(ratio) - stirling
    return jnp.where(n > 0, logs, jnp.where(n == 0, -means, -1e30))


def _log_normal(offset: Array, sigma: Array) -> Array:
    return -((offset / sigma) ** 2) / 2 - jnp.log(sigma * (2 * jnp.pi) ** 0.5)


def _log_upper_tail(count: Array, means: Array) -> Array:
    """log P(N ≥ `count`) = log P(Gamma(count) ≤ μ), by Barndorff-Nielsen's modified signed root.

    Its relative error is about 0.01 / count^1.5, at any brightness.
    """
    ratio = means / count - 1
    near = jnp.abs(ratio) < 0.02
    far = jnp.where(near, 2 * count, means)
    root = jnp.sign(far - count) * jnp.sqrt(2 * poisson_deviance(count, far))
    modified = root + jnp.log((far / count - 1) * jnp.sqrt(count) / root) / root
    series = jnp.sqrt(count) * ratio * (1 - ratio / 3 + 7 / 36 * ratio**2)
    series += (1 / 3 - ratio / 36) * jax.lax.rsqrt(count)
    return jax.scipy.special.log_ndtr(jnp.where(near, series, modified))
