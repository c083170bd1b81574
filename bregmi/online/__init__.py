"""Online design: each measurement is chosen in the light of those before it."""

from bregmi.online.experiment import Experiment
from bregmi.online.simulation import OnlineSimulation, simulate_online

__all__ = ["Experiment", "OnlineSimulation", "simulate_online"]
