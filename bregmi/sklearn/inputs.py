"""Checks of the estimators' input that scikit-learn does not make."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data


def all_or_nothing(fit: Callable[..., Any]) -> Callable[..., Any]:
    """A `fit` that fails or is interrupted leaves the estimator as it was."""

    @functools.wraps(fit)
    def guarded(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        before = dict(vars(estimator))
        try:
            return fit(estimator, *args, **kwargs)
        except BaseException:
            estimator.__dict__ = before
            raise

    return guarded


def validate_rows(estimator: Any, X: Any, *y: Any, reset: bool = True, **checks: Any) -> Any:
    """`validate_data`, which compares the names of columns only if they are all strings.

    The columns of spectra are often named by numbers, so those are compared here.
    """
    names = getattr(X, "columns", None)
    if names is not None:
        names = [name if isinstance(name, numbers.Real) else str(name) for name in names]
    if reset:
        estimator._columns = None if names is None else np.array(names, object)
    elif names is not None and getattr(estimator, "_columns", None) is not None:
        _check_columns(list(estimator._columns), names)
    return validate_data(estimator, X, *y, reset=reset, accept_sparse="csr", dtype=float, **checks)


def _check_columns(fitted: list[Any], given: list[Any]) -> None:
    if any(all(isinstance(name, str) for name in names) for names in (fitted, given)):
        return
    # Columns that are merely counted from 0 have no names to compare, unless they are reordered.
    is_unnamed = list(range(len(fitted))) in (fitted, given) and set(fitted) != set(given)
    if len(fitted) == len(given) and fitted != given and not is_unnamed:
        place = next(i for i, name in enumerate(given) if name != fitted[i])
        raise ValueError(
            f"the columns of X must be those of fit, in the same order, but column {place} is "
            f"{given[place]!r} and was {fitted[place]!r}"
        )


def group_numbers(groups: Any, rows: int) -> np.ndarray:
    groups = check_array(groups, ensure_2d=False, dtype=None, input_name="groups")
    if groups.shape != (rows,):
        raise ValueError(f"groups must have shape {(rows,)}, not {groups.shape}")
    return np.unique(groups, return_inverse=True)[1]


def check_light(X: Any, usual: float | None = None) -> None:
    """Rows may dip below zero, as they do once a dark frame is subtracted, but must be light.

    The table as a whole is judged, or with the `usual` total of a row, each row.
    """
    totals, sizes = np.ravel(X.sum(1)), np.ravel(abs(X).sum(1))
    negative, positive = (sizes - totals) / 2, (sizes + totals) / 2
    if usual is None:
        negative, positive, usual = negative.sum(), positive.sum(), 0.0
    if np.any(negative > 0.75 * np.maximum(positive, usual)):
        raise ValueError(
            "Negative values in data passed to a Poisson channel are over three quarters of the "
            "positive ones. X must hold intensities, and not centred rows or logarithms"
        )


def check_number(name: str, value: Any, positive: bool = False) -> None:
    number = float(value) if isinstance(value, numbers.Real) else np.nan
    if not 0 <= number < np.inf or (positive and not number):
        rule = "above 0" if positive else "that is not negative"
        raise ValueError(f"{name} must be a finite number {rule}, but it is {value!r}")
