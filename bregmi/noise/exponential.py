"""Gaussian and Poisson noise, whose log-likelihoods are linear in y.

About any origin o, log p(y | μ) − log p(y | o) = θ·(y − o) − D, where θ is the natural parameter
of μ less that of o, and D is the divergence from o to μ. An origin near μ and y keeps both small.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.derivatives import no_derivative
from bregmi.core.numerics import log1p_minus
from bregmi.core.sampling import normal_quantile, poisson_quantile
from bregmi.core.xla import unfused
from bregmi.noise.base import NoiseModel, differences

# Of a count, or of the typical rate if that is less. A lower floor gives a steeper slope at a rate
# of zero, where the true one is −∞; this one changes no value that float32 can show.
_RATE_FLOOR = 1e-9
# In dim light the rare photons carry all of the information, so each draw expects this many.
_LEAST_PHOTONS = 0.25


class Expansion(NamedTuple):
    """Many means (..., K, m) about one `origin` (..., 1, m): θ for each, and D (..., K)."""

    origin: Array
    natural: Array
    divergence: Array

    def log_ratios(self, y: Array) -> Array:
        """log p(y | μ_k) − log p(y | origin), (..., K, draws), for `y` (m, draws)."""
        return self.natural @ (y - self.origin.mT) - self.divergence[..., None]


class ExponentialFamily(NoiseModel):
    """The statistic is the mean, and `contrast` gives the natural parameter."""

    def divergence(self, offset: Array, natural: Array, origin: Array) -> Array:
        """D for each row, from μ − o and θ."""
        raise NotImplementedError

    def expand(self, means: Array, origin: Array) -> Expansion:
        natural = self.link(means, origin)
        divergence = self.divergence(means - origin, natural, origin)
        return Expansion(origin, natural, unfused(divergence).sum(-1))

    def statistic(self, y: Array, means: Array) -> Array:
        return means

    def surrogate(self, y: Array, means: Array, slopes: Array, gains: Array) -> Array:
        return (slopes * means).sum()

    def link(self, means: Array, origin: Array) -> Array:
        return self.contrast(means - origin, means, origin)


class GaussianNoise(ExponentialFamily):
    """White noise of unit variance."""

    def draw(self, u: Array, means: Array) -> Array:
        return means + normal_quantile(u)

    def log_likelihood(self, y: Array, means: Array) -> Array:
        return -((y - means) ** 2).sum(-1) / 2

    def log_constant(self, y: Array) -> Array:
        return jnp.full(y.shape[:-1], -y.shape[-1] / 2 * math.log(2 * math.pi), y.dtype)

    def deviation(self, means: Array) -> Array:
        return jnp.ones_like(means)

    def divergence(self, offset: Array, natural: Array, origin: Array) -> Array:
        return offset**2 / 2

    def slopes_of(self, function: Callable[[Array], Array], y: Array, means: Array) -> Array:
        return jax.grad(function)(y)

    def score(self, y: Array, means: Array) -> Array:
        return y - means

    def working_terms(self, y: Array, means: Array) -> tuple[Array, Array]:
        return y - means, jnp.ones_like(means)


class PoissonNoise(ExponentialFamily):
    """Counts, whose rates must be `floored`. They may be fractional, as noiseless means are."""

    counts_photons = True

    def draw(self, u: Array, means: Array) -> Array:
        reason = "Poisson counts have no pathwise derivative; differentiate mutual_information"
        return poisson_quantile(u, no_derivative(means, reason))

    def weighted_draw(self, u: Array, means: Array) -> tuple[Array, Array]:
        raised = jnp.maximum(means, _LEAST_PHOTONS / means.shape[-1])
        y = poisson_quantile(u, raised)
        return y, jnp.exp((y * jnp.log(means / raised) + (raised - means)).sum(-1))

    def log_likelihood(self, y: Array, means: Array) -> Array:
        return -poisson_deviance(y, means).sum(-1)

    def log_constant(self, y: Array) -> Array:
        return -stirling_gap(y).sum(-1)

    def floored(self, means: Array, typical: Array) -> Array:
        least = jax.lax.stop_gradient(_RATE_FLOOR * jnp.clip(typical, 1e-18, 1))
        return jnp.where(means < least, least + (means - jax.lax.stop_gradient(means)), means)

    def is_possible(self, y: Array, means: Array) -> Array:
        return ((means > 0) | (y == 0)).all(-1)

    def deviation(self, means: Array) -> Array:
        return jnp.sqrt(means)

    def contrast(self, offset: Array, value: Array, origin: Array) -> Array:
        return log_ratio(offset, value, origin)

    def divergence(self, offset: Array, natural: Array, origin: Array) -> Array:
        return log1p_minus(offset / origin, natural) * -origin

    def slopes_of(self, function: Callable[[Array], Array], y: Array, means: Array) -> Array:
        return differences(function, y)

    def score(self, y: Array, means: Array) -> Array:
        return (y - means) / means

    def working_terms(self, y: Array, means: Array) -> tuple[Array, Array]:
        # The secant to y, which lets one step cross orders of magnitude.
        logs = self.link(jnp.maximum(y, 1), means)
        return y - means, jnp.where((y >= 1) & (logs != 0), (y - means) / logs, means)


def log_ratio(offset: Array, value: Array, origin: Array) -> Array:
    """log(value / origin), from `offset` = value − origin where the two are close."""
    near = jnp.abs(offset) < origin / 2
    return jnp.where(near, jnp.log1p(jnp.where(near, offset / origin, 0)), jnp.log(value / origin))


def poisson_deviance(y: Array, rates: Array) -> Array:
    """log Pois(y; y) − log Pois(y; rates) for each entry, accurate at any count; rates above 0."""
    origin = jnp.where(y > 0, y, 1)
    offset = rates - origin
    deviance = log1p_minus(offset / origin, log_ratio(offset, rates, origin)) * -origin
    return jnp.where(y > 0, deviance, rates)


def stirling_gap(y: Array) -> Array:
    """−log Pois(y; y) = log y! − (y log y − y), for y ≥ 0."""
    low, high = jnp.where((y > 0) & (y < 32), y, 1), jnp.maximum(y, 32)
    inverse = 1 / high
    tail = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
    series = jnp.log(2 * jnp.pi * high) / 2 + tail
    direct = jax.lax.lgamma(low + 1) - low * jnp.log(low) + low
    return jnp.where(y < 32, jnp.where(y > 0, direct, 0), series)


def poisson_log_prob(y: Array, rates: Array) -> Array:
    """log Pois(y; rates) for each entry; rates above 0."""
    return -poisson_deviance(y, rates) - stirling_gap(y)
