"""The numpyro distribution of a topic. Importing this file loads numpyro."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution, constraints


class Ray(Distribution):
    """A random length times a fixed profile. Its density is along that ray, and zero off it."""

    support = constraints.independent(constraints.nonnegative, 1)
    pytree_data_fields = ("lengths", "profiles")

    def __init__(self, lengths: Distribution, profiles: Array) -> None:
        self.lengths, self.profiles = lengths, profiles
        super().__init__(profiles.shape[:-1], profiles.shape[-1:])

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.profiles * jnp.asarray(self.lengths.sample(key, sample_shape))[..., None]

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        length = value.sum(-1) / self.profiles.sum(-1)
        on_ray = jnp.isclose(value, self.profiles * length[..., None], rtol=1e-4, atol=0).all(-1)
        along = self.lengths.log_prob(length) - jnp.log(jnp.linalg.norm(self.profiles, axis=-1))
        return jnp.where(on_ray, along, -jnp.inf)

    @property
    def mean(self) -> Array:
        return self.profiles * jnp.asarray(self.lengths.mean)[..., None]

    @property
    def variance(self) -> Array:
        return self.profiles**2 * jnp.asarray(self.lengths.variance)[..., None]
