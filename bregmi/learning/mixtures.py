"""Bayes's rule for a mixture of Gaussians that is fitted to the measurements and their targets.

Component k has the moments of one cluster of training rows, plus the instrument's noise at its own
light. With responsibilities wₖ(y), a class gets the sum of its components' wₖ, and a value gets
Σₖ wₖ(y) (t̄ₖ + C_ty C_yy⁻¹ (y − ȳₖ)). One component gives the Wiener decoder, and one for each class
with a pooled covariance gives LDA. It runs in float64, as bright counts need.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bregmi.learning.moments import class_means
from bregmi.learning.task import check_entries

_CHUNK = 2**22  # numbers held at once in decoding


class Measured(NamedTuple):
    """Rows without noise, (rows, m); each one's noise variances; and a covariance shared by all.

    `inflation` is how much a ridge in `shared` has swollen a typical variance. Classes divide it
    out, as shrinkage LDA does, so that a large ridge does not make them timid.
    """

    clean: np.ndarray
    variances: np.ndarray
    shared: np.ndarray
    inflation: float = 1.0

    @property
    def covariance(self) -> np.ndarray:
        centred = self.clean - self.clean.mean(0)
        return centred.T @ centred / len(centred) + self.noise

    @property
    def noise(self) -> np.ndarray:
        """The mean covariance of the noise, with enough added that no sum with it is singular."""
        floor = 1e-11 * self.clean.var(0) + 1e-28 * self.clean.mean(0) ** 2 + 1e-100
        return self.shared + np.diag(self.variances.mean(0) + floor)


class MixtureDecoder(NamedTuple):
    """For each component: log weight less log det, mean, whitener, target, and its slope."""

    offsets: np.ndarray
    means: np.ndarray
    whiteners: np.ndarray
    outputs: np.ndarray
    slopes: np.ndarray | None

    @classmethod
    def fit(
        cls, measured: Measured, targets: np.ndarray, clusters: np.ndarray, pooling: float
    ) -> "MixtureDecoder":
        """Each cluster's covariances lean on the pooled ones, as if by `pooling` more rows."""
        y, sizes, m = measured.clean, np.bincount(clusters), measured.clean.shape[1]
        has_classes, count = targets.ndim == 1, 1 if np.isinf(pooling) else len(sizes)
        check_entries("the decoder's covariances", count, m, m)
        joint = y if has_classes else np.hstack([y, targets])
        means = class_means(joint, clusters)
        residuals = joint - means[clusters]
        del joint  # it is as large as the table
        moments = residuals[:, :m].T @ residuals / len(y)
        variances = measured.variances.mean(0)
        noise = measured.noise - np.diag(variances)
        if count > 1:
            members = np.split(residuals[np.argsort(clusters, kind="stable")], sizes.cumsum()[:-1])
            own = np.stack([rows[:, :m].T @ rows for rows in members])
            moments = (own + pooling * moments) / (sizes + pooling)[:, None, None]
            # A cluster that is dark in one detector may still meet a stray count there.
            variances = 0.95 * class_means(measured.variances, clusters) + 0.05 * variances
        roots = np.linalg.cholesky(moments[..., :m] + noise + variances[..., None] * np.eye(m))
        whiteners = np.linalg.inv(roots).reshape(-1, m, m)
        whiteners *= measured.inflation**0.5 if has_classes else 1
        offsets = np.log(sizes) + np.log(np.diagonal(whiteners, axis1=1, axis2=2)).sum(1)
        if has_classes:
            labels = targets[np.unique(clusters, return_index=True)[1]]
            return cls(offsets, means, whiteners.mT, np.eye(targets.max() + 1)[labels], None)
        return cls(offsets, means[:, :m], whiteners.mT, means[:, m:], whiteners @ moments[..., m:])

    def __call__(self, y: np.ndarray) -> np.ndarray:
        """The probability of each class, or the posterior mean of each value."""
        size = max(_CHUNK // self.means.size, 1)
        return np.vstack(
            [self._decode(y[first : first + size]) for first in range(0, len(y), size)]
        )

    def _decode(self, y: np.ndarray) -> np.ndarray:
        z = (y - self.means[:, None]) @ self.whiteners
        weights = softmax(self.offsets - np.einsum("krm,krm->rk", z, z) / 2, 1)
        if self.slopes is None:
            return weights @ self.outputs
        weighted = (weights.T[..., None] * z).swapaxes(0, 1).reshape(len(y), -1)
        return weights @ self.outputs + weighted @ self.slopes.reshape(weighted.shape[1], -1)
