"""`InformationProjection`: from a table of rows to a designed sensor and its decoder."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags, check_array, check_consistent_length, gen_batches
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from bregmi.priors.tables import as_table
from bregmi.sklearn.base import MAX_OUTPUTS, DesignedSensor
from bregmi.sklearn.inputs import all_or_nothing, validate_rows

__all__ = ["InformationProjection"]


class InformationProjection(ClassifierMixin, DesignedSensor):
    """A few linear measurements that keep the most information about the class, or the signal.

    Only `measure` simulates noise; every other method is deterministic.

    Args:
        n_components: m, the number of measurements; by default 8, or every feature if fewer.
        channel: "gaussian", or "poisson" for counts of photons behind filters.
        noise: Gaussian only. The variance that the instrument adds to each measurement, in the
            units of X squared, with orthonormal rows. None is an instrument with next to none.
        photons: Poisson only. The mean number that reach the filters from one row. None means
            that X already holds mean counts.
        brightness: "known" takes each row's total as part of its signal. A number is the relative
            standard deviation of a source that flickers. With "unknown" (Poisson only), just the
            row's shape counts, and it may arrive at any brightness.
        dark_current: Poisson only. The mean count of a detector in the dark.
        read_noise: Poisson only. The standard deviation that reading a detector adds, in counts.
        drift: the standard deviation of a shift of each row along its features, in features.
        tolerance: Poisson only. The relative standard deviation of each filter's transmission.
        beta: Gaussian only. The weight of I(N;Y), where `fit` is given a nuisance.
        n_mixture: the most Gaussians for each class (4), or without classes (32).
        regularization: a variance added to each feature, as a share of the data's own. "auto"
            chooses it on held-out training rows.
        method: "information", or "pca" or "random" for those baselines with the same decoder.
        steps: of the last and longest ascent; by default from 600 to 6,000, by the number of rows.

    Attributes:
        components_: Φ, (m, n).
        channel_: the bregmi channel with that Φ.
        prior_: the bregmi prior of `gain_` · X, whose classes are the indices of `classes_`.
        gain_: photons for each unit of X; 1 on the Gaussian channel.
        classes_: the labels, or None if there were none.
    """

    _saved_as = "InformationProjection"

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, *, groups: Any = None, nuisance: Any = None) -> Self:
        """Design for the classes `y` of the rows `X`, or without `y` for the rows themselves.

        Args:
            groups: a label for each row, such as its specimen. Rows that share one are held out
                together or not at all, so that replicates do not flatter a choice.
            nuisance: Gaussian only. Rows of an interference that adds to the signal, and about
                which the measurements should say as little as possible. In a `Pipeline`, pass
                `transform_input=["nuisance"]` to send them through the earlier steps.
        """
        self._check_options(nuisance)
        labels = classes = None
        if y is None:
            X = validate_rows(self, X, ensure_min_samples=2)
        else:
            X, y = validate_rows(self, X, y, ensure_min_samples=2)
            if y.dtype.kind == "f" and (y != np.rint(y)).any():
                raise ValueError(
                    "Unknown label type: y is continuous. Use InformationRegressor for values"
                )
            check_classification_targets(y)
            labels, classes = np.unique(y, return_inverse=True)
            if not 2 <= len(labels) <= MAX_OUTPUTS:
                found = "one class" if len(labels) == 1 else f"{len(labels):,}"
                raise ValueError(f"y must hold from 2 to {MAX_OUTPUTS:,} classes, but has {found}")
        self._fit(X, classes, groups, nuisance)
        self.classes_ = labels
        return self

    def predict_proba_measured(self, Y: Any) -> np.ndarray:
        """The probability of each of `classes_`, given measurements (rows, m)."""
        check_is_fitted(self)
        if self.classes_ is None:
            raise ValueError("classes can be predicted only after a fit with labels y")
        return self.sensor_.probabilities(self._measurements(Y))

    def predict_measured(self, Y: Any) -> np.ndarray:
        """The most probable class, given measurements (rows, m)."""
        best = self.predict_proba_measured(Y).argmax(1)
        assert self.classes_ is not None
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, from the noiseless measurements of full rows."""
        return self.predict_proba_measured(self._clean(X))

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class, from the noiseless measurements of full rows."""
        return self.predict_measured(self._clean(X))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Accuracy; without labels, the share of variance that the reconstruction explains."""
        check_is_fitted(self)
        if y is not None and self.classes_ is not None:
            return super().score(X, y, sample_weight)
        Y, X = self._clean(X), check_array(X, accept_sparse="csr", dtype=float)
        weights = np.ones(len(Y)) if sample_weight is None else np.asarray(sample_weight, float)
        check_consistent_length(Y, weights)
        mean, missed, total = weights @ X / weights.sum(), 0.0, 0.0
        for block in gen_batches(len(Y), 1024):  # so that sparse rows are never dense at once
            rows = as_table(X[block])
            missed += weights[block] @ ((self.inverse_transform(Y[block]) - rows) ** 2).sum(1)
            total += weights[block] @ ((mean - rows) ** 2).sum(1)
        return float(1 - missed / total if total else not missed)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags

    def _about_targets(self) -> dict[str, Any]:
        return {"classes": self.classes_}

    def _restore_targets(self, content: dict[str, Any]) -> None:
        self.classes_ = content["classes"]
