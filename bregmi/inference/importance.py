"""Posteriors as weighted draws: from an adapted proposal, or from the prior itself."""

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.core.sampling import categorical_quantile, uniforms
from bregmi.inference.belief import Belief, Conditioner
from bregmi.inference.proposal import Proposal, decode_all
from bregmi.inference.sensor import sensor_of
from bregmi.priors import Prior


class Cloud(Belief):
    """Signals `x` (K, S, n) whose `log_weights` (K, S) average to each component's evidence."""

    def __init__(self, prior: Prior, x: Array, log_weights: Array, **diagnostics: Array) -> None:
        weights = prior.weights / (prior.weights.sum() * x.shape[1])
        poison = jnp.where(prior.is_valid(), 0, jnp.nan)
        self.x, self.log_joint = x, log_weights + jnp.log(weights)[:, None] + poison
        self.log_evidence = jax.nn.logsumexp(self.log_joint)
        self.probs = jax.nn.softmax(self.log_joint, axis=(0, 1))
        self.component_probs = self.probs.sum(1)
        self.reported = {"ess": 1 / (self.probs**2).sum()} | diagnostics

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


def latent_shape(prior: Prior) -> tuple[int, int]:
    assert prior.latent_dimension is not None
    return len(prior.weights), prior.latent_dimension


def importance(channel: Channel, prior: Prior, target: str) -> Conditioner:
    sensor, frame = sensor_of(channel, target)
    decode, (count, d) = prior.decoder(), latent_shape(prior)
    size = count * (max(d, prior.dimension) + 4 * len(sensor.phi))
    quartets = min(max(2**17 // size, 64), 2048)

    def condition(key: Array, y: Array) -> Belief:
        normal_key, offset_key = jax.random.split(key)
        normals = jax.random.normal(normal_key, (count, quartets, d), y.dtype)
        proposal = Proposal(sensor, decode, (count, d), frame(y))
        particles = proposal.particles(offset_key, jnp.concatenate([normals, -normals], 1))
        x = decode_all(decode, particles.latents)
        return Cloud(prior, x, particles.log_weights + frame.log_jacobian)

    return condition, 16 * quartets * size


def draws_of_each(key: Array, prior: Prior, draws: int) -> Array:
    """Independent signals (K, draws, n)."""
    count = len(prior.weights)
    x = prior.sample_components(key, jnp.repeat(jnp.arange(count), draws))
    return x.reshape(count, draws, -1)


def prior_draws(channel: Channel, prior: Prior, target: str) -> Conditioner:
    sensor, frame = sensor_of(channel, target)
    size = len(prior.weights) * (prior.dimension + len(sensor.phi))
    draws = max(min(2**22 // size, 2**15 // len(prior.weights)), 256)

    def condition(key: Array, y: Array) -> Belief:
        x = draws_of_each(key, prior, draws)
        poison = jnp.where(sensor.is_possible(sensor.unfloored_means(x)), 0, jnp.nan)
        log_likelihoods = sensor.log_likelihood(frame(y), sensor.means(x))
        return Cloud(prior, x, log_likelihoods + frame.log_jacobian + poison)

    return condition, 4 * draws * size
