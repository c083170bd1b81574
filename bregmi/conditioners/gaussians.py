"""Exact posteriors: Gaussian mixtures (Coutts et al., eq 14 to 25), and atoms on either channel."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import GaussianChannel, PoissonChannel
from bregmi.conditioners.base import Belief, Conditioner
from bregmi.conditioners.push import Source, locations, project, roles
from bregmi.core import covariance
from bregmi.core.draws import map_rows
from bregmi.core.factor import factorize
from bregmi.core.numerics import adjoint, diagonals, epsilon, in_whole_batch
from bregmi.core.sampling import categorical_quantile, uniforms
from bregmi.core.xla import unfused
from bregmi.inference.families import Poisson, floor_rates, poisson_log_likelihood
from bregmi.priors import Discrete, GaussianMixture


class _Weighted(Belief):
    """Components at `points`, from their log-joint (L, K) with y and with any noise component."""

    def __init__(self, points: Array, log_joint: Array) -> None:
        self.points, self.log_joint = points, unfused(log_joint)
        self.log_evidence = jax.nn.logsumexp(self.log_joint)
        self.component_probs = self._probs(None).sum(0)

    def _probs(self, mask: Array | None) -> Array:
        log_joint = self.log_joint if mask is None else jnp.where(mask, self.log_joint, -jnp.inf)
        return jax.nn.softmax(log_joint, axis=(0, 1))

    def _pick(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        u = uniforms(key, (num_samples,), self.log_joint.dtype)
        flat = categorical_quantile(u, jnp.cumsum(self._probs(None)))
        return jnp.divmod(flat, len(self.points))

    def mean(self, mask: Array | None = None) -> Array:
        return self._probs(mask).sum(0) @ self.points

    def covariance(self) -> Array:
        centred = self.points - self.mean()
        return (centred.T * self.component_probs) @ centred.conj()

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        component = self._pick(key, num_samples)[1]
        return self.points[component], component


def poisson_atoms(channel: PoissonChannel, prior: Discrete, target: str) -> Conditioner:
    rates = channel.rates(prior.atoms)
    poison = jnp.where(prior.is_valid() & (rates >= 0).all(), 0, jnp.nan)
    log_weights = jnp.log(prior.weights / prior.weights.sum()) + poison

    # With the floor, counts that no atom could give go to the atoms that come closest.
    log_likelihoods = _count_likelihoods(jnp.where(rates > 0, rates, floor_rates(rates)))

    def condition(_key: Array, y: Array) -> Belief:
        belief = _Weighted(prior.atoms, (log_weights + log_likelihoods(y))[None])
        possible = (prior.weights > 0) & ((rates == 0).astype(y.dtype) @ y == 0)
        belief.log_evidence += jnp.where(possible.any(), 0, -jnp.inf)
        return belief

    return condition, rates.size + prior.dimension


def _count_likelihoods(rates: Array) -> Callable[[Array], Array]:
    """y -> log p(y | rates[k]); for many rates as one product, wherever that does not cancel."""

    def entrywise(y: Array) -> Array:
        return poisson_log_likelihood(y, rates).sum(-1)

    if rates.size < 4096:
        return entrywise
    origin = jax.lax.stop_gradient(rates.mean(0))
    natural = Poisson.natural(rates - origin, rates, origin)
    divergence = unfused(Poisson.divergence(rates - origin, natural, origin).sum(1))

    def product(y: Array) -> Array:
        return natural @ (y - origin) - divergence + poisson_log_likelihood(y, origin).sum()

    def log_likelihoods(y: Array) -> Array:
        # A likely atom's terms are about as large as those of an atom at y itself.
        offset = y - origin
        size = jnp.abs(offset * Poisson.natural(offset, jnp.maximum(y, 1), origin)).sum()
        return jax.lax.cond(in_whole_batch(size * epsilon(y) < 1e-4), product, entrywise, y)

    return log_likelihoods


def gaussian_sources(channel: GaussianChannel, prior: Source, target: str) -> Conditioner:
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
            return _Weighted(locations(source), log_joint)
        mixture = source.circular() if circular else source
        return _Gaussians(
            mixture, log_joint, frame @ channel.phi, factor.whitener, white, noise.covs
        )

    return condition, means.size + source.dimension


class _Gaussians(_Weighted):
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
        super().__init__(source.means, log_joint)
        self.source, self.phi, self.noise_covs = source, phi, noise_covs
        self.precisions = adjoint(whitener) @ whitener
        self.solved = unfused((whitener.conj() * white[..., None]).sum(-2))  # C⁻¹(y − μ)
        self.gains = covariance.cross(source.covs, phi)

    def mean(self, mask: Array | None = None) -> Array:
        pulls = (self._probs(mask)[..., None] * self.solved).sum(0)
        return super().mean(mask) + jnp.einsum("knm,km->n", self.gains, pulls)

    def covariance(self) -> Array:
        probs, total = self._probs(None), self.component_probs
        given = probs / jnp.where(total > 0, total, 1)
        pulls = unfused((given[..., None] * self.solved).sum(0))
        spread = self.solved - pulls
        explained = jnp.einsum("lk,lkij->kij", probs, self.precisions)
        explained -= jnp.einsum("lk,lki,lkj->kij", probs, spread, spread.conj())
        centred = self.points - self.mean() + jnp.einsum("knm,km->kn", self.gains, pulls)
        within = covariance.weighted_sum(self.source.covs, total, self.source.dimension)
        within -= jnp.einsum("kai,kbi->ab", self.gains @ explained, self.gains.conj())
        return within + (centred.T * total) @ centred.conj()

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Draw from the prior, then move each draw by the gain times its own residual."""
        pick_key, signal_key, noise_key = jax.random.split(key, 3)
        noise, component = self._pick(pick_key, num_samples)
        x = self.source.sample_components(signal_key, component)
        normals = jax.random.normal(noise_key, (num_samples, len(self.phi)), self.solved.dtype)
        roots = covariance.matrix_root(self.noise_covs)

        def shift(row: tuple[Array, Array, Array, Array]) -> Array:
            b, k, draw, normal = row
            residual = self.phi @ (draw - self.points[k]) + roots[b] @ normal
            return draw + self.gains[k] @ (self.solved[b, k] - self.precisions[b, k] @ residual)

        return map_rows(shift, (noise, component, x, normals), self.phi.size, None), component
