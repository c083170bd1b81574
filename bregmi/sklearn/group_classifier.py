"""Classes from the counts of keyword groups."""

import warnings
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

# The factors on the evidence that calibration tries, 13% apart.
_LOG_SHARPNESS = np.linspace(-5, 1, 49)
# Sets the regularisation, whose own option has different names across scikit-learn's versions.
# More fits the training rows closer. In cross-validation on them, a tenth of this gained half a
# point on news and lost one on cells.
_ROW_WEIGHT = 0.03
_STATE = (
    "directions",
    "sharpness",
    "log_prior",
    "padding",
    "shares",
    "centre",
    "slopes",
    "intercepts",
)


class GroupClassifier:
    """Logistic regression on whitened shares of the groups, and on their total.

    It assumes nothing about independence, so a word in several groups is not counted twice.
    Given `directions` (m, k), it reads only those combinations of the shares.
    """

    def __init__(
        self, counts: np.ndarray, labels: np.ndarray, directions: np.ndarray | None = None
    ) -> None:
        self.directions = np.eye(counts.shape[1]) if directions is None else directions
        self.sharpness = 1.0
        self.fit(counts, labels)

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Self:
        """The classifier whose `vars` were `state`."""
        classifier = cls.__new__(cls)
        for name in _STATE:
            setattr(classifier, name, state[name])
        return classifier

    def fit(self, counts: np.ndarray, labels: np.ndarray) -> None:
        """Fit everything but the sharpness, which `calibrate` sets."""
        self.log_prior = np.log(np.bincount(labels) / len(labels))
        self.padding = counts.sum(1).mean() / 10 or 1.0
        self.shares = counts.sum(0) / (counts.sum() or 1.0)
        features = self._features(counts)
        self.centre = features.mean(0)
        features -= self.centre
        sizes = np.bincount(labels)[:, None]
        means = np.stack([np.bincount(labels, column) for column in features.T], 1) / sizes
        # The covariance within classes, with a little of that between them lest it be singular.
        scatter = features.T @ features - 0.99 * means.T @ (sizes * means)
        variances, axes = np.linalg.eigh(scatter / len(labels))
        whitener = axes * np.where(variances > 1e-12, np.maximum(variances, 1e-12) ** -0.5, 0)
        with warnings.catch_warnings():
            # Stopping early is harmless here: it only regularises.
            warnings.simplefilter("ignore", ConvergenceWarning)
            model = LogisticRegression(max_iter=60, tol=3e-4)
            weights = np.full(len(labels), _ROW_WEIGHT)
            model.fit((features @ whitener).astype(np.float32), labels, weights)
        # With two classes, scikit-learn keeps only the second one's scores.
        missing = len(self.log_prior) - len(model.coef_)
        self.slopes = np.pad(whitener @ model.coef_.T, ((0, 0), (missing, 0)))
        self.intercepts = np.pad(model.intercept_.astype(float), (missing, 0))

    def log_probs(self, counts: np.ndarray) -> np.ndarray:
        return log_softmax(self.log_prior + self.sharpness * self._evidence(counts), axis=1)

    def calibrate(self, counts: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Soften the probabilities on held-out rows, as groups flatter the rows that chose them.

        Returns each row's log probability under the softening that the other rows choose.
        """
        evidence, rows = self._evidence(counts), np.arange(len(labels))
        logits = (self.log_prior + value * evidence for value in np.exp(_LOG_SHARPNESS))
        scores = np.stack([log_softmax(each, axis=1)[rows, labels] for each in logits])
        totals = scores.sum(1) - _LOG_SHARPNESS**2 / 2  # a prior, for when rows are few
        self.sharpness = float(np.exp(_LOG_SHARPNESS[totals.argmax()]))
        return scores[(totals[:, None] - scores).argmax(0), rows]

    def _features(self, counts: np.ndarray) -> np.ndarray:
        totals = counts.sum(1, keepdims=True)
        excess, padded = (counts - totals * self.shares) @ self.directions, totals + self.padding
        # Evidence grows with length if words are independent, and levels off if they come in
        # bursts. Offering both lets the data choose.
        return np.hstack([excess / (totals + 30 * self.padding), excess / padded, np.log(padded)])

    def _evidence(self, counts: np.ndarray) -> np.ndarray:
        scores = (self._features(counts) - self.centre) @ self.slopes + self.intercepts
        return scores - self.log_prior
