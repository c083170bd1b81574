"""Wang's Figure 2: accuracy against the number of keyword groups, on Polarity and 20 Newsgroups.

Each result is added to a CSV file as it comes, and those already there are skipped, so a run can be
stopped and resumed. `--splits 0` only draws and tabulates what the file holds.
"""

import argparse
import csv
import functools
import itertools
from collections import defaultdict
from pathlib import Path

import keyword_rivals as rivals
import numpy as np
from matplotlib.figure import Figure
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import MultinomialNB
from timing import table

from bregmi.datasets import load
from bregmi.sklearn import KeywordGroups
from bregmi.sklearn.group_classifier import GroupClassifier

DATA = {"polarity": "Polarity", "newsgroups20": "20 Newsgroups"}
METHODS = {
    "all_words": "All words, naive Bayes",
    "overlapping": "KeywordGroups",
    "disjoint": "KeywordGroups, disjoint",
    "sib": "sib-clustering",
    "paper_fitted_lengths": "Wang's recipe, fitted lengths",
    "paper": "Wang's recipe",
    "nmf": "NMF",
    "random_orthogonal": "Random, orthogonal",
    "random": "Random",
}
COLUMNS = ["data", "method", "m", "split", "classifier", "accuracy"]


@functools.lru_cache(1)
def split(name, seed):
    data = load(name)
    return train_test_split(data.X, data.y, train_size=0.6, stratify=data.y, random_state=seed)


def accuracies(name, method, m, seed):
    """Test accuracy by classifier. Rivals' groups get both the paper's classifier and ours."""
    train, test, y, truth = split(name, seed)
    if method == "all_words":
        return {"own": MultinomialNB(alpha=rivals.PRIOR).fit(train, y).score(test, truth)}
    if method in ("overlapping", "disjoint"):
        model = KeywordGroups(m, disjoint=method == "disjoint", random_state=seed)
        return {"own": model.fit(train, y).score(test, truth)}
    phi = getattr(rivals, method)(train, y, m, seed).astype(float)
    sums = test @ phi.T
    guesses = {
        "map": rivals.map_classes(phi, train, y, sums),
        "logistic": GroupClassifier(train @ phi.T, y).log_probs(sums).argmax(1),
    }
    return {classifier: np.mean(guess == truth) for classifier, guess in guesses.items()}


def read(path):
    """{(data, method, m): {classifier: {split: accuracy}}}"""
    results = defaultdict(lambda: defaultdict(dict))
    with path.open(newline="") as file:
        for name, method, m, seed, classifier, accuracy in list(csv.reader(file))[1:]:
            results[name, method, int(m)][classifier][int(seed)] = float(accuracy)
    return results


def run(path, splits, names, methods, sizes):
    if not path.exists():
        path.write_text(",".join(COLUMNS) + "\n")
    done = read(path)
    for seed, name, method in itertools.product(range(splits), names, methods):
        for m in [0] if method == "all_words" else sizes:
            if any(seed in scores for scores in done[name, method, m].values()):
                continue
            scores = accuracies(name, method, m, seed).items()
            lines = "".join(f"{name},{method},{m},{seed},{c},{a:.4f}\n" for c, a in scores)
            with path.open("a") as file:
                file.write(lines)
            print(lines, end="", flush=True)


def curve(results, name, method):
    """{m: accuracy on each split}, under the classifier with the better mean."""
    return {
        m: max((list(scores.values()) for scores in results[name, method, m].values()), key=np.mean)
        for data, each, m in sorted(results)
        if (data, each) == (name, method)
    }


def draw(results, path):
    figure = Figure(figsize=(10, 5), layout="constrained")
    sizes = sorted({m for _, _, m in results} - {0})
    handles = {}
    for axes, (name, title) in zip(figure.subplots(1, 2), DATA.items(), strict=True):
        for number, (method, label) in enumerate(METHODS.items()):
            if not (points := curve(results, name, method)):
                continue
            means, errors = zip(*((np.mean(a), np.std(a)) for a in points.values()), strict=True)
            if method == "all_words":
                handles[label] = axes.axhline(means[0], color="black", linestyle=":")
            else:
                style = {"color": f"C{number - 1}", "marker": "o", "markersize": 3, "capsize": 3}
                handles[label] = axes.errorbar(list(points), means, errors, **style)
        axes.set(title=title, xlabel="groups, m", ylabel="test accuracy", xscale="log")
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def summary(results, name):
    sizes = sorted({m for data, _, m in results if data == name} - {0})
    rows = []
    for method, label in METHODS.items():
        if points := curve(results, name, method):
            scores = [points.get(m, points.get(0, [])) for m in sizes]
            rows.append([label, *(f"{np.mean(a):.3f} ({len(a)})" if a else "" for a in scores)])
    return table([f"{DATA[name]}: mean (splits)", *(f"m = {m}" for m in sizes)], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default="wang_figure2.csv")
    parser.add_argument("--picture", type=Path, help="default: beside the results")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("-m", nargs="+", type=int, default=[5, 10, 20, 50, 150])
    args = parser.parse_args()
    run(args.results, args.splits, args.data, args.methods, args.m)
    results = read(args.results)
    draw(results, args.picture or args.results.with_suffix(".png"))
    print(*(summary(results, name) for name in args.data), sep="\n\n")


if __name__ == "__main__":
    main()
