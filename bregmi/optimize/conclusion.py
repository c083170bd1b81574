"""Choosing a design's result among its restarts, and among each one's last, best and start."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import compiled
from bregmi.core.pytree import unchecked_replace
from bregmi.estimators.result import standard_error
from bregmi.inference import Estimate
from bregmi.optimize.ceiling import is_saturated
from bregmi.optimize.result import DIVERGED, FINISHED, SATURATED, UNSTABLE, Run
from bregmi.priors import Prior

_LAST, _BEST, _START = _CANDIDATES = range(3)
# Each candidate is estimated on the same draws. The chosen one is then reported on other draws,
# free of that choice's luck.
_CHOOSING, _REPORTING = 8, 16
_COMPARISONS = len(_CANDIDATES) * _CHOOSING
TRIALS = _COMPARISONS + _REPORTING


def trial_draws(number: Array) -> Array:
    """Which draws the trial of this number takes."""
    return jnp.where(number < _COMPARISONS, number % _CHOOSING, number - _COMPARISONS + _CHOOSING)


def trial_params(number: Array, run: Run, start: Any, values: Array) -> Any:
    """The parameters that this trial estimates, given the `values` of the trials before it."""
    which = jnp.where(number < _COMPARISONS, number // _CHOOSING, _choose(values)[0])
    return _candidate(which, run, start)


def _candidate(which: Array, run: Run, start: Any) -> Any:
    return jax.tree.map(lambda *each: jnp.stack(each)[which], run.params, run.best, start)


def _choose(values: Array) -> tuple[Array, Array, Array]:
    """The candidate to return, the score of each, and whether the last is well below the best."""
    scores = values[:_COMPARISONS].reshape(-1, _CHOOSING)
    means = jnp.nan_to_num(scores.mean(1), nan=-jnp.inf)
    fell = means[_BEST] > means[_LAST] + scores[_BEST].std() + 0.02 * jnp.abs(means[_BEST])
    which = jnp.where(fell, _BEST, _LAST)
    return jnp.where(means[_START] > means[which], _START, which), means, fell


@compiled()
def conclude(
    runs: Run, starts: Any, trials: Estimate, prior: Prior, weights: dict[str, Array] | None
) -> tuple[Any, Estimate, Array, Array, Array]:
    """The parameters to return, their estimate, the restart, every restart's value and the code.

    `trials` has a row for each trial, and a column for each restart. `weights` are those of the
    named targets, or None if the target is a function.
    """
    which, means, fell = jax.vmap(_choose, 1)(trials.value)
    reached = jnp.take_along_axis(means, which[:, None], 1)[:, 0]
    winner = reached.argmax()
    params = _candidate(which[winner], *jax.tree.map(lambda x: x[winner], (runs, starts)))
    fresh = jax.tree.map(lambda rows: rows[_COMPARISONS:TRIALS, winner], trials)
    mean = jax.tree.map(jnp.mean, fresh)
    is_formula = (fresh.value == fresh.value[0]).all() & (mean.stderr == 0)
    estimate = unchecked_replace(
        mean,
        stderr=jnp.where(is_formula, 0, standard_error(fresh.value, mean.stderr)),
        num_samples=fresh.num_samples.sum(),
    )
    saturated = False if weights is None else is_saturated(means[0, _START], prior, weights)
    code = jnp.select(
        [runs.diverged[winner], saturated, fell[winner]], [DIVERGED, SATURATED, UNSTABLE], FINISHED
    )
    return params, estimate, winner, reached, code
