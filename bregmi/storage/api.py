"""`save` and `load`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from bregmi.core.atomic import atomic_write
from bregmi.storage import archive
from bregmi.storage.encoding import Decoder, encode


def save(path: str | os.PathLike[str], obj: Any, overwrite: bool = False) -> None:
    """Write `obj` to `path`, whole or not at all.

    Args:
        obj: priors, channels, constraints, results, arrays, keys, numbers, strings and None, in
            any nesting of dicts, lists and tuples.
        overwrite: whether to replace an existing file, instead of raising FileExistsError.
    """
    arrays: list[np.ndarray] = []
    with atomic_write(_as_path(path), overwrite) as file:
        try:
            content = encode(obj, arrays)
            archive.write(file, content, arrays)
            # What `load` would refuse must fail now, while the caller still has the object.
            Decoder(arrays, allow_rounding=False).decode(content)
        except ValueError as error:
            raise ValueError(f"cannot save {path}: {error}") from None


def load(path: str | os.PathLike[str], *, allow_rounding: bool = False) -> Any:
    """Read what `save` wrote, checking it as the constructors do. No code in a file is run.

    Args:
        allow_rounding: round float64 JAX arrays to float32 if JAX's 64-bit mode is off, instead
            of refusing them. NumPy arrays always keep their dtype.
    """
    file = _as_path(path)
    try:
        content, arrays = archive.read(file)
        return Decoder(arrays, allow_rounding).decode(content)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"path comes first and must name a file, not a {type(path).__name__}")
    return Path(path)
