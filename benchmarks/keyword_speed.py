"""KeywordGroups on split 0 of each count set, and its time at m = 50 beside `sib-clustering`."""

import keyword_rivals as rivals
from sklearn.model_selection import train_test_split
from timing import seconds, table

from bregmi.datasets import load
from bregmi.sklearn import KeywordGroups

SIZES = {"newsgroups20": (50, 20, 10), "polarity": (50, 5), "pbmc": (50, 5)}


def main():
    rows = []
    for name, sizes in SIZES.items():
        data = load(name)
        labels = getattr(data, "y_fine", data.y)
        train, test, y, truth = train_test_split(
            data.X, labels, train_size=0.6, stratify=labels, random_state=0
        )
        for m in sizes:
            ours, model = seconds(KeywordGroups(m, random_state=0).fit, train, y)
            theirs = f"{seconds(rivals.sib, train, y, m, 0)[0]:.2f}" if m == 50 else ""
            accuracy = f"{model.score(test, truth):.3f}"
            rows.append([name, m, accuracy, f"{model.information_:.2f}", f"{ours:.2f}", theirs])
    header = ["Data", "m", "Test accuracy", "`information_`", "Fit (s)", "`sib-clustering` (s)"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
