"""Topics from sparse counts: multinomial EM for profiles, a negative binomial for lengths."""

from typing import Any

import numpy as np

from bregmi.core import checks
from bregmi.priors.tables import as_table, class_indices

_MAX_STEPS, _STARTS = 100, 4
_SHAPES = (1e-2, 1e4)  # at the upper end, lengths are as good as Poisson


def fit_topics(seed: int, X: Any, y: Any, components: int, smoothing: float) -> tuple:
    """Weights, profiles, shape, rate and labels; see `GammaTopics.fit`."""
    counts = _as_counts(X)
    components = checks.as_count("components", components)
    if isinstance(smoothing, str) or not 0 < smoothing < np.inf:
        raise ValueError(f"smoothing must be a number above 0, not {smoothing!r}")
    rows = counts.shape[0]
    classes = np.zeros(rows, int) if y is None else class_indices(y, rows)
    rng = np.random.default_rng(seed)
    masses, profiles, labels = [], [], []
    for label in np.unique(classes):
        members = counts[classes == label]
        shares = _responsibilities(rng, members, components, smoothing)
        shares = shares[:, shares.sum(0) > 1e-3]
        masses.append(shares.sum(0))
        profiles.append(_profiles(members, shares, smoothing))
        labels += [label] * shares.shape[1]
    weights = np.concatenate(masses)
    shape, rate = _fit_lengths(counts.sum(1))
    return weights / weights.sum(), np.vstack(profiles), shape, rate, None if y is None else labels


def _as_counts(X: Any) -> Any:
    from scipy import sparse

    if not sparse.issparse(X):
        X = as_table(X)
    if X.ndim != 2 or 0 in X.shape or X.dtype.kind == "c":
        raise ValueError(f"X must be a real table that is not empty, but has shape {X.shape}")
    counts = sparse.csr_array(X, dtype=float)
    checks.require("X", counts.data, np.isfinite, "be finite, but it holds NaN or infinity")
    checks.check_nonnegative("X", counts.data)
    checks.require("X", counts.data, np.any, "hold at least one count")
    return counts


def _profiles(counts: Any, shares: np.ndarray, smoothing: float) -> np.ndarray:
    totals = (counts.T @ shares).T + smoothing
    return totals / totals.sum(1, keepdims=True)


def _responsibilities(
    rng: np.random.Generator, counts: Any, components: int, smoothing: float
) -> np.ndarray:
    """The best of a few runs of EM.

    A long document is all but certain of its first component, so the first steps are tempered.
    """
    from scipy.special import logsumexp, softmax

    rows = counts.shape[0]
    components = min(components, rows // 2)
    if components < 2:
        return np.ones((rows, 1))
    lengths = np.maximum(counts.sum(1), 1)[:, None]
    runs = []
    for _ in range(_STARTS):
        shares, score = rng.dirichlet(np.full(components, 0.3), rows), -np.inf
        for step in range(_MAX_STEPS):
            logs = counts @ np.log(_profiles(counts, shares, smoothing)).T
            log_weights = np.log(shares.mean(0) + 1e-12)
            powers = np.minimum(4 * 1.3**step / lengths, 1)
            shares = softmax(powers * logs + log_weights, axis=1)
            previous, score = score, logsumexp(logs + log_weights, axis=1).sum()
            if powers.min() == 1 and score - previous < 1e-3 * rows:
                break
        runs.append((score, shares))
    return max(runs, key=lambda run: run[0])[1]


def _fit_lengths(lengths: np.ndarray) -> tuple[float, float]:
    """The Gamma law of g that makes lengths ~ Pois(g) most likely."""
    from scipy.optimize import minimize_scalar
    from scipy.special import gammaln

    mean = lengths.mean()

    def loss(log_shape: float) -> float:
        shape = np.exp(log_shape)
        rising = (gammaln(lengths + shape) - gammaln(shape)).mean()
        return shape * np.log1p(mean / shape) + mean * np.log1p(shape / mean) - rising

    shape = float(np.exp(minimize_scalar(loss, bounds=np.log(_SHAPES), method="bounded").x))
    return shape, float(shape / mean)
