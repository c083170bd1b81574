"""A batch seen through a channel: draws from its atoms, and their likelihood under all.

`observe(weights, own, u)` turns uniform numbers (dimension, draws) into a measurement of each of
the atoms `own`. It returns log-likelihoods (atoms, draws), up to a constant for each draw, and the
draws' importance ratios. `spread` is the typical size of those log-likelihoods.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.factor import Factor
from bregmi.core.gaussian import log_density, real_coordinates, squared_norm
from bregmi.core.sampling import categorical_quantile, normal_quantile, poisson_quantile
from bregmi.estimators.labels import defensive_mixture
from bregmi.noise import NoiseModel, PoissonNoise
from bregmi.noise.exponential import Expansion


class GaussianBatch(NamedTuple):
    """Centred mean measurements (K, m), in noise that is a mixture of L Gaussians."""

    means: Array
    noise_weights: Array
    noise_means: Array
    noise: Factor

    @property
    def power(self) -> int:
        return real_coordinates(self.means)

    @property
    def copies(self) -> int:
        return len(self.noise_weights)

    @property
    def dimension(self) -> int:
        return self.power * self.means.shape[1] + (self.copies > 1)

    @property
    def whitened(self) -> Array:
        return self.means @ self.noise.whitener.mT

    def spread(self, weights: Array) -> Array:
        return self.power / 2 * self.noise_weights @ squared_norm(self.whitened, -1) @ weights

    def observe(self, weights: Array, own: Array, u: Array) -> tuple[Array, Array | float]:
        m = self.means.shape[1]
        normals = normal_quantile(u[-self.power * m :])
        if self.power == 2:
            normals = (normals[:m] + 1j * normals[m:]) / 2**0.5
        atoms = self.whitened
        if self.copies == 1:
            white = atoms[0][own].T + normals
            overlaps = (atoms[0].conj() @ white).real - squared_norm(atoms[0], -1)[:, None] / 2
            return self.power * overlaps, 1.0

        proposal = defensive_mixture(self.noise_weights)
        picked = categorical_quantile(u[0], jnp.cumsum(proposal))
        noises = self.noise_means[..., None] + self.noise.root @ normals
        y = self.means[own].T + jnp.take_along_axis(noises, picked[None, None], 0)[0]
        white = self.noise.whitener @ (y - self.noise_means[..., None])
        # The square is expanded, so that all atoms meet all draws in one product.
        overlaps = (atoms.conj() @ white).real - squared_norm(atoms, -1)[..., None] / 2
        logs = log_density(white, self.noise.half_logdet[:, None], 1)[:, None]
        log_weights = jnp.log(self.noise_weights + 1e-30)[:, None, None]
        ratio = (self.noise_weights / proposal)[picked]
        return jax.nn.logsumexp(self.power * overlaps + logs + log_weights, 0), ratio


class CountedBatch(NamedTuple):
    """Poisson rates (K, m), above zero. The draws are constants: only likelihoods have slopes."""

    rates: Array

    @property
    def copies(self) -> int:
        return 1

    @property
    def dimension(self) -> int:
        return self.rates.shape[1]

    def expansion(self, weights: Array) -> Expansion:
        """Its natural parameters are what one more count in a row adds to the log-likelihoods."""
        mean = weights @ self.rates
        # A thousandth of a count bounds the slope at a rate of zero, and costs the bound little.
        assumed = self.rates + 1e-3 * jnp.minimum(mean, 1)
        return PoissonNoise().expand(assumed, jax.lax.stop_gradient(weights @ assumed)[None])

    def spread(self, weights: Array) -> Array:
        return weights @ self.expansion(weights).divergence

    def observe(self, weights: Array, own: Array, u: Array) -> tuple[Array, Array | float]:
        y = poisson_quantile(u, jax.lax.stop_gradient(self.rates)[own].T)
        return self.expansion(weights).log_ratios(y), 1.0


class AnyBatch(NamedTuple):
    """Means (K, m) under any noise. The ratios are 1, and their slope is the score function."""

    means: Array
    noise: NoiseModel

    @property
    def copies(self) -> int:
        return self.means.shape[1] * self.noise.width

    @property
    def dimension(self) -> int:
        return self.means.shape[1] * self.noise.uniforms_per_row

    def spread(self, weights: Array) -> Array:
        typical = weights @ self.means
        y = self.noise.weighted_draw(jnp.full(self.dimension, 0.5, weights.dtype), typical)[0]
        logs = jnp.maximum(self.noise.log_likelihood(y, self.means), -1e9)
        return logs.max() - weights @ logs

    def observe(self, weights: Array, own: Array, u: Array) -> tuple[Array, Array | float]:
        held = jax.lax.stop_gradient(self)
        y, ratio = held.noise.weighted_draw(u.T, held.means[own])
        logs = jnp.maximum(self.noise.log_likelihood(y, self.means[:, None]), -1e30)
        mine = logs[own, jnp.arange(len(own))]
        return logs, ratio * jnp.exp(mine - jax.lax.stop_gradient(mine))
