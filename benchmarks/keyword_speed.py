"""KeywordGroups beside `sib-clustering` on split 0 of each count set, whole and cut short.

Every time is that of a first fit, with its compilation.
"""

import jax
import keyword_rivals as rivals
import numpy as np
from scipy import sparse
from sklearn.model_selection import train_test_split
from timing import seconds, table

from bregmi.datasets import load
from bregmi.sklearn import KeywordGroups
from bregmi.sklearn.group_classifier import GroupClassifier

SHORT = 20
COMPUTERS = range(1, 6)  # the five comp.* newsgroups


def cut_short(counts):
    """Each document as `SHORT` of its tokens, drawn without replacement, or all if it has fewer."""
    rng, counts = np.random.default_rng(0), sparse.csr_array(counts).astype(np.int64)
    for row in np.split(counts.data, counts.indptr[1:-1]):
        if row.sum() > SHORT:
            row[:] = rng.multivariate_hypergeometric(row, SHORT)
    counts.eliminate_zeros()
    return counts


def split(counts, labels):
    return train_test_split(counts, labels, train_size=0.6, stratify=labels, random_state=0)


def problems():
    """The name, split and numbers of groups of each."""
    news, polarity, cells = map(load, ("newsgroups20", "polarity", "pbmc"))
    yield "newsgroups20", split(news.X, news.y), (50, 20, 10)
    yield "polarity", split(polarity.X, polarity.y), (50, 5)
    yield "pbmc", split(cells.X, cells.y_fine), (50, 5)
    train, test, y, truth = short = split(cut_short(news.X), news.y)
    yield f"newsgroups20, {SHORT} words", short, (50, 20, 10)
    old, new = np.isin(y, COMPUTERS), np.isin(truth, COMPUTERS)
    computers = train[old], test[new], y[old] - COMPUTERS[0], truth[new] - COMPUTERS[0]
    yield f"its five comp.* classes, {SHORT} words", computers, (50, 5)
    yield f"polarity, {SHORT} words", split(cut_short(polarity.X), polarity.y), (50, 5)


def rival_accuracy(phi, train, test, y, truth):
    """Under the paper's classifier or logistic regression, whichever does better on the test."""
    sums = test @ phi.T
    logistic = GroupClassifier(train @ phi.T, y).log_probs(sums).argmax(1)
    return max(
        np.mean(logistic == truth), np.mean(rivals.map_classes(phi, train, y, sums) == truth)
    )


def main():
    rows = []
    for name, (train, test, y, truth), sizes in problems():
        for m in sizes:
            jax.clear_caches()
            ours, model = seconds(KeywordGroups(m, random_state=0).fit, train, y)
            theirs, phi = seconds(rivals.sib, train, y, m, 0)
            rival = rival_accuracy(phi.astype(float), train, test, y, truth)
            accuracies = f"{model.score(test, truth):.3f}", f"{rival:.3f}"
            others = (f"{each:.2f}" for each in (model.information_, ours, theirs))
            rows.append([name, m, *accuracies, *others])
    header = ["Data", "m", "Test accuracy", "`sib-clustering`", "`information_`"]
    print(table([*header, "Fit (s)", "`sib-clustering` (s)"], rows))


if __name__ == "__main__":
    main()
