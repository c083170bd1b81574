"""Designs for the Poisson channel, from rows of intensities."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from bregmi import constraints
from bregmi.channels import PoissonChannel
from bregmi.core.padding import padded_size
from bregmi.optimize import design
from bregmi.optimize.moments import clearly_less, principal_axes
from bregmi.priors import Discrete, GammaTopics, Prior
from bregmi.priors.padding import pad_components
from bregmi.priors.tables import as_table
from bregmi.sklearn.sensor import FittedProjection, Task, check_entries

_DESIGN_ATOMS = 1024
_DECODER_ATOMS = 16384
_DECODER_ENTRIES = 2**26  # wide rows get fewer atoms
_BRIGHTNESS_SHAPE = 2.0  # nine rows in ten get from a sixth of the mean light to 2.4 times it
_NEIGHBOURS = 5
_OVERLAP = 0.5  # squared standard deviations to those neighbours, in each measurement


def photon_sensor(
    task: Task, photons: float | None, dark_current: float, known: bool
) -> FittedProjection:
    """Transmissions within a photon budget, with the training rows as the prior's atoms."""
    totals = task.X.sum(1)
    if not totals.any():
        raise ValueError("X must hold some light for a Poisson channel, but it is all zero")
    gain = 1.0 if photons is None else photons / totals.mean()
    order = _stratified_order(task)
    order = order if known else order[np.argsort(totals[order] == 0, kind="stable")]
    order = order[: np.clip(_DECODER_ENTRIES // task.X.shape[1], _DESIGN_ATOMS, _DECODER_ATOMS)]
    check_entries("the prior's atoms", len(order), task.X.shape[1])
    slots, order = padded_size(len(order)), order if known else order[totals[order] > 0]
    light = as_table(task.X[order])
    light *= gain if known else gain * totals.mean() / totals[order, None]
    classes = None if task.classes is None else task.classes[order]

    phi = _random_rows(task) if task.method == "random" else _principal_rows(task, light)
    if task.method == "information":
        atoms = light[:_DESIGN_ATOMS]
        if not known:
            # One brightness for each atom designs as well as the whole law, and far sooner.
            rng = np.random.default_rng(task.seed)
            atoms = atoms * rng.gamma(_BRIGHTNESS_SHAPE, 1 / _BRIGHTNESS_SHAPE, (len(atoms), 1))
        phi = _design(task, 0.8 * phi + 0.2 * _random_rows(task), atoms, classes, dark_current)
    rates = light @ phi.T + dark_current
    dimming = 1.0 if classes is None else _calibrated_dimming(task.seed, rates, classes, known)
    prior: Prior
    if known:
        prior = _atoms(task, light, classes, slots)
    else:
        mean = gain * totals.mean()
        shapes = _atoms(task, light / mean, classes, slots)
        law = _BRIGHTNESS_SHAPE, _BRIGHTNESS_SHAPE / mean
        labels = shapes.given_labels, shapes.num_classes
        prior = GammaTopics(shapes.weights, shapes.atoms, *law, *labels)
    channel = PoissonChannel(phi, dark_current)
    return FittedProjection(phi, channel, prior, np.zeros(phi.shape[1]), gain, dimming)


def _atoms(task: Task, rows: np.ndarray, classes: np.ndarray | None, slots: int) -> Discrete:
    """Equally likely `rows`, which have the first of the `classes`, padded to `slots`."""
    labels = None if classes is None else classes[: len(rows)]
    atoms = Discrete(np.full(len(rows), 1 / len(rows)), rows, labels, task.num_classes)
    return pad_components(atoms, slots)


def _design(
    task: Task, start: np.ndarray, atoms: np.ndarray, classes: np.ndarray | None, dark: float
) -> np.ndarray:
    dimming = _design_dimming(atoms @ start.T + dark)
    slots = np.clip(1 << (task.X.shape[0] - 1).bit_length(), 64, _DESIGN_ATOMS)
    prior = _atoms(task, dimming * atoms, classes, slots)
    result = design(
        task.key,
        PoissonChannel(start, dimming * dark),
        prior,
        target="signal" if classes is None else "class",
        constraint=constraints.photon_budget(),
        steps=task.steps or 200,
        num_samples=256,
        restarts=1,
        progress=False,
    )
    return np.asarray(result.completed().channel.phi, float)


def _stratified_order(task: Task) -> np.ndarray:
    """Rows in a random order, any long start of which holds every class in proportion."""
    order = np.random.default_rng(task.seed).permutation(task.X.shape[0])
    if task.classes is None:
        return order
    order = order[np.argsort(task.classes[order], kind="stable")]
    places = np.concatenate([np.arange(size) / size for size in np.bincount(task.classes)])
    return order[np.argsort(places, kind="stable")]


def _design_dimming(rates: np.ndarray) -> float:
    """How far to dim the light until each atom can be mistaken for its neighbours.

    In brighter light every Φ tells the training rows apart, and the gradient says nothing.
    """
    distances = np.sort(4 * cdist(np.sqrt(rates), np.sqrt(rates), "sqeuclidean"))
    reach = np.median(distances[:, min(_NEIGHBOURS, len(rates) - 1)])
    return _OVERLAP * rates.shape[1] / max(reach, _OVERLAP * rates.shape[1])


def _calibrated_dimming(seed: int, rates: np.ndarray, classes: np.ndarray, known: bool) -> float:
    """The share of the counts at which rows are best classified by the other rows.

    Atoms are a sample of their class. Bright light singles out the nearest and is sure of it;
    in dimmer light its neighbours vote too.
    """
    rng, count = np.random.default_rng(seed), len(rates)
    held = np.resize(np.arange(count), np.clip(2**22 // count, 256, 1024))
    counts, totals = rng.poisson(rates[held]), rates.sum(1)
    logs = np.log(np.maximum(rates if known else rates / (totals[:, None] + 1e-300), 1e-9))
    own = classes[held, None] == classes

    def losses(share: float) -> np.ndarray:
        logits = np.rint(share * counts) @ logs.T - known * share * totals
        logits[np.arange(len(held)), held] = -1e300
        logits = np.maximum(logits - logits.max(1, keepdims=True), -50).astype(np.float32)
        values = -np.log((softmax(logits, 1) * own).sum(1) + 1e-3)
        return np.bincount(held, values) / np.bincount(held)

    # From about one photon for each detector, up until held-out rows clearly lose.
    shares = 0.5 ** np.arange(int(np.log2(max(rates.mean(), 1))), -1, -1)
    best, least = shares[0], losses(shares[0])
    for share in shares[1:]:
        if clearly_less(least, trial := losses(share), errors=2):
            break
        if trial.mean() <= least.mean() + 1e-3:
            best, least = share, trial
    return float(best) if best < 1 and clearly_less(least, losses(1.0)) else 1.0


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
