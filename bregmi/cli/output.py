"""Files that the commands write."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bregmi.cli.numbers import is_number
from bregmi.core.atomic import atomic_write, check_target


def check_outputs(paths: Iterable[Path], inputs: Iterable[Path | None], overwrite: bool) -> None:
    """Refuse before the work starts what could not be written after it."""
    sources = [each for each in inputs if each is not None and each.exists()]
    for path in paths:
        check_target(path, overwrite=True)
        if path.exists() and any(path.samefile(source) for source in sources):
            raise ValueError(f"{path} is an input; choose another output with -o")
        if path.exists() and not overwrite:
            raise ValueError(f"{path} already exists; choose another with -o, or pass --overwrite")


def feature_header(names: Sequence[str] | None, count: int) -> Sequence[str]:
    return names or [f"x{i + 1}" for i in range(count)]


def as_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_literal, header))
    writer.writerows(map(_literal, row) for row in rows)
    return text.getvalue()


def _literal(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@"))
    return f"'{cell}" if is_formula and not is_number(cell) else cell


def write_text(path: Path, text: str, overwrite: bool) -> None:
    with atomic_write(path, overwrite) as file:
        file.write(text.encode())


def write_figure(path: Path, figure: Any, overwrite: bool) -> None:
    with atomic_write(path, overwrite) as file:
        figure.savefig(file, format="png", dpi=110)
