"""The ways to compute information, best first.

Each runs as `run(key, channel, prior, target, plan) -> Estimate`, under `jit`.
"""

from bregmi.inference.support import Method, has_finite_rates, has_gaussian_output
from bregmi.information import continuous, gu_goodman, leave_one_out
from bregmi.information.gaussian import gaussian_information
from bregmi.information.poisson import poisson_information

METHODS = (
    Method("exact", has_gaussian_output, gaussian_information),
    Method("exact", has_finite_rates, poisson_information),
    *continuous.METHODS,
    *leave_one_out.METHODS,
    *gu_goodman.METHODS,
)
