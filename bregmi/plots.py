"""Pictures of designs. Each function returns a matplotlib Figure, and none uses pyplot.

Pass `figure=` (a Figure or SubFigure, such as `plt.figure()`) to draw into one of your own.
"""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bregmi.channels import Channel
from bregmi.core import checks
from bregmi.inference import Estimate
from bregmi.optimize import History

__all__ = ["history", "information_curve", "rows", "tradeoff"]

MAX_PANELS = 256
# Users' text is drawn as typed: "$" starts no formula, and nothing reaches LaTeX.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """Notebooks show a plain Figure only once pyplot has started."""
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def rows(
    phi: Any,
    *,
    shape: tuple[int, int] | None = None,
    x: Any = None,
    labels: Sequence[Any] | None = None,
    xlabel: str = "feature",
    title: str | None = None,
    figure: Any = None,
) -> Figure:
    """Each row of Φ in its own panel, on one scale: as a spectrum, or as an image of `shape`.

    Args:
        phi: a matrix (m, n), a channel or a design. Complex rows show both parts.
        x: (n,) positions of the features, such as wavelengths.
        labels: a name for each row.
    """
    channel = getattr(phi, "channel", phi)
    phi = channel.phi if isinstance(channel, Channel) else phi
    if callable(phi):
        raise ValueError("phi must be a matrix to have rows to draw, but it is a function")
    phi = _numbers("phi", phi, (None, None))
    checks.require("phi", phi, np.isfinite, "be finite")
    m, n = phi.shape
    checks.as_count("the number of rows to draw", m, high=MAX_PANELS)
    names = _names("labels", [f"row {i + 1}" for i in range(m)] if labels is None else labels, m)
    if shape is None:
        x = np.arange(n) if x is None else _numbers("x", x, (n,))
        columns = math.ceil(m / max(8, math.isqrt(4 * m)))
        size = (3 + 3.5 * columns, 0.9 + 0.7 * math.ceil(m / columns))
    elif x is not None or np.shape(shape) != (2,) or min(shape) < 1 or math.prod(shape) != n:
        raise ValueError(f"shape must be (height, width) with {n} pixels in all, and x not given")
    else:
        columns = min(m, max(8, math.isqrt(m)))
        size = (1.2 + 1.2 * columns, 0.5 + 1.35 * math.ceil(m / columns))
    figure = _canvas(figure, size, title)
    grid = figure.add_gridspec(math.ceil(m / columns), columns)
    panels = [figure.add_subplot(grid[index]) for index in range(m)]
    if shape is None:
        _spectra(panels, phi, x, names, columns, xlabel)
    else:
        _images(figure, panels, phi.reshape(m, *shape), names)
    return figure


def _spectra(
    panels: list[Axes], phi: np.ndarray, x: np.ndarray, names: list[str], columns: int, xlabel: str
) -> None:
    order = np.argsort(x, kind="stable")
    parts = np.stack([phi.real, phi.imag] if np.iscomplexobj(phi) else [phi])[..., order]
    low, high = min(parts.min(), 0), max(parts.max(), 0)
    margin = 0.08 * (high - low) or 1.0
    for index, (axes, name) in enumerate(zip(panels, names, strict=True)):
        axes.plot(x[order], parts[:, index].T, drawstyle="steps-mid", linewidth=1)
        axes.fill_between(x[order], parts[0, index], step="mid", alpha=0.25, linewidth=0)
        axes.set_ylim(low - margin, high + margin)
        axes.set_ylabel(name, rotation=0, ha="right", va="center", **_LITERAL)
        axes.spines[["top", "right"]].set_visible(False)
        if index < len(panels) - columns:
            axes.tick_params(labelbottom=False)
        else:
            axes.set_xlabel(xlabel, **_LITERAL)
    if len(parts) == 2:
        _legend(panels[0], panels[0].lines, ["real", "imaginary"])


def _images(figure: Figure, panels: list[Axes], images: np.ndarray, names: list[str]) -> None:
    if np.iscomplexobj(images):
        images = np.concatenate([images.real, images.imag], -1)
    top = np.abs(images).max() or 1.0
    low, colours = (-top, "RdBu_r") if images.min() < 0 else (0, "viridis")
    for axes, image, name in zip(panels, images, names, strict=True):
        drawn = axes.imshow(image, vmin=low, vmax=top, cmap=colours)
        axes.set_title(name, fontsize="medium", **_LITERAL)
        axes.set_axis_off()
    figure.colorbar(drawn, ax=panels, shrink=0.8)


def history(
    result: Any, *, ylabel: str = "objective (nats)", title: str | None = None, figure: Any = None
) -> Figure:
    """The objective at each step, above anything that `monitor=` recorded.

    Args:
        result: a design, its history or an array of values; or a dict of them, by name.
    """
    objectives, monitors = {}, {}
    for name, each in _by_name(result).items():
        record = getattr(each, "history", each)
        objectives[name] = _numbers("history", record, (None,))
        watched = record.monitor if isinstance(record, History) else None
        for path, leaf in jax.tree.leaves_with_path(watched):
            part = jax.tree_util.keystr(path, simple=True, separator=" ")
            monitors[f"{name} {part}".strip()] = np.reshape(leaf, (len(leaf), -1))
    panels = [(ylabel, objectives), *([("monitor", monitors)] if monitors else [])]
    figure = _canvas(figure, (6, 1 + 2.4 * len(panels)), title)
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (label, curves) in zip(column, panels, strict=True):
        for curve in curves.values():
            checks.as_count("the number of monitored values", curve[0].size, high=MAX_PANELS)
        lines = [axes.plot(c, color=f"C{i}", linewidth=1)[0] for i, c in enumerate(curves.values())]
        _legend(axes, lines, list(curves))
        axes.set_ylabel(label, **_LITERAL)
    column[-1].set_xlabel("step")
    return figure


def information_curve(
    m: Any,
    values: Any,
    *,
    errors: Any = None,
    ylabel: str = "information (nats)",
    title: str | None = None,
    figure: Any = None,
) -> Figure:
    """Information, or any other score, against the number of measurements `m`.

    Args:
        values: a number, estimate or design for each m; or a dict of such curves, by name.
            Estimates get bars of two standard errors, beyond their bounds.
        errors: half-widths of the bars instead, laid out as `values`.
    """
    m = _numbers("m", m, (None,))
    curves = _by_name(values)
    if errors is not None and _by_name(errors).keys() != curves.keys():
        raise ValueError("errors must have the same names as values")
    figure = _canvas(figure, (5.5, 3.8), title)
    axes, lines = figure.subplots(), []
    for name, curve in curves.items():
        centres, bars = _with_bars("values", curve, len(m))
        if errors is not None:
            bars = _numbers("errors", _by_name(errors)[name], m.shape)
        lines.append(axes.errorbar(m, centres, bars, marker="o", markersize=4, capsize=2))
    _legend(axes, lines, list(curves))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("measurements m")
    axes.set_ylabel(ylabel, **_LITERAL)
    return figure


def tradeoff(
    signal: Any,
    nuisance: Any,
    *,
    betas: Sequence[float] | None = None,
    xlabel: str = "information about the nuisance (nats)",
    ylabel: str = "information about the signal (nats)",
    title: str | None = None,
    figure: Any = None,
) -> Figure:
    """What a series of designs keeps against what it leaks.

    Args:
        signal, nuisance: a number or estimate for each design; or dicts of such series, by name.
        betas: the weight on the nuisance in each design, written beside its point.
    """
    kept, leaked = _by_name(signal), _by_name(nuisance)
    if kept.keys() != leaked.keys():
        raise ValueError("signal and nuisance must have the same names")
    figure = _canvas(figure, (5.5, 4), title)
    axes, lines = figure.subplots(), []
    for name in kept:
        y, y_bars = _with_bars("signal", kept[name], None)
        x, x_bars = _with_bars("nuisance", leaked[name], len(y))
        lines.append(axes.errorbar(x, y, y_bars, x_bars, marker="o", markersize=4))
        for index, beta in enumerate([] if betas is None else _numbers("betas", betas, y.shape)):
            point = x[index], y[index]
            axes.annotate(f"β = {beta:g}", point, (5, -11), textcoords="offset points")
    _legend(axes, lines, list(kept))
    axes.margins(0.16, 0.1)
    axes.set_xlabel(xlabel, **_LITERAL)
    axes.set_ylabel(ylabel, **_LITERAL)
    return figure


def _canvas(figure: Any, size: tuple[float, float], title: str | None) -> Any:
    figure = _Figure(size, layout="constrained") if figure is None else figure
    if title is not None:
        figure.suptitle(title, **_LITERAL)
    return figure


def _numbers(name: str, values: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    """A host array at full precision; NaN stays, and leaves a gap in a curve."""
    try:
        array = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        array = array.astype(complex if array.dtype.kind == "c" else float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers: {error}") from None
    checks.check_shape(name, array, shape)
    return array


def _names(name: str, values: Any, count: int) -> list[str]:
    names = list(map(str, values))
    if len(names) != count:
        raise ValueError(f"{name} must have {count} entries, but has {len(names)}")
    return names


def _by_name(curves: Any) -> Mapping[Any, Any]:
    return curves if isinstance(curves, Mapping) else {"": curves}


def _with_bars(name: str, series: Any, count: int | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Values, and for estimates the lengths of their bars below and above."""
    is_list = isinstance(series, list | tuple)
    items: list[Any] = [
        getattr(each, "estimate", each) for each in (series if is_list else [series])
    ]
    if not items or not all(isinstance(item, Estimate) for item in items):
        return _numbers(name, series, (count,)), None
    table = np.column_stack([np.array([e.value, e.lower, e.upper, e.stderr]) for e in items])
    values = _numbers(name, table[0], (count,))
    return values, np.abs(table[1:3] - values) + 2 * table[3]


def _legend(axes: Axes, lines: Any, names: list[Any]) -> None:
    if names == [""]:
        return
    # Placeholders first, since a legend can drop names that start with an underscore.
    legend = axes.legend(lines, ["name"] * len(names), frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=str(name), **_LITERAL)
