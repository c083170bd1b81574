"""Laws of the measurements Y given the signal X."""

from bregmi.channels.base import Channel, StandardForm, check_problem, raise_if_nan
from bregmi.channels.camera import CameraChannel
from bregmi.channels.gaussian import GaussianChannel
from bregmi.channels.likelihood import LikelihoodChannel
from bregmi.channels.poisson import PoissonChannel
from bregmi.channels.simulation import Simulation, simulate

__all__ = [
    "CameraChannel",
    "Channel",
    "GaussianChannel",
    "LikelihoodChannel",
    "PoissonChannel",
    "Simulation",
    "StandardForm",
    "check_problem",
    "raise_if_nan",
    "simulate",
]
