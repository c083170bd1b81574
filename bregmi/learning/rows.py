"""The rows that a fit learns from: without outliers, split into folds, and varied."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.ndimage
from scipy import sparse
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold

from bregmi.learning.detector import BRIGHTNESS_SHAPE
from bregmi.learning.task import Task, check_entries, dense

_GROSS = 20  # times further out than nearly all other rows
_MAX_ROWS = 2**17  # the longest default ascent visits each of them only eight times
_MAX_PHOTON_ENTRIES, _LEAST_PHOTON_ROWS = 2**26, 1024  # these rows are held dense
# Folds are added until so many rows and groups are held out, which gives a standard error of about
# 1.5 points of accuracy. Each fold costs a whole ascent.
_JUDGED_ROWS, _JUDGED_GROUPS, _MAX_HELD_ROWS, _FOLDS = 500, 30, 1500, 5
_VARIED_ROWS, _VARIED_ENTRIES = 2**14, 2**24


class Fold(NamedTuple):
    kept: np.ndarray
    held: np.ndarray


def chosen_rows(task: Task) -> Task:
    """Without outliers, in an order whose every start holds the classes in proportion."""
    rows = task.rng(0).permutation(typical_rows(task.X, task.classes))
    if task.classes is not None:
        rows = rows[np.argsort(task.classes[rows], kind="stable")]
        places = [np.arange(size) / size for size in np.bincount(task.classes[rows])]
        rows = rows[np.argsort(np.concatenate(places), kind="stable")]
    most = _MAX_ROWS
    if task.detector.counts_photons:
        most = min(most, max(_MAX_PHOTON_ENTRIES // task.X.shape[1], _LEAST_PHOTON_ROWS))
        check_entries("the rows of light", min(most, len(rows)), task.X.shape[1])
    return task.with_rows(rows[:most])


def typical_rows(X: Any, classes: np.ndarray | None = None) -> np.ndarray:
    """The indices of all but gross outliers, any one of which would swamp every covariance.

    Those lie `_GROSS` times further out than all rows but a hundredth, or but three. Three that
    lie in one direction are a rare signal, and so are those that make up most of a class.
    """
    rows, scaled = X.shape[0], X
    if not sparse.issparse(X):
        sample = X[:: -(-rows // 256)]
        centre = np.median(sample, axis=0)
        gaps = np.sort(np.abs(sample - centre), axis=0)
        # A feature's unit is a large one of its deviations, among those that are not zero.
        units = gaps[-2 - np.count_nonzero(gaps, axis=0) // 10, np.arange(X.shape[1])]
        scaled = (X - centre) / np.where(units > 1e-13 * np.abs(centre), units, np.inf)
    distances = (scaled * scaled).sum(1)
    usual = np.sort(distances)[-1 - max(rows // 100, min(3, rows // 5))]
    gross = distances > _GROSS**2 * (usual or np.inf)
    far = np.flatnonzero(gross)
    others = far[:1024]
    products = np.abs(dense(scaled[far] @ scaled[others].T))
    is_aligned = products**2 > np.outer(distances[far], distances[others]) / 2
    is_as_long = 10 * products > np.maximum.outer(distances[far], distances[others])
    gross[far] = (is_aligned & is_as_long).sum(1) < 3
    if classes is not None:
        gross &= (2 * np.bincount(classes, gross) <= np.bincount(classes))[classes]
    return np.flatnonzero(~gross)


def split(task: Task) -> list[Fold]:
    """Folds of the `chosen_rows`. No fold holds out a group in part, or a class in whole."""
    rows, classes, groups = task.X.shape[0], task.classes, task.groups
    units = rows if groups is None else len(np.unique(groups))
    if units < 2:
        raise ValueError("groups must hold at least two groups, so that one can be held out")
    count = min(max(_FOLDS, rows // _MAX_HELD_ROWS), units)
    splitter = KFold(count) if groups is None else GroupKFold(count)
    if groups is not None and classes is not None and np.bincount(classes).max() >= count:
        splitter = StratifiedGroupKFold(count)
    folds: list[Fold] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a class may have fewer rows than folds
        for kept, held in splitter.split(np.zeros(rows), classes, groups=groups):
            if classes is not None:
                is_lost = ~np.isin(classes[held], classes[kept])
                if groups is not None:
                    is_lost = np.isin(groups[held], groups[held][is_lost])
                kept, held = np.append(kept, held[is_lost]), held[~is_lost]
            folds += [Fold(kept, held)] * bool(len(held))
            judged = np.concatenate([np.arange(0), *(fold.held for fold in folds)])
            has_groups = groups is None or len(np.unique(groups[judged])) >= _JUDGED_GROUPS
            if len(folds) == _FOLDS or (len(judged) >= _JUDGED_ROWS and has_groups):
                break
    if not folds and groups is not None:
        warnings.warn(
            "no group can be held out without losing a class, so groups is ignored, and the "
            "probabilities may be too bold for a new group",
            stacklevel=2,
        )
        return split(task._replace(groups=None))
    return folds or [Fold(np.arange(rows), np.arange(rows))]  # one row in each class


def varied(task: Task) -> Any:
    """Copies of the rows, one after another, as they might reach the sensor."""
    X, rng, (brightness, drift, nuisance) = task.X, task.rng(1), task.variation
    if not task.is_varied:
        return X
    is_filled = drift or task.detector.counts_photons or isinstance(nuisance, np.ndarray)
    if is_filled:
        check_entries("the varied rows", *X.shape)
    entries = X.nnz + 1 if sparse.issparse(X) and not is_filled else np.prod(X.shape)
    most = _VARIED_ENTRIES // entries
    copies = int(np.clip(min(_VARIED_ROWS // X.shape[0], most), 1, 32))
    X = X[np.tile(np.arange(X.shape[0]), copies)]
    rows = X.shape[0]
    if drift:
        X, shifts = dense(X), rng.normal(0, drift, rows)
        for row, shift in zip(X, shifts, strict=True):
            row[:] = scipy.ndimage.shift(row, shift, order=1, mode="nearest")
    scales = rng.lognormal(-(brightness**2) / 2, brightness, rows)
    if task.detector.reads_shape:
        scales = rng.gamma(BRIGHTNESS_SHAPE, 1 / BRIGHTNESS_SHAPE, rows)
    X = sparse.diags_array(scales) @ X
    if nuisance is None:
        return X
    return X + nuisance[np.resize(rng.permutation(nuisance.shape[0]), rows)[rng.permutation(rows)]]


def with_copies(fold: Fold, rows: int, copies: int) -> Fold:
    """`fold` among the `varied` rows. Only so many copies are held out as are worth judging."""
    starts = rows * np.arange(copies)[:, None]
    judged = starts[: max(_MAX_HELD_ROWS // rows, 1)]
    return Fold((starts + fold.kept).ravel(), (judged + fold.held).ravel())
