"""Posteriors as weighted draws: from an adapted proposal, or from the prior itself."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.annealing import anneal
from bregmi.conditioners.base import Belief, Conditioner
from bregmi.conditioners.proposal import (
    Problem,
    decode_all,
    fit_modes,
    mirrored_pairs,
    typical_lift,
)
from bregmi.core.numerics import in_whole_batch, select
from bregmi.core.sampling import categorical_quantile, uniforms
from bregmi.inference.sensor import sensor_of
from bregmi.inference.streams import Stream
from bregmi.priors import Prior

_LEAST_ESS = 20
_CHAINS, _STEPS = 64, 256


class WeightedSamples(Belief):
    """Signals `x` (K, S, n) whose `log_weights` (K, S), plus `shift`, average to the evidences."""

    def __init__(
        self, prior: Prior, x: Array, log_weights: Array, shift: Array, **diagnostics: Array
    ) -> None:
        weights = prior.weights / (prior.weights.sum() * x.shape[1])
        poison = jnp.where(prior.is_valid(), 0, jnp.nan)
        self.x, self.log_joint = x, log_weights + jnp.log(weights)[:, None] + poison
        self.log_evidence = jax.nn.logsumexp(self.log_joint) + shift
        self.probs = jax.nn.softmax(self.log_joint, axis=(0, 1))
        self.component_probs = self.probs.sum(1)
        self.reported = diagnostics

    def mean(self, mask: Array | None = None) -> Array:
        kept = (
            self.log_joint if mask is None else jnp.where(mask[:, None], self.log_joint, -jnp.inf)
        )
        return jnp.tensordot(jax.nn.softmax(kept, axis=(0, 1)), self.x, 2)

    def covariance(self) -> Array:
        scaled = (self.x - self.mean()) * jnp.sqrt(self.probs)[..., None]
        return jnp.tensordot(scaled, scaled, ((0, 1), (0, 1)))

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        u = uniforms(key, (num_samples,), self.probs.dtype)
        component, index = jnp.divmod(
            categorical_quantile(u, jnp.cumsum(self.probs)), self.x.shape[1]
        )
        return self.x[component, index], component

    def diagnostics(self) -> dict[str, Array]:
        return self.reported


def effective_size(prior: Prior, log_weights: Array) -> Array:
    probs = jax.nn.softmax(log_weights + jnp.log(prior.weights)[:, None], axis=(0, 1))
    return 1 / (probs**2).sum()


def latent_shape(prior: Prior) -> tuple[int, int]:
    assert prior.latent_dimension is not None
    return len(prior.weights), prior.latent_dimension


def importance(channel: Channel, prior: Prior, target: str, anneals: bool = False) -> Conditioner:
    """With `anneals`, an observation whose weights collapse is annealed from the prior instead."""
    sensor, frame = sensor_of(channel)
    decode, (count, d) = prior.decoder(), latent_shape(prior)
    size = count * (max(d, prior.dimension) + 4 * len(sensor.phi))
    quartets = min(max(2**16 // size // _CHAINS, 1), 32) * _CHAINS

    normals = Stream(*np.zeros(2, np.uint32)).normals((count, _CHAINS, d), sensor.phi.dtype)
    typical = decode_all(decode, normals)
    lift = typical_lift(sensor, decode, typical, d)
    poison = jnp.where(sensor.is_possible(typical), 0, jnp.nan)

    def condition(key: Array, y: Array) -> Belief:
        stream, problem = Stream.of(key), Problem(sensor, decode, (count, d), frame(y))
        fit = fit_modes(problem, lift)
        normals = stream.branch(0).normals((count, quartets, d), y.dtype)
        both = jnp.concatenate([normals, -normals], 1)
        latents, log_weights = mirrored_pairs(stream.branch(1), problem, fit, both)
        x = decode_all(decode, latents)
        log_weights += sensor.log_likelihood(problem.y, sensor.means(x))
        ess = effective_size(prior, log_weights)
        extra = {}
        if anneals:
            kept, collapsed = (x, log_weights, ess), ess < _LEAST_ESS

            def annealed() -> tuple[Array, ...]:
                start = normals[:, :_CHAINS]
                ends, logs = anneal(stream.branch(2), problem, fit.stiffness, start, _STEPS)
                copies = (
                    jnp.repeat(a, 4 * quartets // _CHAINS, 1)
                    for a in (decode_all(decode, ends), logs)
                )
                return select(collapsed, (*copies, effective_size(prior, logs)), kept)

            x, log_weights, ess = jax.lax.cond(in_whole_batch(~collapsed), lambda: kept, annealed)
            extra["annealed"] = collapsed
        shift = sensor.log_peak(y) + frame.log_jacobian
        return WeightedSamples(prior, x, log_weights + poison, shift, ess=ess, **extra)

    # Beyond the size of a cache, a chunk only makes more observations wait for the slowest.
    return condition, max(16 * quartets * size, 2**22 if anneals else 0)


def prior_draws(channel: Channel, prior: Prior, target: str) -> Conditioner:
    sensor, frame = sensor_of(channel)
    size = len(prior.weights) * (prior.dimension + len(sensor.phi))
    draws = max(min(2**22 // size, 2**15 // len(prior.weights)), 256)

    def condition(key: Array, y: Array) -> Belief:
        x = prior.sample_each(key, draws)
        poison = jnp.where(sensor.is_possible(x), 0, jnp.nan)
        log_likelihoods = sensor.log_likelihood(frame(y), sensor.means(x))
        ess = effective_size(prior, log_likelihoods)
        return WeightedSamples(
            prior, x, log_likelihoods + poison, sensor.log_peak(y) + frame.log_jacobian, ess=ess
        )

    return condition, 4 * draws * size
