"""What `design` returns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.channels import Channel
from bregmi.core import checks
from bregmi.core.pytree import Pytree, unchecked_replace
from bregmi.inference import Estimate

# Files hold these numbers, so a new status takes the next one.
FINISHED, PAUSED, UNSTABLE, DIVERGED, SATURATED, UNRESOLVED = CODES = range(6)
# From the best to the worst.
_STATUSES = {
    FINISHED: ("finished", "All steps were taken."),
    PAUSED: ("paused", "Stopped early; pass this result as resume= to go on."),
    SATURATED: (
        "saturated",
        "The start already tells every atom or class of the prior apart, so the information is at "
        "its ceiling and there was nothing to learn. If the prior was fitted to a sample, use "
        "method='leave_one_out' for the classes of a Discrete prior, a continuous prior such as "
        "GaussianMixture.fit or LogNormalMixture.fit, or bregmi.sklearn.InformationProjection. "
        "Otherwise design with more noise or less light. With method='lower_bound' it can also "
        "mean that the result reached the most that the bound can show.",
    ),
    UNSTABLE: (
        "unstable",
        "The objective ended well below its best, so the best design was kept. Try smaller steps.",
    ),
    DIVERGED: (
        "diverged",
        "The objective or its gradient stopped being finite, so the last good design was kept.",
    ),
    UNRESOLVED: (
        "unresolved",
        "The ascent stopped where sampling cannot resolve the information: the measurements pin "
        "the signal down more finely than the draws can follow, so there are only bounds on it and "
        "no gradient. Design with method='lower_bound', or with less light or more noise.",
    ),
}
DIVERGENCE = (
    "the design diverged: its objective or gradient stopped being finite. Look for extreme values "
    "in the data or the noise, and give any optimizer or constraint of your own smaller steps"
)


def describe(codes: Array | int) -> tuple[str, str]:
    """The status and the message of the worst of `codes`."""
    return _STATUSES[max(np.unique(codes).tolist(), key=list(_STATUSES).index)]


class History(Pytree):
    """One entry for each step, taken before its update. It indexes and plots as `objective`.

    Attributes:
        objective: the step's own noisy estimate; NaN after a divergence, or if unresolved.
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
    unresolved: Array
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
        """How it ended, or the worst ending in a batch.

        It is "finished", "paused", "saturated", "unstable", "diverged" or "unresolved".
        """
        return describe(self.code)[0]

    @property
    def message(self) -> str:
        return describe(self.code)[1]

    def completed(self) -> "Design":
        """This design, for code that builds on it. It raises if paused, diverged or unresolved.

        Under `jit` nothing can be raised, so the channel of a design that failed is NaN.
        """
        if checks.is_traced(self.code):
            failed = (self.code == DIVERGED) | (self.code == UNRESOLVED)

            def marked(leaf: Array) -> Array:
                is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)
                return jnp.where(failed, jnp.nan, leaf) if is_float else leaf

            return unchecked_replace(self, channel=jax.tree.map(marked, self.channel))
        if self.status == "paused":
            raise KeyboardInterrupt
        if self.status == "diverged":
            raise ValueError(DIVERGENCE)
        if self.status == "unresolved":
            raise ValueError(f"the design is unresolved. {self.message}")
        return self

    def __repr__(self) -> str:
        if checks.is_traced(self) or not isinstance(self.code, Array | np.ndarray):
            return object.__repr__(self)
        phi, steps = self.channel.phi, self.history.objective.shape[-1]
        what = "phi is a function" if callable(phi) else f"phi of shape {phi.shape}"
        return f"Design({what}, {self.estimate}, {self.status} after {steps} steps)"
