"""Bundles and ONNX files, which take arrays and give arrays."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Mapping, Sequence, Tuple

import numpy as np

from ipu.compiler import Bundle
from ipu.compiler.importer.problems import CHECK_SHAPES, UnsupportedModel
from ipu.errors import CompileError, ShapeError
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
_REMEMBERED = 1024  # shapes whose rows are known not to be independent

Shapes = Mapping[str, Tuple[Any, ...]]


def _describe(layout: Layout) -> str:
    if layout.mixes:
        return f"The model's rows are independent, so requests share batches of {layout.size}."
    return f"The model runs one request at a time, since {layout.reason}."


class _Batched(TensorModel):
    platform = "popart"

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
        feeds = {name: convert(arrays[name], x.info.dtype, f"The input {name!r}") for name, x in program.inputs.items()}
        job = Rows(program, feeds)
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
        self.summary = _describe(layout)
        self._narrowed = original is None  # a bundle does not know which of its inputs had 64 bits
        lengths = program.signature.extents.lengths if program.signature.extents else {}

        def port(name: str, shape: Sequence[int | str], dtype: np.dtype, axis: int | None, own: Mapping) -> Port:
            dtype = own[name].dtype if name in own and own[name].dtype.kind != "O" else dtype
            return Port(dtype, ["rows" if index == axis else size for index, size in enumerate(shape)])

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
        check_tensors(arrays, self.inputs, self._program.unused, narrowed=self._narrowed, advice=advice)
        return await self._run(self._program, arrays)


class OpenOnnxModel(_Batched):
    """An ONNX file with open sizes. Its batch is compiled at `batch` rows, and each other size when it is first seen.

    Where its rows are not independent, a request runs at its own shape. That is decided for each shape, so that an
    odd request changes nothing for the others.
    """

    def __init__(
        self, service: Service, model: OpenModel, device: Device, replicas: int | None, batch: int, max_shapes: int
    ) -> None:
        super().__init__(service, device)
        self._model, self._replicas, self._batch = model, replicas, batch
        self.inputs, self.outputs = model.inputs, model.outputs
        self._programs: Recent[Program] = Recent(max_shapes)
        self._dependent: Recent[bool] = Recent(_REMEMBERED)
        self._compiler = ThreadPoolExecutor(1, "ipu-compile")  # so that the shapes we have keep running
        self._size_is_checked = False
        declared = {name: tuple(port.shape or ()) for name, port in model.inputs.items()}
        self._axes, self._same_rows = _batch_axes(declared)
        self.summary = "Each shape is compiled when it is first seen."
        one_row = self._at(1, declared)
        if all(port.shape is not None and str not in map(type, one_row[name]) for name, port in self.inputs.items()):
            self._by_rows(one_row)

    def _at(self, rows: int, shapes: Shapes) -> Shapes:
        return {name: resized(x, self._axes[name], rows) if name in self._axes else x for name, x in shapes.items()}

    async def infer(self, arrays: Arrays) -> dict[str, np.ndarray]:
        check_tensors(arrays, self.inputs)
        _check_rows({name: arrays[name].shape[self._axes[name]] for name in self._same_rows})
        shapes = {name: arrays[name].shape for name in self.inputs}
        program = self._programs.find(self._batch_key(shapes) or tuple(shapes.values()))
        if program is None:
            program = await asyncio.wrap_future(self._compiler.submit(self._program, shapes))
        return await self._run(program, arrays)

    def _batch_key(self, shapes: Shapes) -> tuple[Any, ...]:
        """What requests that share a program by rows have in common. It is empty if this one runs whole."""
        key = tuple(self._at(-1, shapes).values())
        has_rows = len({shapes[name][axis] for name, axis in self._axes.items()}) == 1
        return key if has_rows and self._dependent.find(key) is None else ()

    def _program(self, shapes: Shapes) -> Program:
        return self._by_rows(shapes) or self._programs.get(tuple(shapes.values()), lambda: self._compiled(shapes))

    def _by_rows(self, shapes: Shapes) -> Program | None:
        if not (key := self._batch_key(shapes)):
            return None
        try:
            program = self._programs.find(key) or self._batched(shapes)
        except UnsupportedModel as error:  # the first axis may be no batch, but the samples of a sound, say
            if any(problem.remedy != CHECK_SHAPES for problem in error.problems):
                raise
        else:
            if program.layout.inputs:
                return self._programs.get(key, lambda: program)
        self._dependent.get(key, lambda: True)
        return None

    def _compiled(self, shapes: Shapes) -> Program:
        program = Program(self._model.compile(shapes), self._device, self._replicas)
        if program.keeps_state and len(self._programs):
            raise Refused("The model keeps state, which belongs to the shapes that it was first compiled for.")
        self._service.metrics.compilations.inc()
        return program

    def _batched(self, shapes: Shapes) -> Program:
        def simulated(rows: int) -> Program:
            return Program(self._model.compile(self._at(rows, shapes)), Device("sim"), 1)

        try:
            size, program = self._batch, self._compiled(self._at(self._batch, shapes))
        except (CompileError, ShapeError):  # a file may call its batch open and yet work only with one row
            size, program = 1, self._compiled(self._at(1, shapes))
        tried = program
        with suppress(CompileError, ShapeError):  # one row cannot show whether a request may be split
            tried = simulated(2) if size == 1 else program
        layout = find_layout(tried, self._axes, None if self._size_is_checked else lambda: simulated(1))
        program.layout = layout._replace(size=size)
        self._size_is_checked |= bool(layout.inputs)
        summary, self.summary = self.summary, _describe(program.layout)
        if self._service.model is self and summary != self.summary:
            self._service.note(self.summary)
        return program

    def close(self) -> None:
        self._compiler.shutdown()
        super().close()


def _batch_axes(declared: Shapes) -> tuple[dict[str, int], list[str]]:
    """Where each input has its rows, and the inputs that say so by name. Some exporters name every size anew."""
    symbol = next((shape[0] for shape in declared.values() if shape and isinstance(shape[0], str)), "?")
    named = {name: shape.index(symbol) for name, shape in declared.items() if symbol != "?" and symbol in shape}
    first = {name: 0 for name, shape in declared.items() if shape and isinstance(shape[0], str)}
    return {**first, **named}, list(named)
