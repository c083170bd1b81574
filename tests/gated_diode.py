"""A user's own channel, in one file."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

import bregmi as bm


class GatedDiode(bm.Channel):
    """A detector that clicks at most once in each of its `gates`."""

    gates: jax.Array
    dark_counts: jax.Array

    nonnegative = True
    saved_as = "example.GatedDiode"

    def likelihood(self, means):
        return dist.Binomial(self.gates, -jnp.expm1(-(means + self.dark_counts) / self.gates))
