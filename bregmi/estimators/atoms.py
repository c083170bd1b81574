"""Information about atoms, on either channel (Wang et al., Theorems 1, 2, 6 and 7).

With posterior weights p_k, the natural parameter θ and the posterior mean μ̂,

    ∂I/∂μ_k = E[ p_k (θ(μ̂_G) − θ(μ̂)) ],

where μ̂_G is the posterior mean within the class of atom k, or the atom itself for the signal.
This is the Bregman form of the gradient, averaged over the posterior.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.draws import Plan, average
from bregmi.core.numerics import tiny
from bregmi.core.sampling import normal_quantile, poisson_quantile
from bregmi.core.xla import computed_once, unfused
from bregmi.estimators.labels import LabelInformation, Term, can_expand
from bregmi.estimators.tiles import in_tiles
from bregmi.inference.families import Family, Poisson

Kernel = Callable[[Array, Array, Array], tuple[Array, Any]]

# With this few rates in all, matrix products are not worth compiling.
_FEW = 128


def atom_information(
    key: Array,
    plan: Plan,
    family: Family,
    estimator: LabelInformation,
    means: Array,
    repeat: Array | None = None,
) -> Term:
    """I(G; Y) for atoms with mean measurements (K, m); the gradient is in (weights, means).

    With `repeat`, the draws are paired with another term's, so the atoms keep their order.
    """
    estimate = functools.partial(_tiled_information, key, plan, family, repeat)
    if means.size <= _FEW:
        return estimate(estimator, means)
    return in_tiles(estimate, estimator, means, means.shape[1])


def _tiled_information(
    key: Array,
    plan: Plan,
    family: Family,
    repeat: Array | None,
    estimator: LabelInformation,
    means: Array,
) -> Term:
    count, m = means.shape
    origin = estimator.weights @ means
    kernel, width = _about_each_draw(family, estimator, means, origin), count * m
    if count * m > _FEW:
        natural = family.natural(means - origin, means, origin)
        divergence = family.divergence(means - origin, natural, origin)
        size = (jnp.abs(natural * (means - origin)) + divergence).sum(1).max()
        fast = _about_one_origin(
            family, estimator, means, origin, natural, unfused(divergence.sum(1))
        )
        kernel = functools.partial(jax.lax.cond, can_expand(size), fast, kernel)
        width = max(count, width // (16 if estimator.labels is None else min(estimator.tile, 16)))
        if repeat is None:
            # Along the line to the farthest atom, which is usually the main axis of the cloud.
            # Neighbours then share a stratum, which cuts the variance for spectra 5 to 40 times.
            farthest = natural[divergence.sum(1).argmax()]
            estimator = estimator.stratified_by((means - origin) @ farthest)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own = estimator.pick(u[0])
        y, ratio = draw_measurements(family, u[1:], means[own].T)
        return kernel(y, own, weight * ratio)

    series, gradient = average(
        integrand, key, plan, dimension=m + 1, width=width + m, dtype=means.dtype, repeat=repeat
    )
    return estimator.term(series, plan.num_samples, gradient)


def draw_measurements(family: Family, u: Array, means: Array) -> tuple[Array, Array | float]:
    """Measurements (m, draws) and their importance weights."""
    if family is not Poisson:
        return means + normal_quantile(u), 1.0
    # In dim light the rare photons carry all of the information, so they are drawn more often.
    raised = jnp.maximum(means, 0.25 / len(means))
    y = poisson_quantile(u, raised)
    return y, jnp.exp((y * jnp.log(means / raised) + (raised - means)).sum(0))


def _about_one_origin(
    family: Family,
    estimator: LabelInformation,
    means: Array,
    origin: Array,
    natural: Array,
    divergence: Array,
) -> Kernel:
    """Everything as matrix products, which cancel if atoms are hundreds of deviations apart."""
    count, m = means.shape
    # Offsets from the least mean are not negative, so a posterior mean near zero stays exact.
    least = means.min(0)
    excess, column = (means - least).T, origin[:, None]
    tiled_excess = estimator.as_tiles(means - least).mT

    def natural_at(mean_excess: Array) -> Array:
        offset = mean_excess - (origin - least)[:, None]
        return family.natural(offset, mean_excess + least[:, None], column)

    def kernel(y: Array, own: Array, weight: Array) -> tuple[Array, Any]:
        posterior = estimator.weigh(natural @ (y - column) - divergence[:, None], own, weight)
        probs, importance = posterior.probs, posterior.importance
        if estimator.labels is None:
            rows = jnp.concatenate([natural_at(excess @ probs) * importance, importance[None]])
            sums = probs @ rows.T
            return posterior.with_gradient(natural * sums[:, -1:] - sums[:, :-1])
        tiles = estimator.as_tiles(probs)
        within = estimator.tiles_by_class(tiled_excess @ tiles)
        class_excess = within / jnp.maximum(posterior.class_probs, tiny(y))[:, None]
        # One array, or XLA would compute the overall mean's logarithm again for each class.
        naturals = natural_at(jnp.concatenate([class_excess, unfused(within.sum(0))[None]]))
        naturals = computed_once(naturals)
        contrast = (naturals[:-1] - naturals[-1]) * importance
        sums = tiles @ unfused(contrast)[estimator.tile_labels].mT
        return posterior.with_gradient(sums.reshape(count, m))

    return kernel


def _about_each_draw(
    family: Family, estimator: LabelInformation, means: Array, typical: Array
) -> Kernel:
    """Entry by entry, with each draw as its own origin: right at any separation or brightness."""
    atoms = means[..., None]

    def kernel(y: Array, own: Array, weight: Array) -> tuple[Array, Any]:
        origin = family.origin_near(y, typical[:, None])
        offsets = atoms - origin
        natural = family.natural(offsets, atoms, origin)
        terms = natural * (y - origin) - family.divergence(offsets, natural, origin)
        posterior = estimator.weigh(terms.sum(1), own, weight)
        probs = posterior.probs[:, None]
        overall = family.natural(
            unfused((probs * offsets).sum(0)), means.T @ posterior.probs, origin
        )
        if estimator.labels is not None:
            mass = jnp.maximum(posterior.class_probs, tiny(y))[:, None]
            offset, mean = (estimator.by_class(probs * each) / mass for each in (offsets, atoms))
            natural = family.natural(offset, jnp.maximum(mean, means.min(0)[:, None]), origin)
            natural = natural[estimator.labels]
        return posterior.with_gradient((probs * (natural - overall) * posterior.importance).sum(-1))

    return kernel
