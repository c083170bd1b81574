"""What a binary design returns."""

import os

import numpy as np
from jax import Array

from bregmi.channels import Channel
from bregmi.core.atomic import atomic_write
from bregmi.core.pytree import Pytree, static
from bregmi.inference import Estimate
from bregmi.optimize.result import FINISHED, SATURATED, describe


class BinaryDesign(Pytree):
    """A design of zeros and ones.

    Attributes:
        masks: (m, n) integers, each 0 or 1.
        times: (m,) dwell times, or None where the rows are measured at once.
        channel: the channel of these masks and times.
        estimate: its information, after rounding and on fresh draws.
        relaxed: the information of the ascent that led here, before rounding.
        restart_values: the information that each ascent reached, after rounding.
        saturated: whether the start was already at the ceiling, so that nothing was learned.
    """

    masks: Array
    times: Array | None
    channel: Channel
    estimate: Estimate
    relaxed: Estimate
    restart_values: Array
    saturated: bool = static(default=False)

    @property
    def status(self) -> str:
        """Either "finished" or "saturated", as for a `Design`."""
        return describe(SATURATED if self.saturated else FINISHED)[0]

    @property
    def message(self) -> str:
        return describe(SATURATED if self.saturated else FINISHED)[1]

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a CSV file: a header, then each mask on a line, after its dwell time if any.

        The file appears whole or not at all, and replaces another only with `overwrite`.
        """
        table = np.asarray(self.masks)
        names = [f"x{column}" for column in range(table.shape[1])]
        formats = ["%d"] * len(names)
        if self.times is not None:
            table = np.column_stack([np.asarray(self.times, float), table])
            names, formats = ["dwell_time", *names], ["%.9g", *formats]
        with atomic_write(path, overwrite) as file:
            np.savetxt(file, table, formats, ",", header=",".join(names), comments="")

    def __repr__(self) -> str:
        if not isinstance(self.masks, Array | np.ndarray):
            return object.__repr__(self)
        return f"BinaryDesign(masks of shape {self.masks.shape}, {self.estimate}, {self.status})"
