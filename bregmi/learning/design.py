"""A design in the search, on one fold."""

from typing import NamedTuple

import numpy as np

from bregmi.learning.ascent import transmissions
from bregmi.learning.detector import Detector
from bregmi.learning.network import NetworkDecoder


class Design(NamedTuple):
    """Its `rows` (see `Coordinates`), the ridge that they were found with, and any network."""

    rows: np.ndarray
    ridge: float
    detector: Detector
    network: NetworkDecoder | None = None

    @property
    def phi(self) -> np.ndarray:
        return transmissions(self.rows) if self.detector.counts_photons else self.rows
