"""From the text of a CSV file to a rectangle of cells with named columns."""

import csv
import io
import itertools
import re
import statistics
import unicodedata
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from bregmi.cli.numbers import is_number, parse

_DELIMITERS = ",;\t| "
_SAMPLE = 60  # rows that show the layout, any titles among them
_Row = tuple[int, list[str]]


class Grid(NamedTuple):
    """Cells without their padding, each row's line in the file, and the header if there is one."""

    rows: list[list[str]]
    lines: list[int]
    names: list[str] | None
    delimiter: str
    skipped: list[int]


def read_grid(text: str, expected: Collection[str], header: str | None) -> Grid:
    """The table in `text`. A row that holds all of the `expected` names is its header."""
    delimiter = max(_DELIMITERS, key=lambda each: _share_of_numbers(text, each))
    try:
        rows = list(_rows(text, delimiter))
    except csv.Error as error:
        raise ValueError(f"it is not readable as CSV ({error}); check its quotes") from None
    if not rows:
        raise ValueError("it is empty")
    width = statistics.mode(len(cells) for _, cells in reversed(rows))
    start, has_header = _find_start(rows[:_SAMPLE], width, expected, header)
    skipped, rows = [line for line, _ in rows[:start]], rows[start:]
    width = max(width, len(rows[0][1])) if has_header else width
    for line, cells in rows:
        if len(cells) > width or (len(cells) < width and not _is_data(cells)):
            raise ValueError(
                f"line {line} has {len(cells)} of {width} cells and starts with {cells[0][:40]!r}; "
                "remove notes around the table, and quote cells that hold the separator"
            )
    if has_header and len(rows[0][1]) < width:
        raise ValueError(
            f"the header on line {rows[0][0]} has {len(rows[0][1])} names for {width} columns"
        )
    table = [cells + [""] * (width - len(cells)) for _, cells in rows]
    # Spreadsheets keep empty columns as margins.
    if empty := {i for i in range(width) if not any(cells[i] for cells in table)}:
        table = [[cell for i, cell in enumerate(cells) if i not in empty] for cells in table]
    if len(table) == has_header:
        raise ValueError("it has a header but no rows")
    names = [clean_name(cell) for cell in table[0]] if has_header else None
    lines = [line for line, _ in rows]
    return Grid(table[has_header:], lines[has_header:], names, delimiter, skipped)


def clean_name(name: str) -> str:
    """A name or a label with single spaces, in which 3.0 is 3.

    It loses NumPy's "# " and the quote that keeps a formula as text.
    """
    name = " ".join(re.sub(r"^# |^'(?=[-+=@])", "", name).split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFC", name))


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """Rows that are not blank, without their trailing empty cells."""
    source = io.StringIO(text, newline="")
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        cells = list(map(str.strip, cells))
        while cells and not cells[-1]:
            cells.pop()
        if any(cell.count(delimiter) > 1 for cell in cells if "\n" in cell and delimiter != " "):
            raise csv.Error(f"a quoted cell swallows the rows up to line {reader.line_num}")
        if cells:
            yield reader.line_num, cells


def _share_of_numbers(text: str, delimiter: str) -> float:
    try:
        rows = [cells for _, cells in itertools.islice(_rows(text, delimiter), _SAMPLE)]
    except csv.Error:
        return 0.0
    if not rows or statistics.median_high(map(len, rows)) < 2:
        return 0.0
    cells = [cell for row in rows[len(rows) // 2 :] for cell in row[:200] if cell]
    # A piece that still holds a likelier separator shows that this one cut through cells.
    likelier = ";\t" if delimiter in ", " else ""
    if sum(any(mark in cell for mark in likelier) for cell in cells) > len(cells) / 2:
        return 0.0
    return sum(map(is_number, cells)) / max(len(cells), 1)


def _is_data(cells: list[str]) -> bool:
    return 2 * sum(map(is_number, cells)) >= sum(map(bool, cells))


def _find_start(
    rows: list[_Row], width: int, expected: Collection[str], header: str | None
) -> tuple[int, bool]:
    """The first row of the table, below any titles, and whether it is a header."""
    wanted = {clean_name(name).casefold() for name in expected}
    # A number or two are no evidence of a header: a row of data could hold them too.
    telling = header != "no" and (len(wanted) > 3 or not all(map(is_number, wanted)))
    for index, (_, cells) in enumerate(rows):
        names = {clean_name(cell).casefold() for cell in cells}
        if telling and len(cells) >= width - 1 and wanted <= names:
            return index, True
        if len(cells) >= width and _is_data(cells):
            break
    filled = statistics.mode(sum(map(bool, cells)) for _, cells in reversed(rows))

    def is_title(cells: list[str]) -> bool:
        count = sum(map(bool, cells))
        sparse = (len(cells) < width and count < max(filled - 1, 2)) or 2 * count < filled
        return sparse and not is_number(next(filter(None, cells)))

    start = next((i for i, (_, cells) in enumerate(rows) if not is_title(cells)), 0)
    return start, header == "yes" if header else _is_header(rows[start:])


def _is_header(rows: list[_Row]) -> bool:
    (line, first), others = rows[0], [cells for _, cells in rows[1:]]
    last = others[-1] if others else ["0"] * len(first)
    numeric = [i for i, cell in enumerate(last[: len(first)]) if is_number(cell)]
    texts = sum(not is_number(first[i]) for i in numeric)
    if 2 * texts >= len(numeric):
        return True
    # Wavelengths and column numbers are headers that look like data, but they run one way.
    numeric = [i for i in numeric if is_number(first[i])]

    def runs_one_way(cells: list[str]) -> bool:
        values = [parse(cells[i].replace(",", "."), "point") for i in numeric if i < len(cells)]
        return bool(np.all(np.diff(values) > 0) or np.all(np.diff(values) < 0))

    if len(numeric) < 3 or not others or not runs_one_way(first):
        return False
    alike = sum(map(runs_one_way, others))
    if not alike and len(numeric) >= 8:
        return True
    even = np.diff([parse(first[i].replace(",", "."), "point") for i in numeric])
    if (alike or len(others) < 10) and np.ptp(even) > 1e-6 * abs(even[0]):
        return False
    raise ValueError(f"line {line} could be names or data; say which with --header yes or no")
