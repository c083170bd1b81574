"""The estimators, with default options, against what a user would write, on held-out rows.

Each rival is given the best of its settings on the test rows. Times include compilation, and a
refit is a second fit of the same shapes. `meats.npz` and `tecator.npz` are read from the folder in
BREGMI_DATA, and are skipped if they are not there; docs/data.md says what they hold.
"""

import argparse
import os
import runpy
from pathlib import Path

import jax
import numpy as np
import table_rivals as rivals
from sklearn.model_selection import GroupKFold
from timing import seconds, table

from bregmi import datasets
from bregmi.sklearn import InformationProjection, InformationRegressor

REPEATS = 4  # draws of the photon noise for each test row
# The data, its training rows, m and the photons.
CASES = {
    "photons": [
        ("usps", None, 16, 20),
        ("usps", None, 6, 100),
        ("usps", None, 12, 1e3),
        ("usps", 1000, 2, 1e4),
        ("usps", 200, 12, 1e3),
        ("indian_pines", None, 8, 1e5),
        ("indian_pines", None, 8, 1e7),
        ("indian_pines", 2000, 48, 1e6),
        ("indian_pines", 320, 8, 1e6),
        ("meats", None, 4, 1e7),
    ],
    "gaussian": [
        ("usps", None, 2, None),
        ("usps", None, 8, None),
        ("usps", 1000, 24, None),
        ("usps", 200, 4, None),
        ("indian_pines", None, 4, None),
        ("indian_pines", 2000, 8, None),
        ("indian_pines", 2000, 48, None),
        ("indian_pines", 200, 8, None),
        ("meats", None, 2, None),
    ],
    "reconstruction": [
        ("usps", None, 16, 300),
        ("usps", None, 32, 1e4),
        ("usps", 200, 2, 20),
        ("usps", 2000, 8, None),
        ("indian_pines", None, 6, 1e6),
        ("indian_pines", 200, 48, 1e7),
        ("tecator", None, 4, 1e7),
    ],
    "regression": [
        ("tecator", None, 3, None),
        ("tecator", None, 4, 1e7),
        ("tecator", None, 8, 1e5),
    ],
}


def splits(name, rows, photons):
    """X, y, groups, and the test rows with their truth. Small sets have four folds by group."""
    if name in ("meats", "tecator"):
        path = Path(os.environ.get("BREGMI_DATA", ""), f"{name}.npz")
        if not path.exists():
            return []
        with np.load(path) as data:
            X, y, groups = data["X"].astype(float), data["y"], data["groups"]
        if name == "tecator":  # absorbances
            X, y = 10**-X if photons else X, y.astype(float)[:, None]
        return [(X[a], y[a], groups[a], X[b], y[b]) for a, b in GroupKFold(4).split(X, y, groups)]
    data, rng = datasets.load(name), np.random.default_rng(0)
    X, y, order = np.asarray(data.X, float), data.y.astype(int), rng.permutation(len(data.y))
    is_test = np.arange(len(y)) >= len(y) // 2 if data.split is None else data.split[order] == 1
    train, test = order[~is_test][:rows], order[is_test]
    return [(X[train], y[train], None, X[test], y[test])]


def fit(estimator, m, photons, X, y, groups, test):
    """The model, its measurements of the test rows, and the times of a first fit and a refit."""
    light = {"channel": "poisson", "photons": photons, "dark_current": rivals.DARK}
    model = estimator(m, random_state=0, **(light if photons else {}))
    jax.clear_caches()
    times = [seconds(model.fit, X, y, groups=groups)[0] for _ in range(2)]
    repeated = np.tile(test, (REPEATS, 1))
    return model, model.measure(repeated, 0) if photons else model.transform(repeated), times


def end_to_end(X, y, test, m, photons):
    jax.clear_caches()
    return seconds(lambda: list(rivals.predictions(X, y, test, m, photons, REPEATS)))


def classes(m, photons, X, y, groups, test, truth):
    """Our accuracy, each rival's, our confidence, and the times."""
    model, Y, times = fit(InformationProjection, m, photons, X, y, groups, test)
    probs, (time, guesses) = model.predict_proba_measured(Y), end_to_end(X, y, test, m, photons)
    if groups is not None and not photons:
        guesses += rivals.lda_variants(X, y, test)
    ours = (model.classes_[probs.argmax(1)] == np.tile(truth, REPEATS)).mean()
    return ours, [(each == truth).mean() for each in guesses], probs.max(1).mean(), [*times, time]


def reconstruction(m, photons, X, _, groups, test, _truth):
    """Squared errors, as shares of the variance."""
    model, Y, times = fit(InformationProjection, m, photons, X, None, groups, test)
    test = np.tile(test, (REPEATS, 1))
    time, linear = seconds(rivals.linear_reconstruction, X, test, m, photons)
    total = ((test - X.mean(0)) ** 2).sum()
    ours, theirs = (((x - test) ** 2).sum() / total for x in (model.inverse_transform(Y), linear))
    return ours, [theirs], np.nan, [*times, time]


def regression(m, photons, X, y, groups, test, truth):
    """Squared errors, and the coverage of our 95% intervals. PLS sees every band, with no noise."""
    model, Y, times = fit(InformationRegressor, m, photons, X, y, groups, test)
    values, deviations = model.predict_measured(Y, return_std=True)
    errors, (time, guesses) = (
        values - np.tile(truth, (REPEATS, 1)),
        end_to_end(X, y, test, m, photons),
    )
    guesses += [] if photons else [rivals.tuned_pls(X, y, groups, test)]
    theirs = [((each - truth) ** 2).mean() for each in guesses]
    return (errors**2).mean(), theirs, (abs(errors) < 1.96 * deviations).mean(), [*times, time]


def race(section):
    trial = {"reconstruction": reconstruction, "regression": regression}.get(section, classes)
    lines, leads = [], []
    for name, rows, m, photons in CASES[section]:
        if not (folds := splits(name, rows, photons)):
            continue
        results = zip(*(trial(m, photons, *fold) for fold in folds), strict=True)
        ours, theirs, trust, times = (np.mean(each, 0) for each in results)
        theirs = theirs.max() if trial is classes else theirs.min()
        ours, theirs = np.sqrt([ours, theirs]) if trial is regression else (ours, theirs)
        leads.append(100 * (ours - theirs) if trial is classes else ours / theirs)
        setting = [name, f"{len(folds[0][0]):,}", m, f"{photons:,.0f}" if photons else "none"]
        scores = [
            f"{ours:#.3g}",
            f"{theirs:#.3g}",
            f"{leads[-1]:{'+.1f' if trial is classes else '.2f'}}",
        ]
        lines.append([*setting, *scores, f"{trust:.3f}", "{:.1f} / {:.1f} / {:.1f}".format(*times)])
    header = [
        "Data",
        "Rows",
        "m",
        "Photons",
        "Ours",
        "Rival",
        "Lead" if trial is classes else "Ratio",
    ]
    header += ["Confidence" if trial is classes else "Coverage", "Fit / refit / rival, s"]
    if trial is reconstruction:
        header, *lines = (line[:7] + line[8:] for line in [header, *lines])
    return f"{table(header, lines)}\n\nThe mean {header[6].lower()} is {np.mean(leads):.2f}."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rival", help="a Python file whose `predictions` replaces end to end")
    options = parser.parse_args()
    if options.rival:
        rivals.predictions = runpy.run_path(options.rival)["predictions"]
    for section in options.only:
        print(f"{section}\n\n{race(section)}\n", flush=True)


if __name__ == "__main__":
    main()
