"""A continuous prior and a channel, as one map from standard normals to mean measurements."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel, StandardForm
from bregmi.core.numerics import common_dtype
from bregmi.core.pytree import Pytree, static
from bregmi.core.sampling import fixed_normals, pilot_key
from bregmi.noise import NoiseModel
from bregmi.priors import Prior

_CHECKED_DRAWS = 256  # of each component; they find a fault that one signal in a hundred has


class LatentModel(Pytree):
    """Row k of standard normals z (K, d) gives `decode(z)[k]`, a signal of component k.

    Arrays of many latents, signals or means are (K, ..., last), with the components first.
    """

    decode: Callable[[Array], Array]
    form: StandardForm
    shape: tuple[int, int] = static()

    @classmethod
    def of(cls, channel: Channel, prior: Prior) -> "LatentModel":
        assert prior.latent_dimension is not None
        shape = len(prior.weights), prior.latent_dimension
        return cls(prior.decoder(), channel.standard_form(prior.is_signed), shape)

    @property
    def noise(self) -> NoiseModel:
        return self.form.noise

    def signals(self, latents: Array) -> Array:
        rows = latents.reshape(len(latents), -1, latents.shape[-1])
        rows = jnp.broadcast_to(rows, (self.shape[0], *rows.shape[1:]))
        return jax.vmap(self.decode, 1, 1)(rows).reshape(self.shape[0], *latents.shape[1:-1], -1)

    def means(self, latents: Array) -> Array:
        return floored_means(self.form, self.signals(latents))


def floored_means(form: StandardForm, x: Array) -> Array:
    """The means of signals from a continuous prior."""
    return with_lowest_floor(form.noise, form.means(x))


def with_lowest_floor(noise: NoiseModel, means: Array) -> Array:
    """`means` with the lowest floor that float32 allows, which is 1e-18 for a rate."""
    return noise.floored(means, jnp.asarray(1e-9, means.dtype))


def has_draws(channel: Channel, prior: Prior) -> bool:
    return common_dtype(channel, prior).kind == "f"


def has_latents(channel: Channel, prior: Prior) -> bool:
    return has_draws(channel, prior) and prior.latent_dimension is not None


def is_valid(form: StandardForm, prior: Prior) -> Array:
    """Whether the prior is usable, and the channel can measure its signals.

    The same few draws are tried for every key. Rarer negative rates are floored, as darkness.
    """
    form, prior = jax.lax.stop_gradient((form, prior))
    if prior.latent_dimension is None:
        x = prior.sample_each(pilot_key(), _CHECKED_DRAWS)
    else:
        shape = len(prior.weights), prior.latent_dimension
        normals = fixed_normals(1, _CHECKED_DRAWS, shape[1], dtype=prior.weights.dtype)
        x = LatentModel(prior.decoder(), form, shape).signals(normals)
    return prior.is_valid() & form.noise.is_valid(form.means(x))
