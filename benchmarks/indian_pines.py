"""Classify held-out Indian Pines pixels from a few photon counts.

    python benchmarks/indian_pines.py [--online] [--figure FILE]

Radiances are scaled to a mean number of photons for each pixel. Every design is scored by the same
Bayes classifier, whose prior is the training spectra.
"""

import argparse
import warnings

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from timing import table

import bregmi as bm
from bregmi import datasets, plots

PHOTONS = (300, 3_000, 30_000)
ROWS = (2, 4, 8)
TRAINING = 2000
DARK = 0.1  # counts in each measurement
DESIGN_KEY, NOISE_KEY = jax.random.split(jax.random.key(0))


def split(data, photons):
    """The prior, and the held-out pixels with their classes."""
    X = np.asarray(data.X, float)
    train, test, known, truth = train_test_split(
        X, data.y, train_size=TRAINING, stratify=data.y, random_state=0
    )
    gain = photons / train.sum(1).mean()
    return bm.Discrete.fit(DESIGN_KEY, gain * train, known), gain * test, truth


def is_right(phi, prior, pixels, truth):
    channel = bm.PoissonChannel(phi, DARK)
    belief = bm.posterior(NOISE_KEY, channel, prior, channel.sample(NOISE_KEY, pixels))
    return np.asarray(belief.class_probs).argmax(1) == truth


def rivals(spectra, m):
    """Variants of each rival, all within the photon budget."""
    n, rng = spectra.shape[1], np.random.default_rng(m)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model = NMF(m, init="nndsvda", max_iter=1000, random_state=0)
        parts = model.fit(spectra / spectra.mean()).components_ + 1e-12
    parts /= parts.max(1, keepdims=True)
    one_detector = np.eye(m)
    return {
        "random": [one_detector[:, rng.integers(m, size=n)] for _ in range(3)],
        "band averages": [one_detector[:, np.arange(n) * m // n]],
        "NMF": [parts / parts.sum(0), one_detector[:, parts.argmax(0)]],
    }


def designed(prior, m, constraint):
    start = np.random.default_rng(0).dirichlet(np.ones(m), prior.dimension).T
    channel = bm.PoissonChannel(start, DARK)
    result = bm.design(
        DESIGN_KEY, channel, prior, target="class", constraint=constraint, num_samples=256
    )
    return np.asarray(result.channel.phi)


def filters(data, figure):
    """All m detectors at once. Each rival is given its best variant on the held-out pixels."""
    problems = {photons: split(data, photons) for photons in PHOTONS}
    spectra = np.asarray(problems[PHOTONS[0]][0].atoms)
    scores, designs = {}, {}
    for m in ROWS:
        others = rivals(spectra, m)
        for photons, problem in problems.items():
            designs[photons, m] = designed(problem[0], m, bm.constraints.photon_budget())
            scores[photons, m] = {
                name: max(is_right(phi, *problem).mean() for phi in variants)
                for name, variants in ({"designed": [designs[photons, m]]} | others).items()
            }
    names = list(scores[PHOTONS[0], ROWS[0]])
    lines = [
        [f"{photons:,}", m, *(f"{score:.3f}" for score in row.values())]
        for (photons, m), row in sorted(scores.items())
    ]
    print(table(["Photons", "m", *names], lines))
    for photons, problem in problems.items():
        every_band = is_right(np.eye(spectra.shape[1]), *problem).mean()
        print(f"{photons:,} photons, a detector for every band: {every_band:.3f}")
    truth = problems[PHOTONS[0]][2]
    commonest = np.bincount(truth).max() / len(truth)
    print(f"{len(truth):,} held-out pixels; always guessing one class: {commonest:.3f}")
    if figure:
        canvas, photons = Figure((9, 3.6), layout="constrained"), PHOTONS[1]
        left, right = canvas.subfigures(1, 2)
        plots.rows(designs[photons, 4], xlabel="band", title="Designed filters", figure=left)
        curves = {name: [scores[photons, m][name] for m in ROWS] for name in names}
        title = f"{photons:,} photons a pixel"
        plots.information_curve(ROWS, curves, ylabel="held-out accuracy", title=title, figure=right)
        canvas.savefig(figure, dpi=90)


def masks(data, pixels=1000, rounds=8, photons=PHOTONS[1]):
    """One detector behind masks shown in turn, each for an equal share of the exposure."""
    prior, test, truth = split(data, photons)
    test, truth, share = test[:pixels], truth[:pixels], bm.constraints.box(0, 1 / rounds)
    channel = bm.PoissonChannel(np.full((1, prior.dimension), 0.5 / rounds), DARK)
    effort = {"steps": 60, "num_samples": 64, "num_atoms": 256}
    run = bm.simulate_online(
        NOISE_KEY, channel, prior, test, rounds=rounds, target="class", constraint=share, **effort
    )
    random = np.random.default_rng(0).integers(2, size=(rounds, prior.dimension)) / rounds
    right = {
        "random": is_right(random, prior, test, truth),
        "offline": is_right(designed(prior, rounds, share), prior, test, truth),
        "online": np.asarray(run.class_probs[:, -1]).argmax(1) == truth,
    }
    right["online − offline"] = 1.0 * right["online"] - right["offline"]
    cells = [f"{each.mean():.3f} ± {each.std() / pixels**0.5:.3f}" for each in right.values()]
    print(table(["Photons", "Masks", *right], [[f"{photons:,}", rounds, *cells]]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--online", action="store_true", help="compare online and offline masks")
    parser.add_argument("--figure", help="where to save the picture of the filters")
    arguments = parser.parse_args()
    pines = datasets.load("indian_pines")
    if arguments.online:
        masks(pines)
    else:
        filters(pines, arguments.figure)
