"""Laws of the signal X."""

from bregmi.priors.base import Prior
from bregmi.priors.discrete import Discrete
from bregmi.priors.gaussian_mixture import GaussianMixture
from bregmi.priors.lognormal import LogNormalMixture

__all__ = ["Discrete", "GaussianMixture", "LogNormalMixture", "Prior"]
