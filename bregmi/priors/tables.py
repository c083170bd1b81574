"""Training tables, as every `fit` reads them."""

import numbers
from typing import Any

import numpy as np

from bregmi.core import checks


def as_table(X: Any) -> np.ndarray:
    """`X` as finite float64 rows on the host."""
    if checks.is_traced(X):
        raise ValueError("X must be concrete: fit runs on the host, outside jit, grad and vmap")
    table = np.asarray(X.toarray() if hasattr(X, "toarray") else X)
    if table.dtype.kind == "c":
        raise ValueError("X must be real to fit a prior to it")
    try:
        table = table.astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"X must be a table of numbers: {error}") from None
    checks.check_shape("X", table, (None, None))
    checks.require("X", table, np.isfinite, "be finite, but it holds NaN or infinity")
    return table


def usable_scale(ranges: np.ndarray) -> np.ndarray:
    """Ranges of features, where a constant feature borrows the others' median."""
    return np.where(ranges > 0, ranges, np.median(ranges[ranges > 0]) if ranges.any() else 1.0)


def class_indices(y: Any, rows: int) -> np.ndarray:
    """Classes counted from 0. Whole numbers from 0 up stay; other labels go in sorted order."""
    labels = np.asarray(y)
    checks.check_shape("y", labels, (rows,))
    if np.any(labels != labels) or any(label is None for label in labels.tolist()):
        raise ValueError("y must have a class for every row, but some are missing")
    if labels.dtype == object and all(isinstance(label, numbers.Real) for label in labels):
        _check_whole(labels.astype(float))
    if labels.dtype.kind in "fc":
        _check_whole(labels)
    if labels.dtype.kind in "biuf" and np.all(labels >= 0):
        return labels.astype(np.int64)
    return np.unique(labels, return_inverse=True)[1]


def _check_whole(labels: np.ndarray) -> None:
    if not np.all(np.isfinite(labels) & (labels == np.floor(labels.real))):
        raise ValueError(
            "y must hold classes, as whole numbers or names, but it is continuous. Each value "
            "would be a class of its own; bin it first, for example with numpy.digitize"
        )
