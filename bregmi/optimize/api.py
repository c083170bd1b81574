"""`design`: gradient ascent on information."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial
from tqdm import tqdm

from bregmi import constraints
from bregmi.channels import Channel, PoissonChannel, check_problem
from bregmi.core import checks
from bregmi.core.draws import Plan, flat_mesh
from bregmi.core.pytree import as_argument, unchecked_replace
from bregmi.inference import Estimate
from bregmi.inference.support import raise_if_nan
from bregmi.optimize.ascent import BLOCK, Block, advance, start
from bregmi.optimize.conclusion import ALL_TRIALS, USUAL_TRIALS, conclude
from bregmi.optimize.problem import Problem, Target, as_target, with_phi
from bregmi.optimize.result import FINISHED, PAUSED, Checkpoint, Design, History, Run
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
    optimizer: optax.GradientTransformation | None = None,
    steps: int = 300,
    num_samples: int = 512,
    restarts: int = 1,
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
        params: a pytree of arrays to optimise in place of Φ, where `channel` is a function.
        constraint: a projection or a sequence of them; see `bregmi.constraints`. By default Φ
            keeps its energy and `params` are free; `()` frees Φ too. A Poisson Φ never goes
            below 0.
        optimizer: any optax optimiser. It ascends, so `optax.sgd(0.01)` is the papers' step. The
            default is Adam on a cosine schedule, scaled to the parameters.
        num_samples: fresh draws for each step.
        restarts: ascents to run side by side, the first from the given start. The best is kept.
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
    restarts = checks.as_count("restarts", restarts, high=4096)
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise ValueError("optimizer must be an optax optimiser, such as optax.adam(0.01)")
    build, params, project = _parameterize(channel, prior, params, constraint)
    problem = Problem(
        build,
        prior,
        as_target(target),
        project,
        None if monitor is None else as_argument(monitor),
        isinstance(channel, Channel),
        Plan(checks.as_count("num_samples", num_samples, high=2**23), mesh=flat_mesh(mesh)),
        method,
    )
    runs, feasible = start(key, problem, params, optimizer, restarts)
    checks.require("constraint", feasible, lambda met: met, "be feasible, but its parts conflict")
    blocks = []
    if resume is not None:
        _check_resumable(resume, runs, stop)
        runs, blocks = resume.checkpoint.runs, [resume.checkpoint.history]

    def take(runs: Run, first: Any, count: Any, trying: Any) -> tuple[Run, Block]:
        return advance(key, problem, runs, optimizer, first, count, steps, trying)

    # Taking no steps shows whether anything is traced, even inside the user's own functions.
    probe = take(runs, 0, 0, False)[1]
    if checks.is_traced(probe):
        runs, history, trials = _ascend_traced(take, runs, blocks, stop)
        outcome = conclude(runs, trials)
    else:
        runs, history = _ascend(take, runs, [*blocks, _trimmed(probe, 0)], stop, progress)
        outcome = conclude(runs, take(runs, 0, USUAL_TRIALS, True)[1].estimates)
        if np.asarray(outcome[-1]) != FINISHED:
            outcome = conclude(runs, take(runs, 0, ALL_TRIALS, True)[1].estimates)
    params, estimate, winner, values, code = outcome
    channel = build(params)
    if not callable(target):
        raise_if_nan(estimate.value, channel)
    checks.require("target", estimate.value, np.isfinite, "be finite at the start, but it is not")
    xp = jnp if checks.is_traced((code, history)) else np
    if len(history) < steps:
        code = xp.where(code == FINISHED, PAUSED, code)
    chosen = jax.tree.map(lambda rows: xp.asarray(rows)[:, xp.asarray(winner)], history)
    return Design(channel, params, estimate, chosen, values, code, Checkpoint(runs, history))


def _parameterize(channel: Any, prior: Prior, params: Any, constraint: Any) -> tuple[Any, Any, Any]:
    """The map from parameters to a channel, their start and their projection."""
    if not isinstance(channel, Channel):
        if not callable(channel) or params is None:
            raise ValueError("channel must be a channel, or a function given along with params=")
        params = checks.as_arrays("params", params)
        return as_argument(channel), params, constraints.combine(constraint or ())
    if params is not None:
        raise ValueError("params= needs a function that builds the channel, not a channel")
    if prior is not None:
        check_problem(channel, prior)
    if constraint is None:
        phi: Any = channel.phi if checks.is_traced(channel.phi) else np.asarray(channel.phi)
        total = (abs(phi) ** 2).sum()
        rule = "not be all zero, as its energy is kept; start from a random matrix"
        checks.require("phi", total, lambda value: value > 0, rule)
        constraint = constraints.energy(total)
    if isinstance(channel, PoissonChannel):
        constraint = [constraints.nonnegative(), constraint]
    build = Partial(with_phi, unchecked_replace(channel, phi=None))
    return build, channel.phi, constraints.combine(constraint)


def _check_resumable(resume: Design, fresh: Run, stop: int) -> None:
    def layout(runs: Run) -> Any:
        return jax.tree.structure(runs), [(x.shape, x.dtype) for x in jax.tree.leaves(runs)]

    if not isinstance(resume, Design) or layout(resume.checkpoint.runs) != layout(fresh):
        raise ValueError("resume must be a design with the same shapes, optimizer and restarts")
    if len(resume.history) > stop:
        raise ValueError(f"resume has taken {len(resume.history)} steps, more than {stop}")


def _ascend_traced(
    take: Take, runs: Run, blocks: list[History], stop: int
) -> tuple[Run, History, Estimate]:
    """Every step and then the trials, in one scan so that they compile once."""
    done = sum(map(len, blocks))
    calls = [(first, min(stop - first, BLOCK), False) for first in range(done, stop, BLOCK)]
    columns = tuple(map(np.array, zip(*calls, (0, ALL_TRIALS, True), strict=True)))
    runs, stacked = jax.lax.scan(lambda r, call: take(r, *call), runs, columns)
    rest = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: stop - done], stacked.history)
    history = jax.tree.map(lambda *parts: jnp.concatenate(parts), *blocks, rest)
    return runs, history, jax.tree.map(lambda x: x[-1], stacked.estimates)


def _trimmed(block: Block, count: int) -> History:
    return jax.tree.map(lambda rows: np.asarray(rows)[:count], block.history)


def _ascend(
    take: Take, runs: Run, blocks: list[History], stop: int, progress: bool | None
) -> tuple[Run, History]:
    """Step until `stop` or an interrupt. The history of all restarts is (steps, restarts)."""
    done = sum(map(len, blocks))
    # One name holds the whole state, so that an interrupt never finds half an update.
    state, count = (runs, done, blocks), 4
    hidden = None if progress is None else not progress
    with tqdm(total=stop, initial=done, desc="design", disable=hidden) as bar:
        try:
            while state[1] < stop and not np.all(np.asarray(state[0].diverged)):
                runs, done, blocks = state
                count, began = min(count, stop - done), time.perf_counter()
                runs, block = take(runs, done, count, False)
                history = _trimmed(block, count)
                state = runs, done + count, [*blocks, history]
                bar.set_postfix_str(f"objective {history.objective[-1].max():.4g}", refresh=False)
                bar.update(count)
                pace = count * _SECONDS_PER_CALL / (time.perf_counter() - began)
                # Processes must agree on every call, so they cannot go by their own clocks.
                count = BLOCK if jax.process_count() > 1 else int(np.clip(pace, 1, BLOCK))
        except KeyboardInterrupt:
            pass
    return state[0], jax.tree.map(lambda *parts: np.concatenate(parts), *state[2])
