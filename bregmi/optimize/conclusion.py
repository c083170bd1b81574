"""Choosing a design's result among its restarts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bregmi.core.numerics import compiled
from bregmi.core.pytree import unchecked_replace
from bregmi.information import Estimate
from bregmi.information.result import standard_error
from bregmi.optimize.result import DIVERGED, FINISHED, UNSTABLE, Run

# Estimates of each candidate: the first choose, and the rest report, free of that choice's luck.
_CHOOSING, _REPORTING = 8, 16
TRIALS = 2 * (_CHOOSING + _REPORTING)


@compiled()
def conclude(runs: Run, trials: Estimate) -> tuple[Any, Estimate, Array, Array, Array]:
    """The parameters to return, their estimate, the restart, every restart's value and the code.

    The rows of `trials` alternate between each restart's last and best parameters.
    """
    restarts = len(runs.diverged)
    trials = jax.tree.map(lambda rows: rows[:TRIALS].reshape(-1, 2, restarts), trials)
    scores = trials.value[:_CHOOSING]
    last, best = jnp.nan_to_num(scores.mean(0), nan=-jnp.inf)
    fell = best > last + scores[:, 1].std(0) + 0.02 * jnp.abs(best)
    reached = jnp.where(fell, best, last)
    winner = reached.argmax()
    unstable = fell[winner]
    params = jax.tree.map(lambda a, b: jnp.where(unstable, a, b)[winner], runs.best, runs.params)
    fresh = jax.tree.map(lambda rows: rows[_CHOOSING:, unstable.astype(int), winner], trials)
    mean = jax.tree.map(jnp.mean, fresh)
    is_formula = (fresh.value == fresh.value[0]).all() & (mean.stderr == 0)
    estimate = unchecked_replace(
        mean,
        stderr=jnp.where(is_formula, 0, standard_error(fresh.value, mean.stderr)),
        num_samples=_REPORTING * trials.num_samples,
    )
    code = jnp.where(runs.diverged[winner], DIVERGED, jnp.where(unstable, UNSTABLE, FINISHED))
    return params, estimate, winner, reached, code
