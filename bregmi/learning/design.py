"""A design in the search, on one fold."""

from typing import Any, NamedTuple

import numpy as np

from bregmi.learning.detector import Detector
from bregmi.learning.network import NetworkDecoder


class Design(NamedTuple):
    """Its rows, the ridge that they were found with, and any network.

    `rows` are the logits of filters, or on the Gaussian channel a Φ that measures the scores.
    """

    rows: np.ndarray
    ridge: float
    detector: Detector
    network: NetworkDecoder | None = None

    @property
    def phi(self) -> np.ndarray:
        return transmissions(self.rows) if self.detector.counts_photons else self.rows


def transmissions(logits: Any) -> Any:
    """Each feature's light is shared among the filters and a last row, which throws it away."""
    odds = logits.__array_namespace__().exp(logits - logits.max(0))
    return (odds / odds.sum(0))[:-1]
