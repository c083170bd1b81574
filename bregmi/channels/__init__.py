"""Laws of the measurements Y given the signal X."""

from bregmi.channels.base import Channel, check_problem
from bregmi.channels.gaussian import GaussianChannel
from bregmi.channels.poisson import PoissonChannel
from bregmi.channels.simulation import Simulation, simulate

__all__ = [
    "Channel",
    "GaussianChannel",
    "PoissonChannel",
    "Simulation",
    "check_problem",
    "simulate",
]
