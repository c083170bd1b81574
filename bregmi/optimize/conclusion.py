"""Choosing a design's result among its restarts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import compiled
from bregmi.core.pytree import unchecked_replace
from bregmi.estimators.result import standard_error
from bregmi.inference import Estimate
from bregmi.optimize.result import DIVERGED, FINISHED, UNSTABLE, Run

# Some estimates of each candidate choose, and others report, free of that choice's luck.
_CHOOSING, _REPORTING = 8, 16
# The best parameters' own report comes last, as an ascent that ends well does not need it.
USUAL_TRIALS, ALL_TRIALS = 2 * _CHOOSING + _REPORTING, 2 * (_CHOOSING + _REPORTING)


def trial(number: Array) -> tuple[Array, Array]:
    """Whether this trial is of the best parameters or the last, and which draws it takes."""
    return number >= ALL_TRIALS // 2, number % (ALL_TRIALS // 2)


@compiled()
def conclude(runs: Run, trials: Estimate) -> tuple[Any, Estimate, Array, Array, Array]:
    """The parameters to return, their estimate, the restart, every restart's value and the code.

    `trials` has a row for each `trial`, and a column for each restart.
    """
    restarts = len(runs.diverged)
    trials = jax.tree.map(lambda rows: rows[:ALL_TRIALS].reshape(2, -1, restarts), trials)
    scores = trials.value[:, :_CHOOSING]
    last, best = jnp.nan_to_num(scores.mean(1), nan=-jnp.inf)
    fell = best > last + scores[1].std(0) + 0.02 * jnp.abs(best)
    reached = jnp.where(fell, best, last)
    winner = reached.argmax()
    unstable = fell[winner]
    params = jax.tree.map(lambda a, b: jnp.where(unstable, a, b)[winner], runs.best, runs.params)
    fresh = jax.tree.map(lambda rows: rows[unstable.astype(int), _CHOOSING:, winner], trials)
    mean = jax.tree.map(jnp.mean, fresh)
    is_formula = (fresh.value == fresh.value[0]).all() & (mean.stderr == 0)
    estimate = unchecked_replace(
        mean,
        stderr=jnp.where(is_formula, 0, standard_error(fresh.value, mean.stderr)),
        num_samples=_REPORTING * trials.num_samples,
    )
    code = jnp.where(runs.diverged[winner], DIVERGED, jnp.where(unstable, UNSTABLE, FINISHED))
    return params, estimate, winner, reached, code
