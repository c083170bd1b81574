"""A Gaussian mixture pushed through Φ under photon noise, and the moments of its readings.

In component k the light Z = ΦX is N(Φμ_k, ΦΩ_kΦᵀ), and the rates are max(Z, 0) + λ. Readings are
in electrons. Where no light is clipped and no well is full, they have the mean Φμ_k + λ and the
covariance ΦΩ_kΦᵀ + diag(Φμ_k + λ + σ²), for a read noise σ.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.latents import has_draws, with_lowest_floor
from bregmi.core import covariance
from bregmi.core.factor import factorize
from bregmi.core.numerics import all_finite, diagonals, epsilon
from bregmi.noise import CameraNoise, NoiseModel
from bregmi.priors import GaussianMixture, Prior

# Light gets this share of the noise's variance, so that a constant row has a density. It adds half
# as many nats to each row; less would let rounding spoil the slope in a variance of zero.
_LEAST_VARIANCE = 1e-6


class Detector(NamedTuple):
    """The dark current λ, (m,), and the noise model."""

    dark: Array
    noise: NoiseModel

    @property
    def read_variance(self) -> Array:
        deviation: Any = self.noise.deviation(jnp.zeros_like(self.dark))
        return deviation**2 if isinstance(self.noise, CameraNoise) else jnp.zeros_like(self.dark)

    @property
    def full_well(self) -> Array | None:
        return self.noise.full_well if isinstance(self.noise, CameraNoise) else None

    def rates(self, light: Array) -> Array:
        return with_lowest_floor(self.noise, jnp.maximum(light, 0) + self.dark)

    def variances(self, light: Array) -> Array:
        """Of the noise; never zero."""
        return jnp.maximum(jnp.maximum(light, 0) + self.dark + self.read_variance, 1e-6)

    def by_row(self) -> "Detector":
        """The same detector, for arrays (..., m, batch, 1)."""
        return jax.tree.map(lambda leaf: leaf.reshape(-1, 1, 1), self)


class Light(NamedTuple):
    """The mixture of Z: weights (K,), means (K, m) and covariances (K, m, m)."""

    weights: Array
    means: Array
    covs: Array
    detector: Detector


def has_gaussian_light(channel: Channel, prior: Prior) -> bool:
    """Whether a mixture of Gaussians is clipped and then counted."""
    is_pushed = isinstance(prior, GaussianMixture) and channel.is_linear
    return is_pushed and has_draws(channel, prior) and channel.has_photon_noise


def push_light(
    channel: Channel, prior: GaussianMixture, one_sided: bool = False
) -> tuple[Light, Array]:
    """The law of Z, and whether the model is valid. `one_sided` is as in `covariance.push`."""
    form, m = channel.standard_form(True), len(channel.phi)
    detector = Detector(jnp.broadcast_to(form.baseline, m), form.noise)
    means, covs = prior.means @ channel.phi.T, covariance.push(prior.covs, channel.phi, one_sided)
    # Rounding can leave a singular covariance slightly indefinite.
    extra = _rounding_variances(covs) + _LEAST_VARIANCE * detector.variances(means)
    covs += jax.lax.stop_gradient(extra)[..., None] * jnp.eye(m, dtype=covs.dtype)
    valid = prior.is_valid() & all_finite((means, covs)) & form.noise.is_valid(detector.dark)
    return Light(prior.weights / prior.weights.sum(), means, covs, detector), valid


def _rounding_variances(covs: Array) -> Array:
    """A bound, (K, m), on how far rounding moves the eigenvalues of pushed covariances."""
    return 4 * covs.shape[-1] ** 0.5 * epsilon(covs) * diagonals(covs)


def reading_covariances(light: Light) -> Array:
    """(K, m, m), if nothing is clipped."""
    variances = light.detector.variances(light.means)
    return light.covs + variances[..., None] * jnp.eye(variances.shape[1], dtype=variances.dtype)


def rounding_error(light: Light) -> Array:
    """The nats by which rounding the covariances can move the entropy of the readings."""
    precisions = diagonals(factorize(reading_covariances(light)).precision)
    return light.weights @ (_rounding_variances(light.covs) * precisions).sum(-1) / 2
