"""Choosing a design: closed forms and their refinements are compared on held-out rows.

A trial is one recipe, carried out on each fold and then on all the rows. Each fold's design has
never seen that fold's held-out rows, so their error is honest, and it also weighs the decoders.
"""

import functools
from typing import NamedTuple

import numpy as np

from bregmi.learning.ascent import Workers
from bregmi.learning.closed_form import Moments, Regularization, coded_logits, descend_filters
from bregmi.learning.decoder import Verdict, judge
from bregmi.learning.design import Design
from bregmi.learning.refinement import Refinement
from bregmi.learning.table import Table

# Past `_WIDE` measurements, a design of `_CORE` is tried too, as a network that reads many
# overfits sooner. On 2,000 rows of Indian Pines it gains two points at m = 48.
_CORE, _WIDE = 12, 16
_SCREENED_RIDGES, _SCREENED_FOLDS = 4, 3
_FEW_ROWS_RIDGE = 3  # times larger for classes with few rows, where it gained a little on USPS
# The last ascent takes so many steps for each row, within limits. Filters in dim light gain until
# the most, and values need more than classes before their error is small.
_STEPS_PER_ROW, _LEAST_CLASS_STEPS, _LEAST_VALUE_STEPS, _MOST_STEPS = 1.5, 600, 1500, 6000
_SCREENING_SHARE, _LEAST_SCREENING_STEPS = 8, 300  # an eighth of the last ascent


class Trial(NamedTuple):
    """A design for each fold, then one for all the rows, and the verdict on the former."""

    designs: list[Design]
    verdict: Verdict

    @property
    def loss(self) -> float:
        return float(self.verdict.losses.mean())


class Search:
    def __init__(self, table: Table, regularization: Regularization, workers: Workers) -> None:
        self.table, self.regularization, self.workers = table, regularization, workers
        self.folds = [*table.folds, table.whole]
        least = _LEAST_CLASS_STEPS if table.has_classes else _LEAST_VALUE_STEPS
        self.steps = table.task.steps or int(
            np.clip(_STEPS_PER_ROW * len(table.x), least, _MOST_STEPS)
        )

    def best(self, baseline: np.ndarray) -> Trial:
        """The closed form, or the `baseline` rows of PCA, unless a refinement beats both."""
        table, ridge = self.table, self.regularization.ridge
        designs = self._starts(table.task.m, ridge, 0)
        plain = [designs]  # on the Gaussian channel, PCA was among the regularisations
        if table.detector.counts_photons:
            plain = [
                descend_filters(table, self._moments, designs, self.workers),
                self._given([baseline] * len(designs)),
            ]
        simple = min(self.workers.map(self._judged, plain), key=lambda trial: trial.loss)
        refined = self._refined()
        is_better = table.clearly_less(refined.verdict.losses, simple.verdict.losses, errors=0)
        return refined if is_better else simple

    def decoded(self, rows: list[np.ndarray]) -> Trial:
        """The `rows` that are given for each of the `folds`, with a network."""
        return self._judged(self._ascend([self._given(rows)], self.steps, moves=False)[0])

    def _refined(self) -> Trial:
        """Short ascents choose the ridge and the number of rows, and the best of them goes on."""
        task = self.table.task
        count = _CORE if task.m > _WIDE and task.targets is not None else task.m
        trials = self._screen_ridges(count)
        least = min(trials, key=lambda trial: trial.loss)
        # Short ascents overfit less than the long one will, so a tie goes to the larger ridge.
        number, best = next(pair for pair in enumerate(trials) if not self._beats(least, pair[1]))
        ridge = best.designs[0].ridge
        if count < task.m and self._beats(wide := self._screen(task.m, [ridge])[0], best):
            best, count = wide, task.m
        begun = best.designs + self._starts(count, ridge, number)[len(best.designs) : -1]
        # The final design goes on from the first fold's, so that it ends in the same optimum.
        return self._judged(self._ascend([[*begun, begun[0]]], self.steps)[0])

    def _screen_ridges(self, count: int) -> list[Trial]:
        """From above the largest ridge that suits the linear decoder, to below its best."""
        task, (linear, _, _, largest) = self.table.task, self.regularization
        if task.ridge is not None:
            return self._screen(count, [largest])
        if task.targets is None:
            return self._screen(count, [2 * largest, largest / 10])
        if self.table.has_classes and len(self.table.folds) > 2:
            linear, largest = (_FEW_ROWS_RIDGE * ridge for ridge in (linear, largest))
        lowest = max(min(linear, largest) / 10, largest / 1e4)
        trials = self._screen(count, list(np.geomspace(2 * largest, lowest, _SCREENED_RIDGES)))
        # A problem that no line can solve tells the linear decoder nothing about its ridge.
        while lowest > 1e-6 * largest and all(self._beats(trials[-1], t) for t in trials[:-1]):
            lowest /= 25
            trials += self._screen(count, [5 * lowest, lowest])
        return trials

    def _screen(self, count: int, ridges: list[float]) -> list[Trial]:
        """Each ridge also has a start of its own, so the best is the best of several optima."""
        table, steps = (
            self.table,
            min(max(self.steps // _SCREENING_SHARE, _LEAST_SCREENING_STEPS), self.steps),
        )
        folds = min(len(table.folds), _SCREENED_FOLDS)
        starts = [self._starts(count, ridge, number)[:folds] for number, ridge in enumerate(ridges)]
        ended = self._ascend(starts, steps)
        return self.workers.map(lambda designs: self._judged(designs, thorough=False), ended)

    def _starts(self, count: int, ridge: float, number: int) -> list[Design]:
        """The linear design of `count` distinct rows. Copies of filters fill the detectors."""
        table, designs = self.table, []
        detector = table.detector.summed(np.bincount(np.arange(table.task.m) % count))
        noise = max(ridge, self.regularization.ridge) + table.equivalent_noise
        for moments in self._moments:
            rows = moments.directions(noise, count, by_spread=table.has_classes and number % 2 == 1)
            if detector.counts_photons:
                rows = coded_logits(table, rows, table.task.rng(8, number))
            designs.append(Design(rows, ridge, detector))
        return designs

    def _given(self, rows: list[np.ndarray]) -> list[Design]:
        detector = self.table.detector.summed(np.ones(self.table.task.m, int))
        return [Design(each, self.regularization.ridge, detector) for each in rows]

    def _beats(self, trial: Trial, other: Trial) -> bool:
        return self.table.clearly_less(trial.verdict.losses, other.verdict.losses)

    def _judged(self, designs: list[Design], thorough: bool = True) -> Trial:
        return Trial(designs, judge(self.table, designs, self.table.targets, thorough))

    def _ascend(
        self, trials: list[list[Design]], steps: int, moves: bool = True
    ) -> list[list[Design]]:
        pairs = [pair for designs in trials for pair in zip(designs, self.folds, strict=False)]
        jobs = [
            self._refinement.job(*pair, steps, number, moves) for number, pair in enumerate(pairs)
        ]
        ended = zip(pairs, self.workers.descend(jobs), strict=True)
        results = iter([self._refinement.result(*pair, params, moves) for pair, params in ended])
        return [[next(results) for _ in designs] for designs in trials]

    @functools.cached_property
    def _refinement(self) -> Refinement:
        return Refinement(self.table)

    @functools.cached_property
    def _moments(self) -> list[Moments]:
        axes = None if self.table.detector.counts_photons else self.regularization.axes
        return self.workers.map(lambda fold: Moments(self.table, fold, axes), self.folds)
