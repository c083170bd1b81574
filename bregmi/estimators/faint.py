"""Signals so faint that rounding would lose them.

Information is quadratic in differences between means that are small beside the noise, and for
counts beside the rate too. So it is that of the differences times a gain, over the gain squared.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import epsilon
from bregmi.noise import NoiseModel

# No contrast is amplified past this, where the cubic term would be a thirtieth of its share.
_MOST_CONTRAST = 0.1


def faint_gain(noise: NoiseModel, weights: Array, offsets: Array, centre: Array) -> Array:
    """The gain that lifts `offsets` (K, S, m) from the mean `centre` to 2√ε of the noise.

    There the rounding and the cubic term are equal, and about 0.1% in float32.
    """
    scale = noise.deviation(centre)
    if scale is None:
        return jnp.ones((), offsets.dtype)
    if noise.counts_photons:
        scale = jnp.maximum(jnp.minimum(centre, scale), 1e-30)
    contrasts = (jnp.abs(offsets) / scale).max(-1)
    typical = weights @ contrasts.mean(1)
    # An empty component must not hide a faint signal, nor overflow when it is amplified.
    largest = (contrasts.max(1) * jnp.where(weights > 0, 1, 1e-10)).max()
    gain = jnp.minimum(2 * epsilon(offsets) ** 0.5 / typical, _MOST_CONTRAST / largest)
    return jax.lax.stop_gradient(jnp.where((typical > 1e-18) & (gain > 1), gain, 1))


def amplified(
    noise: NoiseModel,
    weights: Array,
    responses: Array,
    baseline: Array,
    allowed: Array | bool = True,
) -> tuple[Array, Array]:
    """The means of `responses` (K, S, m), with faint differences amplified, and the gain."""
    centre = weights @ responses.mean(1)
    gain = faint_gain(noise, weights, responses - centre, centre + baseline)
    gain = jnp.where(allowed, gain, 1)
    means = centre + baseline + gain * (responses - centre)
    return jnp.where(gain > 1, means, responses + baseline), gain
