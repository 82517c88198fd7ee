"""Runs a custom op's Poplar program on the host stand-in."""

from __future__ import annotations

import ctypes
import json
import numbers
import os
import threading
import warnings
import weakref
from typing import Any, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from ipu import sdk
from ipu.custom_ops import native
from ipu.custom_ops.library import host_library, needs_sdk
from ipu.errors import CompileError, Error, ShapeError

Spec = Tuple[Tuple[int, ...], np.dtype]
Specs = Sequence[Tuple[Sequence[int], Any]]

TILES = 1472
_MAX_TILES = 2**16 - 1
_SUMMED = ("compute_sets", "exchanged_bytes", "cycles")
_FIXED = ("peak_tile_bytes", "program_steps", "codelets")


# The attribute that makes a node one of another op's gradient ops. PopART's own are never in ONNX.
GRADIENT_OF = "ipu.gradient_of"


class GradientOp(NamedTuple):
    """One of an op's gradient ops."""

    reads: dict[int, tuple[int, int]]  # by input: 0, 1 or 2 for an input, an output or its gradient, and which
    gives: dict[int, int]  # by output: the input whose gradient it is


class Instance:
    """A PopART Op that has been created and set up."""

    def __init__(self, domain: str, op_type: str, attributes: Mapping[str, Any], inputs: Specs) -> None:
        self.name, attributes = f"{domain}.{op_type}", dict(attributes)
        origin = json.loads(attributes.pop(GRADIENT_OF, "null"))
        op_type = origin["op"] if origin else op_type
        self.library = native.open_host_library(host_library(domain, op_type))
        self.handle = self.library.ipu_host_new(domain.encode(), op_type.encode())
        # Not at exit, when a daemon thread may still be inside the op.
        weakref.finalize(self, self.library.ipu_host_delete, self.handle).atexit = False
        for name, value in attributes.items():
            self._set_attribute(name, value)
        if origin:
            self._set_up(origin["inputs"], range(len(origin["inputs"])))
            self.call("become_gradient", CompileError, origin["which"])
        self._set_up(inputs, origin["connected"] if origin else range(len(inputs)))

    def _set_up(self, inputs: Specs, indices: Sequence[int]) -> None:
        self.inputs = [(tuple(int(n) for n in shape), np.dtype(dtype)) for shape, dtype in inputs]
        for index, (shape, dtype) in zip(indices, self.inputs):
            if min(shape, default=0) < 0:
                raise ShapeError(f"{self.name}: an input has shape {shape}; every dimension must be known.")
            self.call("add_input", ShapeError, index, dtype.name.encode(), c_array(ctypes.c_int64, shape), len(shape))
        lines = [line.split() for line in self.call("setup", ShapeError).splitlines()]
        self.outputs = [(tuple(map(int, shape)), np.dtype(dtype)) for _, dtype, *shape in lines]
        self.output_indices = [int(index) for index, *_ in lines]

    def modified_inputs(self) -> list[int]:
        return list(map(int, self.call("modified", CompileError).split()))

    def gradient_ops(self) -> list[GradientOp]:
        lines = [list(map(int, line.split())) for line in self.call("gradients", CompileError).splitlines()]
        return [
            GradientOp(dict(sorted(zip(reads[::3], zip(reads[1::3], reads[2::3])))), dict(zip(gives[::2], gives[1::2])))
            for reads, gives in zip(lines[::2], lines[1::2])
        ]

    def call(self, function: str, error: type[Error], *arguments: Any) -> str:
        reply = getattr(self.library, f"ipu_host_{function}")(self.handle, *arguments)
        if reply is None:
            raise error(f"{self.name}: {self.library.ipu_host_error().decode(errors='replace')}.")
        return reply.decode(errors="replace")

    def _set_attribute(self, name: str, value: Any) -> None:
        if isinstance(value, (str, bytes)):
            text = value.encode() if isinstance(value, str) else value
            self.library.ipu_host_set_string(self.handle, name.encode(), text, len(text))
            return
        values, count = (list(value), len(value)) if np.ndim(value) == 1 else ([value], -1)
        if all(isinstance(item, numbers.Integral) and -(2**63) <= int(item) < 2**63 for item in values):
            self.library.ipu_host_set_ints(self.handle, name.encode(), c_array(ctypes.c_int64, values), count)
        elif all(isinstance(item, numbers.Real) for item in values):
            self.library.ipu_host_set_floats(self.handle, name.encode(), c_array(ctypes.c_float, values), count)
        else:
            raise ShapeError(
                f"{self.name}: the attribute {name!r} is {value!r}; expected a string, a number or a list of numbers."
            )


class HostOp:
    """One op, grown for fixed inputs on a simulated IPU of `tiles` tiles.

    `inputs` lists a (shape, dtype) for each. `checks` turns on the costly device checks; by default they are on
    when the environment has IPU_CHECK_OPS=1. `codelets` are files to add to its graph, as PopART's `customCodelets`.
    """

    def __init__(
        self,
        domain: str,
        op_type: str,
        attributes: Mapping[str, Any],
        inputs: Specs,
        *,
        tiles: int = TILES,
        checks: bool | None = None,
        codelets: Sequence[str] = (),
    ) -> None:
        if not 1 <= tiles <= _MAX_TILES:
            raise ShapeError(f"tiles is {tiles}; it must be from 1 to {_MAX_TILES:,}.")
        if checks is None:
            checks = os.environ.get("IPU_CHECK_OPS", "") not in ("", "0")
        self._op = Instance(domain, op_type, attributes, inputs)
        for path in codelets:
            self._op.library.ipu_host_add_codelets(self._op.handle, os.fsencode(path))
        self._op.call("grow", CompileError, tiles, checks)
        self._lock = threading.Lock()
        self.outputs: list[Spec] = self._op.outputs

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run the program once, and return new arrays. Other threads run meanwhile."""
        inputs = [np.asarray(array, order="C") for array in arrays]
        given = [(array.shape, array.dtype) for array in inputs]
        if given != self._op.inputs:
            raise ShapeError(f"{self._op.name} was built for {_describe(self._op.inputs)}, not {_describe(given)}.")
        outputs = [np.empty(shape, dtype) for shape, dtype in self.outputs]
        with self._lock:
            self._op.call("run", CompileError, _pointers(inputs), _pointers(outputs))
        return outputs

    def profile(self) -> dict[str, int]:
        """Estimates for the last run, as `Session.profile()["custom_ops"]` has them for each op.

        Attributes:
            compute_sets: executed, loops included. A PopLibs call counts the steps of PopLibs' own algorithm.
            exchanged_bytes: received by all tiles from other tiles.
            peak_tile_bytes: on the fullest tile: every variable, vertex state, and the most that one step brings in.
                Code is not counted.
            program_steps, codelets: the compute sets and copies in its code, each once however often it runs, and its
                kinds of vertex. The planner sizes its code from them.
            cycles: the slowest tile of each step, summed: `setPerfEstimate` (or else a cycle an element), 4 bytes a
                cycle of exchange, and 150 cycles a sync.
        """
        fixed, steps = self._report()
        return {**{key: sum(step[key] for step in steps) for key in _SUMMED}, **fixed}

    def steps(self) -> list[dict[str, Any]]:
        """The last run's totals for each compute set, copy and library call, in program order.

        `busiest_tile_share` is the part of a compute set's estimated work that falls on one tile.
        """
        return self._report()[1]

    def _report(self) -> tuple[dict[str, int], list[dict[str, Any]]]:
        with self._lock:
            fixed, *lines = self._op.call("profile", Error).rstrip("\n").split("\n")
        return dict(zip(_FIXED, map(int, fixed.split()))), [
            {"name": name, **dict(zip(_SUMMED, map(int, totals))), "busiest_tile_share": float(share)}
            for *totals, share, name in (line.split(" ", 4) for line in lines)
        ]


def gradient_attributes(op_type: str, inputs: Specs, which: int, connected: Sequence[int]) -> dict[str, str]:
    """What a node needs, beside the op's own attributes, to be its gradient op number `which`.

    `connected` says which of the gradient op's inputs the node's are.
    """
    specs = [(list(shape), np.dtype(dtype).name) for shape, dtype in inputs]
    return {GRADIENT_OF: json.dumps({"op": op_type, "inputs": specs, "which": which, "connected": list(connected)})}


def infer(domain: str, op_type: str, attributes: Mapping[str, Any], inputs: Specs, *, outputs: int = 1) -> list[Spec]:
    """The (shape, dtype) of each output, from the op's own `setup`.

    For an op that only the SDK can build they come from its shape inference function, which is told of `outputs`.
    """
    if not needs_sdk(domain, op_type):
        return Instance(domain, op_type, attributes, inputs).outputs
    # graphcore/popart, willow/src/builder_impl.cpp: runShapeInference, then getValueInfoProto.
    popart = sdk.import_popart()
    builder = popart.Builder()
    ids = [builder.addInputTensor(popart.TensorInfo(np.empty(shape, dtype))) for shape, dtype in inputs]
    try:
        results = builder.customOp(op_type, 1, domain, ids, dict(attributes), outputs)
        return [(tuple(builder.getTensorShape(y)), np.dtype(builder.getTensorDtypeString(y))) for y in results]
    except popart.popart_exception as error:
        raise ShapeError(
            f"{domain}.{op_type} builds only with the SDK, so its output shapes must come from a "
            f"popart::RegisterShapeInferenceFunction. PopART says: {error}"
        ) from error


def estimate(domain: str, op_type: str, attributes: Mapping[str, Any], inputs: Specs) -> dict[str, int]:
    """`HostOp.profile` without data: floats are drawn from [0, 1), always the same, and the rest are zero."""
    if needs_sdk(domain, op_type):
        warnings.warn(f"{domain}.{op_type} builds only with the SDK, so estimates leave it out.", stacklevel=2)
        return dict.fromkeys((*_SUMMED, *_FIXED), 0)
    op = HostOp(domain, op_type, attributes, inputs, checks=False)
    rng = np.random.default_rng(0)
    op.run([rng.random(shape, np.float32).astype(dtype) * (np.dtype(dtype).kind == "f") for shape, dtype in inputs])
    return op.profile()


def c_array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


def _pointers(arrays: Sequence[np.ndarray]) -> Any:
    return (ctypes.c_void_p * len(arrays))(*map(_address, arrays))


def _address(array: np.ndarray) -> int:
    """`array.ctypes` is slow enough to show in a small op's time, but alone takes an empty or read-only array."""
    if array.size and array.flags.writeable:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data


def _describe(specs: Sequence[Spec]) -> str:
    return ", ".join(f"{dtype} {list(shape)}" for shape, dtype in specs) or "no inputs"
