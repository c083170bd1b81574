"""A prior of full rows whose components are the clusters that classes form when measured."""

import warnings

import numpy as np
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning

from bregmi.core.pytree import unchecked_replace
from bregmi.optimize.discriminant import class_means, clearly_less
from bregmi.priors import GaussianMixture
from bregmi.sklearn.sensor import Task

_MAX_FULL_ENTRIES = 2**25
_RIDGE_SHARES = np.array([1, 1 / 8, 1 / 64])
_TESTED_ROWS = 1024


def _enough_rows(task: Task) -> int:
    return 4 * task.m + 8


def _labels(task: Task, clusters: np.ndarray) -> np.ndarray:
    assert task.classes is not None
    return task.classes[np.unique(clusters, return_index=True)[1]]


def find_clusters(task: Task, y: np.ndarray, most: int) -> np.ndarray:
    """Each row's cluster, counted from 0, with up to `most` in each class."""
    assert task.classes is not None
    clusters = task.classes * most
    for label, size in enumerate(np.bincount(task.classes)):
        if (count := min(most, int(size) // _enough_rows(task))) > 1:
            members = task.classes == label
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", ConvergenceWarning)  # duplicate rows
                clusters[members] += KMeans(count, random_state=task.seed).fit(y[members]).labels_
    return np.unique(clusters, return_inverse=True)[1]


def decoding_ridge(
    task: Task, y: np.ndarray, clusters: np.ndarray, noise: float, ridge: float
) -> float:
    """The design's ridge, or less if it blurs classes that held-out rows show to be sharp."""
    rng = np.random.default_rng(task.seed)
    held, kept = np.split(rng.permutation(len(y)), [min(len(y) // 3, _TESTED_ROWS)])
    if not len(held):
        return ridge
    ridges, seen = ridge * _RIDGE_SHARES, rng.normal(y[held], noise**0.5)
    scores = np.full((clusters.max() + 1, len(held), len(ridges)), -np.inf)
    for cluster in np.unique(clusters[kept]):
        rows = y[kept[clusters[kept] == cluster]]
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(rows.T, bias=True)))
        variances = np.maximum(variances, 0)[:, None] + noise + ridges
        distances = ((seen - rows.mean(0)) @ axes) ** 2 @ (1 / variances)
        scores[cluster] = np.log(len(rows)) - (distances + np.log(variances).sum(0)) / 2
    labels = _labels(task, clusters)
    mistakes, best = (labels[scores.argmax(0).T] != labels[clusters[held]]).astype(float), 0
    for index in range(1, len(ridges)):
        best = index if clearly_less(mistakes[index], mistakes[best]) else best
    return ridges[best]


def fit_clusters(task: Task, x: np.ndarray, clusters: np.ndarray, ridge: float) -> GaussianMixture:
    """A Gaussian for each cluster.

    Each borrows a few residuals from its class, or from all if that is small, so that even one
    row has a spread.
    """
    rng, labels = np.random.default_rng(task.seed), _labels(task, clusters)
    means, loans, donors = class_means(x, clusters), min(task.m + 1, 32), []
    for label in labels:
        members = np.flatnonzero(task.classes == label)
        donors += [*rng.choice(members if len(members) >= _enough_rows(task) else len(x), loans)]
    owners = np.repeat(np.arange(len(labels)), loans)
    borrowed = x[donors] - means[clusters[donors]]
    fitted = GaussianMixture.fit(
        task.key,
        np.vstack([x, means[owners] + borrowed, means[owners] - borrowed]),
        np.concatenate([clusters, owners, owners]),
        components=1,
        covariance="full" if means.size * x.shape[1] <= _MAX_FULL_ENTRIES else "low_rank",
        regularization=ridge,
    )
    # The covariances were checked once, which is the slow part.
    prior = GaussianMixture(np.bincount(clusters) / len(x), means, np.ones(len(labels)), labels)
    return unchecked_replace(prior, covs=fitted.covs)
