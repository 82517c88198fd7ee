"""Bundles and ONNX files, which take arrays and give arrays."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Collection, Mapping, Sequence

import numpy as np

from ipu.compiler import Bundle
from ipu.errors import CompileError, Error, ShapeError
from ipu.ir.dtypes import convert
from ipu.limits import in_units
from ipu.runtime import Device
from ipu.runtime.open_shapes import OpenModel, Port, Recent
from ipu.serve.batcher import Batcher, Rows
from ipu.serve.errors import Refused
from ipu.serve.independence import find_layout
from ipu.serve.program import Arrays, Layout, Program, resized
from ipu.serve.service import Service
from ipu.serve.tensors import TensorModel, check_tensors

_LEAST_ROW_BYTES = 64  # what a row counts as, so that a few bytes cannot ask for endless empty rows
_ROWS = "rows"


def _describe(layout: Layout) -> str:
    if layout.mixes:
        return f"The model's rows are independent, so requests share batches of {layout.size}."
    return f"The model runs one request at a time, since {layout.reason}."


class _Batched(TensorModel):
    """Attributes:
    narrowed: whether an INT32 input may have been INT64 before it was compiled.
    """

    platform, narrowed = "popart", False
    unused: Collection[str] = ()

    def __init__(self, service: Service, device: Device) -> None:
        self._service, self._device, self._batcher = service, device, Batcher(service)
        self.usage = f"/v2/models/{service.name}/infer"

    async def _run(self, program: Program, arrays: Arrays) -> dict[str, np.ndarray]:
        layout, limit = program.layout, self._service.max_result
        counts = {name: arrays[name].shape[axis] for name, axis in layout.inputs.items()}
        _check_rows(counts)
        rows = next(iter(counts.values()), 1)
        size = max(sum(program.result(name, rows).nbytes for name in layout.outputs), rows * _LEAST_ROW_BYTES)
        if size > limit:
            raise Refused(f"The results of {rows:,} rows would be over {in_units(limit)}. Send fewer at once.", 413)
        job = Rows(
            program, {k: convert(arrays[k], x.info.dtype, f"The input {k!r}") for k, x in program.inputs.items()}
        )
        if rows:
            return await self._batcher.submit(job)
        for name in program.outputs.keys() - job.results.keys():
            raise Refused(f"The output {name!r} needs a run of the model, so send at least one row.")
        return job.results

    def close(self) -> None:
        self._batcher.close()
        self._device.close()


def _check_rows(counts: Mapping[str, int]) -> None:
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name!r} has {count}" for name, count in counts.items())
        raise Refused(f"The inputs must have the same number of rows, but {listed}.")


class FixedModel(_Batched):
    """One program. An input's first axis is the batch if it is as long as that of the input with the most axes.

    `original` gives the dtypes, if the bundle was just made from it.
    """

    def __init__(
        self,
        service: Service,
        bundle: Bundle,
        device: Device,
        replicas: int | None = None,
        entry: str | None = None,
        original: OpenModel | None = None,
    ) -> None:
        self._program = program = Program(bundle, device, replicas, entry)
        shapes = {name: value.info.shape for name, value in program.inputs.items()}
        batch = max(shapes.values(), key=len, default=())[:1]
        axes = {name: 0 for name, shape in shapes.items() if shape[:1] == batch and any(batch)}
        program.layout = layout = find_layout(program, axes)
        service.metrics.compilations.inc()
        super().__init__(service, device)
        self.summary, self.unused, self.narrowed = _describe(layout), program.unused, original is None
        lengths = program.signature.extents.lengths if program.signature.extents else {}

        def port(name: str, shape: Sequence[int | str], dtype: np.dtype, axis: int | None, own: Mapping) -> Port:
            dtype = own[name].dtype if name in own and own[name].dtype.kind != "O" else dtype
            return Port(dtype, [_ROWS if index == axis else size for index, size in enumerate(shape)])

        inputs, outputs = (original.inputs, original.outputs) if original else ({}, {})
        self.inputs = {k: port(k, *x.info, layout.inputs.get(k), inputs) for k, x in program.inputs.items()}
        self.outputs = {}
        for name, value in program.outputs.items():
            slots = lengths.get(value.name, [None] * len(value.info.shape))
            shape = [size if slot is None else "?" for size, slot in zip(value.info.shape, slots)]
            self.outputs[name] = port(name, shape, value.info.dtype, layout.outputs.get(name), outputs)

    async def infer(self, arrays: Arrays) -> dict[str, np.ndarray]:
        layout = self._program.layout
        advice = "" if layout.inputs else f" It is neither padded nor split, since {layout.reason}."
        check_tensors(arrays, self.inputs, self.unused, narrowed=self.narrowed, advice=advice)
        return await self._run(self._program, arrays)


class OpenOnnxModel(_Batched):
    """An ONNX file with open sizes. Its batch is compiled at `batch` rows, and each other size when it is first seen.

    If its rows are not independent, each request runs at its own shape.
    """

    def __init__(
        self, service: Service, model: OpenModel, device: Device, replicas: int | None, batch: int, max_shapes: int
    ) -> None:
        super().__init__(service, device)
        self._model, self._replicas, self._batch = model, replicas, batch
        self.inputs, self.outputs = model.inputs, model.outputs
        self._programs: Recent[Program] = Recent(max_shapes)
        self._compiler = ThreadPoolExecutor(1, "ipu-compile")  # so that the shapes we have keep running
        shapes = {name: list(port.shape or ()) for name, port in model.inputs.items()}
        symbol = next((shape[0] for shape in shapes.values() if shape and isinstance(shape[0], str)), None)
        self._axes = {
            name: shape.index(symbol) if symbol != "?" and symbol in shape else 0
            for name, shape in shapes.items()
            if shape and (isinstance(shape[0], str) or (symbol != "?" and symbol in shape))
        }
        self._same_rows = [name for name, axis in self._axes.items() if shapes[name][axis] == symbol != "?"]
        self._layout: Layout | None = None if self._axes else Layout(reason="no input has an open first axis")
        full = self._at(batch, shapes)
        if all(port.shape is not None for port in model.inputs.values()) and _are_fixed(full):
            self._program(self._at(1, full))
        self.summary = _describe(self._layout) if self._layout else "Each shape is compiled when it is first seen."

    def _at(self, rows: int, shapes: Mapping[str, Sequence]) -> dict[str, tuple]:
        return {k: resized(x, self._axes[k], rows) if k in self._axes else tuple(x) for k, x in shapes.items()}

    async def infer(self, arrays: Arrays) -> dict[str, np.ndarray]:
        check_tensors(arrays, self.inputs)
        _check_rows({name: arrays[name].shape[self._axes[name]] for name in self._same_rows})
        shapes = {name: arrays[name].shape for name in self.inputs}
        program = self._programs.find(self._key(shapes))
        if program is None:
            program = await asyncio.wrap_future(self._compiler.submit(self._program, shapes))
        return await self._run(program, arrays)

    def _by_rows(self, shapes: Mapping[str, tuple]) -> bool:
        agree = len({shapes[name][axis] for name, axis in self._axes.items()}) == 1
        return agree and (self._layout is None or bool(self._layout.inputs))

    def _key(self, shapes: Mapping[str, tuple]) -> tuple:
        return tuple((self._at(-1, shapes) if self._by_rows(shapes) else shapes).values())

    def _program(self, shapes: Mapping[str, tuple]) -> Program:
        if self._by_rows(shapes):
            try:
                return self._programs.get(self._key(shapes), lambda: self._batched(shapes))
            except _Dependent:
                pass
            except (CompileError, ShapeError):  # a file may call its batch open and yet work only at one size
                self._model.compile(self._at(1, shapes))
                if self._batch == 1:
                    raise
                self._service.note(f"The model cannot be compiled for {self._batch} rows, so its batch is now 1.")
                self._batch = 1
                return self._program(shapes)
        return self._programs.get(self._key(shapes), lambda: self._compiled(shapes))

    def _compiled(self, shapes: Mapping[str, tuple]) -> Program:
        program = Program(self._model.compile(shapes), self._device, self._replicas)
        if program.keeps_state and len(self._programs):
            raise Refused("The model keeps state, which belongs to the shapes that it was first compiled for.")
        self._service.metrics.compilations.inc()
        return program

    def _batched(self, shapes: Mapping[str, tuple]) -> Program:
        def single() -> Program:
            return Program(self._model.compile(self._at(1, shapes)), Device("sim"), 1)

        program, before = self._compiled(self._at(self._batch, shapes)), self._layout
        program.layout = self._layout = find_layout(program, self._axes, None if before else single)
        if hasattr(self, "summary") and (not before or before.reason != self._layout.reason):
            self._service.note(_describe(self._layout))
        if not program.layout.inputs:
            raise _Dependent
        return program

    def close(self) -> None:
        self._compiler.shutdown()
        super().close()


class _Dependent(Error):
    """The program that was made for a whole batch is of no use."""


def _are_fixed(shapes: Mapping[str, Sequence]) -> bool:
    return all(isinstance(size, int) for shape in shapes.values() for size in shape)
