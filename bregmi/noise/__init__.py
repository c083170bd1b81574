"""Noise models: laws of the measurements given their means."""

from bregmi.noise.base import NoiseModel
from bregmi.noise.camera import CameraNoise
from bregmi.noise.exponential import ExponentialFamily, GaussianNoise, PoissonNoise
from bregmi.noise.likelihood import LikelihoodNoise

__all__ = [
    "CameraNoise",
    "ExponentialFamily",
    "GaussianNoise",
    "LikelihoodNoise",
    "NoiseModel",
    "PoissonNoise",
]
