"""Information from two independent halves of particles, with its bounds and its bias removed.

A draw's own signal is one of the particles. That makes the weights an exact posterior over them,
so they give a lower bound on I(X;Y) and an upper bound on I(C;Y), for any proposal. The half that
lacks the own signal gives the opposite bound. For half h of component k, let

    r_kh = log P(h | y) for the signal, or log P(class of k | y, h) for the class,

and let r_k be the same without the halves: log ½, or log P(class of k | y). Then

    J = E[r_kh − r_k]    is how much further the first bound is with half of the particles,
    Δ = E[r_kh − r_kh′]  is the distance between the two bounds of half the particles.

A bias of order 1/S doubles with half the particles, so J is the bias to take off (Quenouille's
jackknife). To that order Δ/2 = 2J, so the excess of Δ/2 over 2J is of the order that is left.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import tiny
from bregmi.core.xla import log_sum
from bregmi.estimators.contrasts import class_contrasts
from bregmi.estimators.labels import LabelInformation, Responsibilities, ratio_divergence
from bregmi.estimators.particles import GradientWeights, Summary
from bregmi.noise import NoiseModel

# Halves that disagree by more nats than this have missed the posterior, and no expansion holds.
_MISSED = 6.0


class Series(NamedTuple):
    """Sums over the draws, beyond the information about the component or class."""

    within: Array  # I(X;Y | component), for the signal
    shortfall: Array  # by how much single draws fall below zero, as no true gain can
    bias: Array  # J
    gap: Array  # Δ − J, from the first bound to the opposite one
    residual: Array  # Δ/2 − 2J, among draws that were not missed
    missed: Array  # the share of draws whose posterior was missed
    imbalance: Array  # E (P(first half | y) − P(second half | y))², about 1 / effective size


# These are no amounts of information.
SHARES = "missed", "imbalance"


class Combined(NamedTuple):
    posterior: Responsibilities
    series: Series
    weights_gradient: Array
    gradient_weights: GradientWeights


def combine(
    noise: NoiseModel,
    estimator: LabelInformation,
    summary: Summary,
    own: Array,
    weight: Array,
    signal: bool,
    is_lost: Array | bool = False,
) -> Combined:
    """The terms of a chunk of draws from the components `own`; `is_lost` ones count as missed."""
    evidence = log_sum(summary.evidence, 1) - math.log(2)
    posterior = estimator.weigh(evidence, own, weight)
    # Differences first, as the evidences may be far larger than they are.
    lead = summary.evidence - summary.evidence[:, ::-1]
    doubled = -jnp.logaddexp(0, -lead) + math.log(2)  # log 2 P(h | k, y)
    probs = posterior.probs[:, None] * jnp.exp(doubled) / 2
    log_joint = jnp.log(estimator.weights)[:, None, None] + (summary.evidence - evidence.max(0))
    log_halves = log_sum(log_joint, 0)
    given_half = log_joint - log_halves

    if signal:
        mine = (log_halves - log_sum(log_halves, 0) + math.log(2))[None]
        gains = (posterior.gains[:, None] + doubled) * jnp.ones_like(probs)
        change = ratio_divergence(jnp.exp(mine), mine).mean(1)[0]
    else:
        mine = _log_class_probs(estimator, given_half)
        gains = posterior.gains[:, None] * jnp.ones_like(probs)
        shift = jnp.clip(
            mine - jnp.log(estimator.own_class_weights)[:, None, None] - gains, -80, 80
        )
        change = (probs * shift).sum((0, 1))
        gains -= shift  # the jackknife, as for the slopes below
    apart = jnp.where(probs > 0, mine - mine[:, ::-1], 0)
    is_missed = (apart > _MISSED) | is_lost
    distance, missed = ((probs * each).sum((0, 1)) for each in (apart, is_missed))
    residual = (probs * jnp.minimum(apart, _MISSED)).sum((0, 1)) / 2 - 2 * change

    within = (jnp.exp(doubled) * summary.gain + ratio_divergence(jnp.exp(doubled), doubled)).mean(1)
    within *= signal * posterior.probs
    series = Series(
        within.sum(0),
        signal * jnp.maximum(-(within + posterior.probs * posterior.gains).sum(0), 0) * missed,
        change,
        distance - change,
        residual * (1 - missed),
        missed,
        jnp.tanh((log_halves[0] - log_halves[1]) / 2) ** 2,
    )
    slopes = _slopes(noise, estimator, summary, doubled, posterior.probs, given_half, signal)
    return Combined(
        posterior,
        jax.tree.map(lambda terms: terms * posterior.importance, series),
        posterior.weights_gradient + within @ posterior.importance / estimator.weights,
        GradientWeights(probs * posterior.importance, slopes, gains),
    )


def _log_class_probs(estimator: LabelInformation, log_probs: Array) -> Array:
    """For each component, the log-probability of its class, however small that is."""
    if estimator.labels is None:
        return log_probs
    top = jax.ops.segment_max(log_probs, estimator.labels, estimator.num_classes)[estimator.labels]
    sums = estimator.by_class(jnp.exp(log_probs - top))[estimator.labels]
    return top + jnp.log(jnp.maximum(sums, tiny(sums)))


def _slopes(
    noise: NoiseModel,
    estimator: LabelInformation,
    summary: Summary,
    doubled: Array,
    probs: Array,
    given_half: Array,
    signal: bool,
) -> Array:
    """The jackknife of θ(ĝ_G) − θ(ĝ): twice that of all particles, less that of a half."""
    whole = summary.mean.mean(jax.nn.softmax(doubled, 1), 1)
    half_probs = jax.nn.softmax(given_half, 0)
    if signal:
        overall, of_half = whole.mean(probs[:, None], 0), summary.mean.mean(half_probs, 0)
        return summary.mean.contrast(noise, overall) + of_half.contrast(noise, overall)
    both = class_contrasts(noise, estimator, probs[:, None], whole)
    return 2 * both - class_contrasts(noise, estimator, half_probs, summary.mean)
