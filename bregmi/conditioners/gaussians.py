"""Gaussian mixtures and atoms on a Gaussian channel (Coutts et al., eq 14 to 25)."""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import GaussianChannel
from bregmi.conditioners.base import Belief, Conditioner, WeightedSamples
from bregmi.conditioners.push import Source, project, roles
from bregmi.core import covariance, gaussian
from bregmi.core.draws import map_rows
from bregmi.core.factor import Factor, factorize
from bregmi.core.numerics import adjoint, diagonals
from bregmi.core.pytree import Pytree
from bregmi.core.xla import unfused
from bregmi.priors import Discrete, GaussianMixture


class GaussianPairs(Pytree):
    """The law of `frame` @ (Y − `centre`): a Gaussian for each (noise, signal) pair of components.

    Attributes:
        log_weights: of each pair, with the frame's Jacobian; NaN if the model is not valid.
        white_means: the means, each whitened by its own `factor`.
        noise_covs: of each noise component, with the measurement noise.
    """

    frame: Array
    centre: Array
    log_weights: Array
    white_means: Array
    factor: Factor
    noise_covs: Array

    @classmethod
    def of(cls, channel: GaussianChannel, source: Source, other: Source | None) -> "GaussianPairs":
        signal, noise, _, frame, centre, valid = project(channel, source, other)
        factor = factorize(noise.covs[:, None] + signal.covs)
        white_means = (factor.whitener @ (noise.means[:, None] + signal.means)[..., None])[..., 0]
        log_jacobian = gaussian.real_coordinates(frame) * jnp.log(diagonals(frame)).sum()
        log_weights = jnp.log(noise.weights[:, None]) + jnp.log(signal.weights) + log_jacobian
        log_weights += jnp.where(valid, 0, jnp.nan)
        return cls(frame, centre, log_weights, white_means, factor, noise.covs)

    def observe(self, y: Array) -> tuple[Array, Array]:
        """For each pair, log p(pair, y) and the whitened residual of `y`."""
        framed = self.frame @ (y - self.centre)
        white = self.factor.whitener @ framed - self.white_means
        constant = self.log_weights + gaussian.log_constant(framed)
        return constant + gaussian.log_density(white, self.factor.half_logdet), white


def condition_gaussians(channel: GaussianChannel, prior: Source, target: str) -> Conditioner:
    source, interference = roles(channel, prior, target)
    pairs = GaussianPairs.of(channel, source, interference)

    def condition(_key: Array, y: Array) -> Belief:
        log_joint, white = pairs.observe(y)
        if isinstance(source, Discrete):
            return WeightedSamples(source.atoms[:, None], log_joint.T)
        mixture = source.circular() if jnp.iscomplexobj(white) else source
        phi, whitener = pairs.frame @ channel.phi, pairs.factor.whitener
        return _Gaussians(mixture, log_joint, phi, whitener, white, pairs.noise_covs)

    return Conditioner(condition, pairs.white_means.size + source.dimension)


class GaussianComponents(WeightedSamples):
    """Gaussian components in gain form, which inverts no covariance of X and so allows any.

    With G = ΩΦᴴ, each has the mean μ + G `solved` and the covariance Ω − G `precisions` Gᴴ.
    These and `log_joint` lead with an axis for the noise's components, and one for the source's.
    """

    def __init__(
        self,
        source: GaussianMixture,
        log_joint: Array,
        phi: Array,
        precisions: Array,
        solved: Array,
        **diagnostics: Array,
    ) -> None:
        super().__init__(source.means[:, None], log_joint.T, **diagnostics)
        self.source, self.phi, self.precisions, self.solved = source, phi, precisions, solved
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


class _Gaussians(GaussianComponents):
    def __init__(
        self,
        source: GaussianMixture,
        log_joint: Array,
        phi: Array,
        whitener: Array,
        white: Array,
        noise_covs: Array,
    ) -> None:
        solved = unfused((whitener.conj() * white[..., None]).sum(-2))  # C⁻¹(y − μ)
        super().__init__(source, log_joint, phi, adjoint(whitener) @ whitener, solved)
        self.noise_covs = noise_covs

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
