"""`bregmi demo`: two sensors for scikit-learn's handwritten digits."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from bregmi.cli.comparison import Outcome, compare, legend, report, split
from bregmi.cli.output import all_or_none, check_outputs, save_figure
from bregmi.sklearn.projection import InformationProjection

_SENSORS: dict[str, dict[str, Any]] = {
    "Poisson: 6 filters share 100 photons": {
        "n_components": 6,
        "channel": "poisson",
        "photons": 100,
    },
    "Gaussian: 4 measurements, noise variance 4": {"n_components": 4, "noise": 4.0},
}


def run(options: argparse.Namespace) -> None:
    path = options.output or _free_name(options.overwrite)
    check_outputs([path], (), options.overwrite)
    X, labels = load_digits(return_X_y=True)
    held = split(labels, 0.3, seed=0)
    print(f"8x8 handwritten digits: design on {(~held).sum()}, test on {held.sum()}.")
    figure = Figure((12, 4.1))
    panels = figure.subfigures(1, 2, squeeze=False)[0]
    for panel, (title, instrument) in zip(panels, _SENSORS.items(), strict=True):
        print(f"\n{title}", flush=True)
        template = InformationProjection(random_state=0, **instrument)
        outcomes = compare(template, X, labels, held)
        print(report(outcomes))
        _draw(panel, title, outcomes, X[held], labels[held])
    with all_or_none([path], options.overwrite) as [draft]:
        save_figure(draft, figure)
    print(f"\n{legend(labels)}\nSaved {path}")


def _free_name(overwrite: bool) -> Path:
    numbered = (f"bregmi-demo-{number}.png" for number in itertools.count(2))
    paths = map(Path, itertools.chain(["bregmi-demo.png"], numbered))
    return next(path for path in paths if overwrite or not (path.exists() or path.is_symlink()))


def _draw(
    panel: Any, title: str, outcomes: dict[str, Outcome], X: np.ndarray, labels: np.ndarray
) -> None:
    """The designed rows, above a typical test image of each digit and its reconstructions."""
    panel.suptitle(title, x=0.575, y=0.975, fontsize=13, fontweight="bold")
    sides = {"left": 0.17, "right": 0.98}
    phi = outcomes["designed"].sensor.components_
    top = np.abs(phi).max()
    style = {"cmap": "RdBu_r", "vmin": -top} if phi.min() < 0 else {"cmap": "magma", "vmin": 0}
    strip = panel.subplots(1, len(phi), gridspec_kw={"top": 0.88, "bottom": 0.67, **sides})
    _strip(strip, phi, "designed\nrows of Φ", vmax=top, **style)

    layout = {"top": 0.57, "bottom": 0.02, "hspace": 0.1, "wspace": 0.08, **sides}
    strips = panel.subplots(1 + len(outcomes), 10, gridspec_kw=layout)
    caption = "Unseen digits rebuilt from the noisy measurements (red: misread)"
    panel.text(0.575, 0.59, caption, ha="center", va="bottom", color="0.3")
    shown = [_typical(X, labels == digit) for digit in range(10)]
    ink = {"cmap": "gray_r", "vmin": 0, "vmax": 16}
    _strip(strips[0], X[shown], "original", **ink)
    for strip, (name, outcome) in zip(strips[1:], outcomes.items(), strict=True):
        measured = outcome.measured[shown]
        label = f"{name}\n{outcome.accuracy:.0%} right"
        _strip(strip, outcome.sensor.inverse_transform(measured), label, **ink)
        for axes in strip[outcome.sensor.predict_measured(measured) != labels[shown]]:
            axes.spines[:].set(color="crimson", linewidth=2)


def _typical(X: np.ndarray, members: np.ndarray) -> int:
    """The member at the median distance from their mean, whatever the sensors make of it."""
    order = np.linalg.norm(X[members] - X[members].mean(0), axis=1).argsort()
    return np.flatnonzero(members)[order[len(order) // 2]]


def _strip(strip: np.ndarray, images: np.ndarray, label: str, **style: Any) -> None:
    for axes, image in zip(strip, images, strict=True):
        axes.imshow(image.reshape(8, 8), **style)
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_color("0.8")
    strip[0].set_ylabel(label, rotation=0, ha="right", va="center")
