"""The closed-form rule of the Poisson channel for topics, whose length g is integrated out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import PoissonChannel
from bregmi.core.derivatives import closed_form
from bregmi.core.draws import Plan, average
from bregmi.core.numerics import in_whole_batch, tiny
from bregmi.core.sampling import normal_quantile
from bregmi.inference.families import Poisson, floor_rates
from bregmi.inference.proposal import inner
from bregmi.inference.topics import Lengths, topic_model
from bregmi.information.atoms import draw_measurements
from bregmi.information.components import contrasts
from bregmi.information.overlap import Overlap, ratio_divergence
from bregmi.information.result import Estimate, standard_error, unbiased
from bregmi.priors import GammaTopics
from bregmi.priors.gamma import log_gamma_at, quantile_table

_NODES = 32


def topic_information(
    key: Array, channel: PoissonChannel, prior: GammaTopics, target: str, plan: Plan
) -> Estimate:
    model, valid = topic_model(channel, prior)
    value, stderr = _topic_rule(
        (prior.weights / prior.weights.sum(), *model),
        (key, prior.given_labels if target == "class" else None),
        (plan, prior.num_classes, target == "signal"),
    )
    return unbiased(value * jnp.where(valid, 1, jnp.nan), stderr)


@closed_form
def _topic_rule(model: Any, constants: Any, options: Any) -> tuple[Array, Array, Any]:
    (weights, light, dark, shape), (key, labels), (plan, num_classes, signal) = (
        model,
        constants,
        options,
    )
    overlap, light, table = (
        Overlap(weights, labels, num_classes),
        floor_rates(light),
        quantile_table(shape),
    )
    count, m = light.shape

    def summarise(y: Array, known_dark: Array | None) -> tuple[Array, ...]:
        given = Lengths(light, known_dark, shape, y, _NODES)
        scores = given.offsets + (jnp.log(given.peak) - jax.lax.digamma(shape))[:, None]
        summary = given.log_evidence, given.mean, inner(given.probs, scores)
        return summary + (_within(given, light, scores) if signal else ())

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own = overlap.pick(u[0])
        normals = jnp.broadcast_to(normal_quantile(u[1])[:, None], (len(own), count))
        lengths = jnp.take_along_axis(log_gamma_at(table, normals), own[:, None], 1, mode="clip")
        rates = light[own] * jnp.exp(jnp.maximum(lengths, -40)) + dark
        y, ratio = draw_measurements(Poisson, u[2:], jnp.maximum(rates, 1e-30).T)
        evidence, mean, score, *within = jax.lax.cond(
            in_whole_batch((dark == 0).all()),
            jax.vmap(lambda y: summarise(y, None), 1, 1),
            jax.vmap(lambda y: summarise(y, dark), 1, 1),
            y,
        )
        weighed = overlap.weigh(evidence, own, weight * ratio)
        shares = weighed.probs * weighed.importance
        slopes = contrasts(
            Poisson, overlap, weighed.probs, light[:, None] * mean[..., None] + dark, own
        )
        gained = jnp.log(jnp.maximum(weighed.class_probs / overlap.class_weights[:, None], tiny(y)))
        gained = gained if labels is None else gained[labels]
        terms = jnp.zeros_like(score), score * gained, slopes * mean[..., None], slopes
        if signal:
            terms = tuple(a + b for a, b in zip(terms, within, strict=True))
        gain, tilt, by_light, by_dark = terms
        sums = (
            weighed.weights_gradient + inner(shares, gain) / overlap.weights,
            inner(by_light, shares[..., None], 1),
            inner(by_dark, shares[..., None], 1).sum(0),
            inner(shares, tilt),
            inner(shares, score),
        )
        return jnp.concatenate([weighed.series, inner(shares, gain, 0)[None]]), sums

    width = count * (m * _NODES // 4 + _NODES)
    series, sums = average(integrand, key, plan, dimension=m + 2, width=width, dtype=light.dtype)
    term = overlap.term(series[:2], plan.num_samples, None)
    replicates = term.replicates + series[2]
    # The shape's score has mean zero, so each component's information serves as its baseline.
    gradient = (*sums[:3], sums[3] - sums[4] * sums[0])
    return replicates.mean(), standard_error(replicates, term.hidden_error), gradient


def _within(given: Lengths, light: Array, scores: Array) -> tuple[Array, ...]:
    """What y says about g in each component, and its slopes in shape, light and dark."""
    logs = given.changes - given.log_mean_change[:, None]
    # Where the nodes also cover the prior, a second-order form keeps small information exact.
    masses = jnp.exp(given.log_prior)
    small = jnp.clip(logs, -60, 20)
    gain = inner(given.probs, logs)
    covered = (jnp.abs(masses.sum(1) - 1) < 1e-4) & (gain < 1e-2)
    gain = jnp.where(covered, inner(masses, ratio_divergence(jnp.exp(small), small)), gain)
    shift = light * (inner(given.probs, jnp.expm1(given.offsets)) * given.peak)[:, None]
    centred = (
        given.log_ratios - jnp.log1p(shift / given.rates)[:, None, : given.log_ratios.shape[-1]]
    )
    moments = (
        inner(centred, each[..., None], 1) for each in (given.probs * given.values, given.probs)
    )
    tilt = inner(given.probs, scores * logs)
    return gain, tilt, *(jnp.broadcast_to(each, light.shape) for each in moments)
