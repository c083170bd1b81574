"""One round of draws for a prior that is known through particles, at a given level of effort."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.conditioners.proposal import decode_all, typical_lift
from bregmi.core.draws import Plan, average, chunk_size
from bregmi.core.numerics import epsilon, in_whole_batch, symmetric, tiny
from bregmi.core.xla import computed_once
from bregmi.estimators.atoms import draw_measurements
from bregmi.estimators.components import contrasts, leave_out_gap, weak_contrast_gain
from bregmi.estimators.labels import LabelInformation
from bregmi.estimators.particles import Demand, OwnParticles, SharedAtoms, Summary, either
from bregmi.inference.sensor import LEAST_RATE, Sensor
from bregmi.inference.streams import Stream

# Levels of effort: prior draws for all observations, a proposal for each, or annealing.
SHARED, ADAPTED, ANNEALED = range(3)


class Setting(NamedTuple):
    """A problem whose signals come from `source(parameters)`: a decoder, or else a prior."""

    estimator: LabelInformation
    sensor: Sensor
    parameters: Any
    source: Callable[[Any], Any]
    latents: int | None
    unseen: Array | None  # see `LogNormalMixture.unseen_covariance`
    signal: bool
    atoms: int  # for each component
    steps: int  # of annealing
    annealed_draws: int  # in a round


def one_round(stream: Stream, plan: Plan, setting: Setting, level: Any) -> tuple[Array, Any]:
    """The figures, and the gradient in (weights, unseen, sensor, parameters).

    The figures are the information with a draw's own signal among its particles, the gap to the
    other bound, the likely bias, an error that replicates cannot show, and that signal's weight.
    """
    estimator, sensor, parameters, source, d, unseen, signal, size, steps, annealed_draws = setting
    count, (m, n), dtype = len(estimator.weights), sensor.phi.shape, sensor.phi.dtype
    normals = stream.branch(0).normals((count, size, d or 0), dtype)

    def means_of(sensor: Sensor, parameters: Any) -> tuple[Array, Any]:
        if d is None:
            x = source(parameters).held(jax.lax.stop_gradient).sample_each(stream.key(), size)
        else:
            x = decode_all(source(parameters), normals)
        means, boost = _lifted(sensor, estimator.weights, x, level == SHARED)
        return means, (x, boost)

    means, pull, (x, boost) = jax.vjp(means_of, sensor, parameters, has_aux=True)
    atoms, each = SharedAtoms(sensor, means), count * (max(d or 0, n) + 4 * m)
    lift = typical_lift(sensor, source(parameters), x, d or 0)
    pairs = min(max(2**12 // each, 8), 64)
    particles = OwnParticles(sensor, parameters, source, lift, pairs, steps)
    anneals = level == ANNEALED
    fraction = jnp.where(anneals, annealed_draws / plan.num_samples, 1).astype(dtype)

    def demand_of(summary: Summary, own: Array, weight: Array) -> tuple[Any, Demand]:
        posterior = estimator.weigh(summary.evidence, own, weight)
        probs, in_class = posterior.probs, jnp.ones((), dtype)
        if estimator.labels is not None:
            in_class = probs / jnp.maximum(posterior.class_probs, tiny(probs))[estimator.labels]
        slopes = contrasts(sensor.family, estimator, probs, summary.means, own)
        return posterior, Demand(probs * posterior.importance, slopes, in_class - probs)

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        # Any run of the lattice is evenly spread, so annealing can stop after the first draws.
        weight = jnp.where(u[0] <= fraction, weight / fraction, 0)
        own, slot = estimator.pick(u[1]), (u[0] * plan.num_samples).astype(jnp.int32) % size
        y, ratio = draw_measurements(sensor.family, u[2:], means[own, slot].T)
        y, weight = computed_once(y.T), weight * ratio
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
        posterior, demand = demand_of(summary, own, weight)
        gains = summary.gain * demand.shares * signal
        gap = leave_out_gap(estimator, summary.evidence, summary.without, own, signal)
        # Both bounds err equally to first order, but where particles miss, leaving out errs more.
        bias = jnp.minimum(gap, jnp.where(level == SHARED, 2, 20)) / 2
        draws = jnp.arange(len(own))
        crowding = (posterior.probs * summary.own_share)[own, draws]
        ratio = weight * (estimator.weights / estimator.proposal)[own]
        own_terms = jnp.where(ratio > 0, jnp.stack([gap, bias, crowding]) * ratio, 0)
        series = jnp.concatenate([posterior.series, gains.sum(0)[None], own_terms])
        weights_gradient = posterior.weights_gradient + gains.sum(1) / estimator.weights
        by_spread = None
        if unseen is not None:
            mine, fitted = means[own, slot], summary.means[own, draws]
            slopes = demand.contrasts[own, draws] + signal * sensor.contrast(mine, fitted)
            terms = x[own, slot], boost * slopes, boost * sensor.score(y, mine)
            shares = jax.nn.one_hot(own, count, dtype=dtype, axis=0) * ratio
            by_spread = _spread_gradient(unseen, sensor.phi, shares, *terms, signal)
        return series, (weights_gradient, by_spread, shared_gradient(demand), gradient)

    # Small chunks, since annealing takes only a few, and a chunk waits for its slowest fit.
    block = max(chunk_size(count * size + 2 * pairs * each * bool(d)) // 4, 1)
    key, width = stream.branch(1).key(), 2**25 // block
    series, (weights, by_spread, by_means, gradient) = average(
        integrand, key, plan, dimension=m + 2, width=width, dtype=dtype
    )
    term = estimator.term(series[:2], plan.num_samples * fraction, None)  # type: ignore[arg-type]
    gain, gap, bias, crowding = series[2:, 0]
    if signal:  # Bessel's correction, as a draw's own atom is among those that explain it
        by_means /= 1 - jnp.minimum(crowding, 0.5)
    gradient = jax.tree.map(jnp.add, gradient, pull(jnp.where(level == SHARED, by_means, 0)))
    gap, bias = jnp.stack([gap, bias]) * (jnp.abs(gap) > 16 * epsilon(gap))  # else only rounding
    # Atoms that needed a boost are all alike, so they serve however few there are.
    crowding = jnp.minimum(crowding, jnp.where(boost > 1, 0.01, 1))
    valid = sensor.is_possible(x)
    if d is not None:
        valid &= sensor.resolves(atoms.origin[:, 0], estimator.weights)
    scale = jnp.where(valid, 1 / boost**2, jnp.nan)
    nats = jnp.stack([term.replicates[0] + gain, gap, bias, term.stderr_floor])
    gradient = jax.tree.map(lambda leaf: leaf * scale, (weights, by_spread, *gradient))
    return jnp.append(nats * scale, crowding), gradient


def _lifted(sensor: Sensor, weights: Array, x: Array, allowed: Any) -> tuple[Array, Array]:
    """Mean measurements (K, S, m), with any weak differences boosted, and the boost."""
    light = x @ sensor.phi.T
    centre = weights @ light.mean(1)
    rates = None if sensor.offset is None else centre + sensor.offset
    boost = jnp.where(allowed, weak_contrast_gain(weights, light - centre, rates), 1)
    lifted = boost * (light - centre) + (0 if rates is None else rates + LEAST_RATE)
    return jnp.where(boost > 1, lifted, sensor.means(x)), boost


def _spread_gradient(
    like: Array, phi: Array, shares: Array, x: Array, slopes: Array, scores: Array, signal: bool
) -> Array:
    """The slope in the covariance of log X: half the mean Hessian in log X, by Price's theorem.

    `slopes` is each draw's gradient in its mean measurements; the likelihood's `scores` give the
    second derivative. It is noisier than differentiating draws, but needs no square root.
    """
    n = like.shape[1]
    first, score = (x[:, :n] * (each @ phi[:, :n]) for each in (slopes, scores))
    second = first + signal * score
    if like.ndim == 2:
        return shares @ (first + second * score) / 2
    crossed = symmetric(jnp.einsum("kd,di,dj->kij", shares, second, score))
    return (crossed + (shares @ first)[..., None] * jnp.eye(n, dtype=x.dtype)) / 2
