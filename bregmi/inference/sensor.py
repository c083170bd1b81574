"""Either channel in one form: an affine map to the mean of independent measurements."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel, GaussianChannel, PoissonChannel
from bregmi.core import covariance
from bregmi.core.factor import factorize
from bregmi.core.numerics import common_dtype, epsilon
from bregmi.inference.families import Family, Poisson, UnitGaussian, poisson_log_likelihood
from bregmi.priors import Discrete, GaussianMixture, Prior

# Rates are kept this far above zero, where the slope of information can be −∞.
LEAST_RATE = 1e-18


class Sensor(NamedTuple):
    """Y is Poisson with mean `phi` X + `offset` or, with no offset, `phi` X plus unit noise."""

    phi: Array
    offset: Array | None

    @property
    def family(self) -> Family:
        return UnitGaussian if self.offset is None else Poisson

    def unfloored_means(self, x: Array) -> Array:
        return x @ self.phi.T if self.offset is None else x @ self.phi.T + self.offset

    def means(self, x: Array) -> Array:
        means = self.unfloored_means(x)
        return means if self.offset is None else jnp.where(means < 0, 0, means) + LEAST_RATE

    def is_possible(self, x: Array) -> Array:
        means = self.unfloored_means(x)
        return ((means > -jnp.inf if self.offset is None else means >= 0) & (means < jnp.inf)).all()

    def resolves(self, means: Array, weights: Array) -> Array:
        """Whether rounding leaves the noise visible at the components' `means` (K, m)."""
        size = jnp.abs(means) if self.offset is None else jnp.sqrt(means)
        return (epsilon(means) * (weights @ size) < 0.5).all()

    def log_likelihood(self, y: Array, means: Array) -> Array:
        """log p(y | means) less `log_peak(y)`, summed over the last axis."""
        if self.offset is None:
            return -((y - means) ** 2).sum(-1) / 2
        origin = jnp.where(y > 0, y, 1)
        deviance = Poisson.divergence(means - origin, self.contrast(means, origin), origin)
        return -jnp.where(y > 0, deviance, means).sum(-1)

    def score(self, y: Array, means: Array) -> Array:
        """The slope of the log-likelihood in `means`."""
        return y - means if self.offset is None else (y - means) / means

    def log_peak(self, y: Array) -> Array:
        """log p(y | means = y)."""
        if self.offset is None:
            return jnp.asarray(-len(y) / 2 * math.log(2 * math.pi), y.dtype)
        return poisson_log_likelihood(y, y).sum(-1)

    def contrast(self, means: Array, origin: Array) -> Array:
        """The natural parameter at `means` less that at `origin`."""
        return self.family.natural(means - origin, means, origin)


class Frame(NamedTuple):
    """The change from a channel's measurements to those of its sensor, and its log-Jacobian."""

    whitener: Array | None = None
    centre: Array | float = 0.0
    log_jacobian: Array | float = 0.0

    def __call__(self, y: Array) -> Array:
        return y if self.whitener is None else self.whitener @ (y - self.centre)


def sensor_of(channel: Channel) -> tuple[Sensor, Frame]:
    """The sensor is NaN if the channel is invalid, or has no noise in some direction."""
    phi = channel.phi
    if isinstance(channel, PoissonChannel):
        valid = (phi >= 0).all() & (channel.dark_current >= 0).all()
        offset = jnp.broadcast_to(channel.dark_current, len(phi))
        return Sensor(phi * jnp.where(valid, 1, jnp.nan), offset), Frame()
    assert isinstance(channel, GaussianChannel)
    noise, centre = channel.noise_matrix, channel.noise_mean
    if (source := channel.input_noise) is not None:
        assert len(source.weights) == 1
        noise, centre = noise + covariance.push(source.covs, phi)[0], centre + phi @ source.means[0]
    factor = factorize(noise)
    whitener = factor.whitener * jnp.where(jnp.isfinite(factor.half_logdet), 1, jnp.nan)
    return Sensor(whitener @ phi, None), Frame(whitener, centre, -factor.half_logdet)


def has_draws(channel: Channel, prior: Prior) -> bool:
    """Whether the problem is real, and its prior has no exact rule on every channel it suits."""
    closed = isinstance(prior, GaussianMixture | Discrete)
    return not closed and common_dtype(channel, prior).kind == "f"


def has_latents(channel: Channel, prior: Prior) -> bool:
    return has_draws(channel, prior) and prior.latent_dimension is not None
