"""Files that the commands write."""

import contextlib
import csv
import io
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bregmi.cli.numbers import is_number
from bregmi.core.atomic import atomic_write, check_target
from bregmi.core.interrupts import deferred_interrupt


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


def save_figure(path: Path, figure: Any) -> None:
    figure.savefig(path, format="png", dpi=110)


@contextlib.contextmanager
def all_or_none(paths: Sequence[Path], overwrite: bool) -> Iterator[list[Path]]:
    """Drafts to write, which all become `paths`, or after an error or interrupt none of them."""
    targets = [check_target(path, overwrite) for path in paths]
    with deferred_interrupt(patient=True) as is_interrupted, contextlib.ExitStack() as folders:
        drafts = []
        for target in targets:
            folder = tempfile.TemporaryDirectory(prefix=".bregmi-", dir=target.parent)
            drafts.append(Path(folders.enter_context(folder), "draft"))
        yield drafts
        with contextlib.ExitStack() as undo:
            for draft, target in zip(drafts, targets, strict=True):
                if is_interrupted():
                    return
                _publish(draft, target, overwrite, undo)
            if not is_interrupted():
                undo.pop_all()


def _publish(draft: Path, target: Path, overwrite: bool, undo: contextlib.ExitStack) -> None:
    old = draft.with_name("old")
    if target.exists():
        shutil.copy2(target, old)
    with atomic_write(target, overwrite) as file, draft.open("rb") as content:
        shutil.copyfileobj(content, file)
    undo.callback(lambda: old.replace(target) if old.exists() else target.unlink())
