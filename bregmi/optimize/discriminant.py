"""Measurements that tell classes apart, from labelled rows: starts, regularisation, restarts."""

import numpy as np
import scipy.linalg

from bregmi.optimize.log_loss import Loss, Sample
from bregmi.optimize.moments import (
    class_means,
    clearly_less,
    find_clusters,
    held_out_rows,
    principal_axes,
    with_discriminants,
    within_covariance,
    within_variance,
)

_MAX_ROWS = 2**15
_MAX_LOGITS = 2**24  # rows × classes
_MAX_TUNED = 16  # a step costs m², and later rows gain little over their start
_FEW_AXES = 128
_CLUSTERS = 3
_COMPARED_CLASSES = 16
_SPREAD = 0.25  # the weight of unequal covariances, beside unequal means, in a start
_MAX_RESTARTS, _STARTS_KEPT = 20, 6
_SCREENING_ROWS, _SCREENING_AXES = 4000, 24
_RATIO = 4.0  # between the ridges that are tried
_EVIDENCE = 2.0  # standard errors, as one split of the rows is easily misled
_TAIL = 0.7  # unlike an instrument's noise, the ways in which new rows differ have a heavy tail
_ROUNDS = 8
# A floor too early would give up a whole class that starts out wrong.
_EARLY, _LATE, _MISTAKES = Loss(1.0, 0.05), Loss(1.5, 0.5), Loss(4.0, 0.5)


def _search_space(seed: int, x: np.ndarray, classes: np.ndarray, m: int) -> np.ndarray:
    """Every principal axis, or if the last hold little, the leading ones and the discriminants."""
    (rows, n), leading = x.shape, _FEW_AXES - min(classes.max() + 1, 32)
    axes = principal_axes(seed, x, n)
    variances = ((x[:2048] @ axes) ** 2).mean(0)
    is_short = variances[leading:].sum() < 0.1 * variances.sum()
    if n <= _FEW_AXES or rows < 8 * n or m > leading or not is_short:
        return axes
    first = held_out_rows(rows)
    spread = variances + 1e-3 * variances[leading] + 1e-300
    means = class_means(x[first:], classes[first:]) @ axes / spread
    return with_discriminants(axes[:, :leading], means[:, leading:] @ axes[:, leading:].T)


class _Search:
    """One problem in the basis of its principal axes, scaled to unit variance within classes."""

    def __init__(self, seed: int, x: np.ndarray, classes: np.ndarray, m: int, noise: float) -> None:
        count = min(_MAX_ROWS, _MAX_LOGITS // (classes.max() + 1))
        x, self.classes = x[:count], classes[:count]
        self.rng, self.m = np.random.default_rng(seed), min(m, _MAX_TUNED)
        n, self.axes = x.shape[1], _search_space(seed, x, self.classes, m)
        x = x @ self.axes
        self.unit = np.sqrt(within_variance(x, self.classes) * x.shape[1] / n)
        self.x, self.noise = x / self.unit, noise / self.unit**2

    def added(self, ridge: float) -> float:
        """The variance that is added in every direction."""
        return max(self.noise + ridge, 1e-6)

    def directions(self, x: np.ndarray, classes: np.ndarray, ridge: float) -> np.ndarray:
        """Where the classes' means, and then their covariances, differ most, at unit spread."""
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
        return scipy.linalg.eigh(contrast, noisy)[1][:, ::-1]

    def sample(self, x: np.ndarray, classes: np.ndarray, view: np.ndarray, most: int) -> Sample:
        """The rows, with each class in up to `most` clusters as the directions `view` show it."""
        clusters = find_clusters(self.rng, x @ view, classes, most)
        return Sample(self.rng, x, *clusters, self.m, 0.0 if self.noise else _TAIL)

    def regularize(self, steps: int) -> tuple[float, int]:
        """A ridge and a number of clusters for each class, both chosen on held-out rows.

        The ridge walks down until those rows clearly lose, or else up while they clearly gain.
        """
        # Of the variance within classes. More measurements, and fewer rows for each axis, overfit.
        (rows, d), size = self.x.shape, held_out_rows(len(self.x))
        first = min(0.05 * min(self.m, 8) ** 1.25 * max(30 * d / rows, 1) ** 0.5, 1.0)
        first = max(first - self.noise, first / _RATIO**2)  # the instrument's noise serves as well
        if size < 2:
            return first, 1
        folds = []
        for number in range(int(np.clip(600 // size, 1, 5))):
            held, kept = np.split(np.roll(np.arange(len(self.x)), -number * size), [size])
            x, classes = self.x[kept], self.classes[kept]
            # Every trial goes on from one design, so that local optima do not decide among them.
            start = self.directions(x, classes, first)[:, : self.m]
            samples = {most: self.sample(x, classes, start, most) for most in (1, _CLUSTERS)}
            start = samples[1].descend(start, self.added(first), _EARLY, steps)[1]
            seen = self.rng.normal(self.x[held], self.noise**0.5)
            folds.append((samples, start, seen, self.classes[held]))

        def losses(ridge: float, most: int = 1) -> np.ndarray:
            noise, parts = self.added(ridge), []
            for samples, start, *held in folds:
                design = samples[most].descend(start, noise, _LATE, steps)[1]
                # Added noise makes q too modest, and few rows too bold.
                trials = [Loss(sharpness, 0) for sharpness in (0.5, 1, 2, 4)]
                parts.append([samples[most].probabilities(design, noise, t, *held) for t in trials])
            table = -np.log(np.hstack(parts) + _LATE.floor)
            return table[table.mean(1).argmin()]

        # Far below the noise, or the variance of a typical axis, a ridge no longer matters.
        lowest = max(min(np.median(self.x.var(0)), 1) / 16, self.noise / 4, 1e-6)
        best, least = first, losses(first)
        for ratio in (1 / _RATIO, _RATIO):
            ridge = best
            while lowest < ridge * ratio if ratio < 1 else ridge == best < 100:
                ridge *= ratio
                trial = losses(ridge)
                if clearly_less(trial, least, _EVIDENCE):
                    best, least = ridge, trial
                elif clearly_less(least, trial):
                    break
            if best != first:
                break
        # Where one Gaussian a class does as well, it leaves the simpler arrangement.
        return best, _CLUSTERS if clearly_less(losses(best, _CLUSTERS), least, _EVIDENCE) else 1

    def multistart(self, directions: np.ndarray, ridge: float, most: int, steps: int) -> np.ndarray:
        """The best of several starts. Short searches on few rows and axes screen them first.

        Local optima are ways to arrange many classes in few dimensions, so that sets their number.
        """
        classes, m, noise = self.classes.max() + 1, self.m, self.added(ridge)
        starts = min(round(2 * (classes / m) ** 2), _MAX_RESTARTS, max(4096 // classes, 1))
        if starts < 2:
            return directions[:, :m]
        leading = directions[:, : max(_SCREENING_AXES, 2 * m)]
        axes, directions = np.linalg.qr(leading)
        rows, count = max(_SCREENING_ROWS, 16 * classes), min(len(directions), max(m, classes))
        view = directions[:, : min(count, 2 * m)]
        subsample = self.sample(self.x[:rows] @ axes, self.classes[:rows], view, most)
        mixes = [np.eye(count, m), *self.rng.standard_normal((starts - 1, count, m))]
        initial = [directions[:, :count] @ mix for mix in mixes]
        screened = [subsample.descend(start, noise, _EARLY, 2 * steps) for start in initial]
        screened.sort(key=lambda result: result[0])
        # Starts that end at the same loss have found the same arrangement.
        distinct = np.flatnonzero(np.diff([value for value, _ in screened], prepend=-np.inf) > 1e-3)
        final = self.sample(self.x, self.classes, axes @ view, most)
        chosen = [axes @ screened[i][1] for i in distinct[: min(_STARTS_KEPT, -(-starts // 3))]]
        designs = [final.descend(start, noise, _LATE, steps)[1] for start in chosen]
        quiet = self.added(ridge / _RATIO)
        mistakes = [final.value_and_gradient(each, quiet, _MISTAKES)[0] for each in designs]
        return designs[np.argmin(mistakes)]

    def polish(self, design: np.ndarray, ridge: float, most: int, steps: int) -> np.ndarray:
        """The mean of designs under fresh noise and clusters, which cancels what each owes them."""
        noise, designs = self.added(ridge), []
        noisy = within_covariance(self.x, self.classes) + noise * np.eye(len(design))
        for number in range(_ROUNDS + 1):
            # Split classes on every other round, as even simple ones are not quite Gaussian.
            sample = self.sample(self.x, self.classes, design, _CLUSTERS if number % 2 else most)
            design = sample.descend(design, noise, _LATE, -(-steps // 2))[1]
            designs.append(design)
        # Any mix of a design's columns is as good, so each is first mixed to match the last.
        last = noisy @ design
        return np.mean([each @ np.linalg.pinv(last.T @ each) for each in designs[1:]], axis=0)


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
    """Orthonormal rows (m, n) that keep the classes of the rows `x`, and the ridge.

    Args:
        x: centred, and in random order.
        noise: the variance that the instrument adds to each measurement.
        ridge: a further variance, which regularises; None chooses it on held-out rows.
        steps: of each of the many ascents.
    """
    search = _Search(seed, x, classes, m, noise)
    level, most = search.regularize(steps) if ridge is None else (ridge / search.unit**2, _CLUSTERS)
    directions = search.directions(search.x, search.classes, level)
    design = search.polish(search.multistart(directions, level, most, steps), level, most, steps)
    if m > search.m:
        # Further rows are the mixes of the best directions that are least like the tuned ones.
        overlap = np.linalg.solve(directions, design)[:m]
        design = np.hstack([design, directions[:, :m] @ np.linalg.svd(overlap)[0][:, search.m :]])
    return (search.axes @ np.linalg.qr(design)[0]).T, level * search.unit**2
