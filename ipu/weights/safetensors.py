"""A safetensors file as lazy weights: the header's length in 8 bytes, the header in JSON, then the tensors' bytes.

The safetensors library maps the file, so one that is cut short while in use ends the process. Nor does it give offsets.
"""

from __future__ import annotations

import json
import math
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ipu.errors import DataError
from ipu.ir.dtypes import Info
from ipu.ir.weight_files import WeightsFile
from ipu.ir.weights import InFile, Weight, from_bfloat16

MAX_HEADER_BYTES = 100_000_000  # as in the safetensors library
_LENGTH_BYTES = 8
_MAX_AXES, _MAX_ELEMENTS = 32, 2**59  # what every NumPy can describe, even for a tensor that is empty
_DTYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    "C64": "<c8",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


class Contents(NamedTuple):
    weights: dict[str, Weight]  # in the order of their bytes
    metadata: dict[str, str]


def open_safetensors(path: Path) -> Contents:
    """Read and check the header, and nothing else."""
    file = WeightsFile(path)
    header, position = _header(file)
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise _damaged(file, "its __metadata__ is not a table of strings")
    infos = {name: _info(file, name, entry) for name, entry in header.items()}
    start, weights = position, {}
    for name in sorted(header, key=lambda name: header[name]["data_offsets"]):
        offset = start + header[name]["data_offsets"][0]
        if offset != position:
            fault = "overlaps the one before it" if offset < position else "follows a gap"
            raise _damaged(file, f"the tensor {name!r} {fault}: it starts at byte {offset:,} instead of {position:,}")
        stored = InFile(file, offset, infos[name])
        weights[name] = from_bfloat16(stored) if header[name]["dtype"] == "BF16" else stored
        position += stored.nbytes
    _require_size(file, position)
    if position < file.size:
        raise _damaged(file, f"it has {file.size:,} bytes, but its last tensor ends at {position:,}")
    return Contents(weights, metadata)


def parse_json(content: bytes | bytearray) -> Any:
    """JSON in which no key has two different entries, since either could be the one that was meant."""

    def table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                raise ValueError(f"{key!r} has two different entries")
        return found

    return json.loads(content, object_pairs_hook=table)


def _damaged(file: WeightsFile, cause: str) -> DataError:
    return DataError(f"{file.path} is damaged: {cause}. Copy or download it again.")


def _require_size(file: WeightsFile, size: int) -> None:
    if file.size < size:
        raise _damaged(file, f"it is cut short, at {file.size:,} bytes of at least {size:,}")


def _read(file: WeightsFile, offset: int, count: int) -> bytearray:
    _require_size(file, offset + count)
    content = bytearray(count)
    file.read_into(memoryview(content), offset)
    return content


def _header(file: WeightsFile) -> tuple[dict[str, Any], int]:
    """The header, and where it ends."""
    opening = _read(file, 0, _LENGTH_BYTES + 1)
    if not opening.endswith(b"{"):
        raise DataError(
            f"{file.path} is damaged or is not a safetensors file: it starts with {bytes(opening)!r}. "
            "Copy or download it again; in a git clone, run `git lfs pull`."
        )
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise _damaged(file, f"its header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    content = _read(file, _LENGTH_BYTES, length)
    try:
        return parse_json(content), _LENGTH_BYTES + length
    except (ValueError, RecursionError) as error:
        raise _damaged(file, f"its header is not valid JSON ({error})") from None


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 2**64 for value in values)


def _info(file: WeightsFile, name: str, entry: Any) -> Info:
    """The shape and the stored dtype of one entry of the header, once they agree with its offsets."""
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = (fields.get(key, ()) for key in ("dtype", "shape", "data_offsets"))
    if not (isinstance(dtype, str) and _are_counts(shape) and _are_counts(offsets) and len(offsets) == 2):
        raise _damaged(file, f"the tensor {name!r} needs a dtype, a shape and two offsets, not {reprlib.repr(entry)}")
    if dtype not in _DTYPES:
        raise DataError(
            f"{file.path} holds the tensor {name!r} as {reprlib.repr(dtype)}, which is not one of "
            f"{', '.join(_DTYPES)}. Save the model in float32, float16 or bfloat16."
        )
    if len(shape) > _MAX_AXES or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise _damaged(file, f"the tensor {name!r} has the shape {reprlib.repr(shape)}, which no array can have")
    info, given = Info(tuple(shape), np.dtype(_DTYPES[dtype])), offsets[1] - offsets[0]
    if given != info.nbytes:
        raise _damaged(file, f"the tensor {name!r}, {dtype}{shape}, needs {info.nbytes:,} bytes and has {given:,}")
    return info
