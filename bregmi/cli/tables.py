"""Tables of samples from CSV and NPZ files."""

import argparse
import re
import sys
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.sparse

from bregmi.cli.arguments import is_npz
from bregmi.cli.grid import Grid, clean_name, read_grid
from bregmi.cli.numbers import decimal_mark, is_number, parse
from bregmi.priors.tables import as_table

MAX_CSV_BYTES = 2**28
MAX_NPZ_BYTES = 2**31
_INDEX_NAME = re.compile(r"|#|unnamed: \d+|(.*[ _.])?(id|index)|idx|row|no\.?|nr\.?", re.IGNORECASE)
_SUMMARY = r"\b(totals?|sum|average|mean)\b"
_NO_LABEL = {"", "#N/A", "N/A", "NaN", "nan", "NULL", "<NA>"}


class Table(NamedTuple):
    """Rows of numbers, with the names of their columns and their classes where there are any."""

    X: np.ndarray
    names: list[str] | None
    labels: np.ndarray | None


def note(message: str) -> None:
    print("bregmi: note:", message, file=sys.stderr)


def read_table(
    path: Path, options: argparse.Namespace, label: str | None, features: Sequence[str] = ()
) -> Table:
    """The table at `path`. If it has all the columns named in `features`, only those, in order."""
    try:
        if is_npz(path):
            return _read_npz(path, label)
        return _read_csv(path, options, label, features)
    except UnicodeError:
        raise ValueError(
            f"{path} is not {options.encoding} text; save it as CSV UTF-8, or name its encoding, "
            "as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_npz(path: Path, label: str | None) -> Table:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), MAX_NPZ_BYTES)
        with np.load(path, allow_pickle=False) as arrays:
            for name in filter(None, (label, None if "indptr" in arrays else "X")):
                if name not in arrays:
                    raise ValueError(f"it has no array {name!r}, only {_listed(arrays.files)}")
            if "X" in arrays:
                X = arrays["X"]
            else:
                parts = arrays["data"], arrays["indices"], arrays["indptr"]
                X = scipy.sparse.csr_array(parts, shape=tuple(arrays["shape"]))
                X.check_format()
                _check_size(8 * X.shape[0] * X.shape[1], MAX_NPZ_BYTES)
            labels = arrays[label] if label else None
    except (EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"it is not a sound NPZ file ({error})") from None
    X = as_table(X.reshape(len(X), -1) if X.ndim > 2 else X)
    if labels is None:
        return Table(X, None, None)
    if labels.shape != (len(X),) or np.any(labels != labels):
        raise ValueError(f"{label!r} must hold one class for each of the {len(X)} rows, and no NaN")
    return Table(X, None, np.array(list(map(clean_name, labels.astype(str)))))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"its table is larger than the limit of {limit:,} bytes")


def _read_csv(
    path: Path, options: argparse.Namespace, label: str | None, features: Sequence[str]
) -> Table:
    with path.open("rb") as file:
        content = file.read(MAX_CSV_BYTES + 1)
    _check_size(len(content), MAX_CSV_BYTES)
    text = content.decode(options.encoding).removeprefix("\ufeff")
    if "\0" in text:
        raise UnicodeError
    grid = read_grid(text, features or ([label] if label else []), options.header)
    if grid.skipped:
        note(f"{path}: skipped the text above the table, up to line {grid.skipped[-1]}")
    names = grid.names or [f"{i + 1}" for i in range(len(grid.rows[0]))]
    columns = list(zip(*grid.rows, strict=True))
    label_at = None if label is None else _find(label, names)
    places = {name.casefold(): i for i, name in enumerate(names)}
    if features and grid.names and all(name.casefold() in places for name in features):
        exact = {name: i for i, name in enumerate(names)}
        chosen = [exact.get(name, places[name.casefold()]) for name in features]
    else:
        unused = {label_at, *(_find(name, names) for name in options.drop)}
        kept = {_find(name, names) for name in options.keep}
        for i in range(len(names)):
            if i not in unused | kept and _is_index(names[i], columns[i], i == 0):
                note(f"{path}: left out column {i + 1} ({names[i]!r}) as an index; see --keep")
                unused.add(i)
        chosen = [i for i in range(len(names)) if i not in unused]
    if not chosen:
        raise ValueError("it has no columns of features; is the separator a comma, ; or a tab?")
    counts = Counter(names)
    for i in chosen if label_at is None else [*chosen, label_at]:
        if counts[names[i]] > 1 or not names[i]:
            fault = (
                f"shares the name {names[i]!r} with another"
                if names[i]
                else "has no name; name it, or --drop it by number"
            )
            raise ValueError(f"column {i + 1} {fault}")
    X = _numbers(grid, names, chosen, options.decimal)
    _refuse_summary(grid, X)
    labels = None if label_at is None else _labels(grid, columns[label_at], names[label_at])
    return Table(X, [names[i] for i in chosen] if grid.names else None, labels)


def _find(column: str, names: list[str]) -> int:
    """A column by its name, in any case, or else by its number."""
    for spelling in (str, str.casefold):
        if (name := spelling(clean_name(column))) in (spelt := list(map(spelling, names))):
            return spelt.index(name)
    if column.isdecimal() and 1 <= int(column) <= len(names):
        return int(column) - 1
    raise ValueError(f"it has no column {column!r}, only {_listed(names)}")


def _listed(names: Sequence[str]) -> str:
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown if len(shown) <= 8 else [*shown[:4], "...", *shown[-3:]])


def _is_index(name: str, cells: Sequence[str], is_first: bool) -> bool:
    """Whether a column only numbers or names the rows."""
    distinct = len(set(cells)) == len(cells)
    whole = all(cell.isdecimal() and len(cell) < 19 for cell in cells)
    if _INDEX_NAME.fullmatch(name) and (is_first or name):
        # A blank name over measurements is a damaged header, and gets an error instead.
        if not name:
            return whole or not any(map(is_number, cells))
        if distinct and (whole or not any(map(is_number, cells))):
            return True
        if whole and name.lower().startswith(("unnamed", "index")):
            return True
    if whole:
        return len(cells) >= 8 and bool(np.all(np.diff(list(map(int, cells))) == 1))
    return is_first and distinct and len(cells) >= 8 and all(cell[:1].isalpha() for cell in cells)


def _numbers(grid: Grid, names: list[str], chosen: list[int], decimal: str | None) -> np.ndarray:
    cells = [row[i] for row in grid.rows for i in chosen]
    distinct = dict.fromkeys(cells)
    decimal = decimal or decimal_mark(distinct, grid.delimiter)
    values = {cell: parse(cell, decimal) for cell in distinct}
    X = np.fromiter(map(values.__getitem__, cells), float).reshape(-1, len(chosen))
    for row, column in np.argwhere(~np.isfinite(X))[:1]:
        cell, name = grid.rows[row][chosen[column]], names[chosen[column]]
        fault = f"{cell[:40]!r} is not a finite number" if cell else "the cell is empty"
        if is_number(cell) and np.isnan(X[row, column]):
            fault += f" with the decimal {decimal} that the table uses"
        elif np.isnan(X[:, column]).mean() > 0.5:
            fault += "; name a column of text with --label or --drop"
        raise ValueError(f"line {grid.lines[row]}, column {name!r}: {fault}")
    return X


def _refuse_summary(grid: Grid, X: np.ndarray) -> None:
    """Spreadsheets often end with a row of totals or averages, which is no sample."""
    for row in range(max(len(X) - 4, 4), len(X)):
        spread, cells = X[:row].std(0), grid.rows[row]
        named = re.search(_SUMMARY, " ".join(cells), re.IGNORECASE)
        for kind, summary in ("totals", X[:row].sum(0)), ("averages", X[:row].mean(0)):
            close = np.abs(X[row] - summary) <= (0.1 if named else 1e-4) * spread
            if (
                close.all()
                and np.count_nonzero(spread) > 1
                and not (X[:row] == X[row]).all(1).any()
            ):
                raise ValueError(f"line {grid.lines[row]} holds the columns' {kind}; remove it")
        # The formula may cover other rows, such as a header of wavelengths.
        for cell in cells:
            is_title = re.fullmatch(rf"(grand )?{_SUMMARY}:?", cell, re.IGNORECASE)
            if is_title and sum(cell in other for other in grid.rows) == 1:
                raise ValueError(f"line {grid.lines[row]} is a summary ({cell!r}); remove it")


def _labels(grid: Grid, cells: Sequence[str], name: str) -> np.ndarray:
    for line, cell in zip(grid.lines, cells, strict=True):
        if cell in _NO_LABEL:
            raise ValueError(f"line {line}, column {name!r}: the class is missing ({cell!r})")
    labels = np.array(list(map(clean_name, cells)))
    spellings: dict[str, str] = {}
    for label in np.unique(labels).tolist():
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (other := spellings.setdefault(plain, label)) != label and len(label) > 1:
            raise ValueError(f"column {name!r} has both {other!r} and {label!r}; spell them alike")
    return labels
