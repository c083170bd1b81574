"""One batch of draws under a continuous prior, with particles from each of three samplers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import StandardForm
from bregmi.conditioners.annealing import anneal_both_ways
from bregmi.conditioners.latents import LatentModel, floored_means
from bregmi.conditioners.proposal import fit_modes, mean_to_median, mirrored_pairs, normals_per_pair
from bregmi.core.draws import Plan, average
from bregmi.core.numerics import epsilon, select, symmetric
from bregmi.core.pytree import Pytree, static, unchecked_replace
from bregmi.core.sampling import fixed_normals, key_of, normal_quantile, normals
from bregmi.core.xla import computed_once, without_loops
from bregmi.estimators.contrasts import Centred, of_own
from bregmi.estimators.faint import amplified
from bregmi.estimators.jackknife import SHARES, Combined, Series, combine
from bregmi.estimators.labels import LabelInformation
from bregmi.estimators.particles import EntrywiseParticles, SharedParticles, Summary
from bregmi.noise import ExponentialFamily, NoiseModel

# With more latents than rows, rounding adds ε (mean / noise)² to each draw's slope. Past this, it
# is a tenth of the slope in a default call.
_MOST_SLOPE_ROUNDING = 30.0


class SampledModel(Pytree):
    """What the gradient is taken in.

    Attributes:
        source: the prior's decoder, or the prior itself if it has only a sampler.
        unseen: see `Prior.unseen_covariance`.
    """

    weights: Array
    source: Any
    form: StandardForm
    unseen: Array | None
    latents: int | None = static()
    rows: int = static()
    width: int = static()  # of a signal

    def variables(self, in_prior: bool) -> "SampledModel":
        """The floating-point arrays, but the prior's own only if `in_prior`."""
        floats = eqx.filter(self, eqx.is_inexact_array)
        return floats if in_prior else unchecked_replace(floats, source=None, unseen=None)

    def vjp(self, function: Callable[["SampledModel"], Any], in_prior: bool, **options: Any) -> Any:
        variables = self.variables(in_prior)
        return jax.vjp(lambda some: function(eqx.combine(some, self)), variables, **options)

    @property
    def model(self) -> LatentModel:
        assert self.latents is not None
        return LatentModel(self.source, self.form, (len(self.weights), self.latents))

    @property
    def particle_size(self) -> int:
        """About how many numbers one particle of every component holds."""
        per_row = 4 * self.form.noise.width
        return len(self.weights) * (max(self.latents or 0, self.width) + per_row * self.rows)

    def draw_signals(self, key: Array, count: int, common: bool) -> Array:
        """(K, count, n); with `common`, all components use the same random numbers."""
        if self.latents is None:
            return self.source.held(jax.lax.stop_gradient).sample_each(key, count, common)
        shape = 1 if common else len(self.weights), count, self.latents
        return self.model.signals(normals(key, shape, self.weights.dtype))


class Task(NamedTuple):
    """What all the batches of one call share."""

    problem: SampledModel
    estimator: LabelInformation
    signal: bool  # or else the class
    in_prior: bool  # whether the gradient in the prior's own parameters is needed


class BatchMeans(NamedTuple):
    """Means over a batch's draws, with an entry for each replicate, and the mean gradient."""

    figures: Array  # (2 + len(Series), replicates): `Responsibilities.series`, and then `Series`
    gradient: SampledModel


def from_prior_draws(key: Array, plan: Plan, task: Task, size: int, sets: Array) -> BatchMeans:
    """All draws share `sets` × `size` particles in each half of each component.

    One set is held at a time. A first pass over the sets sums the evidence, and a second takes
    the gradient; the last set serves both. The draws come from particles of the first set.
    """
    problem, estimator, signal, in_prior = task
    count, m, noise = len(problem.weights), problem.rows, problem.form.noise
    signal_key, draw_key = jax.random.split(key if problem.latents is None else without_loops(key))
    is_product = isinstance(noise, ExponentialFamily)
    kind: Any = SharedParticles if is_product else EntrywiseParticles

    def means_of(number: Array, problem: SampledModel) -> tuple[Array, Any]:
        # Common numbers make classes that are alike cancel, but give the signal fewer particles.
        x = problem.draw_signals(jax.random.fold_in(signal_key, number), 2 * size, not signal)
        responses, baseline = problem.form.response(x), problem.form.baseline
        weights = jax.lax.stop_gradient(estimator.weights)
        means, gain = amplified(noise, weights, responses, baseline, allowed=sets == 1)
        means = noise.floored(means, weights @ means.mean(1))
        halves = means.reshape(count, 2, *[1] * (not is_product), size, m)
        return halves, (x, gain)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        # Neighbouring draws take neighbouring particles, so that none is used much more often.
        own, slot = estimator.pick(u[1]), (u[0] * plan.num_samples).astype(jnp.int32) % (2 * size)

        def visit(step: Array, state: tuple) -> tuple[_Draw, Summary, Array, SampledModel]:
            of_set = functools.partial(means_of, step % sets)
            halves, pull, (x, gain) = problem.vjp(of_set, in_prior, has_aux=True)
            means = halves.reshape(count, -1, m)[own, slot]
            y, ratio = noise.weighted_draw(u[2:].T, means)
            draw = _Draw(
                computed_once(y), weight * ratio, own, slot // size, x[own, slot], means, gain
            )
            draw = select(step == 0, draw, state[0])
            particles = kind(noise, draw.y, halves, noise.statistic(draw.y, draw.means))
            part = particles.summary
            total = select(step == 0, part, select(step < sets, state[1].joined(part), state[1]))
            whole, is_lost = total.averaged(sets), _is_rounded(noise, draw.means, 1)
            terms = combine(noise, estimator, whole, own, draw.weight, signal, is_lost)
            weights = terms.gradient_weights.of_part(noise, whole, part, sets, signal)
            by_noise, by_means = particles.gradient(weights, signal)
            gradient = _with_noise(pull(by_means)[0], by_noise)
            gradient = jax.tree.map(
                lambda a, b: a + jnp.where(step >= sets, b, 0), gradient, state[3]
            )
            gradient = _with_direct_terms(gradient, task, whole, terms, draw)
            return draw, total, _figures(terms), gradient

        zeros, rows = jnp.zeros_like(weight), jnp.zeros((len(weight), m), weight.dtype)
        signals = jnp.zeros((len(weight), problem.width), weight.dtype)
        halves = jnp.zeros((count, 2, *rows.shape), weight.dtype)
        blank = (
            _Draw(rows, zeros, own, own, signals, rows, zeros[0]),
            Summary(halves[..., 0], halves[..., 0], Centred(halves, halves)),
            jnp.zeros((2 + len(Series._fields), len(weight)), weight.dtype),
            jax.tree.map(jnp.zeros_like, problem.variables(in_prior)),
        )
        draw, _, figures, gradient = jax.lax.fori_loop(0, 2 * sets - 1, visit, blank)
        # The gain has multiplied information by its square, but not the shares of draws.
        in_nats = np.array([True, True, *(name not in SHARES for name in Series._fields)])
        scaled = jnp.where(in_nats[:, None], figures / draw.gain**2, figures)
        scaled = scaled.at[1].set(figures[:2].sum(0) - scaled[0])  # the entropy that remains
        return scaled, jax.tree.map(lambda leaf: leaf / draw.gain**2, gradient)

    # A chunk draws its particles anew, so it is as large as memory allows.
    width = count * size // 8 if is_product else 2 * count * size * m * noise.width
    dimension, dtype = 2 + noise.uniforms_per_row * m, problem.weights.dtype
    return BatchMeans(
        *average(integrand, draw_key, plan, dimension=dimension, width=width, dtype=dtype)
    )


def from_own_particles(key: Array, plan: Plan, task: Task, steps: Array | int) -> BatchMeans:
    """Each draw has its own particles: from a fitted proposal, or two chains of `steps` > 0."""
    problem, estimator, signal, in_prior = task
    model, m, noise, dtype = problem.model, problem.rows, problem.form.noise, problem.weights.dtype
    count, d = model.shape
    each = problem.particle_size
    # Pairs in each half. Few leave more bias; many cost more than annealing the hard cases does.
    pairs = min(max(2**11 // each, 4), 32)
    x = model.signals(fixed_normals(1, 64, d, dtype=dtype))
    raised = mean_to_median(model, x, m)

    def particles_of(key: Array, y: Array, own: Array, latents: Array) -> tuple[Array, Array]:
        fit = fit_modes(model, y, raised)
        fresh = normals(key, (2 * pairs, max(normals_per_pair(model, m), d)), dtype)

        def proposed() -> tuple[Array, Array]:
            z, logs = mirrored_pairs(
                model, fit, fresh[:, : normals_per_pair(model, m)], (own, latents)
            )
            return z.reshape(count, 2, -1, d), logs.reshape(count, 2, -1)

        def annealed() -> tuple[Array, Array]:
            backwards = (jnp.arange(count) == own)[:, None] & (jnp.arange(2) == 0)
            starts = jnp.where(backwards[..., None], latents, fresh[:2, :d])
            chains = key, model, y, fit.stiffness, starts, backwards, jnp.asarray(steps), 2 * pairs
            z, logs = anneal_both_ways(*chains)
            return z, jnp.broadcast_to(logs[..., None], z.shape[:-1])

        if isinstance(steps, int):
            return annealed() if steps else proposed()
        return jax.lax.cond(steps > 0, annealed, proposed)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own, latents = estimator.pick(u[0]), normal_quantile(u[-d:].T)
        x = of_own(model.signals(latents[None]), own)
        own_means = floored_means(model.form, x)
        y, ratio = noise.weighted_draw(u[1:-d].T, own_means)
        y = computed_once(y)
        # A draw's key comes from its point, so it does not depend on chunks or devices.
        keys = jax.vmap(lambda u: without_loops(key_of(u)), 1)(u)
        z, logs = jax.vmap(particles_of, out_axes=2)(keys, y, own, latents)
        means, pull = problem.vjp(lambda problem: problem.model.means(z), in_prior)
        particles = EntrywiseParticles(
            noise, y, means, noise.statistic(y, own_means), logs, steps > 0
        )
        draw = _Draw(y, weight * ratio, own, jnp.zeros_like(own), x, own_means, 1.0)
        limit = (_MOST_SLOPE_ROUNDING * epsilon(y)) ** 0.5 if signal and d > m else 1
        is_lost = _is_rounded(noise, own_means, limit)
        terms = combine(noise, estimator, particles.summary, own, draw.weight, signal, is_lost)
        by_noise, by_means = particles.gradient(terms.gradient_weights, signal)
        gradient = _with_noise(pull(by_means)[0], by_noise)
        return _figures(terms), _with_direct_terms(gradient, task, particles.summary, terms, draw)

    # Small chunks, as a chunk waits for its slowest fit.
    options = {"dimension": 1 + noise.uniforms_per_row * m + d, "dtype": dtype}
    series, gradient = average(integrand, key, plan, width=max(16 * pairs * each, 2**20), **options)  # type: ignore[arg-type]
    return BatchMeans(series, gradient)


class _Draw(NamedTuple):
    """A chunk of measurements, and the particles that they came from."""

    y: Array
    weight: Array
    component: Array
    half: Array
    x: Array
    means: Array
    gain: Array | float


def _is_rounded(noise: NoiseModel, means: Array, limit: float) -> Array | bool:
    """Whether the rounding of any mean is more than `limit` times its noise."""
    deviation = noise.deviation(means)
    return deviation is not None and (epsilon(means) * jnp.abs(means) > limit * deviation).any(-1)


def _figures(terms: Combined) -> Array:
    return jnp.concatenate([terms.posterior.series, jnp.stack(terms.series)])


def _with_noise(gradient: SampledModel, by_noise: NoiseModel) -> SampledModel:
    return unchecked_replace(gradient, form=unchecked_replace(gradient.form, noise=by_noise))


def _with_direct_terms(
    gradient: SampledModel, task: Task, summary: Summary, terms: Combined, draw: _Draw
) -> SampledModel:
    """`gradient` with the slopes that do not pass through the particles."""
    problem, estimator, signal, in_prior = task
    unseen = None
    if in_prior and problem.unseen is not None:
        unseen = _price_gradient(problem, estimator, summary.mean, terms, draw, signal)
    return unchecked_replace(gradient, weights=terms.weights_gradient, unseen=unseen)


def _price_gradient(
    problem: SampledModel,
    estimator: LabelInformation,
    means: Centred,
    terms: Combined,
    draw: _Draw,
    signal: bool,
) -> Array:
    """The slope in the covariance of log X: half the mean Hessian in log X, by Price's theorem.

    With J the Jacobian of the means in log X, s the gradient in the means and t the likelihood's
    score, that Hessian is diag(Jᵀs) + (Jᵀs + Jᵀt)(Jᵀt)ᵀ, without the first Jᵀt for the class.
    """
    noise, like = problem.form.noise, problem.unseen
    assert like is not None
    index = draw.component, draw.half, jnp.arange(len(draw.y))
    slopes = terms.gradient_weights.slopes[index]
    if signal:
        slopes += noise.link(draw.means, means.value[index])
    pull = jax.vjp(problem.form.response, draw.x)[1]
    first, score = (
        (draw.gain * draw.x * pull(each)[0])[:, : like.shape[1]]
        for each in (slopes, noise.score(draw.y, draw.means))
    )
    ratio = draw.weight * (estimator.weights / estimator.proposal)[draw.component]
    shares = jax.nn.one_hot(draw.component, len(like), dtype=like.dtype, axis=0) * ratio
    second = first + signal * score
    if like.ndim == 2:
        return shares @ (first + second * score) / 2
    crossed = symmetric(jnp.einsum("kd,di,dj->kij", shares, second, score))
    return (crossed + (shares @ first)[..., None] * jnp.eye(like.shape[1], dtype=like.dtype)) / 2
