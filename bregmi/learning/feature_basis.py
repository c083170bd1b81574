"""The principal axes in which a design is made, and the way back to the user's features.

Wide rows, which alone may be sparse, are cut down to a few hundred directions, so that nothing
of size rows × features or features × features is formed.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

from bregmi.learning.moments import principal_axes
from bregmi.learning.task import NARROW, Task, check_entries, dense

_AXES, _TARGET_AXES = 224, 32  # of wide rows
_SPREADS = (1e-15, 1e15)  # float32 must hold their squares
_SAMPLED_ROWS = 2048
_ALIKE = 2.0  # ranges within this ratio give the same design in either kind of unit


class FeatureBasis(NamedTuple):
    """A row x has the scores ((x − `origin`) / `scale`) · `axes`, whose `variances` descend."""

    origin: np.ndarray
    scale: np.ndarray
    axes: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, task: Task, X: Any, scale: np.ndarray, needed: list[np.ndarray]) -> "FeatureBasis":
        """The axes of the rows `X`. Wide rows keep the main ones, and the scaled rows `needed`."""
        (rows, n), origin = X.shape, X.mean(0)
        live = np.flatnonzero(_is_live(X) | task.detector.counts_photons)
        live = live if len(live) >= task.m else np.arange(n)
        x = _centred(X[:, live] if len(live) < n else X, origin[live], scale[live])
        count = min(len(live), max(task.m, _AXES if is_truncated(task.X) else min(rows, NARROW)))
        check_entries("the principal axes", n, count)
        found = principal_axes(task.seed, x, count)
        for directions in needed if count < len(live) else ():
            beyond = directions[:, live] - directions[:, live] @ found @ found.T
            beyond = np.linalg.svd(beyond, full_matrices=False)[2][: max(_TARGET_AXES, task.m)]
            found = scipy.linalg.qr(np.hstack([found, beyond.T]), mode="economic")[0]
        scores = x @ found
        variances, turn = np.linalg.eigh(scores.T @ scores / rows)
        axes = np.zeros((n, len(turn)))
        axes[live] = signed((found @ turn[:, ::-1]).T).T
        return cls(origin, scale, axes, np.maximum(variances[::-1], 0))

    @property
    def level(self) -> float:
        """The mean variance along an axis, which is the unit of every ridge."""
        return float(self.variances.mean()) or 1.0

    def scores(self, X: Any) -> np.ndarray:
        return _centred(X, self.origin, self.scale) @ self.axes

    def rows_outside(self, phi: np.ndarray) -> np.ndarray:
        """Rows that measure the centred features as `phi` measures the scores."""
        return phi @ self.axes.T / self.scale


def is_truncated(X: Any) -> bool:
    return min(X.shape) > NARROW


def signed(rows: np.ndarray) -> np.ndarray:
    """Each row with its largest entry positive."""
    return rows * np.sign(np.take_along_axis(rows, np.abs(rows).argmax(1)[:, None], 1))


def units(task: Task, X: Any) -> list[np.ndarray]:
    """The scales that are worth trying: each feature's own range, and one for them all."""
    if task.detector.counts_photons:
        return [np.ones(X.shape[1])]
    ranges, live = _ranges(X), _is_live(X)
    ranges = np.where(live, ranges, np.median(ranges[live]) if live.any() else 1.0)
    common = np.full(len(ranges), ranges.max())
    has_both = task.has_free_units and ranges.max() > _ALIKE * ranges.min()
    scales = [ranges, common] if has_both else [common]
    if not _SPREADS[0] <= scales[0].min() <= scales[0].max() <= _SPREADS[1]:
        raise ValueError(
            f"the features of X must vary by between {_SPREADS[0]:g} and {_SPREADS[1]:g}, but "
            f"they vary by {ranges.min():.3g} to {ranges.max():.3g}; use other units"
        )
    return scales


def _is_live(X: Any) -> np.ndarray:
    """False for a feature that is constant but for rounding, or but for a few tiny strays."""
    low, high = (np.ravel(dense(extreme)) for extreme in (X.min(0), X.max(0)))
    ranges, sizes = high - low, np.maximum(-low, high)
    is_single = (np.float32(low) == low) & (np.float32(high) == high)
    live = ranges > np.where(is_single, 2**-22, 2**-48) * sizes  # a few units in the last place
    if not live.any():
        return live
    small = np.flatnonzero(live & (ranges < 1e-4 * np.median(ranges[live])))
    columns = dense(X[:, small])
    strays = (columns != np.median(columns, axis=0)).sum(0)
    live[small] = strays > max(X.shape[0] // 100, min(3, X.shape[0] // 5))
    return live


def _ranges(X: Any) -> np.ndarray:
    """Each feature's range, short of a few stray entries."""
    if sparse.issparse(X):
        return (X.max(0) - X.min(0)).toarray().ravel()
    whole, sample = np.ptp(X, axis=0), X[:: -(-len(X) // _SAMPLED_ROWS)]
    inner = np.ptp(np.quantile(sample, [0.005, 0.995], axis=0), axis=0)
    return np.where((inner > 0) & (10 * inner < whole), inner, whole)


def _centred(X: Any, origin: np.ndarray, scale: np.ndarray) -> Any:
    if not sparse.issparse(X):
        return (X - origin) / scale
    X, ones = X @ sparse.diags_array(1 / scale), np.ones((X.shape[0], 1))
    return aslinearoperator(X) - aslinearoperator(ones) @ aslinearoperator((origin / scale)[None])
