"""Public data sets for the examples and benchmarks. docs/data.md has their credits."""

import os
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import sparse

from bregmi.core.checks import check_choice
from bregmi.datasets.sources import SOURCES

__all__ = ["NAMES", "Dataset", "load"]

NAMES = tuple(SOURCES)


class Dataset(SimpleNamespace):
    """Rows `X`, labels `y` from 0 and their `class_names`, with any further arrays by name.

    `split` is 0 for training rows and 1 for test rows, or None without a standard split.
    Count sets have a `csr_array` for `X` and a `vocabulary`, which is None for the others.
    """

    X: Any
    y: np.ndarray
    class_names: np.ndarray
    split: np.ndarray | None = None
    vocabulary: np.ndarray | None = None


def load(name: str, *, folder: str | os.PathLike | None = None) -> Dataset:
    """One of `NAMES`, from `folder`, else the folder in BREGMI_DATA, else its public source.

    A folder holds `<name>.npz`. Once a folder is given, the network is never used.
    """
    check_choice("name", name, NAMES)
    folder = folder or os.environ.get("BREGMI_DATA")
    if folder:
        return Dataset(**_read(Path(folder).expanduser() / f"{name}.npz"))
    try:
        return Dataset(**SOURCES[name]())
    except (OSError, ValueError) as error:
        raise OSError(
            f"could not fetch {name} ({error}); without a network, "
            f"set BREGMI_DATA to a folder that holds {name}.npz"
        ) from error


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        try:
            fields: dict[str, Any] = dict(np.lib.npyio.NpzFile(stream, allow_pickle=False))
            if "X" not in fields:
                parts = tuple(fields.pop(part) for part in ("data", "indices", "indptr"))
                fields["X"] = sparse.csr_array(parts, shape=tuple(fields.pop("shape")))
                fields["X"].check_format()
            if fields["y"].shape != fields["X"].shape[:1]:
                raise ValueError("y must hold one label for each row")
            if not np.isin(fields["y"], np.arange(len(fields["class_names"]))).all():
                raise ValueError("y must index class_names")
        except KeyError as error:
            raise ValueError(f"{path} is not a data set: it has no array {error}") from None
        except (ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is not a data set: {error}") from None
    return fields
