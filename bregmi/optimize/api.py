"""`design`: gradient ascent on information."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial
from tqdm import tqdm

from bregmi import constraints
from bregmi.channels import Channel, check_problem, raise_if_nan
from bregmi.core import checks
from bregmi.core.draws import Plan, flat_mesh
from bregmi.core.interrupts import deferred_interrupt
from bregmi.core.pytree import as_argument, unchecked_replace
from bregmi.optimize import parameters
from bregmi.optimize.ascent import BLOCK, Block, advance, start
from bregmi.optimize.best_restart import TRIALS, choose_result
from bregmi.optimize.optimizers import Optimizer, as_optimizer, check_optimizer
from bregmi.optimize.problem import Problem, Target, as_projection, as_target, with_phi
from bregmi.optimize.restarts import default_restarts
from bregmi.optimize.result import DIVERGED, PAUSED, UNRESOLVED, Checkpoint, Design, History, Run
from bregmi.optimize.scales import feature_scales
from bregmi.priors import Prior

Take = Callable[[Run, Any, Any, Any], tuple[Run, Block]]
_SECONDS_PER_CALL = 0.25


def design(
    key: Array,
    channel: Channel | Callable[[Any], Channel],
    prior: Prior,
    *,
    target: Target = "signal",
    params: Any = None,
    constraint: constraints.Projection | Sequence[constraints.Projection] | None = None,
    optimizer: Optimizer = None,
    steps: int = 300,
    num_samples: int = 512,
    restarts: int | None = None,
    method: str = "auto",
    monitor: Callable[[Channel], Any] | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
    pause_at: int | None = None,
    resume: Design | None = None,
) -> Design:
    """Find the Φ that keeps the most information, starting from `channel`.

    It works inside `jit` and `vmap`. Outside them, an interrupt returns the progress so far.

    Args:
        channel: the start, or a function that builds a channel from `params`.
        target: "signal", "class" or "nuisance"; weights for them, such as
            `{"signal": 1.0, "nuisance": -beta}`; or a function `(key, channel) -> scalar`.
        params: a pytree to optimise in place of Φ, where `channel` is a function. Leaves that are
            not numbers, such as a network's activations, stay as they are.
        constraint: a projection or a sequence of them; see `bregmi.constraints`. By default Φ
            keeps its energy and `params` are free; `()` frees Φ too. The Φ of a channel of
            light never goes below 0.
        optimizer: an optax optimiser. It ascends, so `optax.sgd(0.01)` is the papers' step. The
            default is Adam on a cosine schedule, scaled to the parameters and the features.
        num_samples: fresh draws for each step.
        restarts: ascents to run side by side, the first from the given start. The best is kept.
            By default there is one, except where one is known to stop short; see the manual.
        method: as in `mutual_information`.
        monitor: a JAX function of the channel, recorded at each step in `history.monitor`.
        progress: whether to show a bar; by default, only on a terminal.
        mesh: devices to spread each step's draws over.
        pause_at: return after this many of the `steps`.
        resume: a paused result. With the same other arguments, it ends as an unbroken run would.
    """
    key = checks.as_key(key)
    steps = checks.as_count("steps", steps, low=0)
    stop = steps if pause_at is None else min(checks.as_count("pause_at", pause_at, low=0), steps)
    designs_phi, nonnegative = isinstance(channel, Channel), False
    if isinstance(channel, Channel):
        build, arrays, constraint = _over_phi(channel, prior, params, constraint)
        nonnegative = channel.nonnegative
        rest = None
        scales = None if prior is None else feature_scales(channel, prior)
    else:
        (build, arrays, rest), scales = _over_params(channel, params), None
    problem = Problem(
        build,
        prior,
        as_target(target),
        as_projection(() if constraint is None else constraint, nonnegative),
        None if monitor is None else as_argument(monitor),
        as_optimizer(optimizer),
        scales,
        designs_phi,
        nonnegative,
        Plan(checks.as_count("num_samples", num_samples, high=2**23), mesh=flat_mesh(mesh)),
        method,
    )
    if restarts is None and isinstance(resume, Design):
        restarts = len(resume.checkpoint.runs.diverged)
    elif restarts is None:
        restarts = default_restarts(problem, arrays) if steps else 1
    restarts = checks.as_count("restarts", restarts, high=4096)
    behaviour = check_optimizer(problem.optimizer, arrays)
    runs, setup, feasible = start(key, problem, arrays, behaviour, restarts)
    checks.require("constraint", feasible, lambda met: met, "be feasible, but its parts conflict")
    blocks = []
    if resume is not None:
        _check_resumable(resume, runs, stop)
        runs, blocks = resume.checkpoint.runs, [resume.checkpoint.history]

    def ascend(problem: Problem) -> tuple[Run, History, Run, Block, bool] | None:
        """None if the problem's `first_try` does not serve."""

        def take(runs: Run, first: Any, count: Any, trying: Any) -> tuple[Run, Block]:
            return advance(key, problem, setup, runs, first, count, steps, trying)

        # Taking no steps shows whether anything is traced, even inside the user's own functions.
        probe = take(runs, 0, 0, False)[1]
        if checks.is_traced(probe):
            return None if problem.first_try else (*_ascend_traced(take, runs, blocks, stop), False)
        ended, history, interrupted = _ascend(
            take, runs, [*blocks, _trimmed(probe)], stop, progress
        )
        tried, trials = take(ended, 0, TRIALS, True)
        if problem.first_try and not interrupted and np.asarray(tried.unresolved).any():
            return None
        return ended, history, tried, trials, interrupted

    # The cheapest sampler compiles in a third of the time, and gives the same design if it serves.
    is_eager = problem.has_first_try() and checks.are_concrete((key, problem, arrays))
    outcome = ascend(unchecked_replace(problem, first_try=True)) if is_eager else None
    runs, history, tried, trials, interrupted = outcome or ascend(problem)  # type: ignore[misc]
    weights = None if callable(problem.target) else problem.target
    arrays, estimate, best, values, code = choose_result(
        tried, setup.starts, trials.estimates, trials.taken, prior, weights
    )
    channel = with_phi(channel, arrays) if isinstance(channel, Channel) else build(arrays)
    if checks.is_traced(trials) and isinstance(channel, Channel):
        channel = _without_closures(channel, prior)
    params = parameters.merge(arrays, rest)
    if not callable(target):
        raise_if_nan(estimate.value, channel)
    checks.require("target", estimate.value, np.isfinite, "be finite at the start, but it is not")
    xp = jnp if checks.is_traced((code, history)) else np
    if interrupted or len(history) < steps:
        failed = (code == DIVERGED) | (code == UNRESOLVED)
        code = xp.where(failed & (not interrupted), code, PAUSED)
    chosen = jax.tree.map(lambda rows: xp.asarray(rows)[:, xp.asarray(best)], history)
    return Design(channel, params, estimate, chosen, values, code, Checkpoint(runs, history))


def _over_phi(channel: Any, prior: Prior, params: Any, constraint: Any) -> tuple[Any, Any, Any]:
    """The map from Φ to a channel, the start, and the constraint or its default."""
    if params is not None:
        raise ValueError("params= needs a function that builds the channel, not a channel")
    if callable(channel.phi):
        raise ValueError(
            "phi is a function, so there is no matrix to design; give design a function that "
            "builds this channel from its parameters, and their start as params="
        )
    channel = _without_closures(channel, prior)
    if constraint is None:
        phi: Any = channel.phi if checks.is_traced(channel.phi) else np.asarray(channel.phi)
        total = (abs(phi) ** 2).sum()
        rule = "not be all zero, as its energy is kept; start from a random matrix"
        checks.require("phi", total, lambda value: value > 0, rule)
        constraint = constraints.energy(total)
    return Partial(with_phi, unchecked_replace(channel, phi=None)), channel.phi, constraint


def _without_closures(channel: Channel, prior: Prior | None) -> Channel:
    """`channel`, checked, with the arrays that its functions read as leaves that JAX can see."""
    if prior is not None:
        return check_problem(channel, prior)
    if not hasattr(channel.phi, "shape"):
        raise ValueError("under jit or vmap, a phi that is a function needs a prior, for its size")
    return channel.traced_for(channel.phi.shape[1], channel.phi.dtype)


def _over_params(build: Any, params: Any) -> tuple[Any, Any, Any]:
    """The map from the arrays of `params` to a channel, those arrays, and the rest of `params`."""
    if not callable(build) or params is None:
        raise ValueError("channel must be a channel, or a function given along with params=")
    arrays, rest = parameters.split(params)
    if not jax.tree.leaves(rest):
        return as_argument(build), arrays, rest
    return as_argument(lambda arrays: build(parameters.merge(arrays, rest))), arrays, rest


def _check_resumable(resume: Design, fresh: Run, stop: int) -> None:
    def layout(runs: Run) -> Any:
        return jax.tree.structure(runs), [(x.shape, x.dtype) for x in jax.tree.leaves(runs)]

    if not isinstance(resume, Design) or layout(resume.checkpoint.runs) != layout(fresh):
        raise ValueError("resume must be a design with the same shapes, optimizer and restarts")
    if len(resume.history) > stop:
        raise ValueError(f"resume has taken {len(resume.history)} steps, more than {stop}")


def _ascend_traced(
    take: Take, runs: Run, blocks: list[History], stop: int
) -> tuple[Run, History, Run, Block]:
    """Every step and then the trials, in one scan so that they compile once.

    It returns the runs and their history, and then the runs after the trials, with those.
    """
    done = sum(map(len, blocks))
    calls = [(first, min(stop - first, BLOCK), False) for first in range(done, stop, BLOCK)]
    columns = tuple(map(np.array, zip(*calls, (0, TRIALS, True), strict=True)))

    def call(before: Run, arguments: Any) -> tuple[Run, Any]:
        after, block = take(before, *arguments)
        return after, (before, block)

    tried, (states, stacked) = jax.lax.scan(call, runs, columns)
    rest = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: stop - done], stacked.history)
    history = jax.tree.map(lambda *parts: jnp.concatenate(parts), *blocks, rest)
    runs, trials = jax.tree.map(lambda x: x[-1], (states, stacked))
    return runs, history, tried, trials


def _trimmed(block: Block) -> History:
    return jax.tree.map(lambda rows: np.asarray(rows)[: int(block.taken)], block.history)


def _has_failed(runs: Run) -> bool:
    return bool(np.asarray(runs.diverged).all() or np.asarray(runs.unresolved).any())


def _ascend(
    take: Take, runs: Run, blocks: list[History], stop: int, progress: bool | None
) -> tuple[Run, History, bool]:
    """Step until `stop`, or say that an interrupt came. The history is (steps, restarts)."""
    done = sum(map(len, blocks))
    # One name holds the whole state, so that an interrupt never finds half an update.
    state, count, interrupted = (runs, done, blocks), 4, False
    hidden = None if progress is None else not progress
    with tqdm(total=stop, initial=done, desc="design", disable=hidden) as bar:
        try:
            # Deferred, or one that came during garbage collection would be printed and dropped.
            with deferred_interrupt() as is_waiting:
                while state[1] < stop and not (is_waiting() or _has_failed(runs)):
                    runs, done, blocks = state
                    count, began = min(count, stop - done), time.perf_counter()
                    runs, block = take(runs, done, count, False)
                    history = _trimmed(block)
                    state = runs, done + len(history), [*blocks, history]
                    reached = history.objective[-1].max()
                    bar.set_postfix_str(f"objective {reached:.4g}", refresh=False)
                    bar.update(len(history))
                    pace = count * _SECONDS_PER_CALL / (time.perf_counter() - began)
                    # Processes must agree on every call, so they cannot go by their own clocks.
                    count = BLOCK if jax.process_count() > 1 else int(np.clip(pace, 1, BLOCK))
        except KeyboardInterrupt:
            interrupted = True
    return state[0], jax.tree.map(lambda *parts: np.concatenate(parts), *state[2]), interrupted
