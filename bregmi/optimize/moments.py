"""Means, axes and clusters of training rows, on the host."""

import warnings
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


def within_variance(x: np.ndarray, classes: np.ndarray) -> float:
    """The mean variance of a feature within classes, or a stand-in where there is none."""
    total = np.vdot(x, x)
    between = np.bincount(classes) @ (class_means(x, classes) ** 2).sum(1)
    return float(max(total - between, 1e-4 * total) / x.size) or 1.0


def principal_axes(seed: int, x: Any, count: int) -> np.ndarray:
    """The `count` leading axes of the centred rows `x`, as orthonormal columns.

    `x` may be a `LinearOperator`. Of many features, the axes come from subspace iteration.
    """
    n = x.shape[1]
    if n <= 512 and isinstance(x, np.ndarray):
        return np.linalg.eigh(x.T @ x)[1][:, ::-1][:, :count]
    axes = np.random.default_rng(seed).standard_normal((n, min(count + 10, n)))
    for _ in range(3):
        axes = scipy.linalg.lu(x.T @ (x @ axes), permute_l=True)[0]
    axes = scipy.linalg.qr(axes, mode="economic")[0]
    scores = x @ axes
    return axes @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1][:, :count]


def held_out_rows(count: int) -> int:
    """How many of the first rows judge the ridge. Nothing that they judge may be fitted to them."""
    return min(count // 5, 2000)


def with_discriminants(axes: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Orthonormal `axes`, and then up to 32 directions in which the `means` differ beyond them."""
    beyond = np.linalg.svd(means - means @ axes @ axes.T, full_matrices=False)[2][:32]
    return scipy.linalg.qr(np.hstack([axes, beyond.T]), mode="economic")[0]


def enough_rows(m: int) -> int:
    """For a Gaussian of their own in m dimensions."""
    return 4 * m + 8


def find_clusters(
    rng: np.random.Generator, y: np.ndarray, classes: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's cluster, with up to `most` in a class, and each cluster's class."""
    clusters = classes * most
    for label, size in enumerate(np.bincount(classes)):
        if (count := min(most, int(size) // enough_rows(y.shape[1]))) > 1:
            members = y[classes == label]
            starts = members[rng.choice(size, count, replace=False)]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # a cluster may end up empty
                clusters[classes == label] += scipy.cluster.vq.kmeans2(members, starts)[1]
    present, clusters = np.unique(clusters, return_inverse=True)
    return clusters, present // most


def clearly_less(losses: np.ndarray, others: np.ndarray, errors: float = 1) -> bool:
    """Whether the mean of `losses` is lower by that many standard `errors`, on the same rows."""
    gain = others - losses
    return gain.mean() > max(errors * gain.std() / len(gain) ** 0.5, 1e-3)
