"""One round of draws, for a prior that is known through particles.

Each returns the figures (information with a draw's own latent among its particles, the gap to the
other bound, the likely bias, 1 / effective sample size, an error that replicates cannot show) and
the gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.draws import Plan, average
from bregmi.core.numerics import epsilon, unfused
from bregmi.core.sampling import normal_quantile, poisson_quantile, uniforms
from bregmi.inference.annealing import anneal
from bregmi.inference.proposal import Particles, Proposal, decode_all, inner, typical_lift
from bregmi.inference.sensor import Sensor
from bregmi.information.atoms import atom_overlap
from bregmi.information.components import contrasts, leave_out_gap
from bregmi.information.overlap import Overlap

_PILOT_DRAWS = 128


class Setting(NamedTuple):
    """A problem whose signals come from `source(parameters)`; the gradient is in `model`."""

    overlap: Overlap
    sensor: Sensor
    parameters: Any
    source: Callable[[Any], Any]
    signal: bool


def measure(sensor: Sensor, u: Array, means: Array) -> Array:
    return means + normal_quantile(u) if sensor.offset is None else poisson_quantile(u, means)


def bias(gap: Array) -> Array:
    """Both bounds err equally to first order, but where particles miss, leaving out errs more."""
    return jnp.minimum(gap, 2) / 2


class SharedAtoms:
    """Prior draws, (K, S, n), as atoms for all observations, with a check of their bias."""

    def __init__(self, key: Array, setting: Setting, draw: Callable[[Any], Array]) -> None:
        def means_of(sensor: Sensor, parameters: Any) -> tuple[Array, Array]:
            x = draw(setting.source(parameters))
            return sensor.means(x), sensor.is_possible(sensor.unfloored_means(x))

        self.setting = setting
        self.means, self.pull, self.valid = jax.vjp(
            means_of, setting.sensor, setting.parameters, has_aux=True
        )
        self.gap, self.bias, self.crowding = self._pilot(key)

    def _pilot(self, key: Array) -> tuple[Array, Array, Array]:
        """The gap between the bounds, the bias, and the posterior weight of a draw's own atom."""
        overlap, sensor, means = self.setting.overlap, self.setting.sensor, self.means
        _, size, m = means.shape
        u = uniforms(key, (_PILOT_DRAWS, m + 1), means.dtype)
        order = jnp.arange(_PILOT_DRAWS)
        own, slot = overlap.pick((order + u[:, 0]) / _PILOT_DRAWS), order % size
        y = measure(sensor, u[:, 1:], means[own, slot])
        origin = overlap.weights @ means.mean(1)
        natural = sensor.contrast(means, origin)
        divergence = unfused(sensor.family.divergence(means - origin, natural, origin)).sum(-1)
        logs = natural @ (y - origin).T - divergence[..., None]
        logs -= logs[own, slot, order]
        is_own = (jnp.arange(len(means))[:, None] == own)[:, None]
        others = jnp.where(is_own & (jnp.arange(size)[:, None] == slot), -jnp.inf, logs)
        others = jax.nn.logsumexp(others, 1)
        kept = jnp.where(is_own[:, 0], jnp.logaddexp(others, 0), others)
        without = others + jnp.log1p(1 / (size - 1))
        gap = leave_out_gap(overlap, kept, without, own, self.setting.signal)
        share = overlap.weights[own] * jnp.exp(-jax.nn.logsumexp(kept, 0, overlap.weights[:, None]))
        ratio = (overlap.weights / overlap.proposal)[own]
        gap *= jnp.abs((ratio * gap).mean()) > 16 * epsilon(gap)  # else it is only rounding
        return (ratio * gap).mean(), (ratio * bias(gap)).mean(), (ratio * share).mean()

    def run(self, key: Array, plan: Plan) -> tuple[Array, Any]:
        overlap, sensor, _, _, signal = self.setting
        count, size, m = self.means.shape
        labels = jnp.arange(count) if overlap.labels is None else overlap.labels
        classes = None if signal else jnp.repeat(labels, size)
        atoms = Overlap(jnp.repeat(overlap.weights / size, size), classes, overlap.num_classes)
        term = atom_overlap(key, plan, sensor.family, atoms, self.means.reshape(-1, m))
        weights, means = term.gradient
        if signal:  # Bessel's correction, as a draw's own atom is among those that explain it
            means /= 1 - jnp.minimum(self.crowding, 0.5)
        figures = jnp.stack(
            [term.replicates[0], self.gap, self.bias, self.crowding, term.hidden_error]
        )
        return figures, (
            weights.reshape(count, size).mean(1),
            *self.pull(means.reshape(count, size, m)),
        )


def adapted(
    key: Array, plan: Plan, setting: Setting, shape: tuple[int, int], steps: int | None = None
) -> tuple[Array, Any]:
    """Particles of its own for each observation: mirrored pairs, or chains annealed in `steps`."""
    overlap, sensor, parameters, source, signal = setting
    (count, d), (m, n), decode = shape, sensor.phi.shape, source(parameters)
    size = count * (max(d, n) + 4 * m)
    slots = min(max(2**12 // size, 8), 64) if steps is None else 2
    total = 2 * slots if steps is None else slots
    point_key, normal_key, particle_key = jax.random.split(key, 3)
    shared = jax.random.normal(normal_key, (count, max(slots, 64), d), sensor.phi.dtype)
    lift = typical_lift(sensor, decode, shared)

    def condition(u: Array, own: Array) -> Particles:
        latent = normal_quantile(u[m + 2 :])
        x = decode(jnp.broadcast_to(latent, shape))[own]
        fit = Proposal(sensor, decode, shape, measure(sensor, u[1 : m + 1], sensor.means(x)), lift)
        given = (jnp.arange(count) == own)[:, None] & (jnp.arange(slots) == 0)
        # The key comes from the point, so that the result does not depend on chunks or devices.
        key = jax.random.fold_in(particle_key, (u[m + 1] * 2.0**31).astype(jnp.uint32))
        if steps is None:
            return fit.particles(key, jnp.where(given[..., None], latent, shared[:, :slots]), given)
        start_key, key = jax.random.split(key)
        starts = jax.random.normal(start_key, (count, slots, d), u.dtype)
        return anneal(key, fit, jnp.where(given[..., None], latent, starts), steps, given)

    def means_at(latents: Array, sensor: Sensor, parameters: Any) -> Array:
        return sensor.means(jax.vmap(decode_all, (None, 1), 1)(source(parameters), latents))

    def integrand(u: Array, weight: Array) -> tuple[Array, Any]:
        own = overlap.pick(u[0])
        particles = jax.vmap(condition, (1, 0), 1)(u, own)
        logs, is_own = particles.log_weights, jnp.arange(total) % slots == 0
        within, evidence = jax.nn.softmax(logs), jax.nn.logsumexp(logs, -1) - math.log(total)
        without = jax.nn.logsumexp(jnp.where(is_own, -jnp.inf, logs), -1)
        without -= math.log(total - total // slots)
        weighed = overlap.weigh(evidence, own, weight)
        probs, importance = weighed.probs, weighed.importance
        fitted = inner(within[..., None], particles.means, 2)
        slopes = contrasts(sensor.family, overlap, probs, fitted, own)[:, :, None]
        gains = jnp.zeros_like(probs)
        if signal:
            gains = probs * inner(within, particles.log_likelihoods - evidence[..., None])
            # Bessel's correction. Of a mirrored pair, only its imbalance moves the weighted mean.
            moving = within[..., :slots] - within[..., slots:] if steps is None else within
            freedom = jnp.maximum(1 - (moving**2).sum(-1), 1e-3)[..., None, None]
            slopes += sensor.contrast(particles.means, fitted[:, :, None]) / freedom
        shares = probs[..., None] * within
        _, pull = jax.vjp(functools.partial(means_at, particles.latents), sensor, parameters)
        gradient = pull(unfused((shares * importance[:, None])[..., None] * slopes))
        weights_gradient = weighed.weights_gradient + gains @ importance / overlap.weights
        gap = leave_out_gap(overlap, evidence, without, own, signal)
        ratio = weight * (overlap.weights / overlap.proposal)[own]
        crowding = (shares**2).sum((0, 2))
        excess = (gap / 2 if steps else bias(gap)) * ratio
        series = jnp.stack([gains.sum(0) * importance, gap * ratio, excess, crowding * importance])
        return jnp.concatenate([weighed.series, series]), (weights_gradient, *gradient)

    width = total * size + count * m * d
    series, gradient = average(
        integrand, point_key, plan, dimension=m + 2 + d, width=width, dtype=shared.dtype
    )
    term = overlap.term(series[:2], plan.num_samples, None)
    gain, *figures = series[2:, 0]
    return jnp.stack([term.replicates[0] + gain, *figures, term.hidden_error]), gradient
