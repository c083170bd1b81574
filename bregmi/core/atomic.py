"""Files that appear whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def check_target(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """The file that `path` names, if it may be written."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device, not a file")
    if target.exists() and not overwrite:
        raise FileExistsError(f"{path} already exists; pass overwrite=True to replace it")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    return target


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str], overwrite: bool = False) -> Iterator[BinaryIO]:
    """A binary file that becomes `path` only if the block ends without an error."""
    target = check_target(path, overwrite)
    with tempfile.TemporaryDirectory(prefix=".bregmi-", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        # Claims the name, in case another writer has taken it since the check.
        target.touch(exist_ok=overwrite)
        shutil.copymode(target, draft)
        draft.replace(target)
