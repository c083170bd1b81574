"""Likelihoods of atoms, in one form for both channels.

About any origin o, log p(y | μ) = θ·(y − o) − D + const, where θ is the natural parameter of μ
less that of o, and D is the divergence from o to μ. An origin near μ and y keeps both small.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import log1p_minus


class UnitGaussian:
    """Measurements with white noise of unit variance."""

    @staticmethod
    def natural(offset: Array, mean: Array, origin: Array) -> Array:
        """θ at `mean`; `offset` is `mean` − `origin`, which the caller may know more exactly."""
        return offset

    @staticmethod
    def divergence(offset: Array, natural: Array, origin: Array) -> Array:
        return offset**2 / 2

    @staticmethod
    def origin_near(y: Array, typical: Array) -> Array:
        return y


class Poisson:
    """Independent counts, whose rates must be above zero: see `floor_rates`."""

    @staticmethod
    def natural(offset: Array, mean: Array, origin: Array) -> Array:
        near = jnp.abs(offset) < origin / 2
        close = jnp.log1p(jnp.where(near, offset / origin, 0))
        return jnp.where(near, close, jnp.log(mean / origin))

    @staticmethod
    def divergence(offset: Array, natural: Array, origin: Array) -> Array:
        return log1p_minus(offset / origin, natural) * -origin

    @staticmethod
    def origin_near(y: Array, typical: Array) -> Array:
        return jnp.maximum(y, jnp.minimum(typical, 1))


Family = type[UnitGaussian] | type[Poisson]


def floor_rates(rates: Array) -> Array:
    """Rates (K, m) raised just above zero, where the slope of information can be −∞.

    The floor is 1e-9 counts, or 1e-9 of the brightest rate in a row that is dimmer than one count.
    """
    return jnp.maximum(rates, 1e-9 * jnp.clip(rates.max(0), 1e-18, 1))


def poisson_log_likelihood(y: Array, rates: Array) -> Array:
    """log Pois(y; rates), entry by entry, accurate at any count and −∞ where it is impossible.

    `y` may be fractional, as the noiseless means that `InformationProjection` decodes are.
    """
    origin, positive = jnp.where(y > 0, y, 1), jnp.where(rates > 0, rates, 1)
    natural = Poisson.natural(positive - origin, positive, origin)
    deviance = Poisson.divergence(positive - origin, natural, origin)
    counted = jnp.where(rates > 0, -deviance - _stirling_gap(origin), -jnp.inf)
    return jnp.where(y > 0, counted, -rates)


def _stirling_gap(y: Array) -> Array:
    """log y! − (y log y − y), for y > 0."""
    low = jnp.minimum(y, 32)
    inverse = 1 / y
    tail = inverse * (1 / 12 - inverse**2 * (1 / 360 - inverse**2 / 1260))
    series = jnp.log(2 * jnp.pi * y) / 2 + tail
    return jnp.where(y < 32, jax.lax.lgamma(low + 1) - low * jnp.log(low) + low, series)
