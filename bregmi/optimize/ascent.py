"""The compiled parts of a design: starting and stepping."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from bregmi.core.numerics import (
    all_finite,
    compiled,
    in_whole_batch,
    rms,
    select,
    usable_rms,
    vmap_unless_one,
)
from bregmi.core.pytree import unchecked_replace
from bregmi.core.sampling import normal_quantile, uniforms
from bregmi.inference import Estimate
from bregmi.optimize.best_restart import COMPARISONS, trial_draws, trial_params
from bregmi.optimize.optimizers import Behaviour, default_optimizer, take_step
from bregmi.optimize.problem import Problem
from bregmi.optimize.restarts import other_phi
from bregmi.optimize.result import History, Run

# Steps in one compiled call, at most. Between calls the bar moves and interrupts are seen.
BLOCK = 128
_STREAMS = {"start": 0, "step": 1, "try": 2}


class Setup(NamedTuple):
    """What `start` finds once for all steps."""

    starts: Any  # each restart's first parameters
    follows_gradient: Array | bool


class Block(NamedTuple):
    """What one call records, as leaves (BLOCK, restarts, ...), and how many steps it took."""

    history: History
    estimates: Estimate
    taken: Array


_Entry = tuple[History, Estimate]


def _stream(name: str, number: Array | int) -> Array | int:
    return len(_STREAMS) * number + _STREAMS[name]


@compiled("restarts")
def start(
    key: Array, problem: Problem, params: Any, behaviour: Behaviour, restarts: int
) -> tuple[Run, Setup, Array]:
    """Each restart's first state, the setup, and whether the constraints can be met.

    Restart 0 begins at `params`. The others begin at `other_phi` or, for the parameters of a
    `build`, at a random perturbation.
    """
    leaves, structure = jax.tree.flatten(params)

    def normals(index: int, leaf: Array) -> Array:
        own_key = jax.random.fold_in(key, _stream("start", index))
        u = uniforms(own_key, (restarts, 2, *leaf.shape), leaf.real.dtype)
        real, imaginary = jnp.moveaxis(normal_quantile(u), 1, 0)
        noise = (real + 1j * imaginary) / 2**0.5 if jnp.iscomplexobj(leaf) else real
        return usable_rms(leaf) * noise

    def begin(index: Array, noise: Any) -> Run:
        if problem.designs_phi:
            noise = jnp.abs(noise) if problem.nonnegative else noise
            other, spare = other_phi(problem, params, index, noise), 0.3 * noise
        else:
            other, spare = jax.tree.map(lambda p, n: p + n / 2, params, noise), None
        first = problem.project(select(index == 0, params, other))
        first = jax.tree.map(lambda new, old: new.astype(old.dtype), first, params)
        state = tuple(
            jax.tree.leaves((problem.optimizer or default_optimizer(1, None)).init(first))
        )
        worst = jnp.array(-jnp.inf, float)
        diverged = ~jnp.asarray(behaviour.descends)
        return Run(first, state, first, first, worst, diverged, jnp.array(False), spare)

    noise = jax.tree.unflatten(structure, [normals(*each) for each in enumerate(leaves)])
    runs = vmap_unless_one(begin, jnp.arange(restarts), noise)
    # Strong types, as the loop returns them, or its second call would compile again.
    runs = _with_types_of(runs, runs)
    feasible = problem.project.is_met(jax.tree.map(lambda leaf: leaf[0], runs.params))
    return runs, Setup(runs.params, behaviour.follows_gradient), feasible


def _with_types_of(model: Run, run: Run) -> Run:
    def convert(old: Array, new: Array) -> Array:
        is_key = jnp.issubdtype(old.dtype, jax.dtypes.prng_key)
        return new if is_key else jax.lax.convert_element_type(new, old.dtype)

    return jax.tree.map(convert, model, run)


def _move(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    follows_gradient: Array | bool,
    key: Array,
    number: Array,
    run: Run,
    value: Array,
    gradient: Any,
) -> Run:
    params = run.params
    # For complex parameters JAX returns the conjugate of the way up.
    ascent = jax.tree.map(jnp.conj, gradient)
    # Any step but one along the gradient would follow the part that the constraint undoes, and
    # settle away from the optimum.
    ascent = select(jnp.asarray(follows_gradient), ascent, problem.project.allowed(params, ascent))
    descent = jax.tree.map(jnp.negative, ascent)  # optax descends
    layout = jax.tree.structure(jax.eval_shape(optimizer.init, params))
    state = jax.tree.unflatten(layout, run.optimizer)

    def loss(candidate: Any) -> Array:
        return -problem.objective(problem.project(candidate), key)[0]

    updates, state = take_step(optimizer, state, params, -value, descent, loss)
    moved = optax.apply_updates(params, updates)
    if problem.designs_phi:
        # A row of zeros has no gradient, so ascent alone would never bring it back.
        dead = ((params == 0) & (jnp.abs(descent) <= 1e-3 * rms(descent))).all(-1, keepdims=True)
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
        run.unresolved,
        run.spare,
    )
    return _with_types_of(run, following)


@compiled()
def advance(
    key: Array,
    problem: Problem,
    setup: Setup,
    runs: Run,
    first: Any,
    count: Any,
    steps: Any,
    trying: Any,
) -> tuple[Run, Block]:
    """Take `count` ≤ BLOCK steps from step `first` of `steps`.

    While `trying`, nothing moves, and each step is a trial of the result. Sharing the loop spares
    compiling the objective a second time. An estimate that is not resolved ends the loop, and its
    run keeps those parameters from then on.

    Steps and comparisons see the priors with their guards, and the trials that are reported see
    them as they were given.
    """
    optimizer = problem.optimizer or default_optimizer(steps, problem.scales)

    def step(
        seen: Problem, key: Array, number: Array, run: Run, start: Any, values: Array
    ) -> tuple[Run, _Entry]:
        move = partial(_move, seen, optimizer, setup.follows_gradient)
        tried = trial_params(number, run, start, values)
        params = select(trying & ~run.unresolved, tried, run.params)
        evaluate = jax.value_and_grad(seen.objective, has_aux=True)
        (value, estimate), gradient = evaluate(params, key)
        following, watched = jax.lax.cond(
            trying,
            lambda: (run, jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.watch, params))),
            lambda: (move(key, number, run, value, gradient), problem.watch(params)),
        )
        if estimate.is_resolved is not None:
            unresolved = run.unresolved | ~estimate.is_resolved
            stopped = unchecked_replace(run, params=params, unresolved=unresolved)
            following = select(unresolved, stopped, following)
        value = jnp.where(run.diverged | following.unresolved, jnp.nan, value)
        return following, (History(value, watched), estimate)

    def step_all(seen: Problem, runs: Run, number: Array, values: Array) -> tuple[Run, _Entry]:
        # Restarts share their draws, which saves work and makes them fair to compare.
        stream = jnp.where(trying, _stream("try", trial_draws(number)), _stream("step", number))
        each = partial(step, seen, jax.random.fold_in(key, stream), number)
        return vmap_unless_one(each, runs, setup.starts, values.T)

    # One trace gives both the shapes and the loop's body.
    no_values = jnp.zeros((BLOCK, len(runs.diverged)), float)
    examples = problem.guarded(jnp.float32(1)), runs, jnp.int32(0), no_values
    traced, shapes = jax.make_jaxpr(step_all, return_shape=True)(*examples)

    def is_open(stop: Array, carry: tuple[Run, Block]) -> Array:
        runs, block = carry
        # One trial is always taken, to give the bounds.
        stops = in_whole_batch(runs.unresolved.any()) & (block.taken >= trying)
        return (block.taken < stop) & ~stops

    def body(seen: Problem, carry: tuple[Run, Block]) -> tuple[Run, Block]:
        runs, (history, estimates, index) = carry
        inputs = seen, runs, (first + index).astype(jnp.int32), estimates.value.astype(float)
        outputs = jaxpr_as_fun(traced)(*jax.tree.leaves(inputs))
        runs, entry = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        record = jax.tree.map(
            lambda rows, row: rows.at[index].set(row), (history, estimates), entry
        )
        return runs, Block(record[0], record[1], index + 1)

    def phase(number: Array, carry: tuple[Run, Block]) -> tuple[Run, Block]:
        """The guards are added here, since a copy of the covariances can cost more than a step."""
        seen = problem.guarded(jnp.float32(number == 0))
        stop = jnp.where(trying & (number == 0), jnp.minimum(count, COMPARISONS), count)
        return jax.lax.while_loop(partial(is_open, stop), partial(body, seen), carry)

    blank = jax.tree.map(lambda leaf: jnp.zeros((BLOCK, *leaf.shape), leaf.dtype), shapes[1])
    runs, block = jax.lax.fori_loop(
        0, jnp.where(trying, 2, 1), phase, (runs, Block(blank[0], blank[1], jnp.int32(0)))
    )
    skipped = (jnp.arange(BLOCK) >= block.taken) & (jnp.arange(BLOCK) < count)
    objective = jnp.where(skipped[:, None], jnp.nan, block.history.objective)
    return runs, block._replace(history=History(objective, block.history.monitor))
