"""The coordinates in which a Gaussian design is made, and the way back to the user's features.

Rows are centred and scaled. Wide ones, which alone may be sparse, are also cut down to a few
hundred directions, so that nothing of size rows × features or features × features is formed.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
from scipy import sparse
from scipy.sparse.linalg import aslinearoperator

from bregmi.core.covariance import LowRank
from bregmi.core.pytree import unchecked_replace
from bregmi.optimize.moments import (
    class_means,
    held_out_rows,
    principal_axes,
    with_discriminants,
)
from bregmi.priors import GaussianMixture
from bregmi.priors.tables import usable_scale
from bregmi.sklearn.sensor import NARROW, Task, check_entries

_AXES = 224
_SPARE_RANK = 16  # of low-rank covariances, beyond what is measured
_SPREADS = (1e-15, 1e15)  # float32 must hold their squares
_SAMPLED_ROWS = 2048
_GROSS = 20


def typical_rows(X: Any, classes: np.ndarray | None = None) -> np.ndarray:
    """The indices of all but gross outliers, any one of which would swamp every covariance.

    Those lie `_GROSS` times further out than all rows but a hundredth, or but three. If they are
    most of a class, they are what it looks like.
    """
    rows = X.shape[0]
    if sparse.issparse(X):
        distances = X.power(2).sum(1)
    else:
        sample = X[:: -(-rows // 256)]
        centre = np.median(sample, axis=0)
        gaps = np.sort(np.abs(sample - centre), axis=0)
        # A feature's unit is a large one of its deviations, among those that are not zero.
        units = gaps[-2 - np.count_nonzero(gaps, axis=0) // 10, np.arange(X.shape[1])]
        scaled = (X - centre) / np.where(units > 0, units, np.inf)
        distances = np.einsum("ij,ij->i", scaled, scaled)
    usual = np.sort(distances)[-1 - max(rows // 100, min(3, rows // 5))]
    gross = distances > _GROSS**2 * (usual or np.inf)
    if classes is not None:
        gross &= (2 * np.bincount(classes, gross) <= np.bincount(classes))[classes]
    return np.flatnonzero(~gross)


def variances(X: Any) -> np.ndarray:
    return X.power(2).mean(0) - X.mean(0) ** 2 if sparse.issparse(X) else X.var(0)


def ranges(X: Any) -> np.ndarray:
    """Each feature's range, short of a few stray entries."""
    if sparse.issparse(X):
        return usable_scale((X.max(0) - X.min(0)).toarray().ravel())
    whole, sample = np.ptp(X, axis=0), X[:: -(-len(X) // _SAMPLED_ROWS)]
    inner = np.ptp(np.quantile(sample, [0.005, 0.995], axis=0), axis=0)
    return usable_scale(np.where((inner > 0) & (10 * inner < whole), inner, whole))


class FeatureBasis(NamedTuple):
    """Each feature's unit, and for wide rows the orthonormal directions that are kept."""

    scale: np.ndarray
    basis: np.ndarray | None = None

    @classmethod
    def of(cls, task: Task, scale: np.ndarray, nuisance: Any = None) -> "FeatureBasis":
        """A frame that holds the main axes of signal and nuisance, and the classes' means."""
        if not _SPREADS[0] <= scale.min() <= scale.max() <= _SPREADS[1]:
            raise ValueError(
                f"the features of X must vary by between {_SPREADS[0]:g} and {_SPREADS[1]:g}, but "
                f"they vary by {scale.min():.3g} to {scale.max():.3g}; use other units"
            )
        frame = cls(scale)
        if len(scale) <= NARROW:
            return frame
        check_entries("the principal axes", len(scale), max(task.m, _AXES))
        parts = [
            principal_axes(task.seed, frame._centred(X), max(task.m, min(X.shape[0], _AXES)))
            for X in (task.X, nuisance)
            if X is not None
        ]
        if task.method == "random":
            parts.append(task.random_rows().T)
        basis = scipy.linalg.qr(np.hstack(parts), mode="economic")[0] if parts[1:] else parts[0]
        if task.classes is not None and len(task.classes) > _AXES:
            first = held_out_rows(len(task.classes))
            means = class_means(task.X[first:], task.classes[first:]) - task.X[first:].mean(0)
            basis = with_discriminants(basis, means / scale)
        return cls(scale, basis)

    def coordinates(self, X: Any) -> np.ndarray:
        """The rows `X` about their own mean."""
        return self._centred(X) if self.basis is None else self._centred(X) @ self.basis

    def rows_inside(self, phi: np.ndarray) -> np.ndarray:
        return phi if self.basis is None else phi @ self.basis

    def rows_outside(self, phi: np.ndarray) -> np.ndarray:
        """Rows that measure the scaled features as `phi` measures the coordinates."""
        return phi if self.basis is None else phi @ self.basis.T

    def check_room(self, components: int, m: int) -> None:
        if self.basis is not None:
            check_entries("the prior's covariances", components, len(self.scale), m + _SPARE_RANK)

    def prior_outside(self, prior: GaussianMixture, phi: np.ndarray) -> GaussianMixture:
        """The prior of the centred features. What `phi` sees of the coordinates is kept exactly."""
        means, covs = jax.device_get((prior.means, prior.covs))
        scale = self.scale.astype(means.dtype)
        if self.basis is not None:
            if not isinstance(covs, LowRank):
                sizes, axes = np.linalg.eigh(covs)
                roots = (axes * np.sqrt(sizes - sizes[:, :1])[:, None]).mT
                covs = low_rank(roots, sizes[:, 0].clip(0), phi, np.eye(phi.shape[1]))
            basis = self.basis.astype(means.dtype)
            means, covs = means @ basis.T, LowRank(basis @ np.asarray(covs.factors), covs.diagonal)
        if isinstance(covs, LowRank):
            factors, diagonal = jax.device_get((covs.factors, covs.diagonal))
            covs = LowRank(factors * scale[:, None], np.outer(diagonal, scale**2))
        else:
            covs = covs * np.outer(scale, scale)
        return unchecked_replace(prior, **jax.device_put({"means": means * scale, "covs": covs}))

    def _centred(self, X: Any) -> Any:
        if not sparse.issparse(X):
            return (X - X.mean(0)) / self.scale
        X = X @ sparse.diags_array(1 / self.scale)
        ones, mean = np.ones((X.shape[0], 1)), X.mean(0)[None]
        return aslinearoperator(X) - aslinearoperator(ones) @ aslinearoperator(mean)


def low_rank(roots: Any, ridges: np.ndarray, phi: np.ndarray, axes: np.ndarray) -> LowRank:
    """The covariances rootᵀ root + ridge, exact along `phi` and the first few columns of `axes`."""
    probes = np.hstack([phi.T, axes[:, :_SPARE_RANK]])
    factors = np.zeros((len(roots), *probes.shape))
    for factor, root in zip(factors, roots, strict=True):
        seen = np.linalg.qr(root @ probes)[0]
        factor[:, : seen.shape[1]] = root.T @ seen
    return LowRank(factors, ridges)
