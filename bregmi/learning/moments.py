"""Means, axes and clusters of training rows, on the host."""

from typing import Any

import numpy as np
import scipy.cluster.vq
import scipy.linalg
import scipy.sparse


def class_means(x: Any, classes: np.ndarray) -> np.ndarray:
    """One row for each class up to the largest; that of an absent class is zero."""
    members = scipy.sparse.csr_array((np.ones(len(classes)), (classes, np.arange(len(classes)))))
    sums = members @ x
    sums = sums.toarray() if scipy.sparse.issparse(sums) else sums
    return sums / np.maximum(members.sum(1), 1)[:, None]


def within_covariance(x: np.ndarray, classes: np.ndarray) -> np.ndarray:
    residuals = x - class_means(x, classes)[classes]
    return residuals.T @ residuals / len(x)


def principal_axes(seed: int, x: Any, count: int) -> np.ndarray:
    """The `count` leading axes of the centred rows `x`, as orthonormal columns.

    `x` may be a `LinearOperator`. Of many features, the axes come from subspace iteration.
    """
    n = x.shape[1]
    if n <= 512 and isinstance(x, np.ndarray):
        return np.linalg.eigh(x.T @ x)[1][:, ::-1][:, :count]
    if isinstance(x, np.ndarray) and count >= len(x):
        # Axes beyond the rank of the rows are any that complete the others.
        others = np.random.default_rng(seed).standard_normal((n, count - len(x)))
        return np.linalg.qr(np.hstack([np.linalg.svd(x, full_matrices=False)[2].T, others]))[0]
    axes = np.random.default_rng(seed).standard_normal((n, min(count + 10, n)))
    for _ in range(3):
        axes = scipy.linalg.lu(x.T @ (x @ axes), permute_l=True)[0]
    axes = scipy.linalg.qr(axes, mode="economic")[0]
    scores = x @ axes
    return axes @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :count]


def find_clusters(
    rng: np.random.Generator, y: np.ndarray, classes: np.ndarray, most: int, least: int
) -> np.ndarray:
    """Each row's cluster by k-means, with up to `most` in a class and `least` rows for each."""
    clusters = classes * most
    for label, size in enumerate(np.bincount(classes)):
        if (count := min(most, int(size) // least)) > 1:
            members = y[classes == label]
            starts = members[rng.choice(size, count, replace=False)]
            found = scipy.cluster.vq.kmeans2(members, starts, 6, check_finite=False)[1]
            clusters[classes == label] += found
    return np.unique(clusters, return_inverse=True)[1]


def whitener(covariance: np.ndarray) -> np.ndarray:
    """The triangular W for which Wᵀ `covariance` W is the identity."""
    return np.linalg.inv(np.linalg.cholesky(covariance)).T


def white_noise(
    rng: np.random.Generator, variance: float, phi: np.ndarray, rows: int
) -> np.ndarray:
    """Draws of Φn, (rows, m), where n has that `variance` in every direction."""
    return rng.normal(0, variance**0.5, (rows, len(phi))) @ np.linalg.qr(phi.T, "r")
