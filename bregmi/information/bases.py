"""Two ways to evaluate a Gaussian mixture on a chunk of draws, which arrive as (y, 1).

Each expresses the score of component k as s_k = −M_k b_k(y), for a basis b_k of m + 1 entries
that ends in 1. Sums over draws are taken in that basis, and M_k is applied once at the end.
"""

from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core.factor import Factor
from bregmi.core.numerics import unfused
from bregmi.information.overlap import Overlap


class Expansion(Protocol):
    """The coefficients `c` are (K, draws); vectors are (m, draws), or that for each class."""

    log_likelihoods: Array

    def score(self, c: Array) -> Array:
        """Σ_k c_k s_k."""

    def class_scores(self, c: Array, overlap: Overlap) -> Array:
        """Σ c_k s_k within each class."""

    def cross(self, c: Array, v: Array) -> Array:
        """Σ_draws c_k b_k vᵀ, (K, m + 1, m)."""

    def class_cross(self, c: Array, v: Array, overlap: Overlap) -> Array:
        """`cross`, with each component taking the vector of its class."""

    def square(self, c: Array) -> Array:
        """Σ_draws c_k b_k b_kᵀ."""


def about(means: Array, matrices: Array) -> Array:
    """The maps y -> A_k (y − μ_k), as matrices that act on (y, 1)."""
    return jnp.concatenate([matrices, -(matrices * means[:, None]).sum(-1, keepdims=True)], -1)


def whitened_slopes(factor: Factor) -> Array:
    return jnp.pad(factor.whitener.mT, ((0, 0), (0, 0), (0, 1)))


class Whitened:
    """b_k = (L_k⁻¹(y − μ_k), 1): right at any separation, and cheaper for few components."""

    def __init__(self, means: Array, factor: Factor, y: Array) -> None:
        count, m = means.shape
        last = jnp.broadcast_to(jnp.arange(m + 1) == m, (count, 1, m + 1))
        rows = jnp.concatenate([about(means, factor.whitener), last], 1)
        self.slopes = whitened_slopes(factor)
        self.basis = (rows.reshape(-1, m + 1) @ y).reshape(count, m + 1, -1)
        self.log_likelihoods = -(self.basis**2).sum(1) / 2 - factor.half_logdet[:, None]

    def _scaled(self, c: Array) -> Array:
        return unfused(c[:, None] * self.basis)

    def score(self, c: Array) -> Array:
        joined = self.slopes.transpose(1, 0, 2).reshape(self.slopes.shape[1], -1)
        return -joined @ self._scaled(c).reshape(-1, c.shape[1])

    def class_scores(self, c: Array, overlap: Overlap) -> Array:
        return -overlap.by_class(self.slopes @ self._scaled(c))

    def cross(self, c: Array, v: Array) -> Array:
        return (self._scaled(c).reshape(-1, c.shape[1]) @ v.T).reshape(len(c), -1, len(v))

    def class_cross(self, c: Array, v: Array, overlap: Overlap) -> Array:
        return self._scaled(c) @ v[overlap.labels].mT

    def square(self, c: Array) -> Array:
        return self._scaled(c) @ self.basis.mT


class Quadratic:
    """b_k = (y, 1) for all k, which makes each sum one matrix product over the features b bᵀ."""

    def __init__(self, means: Array, slopes: Array, half_logdet: Array, y: Array) -> None:
        first, second = np.triu_indices(len(y))
        self.unpack = np.zeros((len(y), len(y)), int)
        self.unpack[first, second] = self.unpack[second, first] = np.arange(len(first))
        form = jnp.concatenate([slopes, -(means[..., None] * slopes).sum(1, keepdims=True)], 1)
        self.packed, self.basis = form[:, first, second], y
        self.features = unfused(y[first] * y[second])
        coefficients = self.packed * np.where(first == second, -0.5, -1).astype(y.dtype)
        self.log_likelihoods = coefficients.at[:, -1].add(-half_logdet) @ self.features

    def _apply(self, forms: Array) -> Array:
        return -unfused(forms[..., self.unpack[:-1], :] * self.basis).sum(-2)

    def score(self, c: Array) -> Array:
        return self._apply(self.packed.T @ c)

    def class_scores(self, c: Array, overlap: Overlap) -> Array:
        masked = unfused(overlap.membership[:, None] * self.packed.T).reshape(-1, len(c))
        return self._apply((masked @ c).reshape(overlap.num_classes, -1, c.shape[1]))

    def cross(self, c: Array, v: Array) -> Array:
        outer = unfused(self.basis[:, None] * v[..., None, :, :])
        return (c @ outer.reshape(-1, c.shape[1]).T).reshape(len(c), *outer.shape[:-1])

    def class_cross(self, c: Array, v: Array, overlap: Overlap) -> Array:
        return self.cross(c, v)[jnp.arange(len(c)), overlap.labels]

    def square(self, c: Array) -> Array:
        return (c @ self.features.T)[:, self.unpack]
