"""The calls that users make, and the table that picks a conditioner and an estimator for them."""

from bregmi.estimators.result import Estimate
from bregmi.inference.information import estimate, mutual_information
from bregmi.inference.mmse import mmse_matrix
from bregmi.inference.posteriors import Posterior, posterior
from bregmi.inference.variational import variational_information

__all__ = [
    "Estimate",
    "Posterior",
    "estimate",
    "mmse_matrix",
    "mutual_information",
    "posterior",
    "variational_information",
]
