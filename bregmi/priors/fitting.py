"""Gaussian mixtures from rows of data."""

import warnings
from typing import Any

import numpy as np

from bregmi.core import checks
from bregmi.core.covariance import LowRank
from bregmi.priors.shrinkage import Cluster, Shrinkage, held_out_shrinkage, own_shares
from bregmi.priors.tables import class_indices, usable_scale

_FULL_FEATURES = 1024
_MAX_FULL_ENTRIES = 2**30


def fit_gaussians(
    seed: int,
    X: np.ndarray,
    y: Any,
    components: int,
    covariance: str,
    rank: int,
    regularization: float | str,
) -> dict[str, Any]:
    """The arguments of a `GaussianMixture`; see its `fit`."""
    rows, n = X.shape
    components = checks.as_count("components", components)
    rank = min(checks.as_count("rank", rank), n)
    checks.check_choice("covariance", covariance, ("auto", "full", "diagonal", "low_rank"))
    if covariance == "auto":
        covariance = "full" if n <= _FULL_FEATURES else "low_rank"
    if regularization != "auto" and (isinstance(regularization, str) or not regularization >= 0):
        raise ValueError(f"regularization must be 'auto' or at least 0, not {regularization!r}")
    classes = np.zeros(rows, int) if y is None else class_indices(y, rows)
    labels = np.unique(classes)
    if covariance == "full" and len(labels) * components * n * n > _MAX_FULL_ENTRIES:
        raise ValueError(
            f"full covariances for {len(labels):,} classes and {n:,} features would pass the limit "
            f"of {_MAX_FULL_ENTRIES:,} numbers; use covariance='low_rank' or 'diagonal'"
        )

    standard = (X - X.mean(0)) / usable_scale(np.ptp(X, axis=0))
    clusters = []
    for label in labels:
        members = classes == label
        for share in responsibilities(seed, standard[members], components).T:
            kept = share > 1e-6
            if (mass := share[kept].sum()) > 1e-3:
                mean = share[kept] @ X[members][kept] / mass
                residuals = (X[members][kept] - mean) * np.sqrt(share[kept, None])
                clusters.append(Cluster(label, mass, mean, residuals))

    if isinstance(regularization, str):
        shrinkage = held_out_shrinkage(seed, clusters, np.ptp(X, axis=0), covariance == "diagonal")
    else:
        shrinkage = Shrinkage(np.full(n, regularization))
    masses = np.array([cluster.mass for cluster in clusters])
    return {
        "weights": masses / masses.sum(),
        "means": np.stack([cluster.mean for cluster in clusters]),
        "covs": _covariances(seed, clusters, shrinkage, covariance, rank),
        "labels": None if y is None else np.array([cluster.label for cluster in clusters]),
        "guard": None if shrinkage.guard is None else np.tile(shrinkage.guard, (len(masses), 1)),
    }


def responsibilities(seed: int, rows: np.ndarray, components: int) -> np.ndarray:
    """EM in as many principal directions as the rows can support."""
    components = min(components, len(rows) // 2)
    if components < 2:
        return np.ones((len(rows), 1))
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture
    from sklearn.utils.extmath import randomized_svd

    rows = rows - rows.mean(0)
    directions = int(np.clip(len(rows) // (8 * components), 2, 24))
    if directions < rows.shape[1]:
        rows = rows @ randomized_svd(rows, directions, n_iter=2, random_state=seed)[2].T
    rows = rows / (rows.std() or 1.0)
    with warnings.catch_warnings():
        # Duplicate rows and slow last iterations still leave usable responsibilities.
        warnings.simplefilter("ignore", ConvergenceWarning)
        tolerance = 1e-3 * rows.shape[1]
        model = GaussianMixture(components, reg_covar=1e-9, tol=tolerance, random_state=seed)
        return model.fit(rows).predict_proba(rows)


def _covariances(
    seed: int, clusters: list[Cluster], shrinkage: Shrinkage, covariance: str, rank: int
) -> Any:
    ridge, masses = shrinkage.ridge, np.array([cluster.mass for cluster in clusters])
    roots = [cluster.residuals / np.sqrt(cluster.mass) for cluster in clusters]
    kept = own_shares(masses, shrinkage.loan)
    # Each mean has used up one row.
    pooling = masses / max(masses.sum() - len(masses), 1)

    def blended(own: np.ndarray) -> np.ndarray:
        pooled = np.tensordot(pooling, own, 1)
        for each, share in zip(own, kept, strict=True):  # in place, as they can fill the memory
            each += (1 - share) * (pooled - each)
        return own

    if covariance == "full":
        covs = blended(np.stack([root.T @ root for root in roots]))
        covs += np.diag(ridge)
        return covs
    variances = blended(np.stack([(root**2).sum(0) for root in roots]))
    if covariance == "diagonal":
        return variances + ridge
    scale = usable_scale(np.sqrt(variances.mean(0) + ridge))
    lent = np.zeros((0, len(scale)))
    if shrinkage.loan:
        pooled = np.vstack([share**0.5 * root for share, root in zip(pooling, roots, strict=True)])
        lent = _leading_root(seed, pooled, scale, rank)
    factors = np.zeros((*variances.shape, rank))
    for factor, root, share in zip(factors, roots, kept, strict=True):
        rows = np.vstack([share**0.5 * root, (1 - share) ** 0.5 * lent])
        leading = _leading_root(seed, rows, scale, rank)
        factor[:, : len(leading)] = leading.T
    return LowRank(factors, np.maximum(variances - (factors**2).sum(-1), 0) + ridge)


def _leading_root(seed: int, root: np.ndarray, scale: np.ndarray, rank: int) -> np.ndarray:
    """At most `rank` rows that keep the most of rootᵀ root, with features in units of `scale`."""
    from sklearn.utils.extmath import randomized_svd

    _, sizes, axes = randomized_svd(root / scale, min(rank, len(root)), random_state=seed)
    return sizes[:, None] * axes * scale
