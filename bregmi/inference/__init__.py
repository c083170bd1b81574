"""Posteriors, and the m-dimensional models they share with information."""

from bregmi.inference.conditioning import Posterior, posterior
from bregmi.inference.mmse import mmse_matrix

__all__ = ["Posterior", "mmse_matrix", "posterior"]
