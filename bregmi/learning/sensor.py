"""A finished design with its decoders."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from bregmi.channels import Channel, PoissonChannel
from bregmi.inference import posterior
from bregmi.learning.readout import Prediction, Reconstruction
from bregmi.priors import Prior

_BLOCK = 256
_LEAST_MEAN = 1e-18  # the likelihood divides rates by means, which must not overflow float32


class FittedProjection(NamedTuple):
    """A row x is the signal `gain` · (x − `origin`) of the `prior` and the `channel`.

    `phi` and `origin` stay in float64, so that data far from zero loses nothing in float32. Files
    of release 0.1 hold no `prediction` or `reconstruction`. They keep their answers, which are the
    posterior's, with classes read as if only the share `dimming` of the photons had come.
    """

    phi: np.ndarray
    channel: Any
    prior: Prior
    origin: np.ndarray
    gain: float = 1.0
    usual_total: float = 0.0  # of a training row
    prediction: Prediction | None = None
    reconstruction: Reconstruction | None = None
    dimming: float = 1.0

    def centred(self, y: np.ndarray) -> np.ndarray:
        return y - self.gain * self.phi @ self.origin

    def probabilities(self, y: np.ndarray) -> np.ndarray:
        if self.prediction is not None:
            return self.prediction.probabilities(self.centred(y))
        probs = self._posterior(y, "class_probs", self.dimming)
        return probs / probs.sum(1, keepdims=True)

    def rows(self, y: np.ndarray) -> np.ndarray:
        if self.reconstruction is not None:
            return self.reconstruction(self.centred(y), self.phi, self.origin) / self.gain
        return self._posterior(y, "mean", 1.0) / self.gain + self.origin

    def _posterior(self, y: np.ndarray, statistic: str, share: float) -> np.ndarray:
        """Blocks of one size compile once for any number of rows."""
        y, channel = self.centred(y), self.channel
        if channel.has_poisson_noise:
            channel = _MeanCounts(share * self.phi, share * np.asarray(channel.dark_current))  # type: ignore[arg-type]
            y = _dimmed(y, share)

        def of_block(rows: np.ndarray) -> Any:
            block = np.pad(rows, ((0, _BLOCK - len(rows)), (0, 0)))
            result = posterior(jax.random.key(0), channel, self.prior, block)
            return np.asarray(getattr(result, statistic))[: len(rows)]

        blocks = [of_block(y[first : first + _BLOCK]) for first in range(0, len(y), _BLOCK)]
        return np.concatenate(blocks, dtype=float)


class _MeanCounts(PoissonChannel):
    """Takes noiseless mean counts too, as Poisson's likelihood extends to fractions."""

    def as_measurements(self, y: ArrayLike) -> jax.Array:
        return Channel.as_measurements(self, y)


def _dimmed(y: np.ndarray, share: float) -> np.ndarray:
    """Rows of counts stay whole, as they were when `share` was chosen; means are not rounded."""
    are_counts = (y == np.rint(y)).all(1, keepdims=True)
    dimmed = np.where(are_counts, np.rint(share * y), share * y)
    return np.where(dimmed < _LEAST_MEAN, 0, dimmed)
