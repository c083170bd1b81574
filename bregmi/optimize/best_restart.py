"""Choosing a design's result among its restarts, and among each one's last, best and start."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import compiled, select
from bregmi.core.pytree import unchecked_replace
from bregmi.estimators.result import standard_error
from bregmi.inference import Estimate
from bregmi.optimize.ceiling import is_saturated
from bregmi.optimize.result import DIVERGED, FINISHED, SATURATED, UNRESOLVED, UNSTABLE, Run
from bregmi.priors import Prior

_LAST, _BEST, _START = _CANDIDATES = range(3)
# Each candidate is estimated on the same draws. The chosen one is then reported on other draws,
# free of that choice's luck.
_CHOOSING, _REPORTING = 8, 16
COMPARISONS = len(_CANDIDATES) * _CHOOSING
TRIALS = COMPARISONS + _REPORTING


def trial_draws(number: Array) -> Array:
    """Which draws the trial of this number takes."""
    return jnp.where(number < COMPARISONS, number % _CHOOSING, number - COMPARISONS + _CHOOSING)


def trial_params(number: Array, run: Run, start: Any, values: Array) -> Any:
    """The parameters that this trial estimates, given the `values` of the trials before it."""
    which = jnp.where(number < COMPARISONS, number // _CHOOSING, _choose(values)[0])
    return _candidate(which, run, start)


def _candidate(which: Array, run: Run, start: Any) -> Any:
    return jax.tree.map(lambda *each: jnp.stack(each)[which], run.params, run.best, start)


def _choose(values: Array) -> tuple[Array, Array, Array]:
    """The candidate to return, the score of each, and whether the last is well below the best."""
    scores = values[:COMPARISONS].reshape(-1, _CHOOSING)
    means = jnp.nan_to_num(scores.mean(1), nan=-jnp.inf)
    fell = means[_BEST] > means[_LAST] + scores[_BEST].std() + 0.02 * jnp.abs(means[_BEST])
    which = jnp.where(fell, _BEST, _LAST)
    return jnp.where(means[_START] > means[which], _START, which), means, fell


@compiled()
def choose_result(
    runs: Run,
    starts: Any,
    trials: Estimate,
    taken: Array,
    prior: Prior,
    weights: dict[str, Array] | None,
) -> tuple[Any, Estimate, Array, Array, Array]:
    """The parameters to return, their estimate, the restart, every restart's value and the code.

    `trials` has a row for each of the `taken` trials, and a column for each restart, whose states
    after them are `runs`. `weights` are those of the named targets, or None for a function.
    """
    which, means, fell = jax.vmap(_choose, 1)(trials.value)
    reached = jnp.take_along_axis(means, which[:, None], 1)[:, 0]
    best = reached.argmax()
    params = _candidate(which[best], *jax.tree.map(lambda x: x[best], (runs, starts)))
    estimate = _pooled(jax.tree.map(lambda rows: rows[COMPARISONS:TRIALS, best], trials))
    saturated = weights is not None and is_saturated(means[0, _START], estimate, prior, weights)
    code = jnp.select(
        [runs.diverged[best], saturated, fell[best]], [DIVERGED, SATURATED, UNSTABLE], FINISHED
    )
    chosen = params, estimate, best, reached, code
    if trials.is_resolved is None:
        return chosen
    # No restart can be called the best while another's value is unknown.
    first = runs.unresolved.argmax()
    bounds = jax.tree.map(lambda rows: rows[taken - 1, first], trials)
    stopped = (
        jax.tree.map(lambda leaf: leaf[first], runs.params),
        unchecked_replace(bounds, is_resolved=jnp.array(False)),
        first,
        jnp.full_like(reached, jnp.nan),
        jnp.full_like(code, UNRESOLVED),
    )
    return select(runs.unresolved.any(), stopped, chosen)


def _pooled(trials: Estimate) -> Estimate:
    """One estimate from independent `trials`."""
    mean = jax.tree.map(jnp.mean, trials)
    is_formula = (trials.value == trials.value[0]).all() & (mean.stderr == 0)
    return unchecked_replace(
        mean,
        stderr=jnp.where(is_formula, 0, standard_error(trials.value, mean.stderr)),
        num_samples=jnp.asarray(trials.num_samples).sum(dtype=jnp.int32),
        is_resolved=None if trials.is_resolved is None else trials.is_resolved.all(),
    )
