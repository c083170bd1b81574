"""Signals from a prior, measured through a channel."""

import jax
from jax import Array

from bregmi.channels.base import Channel, check_problem, raise_if_nan
from bregmi.core import checks
from bregmi.core.numerics import common_dtype, compiled
from bregmi.core.padding import with_padded_count
from bregmi.core.pytree import Pytree
from bregmi.priors import Prior


class Simulation(Pytree):
    """Independent draws: signals `x`, their `labels`, measurements `y`, and any input noise."""

    x: Array
    labels: Array
    y: Array
    nuisance: Array | None = None
    nuisance_labels: Array | None = None


def simulate(key: Array, channel: Channel, prior: Prior, *, num_samples: int = 1000) -> Simulation:
    """Draw `num_samples` signals from `prior` and measure each through `channel`."""
    channel = check_problem(channel, prior)
    key, count = checks.as_key(key), checks.as_count("num_samples", num_samples)
    draws = with_padded_count(lambda size: _simulate(key, channel, prior, size), count)
    raise_if_nan(draws.y, channel)
    return draws


@compiled("num_samples")
def _simulate(key: Array, channel: Channel, prior: Prior, num_samples: int) -> Simulation:
    signal_key, noise_key = jax.random.split(key)
    if common_dtype(channel, prior).kind == "c" and (gaussians := prior.as_gaussians()) is not None:
        prior = gaussians.circular()
    x, labels = prior.sample(signal_key, num_samples)
    return Simulation(x, labels, *channel.measure_with_nuisance(noise_key, x, prior.is_signed))
