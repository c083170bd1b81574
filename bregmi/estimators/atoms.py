"""Information about atoms, under any noise (Wang et al., Theorems 1, 2, 6 and 7).

With posterior weights p_k, and g, θ and v as in `NoiseModel`,

    ∂I/∂μ_k = E[ p_k v_k (θ(ĝ_G) − θ(ĝ)) ],

where ĝ_G is the posterior mean of g within the class of atom k, or that atom's own for the signal.
For Gaussian and Poisson noise this is the gradient's Bregman form, averaged over the posterior.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.core.derivatives import closed_form
from bregmi.core.draws import Plan, average
from bregmi.core.numerics import tiny
from bregmi.core.xla import computed_once, unfused
from bregmi.estimators.contrasts import Centred, class_contrasts, of_own
from bregmi.estimators.faint import amplified
from bregmi.estimators.labels import LabelInformation, Term, can_expand
from bregmi.estimators.result import Estimate, standard_error, unbiased
from bregmi.estimators.tiles import in_tiles
from bregmi.noise import ExponentialFamily, NoiseModel
from bregmi.noise.exponential import Expansion
from bregmi.priors import Discrete

Kernel = Callable[[Array, Array, Array], tuple[Array, Any]]

# With this few rates in all, matrix products are not worth compiling.
_FEW = 128


def discrete_information(
    key: Array, channel: Channel, prior: Discrete, target: str, plan: Plan
) -> Estimate:
    form, weights = channel.standard_form(prior.is_signed), prior.weights / prior.weights.sum()
    responses = form.response(prior.atoms)
    valid = prior.is_valid() & form.noise.is_valid(responses + form.baseline)
    means, gain = amplified(form.noise, weights, responses[:, None], form.baseline)
    labels = prior.given_labels if target == "class" else None
    model = weights, form.noise, means[:, 0]
    value, stderr = _rule(model, (key, labels), (plan, prior.num_classes))
    scale = jnp.where(valid, 1 / gain**2, jnp.nan)
    return unbiased(value * scale, stderr * scale)


@closed_form
def _rule(model: Any, constants: Any, options: tuple[Plan, int]) -> tuple[Array, Array, Any]:
    (weights, noise, means), (key, labels), (plan, num_classes) = model, constants, options
    estimator = LabelInformation(weights, labels, num_classes)
    term = atom_information(key, plan, noise, estimator, noise.floored(means, means.max(0)))
    (by_weights, by_means), stderr = (
        term.gradient,
        standard_error(term.replicates, term.stderr_floor),
    )
    return term.replicates.mean(), stderr, (by_weights, term.noise_gradient, by_means)


def atom_information(
    key: Array,
    plan: Plan,
    noise: NoiseModel,
    estimator: LabelInformation,
    means: Array,
    repeat: Array | None = None,
) -> Term:
    """I(G; Y) for atoms with mean measurements (K, m); the gradient is in (weights, means).

    With `repeat`, the draws are paired with another term's, so the atoms keep their order.
    """
    estimate = functools.partial(_tiled_information, key, plan, noise, repeat)
    if means.size <= _FEW:
        return estimate(estimator, means)
    return in_tiles(estimate, estimator, means, means.shape[1])


def _tiled_information(
    key: Array,
    plan: Plan,
    noise: NoiseModel,
    repeat: Array | None,
    estimator: LabelInformation,
    means: Array,
) -> Term:
    count, m = means.shape
    kernel, width = _entrywise(noise, estimator, means), count * m * noise.width
    if count * m > _FEW:
        origin = estimator.weights @ means
        natural = noise.link(means, origin)
        sizes = jnp.abs(natural * (means - origin)).sum(1)
        if isinstance(noise, ExponentialFamily):
            expansion = noise.expand(means, origin[None])
            fast = _by_products(noise, estimator, means, expansion)
            is_exact = can_expand((sizes + expansion.divergence).max())
            kernel = functools.partial(jax.lax.cond, is_exact, fast, kernel)
            tile = 16 if estimator.labels is None else min(estimator.tile, 16)
            width, sizes = max(count, width // tile), expansion.divergence
        if repeat is None:
            # Along the line to the farthest atom, which is usually the main axis of the cloud.
            # Neighbours then share a stratum, which cuts the variance for spectra 5 to 40 times.
            estimator = estimator.stratified_by((means - origin) @ natural[sizes.argmax()])

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own = estimator.pick(u[0])
        # Mapped over the last axis, so that the long axis of draws stays the fastest.
        y, ratio = jax.vmap(noise.weighted_draw, 1, (1, 0))(u[1:], means[own].T)
        return kernel(y, own, weight * ratio)

    dimension = 1 + noise.uniforms_per_row * m
    series, (by_weights, (by_noise, by_means)) = average(
        integrand, key, plan, dimension=dimension, width=width + m, dtype=means.dtype, repeat=repeat
    )
    term = estimator.term(series, plan.num_samples, (by_weights, by_means))
    return term._replace(noise_gradient=by_noise)


def _by_products(
    noise: ExponentialFamily, estimator: LabelInformation, means: Array, expansion: Expansion
) -> Kernel:
    """Everything as matrix products, which cancel if atoms are hundreds of deviations apart."""
    (count, m), origin, natural = means.shape, expansion.origin[0], expansion.natural
    # Offsets from the least mean are not negative, so a posterior mean near zero stays exact.
    least = means.min(0)
    excess, column = (means - least).T, origin[:, None]
    tiled_excess = estimator.as_tiles(means - least).mT

    def natural_at(mean_excess: Array) -> Array:
        offset = mean_excess - (origin - least)[:, None]
        return noise.contrast(offset, mean_excess + least[:, None], column)

    def kernel(y: Array, own: Array, weight: Array) -> tuple[Array, Any]:
        posterior = estimator.weigh(expansion.log_ratios(y), own, weight)
        probs, importance = posterior.probs, posterior.importance
        if estimator.labels is None:
            rows = jnp.concatenate([natural_at(excess @ probs) * importance, importance[None]])
            sums = probs @ rows.T
            return posterior.with_gradient((noise, natural * sums[:, -1:] - sums[:, :-1]))
        tiles = estimator.as_tiles(probs)
        within = estimator.tiles_by_class(tiled_excess @ tiles)
        class_excess = within / jnp.maximum(posterior.class_probs, tiny(y))[:, None]
        # One array, or XLA would compute the overall mean's logarithm again for each class.
        naturals = natural_at(jnp.concatenate([class_excess, unfused(within.sum(0))[None]]))
        naturals = computed_once(naturals)
        contrast = (naturals[:-1] - naturals[-1]) * importance
        sums = tiles @ unfused(contrast)[estimator.tile_labels].mT
        return posterior.with_gradient((noise, sums.reshape(count, m)))

    return kernel


def _entrywise(noise: NoiseModel, estimator: LabelInformation, means: Array) -> Kernel:
    """Entry by entry: for any noise, and right at any separation or brightness."""
    atoms = means[:, None]

    def kernel(y: Array, own: Array, weight: Array) -> tuple[Array, Any]:
        posterior = estimator.weigh(noise.log_likelihood(y.T, atoms), own, weight)
        values = noise.statistic(y.T, atoms)
        statistics = Centred.about(values, of_own(values, own))
        slopes = class_contrasts(noise, estimator, posterior.probs, statistics)
        shares = posterior.probs * posterior.importance
        terms = unfused(shares[..., None] * slopes), shares * posterior.gains
        surrogate = eqx.filter_grad(lambda pair: pair[0].surrogate(y.T, pair[1][:, None], *terms))
        return posterior.with_gradient(surrogate((noise, means)))

    return kernel
