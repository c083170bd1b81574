"""The Bregman matrix and what follows from it (Wang et al., sections IV and V)."""

from bregmi.theory.bregman import (
    bregman_matrix,
    bregman_risk,
    conditional_mean,
    local_metric,
    precedes,
)
from bregmi.theory.duality import dual_bregman_matrix, legendre_conjugate
from bregmi.theory.generators import bregman_generator, expected_bregman
from bregmi.theory.manifold import curve_length, information_metric
from bregmi.theory.mirror import mirror_descent
from bregmi.theory.mismatch import relative_entropy

__all__ = [
    "bregman_generator",
    "bregman_matrix",
    "bregman_risk",
    "conditional_mean",
    "curve_length",
    "dual_bregman_matrix",
    "expected_bregman",
    "information_metric",
    "legendre_conjugate",
    "local_metric",
    "mirror_descent",
    "precedes",
    "relative_entropy",
]
