"""Features on different scales: how to step in Φ, and where else to start."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel
from bregmi.core import checks, covariance
from bregmi.core.numerics import compiled, norm, tiny, usable_rms
from bregmi.priors import Discrete, GaussianMixture, Prior
from bregmi.priors.base import with_guards

# A scale need only be right within a factor of about two.
_DRAWS = 64
# Past this ratio of scales, a second start is worth doubling the work. With the classes apart in
# only the smallest of 100 features, one ascent succeeded at a ratio of 100 and failed at 250.
_UNEVEN = 50.0
# Features up to this many times a row's scale take whole steps. Less slows ordinary problems, and
# more lets large features add noise. From 2 to 3 served both scaled classes and online masks.
_SLACK = 3.0


def feature_scales(channel: Channel, prior: Prior) -> Array:
    """How much a unit of Φ in each column changes a measurement, relative to the largest.

    That is the feature's deviation. Its mean counts too for photons, since it brings shot noise.
    """
    sources = prior, channel.input_noise
    # Outside any trace if possible, since the number of restarts depends on the result.
    with contextlib.nullcontext() if checks.is_traced(sources) else jax.core.eval_context():
        return _scales(*sources, channel.nonnegative)


def step_shares(phi: Array, scales: Array) -> Array:
    """Shorter steps for features on a larger scale than a row measures, which would swamp it."""
    limit = _SLACK * norm(phi * scales[None], -1) / jnp.maximum(norm(phi, -1), tiny(phi))
    shortened = (scales[None] > limit) & (limit > 0)
    return jnp.where(shortened, limit / jnp.where(shortened, scales[None], 1), 1)


def are_uneven(scales: Array | np.ndarray) -> Array | np.bool:
    return ((scales > 0) & (scales < 1 / _UNEVEN)).any()


def standardized(phi: Array, scales: Array) -> Array:
    """What `phi` would measure if every feature had one scale, at the same size."""
    least = jnp.where(scales > 0, scales, 1).min()
    shrunk = phi * (least / jnp.maximum(scales, least))[None].astype(phi.dtype)
    return shrunk / usable_rms(shrunk) * usable_rms(phi)


@compiled("is_light")
def _scales(prior: Prior, noise: Prior | None, is_light: bool) -> Array:
    prior, noise = with_guards((prior, noise))
    means, variances = _moments(jax.lax.stop_gradient(prior))
    if is_light:
        variances += means**2
    if noise is not None:
        variances += _moments(jax.lax.stop_gradient(noise))[1]
    return jnp.nan_to_num(jnp.sqrt(variances / jnp.maximum(variances.max(), tiny(variances))))


def _moments(prior: Prior) -> tuple[Array, Array]:
    weights, within = prior.weights, jnp.zeros(())
    if isinstance(prior, GaussianMixture):
        centres, within = prior.means, covariance.variances(prior.covs, prior.dimension)
    elif isinstance(prior, Discrete):
        centres = prior.atoms
    else:
        centres, weights = prior.sample(jax.random.key(0), _DRAWS)[0], jnp.full(_DRAWS, 1 / _DRAWS)
    offsets = centres - centres[:1]  # so that a constant feature has a variance of exactly 0
    mean = weights @ offsets
    return centres[0] + mean, weights @ (jnp.abs(offsets - mean[None]) ** 2 + within)
