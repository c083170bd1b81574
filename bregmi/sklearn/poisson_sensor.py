"""Designs for the Poisson channel, from rows of intensities."""

import numpy as np
from scipy.spatial.distance import cdist

from bregmi import constraints
from bregmi.channels import PoissonChannel
from bregmi.optimize import design
from bregmi.optimize.discriminant import principal_axes
from bregmi.optimize.log_loss import bucket, padded
from bregmi.priors import Discrete, GammaTopics, Prior
from bregmi.sklearn.sensor import Sensor, Task

_DESIGN_ATOMS = 1024
_DECODER_ATOMS = 16384
_BRIGHTNESS_SHAPE = 2.0  # nine rows in ten get from a sixth of the mean light to 2.4 times it
_NEIGHBOURS = 5
_OVERLAP = 0.5  # squared standard deviations to those neighbours, in each measurement


def photon_sensor(task: Task, photons: float | None, dark_current: float, known: bool) -> Sensor:
    """Transmissions within a photon budget, with the training rows as the prior's atoms."""
    totals = task.X.sum(1)
    if not totals.any():
        raise ValueError("X must hold some light for a Poisson channel, but it is all zero")
    gain = 1.0 if photons is None else photons / totals.mean()
    order = _stratified_order(task)
    order = order if known else order[totals[order] > 0]
    light = gain * (task.X[order] if known else task.X[order] / totals[order, None] * totals.mean())
    classes = None if task.classes is None else task.classes[order]

    phi = _random_rows(task) if task.method == "random" else _principal_rows(task, light)
    if task.method == "information":
        atoms = light[:_DESIGN_ATOMS]
        if not known:
            # One brightness for each atom designs as well as the whole law, and far sooner.
            rng = np.random.default_rng(task.seed)
            atoms = atoms * rng.gamma(_BRIGHTNESS_SHAPE, 1 / _BRIGHTNESS_SHAPE, (len(atoms), 1))
        phi = _design(task, 0.8 * phi + 0.2 * _random_rows(task), atoms, classes, dark_current)
    weights, mean = np.full(len(light), 1 / len(light)), gain * totals.mean()
    count = None if task.classes is None else int(task.classes.max()) + 1
    prior: Prior
    if known:
        prior = Discrete(weights, light, classes, count)
    else:
        law = _BRIGHTNESS_SHAPE, _BRIGHTNESS_SHAPE / mean
        prior = GammaTopics(weights, light / mean, *law, classes, count)
    return Sensor(phi, PoissonChannel(phi, dark_current), prior, np.zeros(phi.shape[1]), gain)


def _design(
    task: Task, start: np.ndarray, atoms: np.ndarray, classes: np.ndarray | None, dark: float
) -> np.ndarray:
    dimming, count = _dimming(atoms @ start.T + dark), len(atoms)
    repeated = np.arange(bucket(count, 64)) % count  # the repeats have no weight
    weights = padded(np.full(count, 1 / count), len(repeated))
    prior = Discrete(
        weights, dimming * atoms[repeated], None if classes is None else classes[repeated]
    )
    result = design(
        task.key,
        PoissonChannel(start, dimming * dark),
        prior,
        target="signal" if classes is None else "class",
        constraint=constraints.photon_budget(),
        steps=task.steps or 200,
        num_samples=256,
        progress=False,
    )
    return np.asarray(result.channel.phi, float)


def _stratified_order(task: Task) -> np.ndarray:
    """Rows in a random order, any long start of which holds every class in proportion."""
    order = np.random.default_rng(task.seed).permutation(len(task.X))
    if task.classes is None:
        return order[:_DECODER_ATOMS]
    order = order[np.argsort(task.classes[order], kind="stable")]
    places = np.concatenate([np.arange(size) / size for size in np.bincount(task.classes)])
    return order[np.argsort(places, kind="stable")][:_DECODER_ATOMS]


def _dimming(rates: np.ndarray) -> float:
    """How far to dim the light until each atom can be mistaken for its neighbours.

    In brighter light every Φ tells the training rows apart, and the gradient says nothing.
    """
    distances = np.sort(4 * cdist(np.sqrt(rates), np.sqrt(rates), "sqeuclidean"))
    reach = np.median(distances[:, min(_NEIGHBOURS, len(rates) - 1)])
    return _OVERLAP * rates.shape[1] / max(reach, _OVERLAP * rates.shape[1])


def _random_rows(task: Task) -> np.ndarray:
    """Each feature's light goes to one detector, chosen at random."""
    detectors = np.random.default_rng(task.seed).permutation(task.X.shape[1]) % task.m
    return (detectors == np.arange(task.m)[:, None]).astype(float)


def _principal_rows(task: Task, light: np.ndarray) -> np.ndarray:
    """The positive and negative parts of the principal axes, sharing out all of the light."""
    axes = principal_axes(task.seed, light - light.mean(0), -(-task.m // 2)).T
    axes *= np.sign(axes.sum(1, keepdims=True) + 1e-12)
    parts = np.maximum(np.stack([axes, -axes], 1), 0).reshape(-1, light.shape[1])[: task.m]
    return parts / np.maximum(parts.sum(0), 1e-9)
