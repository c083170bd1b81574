"""The ways to compute information, best first.

Each runs as `run(key, channel, prior, target, plan) -> Estimate`, under `jit`.
"""

from bregmi.estimators import gu_goodman, leave_one_out, sampled
from bregmi.estimators.gaussian import gaussian_information
from bregmi.estimators.poisson import poisson_information
from bregmi.inference.support import Method, has_finite_rates, has_gaussian_output

METHODS = (
    Method("exact", has_gaussian_output, gaussian_information),
    Method("exact", has_finite_rates, poisson_information),
    *sampled.METHODS,
    *leave_one_out.METHODS,
    *gu_goodman.METHODS,
)
