"""Mutual information and its closed-form gradients."""

from bregmi.information.api import estimate, mutual_information
from bregmi.information.result import Estimate

__all__ = ["Estimate", "estimate", "mutual_information"]
