"""The bregmi priors of the training rows, for users who go on with the four verbs."""

from typing import Any

import jax
import numpy as np

from bregmi.core.covariance import LowRank
from bregmi.core.padding import padded_size
from bregmi.core.pytree import unchecked_replace
from bregmi.learning.decoder import GAUSSIANS_PER_CLASS
from bregmi.learning.detector import BRIGHTNESS_SHAPE
from bregmi.learning.moments import class_means, find_clusters
from bregmi.learning.table import Table
from bregmi.learning.task import NARROW, Task, check_entries, dense
from bregmi.priors import Discrete, GammaTopics, GaussianMixture, Prior
from bregmi.priors.fitting import responsibilities
from bregmi.priors.padding import pad_components

_MAX_ATOMS = 16384
_GAUSSIANS = 10  # without classes. Fewer than the decoder has, as each holds a whole covariance
_MAX_FULL_ENTRIES = 2**23  # of full covariances, past which a saved file would be unwieldy
_SPARE_RANK = 16  # of low-rank covariances, beyond what is measured
_LEAST_RIDGE = 1e-5  # of the mean variance; float32 would round less away


def atoms_of(task: Task) -> Prior:
    """Each row of light is an atom, or at an unknown brightness a shape."""
    light, count = np.maximum(dense(task.X[:_MAX_ATOMS]), 0), 1
    slots, totals, labels = padded_size(len(light)), light.sum(1), task.classes
    kept = totals > 0 if task.detector.reads_shape else np.ones(len(light), bool)
    if labels is not None:
        labels, count = labels[:_MAX_ATOMS][kept], int(labels.max()) + 1
    rows = light[kept] / totals[kept, None] if task.detector.reads_shape else light
    atoms = pad_components(Discrete(np.full(len(rows), 1 / len(rows)), rows, labels, count), slots)
    if not task.detector.reads_shape:
        return atoms
    law = BRIGHTNESS_SHAPE, BRIGHTNESS_SHAPE / totals[kept].mean()
    return GammaTopics(atoms.weights, atoms.atoms, *law, atoms.given_labels, atoms.num_classes)


def gaussians_of(
    table: Table, X: Any, classes: np.ndarray | None, phi: np.ndarray, ridge: float
) -> GaussianMixture:
    """Of the rows `X` less their mean: a Gaussian for each cluster that `phi` shows in a class.

    Each borrows a few residuals from its class, so that even one row has a spread.
    """
    task, basis, rng, m = table.task, table.basis, table.task.rng(9), len(phi)
    x, n = basis.scores(X), len(basis.scale)
    x -= x.mean(0)
    labels = np.zeros(len(x), int) if classes is None else classes
    most = _gaussians_each(task, classes)
    if classes is None:
        # Drawn from EM's responsibilities, as the slices of k-means would overstate information.
        shares = responsibilities(task.seed, x @ phi.T, min(most, len(x) // (4 * m + 8)))
        clusters = np.unique(rng.multinomial(1, shares).argmax(1), return_inverse=True)[1]
    else:
        clusters = find_clusters(rng, x @ phi.T, labels, most, 4 * m + 8)
    means, room, roots = class_means(x, clusters), most * (labels.max() + 1), []
    x -= means[clusters]
    owners = labels[np.unique(clusters, return_index=True)[1]]
    for cluster, label in enumerate(owners):
        members = np.flatnonzero(labels == label)
        loans = rng.choice(members if len(members) >= 4 * m + 8 else len(x), min(2 * m + 2, 64))
        roots.append(x[np.concatenate([np.flatnonzero(clusters == cluster), loans])])
        roots[-1] /= len(roots[-1]) ** 0.5
    axes, own = basis.axes.T * basis.scale, max(ridge, _LEAST_RIDGE * basis.level) * basis.scale**2
    covs: Any
    if n > NARROW or room * n * n > _MAX_FULL_ENTRIES:
        covs = LowRank(axes.T @ _factors(roots, phi), np.tile(own, (len(roots), 1)))
    else:
        covs = np.stack([(root @ axes).T @ (root @ axes) for root in roots]) + np.diag(own)
    weights, given = np.bincount(clusters) / len(x), None if classes is None else owners
    # Checking covariances is slow, and these are sound.
    prior = GaussianMixture(weights, means @ axes, np.ones(len(roots)), given)
    return pad_components(unchecked_replace(prior, covs=covs), room)


def check_room(task: Task) -> None:
    """Refuse, before any work, a Gaussian prior that would be too large."""
    count = _gaussians_each(task, task.classes) * (
        1 if task.classes is None else task.classes.max() + 1
    )
    if not task.detector.counts_photons:
        check_entries("the prior's covariances", int(count), task.X.shape[1], task.m + _SPARE_RANK)


def _gaussians_each(task: Task, classes: np.ndarray | None) -> int:
    return task.mixture or (_GAUSSIANS if classes is None else GAUSSIANS_PER_CLASS)


def _factors(roots: list[np.ndarray], phi: np.ndarray) -> np.ndarray:
    """Low-rank factors of each rootᵀ root, exact along `phi` and the first principal axes."""
    probes = np.hstack([phi.T, np.eye(phi.shape[1], _SPARE_RANK)])
    factors = np.zeros((len(roots), *probes.shape))
    for factor, root in zip(factors, roots, strict=True):
        seen = np.linalg.qr(root @ probes)[0]
        factor[:, : seen.shape[1]] = root.T @ seen
    return factors


def shifted(prior: GaussianMixture, offset: np.ndarray) -> GaussianMixture:
    means = (np.asarray(prior.means) + offset).astype(prior.means.dtype)
    return unchecked_replace(prior, means=jax.device_put(means))
