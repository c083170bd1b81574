"""Weighted particles of each component, for a chunk of draws: what they say, and their gradient.

A component's particles come in two independent halves. Arrays start (K, 2, draws).
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.xla import computed_once, inner, log_sum, unfused
from bregmi.estimators.contrasts import Centred
from bregmi.estimators.labels import ratio_divergence
from bregmi.noise import ExponentialFamily, NoiseModel


class Summary(NamedTuple):
    """What each half says about its component, given each draw."""

    evidence: Array  # its logarithm, up to a constant for each draw
    gain: Array  # the divergence of the posterior from the prior
    mean: Centred  # of the noise model's statistic, (K, 2, draws, m)

    def joined(self, other: "Summary") -> "Summary":
        """Of both sets of particles. Evidences add, so `averaged` comes after the last."""
        evidence = jnp.logaddexp(self.evidence, other.evidence)
        lead = jnp.stack([self.evidence - other.evidence, other.evidence - self.evidence])
        shares, both = (
            jax.nn.sigmoid(lead),
            jax.tree.map(lambda *pair: jnp.stack(pair), self, other),
        )
        gain = (shares * both.gain + jax.scipy.special.xlogy(shares, shares)).sum(0)
        return Summary(evidence, gain, jax.tree.map(lambda g: g[0], both.mean.mean(shares, 0)))

    def averaged(self, count: Array) -> "Summary":
        """After `count` sets of one size have been `joined`."""
        size = jnp.log(count).astype(self.gain.dtype)
        return Summary(self.evidence - size, self.gain + size, self.mean)


class GradientWeights(NamedTuple):
    """The part of the gradient's terms that all the particles of a half share."""

    shares: Array  # the half's posterior probability, times the draw's weight
    slopes: Array  # θ(ĝ_G) − θ(ĝ), with the half's own mean as ĝ_G for the signal
    gains: Array  # log p(G | y) / p(G), with the half as G for the signal

    def of_part(
        self, noise: NoiseModel, whole: Summary, part: Summary, count: Array, signal: bool
    ) -> "GradientWeights":
        """For one of the `count` sets of particles that make up the `whole`."""
        lead = part.evidence - whole.evidence
        shares = self.shares * jnp.exp(lead) / count
        if not signal:
            return self._replace(shares=shares)
        slopes = self.slopes + part.mean.contrast(noise, whole.mean)
        return GradientWeights(shares, slopes, self.gains + lead)


class EntrywiseParticles:
    """Any noise, with `means` (K, 2, draws or 1, S, m).

    Args:
        log_ratios: what each particle's log-weight adds to its log-likelihood. Where `is_annealed`
            it is the whole log-weight instead.
    """

    def __init__(
        self,
        noise: NoiseModel,
        y: Array,
        means: Array,
        origin: Array,
        log_ratios: Array | float = 0.0,
        is_annealed: Array | bool = False,
    ) -> None:
        self.noise, self.y, self.means = noise, y[:, None], means
        log_likelihoods = noise.log_likelihood(self.y, means)
        logs = log_ratios + jnp.where(is_annealed, 0, log_likelihoods)
        # A half that cannot give y at all keeps even weights, and has no share of the posterior.
        logs = jnp.maximum(jnp.nan_to_num(logs, nan=-jnp.inf), -1e30)
        total = log_sum(logs)
        probs = jnp.exp(logs - total[..., None])
        self.probs = probs / probs.sum(-1, keepdims=True)
        evidence = total - math.log(means.shape[-2])
        self.gains = jnp.where(logs > -1e30, log_likelihoods - evidence[..., None], 0)
        values = noise.statistic(self.y, means)
        values = jnp.where(self.probs[..., None] > 0, values, origin[:, None])
        self.statistics = Centred.about(values, origin[:, None])
        self.mean = self.statistics.mean(self.probs, 3)
        if isinstance(log_ratios, float):  # prior draws, for which small gains can stay exact
            gain = unfused(ratio_divergence(self.probs * means.shape[-2], self.gains)).mean(-1)
        else:
            gain = inner(self.probs, self.gains)
        self.summary = Summary(evidence, gain, jax.tree.map(lambda g: g[..., 0, :], self.mean))

    def gradient(self, weights: GradientWeights, signal: bool) -> tuple[NoiseModel, Array]:
        slopes, gains = weights.slopes[..., None, :], weights.gains[..., None]
        if signal:
            slopes, gains = (
                slopes + self.statistics.contrast(self.noise, self.mean),
                gains + self.gains,
            )
        shares = weights.shares[..., None] * self.probs
        terms = unfused(shares[..., None] * slopes), shares * gains
        surrogate = eqx.filter_grad(lambda pair: pair[0].surrogate(self.y, pair[1], *terms))
        return surrogate((self.noise, self.means))


class SharedParticles:
    """Prior draws with `means` (K, 2, S, m) under an exponential family, as matrix products."""

    def __init__(self, noise: ExponentialFamily, y: Array, means: Array, origin: Array) -> None:
        self.noise, size = noise, means.shape[2]
        self.expansion = noise.expand(means, means.mean(2, keepdims=True))
        logs = self.expansion.log_ratios(y.T)  # (K, 2, S, draws)
        top = logs.max(2, keepdims=True)
        self.likelihoods = jnp.exp(logs - top)
        # Offsets from the least mean are not negative, so a posterior mean near zero stays exact.
        least = means.min(2, keepdims=True)
        table = jnp.concatenate([means - least, jnp.ones_like(means[..., :1])], -1)
        sums = unfused(table.mT @ self.likelihoods).mT
        self.mass, excess = sums[..., -1], sums[..., :-1] / sums[..., -1:]
        level = (self.mass / size)[:, :, None]
        divergences = ratio_divergence(self.likelihoods / level, logs - top - jnp.log(level))
        self.summary = Summary(
            noise.log_likelihood(y, self.expansion.origin) + (top + jnp.log(level))[:, :, 0],
            unfused(divergences).mean(2),
            Centred(least - origin + excess, least + excess),
        )

    def gradient(self, weights: GradientWeights, signal: bool) -> tuple[NoiseModel, Array]:
        shares, slopes = (weights.shares / self.mass)[..., None], weights.slopes
        if not signal:
            return self.noise, self.likelihoods @ unfused(shares * slopes)
        slopes -= self.noise.link(self.summary.mean.value, self.expansion.origin)
        slopes = computed_once(slopes)
        sums = self.likelihoods @ jnp.concatenate([shares * slopes, shares], -1)
        return self.noise, sums[..., :-1] + sums[..., -1:] * self.expansion.natural
