"""The steps of a fit, in order. docs/sklearn.md describes them."""

import threading
import warnings

import numpy as np
import scipy.linalg
from scipy import sparse
from threadpoolctl import threadpool_limits

from bregmi.channels import CameraChannel, GaussianChannel, PoissonChannel
from bregmi.learning.ascent import Workers
from bregmi.learning.closed_form import choose_regularization
from bregmi.learning.decoder import Decoder, fit_decoder, judge, measure
from bregmi.learning.design import Design
from bregmi.learning.error_bars import ErrorBars
from bregmi.learning.feature_basis import signed, units
from bregmi.learning.given import baseline_rows, private_rows, random_directions
from bregmi.learning.moments import class_means, whitener, within_covariance
from bregmi.learning.priors import atoms_of, check_room, gaussians_of, shifted
from bregmi.learning.readout import Prediction, Reconstruction
from bregmi.learning.rows import chosen_rows, split, typical_rows, varied
from bregmi.learning.search import Search, Trial
from bregmi.learning.sensor import FittedProjection
from bregmi.learning.table import Table
from bregmi.learning.task import Task, dense

# A channel needs some noise, so an exact instrument gets this share of a measurement's variance.
_LEAST_NOISE = 1e-8
# A fit changes the process's limit on BLAS threads, and has threads of its own, so fits take turns.
_TURN = threading.Lock()


def learn(task: Task) -> FittedProjection:
    check_room(task)
    # A very bright row is an outlier only if its brightness counts.
    task, gain = _in_photons(task if task.detector.reads_shape else chosen_rows(task))
    task = chosen_rows(task) if task.detector.reads_shape else task
    centre = unit = None
    if task.targets is not None and task.classes is None:
        centre, unit = task.targets.mean(0), task.targets.std(0)
        task = task._replace(targets=(task.targets - centre) / np.where(unit > 0, unit, 1))
    # The products are small, and idle BLAS threads would spin on the cores that JAX needs.
    with _TURN, threadpool_limits(1, "blas"), warnings.catch_warnings(), Workers() as workers:
        # Here, as filters of warnings cannot safely be changed from the workers' threads.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        search = _best_units(task, workers)
        if task.method != "information":
            trial = search.decoded([baseline_rows(search.table, task.method)] * len(search.folds))
        elif task.variation.nuisance is not None:
            trial = search.decoded([private_rows(search.table, fold) for fold in search.folds])
        else:
            trial = search.best(baseline_rows(search.table, "pca"))
        sensor = _assemble(search.table, trial)._replace(
            gain=gain, usual_total=float(task.X.sum(1).mean()) / gain
        )
    if sensor.prediction is None or centre is None:
        return sensor
    verdict, table = trial.verdict, search.table
    rows = len(table.held) // table.judged_copies
    bars = ErrorBars.fit(verdict.guesses, table.targets[table.held], verdict.brightness, rows)
    prediction = sensor.prediction._replace(centre=centre, unit=unit, error_bars=bars)
    return sensor._replace(prediction=prediction)


def _in_photons(task: Task) -> tuple[Task, float]:
    """And the photons for each unit of X. If only shapes count, every row gets the mean light."""
    if not task.detector.counts_photons:
        return task, 1.0
    totals = task.X.sum(1)
    if totals.mean() <= 0:
        raise ValueError("X must hold some light for a Poisson channel, but it is all zero")
    gain = 1.0 if task.photons is None else task.photons / totals.mean()
    scales = np.full(len(totals), gain)
    if task.detector.reads_shape:
        # A dark frame has no shape, and scaling it would only amplify its noise.
        scales *= totals.mean() / np.where(totals > abs(task.X).sum(1) / 7, totals, np.inf)
    return task._replace(X=sparse.diags_array(scales) @ task.X), float(gain)


def _best_units(task: Task, workers: Workers) -> Search:
    """Features keep their own units, unless a common one is clearly better for a linear design."""
    seen, folds = varied(task), split(task)
    needed = random_directions(task) if task.method == "random" else None

    def prepare(scale: np.ndarray) -> Search:
        table = Table.of(task, seen, scale, folds, needed)
        return Search(table, choose_regularization(table, task.m), workers)

    first, *others = workers.map(prepare, units(task, seen))
    losses = first.regularization.losses
    return next((s for s in others if s.table.clearly_less(s.regularization.losses, losses)), first)


def _assemble(table: Table, trial: Trial) -> FittedProjection:
    task, design = table.task, trial.designs[-1]
    decoder = fit_decoder(table, design, table.whole, table.targets)
    decoder = decoder._replace(weights=trial.verdict.weights)
    whole = [_completed(each, task.m) for each in trial.designs]
    if table.detector.counts_photons:
        sensor, mix = _filters(task, design.phi)
        whole_mix = mix
    else:
        sensor, rows = _gaussian_rows(table, whole[-1])
        mix, whole_mix = (np.linalg.lstsq(rows.T, each.phi.T)[0] for each in (design, whole[-1]))
    if task.targets is None:
        return sensor._replace(reconstruction=_reconstruction(table, sensor, design, decoder, mix))
    whole = [each._replace(network=None) for each in whole]
    weights = judge(table, whole, table.leading).weights
    of_rows = fit_decoder(table, whole[-1], table.whole, table.leading)._replace(weights=weights)
    reconstruction = _reconstruction(table, sensor, whole[-1], of_rows, whole_mix)
    return sensor._replace(prediction=Prediction(mix, decoder), reconstruction=reconstruction)


def _completed(design: Design, m: int) -> Design:
    """Gaussian measurements that the target does not need go to the principal axes."""
    if design.detector.counts_photons or len(design.rows) == m:
        return design
    candidates = np.hstack([design.rows.T, np.eye(design.rows.shape[1], m)])
    return design._replace(rows=np.linalg.qr(candidates[:, :m])[0].T)


def _filters(task: Task, distinct: np.ndarray) -> tuple[FittedProjection, np.ndarray]:
    """And the matrix that sums the detectors behind the copies of each `distinct` filter."""
    mix = np.eye(len(distinct))[np.arange(task.m) % len(distinct)]
    phi, detector = mix / mix.sum(0) @ np.where(distinct < 1e-12, 0, distinct), task.detector
    channel: PoissonChannel | CameraChannel = PoissonChannel(phi, detector.dark_current)
    if detector.read_variance:
        channel = CameraChannel(phi, detector.dark_current, read_noise=detector.read_variance**0.5)
    return FittedProjection(phi, channel, atoms_of(task), np.zeros(phi.shape[1])), mix


def _gaussian_rows(table: Table, design: Design) -> tuple[FittedProjection, np.ndarray]:
    """The user's mix of the design's rows, and that mix as rows that measure the scores."""
    task, basis, nuisance = table.task, table.basis, table.task.variation.nuisance
    rows, noise = np.linalg.qr(design.rows.T)[0].T, _LEAST_NOISE
    if task.has_free_units:
        rows = _standardized(table, rows, design.ridge)
    else:
        rows *= basis.scale[0]
        noise = task.noise or _LEAST_NOISE * basis.level * basis.scale[0] ** 2
    outside = basis.rows_outside(rows)
    phi = signed(outside)
    rows = rows * np.sign((phi * outside).sum(1, keepdims=True))
    # The ridge that guards the design would blur a posterior, so the prior has only a little.
    prior = gaussians_of(table, task.X, task.classes, rows, min(design.ridge / 4, basis.level / 20))
    if nuisance is not None:
        nuisance = nuisance[typical_rows(nuisance)]
        nuisance = shifted(gaussians_of(table, nuisance, None, rows, 0), nuisance.mean(0))
    channel = GaussianChannel(phi, noise, input_noise=nuisance)
    prior = shifted(prior, task.X.mean(0) - basis.origin)
    return FittedProjection(phi, channel, prior, basis.origin), rows


def _standardized(table: Table, rows: np.ndarray, ridge: float) -> np.ndarray:
    """Mixes of orthonormal `rows` with unit spread: within classes, the most telling first."""
    y, floor = table.scores @ rows.T, ridge * np.eye(len(rows))
    if not table.has_classes:
        return whitener(y.T @ y / len(y) + floor).T @ rows
    means = class_means(y, table.targets)[table.targets]
    within = within_covariance(y, table.targets) + floor
    return scipy.linalg.eigh(means.T @ means / len(y), within)[1][:, ::-1].T @ rows


def _reconstruction(
    table: Table, sensor: FittedProjection, design: Design, decoder: Decoder, mix: np.ndarray
) -> Reconstruction:
    task, scale, rows = table.task, table.basis.scale, table.task.X.shape[0]
    measured = measure(table, design, table.whole.kept, _LEAST_NOISE * table.basis.level)
    mean = measured.clean.mean(0)
    centred = (measured.clean - mean).reshape(-1, rows, len(mean)).mean(0)
    cross = (task.X.T @ centred).T - np.outer(centred.sum(0), task.X.mean(0))
    gains = np.linalg.solve(measured.covariance, cross / rows) / scale
    axes = table.basis.axes[:, : table.leading.shape[1]].T
    tail = (gains - gains @ axes.T @ axes) * scale
    inverse = None
    if not (table.detector.counts_photons or table.noise or task.is_varied):
        inverse = np.linalg.pinv(sensor.phi * scale).T * scale
    centre = task.X.mean(0) - sensor.origin - mean @ tail
    return Reconstruction(mix, decoder, centre, axes * scale, tail, inverse, _limits(task))


def _limits(task: Task) -> np.ndarray:
    """An extreme value is a limit if many features pile up at it, as pixels do at black."""
    sample, limits = dense(task.X[:64]), np.array([-np.inf, np.inf])
    for side, extreme in enumerate([task.X.min(), task.X.max()]):
        piled = (sample == extreme) & (np.ptp(sample, axis=0) > 0)
        if len(sample) >= 16 and (piled.sum(0) >= 3).mean() > 0.25:
            limits[side] = extreme
    if task.detector.counts_photons and task.X.min() >= 0:
        limits[0] = max(limits[0], 0)
    return limits
