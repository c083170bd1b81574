"""Ascending the variational bound in Φ and a network together.

For any decoder q, I(C;Y) ≥ H(C) + E log q(C|Y) (Barber and Agakov, 2003). For values, q is a
Gaussian about the network's output, and the bound rises as the squared error falls. Y is a training
row, measured with fresh noise. White noise in the rows, whose variance is the ridge, keeps Φ from
fitting their accidents, as it does in ridge regression.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bregmi.core.padding import padded_size
from bregmi.core.pytree import Pytree, static
from bregmi.learning.ascent import Job, Pace, on_device
from bregmi.learning.design import Design, transmissions
from bregmi.learning.detector import Detector
from bregmi.learning.moments import white_noise, whitener
from bregmi.learning.network import NetworkDecoder, forward, initial_layers
from bregmi.learning.rows import Fold
from bregmi.learning.table import Table

# These were set on training rows of USPS, Indian Pines and tecator. Faster filters settle in a poor
# optimum, and without decay their logits saturate.
_FILTER_PACE, _GAUSSIAN_PACE = Pace(0.1, 0.03), Pace(0.02, 0.0)
# Of the network, whose decay is divided by the root of the number of rows.
_CLASS_PACE, _VALUE_PACE = Pace(0.02, 8.0), Pace(0.01, 16.0)
# A smaller batch is quicker, but its whitening is noisier, which only few rows of classes bear.
_BATCH, _FEW_ROWS = 256, 1000
_TAIL = 0.3  # the spread of the logarithm of the size of the ridge's noise
_STREAM, _DRAWS = 2**15, 2**13  # rows in one random order, and draws of the noise
_JITTER = 1e-6  # of each variance, which is more than float32 rounds away


class _Bound(Pytree):
    """Batches are windows of `order` and of `normals`, which compiles sooner than `jax.random`."""

    x: Array
    targets: Array
    order: Any
    normals: Array
    shares: Any
    detector: Detector
    ridge: Any
    noise: Any
    batch: int = static()

    def loss(self, params: dict[str, Any], step: Array) -> Array:
        def window(array: Array, stride: int) -> Array:
            places = len(array) - self.batch
            return jax.lax.dynamic_slice_in_dim(array, step % places * stride % places, self.batch)

        rows, phi = window(self.order, self.batch), params["rows"] * self.shares
        phi = transmissions(phi) if self.detector.counts_photons else phi
        normals = window(self.normals, self.batch + 1)
        white, *own = jnp.split(normals[:, 1:], (normals.shape[1] - 1) // len(phi), 1)
        # The ways in which new rows differ have a heavier tail than an instrument's noise.
        size = jnp.sqrt(self.noise + self.ridge * jnp.exp(2 * _TAIL * normals[:, :1]))
        y = self.detector.read_smoothly(self.x[rows] @ phi.T, own)
        y = self.detector.features(y + size * white @ _root(phi @ phi.T).T)
        y -= y.mean(0)
        z = jax.scipy.linalg.solve_triangular(_root(y.T @ y / self.batch), y.T, lower=True).T
        if self.targets.ndim == 2:
            return ((forward(params["layers"], z) - self.targets[rows]) ** 2).sum(1).mean()
        logits = forward(params["layers"], z)
        return optax.softmax_cross_entropy_with_integer_labels(logits, self.targets[rows]).mean()


def _root(covariance: Array) -> Array:
    identity = jnp.eye(len(covariance), dtype=covariance.dtype)
    return jnp.linalg.cholesky(
        covariance + identity * (_JITTER * len(identity) ** 0.5 * covariance + 1e-20)
    )


class Refinement:
    """Makes the ascents on one table, and reads their results."""

    def __init__(self, table: Table) -> None:
        self.table, (rows, self.width) = table, table.x.shape
        self.unit = (
            1.0 if table.has_classes else float((table.targets**2).sum(1).mean()) ** 0.5 or 1.0
        )
        self.outputs = len(table.shares) if table.has_classes else table.targets.shape[1]
        # Tables of about one size share a program.
        self.spare = 0 if table.detector.counts_photons else -self.width % 16
        extra = (0, max(padded_size(rows), 256) - rows)
        targets = table.targets if table.has_classes else table.targets / self.unit
        self.x = on_device(np.pad(np.float32(table.x), (extra, (0, self.spare))))
        self.targets = on_device(np.pad(targets, [extra, (0, 0)][: targets.ndim]))
        self.normals: dict[int, Array] = {}

    def job(self, design: Design, fold: Fold, steps: int, number: int, moves: bool) -> Job:
        """The ascent from `design` on the fold's kept rows. Unless it `moves`, Φ is held."""
        table, detector, m = self.table, design.detector, len(design.phi)
        rng, batch = (
            table.task.rng(3, number),
            max(_BATCH // 2 if table.has_classes and len(table.x) < _FEW_ROWS else _BATCH, 4 * m),
        )
        length = max(_STREAM, len(self.x))
        order = rng.permuted(np.tile(fold.kept, (-(-length // len(fold.kept)), 1)), axis=1)
        if m not in self.normals:
            shape = _DRAWS, 1 + m * (3 if detector.counts_photons else 1)
            self.normals[m] = on_device(table.task.rng(4).standard_normal(shape, np.float32))
        shares = self._shares(design.ridge)
        theta = design.rows / shares
        if not detector.counts_photons:
            # The length of a row is free, and the learning rate is set for a length of 1.
            theta /= np.linalg.norm(theta, axis=1, keepdims=True)
        theta = np.pad(theta, ((0, 0), (0, self.spare)))
        bound = _Bound(
            self.x,
            self.targets,
            order.ravel()[:length],
            self.normals[m],
            np.pad(shares, (0, self.spare)),
            detector,
            design.ridge,
            table.noise,
            batch,
        )
        if design.network is None:
            layers = initial_layers(rng, m + detector.reads_shape, self.outputs)
        else:
            layers = design.network.layers
        pace = _FILTER_PACE if detector.counts_photons else _GAUSSIAN_PACE
        rate, decay = _CLASS_PACE if table.has_classes else _VALUE_PACE
        paces = {
            "rows": pace if moves else Pace(0.0, 0.0),
            "layers": Pace(rate, decay / max(table.task.X.shape[0], 250) ** 0.5),
        }
        return Job(bound, {"rows": theta, "layers": layers}, paces, steps)

    def result(self, design: Design, fold: Fold, params: dict[str, Any], moves: bool) -> Design:
        """`design` after its `job`. The batches' whitening gives way to that of all the rows."""
        table, rng = self.table, self.table.task.rng(5)
        if moves:
            theta = params["rows"].astype(float)[:, : self.width]
            design = design._replace(rows=theta * self._shares(design.ridge))
        phi = design.phi
        signal = (table.x @ phi.T)[np.resize(fold.kept, np.clip(len(fold.kept), 4096, 2**14))]
        variance = table.noise + design.ridge * np.exp(2 * _TAIL**2)
        white = white_noise(rng, variance, phi, len(signal))
        y = design.detector.features(design.detector.read(rng, signal) + white)
        covariance = np.atleast_2d(np.cov(y.T))
        covariance += np.diag(_JITTER * len(covariance) ** 0.5 * np.diag(covariance) + 1e-20)
        network = NetworkDecoder(params["layers"], y.mean(0), whitener(covariance), self.unit)
        return design._replace(network=network)

    def _shares(self, ridge: float) -> np.ndarray:
        """Of a step that each column of the rows takes. Gaussian ones move in whitened scores."""
        if self.table.detector.counts_photons:
            return np.ones(self.width)
        return (self.table.basis.variances + ridge + self.table.noise) ** -0.5
