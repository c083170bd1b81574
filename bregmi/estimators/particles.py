"""Each component's posterior for a chunk of draws, as weighted particles, and its gradient.

A draw's own signal is always among the particles of its component. Arrays start (K, draws).
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.conditioners.annealing import anneal_both_ways
from bregmi.conditioners.proposal import Problem, decode_all, fit_modes, mirrored_pairs
from bregmi.core.numerics import tiny
from bregmi.core.xla import inner, log_sum, unfused
from bregmi.estimators.labels import ratio_divergence
from bregmi.inference.sensor import Sensor
from bregmi.inference.streams import Stream


class Summary(NamedTuple):
    """What the particles say about each component, given each draw."""

    evidence: Array  # its logarithm, less the likelihood's peak
    without: Array  # the same with the draw's own signal left out
    own_share: Array  # the posterior weight of that signal
    gain: Array  # the divergence of the posterior from the prior
    means: Array  # (K, draws, m), of the measurements


class Demand(NamedTuple):
    """What the rule for mixtures makes of a summary; a gradient is linear in the first two."""

    shares: Array  # a component's probability times the draw's weight
    contrasts: Array  # (K, draws, m), θ(μ̂_G) − θ(μ̂)
    response: Array  # how the contrast follows the component's own θ(μ̂)


class SharedAtoms:
    """Prior draws with mean measurements (K, S, m), which serve all observations."""

    def __init__(self, sensor: Sensor, means: Array) -> None:
        self.sensor = sensor
        self.origin, self.least = means.mean(1, keepdims=True), means.min(1, keepdims=True)
        self.excess = means - self.least  # not negative, so a mean near zero stays exact
        self.natural = sensor.contrast(means, self.origin)
        divergence = sensor.family.divergence(means - self.origin, self.natural, self.origin)
        self.divergence = unfused(divergence).sum(-1)[:, None]

    def condition(self, y: Array, slot: Array, signal: bool) -> tuple[Summary, Callable]:
        """For `y` (draws, m) from the atoms `slot`; also a demand's gradient in the means."""
        size = self.natural.shape[1]
        logs = (y - self.origin) @ self.natural.mT - self.divergence
        is_own = jnp.arange(size) == slot[:, None]
        own = jnp.take_along_axis(logs, slot[None, :, None], 2, mode="clip")[..., 0]
        others = log_sum(jnp.where(is_own, -jnp.inf, logs))
        total = jnp.logaddexp(own, others)
        log_ratios = jnp.minimum(logs - total[..., None], 0) + math.log(size)
        ratios = jnp.exp(log_ratios)
        # Rounding in `total` must not reach the means, whose differences can be far smaller.
        mass = ratios.sum(-1)
        means = self.least + ratios @ self.excess / mass[..., None]
        common = self.sensor.log_likelihood(y, self.origin)
        summary = Summary(
            common + (total - math.log(size)),
            common + (others - math.log(size - 1)),
            jnp.exp(own - total),
            unfused(ratio_divergence(ratios, log_ratios)).mean(-1),
            means,
        )

        def gradient(demand: Demand) -> Array:
            shares, slopes = (demand.shares / mass)[..., None], demand.contrasts
            if not signal:
                return ratios.mT @ unfused(shares * slopes)
            slopes -= self.sensor.contrast(means, self.origin)
            sums = ratios.mT @ jnp.concatenate([shares * slopes, shares], -1)
            return sums[..., :-1] + sums[..., -1:] * self.natural

        return summary, gradient


class OwnParticles(NamedTuple):
    """Particles made for each observation: `pairs` mirrored pairs, or two annealed chains."""

    sensor: Sensor
    parameters: Any
    decoder: Callable[[Any], Any]
    lift: Array | float
    pairs: int
    steps: int

    def condition(
        self, streams: Stream, y: Array, own: Array, latents: Array, anneals: Any, signal: bool
    ) -> tuple[Summary, Callable]:
        """For `y` from `latents` (K, draws, d); also a demand's gradient in the model."""
        sensor, index = self.sensor, jnp.arange(2 * self.pairs)

        def means_of(sensor: Sensor, parameters: Any) -> Array:
            return sensor.means(jax.vmap(decode_all, (None, 1), 1)(self.decoder(parameters), z))

        draw = jax.vmap(functools.partial(self._draw, anneals), (0, 0, 0, 1), 1)
        z, logs = draw(streams, y, own, latents)
        means, pull = jax.vjp(means_of, sensor, self.parameters)
        log_likelihoods = sensor.log_likelihood(y[:, None], means)
        logs += jnp.where(anneals, 0, log_likelihoods)
        group = jnp.where(anneals, index // self.pairs, index % self.pairs)
        groups = jnp.where(anneals, 2, self.pairs).astype(y.dtype)
        sides = jnp.stack([group == 0, group > 0])[:, None, None]
        first, others = log_sum(jnp.where(sides, logs, -jnp.inf))
        total = jnp.logaddexp(first, others)
        within = jnp.exp(logs - total[..., None])
        evidence = total - math.log(len(index))
        gain = inner(within, log_likelihoods - evidence[..., None]) / within.sum(-1)
        # Two chains are nearly posterior draws, and their weights would only add noise.
        within = jnp.where(anneals, 1, within)
        within /= within.sum(-1, keepdims=True)
        fitted = inner(within[..., None], means, 2)
        without = others - jnp.log(len(index) * (1 - 1 / groups))
        summary = Summary(evidence, without, jnp.exp(first - total), gain, fitted)

        def gradient(demand: Demand) -> Any:
            centre = fitted[:, :, None]
            offsets = means - centre
            offsets -= inner(within[..., None], offsets, 2)[:, :, None]
            # Bessel's correction: the spread between independent groups shows the mean's error.
            same = (group[:, None] == group).astype(y.dtype)
            mass = jnp.maximum(within @ same, tiny(y))
            grouped = same @ unfused(within[..., None] * offsets) / mass[..., None]
            least = means.min(2, keepdims=True)
            between = sensor.family.natural(grouped, jnp.maximum(centre + grouped, least), centre)
            excess = 1 / jnp.maximum(inner(within, 1 - mass), 1e-3) - 1
            slopes = between * (excess * (signal - demand.response))[..., None, None]
            slopes += demand.contrasts[:, :, None]
            if signal:
                slopes += sensor.family.natural(offsets, means, centre)
            return pull(unfused((demand.shares[..., None] * within)[..., None] * slopes))

        return summary, gradient

    def _draw(
        self, anneals: Any, stream: Stream, y: Array, own: Array, latents: Array
    ) -> tuple[Array, Array]:
        count, d = latents.shape
        problem = Problem(self.sensor, self.decoder(self.parameters), (count, d), y)
        fit = fit_modes(problem, self.lift)
        given = (jnp.arange(count) == own)[:, None] & (jnp.arange(self.pairs) == 0)
        normals = stream.branch(0).normals((count, self.pairs, d), y.dtype)
        normals, stream = jnp.where(given[..., None], latents[:, None], normals), stream.branch(1)

        def chains() -> tuple[Array, Array]:
            start = normals[:, :2], given[:, :2]
            return anneal_both_ways(stream, problem, fit.stiffness, *start, self.steps, self.pairs)

        return either(anneals, chains, lambda: mirrored_pairs(stream, problem, fit, normals, given))


def either(condition: Array | bool, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`jax.lax.cond` that traces only one branch if `condition` is known already."""
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return jax.lax.cond(condition, if_true, if_false)
