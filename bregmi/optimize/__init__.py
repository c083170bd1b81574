"""Design of measurements by gradient ascent."""

from bregmi.optimize.api import design
from bregmi.optimize.result import Design, History

__all__ = ["Design", "History", "design"]
