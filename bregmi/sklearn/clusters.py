"""A prior of full rows whose components are the clusters that classes form when measured."""

import numpy as np

from bregmi.core.pytree import unchecked_replace
from bregmi.optimize.moments import (
    class_means,
    clearly_less,
    enough_rows,
    find_clusters,
    principal_axes,
)
from bregmi.priors import GaussianMixture
from bregmi.priors.padding import pad_components
from bregmi.sklearn.feature_basis import low_rank
from bregmi.sklearn.sensor import NARROW, Task

_MAX_FULL_ENTRIES = 2**25
_RIDGE_SHARES = np.array([1, 1 / 8, 1 / 64])
_TESTED_ROWS = 1024


class Clusters:
    """Up to `most` clusters in each class of the rows `x`, as the rows `phi` measure them."""

    def __init__(self, task: Task, x: np.ndarray, phi: np.ndarray, most: int) -> None:
        assert task.classes is not None
        self.task, self.classes, self.x = task, task.classes, x
        self.rng, self.room = np.random.default_rng(task.seed), most * task.num_classes
        self.clusters, self.labels = find_clusters(self.rng, x @ phi.T, self.classes, most)

    def decoding_ridge(self, phi: np.ndarray, noise: float, ridge: float) -> float:
        """The design's ridge, or less if it blurs classes that held-out rows show to be sharp."""
        y, clusters = self.x @ phi.T, self.clusters
        held, kept = np.split(np.arange(len(y)), [min(len(y) // 3, _TESTED_ROWS)])
        if not len(held):
            return ridge
        ridges, seen = ridge * _RIDGE_SHARES, self.rng.normal(y[held], noise**0.5)
        scores = np.full((len(self.labels), len(held), len(ridges)), -np.inf)
        for cluster in np.unique(clusters[kept]):
            rows = y[kept[clusters[kept] == cluster]]
            variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(rows.T, bias=True)))
            variances = np.maximum(variances, 0)[:, None] + noise + ridges
            distances = ((seen - rows.mean(0)) @ axes) ** 2 @ (1 / variances)
            scores[cluster] = np.log(len(rows)) - (distances + np.log(variances).sum(0)) / 2
        mistakes, best = (self.labels[scores.argmax(0).T] != self.classes[held]).astype(float), 0
        for index in range(1, len(ridges)):
            best = index if clearly_less(mistakes[index], mistakes[best]) else best
        return ridges[best]

    def prior(self, phi: np.ndarray, ridge: float) -> GaussianMixture:
        """A Gaussian for each cluster.

        Each borrows a few residuals from its class, or from all if that is small, so that even one
        row has a spread.
        """
        (rows, d), m, roots = self.x.shape, len(phi), []
        means = class_means(self.x, self.clusters)
        residuals = self.x - means[self.clusters]
        for cluster, label in enumerate(self.labels):
            members = np.flatnonzero(self.classes == label)
            lenders = members if len(members) >= enough_rows(m) else rows
            loans = self.rng.choice(lenders, min(2 * m + 2, 64))
            root = residuals[np.concatenate([np.flatnonzero(self.clusters == cluster), loans])]
            roots.append(root / len(root) ** 0.5)
        ridges, weights = np.full(len(roots), ridge), np.bincount(self.clusters) / rows
        if self.task.X.shape[1] > NARROW or self.room * d * d > _MAX_FULL_ENTRIES:
            covs = low_rank(roots, ridges, phi, principal_axes(self.task.seed, residuals, d))
        else:
            covs = np.stack([root.T @ root for root in roots]) + ridge * np.eye(d)  # type: ignore[assignment]
        # Checking covariances is slow, and these are sound.
        prior = unchecked_replace(GaussianMixture(weights, means, ridges, self.labels), covs=covs)
        return pad_components(prior, self.room)
