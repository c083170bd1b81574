"""Draws as functions of uniform numbers, so that they can be stratified and quasi-random."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core.derivatives import no_derivative
from bregmi.core.xla import computed_once

# Below this rate the distribution function is summed; from it on, the expansion is within 1e-5.
_SUMMED_RATE = 16.0
_SUMMED_TERMS = 42
_NOT_PATHWISE = (
    "a draw has no pathwise derivative in the probabilities of its components; differentiate "
    "mutual_information or a posterior mean, or hold the weights with jax.lax.stop_gradient"
)


def unit_interval(bits: Array, dtype: Any) -> Array:
    """Uniform numbers strictly between 0 and 1, from 32 random bits each."""
    kept = min(jnp.finfo(dtype).nmant, 32)
    return ((bits >> (32 - kept)).astype(dtype) + 0.5) * 2.0**-kept


def uniforms(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return unit_interval(jax.random.bits(key, shape, jnp.uint32), dtype)


def normal_quantile(u: Array) -> Array:
    return 2**0.5 * jax.lax.erf_inv(2 * u - 1)


def categorical_quantile(u: Array, cumulative: Array) -> Array:
    """The index at quantile `u`, given cumulative weights; never one of weight zero."""
    if len(cumulative) > 1:
        cumulative = no_derivative(cumulative, _NOT_PATHWISE)
    level = jnp.minimum(u, 1 - jnp.finfo(u.dtype).eps) * cumulative[-1]
    if len(cumulative) <= 32:
        return (level[..., None] >= cumulative[:-1]).sum(-1)
    return jnp.searchsorted(cumulative[:-1], level, side="right")


@jax.jit
def poisson_quantile(u: Array, rate: Array) -> Array:
    """The Poisson count at quantile `u`, as a float, for any rate that floats can hold.

    `jax.random.poisson` is slower, cannot be stratified, and is overdispersed past 3e5 counts.
    """
    u, rate = jnp.broadcast_arrays(u, rate)
    low = jnp.minimum(rate, _SUMMED_RATE)

    mass, left = jnp.exp(-low), (u - 1) - jnp.expm1(-low)
    summed = jnp.zeros_like(u)
    # Rounding can leave a sliver of probability that no term covers, so the count is capped.
    for k in range(1, _SUMMED_TERMS + 1):
        summed += left > 0
        mass *= low * (1 / k)
        left -= mass
    summed = jnp.minimum(summed, jnp.floor(low + 6 * jnp.sqrt(low) + 5))

    # Cornish-Fisher expansion of the incomplete gamma function's inverse.
    z, spread = normal_quantile(u), jnp.sqrt(jnp.maximum(rate, _SUMMED_RATE))
    z2 = z * z
    third = -8 / 405 + z2 * (7 / 810 + z2 / 270)
    offset = spread * z + (1 / 3 + z2 / 6) + (third / spread - z * (1 / 36 + z2 / 72)) / spread
    count = jnp.where(rate < _SUMMED_RATE, summed, jnp.maximum(jnp.floor(rate + offset), 0))
    return computed_once(jnp.where(rate >= 0, count, jnp.nan))


def normals(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    return computed_once(normal_quantile(uniforms(key, shape, dtype)))


def pilot_key() -> Array:
    """One fixed key, for decisions that must come out the same whatever the caller's key."""
    return jax.random.wrap_key_data(jnp.array([0x5EED, 1], np.uint32), impl="threefry2x32")


def fixed_normals(*shape: int, dtype: Any) -> Array:
    """Constants that stand for a prior where a few typical draws are enough."""
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape), dtype)


def key_of(u: Array) -> Array:
    """A key that is a function of two or more uniform numbers, for samplers that need one."""
    words = (jnp.stack([u[0], u[-1]]) * 2.0**31).astype(jnp.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")
