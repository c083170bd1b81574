"""Which few linear measurements keep the most information?"""

from bregmi import constraints
from bregmi.binary import *  # noqa: F403
from bregmi.channels import Channel, GaussianChannel, PoissonChannel, Simulation, simulate
from bregmi.core.covariance import LowRank
from bregmi.inference import *  # noqa: F403
from bregmi.inference import Posterior, mmse_matrix, posterior
from bregmi.information import Estimate, estimate, mutual_information
from bregmi.online import *  # noqa: F403
from bregmi.optimize import Design, History, design
from bregmi.priors import *  # noqa: F403
from bregmi.priors import Discrete, GaussianMixture, Prior
from bregmi.storage import *  # noqa: F403
from bregmi.theory import *  # noqa: F403

__all__ = [
    "Channel",
    "Design",
    "Discrete",
    "Estimate",
    "GaussianChannel",
    "GaussianMixture",
    "History",
    "LowRank",
    "PoissonChannel",
    "Posterior",
    "Prior",
    "Simulation",
    "constraints",
    "design",
    "estimate",
    "mmse_matrix",
    "mutual_information",
    "posterior",
    "simulate",
]
