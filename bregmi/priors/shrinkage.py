"""How to regularise fitted covariances, chosen on held-out rows.

A posterior needs covariances that are right in a typical direction. A design seeks out the
directions that were fitted worst, so it needs a further variance: the guard.
"""

from typing import NamedTuple

import numpy as np

from bregmi.priors.tables import usable_scale

_SAME_UNIT = 30
_RIDGES = np.logspace(-6, 1, 29)  # in units of the mean variance within components
# A loan is how many rows' worth of the pooled covariance each component takes. More steadies a
# component with few rows, and blurs a tight one. USPS and Indian Pines chose 3 to 10.
_LOANS = (0, 3, 10, 30, 100)
# A loan is judged on this many random measurements. Fewer would hide a poor fit, and more ask for
# a loan that blurs small sensors. It is the largest sensor that calibration was measured on.
_MEASUREMENTS = 32


class Cluster(NamedTuple):
    """Rows of one component about its mean, each scaled by the root of its responsibility."""

    label: int
    mass: float
    mean: np.ndarray
    residuals: np.ndarray


class Shrinkage(NamedTuple):
    """Variances to add to each feature, always and for designs; and one of `_LOANS`."""

    ridge: np.ndarray
    guard: np.ndarray | None = None
    loan: float = 0


class _Split(NamedTuple):
    """A cluster's rows in common units, about the mean of the training ones."""

    mass: float
    training: np.ndarray
    held_out: np.ndarray


def held_out_shrinkage(
    seed: int, clusters: list[Cluster], ranges: np.ndarray, diagonal: bool
) -> Shrinkage:
    """The ridge and the loan with the best held-out likelihood, and a guard to go with them."""
    n, scale = len(ranges), _units(clusters, ranges)
    mass = sum(cluster.mass for cluster in clusters)
    level = sum(((cluster.residuals / scale) ** 2).sum() for cluster in clusters)
    level /= max(mass - len(clusters), 1) * n
    ridges = _RIDGES * (level if level > 1e-18 else 1e-2)
    rng = np.random.default_rng(seed)
    splits = [_split(rng, cluster, scale) for cluster in clusters if cluster.mass >= 4]
    if not splits:
        return Shrinkage(ridges[-5] * scale**2, 0 * scale)
    losses = sum(each.mass * _losses(each, ridges, diagonal) for each in splits)
    ridge = ridges[np.argmin(losses)]
    # A smaller guard gives more nats on the fitted prior and a worse sensor on new rows.
    features_per_row = (1 if diagonal else n) * len(clusters) / mass
    guarded = ridge * (1 + 8 * min(features_per_row, 2))
    # Beside the whole ridge, which was chosen to need no help, too small a loan is taken. On USPS,
    # half of it cut overconfidence from 0.13 to 0.09 at 30 rows a class, for 15% more variance.
    loan = 0 if diagonal or len(splits) < 2 else _best_loan(rng, splits, ridge / 2)
    return Shrinkage(ridge * scale**2, (guarded - ridge) * scale**2, loan)


def _units(clusters: list[Cluster], ranges: np.ndarray) -> np.ndarray:
    """Features of comparable range share a unit, so that a rotation such as the DCT changes little.

    Any other feature has its own range as its unit.
    """
    within = np.max([np.ptp(cluster.residuals, axis=0) for cluster in clusters], axis=0)
    scale = usable_scale(np.where(within > 1e-9 * ranges, within, ranges))
    typical = np.median(scale)
    is_typical = (scale < _SAME_UNIT * typical) & (typical < _SAME_UNIT * scale)
    return np.where(is_typical, typical, scale)


def _split(rng: np.random.Generator, cluster: Cluster, scale: np.ndarray) -> _Split:
    rows = rng.permutation(cluster.residuals) * np.sqrt(len(cluster.residuals) / cluster.mass)
    held_out, training = np.split(rows / scale, [max(len(rows) // 4, 1)])
    centre = training.mean(0)
    return _Split(cluster.mass, training - centre, held_out - centre)


def _losses(split: _Split, ridges: np.ndarray, diagonal: bool) -> np.ndarray:
    """Twice the held-out negative log-likelihood of a row, for each ridge."""
    _, training, held_out = split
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


def _best_loan(rng: np.random.Generator, splits: list[_Split], ridge: float) -> float:
    """The loan under which held-out measurements are likeliest."""
    n = splits[0].training.shape[1]
    axes = np.linalg.qr(rng.normal(size=(n, min(n, _MEASUREMENTS))))[0]

    def moments(rows: np.ndarray) -> np.ndarray:
        measured = rows @ axes
        return measured.T @ measured / len(rows)

    masses = np.array([each.mass for each in splits])
    own = np.stack([moments(each.training) for each in splits])
    seen = np.stack([moments(each.held_out) for each in splits])
    pooled = np.average(own, 0, masses)

    def loss(loan: float) -> float:
        kept = own_shares(masses, loan)[:, None, None]
        covs = kept * own + (1 - kept) * pooled + ridge * np.eye(len(pooled))
        misfits = np.trace(np.linalg.solve(covs, seen), axis1=1, axis2=2)
        return masses @ (np.linalg.slogdet(covs)[1] + misfits)

    return min(_LOANS, key=loss)


def own_shares(masses: np.ndarray, loan: float) -> np.ndarray:
    """How much of each component's covariance comes from its own rows."""
    return masses / (masses + loan)
