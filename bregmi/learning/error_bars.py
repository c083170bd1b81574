"""Standard deviations of predicted values, from the errors on held-out rows."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
from scipy.stats import norm

# In rows. The penalty on the slopes leaves the deviation level until the rows show otherwise.
_PRIOR_STRENGTH = 30.0
_COVERAGE = 0.95


class ErrorBars(NamedTuple):
    """For each target, log deviation is linear in a few standardised and bounded `_clues`."""

    centre: np.ndarray
    spread: np.ndarray
    slopes: np.ndarray
    levels: np.ndarray

    @classmethod
    def fit(
        cls, guesses: np.ndarray, truth: np.ndarray, brightness: np.ndarray, rows: int
    ) -> "ErrorBars":
        """Slopes by a Laplace likelihood. The level puts 95% of errors within 1.96 deviations."""
        clues, errors = _clues(guesses, brightness), np.abs(guesses - truth)
        bars = cls(
            clues.mean(0), clues.std(0) + 1e-9, np.zeros(clues.shape[1:]), np.ones(truth.shape[1])
        )
        for slopes, x, error in zip(
            bars.slopes, bars._standard(clues).swapaxes(0, 1), errors.T, strict=True
        ):
            slopes[:] = _laplace_slopes(x, error / (error.mean() or 1.0), _PRIOR_STRENGTH / rows)
        # The rank that makes a split conformal interval valid.
        rank = min(_COVERAGE * (rows + 1) / rows, 1)
        bounds = np.quantile(errors / bars(guesses, brightness), rank, axis=0)
        return bars._replace(levels=bounds / norm.ppf((1 + _COVERAGE) / 2))

    def __call__(self, guesses: np.ndarray, brightness: np.ndarray) -> np.ndarray:
        return self.levels * np.exp(
            (self._standard(_clues(guesses, brightness)) * self.slopes).sum(2)
        )

    def _standard(self, clues: np.ndarray) -> np.ndarray:
        return np.clip((clues - self.centre) / self.spread, -4, 4)


def _clues(guesses: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """The standardised prediction, its size, and the logarithm of the light."""
    return np.stack(np.broadcast_arrays(guesses, np.abs(guesses), np.log(brightness)), 2)


def _laplace_slopes(x: np.ndarray, errors: np.ndarray, strength: float) -> np.ndarray:
    def loss(params: np.ndarray) -> float:
        logs = params[0] + x @ params[1:]
        return float((logs + errors * np.exp(-logs)).mean() + strength * params[1:] @ params[1:])

    bounds = [(-10, 10)] * (x.shape[1] + 1)
    return scipy.optimize.minimize(loss, np.zeros(x.shape[1] + 1), bounds=bounds).x[1:]
