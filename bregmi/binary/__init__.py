"""Designs of zeros and ones."""

from bregmi.binary.links import LogisticLink, Micromirrors
from bregmi.binary.result import BinaryDesign
from bregmi.binary.search import design_binary, design_masks

__all__ = ["BinaryDesign", "LogisticLink", "Micromirrors", "design_binary", "design_masks"]
