"""What a fit is asked to do."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from bregmi.learning.detector import Detector

MAX_ENTRIES = 2**28
NARROW = 512  # features, up to which every direction is searched and the rows are held dense


class Variation(NamedTuple):
    """How a row changes on its way to the sensor, unknown to the decoder.

    Attributes:
        brightness: the standard deviation of the logarithm of its scale.
        drift: the standard deviation of its shift along the features, in features.
        nuisance: rows, one of which is added to it.
    """

    brightness: float = 0.0
    drift: float = 0.0
    nuisance: Any = None


class Task(NamedTuple):
    """Rows from `as_stored`, what is wanted of them, and the estimator's options.

    Attributes:
        targets: classes counted from 0, (rows,); values, (rows, count); or None for the rows.
        groups: numbers that join rows which must stay on one side of every split, or None.
        noise: the variance of a Gaussian instrument with orthonormal rows, or None.
        photons: the mean light of a row, or None if the rows are in photons already.
        ridge: as a share of a feature's mean variance, or None to choose it.
    """

    seed: int
    X: Any
    targets: np.ndarray | None
    groups: np.ndarray | None
    m: int
    detector: Detector
    variation: Variation
    noise: float | None
    photons: float | None
    beta: float
    ridge: float | None
    mixture: int | None
    method: str
    steps: int | None

    @property
    def classes(self) -> np.ndarray | None:
        return self.targets if self.targets is not None and self.targets.ndim == 1 else None

    @property
    def is_varied(self) -> bool:
        brightness, drift, nuisance = self.variation
        return bool(brightness or drift or self.detector.reads_shape) or nuisance is not None

    @property
    def has_free_units(self) -> bool:
        """An instrument's noise, a leak and a reconstruction's error all depend on the units."""
        return self.noise is None and self.targets is not None and self.variation.nuisance is None

    def rng(self, *purpose: int) -> np.random.Generator:
        """A stream for each purpose, so that no result depends on the order of the work."""
        return np.random.default_rng([self.seed, *purpose])

    def with_rows(self, rows: np.ndarray) -> "Task":
        parts = {name: getattr(self, name) for name in ("X", "targets", "groups")}
        return self._replace(**{name: v[rows] for name, v in parts.items() if v is not None})


def check_entries(name: str, *shape: int) -> None:
    if math.prod(shape) > MAX_ENTRIES:
        raise ValueError(
            f"{name} would have shape {shape}, past the limit of {MAX_ENTRIES:,} entries; fit on "
            "fewer rows or features, or use KeywordGroups for sparse counts"
        )


def as_stored(name: str, X: Any) -> Any:
    """Wide rows of mostly zeros as a `csr_array`, and any others dense, however they came."""
    X = sparse.csr_array(X, copy=True) if sparse.issparse(X) else X  # counting sorts it in place
    filled = X.count_nonzero() if sparse.issparse(X) else np.count_nonzero(X)
    if X.shape[1] > NARROW and 3 * filled < math.prod(X.shape):
        check_entries(f"the main axes of {name}", X.shape[0], NARROW // 2)
        return sparse.csr_array(X)
    check_entries(name, *X.shape)
    return dense(X)


def dense(X: Any) -> np.ndarray:
    return X.toarray() if sparse.issparse(X) else X
