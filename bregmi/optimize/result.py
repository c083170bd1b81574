"""What `design` returns."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel
from bregmi.core import checks
from bregmi.core.pytree import Pytree
from bregmi.information import Estimate

FINISHED, PAUSED, UNSTABLE, DIVERGED = range(4)
_STATUS = ("finished", "paused", "unstable", "diverged")
_MESSAGES = (
    "All steps were taken.",
    "Stopped early; pass this result as resume= to go on.",
    "The objective ended well below its best, so the best design was kept. Try smaller steps.",
    "The objective or its gradient stopped being finite, so the last good design was kept.",
)


class History(Pytree):
    """One entry for each step, taken before its update. It indexes and plots as `objective`.

    Attributes:
        objective: the step's own noisy estimate; NaN after a divergence.
        monitor: what `monitor(channel)` returned, stacked, or None.
    """

    objective: Array
    monitor: Any = None

    def __len__(self) -> int:
        return len(self.objective)

    def __getitem__(self, index: Any) -> Array:
        return np.asarray(self)[index] if not checks.is_traced(self) else self.objective[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.objective, dtype, copy=copy)


class Run(Pytree):
    """The state of one ascent, as plain arrays so that it can be saved."""

    params: Any
    optimizer: tuple[Array, ...]
    previous: Any  # the last parameters whose objective was finite
    best: Any
    best_objective: Array
    diverged: Array
    spare: Any  # random rows that replace dead ones


class Checkpoint(Pytree):
    """Every restart's state and history, which is all that resuming needs."""

    runs: Run
    history: History


class Design(Pytree):
    """A designed channel.

    Attributes:
        channel: the best channel found.
        params: what was optimised: Φ, or the argument of `build`.
        estimate: the objective at `channel`, on fresh draws.
        history: the chosen restart's steps.
        restart_values: the objective that each restart reached.
        code: `status` as an integer, for use under `jit` and `vmap`.
        checkpoint: the state that `resume=` goes on from.
    """

    channel: Channel
    params: Any
    estimate: Estimate
    history: History
    restart_values: Array
    code: Array
    checkpoint: Checkpoint

    @property
    def status(self) -> str:
        """ "finished", "paused", "unstable" or "diverged"; of a batch, the worst."""
        return _STATUS[int(jnp.max(self.code))]

    @property
    def message(self) -> str:
        return _MESSAGES[int(jnp.max(self.code))]

    def __repr__(self) -> str:
        if checks.is_traced(self) or not isinstance(self.code, Array | np.ndarray):
            return object.__repr__(self)
        shape, steps = self.channel.phi.shape, self.history.objective.shape[-1]
        return f"Design(phi of shape {shape}, {self.estimate}, {self.status} after {steps} steps)"
