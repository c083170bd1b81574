"""`design_binary` and `design_masks`: ascent on the logistic link, rounding and restarts."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike
from tqdm import tqdm

from bregmi import constraints
from bregmi.binary.links import LogisticLink, Micromirrors
from bregmi.binary.result import BinaryDesign
from bregmi.channels import Channel, check_problem
from bregmi.channels.base import MAX_ROWS
from bregmi.core import checks
from bregmi.core.pytree import unchecked_replace
from bregmi.optimize import Design, design
from bregmi.optimize.problem import Target, with_phi
from bregmi.priors import Prior
from bregmi.priors.base import with_guards

Params = dict[str, np.ndarray]

# Bounded logits keep some slope, so that an entry can still change sides.
_LOGIT_LIMIT = 6.0
# With so few entries, searching is cheap and one wrong entry is costly, so more of it is done.
_FEW_ENTRIES, _MANY_RESTARTS, _FEW_RESTARTS, _FLIPS_PER_RESTART = 64, 16, 6, 8


def design_binary(
    key: Array,
    channel: Channel,
    prior: Prior,
    *,
    target: Target = "signal",
    restarts: int | None = None,
    steps: int = 100,
    num_samples: int = 512,
    method: str = "auto",
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> BinaryDesign:
    """Find the Φ of zeros and ones that keeps the most information (Wang et al., eq 53).

    It runs outside `jit`.

    Args:
        channel: gives the noise and the shape of Φ. The first ascent starts near its Φ.
        restarts: ascents to run in turn, later ones from changes to the best so far. The
            default is 6. If Φ has at most 64 entries it is 16, and for each ascent 8 flips of
            single entries are tried as well.
        steps: of each ascent.
        target, num_samples, method, progress, mesh: as in `design`.
    """
    link = LogisticLink(check_problem(channel, prior))
    phi = np.asarray(checks.as_array("phi of a binary design", channel.phi, real=True))
    start = {"logits": 3 * phi.clip(0, 1) - 1.5}
    options = {"target": target, "num_samples": num_samples, "method": method, "mesh": mesh}
    result = _search(key, link, prior, start, restarts, steps, progress, options)
    return unchecked_replace(result, channel=with_phi(channel, result.channel.phi))


def design_masks(
    key: Array,
    prior: Prior,
    *,
    num_masks: int,
    exposure: ArrayLike,
    dark_rate: ArrayLike = 0.0,
    target: Target = "signal",
    restarts: int | None = None,
    steps: int = 100,
    num_samples: int = 512,
    method: str = "auto",
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> BinaryDesign:
    """Find binary masks B and dwell times t for one photon counter: Y ~ Pois(t (BX + `dark_rate`)).

    Args:
        prior: of X, in counts per unit of time.
        num_masks: m, the masks that are shown in turn.
        exposure: the sum of the dwell times.
        dark_rate: counts per unit of time with no light.
        target, restarts, steps, num_samples, method, progress, mesh: as in `design_binary`.
    """
    if not isinstance(prior, Prior):
        raise ValueError(f"prior must be a bregmi prior, not {type(prior).__name__}")
    count = checks.as_count("num_masks", num_masks, high=MAX_ROWS)
    start = {"logits": np.zeros((count, prior.dimension)), "log_times": np.ones(count)}
    options = {"target": target, "num_samples": num_samples, "method": method, "mesh": mesh}
    build = Micromirrors(exposure, dark_rate)
    return _search(key, build, prior, start, restarts, steps, progress, options)


class _Trial(NamedTuple):
    relaxed: Design
    rounded: Design

    @property
    def value(self) -> float:
        return float(self.rounded.estimate.value)

    @property
    def params(self) -> Params:
        return jax.device_get(self.rounded.params)


def _search(
    key: Array,
    build: LogisticLink | Micromirrors,
    prior: Prior,
    start: Params,
    restarts: int | None,
    steps: int,
    progress: bool | None,
    options: dict[str, Any],
) -> BinaryDesign:
    if checks.is_traced((key, build, prior)):
        raise ValueError("a binary search cannot be traced; give design a LogisticLink instead")
    is_small = start["logits"].size <= _FEW_ENTRIES
    if restarts is None:
        restarts = _MANY_RESTARTS if is_small else _FEW_RESTARTS
    restarts, steps = checks.as_count("restarts", restarts), checks.as_count("steps", steps)
    rng = np.random.default_rng(checks.host_seed(key))
    ascent_key, compare_key, report_key = jax.random.split(checks.as_key(key), 3)
    # Rounding is a leaf of `build`, so ascending and scoring share one compiled program.
    limits = constraints.box(-_LOGIT_LIMIT, _LOGIT_LIMIT)
    options = options | {"constraint": limits, "progress": False}

    def run(key: Array, build: Any, params: Params, steps: int, guard: float = 1) -> Design:
        # Trials are compared by their estimates, so these must keep the guards.
        build, seen = with_guards((build, prior), 0 if callable(options["target"]) else guard)
        return design(key, build, seen, params=params, steps=steps, **options).completed()

    rounding = build.replace(rounded=True)
    retiming = steps // 4 if isinstance(build, Micromirrors) else 0

    trials: list[_Trial] = []

    def score(relaxed: Design, params: Params) -> None:
        trials.append(_Trial(relaxed, run(compare_key, rounding, params=params, steps=retiming)))

    params, values = start | {"logits": rng.normal(start["logits"], 0.3)}, []
    hidden = None if progress is None else not progress
    for number in tqdm(range(restarts), "design", disable=hidden):
        if number:
            params = _next_start(rng, _best(trials).params, number)
        relaxed = run(ascent_key, build, params=params, steps=steps)
        score(relaxed, relaxed.params)
        values.append(trials[-1].value)
    if isinstance(build, LogisticLink):  # so that the result is never worse than the given Φ
        score(run(ascent_key, build, params=start, steps=0), start)
    for flip in itertools.islice(_flips(trials), is_small * _FLIPS_PER_RESTART * restarts):
        score(*flip)

    best = _best(trials)
    final = run(report_key, rounding, params=best.params, steps=0, guard=0)
    masks = jax.device_put((np.asarray(final.params["logits"]) > 0).astype(np.int32))
    times = build.times(final.params) if isinstance(build, Micromirrors) else None
    reached = checks.as_array("restart_values", values)
    # Later ascents start near the best so far, which may rightly be at the ceiling.
    saturated = trials[0].relaxed.status == "saturated"
    relaxed = run(report_key, build, params=best.relaxed.params, steps=0, guard=0)
    estimates = final.estimate, relaxed.estimate
    return BinaryDesign(masks, times, final.channel, *estimates, reached, saturated)


def _best(trials: list[_Trial]) -> _Trial:
    return max(trials, key=lambda trial: trial.value)


def _flips(trials: list[_Trial]) -> Iterator[tuple[Design, Params]]:
    """Untried designs one entry away from the best trials. The caller appends each to `trials`.

    Some good binary designs have so small a basin that ascents seldom end there.
    """

    def pattern(logits: np.ndarray) -> tuple[bytes, ...]:
        return tuple(sorted(row.tobytes() for row in logits > 0))

    waiting = {pattern(trial.params["logits"]): trial for trial in trials}
    tried = set(waiting)
    while waiting:
        parent = waiting.pop(max(waiting, key=lambda name: waiting[name].value))
        for entry in np.ndindex(parent.params["logits"].shape):
            logits = parent.params["logits"].copy()
            logits[entry] = -1 if logits[entry] > 0 else 1
            if (name := pattern(logits)) not in tried:
                tried.add(name)
                yield parent.relaxed, parent.params | {"logits": logits}
                waiting[name] = trials[-1]


def _next_start(rng: np.random.Generator, best: Params, number: int) -> Params:
    """In turn: the best design shaken with one mask inverted, or one redrawn; a new design."""
    logits = rng.normal(np.clip(best["logits"], -2, 2), 1.2)
    row = number // 3 % len(logits)
    if number % 3 == 1:
        logits[row] *= -1
    elif number % 3 == 2:
        logits[row] = rng.normal(0, 2.5, logits.shape[1])
    else:
        logits = rng.normal(0, 2.5, logits.shape)
    return {name: np.ones_like(leaf) for name, leaf in best.items()} | {"logits": logits}
