"""Input noise for continuous priors: the signal and the noise as one longer signal.

One Gaussian of input noise only adds to the channel's noise, so it needs none of this unless it
is the target.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from bregmi.channels import Channel, GaussianChannel
from bregmi.conditioners.base import Belief, Conditioner
from bregmi.core import covariance
from bregmi.core.factor import factorize
from bregmi.core.pytree import assemble, unchecked_replace
from bregmi.priors import GaussianMixture, Prior


class Joint(Prior):
    """[X, N], with a component for each pair, noise fastest, and the classes of X."""

    signal: Prior
    noise: GaussianMixture

    @classmethod
    def of(cls, signal: Prior, noise: GaussianMixture) -> "Joint":
        return assemble(
            cls,
            weights=jnp.outer(signal.weights, noise.weights).ravel(),
            labels=jnp.repeat(signal.labels, len(noise.weights)),
            num_classes=signal.num_classes,
            signal=signal,
            noise=noise,
        )

    @property
    def dimension(self) -> int:
        return self.signal.dimension + self.noise.dimension

    @property
    def latent_dimension(self) -> int | None:
        own = self.signal.latent_dimension
        return None if own is None else own + self.noise.latent_dimension

    def decoder(self) -> Partial:
        # An empty array carries the sizes, which must stay static.
        sizes = jnp.zeros((0, len(self.noise.weights), self.signal.latent_dimension or 0))
        return Partial(_decode, self.signal.decoder(), self.noise.decoder(), sizes)

    def sample_each(self, key: Array, draws: int, common: bool = False) -> Array:
        signal_key, noise_key = jax.random.split(key)
        count, kinds = len(self.signal.weights), len(self.noise.weights)
        x = self.signal.sample_each(signal_key, kinds * draws, common).reshape(
            count * kinds, draws, -1
        )
        noise = self.noise.sample_each(noise_key, draws if common else count * draws)
        noise = jnp.broadcast_to(
            noise.reshape(kinds, -1, draws, noise.shape[-1]), (kinds, count, draws, noise.shape[-1])
        )
        return jnp.concatenate([x, noise.swapaxes(0, 1).reshape(count * kinds, draws, -1)], -1)

    def held(self, hold: Callable[[Any], Any]) -> Self:
        return unchecked_replace(self, signal=self.signal.held(hold))

    def is_valid(self) -> Array:
        return self.signal.is_valid() & self.noise.is_valid()

    def missed_slope(self) -> Array:
        return self.signal.missed_slope()

    def unseen_covariance(self) -> Array | None:
        unseen = self.signal.unseen_covariance()
        return None if unseen is None else jnp.repeat(unseen, len(self.noise.weights), 0)


def _decode(signal: Partial, noise: Partial, sizes: Array, normals: Array) -> Array:
    _, kinds, d = sizes.shape
    pairs = normals.reshape(-1, kinds, normals.shape[-1])
    parts = jax.vmap(signal, 1, 1)(pairs[..., :d]), jax.vmap(noise)(pairs[..., d:])
    return jnp.concatenate(parts, -1).reshape(len(normals), -1)


def needs_joint(channel: Channel, target: str) -> bool:
    noise = channel.input_noise
    return noise is not None and (len(noise.weights) > 1 or target == "nuisance")


def in_measurements(channel: GaussianChannel, prior: Prior) -> tuple[GaussianChannel, Joint]:
    """The same law of (X, Y), with Y = ΦX + N′ + W′ for a mixture N′ in m dimensions.

    W′ takes a share of what all the noise's components have in common, which keeps N′ regular.
    """
    noise, phi = channel.input_noise, channel.phi
    assert noise is not None
    totals = covariance.push(noise.covs, phi) + channel.noise_matrix
    # (Σ totals⁻¹)⁻¹ is under every total, so 0.75 of it leaves N′ at least a quarter of each. More
    # would bring N′ nearer to singular; less would narrow the likelihood that samplers must find.
    common = factorize(factorize(jax.lax.stop_gradient(totals)).precision.sum(0)).precision * 0.75
    pushed = unchecked_replace(noise, means=noise.means @ phi.T, covs=totals - common)
    wide = jnp.concatenate([phi, jnp.eye(len(phi), dtype=phi.dtype)], 1)
    direct = unchecked_replace(channel, phi=wide, noise_cov=common, input_noise=None)
    return direct, Joint.of(prior, pushed)


def extend_to_input_noise(method: Callable[..., Conditioner]) -> Callable[..., Conditioner]:
    """Extend a posterior method to mixtures of input noise, and to the nuisance."""

    def run(channel: Any, prior: Prior, target: str) -> Conditioner:
        if not needs_joint(channel, target):
            return method(channel, prior, target)
        if target == "nuisance":
            wide = unchecked_replace(channel, phi=jnp.tile(channel.phi, 2), input_noise=None)
            joint = Joint.of(prior, channel.input_noise)
        else:
            wide, joint = in_measurements(channel, prior)
        condition, width = method(wide, joint, "signal")
        is_noise = target == "nuisance"
        return Conditioner(lambda key, y: _Part(condition(key, y), joint, is_noise), width)

    return run


class _Part(Belief):
    """What a belief about [X, N] says about one of them."""

    def __init__(self, whole: Belief, joint: Joint, is_noise: bool) -> None:
        kinds, n = len(joint.noise.weights), joint.signal.dimension
        self.whole, self.log_evidence = whole, whole.log_evidence
        self.columns = slice(n, None) if is_noise else slice(n)
        self.components = jnp.divmod(jnp.arange(len(joint.weights)), kinds)[is_noise]
        self.component_probs = whole.component_probs.reshape(-1, kinds).sum(0 if is_noise else 1)

    def mean(self, mask: Array | None = None) -> Array:
        return self.whole.mean(None if mask is None else mask[self.components])[self.columns]

    def covariance(self) -> Array:
        return self.whole.covariance()[self.columns, self.columns]

    def sample(self, key: Array, num_samples: int) -> tuple[Array, Array]:
        x, pairs = self.whole.sample(key, num_samples)
        return x[:, self.columns], self.components[pairs]

    def diagnostics(self) -> dict[str, Array]:
        return self.whole.diagnostics()
