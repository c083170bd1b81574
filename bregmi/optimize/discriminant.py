"""Measurements that tell classes apart, from labelled rows: starts, regularisation, restarts."""

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.special import logsumexp

from bregmi.optimize.log_loss import Model, Rows, ascend, padded

_MAX_ROWS = 2**16
_ALL_AXES, _FEW_AXES = 512, 128
_COMPONENTS = 3
_COMPARED_CLASSES = 16
_SPREAD = 0.25  # the weight of unequal covariances, beside unequal means, in a start
_MAX_RESTARTS = 24
_RATIO = 4.0  # between the variances that are tried
_TEMPERATURES = (0.25, 0.5, 1.0, 1.5, 2.5)


def principal_axes(seed: int, x: np.ndarray, count: int) -> np.ndarray:
    """The `count` leading axes of the centred rows `x`, as orthonormal columns."""
    if x.shape[1] <= _ALL_AXES:
        return np.linalg.eigh(x.T @ x)[1][:, ::-1][:, :count]
    from sklearn.utils.extmath import randomized_svd

    axes = randomized_svd(x, min(count, len(x)), n_iter=3, random_state=seed)[2].T
    spare = np.random.default_rng(seed).standard_normal((len(axes), count - axes.shape[1]))
    return np.linalg.qr(np.hstack([axes, spare]))[0]


def class_means(x: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """One row for each class up to the largest; that of an absent class is zero."""
    members = scipy.sparse.csr_array((np.ones(len(x)), (classes, np.arange(len(x)))))
    return members @ x / np.maximum(members.sum(1), 1)[:, None]


def _search_space(seed: int, x: np.ndarray, classes: np.ndarray, m: int) -> np.ndarray:
    """Orthonormal columns: every principal axis, or the leading ones and the discriminants beyond.

    The discriminants leave out the first fifth of the rows, which will judge the ridge.
    """
    rows, n = x.shape
    count = min(classes.max() + 1, 32)
    means = class_means(x[rows // 5 :], classes[rows // 5 :])
    if n <= _ALL_AXES:
        axes, leading = principal_axes(seed, x, n), _FEW_AXES - count
        variances = ((x[:2048] @ axes) ** 2).mean(0)
        is_short = variances[leading:].sum() < 0.1 * variances.sum()
        if n <= _FEW_AXES or rows < 8 * n or m > leading or not is_short:
            return axes
        spread = variances + 1e-3 * variances[leading] + 1e-300
        axes, means = axes[:, :leading], (means @ axes / spread)[:, leading:] @ axes[:, leading:].T
    else:
        axes = principal_axes(seed, x, max(m, min(rows, 2 * _FEW_AXES - count)))
        if axes.shape[1] >= rows:
            return axes
    beyond = np.linalg.svd(means - means @ axes @ axes.T, full_matrices=False)[2][:count]
    return np.linalg.qr(np.hstack([axes, beyond.T]))[0]


class _Search:
    """One problem in the basis of its principal axes, scaled to unit variance within classes."""

    def __init__(self, seed: int, x: np.ndarray, classes: np.ndarray, m: int, noise: float) -> None:
        self.rng, self.m = np.random.default_rng(seed), m
        order = self.rng.permutation(len(x))[:_MAX_ROWS]
        x, self.classes = x[order], classes[order]
        n, self.axes = x.shape[1], _search_space(seed, x, self.classes, m)
        x = x @ self.axes
        self.unit = np.sqrt(within_variance(x, self.classes) * x.shape[1] / n)
        self.x = x / self.unit
        self.variances = self.x.var(0)
        self.noise = noise / self.unit**2
        self.components = _COMPONENTS
        # Of the variance within classes. More measurements overfit more, so they start higher.
        self.first_ridge = float(np.clip(m / 16, 0.125, 0.5))
        self.rows = Rows.of(self.rng, self.x, self.classes)

    def added(self, ridge: float) -> float:
        """The variance that is added in every direction."""
        return max(self.noise + ridge, 1e-6)

    def directions(self, kept: np.ndarray, ridge: float) -> np.ndarray:
        """Where the classes' means, and then their covariances, differ most, at unit spread."""
        x, classes = self.x[kept], self.classes[kept]
        means, sizes, d = class_means(x, classes), np.bincount(classes), x.shape[1]
        residuals = x - means[classes]
        within = residuals.T @ residuals / len(x)
        noisy = within + self.added(ridge) * np.eye(d)
        contrast = (means.T * sizes) @ means / len(x)
        precision = np.linalg.inv(noisy)
        for label in np.argsort(-sizes)[: min(_COMPARED_CLASSES, np.count_nonzero(sizes))]:
            own = residuals[classes == label]
            gap = own.T @ own / len(own) - within
            # Few rows for each axis give a gap by chance alone.
            weight = _SPREAD * len(own) / len(x) * len(own) / (len(own) + 4 * d)
            contrast += weight * gap @ precision @ gap
        count = min(d, max(self.m, min(len(sizes), 4 * self.m)))
        return scipy.linalg.eigh(contrast, noisy, subset_by_index=(d - count, d - 1))[1][:, ::-1]

    def start(self, phi: np.ndarray, kept: np.ndarray) -> Model:
        """Components halfway between each class's mean and some of its rows."""
        y, classes = self.x[kept] @ phi, self.classes[kept]
        members = [np.flatnonzero(classes == label) for label in np.unique(classes)]
        picks = np.concatenate([self.rng.choice(each, self.components) for each in members])
        centres = (y[picks] + class_means(y, classes)[classes[picks]]) / 2
        return Model.of(phi, centres, classes[picks], _COMPONENTS * len(members))

    def train(self, model: Model, kept: np.ndarray, ridge: float, steps: int) -> tuple:
        """The model after `steps` on the `kept` rows, which are a cyclic run, and its loss."""
        spreads = padded(self.variances, len(model.phi))[:, None] + 3 * self.added(ridge)
        deviation, reach = np.float32(self.added(ridge) ** 0.5), (spreads**-0.5).astype(np.float32)
        run = int(kept[0]), len(kept)
        return jax.device_get(ascend(model, self.rows, *run, deviation, reach, steps))

    def held_out_losses(self, model: Model, held: np.ndarray) -> np.ndarray:
        """Each row's log-loss, at the best temperature, as added noise makes q too modest."""
        white = np.asarray(self.rows.noise)[: len(held), : self.x.shape[1]]
        logits = model.logits(self.x[held] + self.noise**0.5 * white)
        logits = np.multiply.outer(_TEMPERATURES, logits)
        own = np.where(model.labels == self.classes[held, None], logits, -1e30)
        losses = np.minimum(logsumexp(logits, -1) - logsumexp(own, -1), 7)
        return losses[losses.mean(1).argmin()]

    def regularize(self, steps: int) -> float:
        """Set the number of components and return a ridge, both chosen on held-out rows.

        The ridge walks down until those rows clearly lose, or else up while they clearly gain.
        """
        count = len(self.x)
        size = min(count // 5, 2000)
        if size < 2:
            return self.first_ridge
        folds = []
        for number in range(int(np.clip(400 // size, 1, 3))):
            held, kept = np.split(np.roll(np.arange(count), -number * size), [size])
            # Every trial goes on from one design, so that local optima do not decide among them.
            start = self.start(self.directions(kept, self.first_ridge)[:, : self.m], kept)
            phi = self.train(start, kept, self.first_ridge, steps)[0].phi[
                : self.x.shape[1], : self.m
            ]
            folds.append((held, kept, phi))

        def losses(ridge: float) -> np.ndarray:
            parts = []
            for held, kept, phi in folds:
                model = self.train(self.start(phi, kept), kept, ridge, steps)[0]
                parts.append(self.held_out_losses(model, held))
            return np.concatenate(parts)

        # Far below the noise, or the variance of a typical axis, a ridge no longer matters.
        lowest = max(min(np.median(self.variances), 1) / 16, self.noise / 4, 1e-6)
        best, least = self.first_ridge, losses(self.first_ridge)
        for ratio in (1 / _RATIO, _RATIO):
            ridge = best
            while lowest < ridge * ratio if ratio < 1 else ridge == best < 100:
                ridge *= ratio
                trial = losses(ridge)
                if clearly_less(trial, least):
                    best, least = ridge, trial
                elif clearly_less(least, trial):
                    break
            if best != self.first_ridge:
                break
        # Where one Gaussian a class does as well, it leaves the simpler arrangement.
        self.components = 1
        self.components = _COMPONENTS if clearly_less(least, losses(best)) else 1
        return best

    def race(self, ridge: float, steps: int) -> np.ndarray:
        """Φᵀ from several starts, of which the best third go on for twice as long each round.

        Local optima are ways to arrange many classes in few dimensions, so that sets their number.
        """
        everything = np.arange(len(self.x))
        directions = self.directions(everything, ridge)
        count = directions.shape[1]
        mixes = [np.eye(count, self.m)]
        for _ in range(min(round(((self.classes.max() + 1) / self.m) ** 2), _MAX_RESTARTS) - 1):
            mix = self.rng.standard_normal((count, self.m)) / np.sqrt(1 + np.arange(count))[:, None]
            mixes.append(np.linalg.qr(mix)[0])
        models = [self.start(directions @ mix, everything) for mix in mixes]
        length = -(-steps // 6)
        while len(models) > 1:
            trials = [self.train(model, everything, ridge, length) for model in models]
            trials.sort(key=lambda trial: trial[1])
            models, length = [model for model, _ in trials[: -(-len(trials) // 3)]], 2 * length
        return self.train(models[0], everything, ridge, steps)[0].phi[: len(directions), : self.m]


def clearly_less(losses: np.ndarray, others: np.ndarray) -> bool:
    """Whether the mean of `losses` is the lower by over a standard error, on the same rows."""
    gain = others - losses
    return gain.mean() > max(gain.std() / len(gain) ** 0.5, 1e-3)


def within_variance(x: np.ndarray, classes: np.ndarray) -> float:
    """The mean variance of a feature within classes, or a stand-in where there is none."""
    within = float(((x - class_means(x, classes)[classes]) ** 2).mean())
    return max(within, 1e-4 * float((x**2).mean())) or 1.0


def discriminant_rows(
    seed: int,
    x: np.ndarray,
    classes: np.ndarray,
    m: int,
    *,
    noise: float,
    ridge: float | None,
    steps: int,
) -> tuple[np.ndarray, float]:
    """Orthonormal rows (m, n) that keep the classes of the centred rows `x`, and the ridge.

    Args:
        noise: the variance that the instrument adds to each measurement.
        ridge: a further variance, which regularises; None chooses it on held-out rows.
    """
    search = _Search(seed, x, classes, m, noise)
    level = search.regularize(-(-steps // 4)) if ridge is None else ridge / search.unit**2
    rows = np.linalg.qr(search.race(level, steps))[0].T
    return rows @ search.axes.T, level * search.unit**2
