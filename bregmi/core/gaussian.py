"""The log-density of a Gaussian, real or circular, from whitened residuals."""

import math

import jax.numpy as jnp
from jax import Array


def real_coordinates(array: Array) -> int:
    """In each entry. A circular density is that of twice as many, with half the variance."""
    return 2 if jnp.iscomplexobj(array) else 1


def squared_norm(vectors: Array, axis: int) -> Array:
    return (vectors * vectors.conj()).real.sum(axis)


def log_density(white: Array, half_logdet: Array, axis: int = -1) -> Array:
    """log N(y; μ, L Lᴴ) less `log_constant`, from L⁻¹(y − μ) along `axis` and log det L."""
    return real_coordinates(white) * (-squared_norm(white, axis) / 2 - half_logdet)


def log_constant(y: Array) -> float:
    """The part of the log-density that depends only on the length and type of the vector `y`."""
    return -len(y) * (math.log(math.pi) if jnp.iscomplexobj(y) else math.log(2 * math.pi) / 2)
