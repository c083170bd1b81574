"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

import re
from collections.abc import Iterable


def _pattern(mark: str, grouping: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping} '’\xa0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+−]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)


_PATTERNS = {"point": _pattern(".", ","), "comma": _pattern(",", ".")}
_SPELLING = {"−": "-"} | dict.fromkeys(" '’\xa0\u202f")
_TO_PYTHON = {
    "point": str.maketrans(_SPELLING | {",": None}),
    "comma": str.maketrans(_SPELLING | {".": None, ",": "."}),
}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _PATTERNS.values())


def parse(cell: str, decimal: str) -> float:
    """The value of `cell`, or NaN if it is no number with this decimal mark."""
    fits = _PATTERNS[decimal].fullmatch(cell)
    return float(cell.translate(_TO_PYTHON[decimal]) if fits else "nan")


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """The mark of the first cell that fits only one. Without such a cell, 1,234 is ambiguous."""
    doubtful = None
    for cell in cells:
        if "." in cell or "," in cell:
            fitting = [name for name, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]
            if len(fitting) == 1:
                return fitting[0]
            if fitting and ("," in cell or delimiter == ";"):
                doubtful = doubtful or cell
    if doubtful:
        raise ValueError(
            f"{doubtful!r} could be {parse(doubtful, 'point'):g} or {parse(doubtful, 'comma'):g}; "
            "say which with --decimal point or --decimal comma"
        )
    return "point"
