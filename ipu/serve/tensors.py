"""Tensors as the Open Inference Protocol writes them: in JSON, or after it with Triton's binary extension."""

import math
import re
import struct
from typing import Any, Collection, Dict, Iterable, Iterator, List, Mapping, Optional, Sequence, Tuple

import numpy as np
import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from ipu.ir.dtypes import device_dtype
from ipu.runtime.open_shapes import Port
from ipu.serve.errors import Refused, naming_fields
from ipu.serve.web import parse_json

DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}") for kind in ("uint", "int") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
HEADER_LENGTH = "Inference-Header-Content-Length"
_PIECE = 2**16


class TensorModel:
    """What the protocol serves. An output is sent in its port's dtype."""

    platform: str
    summary: str
    usage: str
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]

    async def infer(self, arrays: Mapping[str, np.ndarray]) -> Dict[str, np.ndarray]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class _Fields(BaseModel):
    """Other fields and parameters are passed over, since the protocol leaves them to applications."""

    model_config = ConfigDict(strict=True)


class _Parameters(_Fields):
    binary_data_size: Optional[NonNegativeInt] = None
    binary_data: Optional[bool] = None
    binary_data_output: bool = False
    # Triton's extensions that would change the answer.
    shared_memory_region: Any = None
    classification: Any = None
    sequence_id: Any = None


class _Part(_Fields):
    parameters: Optional[_Parameters] = None

    @property
    def given(self) -> _Parameters:
        parameters = self.parameters or _NO_PARAMETERS
        for name in ("shared_memory_region", "classification", "sequence_id"):
            if getattr(parameters, name):
                raise Refused(f"The parameter {name!r} is not supported.")
        return parameters


_NO_PARAMETERS = _Parameters()


class _Input(_Part):
    name: str
    shape: List[NonNegativeInt] = Field(max_length=32)
    datatype: str
    data: Any = None


class _Output(_Part):
    name: str


class Head(_Part):
    """The JSON of a request."""

    id: Optional[str] = None
    inputs: List[_Input]
    outputs: Optional[List[_Output]] = None

    def wanted(self, offered: Collection[str]) -> Dict[str, bool]:
        """The outputs to send, and whether each is to be binary."""
        default = self.given.binary_data_output
        found = {}
        for output in self.outputs or ():
            if output.name not in offered:
                raise Refused(f"The model has no output {output.name!r}. It has {_listed(offered)}.")
            binary = output.given.binary_data
            found[output.name] = default if binary is None else binary
        return found or dict.fromkeys(offered, default)


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def sizes(port: Port) -> List[int]:
    return [-1] if port.shape is None else [-1 if isinstance(size, str) else size for size in port.shape]


def check_tensors(
    arrays: Mapping[str, np.ndarray],
    ports: Mapping[str, Port],
    unused: Collection[str] = (),
    *,
    narrowed: bool = False,
    advice: str = "",
) -> None:
    """`unused` may be sent or not. With `narrowed`, INT64 may stand for INT32. `advice` follows a wrong shape."""
    for name in (name for name in arrays if name not in ports and name not in unused):
        raise Refused(f"The model has no input {name!r}. It has {_listed(ports)}.")
    for name, port in ports.items():
        if name not in arrays:
            raise Refused(f"The input {name!r} is missing. It is {DATATYPES[port.dtype]} {sizes(port)}.")
        dtype, shape = arrays[name].dtype, arrays[name].shape
        if port.dtype not in (dtype, device_dtype(dtype) if narrowed and dtype.kind in "iu" else dtype):
            raise Refused(f"The input {name!r} has the datatype {DATATYPES[dtype]}, not {DATATYPES[port.dtype]}.")
        if not port.takes(shape):
            raise Refused(f"The input {name!r} has the shape {list(shape)}, and the model takes {sizes(port)}.{advice}")


def decode(body: bytes, header_length: Optional[str]) -> Tuple[Head, Dict[str, np.ndarray]]:
    place = len(body)
    if header_length is not None:
        if not re.fullmatch("[0-9]{1,20}", header_length):
            raise Refused(f"{HEADER_LENGTH} must be a number of bytes.")
        if (place := int(header_length)) > len(body):
            raise Refused(f"{HEADER_LENGTH} is {place:,}, but the body has only {len(body):,} bytes.")
    with naming_fields():
        head = Head.model_validate(parse_json(body[:place]))
    arrays = {}
    for tensor in head.inputs:
        what, size = f"The input {tensor.name!r}", tensor.given.binary_data_size
        if tensor.name in arrays:
            raise Refused(f"{what} is given twice.")
        if tensor.datatype not in DTYPES:
            raise Refused(f"{what} has the datatype {tensor.datatype!r}, which is none of {', '.join(DTYPES)}.")
        if (size is None) == (tensor.data is None):
            raise Refused(f"{what} must have either `data` or the parameter `binary_data_size`.")
        if size is None:
            flat = _from_json(what, tensor.data, DTYPES[tensor.datatype], tensor.shape)
        elif size > len(body) - place:
            raise Refused(f"{what} has a binary_data_size of {size:,}, but {len(body) - place:,} bytes are left.")
        else:
            flat = _from_binary(what, memoryview(body)[place : place + size], DTYPES[tensor.datatype], tensor.shape)
            place += size
        try:
            arrays[tensor.name] = flat.reshape(tensor.shape)
        except ValueError:
            raise Refused(f"{what} has {flat.size:,} elements, which do not fill the shape {tensor.shape}.") from None
        tensor.data = None  # Python's numbers are large, and the request may wait
    if place < len(body):
        raise Refused(f"The body ends with {len(body) - place:,} bytes that no input's binary_data_size counts.")
    return head, arrays


def _from_json(what: str, data: Any, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """The data is flat, or nested as the shape is."""
    items = data if isinstance(data, list) else [data]
    nested = bool(items) and isinstance(items[0], list)
    for depth, size in enumerate(shape) if nested else ():
        if len(items) != size if not depth else not all(isinstance(x, list) and len(x) == size for x in items):
            raise Refused(f"{what} has nested data that is not of its shape, {list(shape)}.")
        items = [each for item in items for each in item] if depth else items
    allowed: Any = {"O": {str}, "b": {bool, int}, "f": {float, int}}.get(dtype.kind, {int, float})
    for kind in set(map(type, items)) - allowed:
        odd = pydantic_core.to_json(next(item for item in items if type(item) is kind)).decode()
        raise Refused(f"{what} holds {odd[:40]}, which is not {DATATYPES[dtype]}.")
    if dtype.kind == "O":
        return np.array(items, object)
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            exact = np.array(items, np.float64 if dtype.kind == "f" else object)
            array = exact.astype(dtype)
        if not (np.isinf(array) != np.isinf(exact) if dtype.kind == "f" else array.astype(object) != exact).any():
            return array
    except (OverflowError, ValueError):
        pass
    raise Refused(f"{what} holds a number that does not fit {DATATYPES[dtype]}.")


def _from_binary(what: str, data: memoryview, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    count = math.prod(shape)
    if dtype.kind == "O":
        items: List[bytes] = []
        place = 0
        while place + 4 <= len(data) and len(items) < count:
            start = place + 4
            place = start + struct.unpack_from("<I", data, place)[0]
            items.append(bytes(data[start:place]))
        if place != len(data):
            raise Refused(f"{what} has {len(data):,} binary bytes, but the lengths of its elements make {place:,}.")
        return np.array(items, object)
    if len(data) != count * dtype.itemsize:
        needed = f"{DATATYPES[dtype]} {list(shape)} takes {count * dtype.itemsize:,}"
        raise Refused(f"{what} has {len(data):,} bytes of binary data, but {needed}.")
    array = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    return array if array.flags.aligned else array.copy()


def encode(fields: Mapping[str, Any], arrays: Mapping[str, np.ndarray], binary: Mapping[str, bool]) -> List[Any]:
    """The JSON of a response, and then its binary parts."""
    outputs, parts = [], []
    for name, array in arrays.items():
        described = {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        if binary[name]:
            parts.append(_to_binary(array.ravel()))
            outputs.append(pydantic_core.to_json({**described, "parameters": {"binary_data_size": len(parts[-1])}}))
        else:
            outputs.append(_with_list(described, "data", _to_json(array.ravel())))
    return [_with_list(fields, "outputs", outputs), *parts]


def _to_binary(flat: np.ndarray) -> Any:
    if flat.dtype.kind == "O":
        return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, flat))
    return flat.view(np.uint8).data


def _to_json(flat: np.ndarray) -> Iterator[bytes]:
    """A piece at a time, since Python's numbers take eight times the room. NaN is written as Triton writes it."""
    for start in range(0, flat.size, _PIECE):
        yield pydantic_core.to_json(flat[start : start + _PIECE].tolist(), inf_nan_mode="constants")[1:-1]


def _with_list(fields: Mapping[str, Any], key: str, items: Iterable[bytes]) -> bytes:
    """The JSON of `fields`, with a last one whose items are JSON already."""
    return b"%s%s]}" % (pydantic_core.to_json({**fields, key: []})[:-2], b",".join(items))
