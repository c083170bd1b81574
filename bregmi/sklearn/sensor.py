"""What `InformationProjection` asks of a channel's design, and what it gets back."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from scipy import sparse

from bregmi.channels import Channel, PoissonChannel
from bregmi.inference import posterior
from bregmi.priors import Prior

MAX_ENTRIES = 2**28
NARROW = 512  # features, up to which all are searched and the rows are held dense
_BLOCK = 256
_LEAST_MEAN = 1e-18  # the likelihood divides rates by means, which must not overflow float32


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
    return X.toarray() if sparse.issparse(X) else X


class Task(NamedTuple):
    """Rows from `as_stored`, their classes counted from 0, and the options both channels share."""

    seed: int
    X: Any
    classes: np.ndarray | None
    m: int
    method: str
    steps: int | None

    @property
    def key(self) -> jax.Array:
        return jax.random.key(self.seed)

    @property
    def num_classes(self) -> int:
        return 1 if self.classes is None else int(self.classes.max()) + 1

    def random_rows(self) -> np.ndarray:
        """Orthonormal ones, which differ from the start of `principal_axes`."""
        normals = np.random.default_rng([self.seed, 1]).standard_normal((self.X.shape[1], self.m))
        return np.linalg.qr(normals)[0].T


class _MeanCounts(PoissonChannel):
    """Takes noiseless mean counts too, as Poisson's likelihood extends to fractions."""

    def as_measurements(self, y: ArrayLike) -> jax.Array:
        return Channel.as_measurements(self, y)


def _dimmed(y: np.ndarray, share: float) -> np.ndarray:
    """Rows of counts stay whole, as they were when `share` was chosen; means are not rounded."""
    are_counts = (y == np.rint(y)).all(1, keepdims=True)
    dimmed = np.where(are_counts, np.rint(share * y), share * y)
    return np.where(dimmed < _LEAST_MEAN, 0, dimmed)


class FittedProjection(NamedTuple):
    """A design and its decoder, in which a row x is the signal `gain` · (x − `origin`).

    `phi` and `origin` stay in float64, so that data far from zero loses nothing in float32.
    Classes are read from photon counts as if only the share `dimming` of them had come.
    """

    phi: np.ndarray
    channel: Any  # Gaussian or Poisson
    prior: Prior
    origin: np.ndarray
    gain: float = 1.0
    dimming: float = 1.0

    def infer(self, y: np.ndarray, statistic: str) -> np.ndarray:
        """An attribute of the posterior. Blocks of one size compile once for any number of rows."""
        y, channel = y - self.gain * self.phi @ self.origin, self.channel
        if channel.has_poisson_noise:
            share = self.dimming if statistic == "class_probs" else 1.0
            channel = _MeanCounts(share * self.phi, share * np.asarray(channel.dark_current))
            y = _dimmed(y, share)

        def of_block(rows: np.ndarray) -> Any:
            block = np.pad(rows, ((0, _BLOCK - len(rows)), (0, 0)))
            result = posterior(jax.random.key(0), channel, self.prior, block)
            return np.asarray(getattr(result, statistic))[: len(rows)]

        blocks = [of_block(y[first : first + _BLOCK]) for first in range(0, len(y), _BLOCK)]
        return np.concatenate(blocks, dtype=float)
