"""The posterior of a Gaussian mixture under photon noise.

Y depends on X only through the light Z = ΦX, so X given Z and the component is the usual Gaussian
conditional. With F = ΩΦᵀ, u = Z − Φμ and C = ΦΩΦᵀ,

    E[X | y] = μ + F E[C⁻¹u | y],    Cov[X | y] = Ω − F (C⁻¹ − Cov[C⁻¹u | y]) Fᵀ.

Both moments and the evidence come from a Gaussian site for each row's likelihood. In bright light
that is its parabola about the reading; elsewhere expectation propagation fits it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.base import Belief, Conditioner
from bregmi.conditioners.gaussians import GaussianComponents
from bregmi.conditioners.propagation import Cavities, cavities_of, propagate
from bregmi.conditioners.rates import Light, push_light, rounding_error
from bregmi.core.draws import map_rows
from bregmi.core.factor import factorize
from bregmi.core.numerics import in_whole_batch, select
from bregmi.core.sampling import normals, uniforms
from bregmi.core.xla import without_loops
from bregmi.priors import GaussianMixture

# Nats of estimated error in the log-evidence, averaged over the posterior of the components. A
# class probability is then off by a quarter of this at most.
_MOST_ERROR = 0.25
# The same for the parabolas, which are far cheaper. It asks about 5,000 counts of each row.
_MOST_BRIGHT_ERROR = 0.02
_CLEARANCE = 6.0  # deviations of the noise between a bright reading and darkness, or a full well
# Of the chain behind each sample. Beyond a full well, 64 left the variance 6% short.
_STEPS = 256
# See `propagate`. At the estimator's 1e-3, correlations of clipped rows were 0.05 off.
_SETTLED = 1e-5


class _Fit(NamedTuple):
    """The posterior of each component, with the components last."""

    sites: Cavities
    log_evidence: Array
    error: Array
    solved: Array  # E[C⁻¹u]
    explained: Array  # C⁻¹ − Cov[C⁻¹u]


def condition_gaussian_light(channel: Channel, prior: GaussianMixture, target: str) -> Conditioner:
    (light, valid), form = push_light(channel, prior), channel.standard_form(True)
    count, m = light.means.shape
    covs, rounding = jnp.moveaxis(light.covs, 0, -1), rounding_error(light)

    def error_of(fit: _Fit) -> Array:
        probs = jax.nn.softmax(jnp.log(light.weights) + fit.log_evidence)
        return probs @ jnp.minimum(jnp.abs(fit.error), 10)

    def condition(_key: Array, y: Array) -> Belief:
        y = form.standardize(y)
        bright = _from_parabolas(light, covs, y)
        is_bright = error_of(bright) <= _MOST_BRIGHT_ERROR

        def propagated() -> _Fit:
            rows = jnp.broadcast_to(y[:, None], (m, count))
            found = propagate(light.detector, rows, light.means.T, covs, _SETTLED)
            fit = _Fit(found.cavities, found.log_evidence, found.error, *found.moments())
            return select(is_bright, bright, fit)

        fit = jax.lax.cond(in_whole_batch(is_bright), lambda: bright, propagated)
        error = error_of(fit) + rounding
        resolved = error <= _MOST_ERROR
        log_joint = jnp.log(light.weights) + fit.log_evidence + form.log_constant(y)
        log_joint += jnp.where(valid & resolved, 0, jnp.nan)
        # An invalid model is NaN for its own reason.
        diagnostics = {"error": error, "resolved": resolved | ~valid}
        return _ClippedGaussians(prior, channel.phi, light, y, fit, log_joint, diagnostics)

    # Small chunks stay in a cache, and one dim reading holds fewer bright ones back.
    return Conditioner(condition, max(count * m * (4 * m + 256 * form.noise.width), 2**21))


def _from_parabolas(light: Light, covs: Array, y: Array) -> _Fit:
    """Each likelihood as exp(−(r − y)² / 2d) times its value at the rate r = y, for d = y + σ².

    That leaves out (r − y)³ / 3d². Its posterior mean is the error in the log-evidence, and it
    moves the mean of r by up to 1 / √d deviations.
    """
    detector, readings = light.detector, y - light.detector.dark
    variances = jnp.maximum(detector.variances(readings), 1)[:, None]
    deviations, targets = jnp.sqrt(variances), readings[:, None] - light.means.T
    sites = cavities_of(covs, jnp.broadcast_to(1 / variances, targets.shape), targets / variances)
    # The mean of the parabola's exponential under the cavity.
    of_rows = (jnp.log(sites.kept) - sites.pulls**2 * variances / sites.kept) / 2
    peak = detector.noise.log_likelihood(y, detector.rates(readings))
    misfit = sites.pulls * deviations
    cubic = (misfit * (misfit**2 + 3 * (1 - sites.kept)) / (3 * deviations)).sum(0)
    room = readings if detector.full_well is None else jnp.minimum(readings, detector.full_well - y)
    is_clear = (room > _CLEARANCE * deviations[:, 0]).all()
    error = jnp.where(is_clear, jnp.abs(cubic) + 1 / deviations.min(), jnp.inf)
    return _Fit(sites, sites.log_evidence(of_rows) + peak, error, sites.pulls, sites.explained)


class _ClippedGaussians(GaussianComponents):
    def __init__(
        self,
        prior: GaussianMixture,
        phi: Array,
        light: Light,
        y: Array,
        fit: _Fit,
        log_joint: Array,
        diagnostics: dict[str, Array],
    ) -> None:
        solved, precisions = (
            jnp.moveaxis(each, -1, 0)[None] for each in (fit.solved, fit.explained)
        )
        super().__init__(prior, log_joint[None], phi, precisions, solved, **diagnostics)
        self.light, self.y, self.sites = light, y, fit.sites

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
