"""A pixel's reading in electrons: y = min(N, W) + σ ε, with N ~ Pois(μ) and a full well W.

    p(y | μ) = Σ_{n < W} Pois(n; μ) N(y; n, σ²) + P(N ≥ W) N(y; W, σ²).

For any f, d/dμ E f(N) = E[f(N + 1) − f(N)], and one more electron adds 1 to y unless the well is
full. So Theorem 1 of Wang et al. holds with

    g = p(y + 1 | μ) / p(y | μ),    θ = log,    v = P(N < W | y, μ).
"""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import epsilon
from bregmi.core.sampling import normal_quantile
from bregmi.core.xla import log_sum
from bregmi.noise.base import NoiseModel, weighted_sum
from bregmi.noise.exponential import PoissonNoise, log_ratio, poisson_deviance

_SHOT = PoissonNoise()
# Less read noise is treated as this much, which confuses 3 counts in 100,000 with a neighbour.
# Below it, g would leave the range of float32.
_LEAST_READ_NOISE = 0.12
# Terms of the sum over n. Against the whole sum, 10 give log p within 0.003; cost is in proportion.
_TERMS = 10
_LARGEST_LOG = 75.0  # of g


class CameraNoise(NoiseModel):
    """Shot noise, then a full well, then read noise. Both are in electrons, scalars or (m,)."""

    read_noise: Array
    full_well: Array | None

    uniforms_per_row = 2
    width = _TERMS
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
        return self._log_density(y, means)[0].sum(-1)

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
        logs = self._log_density(y + 1, means)[0] - self._log_density(y, means)[0]
        return jnp.exp(jnp.clip(logs, -_LARGEST_LOG, _LARGEST_LOG))

    def contrast(self, offset: Array, value: Array, origin: Array) -> Array:
        return log_ratio(offset, value, origin)

    def surrogate(self, y: Array, means: Array, slopes: Array, gains: Array) -> Array:
        logs, unfilled = self._log_density(y, jax.lax.stop_gradient(means))
        velocity = jax.lax.stop_gradient(unfilled)
        return (slopes * velocity * means).sum() + weighted_sum(gains, logs.sum(-1))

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

    def _log_density(self, y: Array, means: Array) -> tuple[Array, Array | float]:
        """log p(y | μ) for each row, and P(N < W | y, μ)."""
        below = self._log_sum_below(y, means)
        if self.full_well is None:
            return below, 1.0
        full = _log_upper_tail(self.full_well, means) + _log_normal(y - self.full_well, self._sigma)
        total = jnp.logaddexp(below, full)
        return total, jnp.exp(below - total)

    def _log_sum_below(self, y: Array, means: Array) -> Array:
        """The sum over n < W, from evenly spaced terms about the largest.

        A smooth peak of width s is summed to within exp(−2π² s² / h²) by every h-th term, times h.
        """
        sigma = self._sigma
        counts, stride = jax.lax.stop_gradient(self._nodes(y, means))
        inverse = 1 / jnp.maximum(counts, 1)
        stirling = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1600))
        gap = jnp.where(counts > 0, stirling - jnp.log(inverse / (2 * jnp.pi)) / 2, 0)
        terms = -poisson_deviance(counts, means) - gap - ((y - counts) / sigma) ** 2 / 2
        terms = jnp.where(counts < 0, -jnp.inf, terms)
        return log_sum(terms, 0) + jnp.log(stride / (sigma * (2 * jnp.pi) ** 0.5))

    def _nodes(self, y: Array, means: Array) -> tuple[Array, Array]:
        """Counts (terms, ...), some of which may be negative, and their spacing."""
        variance = self._sigma**2
        # The largest term has n + σ² log((n + ½) / μ) = y. Newton's method in log(n + ½) falls to
        # that root from any start above it, and the root lies between μ and y + ½.
        size = jnp.maximum(means, y + 0.5)
        for _ in range(4):
            excess = size - 0.5 - y + variance * jnp.log(size / means)
            # In n itself the step would overshoot below zero; the geometric one cannot.
            step = excess / (size + variance)
            size = jnp.maximum(
                size * jnp.maximum(1 - step, jnp.exp(-jnp.maximum(3 * step, 0))), 0.1
            )
        width = jax.lax.rsqrt(1 / size + 1 / variance)
        stride = jnp.maximum(jnp.floor(0.75 * width + 0.9), 1)
        stride = jnp.maximum(stride, 2 * epsilon(size) * size)
        lowest = jnp.maximum(jnp.round(size - 0.5 - stride * (_TERMS - 1) / 2), 0)
        top = lowest + stride * (_TERMS - 1)
        if self.full_well is not None:
            # The midpoint rule, whose last cell ends at the well.
            last = self.full_well - (stride + 1) / 2
            top = last - stride * jnp.maximum(jnp.floor((last - top) / stride), 0)
        index = jnp.arange(_TERMS, dtype=y.dtype).reshape(-1, *[1] * top.ndim)
        return top - index * stride, stride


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
