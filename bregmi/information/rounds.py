"""One round of draws for a prior that is known through particles, at a given level of effort."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.draws import Plan, average, chunk_size
from bregmi.core.numerics import in_whole_batch, tiny
from bregmi.inference.proposal import decode_all, typical_lift
from bregmi.inference.sensor import Sensor
from bregmi.inference.streams import Stream
from bregmi.information.atoms import draw_measurements
from bregmi.information.components import contrasts, leave_out_gap
from bregmi.information.overlap import Overlap
from bregmi.information.particles import Demand, OwnParticles, SharedAtoms, Summary, either

# Levels of effort: prior draws for all observations, a proposal for each, or annealing.
SHARED, ADAPTED, ANNEALED = range(3)


class Setting(NamedTuple):
    """A problem whose signals come from `source(parameters)`: a decoder, or else a prior."""

    overlap: Overlap
    sensor: Sensor
    parameters: Any
    source: Callable[[Any], Any]
    latents: int | None
    signal: bool
    atoms: int  # for each component
    steps: int  # of annealing
    annealed_draws: int  # in a round


def one_round(stream: Stream, plan: Plan, setting: Setting, level: Any) -> tuple[Array, Any]:
    """The figures, and the gradient in (weights, sensor, parameters).

    The figures are the information with a draw's own signal among its particles, the gap to the
    other bound, the likely bias, that signal's weight, and an error that replicates cannot show.
    """
    overlap, sensor, parameters, source, d, signal, size, steps, annealed_draws = setting
    count, (m, n), dtype = len(overlap.weights), sensor.phi.shape, sensor.phi.dtype
    normals = stream.branch(0).normals((count, size, d or 0), dtype)

    def means_of(sensor: Sensor, parameters: Any) -> tuple[Array, Array]:
        if d is None:
            x = source(parameters).held(jax.lax.stop_gradient).sample_each(stream.key(), size)
        else:
            x = decode_all(source(parameters), normals)
        return sensor.means(x), x

    means, pull, x = jax.vjp(means_of, sensor, parameters, has_aux=True)
    atoms, each = SharedAtoms(sensor, means), count * (max(d or 0, n) + 4 * m)
    lift = typical_lift(sensor, source(parameters), x, d or 0)
    particles = OwnParticles(sensor, parameters, source, lift, min(max(2**12 // each, 8), 64), steps)
    anneals = level == ANNEALED
    fraction = jnp.where(anneals, annealed_draws / plan.num_samples, 1).astype(dtype)

    def demand_of(summary: Summary, own: Array, weight: Array) -> tuple[Any, Demand]:
        weighed = overlap.weigh(summary.evidence, own, weight)
        probs, in_class = weighed.probs, 1.0
        if overlap.labels is not None:
            in_class = probs / jnp.maximum(weighed.class_probs, tiny(probs))[overlap.labels]
        slopes = contrasts(sensor.family, overlap, probs, summary.means, own)
        return weighed, Demand(probs * weighed.importance, slopes, in_class - probs)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        # Any run of the lattice is evenly spread, so annealing can stop after the first draws.
        weight = jnp.where(u[0] <= fraction, weight / fraction, 0)
        own, slot = overlap.pick(u[1]), (u[0] * plan.num_samples).astype(jnp.int32) % size
        y, ratio = draw_measurements(sensor.family, u[2:], means[own, slot].T)
        y, weight = y.T, weight * ratio
        shared, shared_gradient = atoms.condition(y, slot, signal)

        def adapted() -> tuple[Summary, Any]:
            # A draw's stream comes from its point, so it does not depend on chunks or devices.
            streams = jax.vmap(stream.branch(2).branch)((u[0] * 2.0**31).astype(jnp.uint32))
            summary, slope = particles.condition(streams, y, own, normals[:, slot], anneals, signal)
            return summary, slope(demand_of(summary, own, weight)[1])

        idle = level == SHARED
        idle = idle if isinstance(idle, bool) else idle | in_whole_batch((weight == 0).all())
        nothing = jax.tree.map(jnp.zeros_like, (sensor, parameters))
        summary, gradient = either(idle, lambda: (shared, nothing), adapted)
        weighed, demand = demand_of(summary, own, weight)
        gains = summary.gain * demand.shares * signal
        gap = leave_out_gap(overlap, summary.evidence, summary.without, own, signal)
        # Both bounds err equally to first order, but where particles miss, leaving out errs more.
        bias = jnp.where(anneals, gap, jnp.minimum(gap, 2)) / 2
        crowding = (weighed.probs * summary.own_share)[own, jnp.arange(len(own))]
        ratio = weight * (overlap.weights / overlap.proposal)[own]
        own_terms = jnp.where(ratio > 0, jnp.stack([gap, bias, crowding]) * ratio, 0)
        series = jnp.concatenate([weighed.series, gains.sum(0)[None], own_terms])
        weights_gradient = weighed.weights_gradient + gains.sum(1) / overlap.weights
        return series, (weights_gradient, shared_gradient(demand), gradient)

    # Small chunks, since annealing takes only a few, and a chunk waits for its slowest fit.
    block = max(chunk_size(count * size + 2 * particles.pairs * each * bool(d)) // 4, 1)
    key, width = stream.branch(1).key(), 2**25 // block
    series, (weights, by_means, gradient) = average(
        integrand, key, plan, dimension=m + 2, width=width, dtype=dtype
    )
    term = overlap.term(series[:2], plan.num_samples * fraction, None)
    gain, gap, bias, crowding = series[2:, 0]
    if signal:  # Bessel's correction, as a draw's own atom is among those that explain it
        by_means /= 1 - jnp.minimum(crowding, 0.5)
    if level is not ADAPTED and level is not ANNEALED:
        gradient = jax.tree.map(jnp.add, gradient, pull(jnp.where(level == SHARED, by_means, 0)))
    figures = jnp.stack([term.replicates[0] + gain, gap, bias, crowding, term.hidden_error])
    poison = jnp.where(sensor.is_possible(x), 0, jnp.nan)
    return jax.tree.map(lambda leaf: leaf + poison, (figures, (weights, *gradient)))
