"""What the file of every estimator holds, beside its own fitted arrays."""

import numbers
from typing import Any


def description(estimator: Any, name: str) -> dict[str, Any]:
    """Its `name`, options and columns. A generator for `random_state` is not kept."""
    params = estimator.get_params()
    if not isinstance(estimator.random_state, numbers.Integral):
        params["random_state"] = None
    features = getattr(estimator, "feature_names_in_", None)
    return {
        "estimator": name,
        "params": params,
        "features": features,
        "columns": estimator._columns,
    }


def restore_columns(estimator: Any, content: dict[str, Any], count: int) -> None:
    estimator.n_features_in_, estimator._columns = count, content.get("columns")
    if content["features"] is not None:
        estimator.feature_names_in_ = content["features"]
