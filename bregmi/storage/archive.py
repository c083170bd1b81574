"""The container: an uncompressed ZIP of one JSON manifest and numbered .npy arrays."""

import json
import math
import stat
import tokenize
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

VERSION = 1
MAX_FILE_BYTES = 2**34
MAX_MANIFEST_BYTES = 2**26
MAX_ARRAYS = 2**16
ARRAY_KINDS = "biufcUS"

_MANIFEST = "bregmi.json"
_NAME_OFFSET = 30  # of the first member's name, in any ZIP file
_ENTRY_BYTES = 512  # more than the ZIP and .npy headers of one array
_DAMAGE = (
    zipfile.BadZipFile,
    tokenize.TokenError,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


class _Refusal(ValueError):
    """A file that is sound, but not for this release to read."""


def write(file: BinaryIO, content: Any, arrays: list[np.ndarray]) -> None:
    manifest = json.dumps({"version": VERSION, "content": content}, allow_nan=False).encode()
    size = len(manifest) + sum(array.nbytes + _ENTRY_BYTES for array in arrays) + _ENTRY_BYTES
    _check_limits(size, len(manifest), len(arrays))
    with zipfile.ZipFile(file, "w") as archive:
        # A ZipInfo carries no clock time, so equal objects give equal files.
        archive.writestr(zipfile.ZipInfo(_MANIFEST), manifest)
        for index, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def read(path: Path) -> tuple[Any, list[np.ndarray]]:
    """The manifest's content and the arrays. Nothing larger than the file is allocated."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is a folder or a device, not a file")
    _check_limits(status.st_size, 0, 0)
    with path.open("rb") as file:
        head = file.read(_NAME_OFFSET + len(_MANIFEST))
        if len(head) < _NAME_OFFSET + len(_MANIFEST) and b"PK\3\4".startswith(head[:4]):
            raise ValueError("it is empty or truncated")
        if head[_NAME_OFFSET:] != _MANIFEST.encode():
            raise ValueError("it is not a file written by bregmi.save")
        try:
            with zipfile.ZipFile(file) as archive:
                return _read_members(archive, status.st_size)
        except _Refusal:
            raise
        except _DAMAGE as error:
            raise ValueError(f"it is truncated or damaged ({error})") from None


def _check_limits(file_bytes: int, manifest_bytes: int, arrays: int) -> None:
    for amount, limit, unit in (
        (file_bytes, MAX_FILE_BYTES, "bytes"),
        (manifest_bytes, MAX_MANIFEST_BYTES, "bytes outside arrays"),
        (arrays, MAX_ARRAYS, "arrays"),
    ):
        if amount > limit:
            raise _Refusal(f"it holds {amount:,} {unit}, past the limit of {limit:,}")


def _read_members(archive: zipfile.ZipFile, size: int) -> tuple[Any, list[np.ndarray]]:
    members = archive.infolist()
    _check_limits(size, archive.getinfo(_MANIFEST).file_size, len(members) - 1)
    manifest = json.loads(archive.read(_stored(archive, _MANIFEST)))
    if (version := manifest["version"]) != VERSION:
        if type(version) is not int or version < VERSION:
            raise ValueError("no valid format version")
        raise _Refusal(
            f"its format version is {version}, newer than {VERSION}; upgrade bregmi to open it"
        )
    if sum(member.file_size for member in members) > size:
        raise ValueError("its members claim more bytes than it has")
    return manifest["content"], [_read_array(archive, f"{i}.npy") for i in range(len(members) - 1)]


def _stored(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    info = archive.getinfo(name)
    if info.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed")
    return info


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    info = _stored(archive, name)
    with archive.open(info) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        if dtype.kind not in ARRAY_KINDS or not dtype.itemsize:
            raise ValueError(f"{name} holds {dtype}, not numbers or text")
        # NumPy allocates what the header asks for before it reads.
        needed = math.prod(shape) * dtype.itemsize
        _check_limits(needed, 0, 0)
        if needed != info.file_size - member.tell():
            raise ValueError(f"{name} does not hold the {needed:,} bytes of its shape {shape}")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
