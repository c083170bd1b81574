"""Information under continuous priors, on either channel."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.core.derivatives import closed_form, no_derivative
from bregmi.core.draws import Plan
from bregmi.core.numerics import in_whole_batch
from bregmi.inference.importance import draws_of_each
from bregmi.inference.proposal import decode_all
from bregmi.inference.sensor import has_draws, has_latents, sensor_of
from bregmi.inference.support import Method
from bregmi.information.components import in_rounds
from bregmi.information.overlap import Overlap
from bregmi.information.particles import Setting, SharedAtoms, adapted
from bregmi.information.result import Estimate, standard_error
from bregmi.priors import Prior

_ATOMS = 2048
_MOST_ATOMS = 16384
# Prior draws serve while a draw's own atom holds less of its posterior than this.
_CROWDED = 0.01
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
    total = min(max(plan.num_samples, _ATOMS), _MOST_ATOMS) if route == "prior_draws" else _ATOMS
    count, size = len(weights), max(total // len(weights), 16)

    def run(key: Array, plan: Plan) -> tuple[Array, Any]:
        atom_key, pilot_key, key = jax.random.split(key, 3)

        def draw(source: Any) -> Array:
            if latents is None:
                return draws_of_each(atom_key, source.held(jax.lax.stop_gradient), size)
            normals = jax.random.normal(atom_key, (count, size, latents), weights.dtype)
            return decode_all(source, normals)

        atoms = SharedAtoms(pilot_key, setting, draw)
        routes = (
            lambda: atoms.run(key, plan),
            lambda: adapted(key, plan, setting, (count, latents or 0)),
        )
        if route == "adaptive":
            result = jax.lax.cond(in_whole_batch(atoms.crowding < _CROWDED), *routes)
        else:
            result = routes[route == "importance"]()
        return jax.tree.map(lambda leaf: jnp.where(atoms.valid, leaf, jnp.nan), result)

    (kept, gaps, crowding, hidden), gradient = in_rounds(run, key, plan, _ATOMS)
    # The two bounds err equally, to first order in 1 / (effective sample size).
    gap = jnp.maximum(gaps.mean(), 0)
    lower = jnp.maximum(kept.mean() - (0 if signal else gap), 0)
    upper = jnp.maximum(kept.mean() + (gap if signal else 0), 0)
    middles = kept + (gaps if signal else -gaps) / 2
    stderr = standard_error(middles, hidden.mean() / plan.replicates)
    half = (upper - lower) / 2
    return lower + half, (stderr, half, half, 1 / crowding.mean()), gradient


METHODS = (
    Method("adaptive", has_latents, functools.partial(particle_information, "adaptive")),
    Method("importance", has_latents, functools.partial(particle_information, "importance")),
    Method("prior_draws", has_draws, functools.partial(particle_information, "prior_draws")),
)
