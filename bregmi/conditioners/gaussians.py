"""Gaussian mixtures and atoms on a Gaussian channel (Coutts et al., eq 14 to 25)."""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import GaussianChannel
from bregmi.conditioners.base import Belief, Conditioner, WeightedSamples
from bregmi.conditioners.push import Source, project, roles
from bregmi.core import covariance
from bregmi.core.draws import map_rows
from bregmi.core.factor import factorize
from bregmi.core.numerics import adjoint, diagonals
from bregmi.core.xla import unfused
from bregmi.priors import Discrete, GaussianMixture


def condition_gaussians(channel: GaussianChannel, prior: Source, target: str) -> Conditioner:
    source, interference = roles(channel, prior, target)
    signal, noise, _, frame, centre, valid = project(channel, source, interference)
    m, circular = len(frame), jnp.iscomplexobj(frame)
    factor = factorize(noise.covs[:, None] + signal.covs)
    means = noise.means[:, None] + signal.means
    offsets = (factor.whitener @ means[..., None])[..., 0]
    # A circular density is that of twice as many real coordinates, with half the variance.
    power, unit_volume = (2, jnp.pi**0.5) if circular else (1, (2 * jnp.pi) ** 0.5)
    log_volume = factor.half_logdet + m * jnp.log(unit_volume) - jnp.log(diagonals(frame)).sum()
    constant = jnp.log(noise.weights[:, None]) + jnp.log(signal.weights) - power * log_volume
    constant += jnp.where(valid, 0, jnp.nan)

    def condition(_key: Array, y: Array) -> Belief:
        framed = frame @ (y - centre)
        white = factor.whitener @ framed - offsets
        log_joint = constant - power * (white * white.conj()).real.sum(-1) / 2
        if isinstance(source, Discrete):
            return WeightedSamples(source.atoms[:, None], log_joint.T)
        mixture = source.circular() if circular else source
        return _Gaussians(
            mixture, log_joint, frame @ channel.phi, factor.whitener, white, noise.covs
        )

    return Conditioner(condition, means.size + source.dimension)


class _Gaussians(WeightedSamples):
    """Gaussian components in gain form, which inverts no covariance of X and so allows any."""

    def __init__(
        self,
        source: GaussianMixture,
        log_joint: Array,
        phi: Array,
        whitener: Array,
        white: Array,
        noise_covs: Array,
    ) -> None:
        super().__init__(source.means[:, None], log_joint.T)
        self.source, self.phi, self.noise_covs = source, phi, noise_covs
        self.precisions = adjoint(whitener) @ whitener
        self.solved = unfused((whitener.conj() * white[..., None]).sum(-2))  # C⁻¹(y − μ)
        self.gains = covariance.cross(source.covs, phi)

    def mean(self, mask: Array | None = None) -> Array:
        pulls = (self.probs(mask).T[..., None] * self.solved).sum(0)
        return super().mean(mask) + jnp.einsum("knm,km->n", self.gains, pulls)

    def covariance(self) -> Array:
        probs, total = self.probs().T, self.component_probs
        given = probs / jnp.where(total > 0, total, 1)
        pulls = unfused((given[..., None] * self.solved).sum(0))
        spread = self.solved - pulls
        explained = jnp.einsum("lk,lkij->kij", probs, self.precisions)
        explained -= jnp.einsum("lk,lki,lkj->kij", probs, spread, spread.conj())
        centred = self.source.means - self.mean() + jnp.einsum("knm,km->kn", self.gains, pulls)
        within = covariance.weighted_sum(self.source.covs, total, self.source.dimension)
        within -= jnp.einsum("kai,kbi->ab", self.gains @ explained, self.gains.conj())
        return within + (centred.T * total) @ centred.conj()

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Draw from the prior, then move each draw by the gain times its own residual."""
        pick_key, signal_key, noise_key = jax.random.split(key, 3)
        component, noise = self.pick(pick_key, num_samples)
        x = self.source.sample_components(signal_key, component)
        normals = jax.random.normal(noise_key, (num_samples, len(self.phi)), self.solved.dtype)
        roots = covariance.matrix_root(self.noise_covs)

        def shift(row: tuple[Array, Array, Array, Array]) -> Array:
            b, k, draw, normal = row
            residual = self.phi @ (draw - self.source.means[k]) + roots[b] @ normal
            return draw + self.gains[k] @ (self.solved[b, k] - self.precisions[b, k] @ residual)

        return map_rows(shift, (noise, component, x, normals), self.phi.size, None), component
