"""Figures 1 to 4 of Coutts et al., with the paper's settings.

Run `python benchmarks/coutts.py`. The paper averages over 100 runs; `--repeats 100` does the same.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import usps
from jax.tree_util import Partial
from matplotlib.figure import Figure
from scipy.fft import idctn
from timing import table

import bregmi as bm

METHODS = {"exact": "exact gradient", "gu_goodman": "Gu–Goodman gradient"}
ZERO_MEAN = {"gu_goodman_zero_mean": "Gu–Goodman, zero-mean variant"}
# Weights are data to `design`, so the three objectives share one compilation.
OBJECTIVES = {
    "I(X;Y) − I(N;Y)": usps.PRIVATE,
    "I(X;Y) only": {"signal": 1.0, "nuisance": 0.0},
    "−I(N;Y) only": {"signal": 0.0, "nuisance": -1.0},
}
MEASUREMENTS, COMPONENTS = (2, 4, 8, 16), (1, 3, 5)


def run(seed, sources, test, m, method, target=usps.PRIVATE, watch=False):
    """One design from a random start, which stays as it is if `method` is None."""
    rng, (prior, nuisance) = np.random.default_rng(seed), sources
    channel = usps.random_channel(rng, m, nuisance)
    if method is None:
        return channel
    monitor = Partial(usps.scores, prior, usps.pairs(rng, test, 100)) if watch else None
    options = {"target": target, "method": method, "monitor": monitor, **usps.PAPER_DESIGN}
    result = bm.design(jax.random.key(seed), channel, prior, **options)
    return result if watch else result.channel


def by_iteration(curves, title):
    """Figures 1 and 2. `curves` holds (steps, `usps.SCORES`) for each objective."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    joint, x_only, n_only = OBJECTIVES
    lines = [(joint, 0, "C3-"), (joint, 1, "C3--"), (x_only, 0, "C0-"), (n_only, 1, "C0--")]
    labels = "classification accuracy", "reconstruction error"
    for panel, axes in enumerate(figure.subplots(1, 2)):
        for objective, source, style in lines:
            label = f"{'XN'[source]}, maximising {objective}" if panel == 0 else None
            axes.plot(curves[objective][:, 2 * panel + source], style, label=label)
        axes.set(xlabel="iteration", ylabel=labels[panel], ylim=[(0.15, 1), (0.25, 0.55)][panel])
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(title)
    return figure


def reconstructions(channel, prior, test):
    """Figure 3, for the first pairs drawn."""
    held_out = usps.pairs(np.random.default_rng(0), test, 10)
    x, n = (digits.rows for digits in held_out[:2])
    x_hat, n_hat = (belief.mean for belief in usps.posteriors(prior, held_out, channel))
    strips = {
        "x": x,
        "n": n,
        "x + n": x + n,
        "E[x|y]": x_hat,
        "E[n|y]": n_hat,
        "their sum": x_hat + n_hat,
    }
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    for axes, (name, rows) in zip(figure.subplots(len(strips)), strips.items(), strict=True):
        images = idctn(np.reshape(rows, (-1, 16, 16)), axes=(1, 2), norm="ortho")
        axes.imshow(np.hstack(images), cmap="gray_r", vmin=0, vmax=max(1, images.max() * 0.8))
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(name, rotation=0, ha="right", va="center")
    return figure


def by_measurements(errors):
    """Figure 4. `errors` holds the error for X at each m, by components and method."""
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, components in zip(figure.subplots(1, 3, sharey=True), COMPONENTS, strict=True):
        for method, style in zip([*METHODS, None], ["C3o-", "C0s--", "C7^:"], strict=True):
            axes.plot(
                MEASUREMENTS,
                errors[components, method],
                style,
                label=METHODS.get(method, "random Φ"),
            )
        axes.set(
            title=f"components a class: {components}", xlabel="measurements m", xticks=MEASUREMENTS
        )
    figure.axes[0].set_ylabel("reconstruction error for X")
    handles = figure.axes[0].get_lines()
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def mean_scores(prior, test, channels):
    held_out = usps.pairs(np.random.default_rng(0), test, 2000)
    return np.mean([usps.scores(prior, held_out, channel) for channel in channels], 0)


def fit(training, components):
    return usps.fit(jax.random.key(0), training, components=components, **usps.PAPER_FIT)


def iterations(training, test, seeds):
    """Figures 1 to 3 by number, and the table of final scores."""
    sources, figures, rows = fit(training, 3), {}, []
    for method, title in (METHODS | ZERO_MEAN).items():
        curves = {}
        for name, target in OBJECTIVES.items():
            results = [run(seed, sources, test, 8, method, target, watch=True) for seed in seeds]
            curves[name] = np.mean([result.history.monitor for result in results], 0)
            final = mean_scores(sources[0], test, [result.channel for result in results])
            rows.append([title, name, *(f"{score:.3f}" for score in final)])
            if method == "exact" and target is usps.PRIVATE:
                figures[3] = reconstructions(results[0].channel, sources[0], test)
        if method in METHODS:
            figures[list(METHODS).index(method) + 1] = by_iteration(curves, title)
    return figures, table(["m = 8", "objective", *usps.SCORES], rows)


def measurements(training, test, seeds):
    """Figure 4 by number, and its table."""
    errors, rows = {}, []
    for components in COMPONENTS:
        sources = fit(training, components)
        for method in [*METHODS, None]:
            designs = (
                [run(seed, sources, test, m, method) for seed in seeds] for m in MEASUREMENTS
            )
            row = errors[components, method] = [
                mean_scores(sources[0], test, d)[2] for d in designs
            ]
            rows.append([components, METHODS.get(method, "random Φ"), *(f"{e:.3f}" for e in row)])
    header = ["components", "error for X", *(f"m = {m}" for m in MEASUREMENTS)]
    return {4: by_measurements(errors)}, table(header, rows)


def main():
    parts = {"1-3": iterations, "4": measurements}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="random starts to average over")
    parser.add_argument("--figures", choices=parts, nargs="+", default=parts)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "images")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.figures:
        figures, scores = parts[name](*usps.load(dct=True), range(arguments.repeats))
        print(scores, end="\n\n", flush=True)
        for number, figure in figures.items():
            figure.savefig(arguments.out / f"coutts_{number}.png", dpi=90, bbox_inches="tight")


if __name__ == "__main__":
    main()
