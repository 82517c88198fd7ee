"""Reading the state dict in a file from `torch.save`, without torch and without running anything in it.

Such a file is a pickle. Ours resolves only the few names that describe tensors, each to a stand-in made here,
and any other to an object that does nothing. A pod's torch 2.0.1 is no help: its `weights_only` loading can be
made to run code (CVE-2025-32434).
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
from ipu.weights.checkpoint import Ambiguous, Inert, describe, inert, state_dict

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
# The bytes of an element of storages that are passed over. The last holds float8 and the wider unsigned types.
_OTHER_STORAGES = {
    "torch.ComplexFloatStorage": 8,
    "torch.ComplexDoubleStorage": 16,
    "torch.QInt8Storage": 1,
    "torch.QUInt8Storage": 1,
    "torch.QInt32Storage": 4,
    "torch.storage.UntypedStorage": 1,
}


class _Unpickler(pickle.Unpickler):
    """Gives arrays that are views of `storages`, which are empty until the caller has called `fill`."""

    def __init__(self, file: IO[bytes], room: int) -> None:
        super().__init__(file)
        self.room = room  # bytes that the file could still hold
        self.storages: dict[str, np.ndarray] = {}
        self.stored_as: dict[str, str] = {}
        self.sizes: dict[str, int] = {}  # of every storage, in bytes

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        # Each stand-in is made afresh, since a pickle can set attributes on what it is given.
        stand_ins = {
            "collections.OrderedDict": type("StateDict", (dict,), {}),
            "collections.defaultdict": lambda *factory: {},
            "torch._utils._rebuild_tensor_v2": lambda *args: _view(*args[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda *args: _with_attributes(*args[:3]),
        }
        return stand_ins.get(f"{module}.{name}") or inert(f"{module}.{name}", is_tensor=name.startswith("_rebuild_"))

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the older format names a layer's class so
            return identity[1]
        _, dtype, key, _, count = identity[:5]
        origin = getattr(dtype, "origin", None)
        if origin not in _OTHER_STORAGES and dtype not in _DTYPES.values():
            raise pickle.UnpicklingError(f"it holds a storage of the unknown type {origin or dtype}")
        if key not in self.sizes:
            self.sizes[key] = count * (_OTHER_STORAGES[origin] if origin else np.dtype(dtype).itemsize)
            self.room -= self.sizes[key]
            if count < 0 or self.room < 0:
                raise pickle.UnpicklingError("it is shorter than its tensors")
            if not origin:
                self.storages[key] = np.zeros(count, np.float32 if dtype == _BFLOAT16 else dtype)
                self.stored_as[key] = dtype
        return inert(origin, is_tensor=True)() if origin else self.storages[key]

    def needed(self, state: dict[str, np.ndarray]) -> set[str]:
        """The keys of the storages behind these tensors. An optimizer's state is then neither read nor in memory."""
        bases = {id(tensor if tensor.base is None else tensor.base) for tensor in state.values()}
        return {key for key, storage in self.storages.items() if id(storage) in bases}

    def fill(self, key: str, file: IO[bytes]) -> None:
        storage, dtype = self.storages[key], np.dtype(self.stored_as[key])
        values = np.frombuffer(file.read(storage.size * dtype.itemsize), dtype, storage.size)
        storage[:] = from_bfloat16(InMemory(values)).read() if dtype == _BFLOAT16 else values


def _view(storage: np.ndarray | Inert, offset: int, shape: Any, strides: Any) -> np.ndarray | Inert:
    if isinstance(storage, Inert):
        return storage
    size = storage.itemsize  # NumPy checks that the view stays inside the storage
    return np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])


def _with_attributes(rebuild: Any, kind: type[Inert], arguments: Any) -> Any:
    """A subclass of Tensor may mean anything by its values."""
    plain = kind.origin in ("torch.Tensor", "torch.nn.parameter.Parameter")
    return rebuild(*arguments) if plain else inert(kind.origin, is_tensor=True)()


def _read_archive(path: Path, key: str | None) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(path) as archive:
        folder = archive.namelist()[0].split("/")[0]
        room = path.stat().st_size
        reader = _Unpickler(io.BytesIO(archive.open(f"{folder}/data.pkl").read(room)), room)
        state = state_dict(reader.load(), key)
        for name in reader.needed(state):
            reader.fill(name, archive.open(f"{folder}/data/{name}"))
    return state


def _read_stream(path: Path, key: str | None) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        magic = _Unpickler(file, 0).load()
        if magic != _STREAM_MAGIC:
            raise ValueError(
                f"it {describe(magic)}" if isinstance(magic, Inert) else "it was not written by torch.save"
            )
        _version, _system = (_Unpickler(file, 0).load() for _ in range(2))
        reader = _Unpickler(file, path.stat().st_size)
        state = state_dict(reader.load(), key)
        unread = reader.needed(state)
        for name in _Unpickler(file, 0).load():
            file.read(8)  # the count of elements, again
            if name in unread:
                reader.fill(name, file)
                unread.remove(name)
            else:
                file.seek(reader.sizes[name], io.SEEK_CUR)
        if unread or file.tell() > path.stat().st_size:
            raise ValueError("it is shorter than its tensors")
    return state


def read_pth(path: Path, key: str | None = None) -> dict[str, np.ndarray]:
    """The tensors of the model's state dict, or of the one under `key`."""
    try:
        return (_read_archive if zipfile.is_zipfile(path) else _read_stream)(path, key)
    except Ambiguous as error:
        raise DataError(
            f"{path} does not say which weights are the model's: {error}. "
            "Choose one with ipu.weights.load_weights(path, key=...), or save it alone."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(
            f"{path} cannot be read as safetensors or as torch weights: {error}. "
            "Save them with torch.save(model.state_dict(), path), in float32, float16 or bfloat16."
        ) from error
