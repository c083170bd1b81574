"""Atoms under any noise: p(k | y) ∝ w_k p(y | μ_k)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.base import Belief, Conditioner, WeightedSamples
from bregmi.core.numerics import epsilon, in_whole_batch
from bregmi.noise import ExponentialFamily, NoiseModel
from bregmi.priors import Discrete

# From this many means in all, one matrix product is quicker than a pass over the entries.
_MANY = 4096
_MOST_ROUNDING = 1e-4  # nats, in a likely atom's log-likelihood


def condition_atoms(channel: Channel, prior: Discrete, target: str) -> Conditioner:
    form = channel.standard_form(prior.is_signed)
    noise, means = form.noise, form.means(prior.atoms)
    log_weights = prior.log_weights + jnp.where(noise.is_valid(means), 0, jnp.nan)
    # With the floor, counts that no atom could give go to the atoms that come closest.
    floored = jnp.where(means == 0, noise.floored(means, means.max(0)), means)
    log_likelihoods = _log_likelihoods(noise, floored)

    def condition(_key: Array, y: Array) -> Belief:
        y = form.standardize(y)
        possible = ((prior.weights > 0) & noise.is_possible(y, means)).any()
        shift = form.log_constant(y) + jnp.where(possible, 0, -jnp.inf)
        log_joint = log_weights + log_likelihoods(y)
        # An observation that no atom can give has no posterior.
        log_joint += jnp.where(log_joint.max() > -jnp.inf, 0, jnp.nan)
        return WeightedSamples(prior.atoms[:, None], log_joint[:, None], shift)

    return Conditioner(condition, means.size * noise.width + prior.dimension)


def _log_likelihoods(noise: NoiseModel, means: Array) -> Callable[[Array], Array]:
    """y -> each atom's; for many atoms as one product, wherever that does not cancel."""

    def entrywise(y: Array) -> Array:
        return noise.log_likelihood(y, means)

    if means.size < _MANY or not isinstance(noise, ExponentialFamily):
        return entrywise
    origin = jax.lax.stop_gradient(means.mean(0))
    expansion = noise.expand(means, origin[None])

    def product(y: Array) -> Array:
        return expansion.log_ratios(y[:, None])[:, 0] + noise.log_likelihood(y, origin)

    def log_likelihoods(y: Array) -> Array:
        # A likely atom's terms are about as large as those of an atom at y itself.
        at_y = jnp.maximum(y, 1) if noise.counts_photons else y
        size = jnp.abs((y - origin) * noise.link(at_y, origin)).sum()
        return jax.lax.cond(
            in_whole_batch(size * epsilon(y) < _MOST_ROUNDING), product, entrywise, y
        )

    return log_likelihoods
