"""The default optimiser, and what a design needs to know about any other."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bregmi.core import checks
from bregmi.core.numerics import compiled, rms, tiny, usable_rms
from bregmi.core.pytree import as_argument
from bregmi.optimize.scales import step_shares

Optimizer: TypeAlias = optax.GradientTransformation | optax.MultiSteps | None

# By the class of their state, as a chain hides every other sign of what it holds.
_UNSUPPORTED = {
    "LookaheadState": "optax.lookahead, which needs two sets of parameters",
    "SophiaState": "optax.contrib.sophia, which needs second derivatives",
    "SAMState": "optax.contrib.sam, which takes no extra arguments or needs a grad_fn",
    "DifferentiallyPrivateAggregateState": "optax.contrib.dpsgd, which needs per-example gradients",
}
_NEEDS_A_BOUND = (
    "not take the least loss to be 0, as optax.polyak_sgd, optax.contrib.momo and momo_adam do by "
    "default. The loss is minus the objective, so set f_min or lower_bound below minus the "
    "largest objective"
)


def default_optimizer(steps: Array | int, scales: Array | None) -> optax.GradientTransformation:
    """Adam on a cosine schedule, with steps in proportion to each parameter's own size.

    Large entries take larger steps, so that a sparse optimum is within reach in many dimensions.
    Gradients are measured against the largest seen so far, so no unit or scale matters. `scales`
    are those of the features, where the parameters are Φ.
    """
    adam = optax.scale_by_adam(b1=0.8, b2=0.95, eps=1e-12)

    def init(params: Any) -> Any:
        sizes = jax.tree.map(usable_rms, params)
        return adam.init(params), sizes, jax.tree.map(jnp.zeros_like, sizes)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        moments, start, largest = state
        largest = jax.tree.map(lambda g, top: jnp.maximum(rms(g), top), gradient, largest)
        gradient = jax.tree.map(lambda g, top: g / jnp.maximum(top, tiny(top)), gradient, largest)
        rate = 0.1 * (1 + jnp.cos(jnp.pi * moments.count / steps)) / 2
        directions, moments = adam.update(gradient, moments)

        def step(direction: Array, leaf: Array, first: Array) -> Array:
            least = jnp.maximum(rms(leaf), first)
            if scales is not None:
                least *= step_shares(leaf, scales)
            return (-rate * jnp.maximum(least, jnp.abs(leaf) / 2) * direction).astype(leaf.dtype)

        return jax.tree.map(step, directions, params, start), (moments, start, largest)

    return optax.GradientTransformation(init, update)


def as_optimizer(optimizer: Any) -> Any:
    """`optimizer` as a pytree whose `update` takes any extra arguments. None stays None."""
    if optimizer is None:
        return None
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)
    elif not isinstance(optimizer, optax.MultiSteps):
        raise ValueError("optimizer must be an optax optimiser, such as optax.adam(0.01)")
    return optax.GradientTransformationExtraArgs(
        as_argument(optimizer.init), as_argument(optimizer.update)
    )


def take_step(
    optimizer: Any, state: Any, params: Any, value: Array, gradient: Any, loss: Callable
) -> tuple[Any, Any]:
    """`optimizer.update`, with all that line searches and Polyak steps ask for."""
    update = optax.with_extra_args_support(optimizer).update
    return update(gradient, state, params, value=value, grad=gradient, value_fn=loss)


class Behaviour(NamedTuple):
    """How an optimiser steps on a test problem."""

    follows_gradient: Array | bool  # each step is a multiple of the gradient, as in `optax.sgd`
    descends: Array | bool  # a negative loss does not stop it or turn it round


def check_optimizer(optimizer: Any, params: Any) -> Behaviour:
    """The behaviour of an optimiser from `as_optimizer`. One that cannot design is refused."""
    if optimizer is None:
        return Behaviour(False, True)
    behaviour = _behaviour(optimizer, params)
    checks.require("optimizer", behaviour.descends, lambda descends: descends, _NEEDS_A_BOUND)
    return behaviour


@compiled()
def _behaviour(optimizer: Any, params: Any) -> Behaviour:
    def uneven(phase: float) -> Any:
        def fill(leaf: Array) -> Array:
            return (2 + jnp.sin(phase * jnp.arange(1.0, leaf.size + 1))).astype(leaf.dtype)

        return jax.tree.map(lambda leaf: fill(leaf).reshape(leaf.shape), params)

    point, gradients = uneven(1.0), (uneven(2.0), uneven(3.0))

    def second_update(point: Any, value: float) -> Any:
        """The second, since momentum shows only then and a warm-up makes the first 0."""

        def step(state: Any, gradient: Any) -> tuple[Any, Any]:
            def loss(other: Any) -> Array:
                move = optax.tree.sub(other, point)
                return value + (optax.tree.vdot(gradient, move) + optax.tree.vdot(move, move)).real

            return take_step(optimizer, state, point, loss(point), gradient, loss)

        return step(step(optimizer.init(point), gradients[0])[1], gradients[1])[0]

    def gains(point: Any, value: float) -> list[Array]:
        """For each entry, the step down as a multiple of its gradient."""
        update = second_update(point, value)
        if jax.tree.map(jnp.shape, update) != jax.tree.map(jnp.shape, point):
            raise ValueError("its updates do not have the shapes of the parameters")
        pairs = zip(jax.tree.leaves(update), jax.tree.leaves(gradients[1]), strict=True)
        return [-(step / slope).real.ravel() for step, slope in pairs]

    state = None
    try:
        state = optimizer.init(point)
        usual = gains(point, 1e3)
        # Momo adds gradient · point to the loss, which would round a small loss away.
        below_zero = gains(jax.tree.map(lambda leaf: 1e-3 / leaf.size * leaf, point), -1e-6)
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(_refusal(optimizer, state, error)) from error

    def moves_down(gains: list[Array]) -> Array:
        return jnp.concatenate(gains).sum() > 0

    even = jnp.stack([jnp.ptp(each) <= 1e-4 * each.max() for each in usual]).all()
    return Behaviour(even & moves_down(usual), moves_down(below_zero) | ~moves_down(usual))


def _refusal(optimizer: Any, state: Any, error: Exception) -> str:
    def is_named(node: Any) -> bool:
        return type(node).__name__ in _UNSUPPORTED

    for node in filter(is_named, jax.tree.leaves(state, is_leaf=is_named)):
        return f"optimizer cannot be {_UNSUPPORTED[type(node).__name__]}"
    name = getattr(optimizer.update.function, "__qualname__", "").partition(".")[0]
    return (
        f"optimizer ({name}) cannot step from a gradient, the parameters, and the extra arguments "
        f"value, grad and value_fn: {error}"
    )
