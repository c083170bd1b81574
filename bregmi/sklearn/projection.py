"""`InformationProjection`: from a table of rows to a designed sensor and its decoder."""

import numbers
import os
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import (
    Tags,
    check_array,
    check_consistent_length,
    check_random_state,
    gen_batches,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from bregmi import storage
from bregmi.core import checks
from bregmi.priors import GaussianMixture
from bregmi.priors.tables import as_table
from bregmi.sklearn.gaussian_sensor import class_sensor, model_sensor, shifted
from bregmi.sklearn.poisson_sensor import photon_sensor
from bregmi.sklearn.sensor import FittedProjection, Task, as_stored

__all__ = ["InformationProjection"]

MAX_CLASSES = 1024
MAX_COMPONENTS = 512
_ROWS: dict[str, Any] = {"accept_sparse": "csr", "dtype": np.float64}


class InformationProjection(
    ClassNamePrefixFeaturesOutMixin, ClassifierMixin, TransformerMixin, BaseEstimator
):
    """A few linear measurements that keep the most information about the class, or the signal.

    Only `measure` simulates noise; every other method is deterministic.

    Args:
        n_components: m, the number of measurements; by default 8, or every feature if fewer.
        channel: "gaussian", or "poisson" for counts of photons behind filters.
        noise: Gaussian only. The variance that the instrument adds to each measurement, in the
            units of X squared, with orthonormal rows. None is an instrument with next to none.
        photons: Poisson only. The mean number that reach the filters from one row. None means
            that X already holds mean counts.
        brightness: Poisson only. "known" takes each row's total as part of its signal; with
            "unknown" only the row's shape counts, and it may arrive at any brightness.
        dark_current: Poisson only. The mean count of a detector in the dark.
        beta: Gaussian only. The weight of I(N;Y), where `fit` is given a nuisance.
        n_mixture: Gaussian only. The most Gaussians for each class (4), or without labels (10).
        regularization: Gaussian only. A variance added to each feature, as a share of the data's
            own. "auto" chooses it on held-out training rows.
        method: "information", or "pca" or "random" for those baselines with the same decoder.
        steps: of each ascent. A labelled Gaussian design makes many of 12; others make one.

    Attributes:
        components_: Φ, (m, n).
        channel_: the bregmi channel with that Φ.
        prior_: the bregmi prior of `gain_` · X, whose classes are the indices of `classes_`.
        gain_: photons for each unit of X; 1 on the Gaussian channel.
        classes_: the labels, or None if there were none.
    """

    # With scikit-learn's metadata routing, a pipeline passes `nuisance` on without being asked.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"nuisance": True}

    def __init__(
        self,
        n_components: int | None = None,
        *,
        channel: str = "gaussian",
        noise: float | None = None,
        photons: float | None = None,
        brightness: str = "known",
        dark_current: float = 0.0,
        beta: float = 1.0,
        n_mixture: int | None = None,
        regularization: float | str = "auto",
        method: str = "information",
        steps: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.channel = channel
        self.noise = noise
        self.photons = photons
        self.brightness = brightness
        self.dark_current = dark_current
        self.beta = beta
        self.n_mixture = n_mixture
        self.regularization = regularization
        self.method = method
        self.steps = steps
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None, *, nuisance: Any = None) -> Self:
        """Design for the classes `y` of the rows `X`, or without `y` for the rows themselves.

        Args:
            nuisance: Gaussian only. Rows of an interference that adds to the signal, and about
                which the measurements should say as little as possible. In a `Pipeline`, pass
                `transform_input=["nuisance"]` to send them through the earlier steps.
        """
        self._check_options(nuisance)
        labels = classes = None
        if y is None:
            X = validate_data(self, X, ensure_min_samples=2, **_ROWS)
        else:
            X, y = validate_data(self, X, y, ensure_min_samples=2, **_ROWS)
            check_classification_targets(y)
            labels, classes = np.unique(y, return_inverse=True)
            if not 2 <= len(labels) <= MAX_CLASSES:
                found = "one class" if len(labels) == 1 else f"{len(labels):,}"
                raise ValueError(f"y must hold from 2 to {MAX_CLASSES:,} classes, but has {found}")
        n = X.shape[1]
        m = min(8, n) if self.n_components is None else self.n_components
        if m > n:
            raise ValueError(f"n_components={m} must not exceed n_features={n}")
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        task = Task(seed, as_stored("X", X), classes, m, self.method, self.steps)
        if nuisance is not None:
            nuisance = validate_data(self, nuisance, reset=False, ensure_min_samples=2, **_ROWS)
            nuisance = as_stored("nuisance", nuisance)
        return self._adopt(self._design(task, nuisance), labels)

    def transform(self, X: Any) -> np.ndarray:
        """Measurements without noise: XΦᵀ, or on the Poisson channel the mean counts."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, **_ROWS)
        if not self.channel_.has_poisson_noise:
            return X @ self.components_.T
        check_non_negative(X, "a Poisson channel")
        return self.gain_ * (X @ self.components_.T) + np.asarray(self.channel_.dark_current)

    def measure(self, X: Any, random_state: Any = None) -> np.ndarray:
        """What the instrument would record for the rows `X`: `transform`, with simulated noise."""
        clean, rng = self._clean(X), check_random_state(random_state)
        if self.channel_.has_gaussian_noise:
            return rng.normal(clean, np.sqrt(float(self.channel_.noise_cov)))
        return rng.poisson(clean).astype(float)

    def inverse_transform(self, Y: Any) -> np.ndarray:
        """The posterior mean of each row, given its measurements, simulated or recorded."""
        return self._infer(Y, "mean") / self.gain_ + self.sensor_.origin

    def predict_proba_measured(self, Y: Any) -> np.ndarray:
        """The probability of each of `classes_`, given measurements (rows, m)."""
        check_is_fitted(self)
        if self.classes_ is None:
            raise ValueError("classes can be predicted only after a fit with labels y")
        probs = self._infer(Y, "class_probs")
        return probs / probs.sum(1, keepdims=True)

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
        Y, X = self._clean(X), check_array(X, **_ROWS)
        weights = np.ones(len(Y)) if sample_weight is None else np.asarray(sample_weight, float)
        check_consistent_length(Y, weights)
        mean, missed, total = weights @ X / weights.sum(), 0.0, 0.0
        for block in gen_batches(len(Y), 1024):  # so that sparse rows are never dense at once
            rows = as_table(X[block])
            missed += weights[block] @ ((self.inverse_transform(Y[block]) - rows) ** 2).sum(1)
            total += weights[block] @ ((mean - rows) ** 2).sum(1)
        return float(1 - missed / total if total else not missed)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the fitted estimator in `bregmi.save`'s format, which holds no pickle."""
        check_is_fitted(self)
        params = self.get_params()
        if not isinstance(self.random_state, numbers.Integral):
            params["random_state"] = None
        content = self.sensor_._asdict() | {
            "estimator": "InformationProjection",
            "params": params,
            "prior": self.prior_,
            "centred_means": getattr(self.sensor_.prior, "means", None),
            "classes": self.classes_,
            "features": getattr(self, "feature_names_in_", None),
        }
        storage.save(path, content, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` or `bregmi design` wrote."""
        content = storage.load(path, allow_rounding=True)
        try:
            sensor = FittedProjection(
                **{name: content[name] for name in FittedProjection._fields if name in content}
            )
            if isinstance(sensor.prior, GaussianMixture):
                sensor = sensor._replace(prior=sensor.prior.replace(means=content["centred_means"]))
            estimator = cls(**content["params"])._adopt(sensor, content["classes"])
            estimator.n_features_in_ = sensor.phi.shape[1]
            if content["features"] is not None:
                estimator.feature_names_in_ = content["features"]
        except (AttributeError, IndexError, KeyError, TypeError):
            raise ValueError(
                f"{path} holds something other than an InformationProjection"
            ) from None
        return estimator

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        tags.input_tags.sparse = True
        tags.input_tags.positive_only = self.channel == "poisson"
        return tags

    def _check_options(self, nuisance: Any) -> None:
        checks.check_choice("channel", self.channel, ("gaussian", "poisson"))
        checks.check_choice("brightness", self.brightness, ("known", "unknown"))
        checks.check_choice("method", self.method, ("information", "pca", "random"))
        for name, high in ("n_components", MAX_COMPONENTS), ("n_mixture", 256), ("steps", 10**6):
            if getattr(self, name) is not None:
                checks.as_count(name, getattr(self, name), high=high)
        for name, unset in ("noise", None), ("photons", None), ("regularization", "auto"):
            if getattr(self, name) != unset:
                _check_number(name, getattr(self, name), positive=unset is None)
        _check_number("dark_current", self.dark_current)
        _check_number("beta", self.beta)
        other = "gaussian" if self.channel == "poisson" else "poisson"
        given = {
            "gaussian": {
                "noise": self.noise is not None,
                "nuisance": nuisance is not None,
                "beta": self.beta != 1,
                "n_mixture": self.n_mixture is not None,
                "regularization": self.regularization != "auto",
            },
            "poisson": {
                "photons": self.photons is not None,
                "dark_current": self.dark_current != 0,
                "brightness": self.brightness != "known",
            },
        }
        for name in filter(given[other].get, given[other]):
            raise ValueError(f"{name} applies only with channel={other!r}")
        if self.beta != 1 and nuisance is None:
            raise ValueError("beta applies only with a nuisance, and none was given")
        # Only a warning, so that a search over `method` can hold the other options fixed.
        for name, default in ("steps", None), ("beta", 1):
            if self.method != "information" and getattr(self, name) != default:
                warnings.warn(f"{name} has no effect with method={self.method!r}", stacklevel=3)

    def _design(self, task: Task, nuisance: Any) -> FittedProjection:
        if self.channel == "poisson":
            check_non_negative(task.X, "a Poisson channel")
            return photon_sensor(task, self.photons, self.dark_current, self.brightness == "known")
        ridge = None if self.regularization == "auto" else float(self.regularization)
        mixture = self.n_mixture or (10 if task.classes is None else 4)
        if task.classes is not None and nuisance is None:
            return class_sensor(task, self.noise, ridge, mixture)
        return model_sensor(task, self.noise, ridge, mixture, nuisance, self.beta)

    def _adopt(self, sensor: FittedProjection, labels: np.ndarray | None) -> Self:
        self.sensor_, self.classes_, self._n_features_out = sensor, labels, len(sensor.phi)
        self.components_, self.channel_, self.gain_ = sensor.phi, sensor.channel, sensor.gain
        self.prior_ = sensor.prior
        if isinstance(sensor.prior, GaussianMixture):
            self.prior_ = shifted(sensor.prior, sensor.origin)
        return self

    def _clean(self, X: Any) -> np.ndarray:
        return np.asarray(self.transform(X))  # set_output can make it a DataFrame

    def _infer(self, Y: Any, statistic: str) -> np.ndarray:
        check_is_fitted(self)
        Y = check_array(Y, dtype=np.float64, input_name="Y")
        if Y.shape[1] != len(self.components_):
            raise ValueError(
                f"Y must have a column for each of the {len(self.components_)} measurements, but "
                f"has {Y.shape[1]}; full rows go through transform or measure first"
            )
        if self.channel_.has_poisson_noise:
            checks.check_nonnegative("the counts Y", Y)
        return self.sensor_.infer(Y, statistic)


def _check_number(name: str, value: Any, positive: bool = False) -> None:
    number = float(value) if isinstance(value, numbers.Real) else np.nan
    if not 0 <= number < np.inf or (positive and not number):
        rule = "above 0" if positive else "that is not negative"
        raise ValueError(f"{name} must be a finite number {rule}, but it is {value!r}")
