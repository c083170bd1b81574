"""`bregmi design`."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np

from bregmi import plots
from bregmi.cli.comparison import compare, legend, report, split
from bregmi.cli.numbers import parse
from bregmi.cli.output import all_or_none, as_csv, check_outputs, feature_header, save_figure
from bregmi.cli.tables import Table, read_table
from bregmi.sklearn.projection import InformationProjection

_INSTRUMENT = ("channel", "noise", "photons", "brightness", "dark_current", "beta")
_MAX_DRAWN = 32


def run(options: argparse.Namespace) -> None:
    prefix = str(options.output or f"{options.data.stem}-design").removesuffix(".bregmi")
    paths = [Path(prefix + ending) for ending in (".bregmi", "-phi.csv", ".png")]
    check_outputs(paths, (options.data, options.nuisance), options.overwrite)
    if not 0 <= options.held_out < 1:
        raise ValueError(f"--held-out must be at least 0 and below 1, not {options.held_out}")
    table = read_table(options.data, options, options.label)
    _check_table(table, options)
    X, labels, nuisance = table.X, table.labels, _read_nuisance(table, options)
    instrument = {name: getattr(options, name) for name in _INSTRUMENT}
    sensor = InformationProjection(options.m, random_state=options.seed, **instrument)
    held = split(np.zeros(len(X)) if labels is None else labels, options.held_out, options.seed)
    classes = "" if labels is None else f", {len(np.unique(labels))} classes"
    print(f"{len(X)} rows, {X.shape[1]} features{classes}; {held.sum()} held out", flush=True)
    if held.any():
        outcomes = compare(sensor, X, labels, held, nuisance)
        sensor = outcomes["designed"].sensor
        print(f"\n{report(outcomes)}\n\n{legend(labels)}\n")
    else:
        sensor.fit(X, labels, nuisance=nuisance)

    phi = sensor.components_
    figure = _draw(phi, table.names, options.shape)
    if table.names:
        sensor.feature_names_in_ = np.array(table.names, object)
    header = feature_header(table.names, X.shape[1])
    with all_or_none(paths, options.overwrite) as drafts:
        sensor.save(drafts[0])
        drafts[1].write_bytes(as_csv(header, phi.tolist()).encode())
        save_figure(drafts[2], figure)
    print("Saved", ", ".join(map(str, paths)))


def _check_table(table: Table, options: argparse.Namespace) -> None:
    """Mistakes that the estimator would report in its own terms, or too late."""
    rows, n = table.X.shape
    if options.m is not None and not 1 <= options.m <= n:
        raise ValueError(f"-m must be from 1 to the {n} features, not {options.m}")
    if options.shape and (min(options.shape) < 1 or math.prod(options.shape) != n):
        raise ValueError(f"--shape must give {n} pixels, one for each feature")
    if table.labels is not None:
        count = len(np.unique(table.labels))
        if count < 2 or 2 * count > rows:
            raise ValueError(
                f"--label {options.label} has {count} distinct values in {rows} rows; it must "
                "hold two classes or more, each shared by several rows"
            )


def _read_nuisance(table: Table, options: argparse.Namespace) -> np.ndarray | None:
    if options.nuisance is None:
        return None
    other = read_table(options.nuisance, options, None, table.names or ())
    named = table.names and other.names
    if other.X.shape[1] != table.X.shape[1] or (named and other.names != table.names):
        raise ValueError(f"{options.nuisance} must have the same features as {options.data}")
    return other.X


def _draw(phi: np.ndarray, names: list[str] | None, shape: list[int] | None) -> Any:
    title = f"Rows 1 to {min(len(phi), _MAX_DRAWN)} of Φ"
    if shape:
        return plots.rows(phi[:_MAX_DRAWN], shape=(shape[0], shape[1]), title=title)
    # Numbers as names are wavelengths, or the like.
    x = np.array([parse(name.replace(",", "."), "point") for name in names or [""]])
    return plots.rows(phi[:_MAX_DRAWN], x=x if np.isfinite(x).all() else None, title=title)
