"""Reading the state dict in a file from `torch.save`, without torch and without running anything in it.

Such a file is a pickle. Ours resolves only the few names that describe tensors, each to a stand-in made here.
A pod's torch 2.0.1 is no help: its `weights_only` loading can be made to run code (CVE-2025-32434).
"""

from __future__ import annotations

import io
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from ipu.errors import DataError
from ipu.ir.weights import InMemory, from_bfloat16

_STREAM_MAGIC = 0x1950A86A20F9469CFC6C  # opens the format of before torch 1.6, which torchvision's files have
_BFLOAT16 = "<u2"  # its bits, which no other storage is read as
_DTYPES = {
    "BFloat16Storage": _BFLOAT16,
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}


class _Unpickler(pickle.Unpickler):
    """Gives arrays that are views of `storages`, which are empty until the caller has called `fill`."""

    def __init__(self, file: IO[bytes], room: int) -> None:
        super().__init__(file)
        self.room = room  # bytes that the file could still hold
        self.storages: dict[str, np.ndarray] = {}
        self.stored_as: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        # Each stand-in is made afresh, since a pickle can set attributes on what it is given.
        stand_ins = {
            "collections.OrderedDict": type("StateDict", (dict,), {}),
            "torch._utils._rebuild_tensor_v2": lambda *args: _view(*args[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
        }
        if f"{module}.{name}" not in stand_ins:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only plain tensors are loaded")
        return stand_ins[f"{module}.{name}"]

    def persistent_load(self, identity: Any) -> np.ndarray:
        _, dtype, key, _, count = identity[:5]
        if key not in self.storages:
            self.room -= count * np.dtype(dtype).itemsize
            if dtype not in _DTYPES.values() or self.room < 0:
                raise pickle.UnpicklingError("it is shorter than its tensors")
            self.storages[key] = np.zeros(count, np.float32 if dtype == _BFLOAT16 else dtype)
            self.stored_as[key] = dtype
        return self.storages[key]

    def fill(self, key: str, file: IO[bytes]) -> None:
        storage, dtype = self.storages[key], np.dtype(self.stored_as[key])
        values = np.frombuffer(file.read(storage.size * dtype.itemsize), dtype, storage.size)
        storage[:] = from_bfloat16(InMemory(values)).read() if dtype == _BFLOAT16 else values


def _view(storage: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    size = storage.itemsize  # NumPy checks that the view stays inside the storage
    return np.ndarray(shape, storage.dtype, storage.data, offset * size, [stride * size for stride in strides])


def _read_archive(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].split("/")[0]
        room = path.stat().st_size
        reader = _Unpickler(io.BytesIO(archive.open(f"{folder}/data.pkl").read(room)), room)
        saved = reader.load()
        for key in reader.storages:
            reader.fill(key, archive.open(f"{folder}/data/{key}"))
    return saved


def _read_stream(path: Path) -> Any:
    with path.open("rb") as file:
        magic, _version, _system = (_Unpickler(file, 0).load() for _ in range(3))
        if magic != _STREAM_MAGIC:
            raise pickle.UnpicklingError("it was not written by torch.save")
        reader = _Unpickler(file, path.stat().st_size)
        saved = reader.load()
        for key in _Unpickler(file, 0).load():
            file.read(8)  # the count of elements, again
            reader.fill(key, file)
    return saved


def read_pth(path: Path) -> dict[str, np.ndarray]:
    """The tensors of a state dict, saved alone or under "model" or "state_dict"."""
    try:
        saved = _read_archive(path) if zipfile.is_zipfile(path) else _read_stream(path)
        state = saved.get("model") or saved.get("state_dict") or saved
        if not state or not all(isinstance(value, np.ndarray) for value in state.values()):
            raise pickle.UnpicklingError("it holds something other than a state dict")
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(
            f"{path} cannot be read as safetensors or as torch weights: {error}. "
            "Save them with torch.save(model.state_dict(), path), in float32, float16 or bfloat16."
        ) from error
    return dict(state)
