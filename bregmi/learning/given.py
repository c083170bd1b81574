"""Rows that are settled before the decoder is learned: the baselines, and designs for privacy."""

from typing import Any

import jax
import numpy as np
import scipy.linalg

from bregmi import constraints
from bregmi.channels import GaussianChannel
from bregmi.learning.moments import find_clusters, principal_axes
from bregmi.learning.rows import Fold, typical_rows, varied
from bregmi.learning.table import Table
from bregmi.learning.task import Task, dense
from bregmi.optimize import design
from bregmi.priors import GaussianMixture
from bregmi.priors.padding import pad_components

# A noiseless instrument has no finite information, so it gets this share of the data's variance.
_DESIGN_NOISE = 1e-4
_LEVELS = 6  # into which values are grouped, to serve as classes


def random_directions(task: Task) -> np.ndarray:
    return task.rng(10).standard_normal((task.m, task.X.shape[1]))


def baseline_rows(table: Table, method: str) -> np.ndarray:
    """Those of "pca" or "random", as `Design.rows`."""
    task, axes, m = table.task, table.basis.axes, table.task.m
    if not table.detector.counts_photons:
        if method == "pca":
            return np.eye(m, axes.shape[1])
        return np.linalg.qr((random_directions(task) @ axes).T)[0].T
    if method == "pca":
        # The positive and negative parts of the principal axes share out all of the light.
        if task.is_varied:  # those of the rows before they were varied
            axes = principal_axes(task.seed, dense(task.X) - task.X.mean(0), m)
        signed = (axes * np.sign(axes.sum(0) + 1e-12)).T[: -(-m // 2)]
        parts = np.maximum(np.stack([signed, -signed], 1), 0).reshape(-1, len(axes))[:m]
    else:
        parts = task.rng(10).permutation(len(axes)) % m == np.arange(m)[:, None]
    parts = np.vstack([parts, 1e-9 * (parts.sum(0) < 1e-9)])
    return np.log(parts / parts.sum(0) + 1e-15)


def private_rows(table: Table, fold: Fold) -> np.ndarray:
    """Orthonormal rows that ascend I(T;Y) − β I(N;Y) on fitted mixtures (Coutts et al., eq 13).

    The variational bound cannot serve here, as a leak needs a bound from above.
    """
    task, unit, key = table.task, table.basis.level**0.5, jax.random.key(table.task.seed)
    nuisance = task.variation.nuisance[typical_rows(task.variation.nuisance)]
    signal = varied(task._replace(variation=task.variation._replace(nuisance=None)))
    kept = fold.kept[fold.kept < signal.shape[0]]
    x, other = (table.basis.scores(rows) / unit for rows in (signal[kept], nuisance))
    x, other = x - x.mean(0), other - other.mean(0)
    classes = None if task.targets is None else table.targets[kept]
    if classes is not None and classes.ndim == 2:
        classes = find_clusters(task.rng(11), classes, np.zeros(len(x), int), _LEVELS, 2)
    count = task.mixture or (10 if classes is None else 4)

    def fit(rows: np.ndarray, labels: np.ndarray | None) -> GaussianMixture:
        ridge: Any = "auto" if task.ridge is None else task.ridge
        fitted = GaussianMixture.fit(key, rows, labels, components=count, regularization=ridge)
        return pad_components(fitted, count * (1 if labels is None else int(labels.max()) + 1))

    noise = table.noise / unit**2 or _DESIGN_NOISE
    channel = GaussianChannel(
        _contrasting_rows(x, other, noise, task.m), noise, input_noise=fit(other, None)
    )
    result = design(
        key,
        channel,
        fit(x, classes),
        target={"signal" if classes is None else "class": 1.0, "nuisance": -task.beta},
        constraint=constraints.orthonormal(),
        steps=task.steps or 300,
    )
    return np.asarray(result.completed().channel.phi, float)


def _contrasting_rows(x: np.ndarray, nuisance: np.ndarray, noise: float, m: int) -> np.ndarray:
    """The directions in which the signal most exceeds the nuisance."""
    signal, other = (rows.T @ rows / len(rows) for rows in (x, nuisance))
    floor = (noise + 0.1 * np.trace(other) / len(other)) * np.eye(len(other))
    return np.linalg.qr(scipy.linalg.eigh(signal, other + floor)[1][:, ::-1][:, :m])[0].T
