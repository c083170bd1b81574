"""Topics on the Poisson channel: conjugate (Wang et al., eq 54 to 56), or one integral in g."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel, PoissonChannel
from bregmi.core.numerics import in_whole_batch, log1p_minus
from bregmi.core.sampling import categorical_quantile, uniforms
from bregmi.inference.belief import Belief, Conditioner
from bregmi.inference.families import floor_rates, poisson_log_likelihood
from bregmi.inference.proposal import inner
from bregmi.inference.sensor import Sensor
from bregmi.priors import GammaTopics, Prior
from bregmi.priors.gamma import log_density_change, log_nodes

_NEWTON_STEPS = 8
_POSTERIOR_NODES = 96


def has_topics(channel: Channel, prior: Prior) -> bool:
    return isinstance(channel, PoissonChannel) and isinstance(prior, GammaTopics)


def topic_model(channel: PoissonChannel, prior: GammaTopics) -> tuple[tuple[Array, ...], Array]:
    """Rates g · light + dark with g ~ Gamma(shape, 1): (light, dark, shape), and their validity."""
    light = prior.profiles @ channel.phi.T / prior.rate[..., None]
    dark = jnp.broadcast_to(channel.dark_current, len(channel.phi))
    valid = prior.is_valid() & ((light >= 0) & (light < jnp.inf) & (dark >= 0)).all()
    return (light, dark, jnp.broadcast_to(prior.shape, len(light))), valid


def _log_density(shape: Array, g: Array) -> Array:
    """Of log g, written as a Poisson probability so that it stays accurate at any shape."""
    return poisson_log_likelihood(shape + 1, g) + jnp.log(shape / g) + jnp.log1p(shape)


class Lengths:
    """The posterior of g for each component given one y, on nodes (K, Q) about its peak.

    Log-likelihoods and evidences leave out the likelihood's peak. With `dark` None every row's
    log-rate moves with log g, so nothing of size K×Q×m is formed.
    """

    def __init__(
        self, light: Array, dark: Array | None, shape: Array, y: Array, nodes: int
    ) -> None:
        total = light.sum(1)
        if dark is None:
            peak, curvature = (shape + 1 + y.sum()) / (1 + total), shape + 1 + y.sum()
            self.rates = light * peak[:, None]
        else:
            peak = _peak(light, dark, shape + 1, y)
            self.rates = light * peak[:, None] + dark
            share = (light * peak[:, None] / self.rates)[:, None]
            curvature = shape + 1 + inner(share[:, 0] ** 2, y)
        self.offsets, self.spacings = log_nodes(shape, jax.lax.rsqrt(curvature), nodes)
        growth = jnp.expm1(self.offsets)
        if dark is None:
            self.log_ratios = self.offsets[..., None]
            bends, slope = y.sum() * log1p_minus(growth, self.offsets), y.sum() - peak * total
        else:
            offsets, change = self.offsets[..., None], share * growth[..., None]
            far = jnp.log(share * jnp.exp(offsets) + (dark / self.rates)[:, None])
            logs = jnp.where(change > -0.5, jnp.log1p(change), far)
            self.log_ratios = jnp.where(dark > 0, logs, offsets)
            bends = inner(log1p_minus(change, self.log_ratios), y)
            slope = inner(share[:, 0], y - self.rates)
        self.peak, self.values = peak, peak[:, None] * jnp.exp(self.offsets)
        self.changes = bends + slope[:, None] * growth  # in log-likelihood, from the peak
        self.log_prior = log_density_change(shape[:, None], peak[:, None], self.offsets)
        self.log_prior += jnp.log(self.spacings) + _log_density(shape, peak)[:, None]
        self.probs = jax.nn.softmax(self.log_prior + self.changes)
        self.log_mean_change = jax.nn.logsumexp(self.log_prior + self.changes, 1)
        self.mean = inner(self.probs, self.values)
        if dark is None:
            self.mean = (shape + y.sum()) / (1 + total)
        peak_likelihood = Sensor(light, y).log_likelihood(y, self.rates)
        self.log_evidence = peak_likelihood + self.log_mean_change
        if dark is None:
            ratio = _log_density(shape, peak) - _log_density(shape + y.sum(), peak * (1 + total))
            self.conjugate_evidence = peak_likelihood + ratio


def _peak(light: Array, dark: Array, shape: Array, y: Array) -> Array:
    """Solve F(g) = shape / g + Σ y light / rate = 1 + Σ light.

    1 / F is concave and nearly linear, so Newton's method rises to the root without overshooting.
    """
    target = 1 + light.sum(1)

    def step(_: Array, g: Array) -> Array:
        shares = light * g[:, None] / (light * g[:, None] + dark)
        counts, curvature = shape + inner(shares, y), shape + inner(shares**2, y)
        return g + (counts / target - g) * counts / curvature

    return jax.lax.fori_loop(0, _NEWTON_STEPS, step, shape / target)


class _Topics(Belief):
    def __init__(self, prior: GammaTopics, log_joint: Array, mean: Array, variance: Array) -> None:
        self.profiles, self.log_joint = prior.scaled_profiles, log_joint
        self.lengths, self.variances = mean, variance
        self.component_probs = jax.nn.softmax(log_joint)
        self.draw_lengths: Any = None

    def mean(self, mask: Array | None = None) -> Array:
        kept = self.log_joint if mask is None else jnp.where(mask, self.log_joint, -jnp.inf)
        return (jax.nn.softmax(kept) * self.lengths) @ self.profiles

    def covariance(self) -> Array:
        probs, centred = self.component_probs, self.lengths[:, None] * self.profiles - self.mean()
        within = (self.profiles.T * (probs * self.variances)) @ self.profiles
        return within + (centred.T * probs) @ centred

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        pick_key, length_key = jax.random.split(key)
        u = uniforms(pick_key, (num_samples,), self.lengths.dtype)
        component = categorical_quantile(u, jnp.cumsum(self.component_probs))
        lengths = self.draw_lengths(length_key, component)
        return lengths[:, None] * self.profiles[component], component


def topics(channel: PoissonChannel, prior: GammaTopics, target: str) -> Conditioner:
    (exact_light, dark, shape), valid = topic_model(channel, prior)
    # With the floor, counts that no topic could give go to the topics that come closest.
    light = jnp.where(exact_light > 0, exact_light, floor_rates(exact_light))
    log_weights = jnp.log(prior.weights / prior.weights.sum()) + jnp.where(valid, 0, jnp.nan)
    is_conjugate = in_whole_batch((dark == 0).all())

    def conjugate(y: Array) -> tuple[Array, ...]:
        given = Lengths(light, None, shape, y, _POSTERIOR_NODES)
        return given.conjugate_evidence, given.mean, given.mean / (1 + light.sum(1))

    def integrated(y: Array) -> tuple[Array, ...]:
        given = Lengths(light, dark, shape, y, _POSTERIOR_NODES)
        variance = inner(given.probs, (given.values - given.mean[:, None]) ** 2)
        return given.log_evidence, given.mean, variance

    def condition(_key: Array, y: Array) -> Belief:
        def from_gamma(key: Array, k: Array) -> Array:
            return jax.random.gamma(key, shape[k] + y.sum(), dtype=y.dtype) / (1 + light.sum(1)[k])

        def from_nodes(key: Array, k: Array) -> Array:
            given = Lengths(light, dark, shape, y, _POSTERIOR_NODES)
            u = uniforms(key, (2, len(k)), y.dtype)
            node = jax.vmap(categorical_quantile)(u[0], jnp.cumsum(given.probs, 1)[k])
            return given.values[k, node] * jnp.exp((u[1] - 0.5) * given.spacings[k, node])

        evidence, mean, variance = jax.lax.cond(is_conjugate, conjugate, integrated, y)
        belief = _Topics(prior, log_weights + evidence, mean, variance)
        belief.draw_lengths = lambda *args: jax.lax.cond(
            is_conjugate, from_gamma, from_nodes, *args
        )
        possible = (prior.weights > 0) & ((exact_light + dark > 0) | (y == 0)).all(-1)
        peak = poisson_log_likelihood(y, y).sum() + jnp.where(possible.any(), 0, -jnp.inf)
        belief.log_evidence = jax.nn.logsumexp(belief.log_joint) + peak
        return belief

    return condition, light.size * _POSTERIOR_NODES + prior.dimension
