"""The compiled parts of a design: starting, stepping and choosing the result."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bregmi.channels import PoissonChannel
from bregmi.core.numerics import all_finite, compiled, select, tiny
from bregmi.core.sampling import normal_quantile, uniforms
from bregmi.information import Estimate
from bregmi.optimize.problem import Problem
from bregmi.optimize.result import DIVERGED, FINISHED, UNSTABLE, History, Run

Optimizer: TypeAlias = optax.GradientTransformation | None

# Steps in one compiled call, at most. Between calls the bar moves and interrupts are seen.
BLOCK = 128
_TRIAL_STEP = 0.01
_STREAMS = {"start": 0, "step": 1, "compare": 2}


def _stream(key: Array, name: str, number: Array | int = 0) -> Array:
    return jax.random.fold_in(key, len(_STREAMS) * number + _STREAMS[name])


def _size(leaf: Array) -> Array:
    """The root mean square, without overflow or underflow."""
    largest = jnp.maximum(jnp.abs(leaf).max(), tiny(leaf))
    return largest * jnp.sqrt(jnp.mean(jnp.abs(leaf / largest) ** 2))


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


def _over_restarts(function: Callable[..., Any], *batched: Any) -> Any:
    """`vmap`, except that one restart is traced as it is, which compiles faster."""
    if len(jax.tree.leaves(batched)[0]) > 1:
        return jax.vmap(function)(*batched)
    return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], batched)))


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
        u = uniforms(_stream(key, "start", index), (restarts, 2, *leaf.shape), leaf.real.dtype)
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
    runs = _over_restarts(begin, jnp.arange(restarts) == 0, noise)
    # Strong types, as the loop returns them, or its second call would compile again.
    runs = jax.tree.map(lambda leaf: jax.lax.convert_element_type(leaf, leaf.dtype), runs)
    return runs, problem.project.is_met(jax.tree.map(lambda leaf: leaf[0], runs.params))


def _feasible_part(project: Callable[[Any], Any], params: Any, descent: Any) -> Any:
    """The part of a gradient that survives the projection, by a short trial step.

    An optimiser that rescales coordinates would otherwise follow the part that the constraint
    undoes, and settle away from the optimum.
    """

    def trial(leaf: Array, gradient: Array) -> Array:
        return leaf - _TRIAL_STEP * _scale(leaf) * (gradient / _scale(gradient))

    def recover(leaf: Array, gradient: Array, moved: Array) -> Array:
        return ((leaf - moved) / _scale(leaf) * (_size(gradient) / _TRIAL_STEP)).astype(leaf.dtype)

    return jax.tree.map(recover, params, descent, project(jax.tree.map(trial, params, descent)))


def _step(
    problem: Problem, optimizer: optax.GradientTransformation, key: Array, number: Array, run: Run
) -> tuple[Run, History]:
    params = run.params
    (value, watched), gradient = jax.value_and_grad(problem.objective, has_aux=True)(params, key)
    # optax descends, and for complex parameters JAX returns the conjugate of the way up.
    descent = jax.tree.map(lambda leaf: -leaf.conj(), gradient)
    if problem.project.steps and any(leaf.dtype.kind in "fc" for leaf in run.optimizer):
        descent = _feasible_part(problem.project, params, descent)
    layout = jax.tree.structure(jax.eval_shape(optimizer.init, params))
    state = jax.tree.unflatten(layout, run.optimizer)

    def loss(trial: Any) -> Array:
        return -problem.objective(problem.project(trial), key)[0]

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
    following = jax.tree.map(lambda new, old: new.astype(old.dtype), following, run)
    return following, History(jnp.where(run.diverged, jnp.nan, value), watched)


@compiled("optimizer")
def advance(
    key: Array,
    problem: Problem,
    runs: Run,
    optimizer: Optimizer,
    first: Any,
    count: Any,
    steps: Any,
) -> tuple[Run, History]:
    """Take `count` ≤ BLOCK steps from step `first` of `steps`. The history is (BLOCK, restarts)."""
    step = functools.partial(_step, problem, optimizer or default_optimizer(steps))

    @jax.jit  # so that the shapes and the loop below share one trace
    def step_all(runs: Run, number: Array) -> tuple[Run, History]:
        # Restarts share their draws, which saves work and makes them fair to compare.
        return _over_restarts(functools.partial(step, _stream(key, "step", number), number), runs)

    def body(index: Array, carry: tuple[Run, History]) -> tuple[Run, History]:
        runs, entry = step_all(carry[0], (first + index).astype(jnp.int32))
        return runs, jax.tree.map(lambda rows, row: rows.at[index].set(row), carry[1], entry)

    entry = step_all.eval_shape(runs, jnp.int32(0))[1]
    history = jax.tree.map(lambda leaf: jnp.zeros((BLOCK, *leaf.shape), leaf.dtype), entry)
    return jax.lax.fori_loop(0, count, body, (runs, history))


@compiled()
def conclude(key: Array, problem: Problem, runs: Run) -> tuple[Any, Estimate, Array, Array, Array]:
    """The parameters to return, their estimate, the restart, every restart's value and the code.

    Each restart's last and best parameters are compared on the same draws. The winner is then
    estimated on fresh ones, in a last pass of the same loop so that it compiles only once.
    """
    restarts = len(runs.diverged)
    candidates = jax.tree.map(lambda *pair: jnp.concatenate(pair), runs.params, runs.best)

    def choose(scores: Array) -> tuple[Array, Array, Array]:
        values, errors = jnp.nan_to_num(scores, nan=-jnp.inf).T.reshape(2, 2, restarts)
        fell = values[1] > values[0] + 3 * errors[1] + 0.02 * jnp.abs(values[1])
        reached = jnp.where(fell, values[1], values[0])
        winner = reached.argmax()
        return winner + restarts * fell[winner], reached, fell[winner]

    def assess(scores: Array, index: Array) -> tuple[Array, Estimate]:
        is_last = index == 2 * restarts
        chosen = jnp.where(is_last, choose(scores)[0], index)
        params = jax.tree.map(lambda leaf: leaf[chosen], candidates)
        result = problem.assess(params, _stream(key, "compare", is_last.astype(int)))
        score = jnp.stack([result.value, result.stderr]).astype(scores.dtype)
        return scores.at[index].set(score, mode="drop"), result

    scores, results = jax.lax.scan(
        assess, jnp.zeros((2 * restarts, 2)), jnp.arange(2 * restarts + 1)
    )
    chosen, reached, fell = choose(scores)
    winner = chosen % restarts
    code = jnp.where(runs.diverged[winner], DIVERGED, jnp.where(fell, UNSTABLE, FINISHED))
    params = jax.tree.map(lambda leaf: leaf[chosen], candidates)
    return params, jax.tree.map(lambda leaf: leaf[-1], results), winner, reached, code
