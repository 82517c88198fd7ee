"""Importing any kind of model that users bring."""

from __future__ import annotations

import os
from typing import Any, Mapping

import onnx

from ipu.compiler.importer.inputs import Shapes
from ipu.compiler.importer.model import Lowered, lower
from ipu.compiler.importer.pytorch import call_of, is_torch, lower_torch
from ipu.compiler.importer.reading import read_model
from ipu.errors import CompileError


def lower_source(
    source: Any,
    example_inputs: Any,
    shapes: Shapes | None,
    constants: Mapping[str, Any] | None = None,
    *,
    check: bool = True,
    trains: bool = False,
    bounds: Mapping[str, int] | None = None,
) -> Lowered:
    if is_torch(source):
        if shapes and example_inputs is not None:
            raise CompileError("Give a torch module example inputs or `shapes`, not both.")
        return lower_torch(call_of(source, example_inputs, constants, shapes, bounds), check=check, trains=trains)
    if not isinstance(source, (str, os.PathLike, onnx.ModelProto)):
        raise CompileError(
            f"Cannot compile a {type(source).__name__}. Give a bF.Graph, an ONNX path or ModelProto, a torch module "
            "or a Bundle."
        )
    if example_inputs is not None:
        raise CompileError("An ONNX model's fetches are its outputs, so give none.")
    return lower(read_model(source), shapes, constants, bounds=bounds)
