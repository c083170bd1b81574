"""Two ways to evaluate a Gaussian mixture on a chunk of draws, which arrive as (y, 1)."""

from typing import Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from bregmi.core import gaussian
from bregmi.core.factor import Factor
from bregmi.core.xla import unfused
from bregmi.estimators.labels import LabelInformation


class MixtureScores(Protocol):
    """Sums of the component scores s_k, with coefficients `c` of shape (K, draws).

    Without labels, all components count as one class.
    """

    log_likelihoods: Array

    def scores(self, c: Array) -> Array:
        """Σ c_k s_k within each class, (classes, m, draws)."""

    def cross(self, c: Array, v: Array, own: Array | float) -> Array:
        """Σ_draws c_k (−s_k, 1) (v − own s_k)ᵀ, with the `v` of k's class; (K, m + 1, m)."""


def about(means: Array, matrices: Array) -> Array:
    """The maps y -> A_k (y − μ_k), as matrices that act on (y, 1)."""
    return jnp.concatenate([matrices, -(matrices * means[:, None]).sum(-1, keepdims=True)], -1)


def _with_one(slopes: Array) -> Array:
    """`slopes` with a row that passes on the 1 of (y, 1)."""
    count, m, _ = slopes.shape
    return jnp.concatenate([slopes, jnp.broadcast_to(np.arange(m + 1) == m, (count, 1, m + 1))], 1)


class Whitened:
    """Each component by itself: right at any separation, and cheaper for few components."""

    def __init__(
        self, estimator: LabelInformation, means: Array, factor: Factor, slopes: Array, y: Array
    ) -> None:
        def each(maps: Array) -> Array:
            return (maps.reshape(-1, len(y)) @ y).reshape(len(maps), -1, y.shape[1])

        self.estimator, self.basis = estimator, each(_with_one(slopes))
        white = each(about(means, factor.whitener))
        self.log_likelihoods = gaussian.log_density(white, factor.half_logdet[:, None], 1)

    def scores(self, c: Array) -> Array:
        terms = unfused(c[:, None] * -self.basis[:, :-1])
        return (
            terms.sum(0)[None] if self.estimator.labels is None else self.estimator.by_class(terms)
        )

    def cross(self, c: Array, v: Array, own: Array | float) -> Array:
        v = v if self.estimator.labels is None else v[self.estimator.labels]
        return self.basis @ unfused(c[:, None] * (v + own * self.basis[:, :-1])).mT


class Quadratic:
    """Each sum as one matrix product over the features (y, 1) (y, 1)ᵀ."""

    def __init__(
        self, estimator: LabelInformation, means: Array, factor: Factor, slopes: Array, y: Array
    ) -> None:
        first, second = np.triu_indices(len(y))
        self.unpack = np.zeros((len(y), len(y)), int)
        self.unpack[first, second] = self.unpack[second, first] = np.arange(len(first))
        form = jnp.concatenate([slopes, -(means[..., None] * slopes).sum(1, keepdims=True)], 1)
        self.estimator, self.slopes, self.packed, self.y = (
            estimator,
            slopes,
            form[:, first, second],
            y,
        )
        self.features = unfused(y[first] * y[second])
        coefficients = self.packed * np.where(first == second, -0.5, -1).astype(y.dtype)
        self.log_likelihoods = coefficients.at[:, -1].add(-factor.half_logdet) @ self.features

    def scores(self, c: Array) -> Array:
        forms = self.estimator.as_tiles(self.packed).mT @ self.estimator.as_tiles(c)
        if self.estimator.labels is not None:
            forms = self.estimator.tiles_by_class(forms)
        return -unfused(forms[:, self.unpack[:-1]] * self.y).sum(-2)

    def cross(self, c: Array, v: Array, own: Array | float) -> Array:
        v = v if self.estimator.labels is None else v[self.estimator.tile_labels]
        outer = unfused(self.y[:, None] * v[:, None]).reshape(len(v), -1, c.shape[1])
        sums = jnp.einsum("tkd,tfd->tkf", self.estimator.as_tiles(c), outer)
        sums = sums.reshape(len(c), len(self.y), -1)
        if not isinstance(own, float) or own:
            sums += own * ((c @ self.features.T)[:, self.unpack] @ self.slopes.mT)
        return _with_one(self.slopes) @ sums
