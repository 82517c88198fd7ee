"""Where an op comes from: its name to the user, its module's scope and its line."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import Any, ContextManager, Iterable, Mapping

import torch

import ipu
from ipu import builder as bF

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_OWN_NAME = re.compile(r"[^.]*(\.\d+)*$")
_ONNX_NAMES = {"convolution": "Conv", "matmul": "MatMul", "mm": "MatMul", "bmm": "MatMul", "addmm": "Gemm"}
_ONNX_NAMES.update(
    layer_norm="LayerNormalization", embedding="Gather", mean="ReduceMean", sum="ReduceSum", cat="Concat"
)
_TORCH, *_OURS = (os.path.dirname(package.__file__ or "") + os.sep for package in (torch, ipu, bF))
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_CALLERS = os.path.join(_LAYERS, "module.py")


def users_line(frames: Iterable[tuple[str, Any]]) -> str:
    """Of some (file, line), outermost first: the last in the user's code, or else the last in a layer of torch's."""
    frames = [(file, line) for file, line in frames if not file.startswith(("<eval_with_key>", "<frozen", *_OURS))]
    layers = [frame for frame in frames if frame[0].startswith(_LAYERS) and frame[0] != _CALLERS]
    found = [
        frame for frame in frames if not frame[0].startswith((_TORCH, os.path.dirname(os.__file__) + "/contextlib"))
    ]
    return "{}:{}".format(*(found or layers)[-1]) if found or layers else ""


def recorded_line(meta: Mapping[str, Any]) -> str:
    return users_line(_FRAME.findall(meta.get("stack_trace") or ""))


def record_line(meta: dict[str, Any], line: str) -> None:
    """torch keeps only the frames of functions named `forward`."""
    if line:
        meta["stack_trace"] = 'File "{}", line {}, in forward'.format(*line.rsplit(":", 1))


def line_of(node: Any) -> str:
    return recorded_line(node.meta) or node.name


def op_name(node: Any) -> str:
    """That of the function which the user called, of which the node may be a part."""
    called = node.meta.get("torch_fn")
    return called[1].rpartition(".")[2] if called else getattr(node.target, "__name__", str(node.target))


def scope_of(node: Any, seen: Counter[str]) -> ContextManager[None]:
    """Names nodes as torch's tracing exporter does: model/layer1/layer1.0/conv1/Conv, and then Conv_1."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values() if path)
    name = getattr(node.target, "__name__", "").split(".")[0].strip("_")
    if name == "linear":
        name = "gemm" if node.args[0].meta["val"].ndim == 2 and any(node.args[2:]) else "matmul"
    op = _ONNX_NAMES.get(name) or name.title().replace("_", "")
    scope = "/".join([*(_OWN_NAME.search(path)[0] for path in paths), op])  # type: ignore[index]
    seen[scope] += 1
    return bF.name_scope(scope if seen[scope] == 1 else f"{scope}_{seen[scope] - 1}")
