"""What `InformationProjection` asks of a channel's design, and what it gets back."""

from typing import Any, NamedTuple

import jax
import numpy as np

from bregmi.channels import Channel
from bregmi.inference import posterior
from bregmi.optimize.log_loss import padded
from bregmi.priors import Prior

_BLOCK = 256


class Task(NamedTuple):
    """Checked training rows, their classes counted from 0, and the options both channels share."""

    seed: int
    X: np.ndarray
    classes: np.ndarray | None
    m: int
    method: str
    steps: int | None

    @property
    def key(self) -> jax.Array:
        return jax.random.key(self.seed)


class Sensor(NamedTuple):
    """A design and its decoder, in which a row x is the signal `gain` · (x − `origin`).

    `phi` and `origin` stay in float64, so that data far from zero loses nothing in float32.
    """

    phi: np.ndarray
    channel: Channel
    prior: Prior
    origin: np.ndarray
    gain: float = 1.0

    def infer(self, y: np.ndarray, statistic: str) -> np.ndarray:
        """An attribute of the posterior. Blocks of one size compile once for any number of rows."""
        y, key = y - self.gain * self.phi @ self.origin, jax.random.key(0)

        def of_block(rows: np.ndarray) -> Any:
            result = posterior(key, self.channel, self.prior, padded(rows, _BLOCK, len(self.phi)))
            return np.asarray(getattr(result, statistic))[: len(rows)]

        blocks = [of_block(y[first : first + _BLOCK]) for first in range(0, len(y), _BLOCK)]
        return np.concatenate(blocks, dtype=float)
