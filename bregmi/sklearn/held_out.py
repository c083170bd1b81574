"""Holding rows out, and the bound on information that they give."""

from collections.abc import Callable

import numpy as np


def stratified_split(
    rng: np.random.Generator, labels: np.ndarray, count: Callable[[int], int]
) -> np.ndarray:
    """A mask of `count(size)` random rows from each class of that size."""
    held = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        held[members[: count(len(members))]] = True
    return held


def class_information(
    log_probs: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """H(C) + E log q(C | Y), from log q(c | y) of held-out rows, and its standard error.

    It is a lower bound on I(C;Y) for any classifier q (Barber and Agakov, 2003). Classes without
    a held-out row are credited with no information.
    """
    if len(labels) < 2:
        return 0.0, 0.0
    sizes = np.bincount(labels, minlength=len(weights))
    covered = weights[sizes > 0].sum()
    gains = log_probs - np.log(weights[labels] / covered)
    shares = weights[labels] / sizes[labels]
    value = shares @ gains
    error = np.linalg.norm(shares * (gains - value / covered)) / np.sqrt(1 - 1 / len(labels))
    return float(value), float(error)


def information_bound(
    log_probs: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """`class_information` with two standard errors taken off, and that standard error."""
    value, error = class_information(log_probs, labels, weights)
    return max(value - 2 * error, 0.0), error
