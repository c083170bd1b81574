"""Continuous priors as weighted draws: from a fitted proposal, by annealing, or from the prior.

Each sampler reports a `doubt`, which passes 1 where its answer cannot be trusted.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel, StandardForm
from bregmi.conditioners.annealing import anneal
from bregmi.conditioners.base import Belief, Conditioner, WeightedSamples
from bregmi.conditioners.latents import LatentModel, floored_means, is_valid
from bregmi.conditioners.proposal import (
    Fit,
    fit_modes,
    mean_to_median,
    mirrored_pairs,
    normals_per_pair,
)
from bregmi.core.numerics import in_whole_batch, select
from bregmi.core.sampling import fixed_normals, normals, pilot_key
from bregmi.core.xla import log_sum, without_loops
from bregmi.priors import Prior

# With fewer effective draws, a class probability is uncertain by more than 0.05.
_LEAST_ESS = 80
_CLEARLY_GOOD = 0.3  # a doubt at which no other key would fail
# Annealing runs this many independent groups of chains. Their spread is its only check, and seven
# degrees of freedom let a spread of four times the limit pass once in 2,000 times.
_GROUPS, _CHAINS, _STEPS = 8, 16, 512
_MOST_SPREAD = 1.5  # nats between the groups' log-evidences; past it their mean is unreliable
_MOST_PROBABILITY_ERROR = 0.1
_EXTRA_STARTS = 4
_NEGLIGIBLE = 7.0  # nats by which a second mode is too low to matter


class _Draws(NamedTuple):
    x: Array  # (K, S, n)
    log_weights: Array  # (K, S); their exponentials average to each component's evidence
    ess: Array
    doubt: Array


def _weighted(prior: Prior, x: Array, log_weights: Array) -> _Draws:
    probs = jax.nn.softmax(log_weights + prior.log_weights[:, None], axis=(0, 1))
    # Components share their random numbers, so their draws do not count separately.
    ess = 1 / (probs.sum(0) ** 2).sum()
    return _Draws(x, log_weights, ess, jnp.nan_to_num(_LEAST_ESS / ess, nan=jnp.inf))


def _judged(sampler: Callable[[Array], _Draws], key: Array) -> _Draws:
    """`sampler(key)`. Unless it is clearly good, a fixed key gives the verdict for every key.

    That key's draws are the answer only if the caller's own fail.
    """

    def attempt(state: tuple[Array, _Draws]) -> tuple[Array, _Draws]:
        number, first = state
        draws = sampler(jax.lax.select(number == 0, key, pilot_key()))
        second = select(first.doubt <= 1, first._replace(doubt=draws.doubt), draws)
        return number + 1, select(first.doubt <= _CLEARLY_GOOD, first, second)

    def is_open(state: tuple[Array, _Draws]) -> Array:
        return (state[0] < 2) & ~in_whole_batch(state[1].doubt <= _CLEARLY_GOOD)

    sampler = jax.jit(sampler)  # so that the shapes and the loop share one trace
    blank = jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.inf), sampler.eval_shape(key))
    return jax.lax.while_loop(is_open, attempt, (jnp.int32(0), blank))[1]


def _belief(
    prior: Prior, form: StandardForm, y: Array, draws: _Draws, valid: Array, **diagnostics: Array
) -> Belief:
    resolved = draws.doubt <= 1
    log_joint = draws.log_weights + prior.log_weights[:, None] - math.log(draws.x.shape[1])
    log_joint += jnp.where(valid & resolved, 0, jnp.nan)
    # An invalid model is NaN for its own reason.
    diagnostics |= {"ess": draws.ess, "resolved": resolved | ~valid}
    return WeightedSamples(draws.x, log_joint, form.log_constant(y), **diagnostics)


def from_prior_draws(channel: Channel, prior: Prior, target: str) -> Conditioner:
    form, count = channel.standard_form(prior.is_signed), len(prior.weights)
    size = count * (prior.dimension + len(channel.phi) * form.noise.width)
    draws = max(min(2**22 // size, 2**15), 256)
    valid = is_valid(form, prior)

    def condition(key: Array, y: Array) -> Belief:
        y = form.standardize(y)

        def sampler(key: Array) -> _Draws:
            x = prior.sample_each(key, draws, common=True)
            return _weighted(prior, x, form.noise.log_likelihood(y, floored_means(form, x)))

        return _belief(prior, form, y, _judged(sampler, key), valid)

    return Conditioner(condition, 4 * draws * size)


def from_proposal(
    channel: Channel, prior: Prior, target: str, anneals: bool = False
) -> Conditioner:
    """With `anneals`, an observation that the proposal does not cover is annealed instead."""
    model, m = LatentModel.of(channel, prior), len(channel.phi)
    (count, d), dtype = model.shape, model.form.baseline.dtype
    size = count * (max(d, prior.dimension) + 4 * m * model.noise.width)
    unit = _GROUPS * _CHAINS
    pairs = 2 * min(max(2**16 // size // unit, 1), 16) * unit
    probes = fixed_normals(1, 64, d, dtype=dtype)
    x = model.signals(probes)
    raised, valid = mean_to_median(model, x, m), is_valid(model.form, prior)

    def condition(key: Array, y: Array) -> Belief:
        y = model.form.standardize(y)
        fit, is_multimodal = _best_fit(model, prior, y, raised, probes[0])
        draws = _judged(functools.partial(_proposed, model, prior, y, fit, pairs), key)
        draws = draws._replace(doubt=jnp.where(is_multimodal, jnp.inf, draws.doubt))
        if not anneals:
            return _belief(prior, model.form, y, draws, valid)
        fails = valid & (draws.doubt > 1)

        def annealed() -> _Draws:
            chains = _judged(functools.partial(_annealed, model, prior, y, fit), key)
            x, logs = (jnp.repeat(each, 2 * pairs // unit, 1) for each in chains[:2])
            return select(fails, chains._replace(x=x, log_weights=logs), draws)

        draws = jax.lax.cond(in_whole_batch(~fails), lambda: draws, annealed)
        return _belief(prior, model.form, y, draws, valid, annealed=fails)

    # Beyond the size of a cache, a chunk only makes more observations wait for the slowest.
    return Conditioner(condition, max(8 * pairs * size, 2**22 if anneals else 0))


def _best_fit(
    model: LatentModel, prior: Prior, y: Array, raised: Array | float, probes: Array
) -> tuple[Fit, Array]:
    """Each component's highest fit among several starts, and whether another mode matters."""
    d = model.shape[1]
    if d > len(y) and model.form.is_linear:
        # The uninformed directions are drawn from the prior, which crosses between such modes.
        return fit_modes(model, y, raised), jnp.array(False)
    half = probes[: _EXTRA_STARTS // 2]
    starts = jnp.concatenate([0.1 * half[:1], half, -half])
    fits = jax.vmap(lambda start: fit_modes(model, y, raised, start), out_axes=1)(starts)
    heights = jnp.nan_to_num(fits.height, nan=-jnp.inf)
    fit = jax.tree.map(lambda leaf: jax.vmap(lambda a, i: a[i])(leaf, heights.argmax(1)), fits)
    if d > len(y):
        is_far = ((fits.point - fit.point[:, None]) ** 2).sum(-1) > 4
    else:  # more than four posterior deviations away
        is_far = (((fits.centre - fit.centre[:, None]) @ fit.factor.root) ** 2).sum(-1) > 16
    masses = heights - fits.factor.half_logdet + prior.log_weights[:, None]
    return fit, (is_far & (masses > jnp.nanmax(masses) - _NEGLIGIBLE)).any()


def _proposed(
    model: LatentModel, prior: Prior, y: Array, fit: Fit, pairs: int, key: Array
) -> _Draws:
    fresh, d = (
        normals(without_loops(key), (pairs, normals_per_pair(model, len(y))), y.dtype),
        model.shape[1],
    )
    if d > len(y):  # mirror the uninformed part too, whose mean is then nearly exact
        fresh = fresh.at[1::2, -d:].set(-fresh[::2, -d:])
    latents, log_ratios = mirrored_pairs(model, fit, fresh)
    x = model.signals(latents.reshape(len(latents), -1, latents.shape[-1]))
    log_likelihoods = model.noise.log_likelihood(y, floored_means(model.form, x))
    return _weighted(prior, x, log_ratios.reshape(len(x), -1) + log_likelihoods)


def _annealed(model: LatentModel, prior: Prior, y: Array, fit: Fit, key: Array) -> _Draws:
    start_key, chain_key = jax.random.split(without_loops(key))
    starts = normals(start_key, (_GROUPS, _CHAINS, model.shape[1]), y.dtype)
    latents, logs = anneal(chain_key, model, y, fit.stiffness, starts, _STEPS)
    joint = log_sum(logs) + prior.log_weights[:, None]
    spread = log_sum(joint, 0).std(ddof=1)
    # The jackknife's standard error of each class probability.
    without = log_sum(jnp.where(jnp.eye(_GROUPS, dtype=bool), -jnp.inf, joint[:, None]))
    probs = prior.sum_by_class(jax.nn.softmax(without, 0))
    error = probs.std(1).max() * (_GROUPS - 1) ** 0.5
    doubt = jnp.maximum(spread / _MOST_SPREAD, error / _MOST_PROBABILITY_ERROR)
    x = model.signals(latents.reshape(len(logs), -1, model.shape[1]))
    draws = _weighted(prior, x, logs.reshape(len(logs), -1))
    return draws._replace(doubt=jnp.nan_to_num(doubt, nan=jnp.inf))
