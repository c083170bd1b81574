"""Information under continuous priors, on either channel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.core.derivatives import closed_form, no_derivative
from bregmi.core.draws import Plan
from bregmi.core.numerics import in_whole_batch, select
from bregmi.inference.proposal import decode_all
from bregmi.inference.sensor import has_draws, has_latents, sensor_of
from bregmi.inference.support import Method
from bregmi.inference.topics import has_topics
from bregmi.information.components import in_rounds
from bregmi.information.laplace import has_latent_rates, laplace_information
from bregmi.information.overlap import Overlap
from bregmi.information.particles import Setting, SharedAtoms, adapted
from bregmi.information.result import Estimate, standard_error
from bregmi.information.topics import topic_information
from bregmi.priors import Prior

_ATOMS = 2048
_MOST_ATOMS = 8192
# Prior draws serve while a draw's own atom holds less of its posterior than this.
_CROWDED = {"signal": 0.05, "class": 0.02}
# Annealing is slow, so the default gives it one draw in 32, and only if that leaves 64.
_ANNEALED_SHARE, _LEAST_ANNEALED = 32, 64
_STEPS = 1024
_NOT_PATHWISE = (
    "this prior's draws are not differentiable in that parameter; define `transform`, or use a "
    "distribution with a reparameterised sampler"
)


class _Options(NamedTuple):
    route: str
    plan: Plan
    signal: bool
    num_classes: int
    latents: int | None
    structure: Any


def particle_information(
    route: str, key: Array, channel: Channel, prior: Prior, target: str, plan: Plan
) -> Estimate:
    sensor, signal = sensor_of(channel, target)[0], target == "signal"
    prior = prior.held(lambda tree: no_derivative(tree, _NOT_PATHWISE))
    latents = prior.latent_dimension
    leaves, structure = jax.tree.flatten(prior if latents is None else prior.decoder())
    floats = [
        leaf if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else None for leaf in leaves
    ]
    others = [leaf if kept is None else None for leaf, kept in zip(leaves, floats, strict=True)]
    value, (stderr, below, above, ess) = _particle_rule(
        (prior.weights / prior.weights.sum(), sensor, floats),
        (key, None if signal else prior.given_labels, others),
        _Options(route, plan, signal, prior.num_classes, latents, structure),
    )
    value *= jnp.where(prior.is_valid(), 1, jnp.nan)
    return Estimate(value, stderr, value - below, value + above, ess)


@closed_form
def _particle_rule(model: Any, constants: Any, options: _Options) -> tuple[Array, Any, Any]:
    (weights, sensor, floats), (key, labels, others) = model, constants
    route, plan, signal, num_classes, latents, structure = options

    def source(floats: list) -> Any:
        return structure.unflatten(
            [b if a is None else a for a, b in zip(floats, others, strict=True)]
        )

    setting = Setting(Overlap(weights, labels, num_classes), sensor, floats, source, signal)
    total = min(max(plan.num_samples // 2, _ATOMS), _MOST_ATOMS)
    count, size = len(weights), max(total // len(weights), 16)
    shape = count, latents or 0

    def run(key: Array, plan: Plan) -> tuple[Array, Any]:
        atom_key, pilot_key, key = jax.random.split(key, 3)

        def draw(source: Any) -> Array:
            if latents is None:
                return source.held(jax.lax.stop_gradient).sample_each(atom_key, size)
            normals = jax.random.normal(atom_key, (count, size, latents), weights.dtype)
            return decode_all(source, normals)

        atoms = SharedAtoms(pilot_key, setting, draw)
        if route in ("importance", "annealed"):
            result = adapted(key, plan, setting, shape, _STEPS if route == "annealed" else None)
        else:
            result = atoms.run(key, plan)
        if route == "adaptive":
            result = _unless(
                atoms.crowding < _CROWDED["signal" if signal else "class"],
                result,
                lambda: _tighter(result[0], *adapted(key, plan, setting, shape), signal),
            )
        return jax.tree.map(lambda leaf: jnp.where(atoms.valid, leaf, jnp.nan), result)

    figures, gradient = in_rounds(run, key, plan, _ATOMS)
    if route == "adaptive" and plan.num_samples >= _ANNEALED_SHARE * _LEAST_ANNEALED:
        figures = _annealed_if_loose(jax.random.split(key)[1], plan, setting, shape, figures)
    kept, gaps, biases, crowding, hidden = figures
    sign = 1 if signal else -1
    ends = jnp.maximum(kept.mean() + jnp.array([0, sign]) * jnp.maximum(gaps.mean(), 0), 0)
    values = kept + sign * biases
    value = jnp.clip(values.mean(), ends.min(), ends.max())
    stderr = standard_error(values, hidden.mean() / plan.replicates)
    return value, (stderr, value - ends.min(), ends.max() - value, 1 / crowding.mean()), gradient


def _unless(good: Array, result: Any, improve: Callable[[], Any]) -> Any:
    """`result` where it is `good`; `improve` runs only if some member of a batch needs it."""
    return jax.lax.cond(
        in_whole_batch(good), lambda: result, lambda: select(good, result, improve())
    )


def _tighter(shared: Array, own: Array, gradient: Any, signal: bool) -> tuple[Array, Any]:
    """Where the proposal misses, prior draws can bound the value better, but not the gradient."""
    better = shared[0] > own[0] if signal else shared[1] < own[1]
    return jnp.where(better & (own[1] > 0.2), shared, own), gradient


def _annealed_if_loose(
    key: Array, plan: Plan, setting: Setting, shape: tuple[int, int], figures: Array
) -> Array:
    few = dataclasses.replace(plan, num_samples=plan.num_samples // _ANNEALED_SHARE)
    steps = min(max(plan.num_samples // 16, 256), _STEPS)
    kept, gap = figures[:2].mean(1)

    def annealed() -> Array:
        def run(key: Array, plan: Plan) -> tuple[Array, None]:
            return adapted(key, plan, setting, shape, steps)[0], None

        new = in_rounds(run, key, few, _ATOMS)[0]
        return jnp.where(new[1].mean() < gap, new, figures)

    loose = gap > (0.3 + 0.05 * kept if setting.signal else 0.1)
    return _unless(~loose, figures, annealed)


METHODS = (
    Method("exact", has_topics, topic_information),
    Method("adaptive", has_latents, functools.partial(particle_information, "adaptive")),
    Method("importance", has_latents, functools.partial(particle_information, "importance")),
    Method("annealed", has_latents, functools.partial(particle_information, "annealed")),
    Method("prior_draws", has_draws, functools.partial(particle_information, "prior_draws")),
    Method("laplace", has_latent_rates, functools.partial(laplace_information, True), False),
    Method("wang", has_latent_rates, functools.partial(laplace_information, False), False),
)
