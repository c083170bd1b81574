"""Designs that need only the rows' means and covariances, which are also the starts of the rest.

For targets t, the best linear decoder of y = Φx + noise has the error tr(C_tt − C_ty C_yy⁻¹ C_yt).
On the Gaussian channel its least is at the leading singular vectors of (C_xx + ρ)^(−½) C_xt, which
is ridge regression for values, regularised LDA for classes, and PCA for the rows themselves.
Filters descend the same error, with the shot noise diag(Φμ + λ) in C_yy.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.ndimage import gaussian_filter1d

from bregmi.core.pytree import Pytree
from bregmi.learning.ascent import Job, Pace, Workers
from bregmi.learning.design import Design, transmissions
from bregmi.learning.mixtures import Measured, MixtureDecoder
from bregmi.learning.moments import white_noise, within_covariance
from bregmi.learning.pooling import fit_pool, log_answers
from bregmi.learning.rows import Fold
from bregmi.learning.table import Table, as_columns

# Of the mean variance along an axis. Spectra with little noise need the least of them.
_RIDGES = 10.0 ** np.arange(2, -9.1, -0.5)
_FILTER_STEPS, _FILTER_PACE = 600, Pace(0.3, 0.003)
_SPREAD_AXES, _SPREAD_CLASSES = 64, 16  # whose covariances are compared, at a cost in proportion
_DISCARDED = -4.0  # the starting logit of throwing light away


class Regularization(NamedTuple):
    """The best `ridge` and number of `axes`, their `losses`, and the `largest` ridge as good."""

    ridge: float
    axes: int
    losses: np.ndarray
    largest: float


class Moments:
    """Of the first `axes` scores of a fold's kept rows, and their targets."""

    def __init__(self, table: Table, fold: Fold, axes: int | None = None) -> None:
        scores, self.width = table.scores[fold.kept, :axes], table.scores.shape[1]
        scores -= scores.mean(0)
        self.table, self.fold, targets = table, fold, as_columns(table.targets[fold.kept])
        variances, self.axes = np.linalg.eigh(scores.T @ scores / len(scores))
        self.variances = np.maximum(variances, 0)
        self.cross = self.axes.T @ (scores.T @ targets) / len(scores)
        self.total = float((targets**2).sum() / len(scores))

    def directions(self, ridge: float, count: int, by_spread: bool = False) -> np.ndarray:
        """Rows that are white under the ridge: those that predict most, then principal axes.

        With `by_spread`, they also follow the differences between the classes' covariances.
        """
        shares = (self.variances + ridge) ** -0.5
        contrasts = shares[:, None] * self.cross
        if by_spread:
            contrasts = np.hstack([contrasts, self._spread_contrasts(shares)])
        left, sizes, _ = np.linalg.svd(contrasts, full_matrices=False)
        leading = np.eye(len(shares))[:, : -count - 1 : -1]
        white = np.linalg.qr(np.hstack([left[:, sizes > 1e-7 * sizes[0]], leading])[:, :count])[0]
        rows = (self.axes * shares @ white).T
        return np.pad(rows, ((0, 0), (0, self.width - len(shares))))

    def _spread_contrasts(self, shares: np.ndarray) -> np.ndarray:
        """Each large class's white covariance less the pooled one (Cook and Weisberg's SAVE)."""
        leading = (self.axes * shares)[:, -_SPREAD_AXES:]
        x = (self.table.scores[:, : len(shares)] @ leading)[self.fold.kept]
        classes, gaps = self.table.targets[self.fold.kept], []
        pooled, sizes = within_covariance(x, classes), np.bincount(classes)
        for label in np.argsort(-sizes)[:_SPREAD_CLASSES]:
            # Few rows for each axis give a gap by chance alone.
            weight = sizes[label] / len(x) * sizes[label] / (sizes[label] + 4 * x.shape[1])
            gaps.append(weight**0.5 * (np.cov(x[classes == label].T, bias=True) - pooled))
        return np.pad(np.hstack(gaps), ((len(shares) - x.shape[1], 0), (0, 0)))


def choose_regularization(table: Table, count: int) -> Regularization:
    """By the held-out error of the linear decoder of `count` directions."""
    task, level, width = table.task, table.basis.level, table.scores.shape[1]
    # The user's share is of a feature's variance, and there may be fewer axes than features.
    fixed = (
        None
        if task.ridge is None
        else max(task.ridge * width / task.X.shape[1], _RIDGES[-1]) * level
    )
    if task.targets is None:
        # The linear design needs no ridge. A network is at risk from what the design leaves out.
        rest = table.basis.variances[min(count, width - 1) :].mean() + 1e-6 * level
        return Regularization(fixed or _RIDGES[-1] * level, width, np.zeros(1), fixed or rest)
    noise = table.equivalent_noise
    ridges = level * _RIDGES if fixed is None else np.array([fixed])
    ridges = ridges[
        : max((ridges > noise / task.m / 10).sum() + 1, 1)
    ]  # any less is lost in the noise
    trials = []
    # Few rows may not show which of the minor axes matter, and then they are best left out.
    for axes in sorted({width, min(count, width), min(4 * count, width)}, reverse=True):
        moments = [Moments(table, fold, axes) for fold in table.folds]
        least = np.inf
        for ridge in ridges[:: 1 if axes == width else 3]:
            designs = [each.directions(ridge + noise, count) for each in moments]
            losses = _linear_losses(table, designs, ridge, noise)
            trials.append(Regularization(ridge, axes, losses, ridge))
            if losses.mean() > 1.5 * (least := min(least, losses.mean())) and ridge < level / 1e3:
                break
    whole = [trial for trial in trials if trial.axes == width]
    # Smoothing finds the middle of a flat stretch, where a noisy minimum could be at its edge.
    best = whole[gaussian_filter1d([t.losses.mean() for t in whole], 1.0, mode="nearest").argmin()]
    largest = next(t.ridge for t in whole if not table.clearly_less(best.losses, t.losses, 2))
    cut = min([best, *trials[len(whole) :]], key=lambda trial: trial.losses.mean())
    best = cut if table.clearly_less(cut.losses, best.losses) else best
    return best._replace(largest=largest if task.ridge is not None else min(largest, level))


def _linear_losses(table: Table, designs: list[np.ndarray], ridge: float, noise: float) -> Any:
    answers, rng = [], table.task.rng(2)
    for (kept, held), phi in zip(table.folds, designs, strict=True):
        y, targets, gram = table.scores @ phi.T, table.targets[kept], phi @ phi.T
        measured = Measured(
            y[kept], np.zeros((1, len(phi))), (ridge + noise) * gram, table.inflation(ridge)
        )
        clusters = targets if table.has_classes else np.zeros(len(kept), int)
        seen = y[held] + white_noise(rng, noise, phi, len(held))
        answers.append(MixtureDecoder.fit(measured, targets, clusters, np.inf)(seen))
    pool = np.vstack(answers)[None]
    if table.has_classes:
        pool = log_answers(np.vstack([pool, np.broadcast_to(table.shares, pool.shape)]))
    losses = fit_pool(pool, table.targets[table.held], len(table.held) // table.judged_copies)[1]
    return table.independent(losses, table.held)


def coded_logits(table: Table, directions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Filters whose differences measure all but the last of the signed `directions`."""
    m, patterns = len(directions), directions[: max(len(directions) - 1, 1)] @ table.basis.axes.T
    patterns /= np.sqrt((patterns**2).mean(1, keepdims=True))
    logits = patterns
    if m > 1:
        code = np.linalg.qr(np.column_stack([np.ones(m), rng.normal(size=(m, m - 1))]))[0]
        logits = code[:, 1:] @ patterns
    logits = np.clip(logits, -4, 4) / 2 + rng.normal(0, 0.1, logits.shape)
    return np.vstack([logits, np.full(logits.shape[1], _DISCARDED if m > 1 else 0)])


class _LinearError(Pytree):
    """The rows' covariance is rootᵀ root, and their covariance with the targets rootᵀ targets."""

    root: Array
    targets: Array
    unexplained: Any
    mean: Any
    ridge: Any
    detector: Any

    def loss(self, params: dict[str, Array], step: Array) -> Array:
        """The logarithm of the error, as a sum of squares so that float32 keeps a small one."""
        phi = transmissions(params["rows"])
        deviations = jnp.sqrt(self.detector.variance(phi @ self.mean) + 1e-6)
        stacked = jnp.vstack([self.root @ phi.T, self.ridge**0.5 * phi.T, jnp.diag(deviations)])
        targets = jnp.pad(self.targets, ((0, len(stacked) - len(self.targets)), (0, 0)))
        # The decoder is at its optimum, so its own change adds nothing to the gradient.
        q, r = jnp.linalg.qr(jax.lax.stop_gradient(stacked))
        decoder = jax.scipy.linalg.solve_triangular(r, q.T @ targets)
        return jnp.log(((targets - stacked @ decoder) ** 2).sum() + self.unexplained)


def descend_filters(
    table: Table, moments: list[Moments], starts: list[Design], workers: Workers
) -> list[Design]:
    """For each fold, the filters of least error under the linear decoder."""
    jobs = []
    for each, start in zip(moments, starts, strict=True):
        deviations = np.sqrt(each.variances + 1e-12 * table.basis.level)[:, None]
        targets = each.cross / deviations / (each.total**0.5 or 1.0)
        root = deviations * (table.basis.axes @ each.axes).T
        rest = max(1 - (targets**2).sum(), 0) + 1e-12
        error = _LinearError(root, targets, rest, table.basis.origin, start.ridge, start.detector)
        jobs.append(Job(error, {"rows": start.rows}, {"rows": _FILTER_PACE}, _FILTER_STEPS))
    ended = zip(starts, workers.descend(jobs), strict=True)
    return [start._replace(rows=params["rows"].astype(float)) for start, params in ended]
