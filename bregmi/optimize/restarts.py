"""How many ascents a design runs by default, and where the extra ones start."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from bregmi.core import checks
from bregmi.core.numerics import usable_rms
from bregmi.optimize.problem import Problem
from bregmi.optimize.scales import are_uneven, standardized
from bregmi.priors import Discrete

# More restarts find better corners and take longer. Of 48 random problems under a photon budget, 16
# reached 97% of exhaustive search on all, and one did on two thirds.
_MOST_RESTARTS = 16
# Restarts × rows × atoms, which keeps their steps to about a second, less than compiling takes.
_WORK = 1024
# With more entries than this, no single one matters much.
_FEW_ENTRIES = 64


def default_restarts(problem: Problem, params: Any) -> int:
    """One, unless the default optimiser is known to stop short on such a problem."""
    if problem.scales is None or problem.optimizer is not None or callable(problem.target):
        return 1
    # The signal's own information lies in its largest features, which any start measures.
    scales = None if set(problem.target) == {"signal"} else checks.concrete(problem.scales)
    least = 2 if scales is not None and are_uneven(scales) else 1
    prior = problem.prior
    if isinstance(prior, Discrete) and problem.project.has_corners and params.size <= _FEW_ENTRIES:
        return max(least, min(_WORK // (len(params) * len(prior.weights)), _MOST_RESTARTS))
    return least


def other_phi(problem: Problem, phi: Array, index: Array, noise: Array) -> Array:
    """The start of the restart `index`, from `noise` of the size of the given start `phi`."""
    other = noise
    if problem.project.has_corners and len(phi) > 1:
        # Every other one gives each feature mostly to one row, which finds other optima.
        is_largest = noise.real == noise.real.max(0, keepdims=True)
        corner = jnp.where(is_largest, 3 * usable_rms(phi), noise / 5)
        other = jnp.where(index % 2 == 1, corner, noise)
    if (scales := problem.scales) is not None:
        other = jnp.where((index == 1) & are_uneven(scales), standardized(phi, scales), other)
    return other
