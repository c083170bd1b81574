"""The posterior of a Gaussian mixture under photon noise.

Y depends on X only through the light Z = ΦX, so X given Z and the component is the usual Gaussian
conditional. With G = ΩΦᵀ, u = Z − Φμ and C = ΦΩΦᵀ,

    E[X | y] = μ + G E[C⁻¹u | y],    Cov[X | y] = Ω − G (C⁻¹ − Cov[C⁻¹u | y]) Gᵀ.

Expectation propagation gives both moments, and the evidence.
"""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.base import Belief, Conditioner
from bregmi.conditioners.gaussians import GaussianComponents
from bregmi.conditioners.propagation import Approximation, propagate
from bregmi.conditioners.rates import Light, push_light, rounding_error
from bregmi.core.draws import map_rows
from bregmi.core.factor import factorize
from bregmi.core.sampling import normals, uniforms
from bregmi.core.xla import without_loops
from bregmi.priors import GaussianMixture

# Nats of estimated error in the log-evidence, averaged over the posterior of the components. A
# class probability is then off by a quarter of this at most.
_MOST_ERROR = 0.25
# Of the chain behind each sample. 64 bring the variance within 2% where a third of it is clipped.
_STEPS = 64


def condition_gaussian_light(channel: Channel, prior: GaussianMixture, target: str) -> Conditioner:
    (light, valid), form = push_light(channel, prior), channel.standard_form(True)
    count, m = light.means.shape
    covs, rounding = jnp.moveaxis(light.covs, 0, -1), rounding_error(light)

    def condition(_key: Array, y: Array) -> Belief:
        y = form.standardize(y)
        fit = propagate(
            light.detector, jnp.broadcast_to(y[:, None], (m, count)), light.means.T, covs
        )
        log_joint = jnp.log(light.weights) + fit.log_evidence + form.log_constant(y)
        error = jax.nn.softmax(log_joint) @ jnp.minimum(jnp.abs(fit.error), 10) + rounding
        resolved = error <= _MOST_ERROR
        log_joint += jnp.where(valid & resolved, 0, jnp.nan)
        # An invalid model is NaN for its own reason.
        diagnostics = {"error": error, "resolved": resolved | ~valid}
        return _ClippedGaussians(prior, channel.phi, light, y, fit, log_joint, diagnostics)

    return Conditioner(condition, count * m * (4 * m + 256 * form.noise.width))


class _ClippedGaussians(GaussianComponents):
    def __init__(
        self,
        prior: GaussianMixture,
        phi: Array,
        light: Light,
        y: Array,
        fit: Approximation,
        log_joint: Array,
        diagnostics: dict[str, Array],
    ) -> None:
        solved, precisions = (jnp.moveaxis(each, -1, 0)[None] for each in fit.moments())
        super().__init__(prior, log_joint[None], phi, precisions, solved, **diagnostics)
        self.light, self.y, self.sites = light, y, fit.cavities

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        """Draw the light by a Markov chain, and move a draw from the prior to match it."""
        pick_key, signal_key, chain_key = jax.random.split(key, 3)
        component = self.pick(pick_key, num_samples)[0]
        x = self.source.sample_components(signal_key, component)
        prior = factorize(self.light.covs)
        precision = prior.root.mT @ (self.sites.precisions.T[..., None] * prior.root)
        roots = prior.root @ factorize(precision + jnp.eye(len(self.y), dtype=x.dtype)).whitener.mT

        def shift(row: tuple[Array, Array, Array]) -> Array:
            key, k, draw = row
            residual = self._chain(key, k, roots[k]) - self.phi @ (draw - self.source.means[k])
            return draw + self.gains[k] @ (residual @ prior.whitener[k].T @ prior.whitener[k])

        keys = jax.random.split(without_loops(chain_key), num_samples)
        width = self.phi.size + _STEPS * len(self.y)
        x = map_rows(shift, (keys, component, x), width, None)
        return jnp.where(jnp.isnan(self.log_evidence), jnp.nan, x), component

    def _chain(self, key: Array, k: Array, root: Array) -> Array:
        """A draw of u, by Crank-Nicolson steps (Cotter et al. 2013) about the Gaussian fit.

        Those keep the fit invariant, so Metropolis's ratio is that of likelihoods to sites.
        """
        sites, detector, dtype = self.sites, self.light.detector, root.dtype
        mean, pulls, precisions = sites.means[:, k], sites.pulls[:, k], sites.precisions[:, k]

        def height(offset: Array) -> Array:
            rates = detector.rates(self.light.means[k] + mean + offset)
            site = (pulls - precisions * offset / 2) @ offset
            return detector.noise.log_likelihood(self.y, rates) - site

        def step(state: tuple[Array, Array], numbers: tuple[Array, Array]) -> tuple[tuple, None]:
            (offset, old), (fresh, (turn, u)) = state, numbers
            trial = jnp.cos(turn * jnp.pi / 2) * offset + jnp.sin(turn * jnp.pi / 2) * fresh
            new = height(trial)
            accepts = jnp.log(u) < new - old
            return (jnp.where(accepts, trial, offset), jnp.where(accepts, new, old)), None

        normal_key, uniform_key = jax.random.split(key)
        draws = normals(normal_key, (_STEPS + 1, len(root)), dtype) @ root.T
        numbers = draws[1:], uniforms(uniform_key, (_STEPS, 2), dtype)
        return mean + jax.lax.scan(step, (draws[0], height(draws[0])), numbers)[0][0]
