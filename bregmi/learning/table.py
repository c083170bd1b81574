"""The training rows in the forms that the search needs."""

from typing import Any, NamedTuple

import numpy as np

from bregmi.learning.detector import Detector
from bregmi.learning.feature_basis import FeatureBasis, is_truncated
from bregmi.learning.rows import Fold, with_copies
from bregmi.learning.task import Task, dense

# Further axes of a reconstruction are decoded linearly. Each costs a network output.
_RECONSTRUCTED_AXES = 128


class Table(NamedTuple):
    """Each of the `varied` rows, with its target.

    Attributes:
        x: what Φ multiplies: the light of each feature, or on the Gaussian channel the scores.
        leading: the first scores of the row before it was varied.
        targets: classes, or centred values; without labels they are `leading`.
        noise: the variance that a Gaussian instrument adds in each direction of `x`.
    """

    task: Task
    basis: FeatureBasis
    x: np.ndarray
    scores: np.ndarray
    leading: np.ndarray
    targets: np.ndarray
    folds: list[Fold]
    noise: float

    @classmethod
    def of(
        cls,
        task: Task,
        seen: Any,
        scale: np.ndarray,
        folds: list[Fold],
        rows_of_phi: np.ndarray | None,
    ) -> "Table":
        """From the rows as they are `seen` by the sensor. The axes span any `rows_of_phi`."""
        rows, copies = task.X.shape[0], seen.shape[0] // task.X.shape[0]
        needed = [] if rows_of_phi is None else [rows_of_phi]
        if task.targets is not None and is_truncated(task.X):
            # The axes then depend on the targets, so only the first fold's rows are unseen.
            folds, kept = folds[:1], folds[0].kept
            needed.append((task.X[kept].T @ as_columns(task.targets[kept])).T / scale)
        basis = FeatureBasis.of(task, seen, scale, needed)
        scores = basis.scores(seen)
        leading = (scores if seen is task.X else basis.scores(task.X))[:, :_RECONSTRUCTED_AXES]
        again = np.tile(np.arange(rows), copies)
        leading = (leading - leading.mean(0))[again]
        targets = leading if task.targets is None else task.targets[again]
        x = dense(seen) if task.detector.counts_photons else scores
        folds = [with_copies(fold, rows, copies) for fold in folds]
        noise = (task.noise or 0.0) / scale[0] ** 2
        return cls(task, basis, x, scores, leading, targets, folds, noise)

    @property
    def detector(self) -> Detector:
        return self.task.detector

    @property
    def has_classes(self) -> bool:
        return self.targets.ndim == 1

    @property
    def whole(self) -> Fold:
        """Every row kept, for the final fit."""
        return Fold(np.arange(len(self.x)), np.arange(0))

    @property
    def shares(self) -> np.ndarray:
        """Of the classes."""
        return np.bincount(self.targets) / len(self.targets)

    @property
    def held(self) -> np.ndarray:
        return np.concatenate([fold.held for fold in self.folds])

    @property
    def judged_copies(self) -> int:
        """How often each held-out row is among the `held`."""
        return int(self.held.max()) // self.task.X.shape[0] + 1

    @property
    def copies(self) -> int:
        return len(self.x) // self.task.X.shape[0]

    def inflation(self, ridge: float) -> float:
        return 1 + ridge / (self.basis.level + self.equivalent_noise)

    def independent(self, losses: np.ndarray, held: np.ndarray) -> np.ndarray:
        """The `losses` of the rows `held`, as one term for each row or group, with their mean."""
        units, groups = held % self.task.X.shape[0], self.task.groups
        units = np.unique(units if groups is None else groups[units], return_inverse=True)[1]
        return np.bincount(units, losses) * (units.max() + 1) / len(losses)

    def clearly_less(self, losses: np.ndarray, others: np.ndarray, errors: float = 0.5) -> bool:
        """Whether `independent` losses are lower than `others` by so many standard `errors`.

        A gain in Brier's score must also be worth a quarter of one mistake, as it may be nearly 0.
        """
        gain = others - losses
        least = 0.5 / len(gain) if self.has_classes else 1e-3 * others.mean()
        return gain.mean() > errors * gain.std() / len(gain) ** 0.5 + least

    @property
    def equivalent_noise(self) -> float:
        """The white noise in the rows that would harm a design as much as the instrument's.

        Behind a filter (1 + a)/m with |aⱼ| = 1, the signal a · x is read with m² times the
        detector's variance, and white noise would give it n times its own.
        """
        m, n = self.task.m, self.x.shape[1]
        share = np.array([self.basis.origin.sum() / m])
        return self.noise + float(self.detector.variance(share)[0]) * m**2 / n


def as_columns(targets: np.ndarray) -> np.ndarray:
    """Centred values, or class indicators of unit size, whose regression is LDA."""
    if targets.ndim == 1:
        shares = np.bincount(targets) / len(targets)
        targets = (targets[:, None] == np.arange(len(shares))) / np.sqrt(shares + 1e-12)
    return targets - targets.mean(0)
