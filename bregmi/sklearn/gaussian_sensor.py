"""Designs for the Gaussian channel, from rows of data."""

from typing import Any

import jax
import numpy as np
import scipy.linalg
from threadpoolctl import threadpool_limits

from bregmi import constraints
from bregmi.channels import GaussianChannel
from bregmi.core.pytree import unchecked_replace
from bregmi.optimize import design
from bregmi.optimize.discriminant import discriminant_rows
from bregmi.optimize.moments import (
    class_means,
    principal_axes,
    within_covariance,
    within_variance,
)
from bregmi.priors import GaussianMixture
from bregmi.priors.padding import pad_components
from bregmi.sklearn.clusters import Clusters
from bregmi.sklearn.feature_basis import FeatureBasis, ranges, typical_rows, variances
from bregmi.sklearn.sensor import FittedProjection, Task

# A noiseless instrument has no finite information, so it gets this share of the data's variance.
_LEAST_NOISE = 1e-4
_LEAST_RIDGE = 1e-5  # of the variance within classes; float32 would round less away


def class_sensor(
    task: Task, noise: float | None, ridge: float | None, mixture: int
) -> FittedProjection:
    """Rows that keep the classes, and a mixture whose components are found in their output."""
    task = _tidied(task)
    assert task.classes is not None
    # An instrument's noise is the same in every direction; otherwise units must not matter.
    features = FeatureBasis.of(task, ranges(task.X) if noise is None else _spread(task.X))
    features.check_room(mixture * task.num_classes, task.m)
    x = features.coordinates(task.X)
    level = within_variance(x, task.classes)
    if features.basis is not None:
        missed = (variances(task.X) / features.scale**2).sum() - x.var(0).sum()
        level = (level * x.shape[1] + missed) / len(features.scale)
    added = 0.0 if noise is None else noise / features.scale[0] ** 2
    chooses_ridge, ridge = ridge is None, None if ridge is None else ridge * level
    if task.method == "information":
        # Thousands of small products alternate between NumPy's and SciPy's pools of threads.
        with threadpool_limits(1, "blas"):
            phi, ridge = discriminant_rows(
                task.seed, x, task.classes, task.m, noise=added, ridge=ridge, steps=task.steps or 12
            )
    else:
        phi, ridge = _plain_rows(task, features, x), 1e-3 * level if ridge is None else ridge
    whitened = _whitener(x @ phi.T, task.classes, added + max(ridge, _LEAST_RIDGE * level)) @ phi
    clusters = Clusters(task, x, whitened, mixture)
    if chooses_ridge:
        ridge = clusters.decoding_ridge(phi, added, ridge)
    prior = features.prior_outside(clusters.prior(phi, max(ridge, _LEAST_RIDGE * level)), phi)
    phi = (
        features.rows_outside(whitened) / features.scale
        if noise is None
        else features.rows_outside(phi)
    )
    phi = _signed(phi)
    return FittedProjection(phi, GaussianChannel(phi, noise or _LEAST_NOISE), prior, task.X.mean(0))


def model_sensor(
    task: Task, noise: float | None, ridge: float | None, mixture: int, nuisance: Any, beta: float
) -> FittedProjection:
    """Orthonormal rows from `design`, on mixtures fitted to the signal and to any nuisance."""
    task = _tidied(task)
    nuisance = None if nuisance is None else nuisance[typical_rows(nuisance)]
    features = FeatureBasis.of(task, _spread(task.X), nuisance)
    features.check_room(mixture * task.num_classes, task.m)
    x, unit = features.coordinates(task.X), features.scale[0] ** 2
    added = _LEAST_NOISE if noise is None else noise / unit

    def fit(rows: np.ndarray, classes: np.ndarray | None, room: int) -> GaussianMixture:
        options: dict[str, Any] = {"regularization": "auto" if ridge is None else ridge}
        fitted = GaussianMixture.fit(task.key, rows, classes, components=mixture, **options)
        return pad_components(fitted, room)

    prior = fit(x, task.classes, mixture * task.num_classes)
    target, interference = {"signal" if task.classes is None else "class": 1.0}, None
    phi = start = _plain_rows(task, features, x)
    if nuisance is not None:
        other = features.coordinates(nuisance)
        target["nuisance"], interference = -beta, fit(other, None, mixture)
        start = _contrasting_rows(task, x, other, added)
    # For one Gaussian and no nuisance, the principal axes are the optimum.
    if task.method == "information" and (nuisance is not None or len(prior.weights) > 1):
        channel = GaussianChannel(start, added, input_noise=interference)
        options: Any = {"constraint": constraints.orthonormal(), "steps": task.steps or 300}
        result = design(task.key, channel, prior, target=target, progress=False, **options)
        phi = np.asarray(result.completed().channel.phi, float)
    if interference is not None:
        interference = shifted(features.prior_outside(interference, phi), nuisance.mean(0))
    prior, phi = features.prior_outside(prior, phi), _signed(features.rows_outside(phi))
    channel = GaussianChannel(phi, added * unit, input_noise=interference)
    return FittedProjection(phi, channel, prior, task.X.mean(0))


def shifted(prior: GaussianMixture, offset: np.ndarray) -> GaussianMixture:
    means = (np.asarray(prior.means) + offset).astype(prior.means.dtype)
    return unchecked_replace(prior, means=jax.device_put(means))


def _tidied(task: Task) -> Task:
    """The rows in random order, without gross outliers."""
    order = np.random.default_rng(task.seed).permutation(typical_rows(task.X, task.classes))
    classes = None if task.classes is None else task.classes[order]
    return task._replace(X=task.X[order], classes=classes)


def _spread(X: Any) -> np.ndarray:
    """One unit for every feature."""
    return np.full(X.shape[1], np.sqrt(variances(X).mean()) or 1.0)


def _signed(phi: np.ndarray) -> np.ndarray:
    """Each row with its largest entry positive."""
    return phi * np.sign(np.take_along_axis(phi, np.abs(phi).argmax(1)[:, None], 1))


def _plain_rows(task: Task, features: FeatureBasis, x: np.ndarray) -> np.ndarray:
    if task.method == "random":
        return features.rows_inside(task.random_rows())
    return principal_axes(task.seed, x, task.m).T


def _contrasting_rows(task: Task, x: np.ndarray, nuisance: np.ndarray, noise: float) -> np.ndarray:
    """The directions in which the signal most exceeds the nuisance."""
    axes = principal_axes(task.seed, np.vstack([x, nuisance]), min(x.shape[1], max(256, task.m)))
    signal, other = ((rows @ axes).T @ (rows @ axes) / len(rows) for rows in (x, nuisance))
    floor = (noise + 0.1 * np.trace(other) / len(other)) * np.eye(len(other))
    directions = scipy.linalg.eigh(signal, other + floor)[1][:, ::-1][:, : task.m]
    return np.linalg.qr(axes @ directions)[0].T


def _whitener(y: np.ndarray, classes: np.ndarray, noise: float) -> np.ndarray:
    """Mixes of measurements with unit spread in a class, the most discriminating first."""
    means = class_means(y, classes)[classes]
    within = within_covariance(y, classes) + noise * np.eye(y.shape[1])
    return scipy.linalg.eigh(means.T @ means / len(y), within)[1][:, ::-1].T
