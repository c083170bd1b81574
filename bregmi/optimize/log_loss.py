"""A lower bound on I(C;Y) that needs rows of data and no prior, with its gradient and its ascent.

For any classifier q, I(C;Y) ≥ H(C) + E log q(C|Y). Here Y is a training row, measured with noise,
and q is Bayes's rule for the Gaussians that clusters of those same Y form. So q has no parameters
of its own: it follows Φ, as the decoder will, and cannot learn the rows by heart.

The gradient is in closed form and in NumPy, as a whole search takes less time than compiling would.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

from bregmi.optimize.moments import within_covariance

_LEAST_DRAWS = 2000


class Loss(NamedTuple):
    """−log(q + `floor`), with q's logits multiplied by `sharpness`.

    The floor keeps hopeless rows from pulling at Φ. As both grow, the loss counts mistakes.
    """

    sharpness: float
    floor: float


class _Gaussians(NamedTuple):
    """For each cluster: its mean, the inverse second moment of (1, y), and its logit's terms."""

    means: np.ndarray
    inverses: np.ndarray
    table: np.ndarray


class Sample:
    """Rows `x` in `clusters`, whose classes are `labels`, with fixed noise for m rows of Φ.

    Few rows are repeated, so that Φ cannot adapt to that noise. Its size varies from row to row by
    a log-normal factor of spread `tail`.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        x: np.ndarray,
        clusters: np.ndarray,
        labels: np.ndarray,
        m: int,
        tail: float = 0.0,
    ) -> None:
        present, clusters = np.unique(clusters, return_inverse=True)
        self.labels, some = labels[present], slice(max(16 * x.shape[1], 4 * len(present)))
        self.within = within_covariance(x[some], clusters[some])  # it only shapes the steps
        # A cluster's covariance leans on the pooled one, as if by m + 1 more rows.
        self.pooling = ((m + 1) / (m + 1 + np.bincount(clusters)))[:, None, None]
        repeats = -(-_LEAST_DRAWS // len(x))
        clusters = np.tile(clusters, repeats)
        self.sizes = np.bincount(clusters)
        self.weights = self.sizes / len(clusters)
        # Rows lie along the last axis, so that sums over classes run over whole vectors.
        self.x = np.tile(x.T.astype(np.float32, order="C"), repeats)
        self.members = (clusters == np.arange(len(present))[:, None]).astype(np.float32)
        self.own = self.labels[:, None] == self.labels[clusters]
        self.lower = np.tri(m, dtype=bool)
        sizes = rng.lognormal(-2 * tail**2 / 3, tail, len(clusters))
        self.draws = (sizes * rng.standard_normal((m, len(clusters)))).astype(np.float32)

    def value_and_gradient(
        self, directions: np.ndarray, noise: float, loss: Loss
    ) -> tuple[float, np.ndarray]:
        """The mean loss of the Φ that spans the columns `directions`, and its gradient in them.

        Args:
            noise: the variance of each measurement, for orthonormal rows.
        """
        basis, unmix = _orthonormal(directions, noise)
        y, products = _measured(basis, self.x, self.draws)
        means, inverses, table = self._gaussians(products, loss)
        probs = _softmax(table @ products)
        right = probs * self.own
        q = right.sum(0)
        by_logits = (probs * q - right) / ((q + loss.floor) * len(q))

        by_table = loss.sharpness * (by_logits @ products.T).reshape(inverses.shape)
        by_moments = (inverses @ by_table @ inverses - by_table[:, :1, :1] * inverses) / 2
        by_pooled = self.pooling * by_moments[:, 1:, 1:]
        by_covs = self.weights[:, None, None] * by_pooled.sum(0) - by_pooled
        by_means = (by_covs @ means[:, :, None])[:, :, 0]
        by_moments[:, 1:, 1:] += by_covs
        by_moments[:, 1:, 0] -= by_means
        by_sums = (by_moments.reshape(table.shape) / self.sizes[:, None]).astype(np.float32)

        slopes = np.vstack([table, by_sums])[:, len(y) :]
        by_products = slopes.T @ np.vstack([by_logits, self.members])
        by_y = 2 * np.einsum("ijn,jn->in", by_products.reshape(-1, *y.shape), y)
        by_basis = self.x @ by_y.T
        turn = by_basis.T @ basis
        gradient = (by_basis - noise * basis @ np.where(self.lower, turn, turn.T)) @ unmix.T
        return -np.log(q + loss.floor).mean(dtype=float), gradient

    def descend(
        self, start: np.ndarray, noise: float, loss: Loss, steps: int
    ) -> tuple[float, np.ndarray]:
        """The loss and the directions after `steps` of L-BFGS, in coordinates that whiten noise."""
        root = np.linalg.cholesky(self.within + noise * np.eye(len(start)))
        whitener = scipy.linalg.solve_triangular(root, np.eye(len(root)), lower=True)

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            directions = whitener.T @ flat.reshape(start.shape)
            value, gradient = self.value_and_gradient(directions, noise, loss)
            return value, (whitener @ gradient).ravel()

        flat = np.linalg.qr(root.T @ start)[0].ravel()
        options = {"maxiter": steps, "maxfun": steps, "ftol": 1e-6}
        result = scipy.optimize.minimize(
            objective, flat, jac=True, method="L-BFGS-B", options=options
        )
        return result.fun, whitener.T @ result.x.reshape(start.shape)

    def probabilities(
        self, directions: np.ndarray, noise: float, loss: Loss, x: np.ndarray, classes: np.ndarray
    ) -> np.ndarray:
        """q of the true `classes` of other rows `x`, which get no further noise."""
        basis = _orthonormal(directions, noise)[0]
        table = self._gaussians(_measured(basis, self.x, self.draws)[1], loss).table
        probs = _softmax(table @ _measured(basis, x.T, 0.0)[1])
        return (probs * (self.labels[:, None] == classes)).sum(0)

    def _gaussians(self, products: np.ndarray, loss: Loss) -> _Gaussians:
        size = len(self.draws) + 1
        moments = (self.members @ products.T).reshape(-1, size, size) / self.sizes[:, None, None]
        means = moments[:, 1:, 0]
        covs = moments[:, 1:, 1:] - means[:, :, None] * means[:, None]
        moments[:, 1:, 1:] += self.pooling * (covs.T @ self.weights - covs)
        moments *= 1 + 1e-5 * np.eye(size)  # more than float32 rounds away
        inverses = np.linalg.inv(moments)
        table = -inverses.reshape(len(means), -1) / 2
        table[:, 0] += np.log(self.weights) - np.linalg.slogdet(moments)[1] / 2
        return _Gaussians(means, inverses, (loss.sharpness * table).astype(np.float32))


def _orthonormal(directions: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Φᵀ in units of the noise, and the triangular matrix that takes `directions` to it."""
    unmix = np.linalg.inv(np.linalg.cholesky(noise * directions.T @ directions)).T
    return directions @ unmix, unmix


def _measured(
    basis: np.ndarray, x: np.ndarray, draws: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """(1, y) for each column of `x`, and the products of every two of its entries."""
    y = np.ones((basis.shape[1] + 1, x.shape[1]), np.float32)
    y[1:] = basis.T.astype(np.float32) @ x + draws
    return y, (y[:, None] * y).reshape(-1, x.shape[1])


def _softmax(logits: np.ndarray) -> np.ndarray:
    """Over the first axis, and never so small as to be subnormal, which is slow."""
    odds = np.exp(np.maximum(logits - logits.max(0), -30))
    return odds / odds.sum(0)
