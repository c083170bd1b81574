"""Figure 1 of Wang et al.: random, offline and online designs for a log-normal mixture.

    python benchmarks/wang_figure1.py [--rows 2 5 10] [--runs 100] [--figure FILE]

Every design has tr ΦΦᵀ = 1, so an online row has energy 1/m. All methods measure the same signals
and share one estimator. Recovery uses designs for I(X;Y), and classification designs for I(C;Y).
Offline designs are made on draws from the prior, and online ones on draws from the posterior.
"""

import argparse
import collections
import itertools

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from timing import table
from tqdm import tqdm

import bregmi as bm
from bregmi import plots

N = 100
READINGS = {"variance 0.04": 0.2, "s.d. 0.04": 0.04}  # of the entries of A
METHODS = ("random", "offline", "online")
MEASURES = {"signal": "fractional error", "class": "class accuracy"}
OFFLINE_ATOMS, OFFLINE_EFFORT = 8192, {"steps": 300, "num_samples": 128}
ONLINE_EFFORT = {"steps": 100, "num_samples": 32, "num_atoms": 512}
SIGNAL_KEY, DESIGN_KEY, BELIEF_KEY = jax.random.split(jax.random.key(0), 3)


def mixture(deviation):
    """Section VI-A, with σ² = 0.01, which the paper does not give."""
    A = deviation * np.random.default_rng(0).normal(size=(N, 50))
    means = np.repeat([[-1], [0], [1]], N, axis=1)
    return bm.LogNormalMixture([0.5, 0.3, 0.2], means, [A @ A.T + 0.01 * np.eye(N)] * 3)


def unit_energy(phi):
    return phi / np.linalg.norm(phi, axis=(-2, -1), keepdims=True)


def designs(prior, m, target, runs):
    """For each method, what gives the rows of one round from (key, run, experiment)."""
    rng = np.random.default_rng(m)
    random = unit_energy(rng.gamma(0.1, size=(runs, m, N)))
    start = bm.PoissonChannel(unit_energy(rng.random((m, N))))
    draws = bm.Discrete.fit(DESIGN_KEY, *prior.sample(DESIGN_KEY, OFFLINE_ATOMS))
    offline = bm.design(DESIGN_KEY, start, draws, target=target, **OFFLINE_EFFORT).channel.phi
    online = {"target": target, "constraint": bm.constraints.energy(1 / m), **ONLINE_EFFORT}
    return {
        "random": lambda key, run, experiment: random[run],
        "offline": lambda key, run, experiment: np.asarray(offline),
        "online": lambda key, run, experiment: np.asarray(experiment.propose(key, **online)),
    }


def measure(blank, choose, m, run, signal):
    """The posterior after m rows. One size of experiment serves every m, so it compiles once."""
    experiment, rng = blank, np.random.default_rng([m, run])
    while (taken := len(experiment.y)) < m:
        rows = choose(jax.random.fold_in(DESIGN_KEY, run * m + taken), run, experiment)
        # Quantiles give every method the same luck, which sharpens their differences.
        counts = stats.poisson.ppf(rng.random(len(rows)), rows @ signal)
        experiment = experiment.update(rows, counts)
    return experiment.posterior(BELIEF_KEY)


def compare(deviation, sizes, runs):
    """For each target and method, the score of each run at each m."""
    prior = mixture(deviation)
    signals, classes = map(np.asarray, prior.sample(SIGNAL_KEY, runs))
    blank = bm.Experiment(bm.PoissonChannel(np.ones((1, N))), prior, capacity=max(sizes))
    scores = collections.defaultdict(list)
    for target, m in tqdm(list(itertools.product(MEASURES, sizes)), desc=f"s.d. {deviation}"):
        for method, choose in designs(prior, m, target, runs).items():
            beliefs = [measure(blank, choose, m, *case) for case in enumerate(signals)]
            if target == "signal":
                misses = np.array([belief.mean for belief in beliefs]) - signals
                scores[target, method].append((misses**2).sum(1) / (signals**2).sum(1))
            else:
                guesses = np.array([belief.class_probs for belief in beliefs]).argmax(1)
                scores[target, method].append(1.0 * (guesses == classes))
    return {case: np.array(values) for case, values in scores.items()}


def with_error(values):
    return f"{values.mean():.3f} ± {values.std(ddof=1) / len(values) ** 0.5:.3f}"


def report(results, sizes, figure):
    canvas = Figure((9, 6), layout="constrained")
    panels = iter(canvas.subfigures(2, 2).T.ravel())
    for target, name in MEASURES.items():
        lines = []
        for reading, scores in results.items():
            curves = {method: scores[target, method] for method in METHODS}
            columns = [*curves.values(), curves["online"] - curves["offline"]]
            lines += [
                [reading, m, *(with_error(c[i]) for c in columns)] for i, m in enumerate(sizes)
            ]
            plots.information_curve(
                sizes,
                {method: runs.mean(1) for method, runs in curves.items()},
                errors={
                    k: runs.std(1, ddof=1) / runs.shape[1] ** 0.5 for k, runs in curves.items()
                },
                ylabel=name,
                title=f"A with {reading}",
                figure=next(panels),
            )
        print(f"\n{name}\n\n" + table(["A", "m", *METHODS, "online − offline"], lines))
    if figure:
        # One legend above the panels, where it covers no error bar.
        legends = [axes.get_legend() for axes in canvas.axes]
        canvas.legend(
            legends[0].legend_handles, METHODS, loc="outside upper center", ncols=3, frameon=False
        )
        for legend in legends:
            legend.remove()
        canvas.savefig(figure, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=100, help="signals for each point")
    parser.add_argument("--figure", help="where to save the picture")
    parser.add_argument("--rows", type=int, nargs="+", default=[2, 5, 10], help="values of m")
    arguments = parser.parse_args()
    results = {name: compare(sd, arguments.rows, arguments.runs) for name, sd in READINGS.items()}
    report(results, arguments.rows, arguments.figure)
