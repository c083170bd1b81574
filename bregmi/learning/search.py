"""Choosing a design: closed forms and their refinements are compared on held-out rows.

A trial is one recipe, carried out on each fold and then on all the rows. Each fold's design has
never seen that fold's held-out rows, so their error is honest, and it also weighs the decoders.
"""

import functools
from typing import NamedTuple

import numpy as np

from bregmi.learning.ascent import Coordinates, Workers
from bregmi.learning.closed_form import Moments, Regularization, coded_logits, filter_job
from bregmi.learning.decoder import Verdict, judge
from bregmi.learning.design import Design
from bregmi.learning.pooling import clearly_less
from bregmi.learning.refinement import Refinement
from bregmi.learning.table import Table

# Past `_WIDE` measurements, a design of `_CORE` is tried too, as a network that reads many
# overfits sooner. On 2,000 rows of Indian Pines it gains two points at m = 48.
_CORE, _WIDE = 12, 16
_RATIO = 6.0  # between the ridges that are tried
_SCREENED_FOLDS = 3
S = dict(top=2.0, maxs=4000, mins=600, minv=2000, div=6, mscr=300, soft=1.5)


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
        rows = table.task.X.shape[0]
        self.steps = table.task.steps or int(
            np.clip(rows, S["mins"] if table.has_classes else S["minv"], S["maxs"])
        )

    @functools.cached_property
    def refinement(self) -> Refinement:
        return Refinement(self.table)

    def best(self, baseline: np.ndarray) -> Trial:
        """The simplest trial that no other clearly beats. `baseline` has the rows of PCA."""
        m = self.table.task.m
        starts = self.closed_form(m)
        plain = [self.judged(starts)]
        if self.table.detector.counts_photons:
            plain.append(self.judged([starts[0]._replace(rows=baseline)] * len(starts)))
        simple, refined = min(plain, key=lambda trial: trial.loss), self.refined(starts)
        is_better = clearly_less(refined.verdict.losses, simple.verdict.losses, 0.5)
        global LOG; LOG=f'ridge {self.regularization.ridge/self.table.basis.level:.1e} top {self.regularization.largest/self.table.basis.level:.1e} used {refined.designs[0].ridge/self.table.basis.level:.1e} k {len(refined.designs[0].phi)} common {np.ptp(self.table.basis.scale)==0} {simple.loss:.3f} {refined.loss:.3f} {is_better}' # DEBUG
        return refined if is_better else simple

    def decoded(self, rows: np.ndarray) -> Trial:
        """The given `rows`, with a network."""
        design = Design(
            rows, self.regularization.ridge, self.table.detector.summed(np.ones(self.table.task.m))
        )
        [designs] = self._ascend([[design] * len(self.folds)], self.steps, moves=False)
        return self.judged(designs)

    def closed_form(self, count: int) -> list[Design]:
        """With `count` distinct rows; filters are repeated to fill the detectors."""
        table, (ridge, axes, *_) = self.table, self.regularization
        detector = table.detector.summed(np.bincount(np.arange(table.task.m) % count))
        if not detector.counts_photons:
            moments = self.workers.map(lambda fold: Moments(table, fold, axes), self.folds)
            return [
                Design(each.directions(ridge + table.noise, count), ridge, detector)
                for each in moments
            ]
        jobs = []
        for moments in self.workers.map(lambda fold: Moments(table, fold), self.folds):
            directions = moments.directions(ridge + table.equivalent_noise, count)
            jobs.append(
                filter_job(
                    table,
                    moments,
                    ridge,
                    coded_logits(table, directions, table.task.rng(8)),
                    detector,
                )
            )
        rows = Coordinates.of(table, ridge).rows
        return [
            Design(rows(np.float64(p["rows"])), ridge, detector) for p in self.workers.descend(jobs)
        ]

    def refined(self, starts: list[Design]) -> Trial:
        """Short ascents choose the ridge and the number of rows, and the best of them goes on."""
        table, task = self.table, self.table.task
        folds, short = (
            min(len(table.folds), _SCREENED_FOLDS),
            min(max(self.steps // S["div"], S["mscr"]), self.steps),
        )

        def screen(starts: list[Design], ridges: list[float]) -> list[Trial]:
            begun = [[self._start(each, ridge) for each in starts[:folds]] for ridge in ridges]
            ended = self._ascend(begun, short)
            verdicts = self.workers.map(
                lambda each: judge(table, each, table.targets, False), ended
            )
            return list(map(Trial, ended, verdicts))

        def best_of(trials: list[Trial]) -> Trial:
            # Short ascents overfit less than the long one will, so a tie goes to the first.
            least = min(trials, key=lambda trial: trial.loss).verdict.losses
            return next(t for t in trials if not clearly_less(least, t.verdict.losses, 0.5))

        wide, is_wide = starts, task.m > _WIDE and task.targets is not None
        starts = self.closed_form(_CORE) if is_wide else starts
        top = self.regularization.largest
        ridges = [top] if task.ridge is not None else [S["top"] * top, S["top"] * top / _RATIO]
        trials = screen(starts, ridges)
        lowest = max(table.equivalent_noise / task.m / 10, 1e-9 * table.basis.level)
        while (
            task.ridge is None
            and ridges[-1] > lowest
            and any(best_of(trials) is t for t in trials[-1:])
        ):
            ridges = [ridges[-1] / _RATIO, ridges[-1] / _RATIO**2]
            trials += screen(starts, ridges)
        best = best_of(trials)
        ridge = best.designs[0].ridge
        if is_wide and (other := best_of([best, *screen(wide, [ridge])])) is not best:
            best, starts = other, wide
        begun = best.designs + [self._start(each, ridge) for each in starts[folds:-1]]
        # The final design goes on from the first fold's, so that it ends in the same optimum.
        return self.judged(self._ascend([[*begun, begun[0]]], self.steps)[0])

    def judged(self, designs: list[Design]) -> Trial:
        return Trial(designs, judge(self.table, designs, self.table.targets))

    def _start(self, design: Design, ridge: float) -> Design:
        """Filters are softened, as a logit far from zero has next to no gradient."""
        rows = design.rows
        if design.detector.counts_photons:
            rows = rows * min(S["soft"] / rows[:-1].std(), 1)
            rows[-1] = np.minimum(rows[-1], rows[:-1].max(0) - 2)
        return design._replace(rows=rows, ridge=ridge)

    def _ascend(
        self, trials: list[list[Design]], steps: int, moves: bool = True
    ) -> list[list[Design]]:
        pairs = [pair for designs in trials for pair in zip(designs, self.folds, strict=False)]
        jobs = [
            self.refinement.job(*pair, steps, number, moves) for number, pair in enumerate(pairs)
        ]
        ended = zip(pairs, self.workers.descend(jobs), strict=True)
        results = iter([self.refinement.result(*pair, params, moves) for pair, params in ended])
        return [[next(results) for _ in designs] for designs in trials]
