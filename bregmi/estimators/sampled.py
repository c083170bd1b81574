"""Information under continuous priors, on either channel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.channels import Channel
from bregmi.conditioners.topics import has_topics
from bregmi.core.derivatives import closed_form, no_derivative
from bregmi.core.draws import Plan, sum_over
from bregmi.core.numerics import in_whole_batch, select
from bregmi.estimators.input_noise import with_input_noise
from bregmi.estimators.labels import LabelInformation
from bregmi.estimators.laplace import has_latent_rates, laplace_information
from bregmi.estimators.result import Estimate, standard_error
from bregmi.estimators.rounds import ADAPTED, ANNEALED, SHARED, Setting, one_round
from bregmi.estimators.topics import topic_information
from bregmi.inference.sensor import has_draws, has_latents, sensor_of
from bregmi.inference.streams import Stream
from bregmi.inference.support import Method
from bregmi.priors import Prior

_ATOMS = 2048
_MOST_ATOMS = 8192
# Prior draws serve while a draw's own atom holds less of its posterior than this.
_CROWDED_SIGNAL, _CROWDED_CLASS = 0.05, 0.02
# A proposal serves while its bounds are within this many nats.
_LOOSE_SIGNAL, _LOOSE_CLASS = 0.4, 0.1
# Annealing is slow, so by default it takes one draw in 16, but 128 or more in all.
_ANNEALED_SHARE, _LEAST_ANNEALED = 16, 128
_LEAST_STEPS, _MOST_STEPS = 256, 1024
_NOT_PATHWISE = (
    "this prior's draws are not differentiable in that parameter; define `transform`, or use a "
    "distribution with a reparameterised sampler"
)


class _Options(NamedTuple):
    levels: tuple[int, ...]
    plan: Plan
    signal: bool
    num_classes: int
    latents: int | None
    structure: Any


def particle_information(
    levels: tuple[int, ...], key: Array, channel: Channel, prior: Prior, target: str, plan: Plan
) -> Estimate:
    sensor, signal = sensor_of(channel)[0], target == "signal"
    prior = prior.held(lambda tree: no_derivative(tree, _NOT_PATHWISE))
    latents, unseen = prior.latent_dimension, getattr(prior, "unseen_covariance", lambda: None)()
    leaves, structure = jax.tree.flatten(prior if latents is None else prior.decoder())
    floats = [
        leaf if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else None for leaf in leaves
    ]
    others = [leaf if kept is None else None for leaf, kept in zip(leaves, floats, strict=True)]
    value, (stderr, below, above, ess) = _particle_rule(
        (prior.weights / prior.weights.sum(), unseen, sensor, floats),
        (key, None if signal else prior.given_labels, others),
        _Options(levels, plan, signal, prior.num_classes, latents, structure),
    )
    value *= jnp.where(prior.is_valid(), 1, jnp.nan)
    return Estimate(value, stderr, value - below, value + above, ess)


@closed_form
def _particle_rule(model: Any, constants: Any, options: _Options) -> tuple[Array, Any, Any]:
    (weights, unseen, sensor, floats), (key, labels, others) = model, constants
    levels, plan, signal, num_classes, latents, structure = options

    def source(floats: list) -> Any:
        return structure.unflatten(
            [b if a is None else a for a, b in zip(floats, others, strict=True)]
        )

    # The draws of a round share their atoms, so no round serves two replicates.
    each = -(-plan.per_replicate // _ATOMS)
    rounds, draws = each * plan.replicates, -(-plan.per_replicate // each)
    atoms = max(min(max(plan.num_samples // 2, _ATOMS), _MOST_ATOMS) // len(weights), 16)
    steps, annealed = _MOST_STEPS, draws
    if len(levels) > 1:
        steps = min(max(plan.num_samples // 4, _LEAST_STEPS), _MOST_STEPS)
        annealed = min(max(-(-_LEAST_ANNEALED // rounds), draws // _ANNEALED_SHARE, 1), draws)
    estimator, stream = LabelInformation(weights, labels, num_classes), Stream.of(key)
    setting = Setting(
        estimator, sensor, floats, source, latents, unseen, signal, atoms, steps, annealed
    )

    def run(level: Any) -> tuple[Array, Any]:
        def term(number: Array) -> tuple[Array, Any]:
            one = Plan(draws, 1, plan.mesh)
            figures, gradient = one_round(stream.branch(number), one, setting, level)
            column = jnp.arange(plan.replicates) == number // each
            figures = jnp.where(column, figures[:, None] / each, 0)
            return figures, jax.tree.map(lambda leaf: leaf / rounds, gradient)

        return sum_over(term, 0, rounds)

    blank = jnp.zeros((5, plan.replicates), weights.dtype), jax.tree.map(jnp.zeros_like, model)
    figures, gradient = _escalate(run, blank, signal) if len(levels) > 1 else run(*levels)
    kept, gap, bias, hidden, crowding = figures.mean(1)
    sign = 1 if signal else -1
    ends = jnp.maximum(kept + jnp.array([0, sign]) * jnp.maximum(gap, 0), 0)
    value = jnp.clip(kept + sign * bias, ends.min(), ends.max())
    values = figures[0] + sign * figures[2]
    stderr = standard_error(values, hidden / plan.replicates)
    return value, (stderr, value - ends.min(), ends.max() - value, 1 / crowding), gradient


def _escalate(run: Callable[[Array], Any], blank: Any, signal: bool) -> tuple[Array, Any]:
    """The result of the first level that serves, or else the one with the closest bounds.

    It is a loop, so that what the levels have in common is compiled once.
    """

    def is_open(state: tuple) -> Array:
        return (state[0] <= ANNEALED) & ~in_whole_batch(state[1])

    def attempt(state: tuple) -> tuple:
        level, done, narrowest, best = state
        result = run(level)
        _, gap, _, _, crowding = result[0].mean(1)
        loose = gap > (_LOOSE_SIGNAL if signal else _LOOSE_CLASS)
        crowded = crowding > (_CROWDED_SIGNAL if signal else _CROWDED_CLASS)
        serves = ~jnp.where(level == SHARED, crowded, loose)
        # Annealing errs about equally on both sides, so its midpoint is better than its gap says.
        gap /= jnp.where(level == ANNEALED, 2, 1)
        # NaN at the first level is an invalid model; later it is a proposal that overflowed.
        wins = ~done & ((level == SHARED) | (gap <= narrowest) | serves & ~jnp.isnan(gap))
        return level + 1, done | serves & wins, jnp.fmin(gap, narrowest), select(wins, result, best)

    start = jnp.int32(SHARED), jnp.array(False), jnp.array(jnp.inf, blank[0].dtype), blank
    return jax.lax.while_loop(is_open, attempt, start)[3]


def _method(name: str, serves: Callable[[Any, Any], bool], *levels: int) -> Method:
    return Method(name, serves, with_input_noise(functools.partial(particle_information, levels)))


METHODS = (
    Method("exact", has_topics, topic_information),
    _method("adaptive", has_latents, SHARED, ADAPTED, ANNEALED),
    _method("importance", has_latents, ADAPTED),
    _method("annealed", has_latents, ANNEALED),
    _method("prior_draws", has_draws, SHARED),
    Method("laplace", has_latent_rates, functools.partial(laplace_information, True), False),
    Method("wang", has_latent_rates, functools.partial(laplace_information, False), False),
)
