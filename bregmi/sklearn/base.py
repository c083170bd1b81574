"""What `InformationProjection` and `InformationRegressor` share: the instrument, and its files."""

import os
import warnings
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted

from bregmi import storage
from bregmi.core import checks
from bregmi.learning.detector import Detector
from bregmi.learning.engine import learn
from bregmi.learning.priors import shifted
from bregmi.learning.readout import as_plain, from_plain
from bregmi.learning.sensor import FittedProjection
from bregmi.learning.task import Task, Variation, as_stored
from bregmi.priors import GaussianMixture
from bregmi.sklearn.files import description, restore_columns
from bregmi.sklearn.inputs import check_light, check_number, group_numbers, validate_rows

MAX_COMPONENTS = 512
MAX_OUTPUTS = 1024  # classes, or targets
_DECODERS = ("prediction", "reconstruction")


class DesignedSensor(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A few linear measurements, designed from a table. See `InformationProjection`."""

    _saved_as: ClassVar[str]
    _columns: np.ndarray | None
    # With scikit-learn's metadata routing, a pipeline passes `nuisance` on without being asked.
    __metadata_request__fit: ClassVar[dict[str, bool]] = {"nuisance": True}

    def __init__(
        self,
        n_components: int | None = None,
        *,
        channel: str = "gaussian",
        noise: float | None = None,
        photons: float | None = None,
        brightness: str | float = "known",
        dark_current: float = 0.0,
        read_noise: float = 0.0,
        drift: float = 0.0,
        tolerance: float = 0.0,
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
        self.read_noise = read_noise
        self.drift = drift
        self.tolerance = tolerance
        self.beta = beta
        self.n_mixture = n_mixture
        self.regularization = regularization
        self.method = method
        self.steps = steps
        self.random_state = random_state

    def transform(self, X: Any) -> np.ndarray:
        """Measurements without noise: XΦᵀ, or on the Poisson channel the mean counts."""
        check_is_fitted(self)
        X = validate_rows(self, X, reset=False)
        if self.channel_.has_gaussian_noise:
            return X @ self.components_.T
        check_light(X, self.sensor_.usual_total)
        light = np.maximum(self.gain_ * (X @ self.components_.T), 0)
        return light + np.asarray(self.channel_.dark_current)

    def measure(self, X: Any, random_state: Any = None) -> np.ndarray:
        """What the instrument would record for the rows `X`: `transform`, with simulated noise."""
        clean, rng = self._clean(X), check_random_state(random_state)
        if self.channel_.has_gaussian_noise:
            return rng.normal(clean, np.sqrt(float(self.channel_.noise_cov)))
        counts = rng.poisson(clean).astype(float)
        if self.channel_.has_poisson_noise:
            return counts
        return rng.normal(counts, np.asarray(self.channel_.read_noise))

    def inverse_transform(self, Y: Any) -> np.ndarray:
        """The estimate of each row, given its measurements, simulated or recorded."""
        Y = self._measurements(Y)
        return self.sensor_.rows(Y)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the fitted estimator in `bregmi.save`'s format, which holds no pickle."""
        check_is_fitted(self)
        content = self.sensor_._asdict() | description(self, self._saved_as)
        content["prior"] = self.prior_
        content["centred_means"] = getattr(self.sensor_.prior, "means", None)
        content |= {name: as_plain(content[name]) for name in _DECODERS}
        storage.save(path, content | self._about_targets(), overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` or `bregmi design` wrote."""
        content = storage.load(path, allow_rounding=True)
        try:
            if content["estimator"] != cls._saved_as:
                raise KeyError(cls._saved_as)
            content |= {name: from_plain(content.get(name)) for name in _DECODERS}
            sensor = FittedProjection(
                **{name: content[name] for name in FittedProjection._fields if name in content}
            )
            if isinstance(sensor.prior, GaussianMixture):
                sensor = sensor._replace(prior=sensor.prior.replace(means=content["centred_means"]))
            estimator = cls(**content["params"])._adopt(sensor)
            estimator._restore_targets(content)
            restore_columns(estimator, content, sensor.phi.shape[1])
        except (AttributeError, IndexError, KeyError, TypeError):
            raise ValueError(f"{path} holds something other than an {cls._saved_as}") from None
        return estimator

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.positive_only = self.channel == "poisson"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "sensor_")

    def _about_targets(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore_targets(self, content: dict[str, Any]) -> None:
        raise NotImplementedError

    def _fit(self, X: Any, targets: np.ndarray | None, groups: Any, nuisance: Any) -> Self:
        rows, n = X.shape
        m = min(8, n) if self.n_components is None else self.n_components
        if m > n:
            raise ValueError(f"n_components={m} must not exceed n_features={n}")
        if nuisance is not None:
            nuisance = validate_rows(self, nuisance, reset=False, ensure_min_samples=2)
            nuisance = as_stored("nuisance", nuisance)
        if counts_photons := self.channel == "poisson":
            check_light(X)
        settings = self.dark_current, self.read_noise**2, self.tolerance
        spread = 0.0 if isinstance(self.brightness, str) else float(self.brightness)
        task = Task(
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            X=as_stored("X", X),
            targets=targets,
            groups=None if groups is None else group_numbers(groups, rows),
            m=m,
            detector=Detector(counts_photons, self.brightness == "unknown", *map(float, settings)),
            variation=Variation(spread, float(self.drift), nuisance),
            noise=self.noise,
            photons=self.photons,
            beta=self.beta,
            ridge=None if self.regularization == "auto" else float(self.regularization),
            mixture=self.n_mixture,
            method=self.method,
            steps=self.steps,
        )
        return self._adopt(learn(task))

    def _check_options(self, nuisance: Any) -> None:
        checks.check_choice("channel", self.channel, ("gaussian", "poisson"))
        checks.check_choice("method", self.method, ("information", "pca", "random"))
        if isinstance(self.brightness, str):
            checks.check_choice("brightness", self.brightness, ("known", "unknown"))
        for name, high in ("n_components", MAX_COMPONENTS), ("n_mixture", 256), ("steps", 10**6):
            if getattr(self, name) is not None:
                checks.as_count(name, getattr(self, name), high=high)
        for name, unset in ("noise", None), ("photons", None), ("regularization", "auto"):
            if getattr(self, name) != unset:
                check_number(name, getattr(self, name), positive=unset is None)
        for name in "dark_current", "read_noise", "drift", "beta":
            check_number(name, getattr(self, name))
        for name in ["tolerance"] + ["brightness"] * (not isinstance(self.brightness, str)):
            check_number(name, getattr(self, name))
            if getattr(self, name) > 1:
                raise ValueError(f"{name} is a share, so it must be at most 1; 10% is 0.1")
        other = "gaussian" if self.channel == "poisson" else "poisson"
        given = {
            "gaussian": {
                "noise": self.noise is not None,
                "nuisance": nuisance is not None,
                "beta": self.beta != 1,
            },
            "poisson": {
                "photons": self.photons is not None,
                "dark_current": self.dark_current != 0,
                "read_noise": self.read_noise != 0,
                "tolerance": self.tolerance != 0,
                "brightness='unknown'": self.brightness == "unknown",
            },
        }
        for name in filter(given[other].get, given[other]):
            raise ValueError(f"{name} applies only with channel={other!r}")
        if self.beta != 1 and nuisance is None:
            raise ValueError("beta applies only with a nuisance, and none was given")
        # Only a warning, so that a search over `method` can hold the other options fixed.
        if self.method != "information" and self.beta != 1:
            warnings.warn(f"beta has no effect with method={self.method!r}", stacklevel=3)

    def _adopt(self, sensor: FittedProjection) -> Self:
        self.sensor_, self._n_features_out = sensor, len(sensor.phi)
        self.components_, self.channel_, self.gain_ = sensor.phi, sensor.channel, sensor.gain
        self.prior_ = sensor.prior
        if isinstance(sensor.prior, GaussianMixture):
            self.prior_ = shifted(sensor.prior, sensor.origin)
        return self

    def _clean(self, X: Any) -> np.ndarray:
        return np.asarray(self.transform(X))  # set_output can make it a DataFrame

    def _measurements(self, Y: Any) -> np.ndarray:
        check_is_fitted(self)
        Y = check_array(Y, dtype=np.float64, input_name="Y")
        if Y.shape[1] != len(self.components_):
            raise ValueError(
                f"Y must have a column for each of the {len(self.components_)} measurements, but "
                f"has {Y.shape[1]}; full rows go through transform or measure first"
            )
        if self.channel_.has_poisson_noise:
            checks.check_nonnegative("the counts Y", Y)
        return Y
