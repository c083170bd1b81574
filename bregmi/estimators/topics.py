"""The closed-form rule of the Poisson channel for topics, whose length g is integrated out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import PoissonChannel
from bregmi.conditioners.topics import GammaScalePosterior, topic_model
from bregmi.core.derivatives import closed_form
from bregmi.core.draws import Plan, average
from bregmi.core.xla import inner
from bregmi.estimators.contrasts import Centred, class_contrasts, of_own
from bregmi.estimators.faint import faint_gain
from bregmi.estimators.labels import LabelInformation, ratio_divergence
from bregmi.estimators.result import Estimate, standard_error, unbiased
from bregmi.noise import PoissonNoise
from bregmi.priors import GammaTopics
from bregmi.priors.gamma import gamma_quantile

_NODES = 32
_NOISE = PoissonNoise()


def topic_information(
    key: Array, channel: PoissonChannel, prior: GammaTopics, target: str, plan: Plan
) -> Estimate:
    (light, dark, shape), valid = topic_model(channel, prior)
    weights = prior.weights / prior.weights.sum()
    gain = faint_gain(_NOISE, weights, (light * (shape + 1)[:, None])[:, None], dark)
    dark -= (gain - 1) * ((weights * shape) @ light)
    value, stderr = _topic_rule(
        (weights, gain * light, dark, shape),
        (key, prior.given_labels if target == "class" else None),
        (plan, prior.num_classes, target == "signal"),
    )
    scale = jnp.where(valid, 1 / gain**2, jnp.nan)
    return unbiased(value * scale, stderr * scale)


@closed_form
def _topic_rule(model: Any, constants: Any, options: Any) -> tuple[Array, Array, Any]:
    weights, light, dark, shape = model
    (key, labels), (plan, num_classes, signal) = constants, options
    estimator, light = (
        LabelInformation(weights, labels, num_classes),
        _NOISE.floored(light, light.max(0)),
    )
    (count, m), length_at = light.shape, gamma_quantile(shape)

    def summarise(y: Array) -> tuple[Array, ...]:
        given = GammaScalePosterior(light, dark, shape, y, _NODES)
        scores = given.offsets + (jnp.log(given.peak) - jax.lax.digamma(shape))[:, None]
        summary = given.log_evidence, given.mean, inner(given.probs, scores)
        return summary + (_within(given, scores) if signal else ())

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own = estimator.pick(u[0])
        rates = light[own] * length_at(own, u[1])[:, None] + dark
        y, ratio = _NOISE.weighted_draw(u[2:].T, jnp.maximum(rates, 1e-30))
        evidence, mean, score, *within = jax.vmap(summarise, out_axes=1)(y)
        posterior = estimator.weigh(evidence, own, weight * ratio)
        shares = posterior.probs * posterior.importance
        means = light[:, None] * mean[..., None] + dark
        slopes = class_contrasts(
            _NOISE, estimator, posterior.probs, Centred.about(means, of_own(means, own))
        )
        terms: tuple[Array, ...]
        terms = jnp.zeros_like(score), score * posterior.gains, slopes * mean[..., None], slopes
        if signal:
            terms = tuple(a + b for a, b in zip(terms, within, strict=True))
        gain, tilt, by_light, by_dark = terms
        sums = (
            posterior.weights_gradient + inner(shares, gain) / estimator.weights,
            inner(by_light, shares[..., None], 1),
            inner(by_dark, shares[..., None], 1).sum(0),
            inner(shares, tilt),
            inner(shares, score),
        )
        return jnp.concatenate([posterior.series, inner(shares, gain, 0)[None]]), sums

    width = count * (m * _NODES // 4 + _NODES)
    series, sums = average(integrand, key, plan, dimension=m + 2, width=width, dtype=light.dtype)
    term = estimator.term(series[:2], plan.num_samples, None)
    replicates = term.replicates + series[2]
    # The shape's score has mean zero, so each component's information serves as its baseline.
    gradient = (*sums[:3], sums[3] - sums[4] * sums[0])
    return replicates.mean(), standard_error(replicates, term.stderr_floor), gradient


def _within(given: GammaScalePosterior, scores: Array) -> tuple[Array, ...]:
    """What y says about g in each component, and its slopes in shape, light and dark."""
    logs = given.changes - given.log_mean_change[:, None]
    # Where the nodes also cover the prior, a second-order form keeps small information exact.
    masses = jnp.exp(given.log_prior)
    small = jnp.clip(logs, -60, 20)
    gain = inner(given.probs, logs)
    covered = (jnp.abs(masses.sum(1) - 1) < 1e-4) & (gain < 1e-2)
    gain = jnp.where(covered, inner(masses, ratio_divergence(jnp.exp(small), small)), gain)
    by_light, by_dark = given.log_rate_moments(jnp.stack([given.probs * given.values, given.probs]))
    return gain, inner(given.probs, scores * logs), by_light, by_dark
