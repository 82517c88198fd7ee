"""Reading the .npz and .npy files that commands take. Every header is checked before any memory is taken."""

from __future__ import annotations

import io
import math
import re
import tokenize
import zipfile
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Iterator

import numpy as np

from ipu.errors import DataError
from ipu.limits import byte_limit, in_units

DEFAULT_LIMIT = 8 * 2**30
_HEADER_BYTES = 10_240  # NumPy refuses a longer header too, but only once it has read it
_MOST_GROWTH = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # of a member, as it is unpacked
_DAMAGE = (ArithmeticError, EOFError, OSError, RuntimeError, SyntaxError, TypeError, ValueError, tokenize.TokenError)


def read_arrays(path: Path, prefix: str = "") -> dict[str, np.ndarray]:
    """The arrays of an .npz file whose names start with `prefix`."""
    if not zipfile.is_zipfile(path):
        raise DataError(
            f"{path} cannot be read: it is not an .npz file. Write one with numpy.savez(path, input_name=array)."
        )
    with _naming(path), zipfile.ZipFile(path) as archive:
        wanted = (member for member in archive.infolist() if member.filename.startswith(prefix))
        members = {re.sub(r"\.npy$", "", member.filename): member for member in wanted if not _is_litter(member)}
        total, arrays = 0, {}
        for name, member in members.items():
            room = _room(member, path)
            with archive.open(member) as file:
                total += _claimed(file, room, f"{path}: the header of {name!r}")
        _check_limit(path, total)
        for name, member in members.items():
            with archive.open(member) as file:
                arrays[name] = np.lib.format.read_array(file, allow_pickle=False)
        return arrays


def read_array(path: Path) -> np.ndarray:
    """The array of an .npy file, mapped and not read."""
    with _naming(path):
        with path.open("rb") as file:
            _check_limit(path, _claimed(file, path.stat().st_size, f"{path}: its header"))
        return np.lib.format.open_memmap(path, mode="r")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except MemoryError:
        raise DataError(f"{path} holds more than there is memory for. Split it into smaller files.") from None
    except (*_DAMAGE, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} cannot be read as arrays of numbers: {error}") from None


def _is_litter(member: zipfile.ZipInfo) -> bool:
    """What an archiver adds when the file is packed again."""
    return member.is_dir() or member.filename.startswith("__MACOSX/") or member.filename == ".DS_Store"


def _room(member: zipfile.ZipInfo, path: Path) -> int:
    """The most that a member can hold. The archive's own figure is only another claim."""
    if member.compress_type not in _MOST_GROWTH:  # zipfile would unpack any amount to give the first bytes
        raise ValueError(f"{member.filename} is not packed as NumPy packs it. Save it with numpy.savez_compressed")
    packed = min(member.compress_size, path.stat().st_size - member.header_offset)
    return min(member.file_size, _MOST_GROWTH[member.compress_type] * packed)


def _claimed(file: IO[bytes], room: int, header: str) -> int:
    """The bytes that an array would take, which must be within the `room` that it and its header have."""
    start = io.BytesIO(file.read(_HEADER_BYTES))
    major, _ = np.lib.format.read_magic(start)
    read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(start)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, and loading those could run code")
    if min(shape, default=0) < 0:
        raise ValueError(f"it has the shape {list(shape)}")
    claimed, held = math.prod(shape) * dtype.itemsize, max(room - start.tell(), 0)
    if claimed > held:
        raise DataError(
            f"{header} claims {dtype}{list(shape)}, which is {claimed:,} bytes, but the file holds at most {held:,} "
            "for it. It is cut short or damaged: copy it or save it again."
        )
    return claimed or math.prod(filter(None, shape))  # empty rows take no room here, but each is run


def _check_limit(path: Path, total: int) -> None:
    limit = byte_limit("IPU_ARRAY_LIMIT", DEFAULT_LIMIT)
    if total > limit:
        raise DataError(
            f"{path} holds {in_units(total)} of arrays, and the limit is {in_units(limit)}. Split it into smaller "
            "files, or raise IPU_ARRAY_LIMIT."
        )
