"""`InformationRegressor`: a sensor for concentrations, or any other continuous targets."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags, check_array

from bregmi.core import checks
from bregmi.sklearn.base import MAX_OUTPUTS, DesignedSensor
from bregmi.sklearn.inputs import all_or_nothing, validate_rows

__all__ = ["InformationRegressor"]


class InformationRegressor(RegressorMixin, DesignedSensor):
    """A few linear measurements from which one or several values are predicted with least error.

    It has the options and attributes of `InformationProjection`. Each target counts equally,
    whatever its unit.
    """

    _saved_as = "InformationRegressor"

    @all_or_nothing
    def fit(self, X: Any, y: Any, *, groups: Any = None, nuisance: Any = None) -> Self:
        """Design for the values `y`, (rows,) or (rows, targets), as `InformationProjection.fit`."""
        self._check_options(nuisance)
        X, y = validate_rows(self, X, y, ensure_min_samples=2, multi_output=True, y_numeric=True)
        y = check_array(y, ensure_2d=False, dtype=float, input_name="y")
        targets = y.reshape(len(y), -1)
        checks.as_count("the number of targets", targets.shape[1], high=MAX_OUTPUTS)
        self._fit(X, targets, groups, nuisance)
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """`predict_measured`, from the noiseless measurements of full rows."""
        return self.predict_measured(self._clean(X), return_std)

    def predict_measured(self, Y: Any, return_std: bool = False) -> Any:
        """The values, given measurements (rows, m), and with `return_std` their deviations.

        On held-out rows, 95% of the true values were within 1.96 of those deviations.
        """
        Y = self._measurements(Y)
        assert self.sensor_.prediction is not None
        answers = self.sensor_.prediction.values(self.sensor_.centred(Y))
        values, deviations = (np.reshape(each, (len(Y), *self._target_shape)) for each in answers)
        return (values, deviations) if return_std else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _about_targets(self) -> dict[str, Any]:
        return {"target_shape": self._target_shape}

    def _restore_targets(self, content: dict[str, Any]) -> None:
        self._target_shape = content["target_shape"]
