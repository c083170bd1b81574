"""The compiled parts of a design: starting and stepping."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bregmi.channels import PoissonChannel
from bregmi.core.numerics import all_finite, compiled, norm, select, tiny, vmap_unless_one
from bregmi.core.sampling import normal_quantile, uniforms
from bregmi.inference import Estimate
from bregmi.optimize.conclusion import trial
from bregmi.optimize.problem import Problem
from bregmi.optimize.result import History, Run

Optimizer: TypeAlias = optax.GradientTransformation | None

# Steps in one compiled call, at most. Between calls the bar moves and interrupts are seen.
BLOCK = 128
_TRIAL_STEP = 0.01
_STREAMS = {"start": 0, "step": 1, "try": 2}


class Block(NamedTuple):
    """What one call records, with leaves of shape (BLOCK, restarts, ...)."""

    history: History
    estimates: Estimate


def _stream(name: str, number: Array | int) -> Array | int:
    return len(_STREAMS) * number + _STREAMS[name]


def _size(leaf: Array) -> Array:
    """The root mean square."""
    return norm(leaf) / leaf.size**0.5


def _scale(leaf: Array) -> Array:
    return jnp.where(_size(leaf) > 0, _size(leaf), 1)


def default_optimizer(steps: Array | int) -> optax.GradientTransformation:
    """Adam on a cosine schedule, with steps in proportion to each parameter's own size.

    Large entries take larger steps, so that a sparse optimum is within reach in many dimensions.
    Gradients are measured against the largest seen so far, so no unit or scale matters.
    """
    adam = optax.scale_by_adam(b1=0.8, b2=0.95, eps=1e-12)

    def init(params: Any) -> Any:
        sizes = jax.tree.map(_scale, params)
        return adam.init(params), sizes, jax.tree.map(jnp.zeros_like, sizes)

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        moments, start, largest = state
        largest = jax.tree.map(lambda g, top: jnp.maximum(_size(g), top), gradient, largest)
        gradient = jax.tree.map(lambda g, top: g / jnp.maximum(top, tiny(top)), gradient, largest)
        rate = 0.1 * (1 + jnp.cos(jnp.pi * moments.count / steps)) / 2
        directions, moments = adam.update(gradient, moments)

        def step(direction: Array, leaf: Array, first: Array) -> Array:
            return (
                -rate * jnp.maximum(jnp.maximum(_size(leaf), first), jnp.abs(leaf) / 2) * direction
            ).astype(leaf.dtype)

        return jax.tree.map(step, directions, params, start), (moments, start, largest)

    return optax.GradientTransformation(init, update)


@compiled("optimizer", "restarts")
def start(
    key: Array, problem: Problem, params: Any, optimizer: Optimizer, restarts: int
) -> tuple[Run, Array]:
    """Each restart's first state, and whether the constraints can be met.

    Restart 0 begins at `params`. The others begin at a random Φ of the same size or, for the
    parameters of a `build`, at a random perturbation.
    """
    leaves, structure = jax.tree.flatten(params)

    def normals(index: int, leaf: Array) -> Array:
        own_key = jax.random.fold_in(key, _stream("start", index))
        u = uniforms(own_key, (restarts, 2, *leaf.shape), leaf.real.dtype)
        real, imaginary = jnp.moveaxis(normal_quantile(u), 1, 0)
        return _scale(leaf) * ((real + 1j * imaginary) / 2**0.5 if jnp.iscomplexobj(leaf) else real)

    def begin(is_first: Array, noise: Any) -> Run:
        if problem.revives_rows:
            noise = jnp.abs(noise) if isinstance(problem.build(params), PoissonChannel) else noise
            other, spare = noise, 0.3 * noise
        else:
            other, spare = jax.tree.map(lambda p, n: p + n / 2, params, noise), None
        first = problem.project(select(is_first, params, other))
        first = jax.tree.map(lambda new, old: new.astype(old.dtype), first, params)
        state = tuple(jax.tree.leaves((optimizer or default_optimizer(1)).init(first)))
        worst = jnp.array(-jnp.inf, float)
        return Run(first, state, first, first, worst, jnp.array(False), spare)

    noise = jax.tree.unflatten(structure, [normals(*each) for each in enumerate(leaves)])
    runs = vmap_unless_one(begin, jnp.arange(restarts) == 0, noise)
    # Strong types, as the loop returns them, or its second call would compile again.
    runs = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), runs)
    return runs, problem.project.is_met(jax.tree.map(lambda leaf: leaf[0], runs.params))


def _feasible_part(project: Callable[[Any], Any], params: Any, descent: Any) -> Any:
    """The part of a gradient that survives the projection, by a short trial step.

    An optimiser that rescales coordinates would otherwise follow the part that the constraint
    undoes, and settle away from the optimum.
    """

    def nudge(leaf: Array, gradient: Array) -> Array:
        return leaf - _TRIAL_STEP * _scale(leaf) * (gradient / _scale(gradient))

    def recover(leaf: Array, gradient: Array, moved: Array) -> Array:
        return ((leaf - moved) / _scale(leaf) * (_size(gradient) / _TRIAL_STEP)).astype(leaf.dtype)

    return jax.tree.map(recover, params, descent, project(jax.tree.map(nudge, params, descent)))


def _move(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    key: Array,
    number: Array,
    run: Run,
    value: Array,
    gradient: Any,
) -> Run:
    params = run.params
    # optax descends, and for complex parameters JAX returns the conjugate of the way up.
    descent = jax.tree.map(lambda leaf: -leaf.conj(), gradient)
    if problem.project.steps and any(leaf.dtype.kind in "fc" for leaf in run.optimizer):
        descent = _feasible_part(problem.project, params, descent)
    layout = jax.tree.structure(jax.eval_shape(optimizer.init, params))
    state = jax.tree.unflatten(layout, run.optimizer)

    def loss(candidate: Any) -> Array:
        return -problem.objective(problem.project(candidate), key)[0]

    update = optax.with_extra_args_support(optimizer).update
    updates, state = update(descent, state, params, value=-value, grad=descent, value_fn=loss)
    moved = optax.apply_updates(params, updates)
    if problem.revives_rows:
        # A row of zeros has no gradient, so ascent alone would never bring it back.
        dead = ((params == 0) & (jnp.abs(descent) <= 1e-3 * _size(descent))).all(-1, keepdims=True)
        moved = jnp.where(dead, jnp.roll(run.spare, number, -1), moved)
    moved = problem.project(moved)

    good = jnp.isfinite(value) & ~run.diverged
    goes_on = good & all_finite((gradient, moved))
    improved = good & (value > run.best_objective)
    following = Run(
        select(goes_on, moved, select(good, params, run.previous)),
        tuple(jax.tree.leaves(state)),
        select(good, params, run.previous),
        select(improved, params, run.best),
        jnp.where(improved, value, run.best_objective),
        ~goes_on,
        run.spare,
    )
    return jax.tree.map(lambda new, old: new.astype(old.dtype), following, run)


@compiled("optimizer")
def advance(
    key: Array,
    problem: Problem,
    runs: Run,
    optimizer: Optimizer,
    first: Any,
    count: Any,
    steps: Any,
    trying: Any,
) -> tuple[Run, Block]:
    """Take `count` ≤ BLOCK steps from step `first` of `steps`.

    While `trying`, nothing moves, and each step is a `trial` of the result. Sharing the loop
    spares compiling the objective a second time.
    """
    move = functools.partial(_move, problem, optimizer or default_optimizer(steps))

    def step(key: Array, number: Array, run: Run) -> tuple[Run, Block]:
        params = select(trying & trial(number)[0], run.best, run.params)
        evaluate = jax.value_and_grad(problem.objective, has_aux=True)
        (value, estimate), gradient = evaluate(params, key)
        following, watched = jax.lax.cond(
            trying,
            lambda: (run, jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.watch, params))),
            lambda: (move(key, number, run, value, gradient), problem.watch(params)),
        )
        return following, Block(History(jnp.where(run.diverged, jnp.nan, value), watched), estimate)

    @jax.jit  # so that the shapes and the loop below share one trace
    def step_all(runs: Run, number: Array) -> tuple[Run, Block]:
        # Restarts share their draws, which saves work and makes them fair to compare.
        stream = jnp.where(trying, _stream("try", trial(number)[1]), _stream("step", number))
        return vmap_unless_one(
            functools.partial(step, jax.random.fold_in(key, stream), number), runs
        )

    def body(index: Array, carry: tuple[Run, Block]) -> tuple[Run, Block]:
        runs, entry = step_all(carry[0], (first + index).astype(jnp.int32))
        return runs, jax.tree.map(lambda rows, row: rows.at[index].set(row), carry[1], entry)

    entry = step_all.eval_shape(runs, jnp.int32(0))[1]
    block = jax.tree.map(lambda leaf: jnp.zeros((BLOCK, *leaf.shape), leaf.dtype), entry)
    return jax.lax.fori_loop(0, count, body, (runs, block))
