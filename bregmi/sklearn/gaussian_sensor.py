"""Designs for the Gaussian channel, from rows of data."""

from typing import Any

import jax
import numpy as np
import scipy.linalg

from bregmi import constraints
from bregmi.channels import GaussianChannel
from bregmi.core.covariance import LowRank
from bregmi.core.pytree import unchecked_replace
from bregmi.optimize import design
from bregmi.optimize.discriminant import (
    class_means,
    discriminant_rows,
    principal_axes,
    within_variance,
)
from bregmi.priors import GaussianMixture
from bregmi.sklearn.clusters import decoding_ridge, find_clusters, fit_clusters
from bregmi.sklearn.sensor import Sensor, Task

# A noiseless instrument has no finite information, so it gets this share of the data's variance.
_LEAST_NOISE = 1e-4
_SPREADS = (1e-15, 1e15)  # float32 must hold their squares


def class_sensor(task: Task, noise: float | None, ridge: float | None, mixture: int) -> Sensor:
    """Rows that keep the classes, and a mixture whose components are found in their output."""
    assert task.classes is not None
    origin = task.X.mean(0)
    x = task.X - origin
    # An instrument's noise is the same in every direction; otherwise units must not matter.
    scale = _checked(_ranges(x) if noise is None else np.full(len(origin), _spread(x)))
    x /= scale
    level = within_variance(x, task.classes)
    added = 0.0 if noise is None else noise / scale[0] ** 2
    chooses_ridge, ridge = ridge is None, None if ridge is None else ridge * level
    if task.method == "information":
        steps = task.steps or int(np.clip(2 * len(x), 400, 1500))
        phi, ridge = discriminant_rows(
            task.seed, x, task.classes, task.m, noise=added, ridge=ridge, steps=steps
        )
    else:
        phi, ridge = _plain_rows(task, x), 1e-3 * level if ridge is None else ridge
    whitener = _whitener(x @ phi.T, task.classes, added + max(ridge, 1e-6 * level))
    clusters = find_clusters(task, x @ (whitener @ phi).T, mixture)
    if chooses_ridge:
        ridge = decoding_ridge(task, x @ phi.T, clusters, added, ridge)
    prior = fit_clusters(task, x, clusters, ridge)
    if noise is None:
        phi, noise = whitener @ phi / scale, _LEAST_NOISE
    phi = _signed(phi)
    return Sensor(phi, GaussianChannel(phi, noise), rescaled(prior, scale), origin)


def model_sensor(
    task: Task,
    noise: float | None,
    ridge: float | None,
    mixture: int,
    nuisance: np.ndarray | None,
    beta: float,
) -> Sensor:
    """Orthonormal rows from `design`, on mixtures fitted to the signal and to any nuisance."""
    origin = task.X.mean(0)
    scale = _checked(_spread(task.X - origin))
    x = (task.X - origin) / scale
    added = _LEAST_NOISE if noise is None else noise / scale**2
    options: dict[str, Any] = {
        "components": mixture,
        "regularization": "auto" if ridge is None else ridge,
    }
    prior = GaussianMixture.fit(task.key, x, task.classes, **options)
    target = {"signal" if task.classes is None else "class": 1.0}
    phi, interference, offset = _plain_rows(task, x), None, np.zeros(len(origin))
    if nuisance is not None:
        offset = nuisance.mean(0)
        nuisance = (nuisance - offset) / scale
        interference = GaussianMixture.fit(task.key, nuisance, **options)
        target["nuisance"] = -beta
    # For one Gaussian and no nuisance, the principal axes are the optimum.
    if task.method == "information" and (nuisance is not None or len(prior.weights) > 1):
        start = phi if nuisance is None else _contrasting_rows(task, x, nuisance, added)
        channel = GaussianChannel(start, added, input_noise=interference)
        options = {"constraint": constraints.orthonormal(), "steps": task.steps or 300}
        result = design(task.key, channel, prior, target=target, progress=False, **options)
        phi = np.asarray(result.channel.phi, float)
    phi, scales = _signed(phi), np.full(len(origin), scale)
    if interference is not None:
        interference = shifted(rescaled(interference, scales), offset)
    channel = GaussianChannel(phi, added * scale**2, input_noise=interference)
    return Sensor(phi, channel, rescaled(prior, scales), origin)


def rescaled(prior: GaussianMixture, scale: np.ndarray) -> GaussianMixture:
    """The prior of `scale` · X, for full or low-rank covariances."""
    means, covs = jax.device_get((prior.means, prior.covs))
    scale = scale.astype(means.dtype)
    if isinstance(covs, LowRank):
        covs = LowRank(covs.factors * scale[:, None], covs.diagonal * scale**2)
    else:
        covs = covs * np.outer(scale, scale)
    return unchecked_replace(prior, means=jax.device_put(means * scale), covs=jax.device_put(covs))


def shifted(prior: GaussianMixture, offset: np.ndarray) -> GaussianMixture:
    means = (np.asarray(prior.means) + offset).astype(prior.means.dtype)
    return unchecked_replace(prior, means=jax.device_put(means))


def _spread(x: np.ndarray) -> float:
    return float(np.sqrt((x**2).mean())) or 1.0


def _ranges(x: np.ndarray) -> np.ndarray:
    """Each feature's range, short of a few outliers. A constant one borrows the others' median."""
    whole = np.ptp(x, axis=0)
    ranges = np.ptp(np.quantile(x[:: -(-len(x) // 2048)], [0.005, 0.995], axis=0), axis=0)
    ranges = np.where((ranges > 0) & (10 * ranges < whole), ranges, whole)
    return np.where(ranges > 0, ranges, np.median(ranges[ranges > 0]) if ranges.any() else 1.0)


def _checked(scale: Any) -> Any:
    if not _SPREADS[0] <= np.min(scale) <= np.max(scale) <= _SPREADS[1]:
        raise ValueError(
            f"the features of X must vary by between {_SPREADS[0]:g} and {_SPREADS[1]:g}, but they "
            f"vary by {np.min(scale):.3g} to {np.max(scale):.3g}; use other units"
        )
    return scale


def _signed(phi: np.ndarray) -> np.ndarray:
    """Each row with its largest entry positive."""
    return phi * np.sign(np.take_along_axis(phi, np.abs(phi).argmax(1)[:, None], 1))


def _plain_rows(task: Task, x: np.ndarray) -> np.ndarray:
    if task.method == "random":
        normals = np.random.default_rng(task.seed).standard_normal((x.shape[1], task.m))
        return np.linalg.qr(normals)[0].T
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
    within = (y - means).T @ (y - means) / len(y) + noise * np.eye(y.shape[1])
    return scipy.linalg.eigh(means.T @ means / len(y), within)[1][:, ::-1].T
