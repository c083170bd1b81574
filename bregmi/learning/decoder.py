"""The decoder of a design: a pool of Gaussian mixtures and a network."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bregmi.learning.design import Design
from bregmi.learning.detector import BRIGHTNESS_SHAPE, Detector
from bregmi.learning.mixtures import Measured, MixtureDecoder
from bregmi.learning.moments import find_clusters, white_noise, whitener, within_covariance
from bregmi.learning.network import NetworkDecoder
from bregmi.learning.pooling import fit_pool, log_answers, pooled
from bregmi.learning.rows import Fold
from bregmi.learning.table import Table

# The most Gaussians in a class, and for values. More gain little, and cost time in proportion.
GAUSSIANS_PER_CLASS, GAUSSIANS = 4, 32
_CLUSTERED_TARGETS = 32
_DIM = 1.0  # photons for each detector, below which classes share one covariance
_TRAINED_BRIGHTNESS = 0.05, 4.0  # of the mean, between which a network has seen enough rows


class Decoder(NamedTuple):
    """From the measurements of a design to the probabilities of classes, or to values.

    Attributes:
        light: the mean total of the measurements above the dark current.
        shares: of the classes, or None for values.
        weights: of the `answers`.
    """

    detector: Detector
    light: float
    mixtures: list[MixtureDecoder]
    network: NetworkDecoder | None
    shares: np.ndarray | None
    weights: np.ndarray | None = None

    def __call__(self, y: np.ndarray) -> np.ndarray:
        assert self.weights is not None
        return pooled(self.weights, self.answers(y), self.shares is not None)

    def answers(self, y: np.ndarray) -> np.ndarray:
        """Of each member, (members, rows, outputs)."""
        answers = [mixture(self.at_brightness(y, 1, 1)) for mixture in self.mixtures]
        if self.network is not None:
            outputs = self.network(self.detector, self.at_brightness(y, *_TRAINED_BRIGHTNESS))
            answers.append(outputs if self.shares is None else softmax(outputs, 1))
        if self.shares is None:
            return np.stack(answers)
        return log_answers(np.stack([*answers, np.broadcast_to(self.shares, answers[0].shape)]))

    def brightness(self, y: np.ndarray) -> np.ndarray:
        """The light of each row of `y` over the mean, taken as at least half a photon."""
        if not self.detector.counts_photons:
            return np.ones((len(y), 1))
        return np.maximum((y - self.detector.dark_current).sum(1, keepdims=True), 0.5) / self.light

    def at_brightness(self, y: np.ndarray, low: float, high: float) -> np.ndarray:
        """If only shapes count, `y` rescaled to a brightness in that range."""
        if not self.detector.reads_shape:
            return y
        brightness, dark = self.brightness(y), self.detector.dark_current
        return (y - dark) * np.clip(brightness, low, high) / brightness + dark


def measure(table: Table, design: Design, rows: np.ndarray, ridge: float) -> Measured:
    """The moments that mixtures are fitted to. If only shapes count, rows have the mean light."""
    detector, phi = design.detector, design.phi
    signal = (table.x @ phi.T)[rows]
    variances = detector.variance(signal)
    if detector.reads_shape:
        signal = np.maximum(signal, 0)
        totals = signal.sum(1, keepdims=True)
        scales = totals.mean() / np.maximum(totals, 1e-9 * totals.mean() + 1e-300)
        # The mean of 1 / brightness under its gamma law.
        dimness = BRIGHTNESS_SHAPE / (BRIGHTNESS_SHAPE - 1)
        signal, variances = signal * scales, dimness * detector.variance(signal * scales)
    return Measured(
        signal + detector.dark_current,
        variances,
        (table.noise + ridge) * phi @ phi.T,
        table.inflation(ridge),
    )


def clusters_of(
    table: Table, measured: Measured, targets: np.ndarray, most: int, seed: int
) -> np.ndarray:
    """Of each class as it is measured, or of the values together with their measurements."""
    y, rng = measured.clean - measured.clean.mean(0), table.task.rng(6, seed)
    least = (2 * y.shape[1] + 8) * table.copies  # rows that are worth a Gaussian of their own
    if targets.ndim == 1:
        spread = within_covariance(y, targets) + measured.noise
        return find_clusters(rng, y @ whitener(spread), targets, most, least)
    values, y = targets[:, :_CLUSTERED_TARGETS], y @ whitener(measured.covariance)
    joint = np.hstack(
        [values / (np.linalg.norm(values) or 1.0), y / (np.linalg.norm(y) or 1.0) / 2]
    )
    return find_clusters(rng, joint, np.zeros(len(y), int), most, least)


def fit_decoder(
    table: Table, design: Design, fold: Fold, targets: np.ndarray, thorough: bool = True
) -> Decoder:
    """On the fold's kept rows, with no weights. Unless `thorough`, its one mixture is linear."""
    targets, m = targets[fold.kept], len(design.phi)
    has_classes = targets.ndim == 1
    plain = targets if has_classes else np.zeros(len(targets), int)
    blurred = measure(table, design, fold.kept, design.ridge)
    mixtures = [MixtureDecoder.fit(blurred, targets, plain, np.inf)]
    if thorough:
        # The ridge that guards the design may hide what tells narrow classes apart.
        softer, sharp = (measure(table, design, fold.kept, design.ridge / by) for by in (4, 1e4))
        most = table.task.mixture or (GAUSSIANS_PER_CLASS if has_classes else GAUSSIANS)
        # A count of 0 or 1 says nothing by its spread that it has not said by its mean.
        is_dim = design.detector.counts_photons and table.basis.origin.sum() < _DIM * m
        own = np.inf if is_dim or not has_classes else 1e-3
        pooling = np.inf if is_dim and has_classes else (m + 1) * table.copies
        mixtures.append(MixtureDecoder.fit(sharp, targets, plain, own))
        for seed, count in enumerate([most] if has_classes else [most, most, -(-most // 4)]):
            clusters = clusters_of(table, softer, targets, count, seed)
            mixtures.append(MixtureDecoder.fit(softer, targets, clusters, pooling))
    light = (
        float((table.basis.origin @ design.phi.T).sum()) if design.detector.counts_photons else 1.0
    )
    shares = table.shares if has_classes else None
    return Decoder(design.detector, max(light, 1e-30), mixtures, design.network, shares)


class Verdict(NamedTuple):
    """How the folds' decoders did on their held-out rows, once pooled with `weights`."""

    weights: np.ndarray
    losses: np.ndarray
    guesses: np.ndarray
    brightness: np.ndarray


def judge(
    table: Table, designs: list[Design], targets: np.ndarray, thorough: bool = True
) -> Verdict:
    """For one design on each of the first folds."""
    answers, held, brightness, rng = [], [], [], table.task.rng(7)
    for design, fold in zip(designs, table.folds, strict=False):
        phi = design.phi
        y = design.detector.read(rng, table.x[fold.held] @ phi.T)
        y = y + white_noise(rng, table.noise, phi, len(y))
        decoder = fit_decoder(table, design, fold, targets, thorough)
        answers.append(decoder.answers(y))
        brightness.append(decoder.brightness(y))
        held.append(fold.held)
    pool, truth = np.concatenate(answers, 1), targets[np.concatenate(held)]
    weights, losses = fit_pool(pool, truth, len(truth) // table.judged_copies)
    losses = table.independent(losses, np.concatenate(held))
    return Verdict(weights, losses, pooled(weights, pool, targets.ndim == 1), np.vstack(brightness))
