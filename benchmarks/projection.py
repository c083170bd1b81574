"""InformationProjection against scikit-learn's NCA and LDA on USPS: accuracy and time to fit.

Each projection is whitened within classes and scored by the better of QDA and 15 nearest
neighbours on the standard test split. Our fits run in fresh processes, so nothing is warm.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier, NeighborhoodComponentsAnalysis
from timing import seconds, table

from bregmi import datasets
from bregmi.sklearn import InformationProjection

SIZES = (2, 4, 8)
NCA_ROWS = 4500  # its time and memory grow with the square of the rows
METHODS = {
    "InformationProjection": lambda m, seed: InformationProjection(m, random_state=seed),
    "NCA": lambda m, seed: NeighborhoodComponentsAnalysis(m, max_iter=30, random_state=seed),
    "LDA": lambda m, seed: LinearDiscriminantAnalysis(n_components=m),
}


def accuracy(train, labels, test, truth):
    means = np.stack([train[labels == label].mean(0) for label in np.unique(labels)])
    variances, axes = np.linalg.eigh(np.cov((train - means[labels]).T))
    train, test = (rows @ axes / np.sqrt(variances) for rows in (train, test))
    classifiers = QuadraticDiscriminantAnalysis(reg_param=1e-3), KNeighborsClassifier(15)
    return max(each.fit(train, labels).score(test, truth) for each in classifiers)


def trial(name, m, rows, seeds):
    """The mean accuracy over seeds, and the time of the first fit."""
    jax.config.update("jax_enable_compilation_cache", False)
    data = datasets.load("usps")
    X, y, train = np.asarray(data.X, float), data.y.astype(int), data.split == 0
    used = np.random.default_rng(0).permutation(np.flatnonzero(train))[:rows]
    fits = [seconds(METHODS[name](m, seed).fit, X[used], y[used]) for seed in range(seeds)]
    projected = [model.transform(X) for _, model in fits]
    scores = [accuracy(Z[train], y[train], Z[~train], y[~train]) for Z in projected]
    return np.mean(scores), fits[0][0]


def in_fresh_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(trial, *args).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="of our fits, to average over")
    parser.add_argument("--without-nca", action="store_true")
    options = parser.parse_args()
    runs = [("InformationProjection", 7291), ("InformationProjection", NCA_ROWS), ("NCA", NCA_ROWS)]
    lines = []
    for name, rows in [*runs[: 1 if options.without_nca else None], ("LDA", 7291)]:
        run, seeds = (trial, 1) if name in ("NCA", "LDA") else (in_fresh_process, options.seeds)
        cells = ["{:.3f} in {:.1f} s".format(*run(name, m, rows, seeds)) for m in SIZES]
        lines.append([name, f"{rows:,}", *cells])
    print(table(["Method", "Training rows", *(f"m = {m}" for m in SIZES)], lines))


if __name__ == "__main__":
    main()
