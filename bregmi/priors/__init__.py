"""Laws of the signal X."""

from bregmi.priors.base import Prior
from bregmi.priors.conversion import to_numpyro
from bregmi.priors.discrete import Discrete
from bregmi.priors.gaussian_mixture import GaussianMixture
from bregmi.priors.lognormal import LogNormalMixture
from bregmi.priors.mixture import Mixture
from bregmi.priors.topics import GammaTopics

__all__ = [
    "Discrete",
    "GammaTopics",
    "GaussianMixture",
    "LogNormalMixture",
    "Mixture",
    "Prior",
    "to_numpyro",
]
