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
from bregmi.learning.ascent import Coordinates, Job, Pace, on_device
from bregmi.learning.design import Design
from bregmi.learning.detector import Detector
from bregmi.learning.moments import whitener
from bregmi.learning.network import NetworkDecoder, forward, initial_layers
from bregmi.learning.rows import Fold
from bregmi.learning.table import Table

K = dict(lpp=0.4, wp=0.03, lp=0.02, ln=0.02, wd=0.2, wdv=0.1, ls=0.03, mix=0.5, tail=0.3, lnv=0.01)
_STREAM, _DRAWS = 2**15, 2**13
_JITTER = 1e-6  # of each variance, which is more than float32 rounds away


class _Bound(Pytree):
    """Batches are windows of `order` and of `normals`, which compiles sooner than `jax.random`."""

    x: Array
    targets: Array
    order: Array
    normals: Array
    coordinates: Coordinates
    detector: Detector
    ridge: Array
    noise: Array
    mixup: Array
    smoothing: Array
    batch: int = static()

    def loss(self, params: dict[str, Any], step: Array) -> Array:
        def window(array: Array, stride: int) -> Array:
            places = len(array) - self.batch
            return jax.lax.dynamic_slice_in_dim(array, step % places * stride % places, self.batch)

        rows, phi = window(self.order, self.batch), self.coordinates.phi(params["rows"])
        normals = window(self.normals, self.batch + 1)
        white, *own = jnp.split(normals[:, 2:], (normals.shape[1] - 2) // len(phi), 1)
        # The ways in which new rows differ have a heavier tail than an instrument's noise.
        size = jnp.sqrt(self.noise + self.ridge * jnp.exp(2 * K["tail"] * normals[:, :1]))
        y = self.detector.read_smoothly(self.x[rows] @ phi.T, own)
        y = self.detector.features(y + size * white @ _root(phi @ phi.T).T)
        y -= y.mean(0)
        z = jax.scipy.linalg.solve_triangular(_root(y.T @ y / self.batch), y.T, lower=True).T
        if self.targets.ndim == 2:
            return ((forward(params["layers"], z) - self.targets[rows]) ** 2).sum(1).mean()
        # Mixup (Zhang et al., 2018) and label smoothing keep the network from learning the rows.
        share = self.mixup * jnp.minimum(normals[:, 1:2] ** 2 / 4, 0.5)
        labels = jax.nn.one_hot(self.targets[rows], len(params["layers"]["bias"]), dtype=z.dtype)
        z, labels = (each + share * (jnp.roll(each, 1, 0) - each) for each in (z, labels))
        labels = optax.smooth_labels(labels, self.smoothing)
        return optax.softmax_cross_entropy(forward(params["layers"], z), labels).mean()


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
        rng, batch = table.task.rng(3, number), max(128 if len(table.x) < 1000 else 256, 4 * m)
        length = max(_STREAM, len(self.x))
        order = rng.permuted(np.tile(fold.kept, (-(-length // len(fold.kept)), 1)), axis=1)
        if m not in self.normals:
            shape = _DRAWS, 2 + m * (3 if detector.counts_photons else 1)
            self.normals[m] = on_device(table.task.rng(4).standard_normal(shape, np.float32))
        coordinates = Coordinates.of(table, design.ridge)
        theta = np.pad(coordinates.parameters(design.rows), ((0, 0), (0, self.spare)))
        coordinates = coordinates.replace(shares=np.pad(coordinates.shares, (0, self.spare)))
        bound = _Bound(
            self.x,
            self.targets,
            order.ravel()[:length],
            self.normals[m],
            coordinates,
            detector,
            design.ridge,  # type: ignore[arg-type]
            table.noise,  # type: ignore[arg-type]
            K["mix"],
            K["ls"],
            batch,
        )
        if design.network is None:
            layers = initial_layers(rng, m + detector.reads_shape, self.outputs)
        else:
            layers = design.network.layers
        pace = Pace(K["lpp"], K["wp"]) if detector.counts_photons else Pace(K["lp"], 0.0)
        paces = {
            "rows": pace if moves else Pace(0.0, 0.0),
            "layers": Pace(K["ln"], K["wd"]) if table.has_classes else Pace(K["lnv"], K["wdv"]),
        }
        return Job(bound, {"rows": theta, "layers": layers}, paces, steps)

    def result(self, design: Design, fold: Fold, params: dict[str, Any], moves: bool) -> Design:
        """`design` after its `job`. The batches' whitening gives way to that of all the rows."""
        table, rng = self.table, self.table.task.rng(5)
        if moves:
            theta = np.float64(params["rows"])[:, : self.width]
            design = design._replace(rows=Coordinates.of(table, design.ridge).rows(theta))
        phi = design.phi
        signal = (table.x @ phi.T)[np.resize(fold.kept, np.clip(len(fold.kept), 4096, 2**14))]
        size = np.sqrt(table.noise + design.ridge * np.exp(2 * K["tail"] ** 2))
        white = rng.normal(0, size, signal.shape) @ np.linalg.qr(phi.T, "r")
        y = design.detector.features(design.detector.read(rng, signal) + white)
        covariance = np.atleast_2d(np.cov(y.T))
        covariance += np.diag(_JITTER * len(covariance) ** 0.5 * np.diag(covariance) + 1e-20)
        network = NetworkDecoder(params["layers"], y.mean(0), whitener(covariance), self.unit)
        return design._replace(network=network)
