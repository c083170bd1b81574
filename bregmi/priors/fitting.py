"""Gaussian mixtures from rows of data, regularised for use in design."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from bregmi.core import checks
from bregmi.core.covariance import LowRank
from bregmi.priors.tables import class_indices, usable_scale

_FULL_FEATURES = 1024
_MAX_FULL_ENTRIES = 2**30
_SAME_UNIT = 30
_RIDGES = np.logspace(-6, 1, 29)  # in units of the mean variance within components


class _Cluster(NamedTuple):
    """Rows of one component about its mean, each scaled by the root of its responsibility."""

    label: int
    mass: float
    mean: np.ndarray
    residuals: np.ndarray


def fit_gaussians(
    seed: int,
    X: np.ndarray,
    y: Any,
    components: int,
    covariance: str,
    rank: int,
    regularization: float | str,
) -> tuple[np.ndarray, np.ndarray, Any, np.ndarray | None]:
    """Weights, means, covariances and labels; see `GaussianMixture.fit`."""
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
        for share in _responsibilities(seed, standard[members], components).T:
            kept = share > 1e-6
            if (mass := share[kept].sum()) > 1e-3:
                mean = share[kept] @ X[members][kept] / mass
                residuals = (X[members][kept] - mean) * np.sqrt(share[kept, None])
                clusters.append(_Cluster(label, mass, mean, residuals))

    if isinstance(regularization, str):
        ridge = _held_out_ridge(seed, clusters, np.ptp(X, axis=0), covariance == "diagonal")
    else:
        ridge = np.full(n, regularization)
    masses = np.array([cluster.mass for cluster in clusters])
    means = np.stack([cluster.mean for cluster in clusters])
    covs = _covariances(seed, clusters, ridge, covariance, rank)
    return (
        masses / masses.sum(),
        means,
        covs,
        None if y is None else np.array([c.label for c in clusters]),
    )


def _responsibilities(seed: int, rows: np.ndarray, components: int) -> np.ndarray:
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


def _held_out_ridge(
    seed: int, clusters: list[_Cluster], ranges: np.ndarray, diagonal: bool
) -> np.ndarray:
    """A variance to add to each feature.

    Features of comparable range share one value, so that a rotation such as the DCT changes
    little. Any other has its own unit, and gets one in proportion to its range squared.

    Held-out likelihood finds the ridge that suits a typical direction. A design seeks out the
    directions that were fitted worst, so the ridge is then raised by the features per row.
    """
    n = len(ranges)
    within = np.max([np.ptp(cluster.residuals, axis=0) for cluster in clusters], axis=0)
    scale = usable_scale(np.where(within > 1e-9 * ranges, within, ranges))
    typical = np.median(scale)
    scale = np.where(
        (scale < _SAME_UNIT * typical) & (typical < _SAME_UNIT * scale), typical, scale
    )
    mass = sum(cluster.mass for cluster in clusters)
    level = sum(((cluster.residuals / scale) ** 2).sum() for cluster in clusters)
    level /= max(mass - len(clusters), 1) * n
    ridges = _RIDGES * (level if level > 1e-18 else 1e-2)
    rng = np.random.default_rng(seed)
    losses = np.zeros(len(ridges))
    testable = [cluster for cluster in clusters if cluster.mass >= 4]
    for cluster in testable:
        rows = rng.permutation(cluster.residuals) * np.sqrt(len(cluster.residuals) / cluster.mass)
        held_out, training = np.split(rows / scale, [max(len(rows) // 4, 1)])
        centre = training.mean(0)
        losses += cluster.mass * _losses(training - centre, held_out - centre, ridges, diagonal)
    if not testable:
        return ridges[-5] * scale**2
    features_per_row = (1 if diagonal else n) * len(clusters) / mass
    return ridges[np.argmin(losses)] * (1 + 8 * min(features_per_row, 2)) * scale**2


def _losses(
    training: np.ndarray, held_out: np.ndarray, ridges: np.ndarray, diagonal: bool
) -> np.ndarray:
    """Twice the held-out negative log-likelihood of a row, for each ridge."""
    rows, n = training.shape
    if diagonal:
        fitted, seen = (training**2).mean(0), (held_out**2).mean(0)
    elif rows >= n:
        fitted, axes = np.linalg.eigh(training.T @ training / rows)
        seen = ((held_out @ axes) ** 2).mean(0)
    else:
        fitted, mixes = np.linalg.eigh(training @ training.T / rows)
        spanned = fitted > 1e-10 * fitted[-1]
        fitted = fitted[spanned]
        seen = ((held_out @ training.T @ mixes[:, spanned]) ** 2).mean(0) / (rows * fitted)
    variances = np.maximum(fitted, 0) + ridges[:, None]
    unseen = max((held_out**2).mean(0).sum() - seen.sum(), 0)
    outside = (n - len(fitted)) * np.log(ridges) + unseen / ridges
    return (np.log(variances) + seen / variances).sum(1) + outside


def _covariances(
    seed: int, clusters: list[_Cluster], ridge: np.ndarray, covariance: str, rank: int
) -> Any:
    roots = [cluster.residuals / np.sqrt(cluster.mass) for cluster in clusters]
    if covariance == "full":
        return np.stack([root.T @ root + np.diag(ridge) for root in roots])
    variances = np.stack([(root**2).sum(0) for root in roots])
    if covariance == "diagonal":
        return variances + ridge
    from sklearn.utils.extmath import randomized_svd

    scale = usable_scale(np.sqrt(variances.mean(0) + ridge))
    factors = np.zeros((*variances.shape, rank))
    for factor, root in zip(factors, roots, strict=True):
        _, sizes, axes = randomized_svd(root / scale, min(rank, len(root)), random_state=seed)
        factor[:, : len(sizes)] = scale[:, None] * axes.T * sizes
    return LowRank(factors, np.maximum(variances - (factors**2).sum(-1), 0) + ridge)
