"""A Laplace fit to each component (Wang et al., eq 50 and 51), on a numpyro model.

The evidence integrates the likelihood against the prior; the printed eq 51 has the posterior there.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.base import Belief, Conditioner, WeightedSamples
from bregmi.conditioners.latents import LatentModel
from bregmi.conditioners.proposal import fit_modes
from bregmi.core import checks
from bregmi.core.factor import Factor, factorize
from bregmi.core.numerics import epsilon, select, symmetric
from bregmi.core.sampling import categorical_quantile, uniforms
from bregmi.core.xla import inner
from bregmi.priors import LogNormalMixture, Prior

_MAX_STEPS, _MAX_LATENTS = 60, 4096
_STEP_LENGTHS = (1.0, 0.5, 0.1, 2.0, 0.0)
_TOLERANCE = 1e-4  # nats that a Newton step could still gain
_PAIRS = 512


def numpyro_model(model: LatentModel, y: Array) -> None:
    """Each component's latent normals, and the likelihood of the standardised `y` under each."""
    import numpyro

    normal = numpyro.distributions.Normal(jnp.zeros(model.shape, y.dtype)).to_event(1)
    with numpyro.plate("components", model.shape[0]):
        latents = jnp.asarray(numpyro.sample("latents", normal))
        numpyro.factor("y", model.noise.log_likelihood(y, model.means(latents)))


class _Search(NamedTuple):
    steps: Array
    following: Array
    damping: Array
    mode: Array
    log_joint: Array
    factor: Factor
    definite: Array
    converged: Array


def _find_modes(key: Array, model: LatentModel, y: Array) -> _Search:
    """Newton's method, damped wherever the curvature is not positive definite."""
    from numpyro.infer.util import compute_log_probs

    def log_joint(z: Array) -> Array:
        sites = compute_log_probs(numpyro_model, (model, y), {}, {"latents": z}, False)[0]
        return sites["latents"] + sites["y"]

    shape = model.shape
    identity = jnp.eye(shape[1], dtype=y.dtype)
    lengths = jnp.array(_STEP_LENGTHS, y.dtype)[:, None]

    def step(state: _Search) -> _Search:
        z = state.following
        slope, bend = jax.linearize(jax.grad(lambda z: log_joint(z).sum()), z)
        curvature = -symmetric(jax.vmap(bend, 1, 1)(jnp.broadcast_to(identity, (*shape, shape[1]))))
        factor = factorize(curvature + state.damping[:, None, None] * identity)
        usable = jnp.isfinite(factor.half_logdet)
        white = inner(factor.whitener, slope[:, None])
        move = jnp.where(usable[:, None], inner(factor.whitener, white[..., None], 1), 0)
        trials = z[:, None] + lengths * move[:, None]
        scores = jnp.nan_to_num(jax.vmap(log_joint, 1, 1)(trials), nan=-jnp.inf)
        definite = usable & (state.damping == 0)
        left = (white**2).sum(-1) / 2
        converged = definite & (left < _TOLERANCE + 8 * epsilon(y) * jnp.abs(scores[:, -1]))
        eased = jnp.where(state.damping > 0.05, state.damping / 4, 0)
        damping = jnp.where(usable, eased, jnp.maximum(3 * state.damping, 0.25))
        following = jnp.take_along_axis(trials, scores.argmax(1)[:, None, None], 1)[:, 0]
        factor = jax.vmap(select)(usable, factor, state.factor)
        return _Search(
            state.steps + 1, following, damping, z, scores[:, -1], factor, definite, converged
        )

    # A symmetric start would stay on the ridge where a saddle lies, so it is nudged off.
    start = fit_modes(model, y).point
    start += 0.02 * jax.random.normal(key, shape, y.dtype)
    zeros, no = jnp.zeros(shape[0], y.dtype), jnp.zeros(shape[0], bool)
    unit = jnp.broadcast_to(identity, (*shape, shape[1]))
    first = _Search(jnp.array(0), start, zeros, start, zeros, Factor(unit, unit, zeros), no, no)
    return jax.lax.while_loop(lambda s: ~s.converged.all() & (s.steps < _MAX_STEPS), step, first)


class _Laplace(WeightedSamples):
    """Moments come from mirrored draws, except a log-normal mean, which has a formula."""

    def __init__(
        self, key: Array, prior: Prior, model: LatentModel, fit: _Search, shift: Array
    ) -> None:
        self.model, self.fit = model, fit
        count, d = fit.mode.shape
        normals = jax.random.normal(key, (count, _PAIRS, d), fit.mode.dtype)
        x = self._signals(jnp.concatenate([normals, -normals], 1))
        evidence = fit.log_joint + d / 2 * jnp.log(2 * jnp.pi) - fit.factor.half_logdet
        unused = prior.weights == 0
        super().__init__(
            x,
            jnp.broadcast_to((evidence + prior.log_weights)[:, None], x.shape[:2]),
            shift - jnp.log(x.shape[1]),
            converged=(fit.converged | unused).all(),
            positive_definite=(fit.definite | unused).all(),
        )
        if isinstance(prior, LogNormalMixture):
            peak, push = jax.linearize(model.decode, fit.mode)
            spread = jax.vmap(push, 1, 1)(fit.factor.whitener) / jnp.maximum(peak, 1e-30)[:, None]
            self.means = peak * jnp.exp((spread**2).sum(1) / 2)
        else:
            self.means = x.mean(1)

    def _signals(self, normals: Array) -> Array:
        return self.model.signals(self.fit.mode[:, None] + normals @ self.fit.factor.whitener)

    def mean(self, mask: Array | None = None) -> Array:
        log_joint = self.log_joint[:, 0]
        kept = log_joint if mask is None else jnp.where(mask, log_joint, -jnp.inf)
        return jax.nn.softmax(kept) @ self.means

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        pick_key, normal_key = jax.random.split(key)
        (count, d), dtype = self.fit.mode.shape, self.fit.mode.dtype
        u = uniforms(pick_key, (num_samples,), dtype)
        component = categorical_quantile(u, jnp.cumsum(self.component_probs))
        x = self._signals(jax.random.normal(normal_key, (count, num_samples, d), dtype))
        return x[component, jnp.arange(num_samples)], component


def laplace(channel: Channel, prior: Prior, target: str) -> Conditioner:
    model = LatentModel.of(channel, prior)
    count, d = model.shape
    checks.as_count("for a Laplace fit, the prior's latent dimension", d, high=_MAX_LATENTS)

    def condition(key: Array, y: Array) -> Belief:
        search_key, draw_key = jax.random.split(key)
        y = model.form.standardize(y)
        fit = _find_modes(search_key, model, y)
        return _Laplace(draw_key, prior, model, fit, model.form.log_constant(y))

    return Conditioner(condition, 8 * count * (d + _PAIRS) * max(d, prior.dimension))
