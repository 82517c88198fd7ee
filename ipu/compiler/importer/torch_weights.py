"""The weights of a torch module that stay out of the exported protobuf: large, tied, bfloat16 or without values."""

from __future__ import annotations

import importlib
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping, Optional

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from ipu.compiler.importer.reading import LAZY_BYTES, Original, all_nodes, all_tensors
from ipu.ir.dtypes import Info, onnx_code
from ipu.ir.weights import Absent, InMemory, Weight, from_bfloat16, spill

LARGE_BYTES = 2**30  # of weights. A protobuf holds twice that, but exporting through one copies them three times.
_FOLDED_BYTES = 2**20  # torch.export's optimizer computes nothing from a larger weight
Origin = Callable[[Any], Optional[str]]  # from a tensor to the weight without values that it depends on, if any


def held_tensors(torch: Any, module: Any) -> Iterator[tuple[str, Any]]:
    """Parameters, buffers and the tensors in plain attributes, with their names."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for path, part in module.named_modules():
        for key, value in vars(part).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{key}".lstrip("."), value


def must_stay_apart(torch: Any, module: Any) -> bool:
    tensors = [tensor for _, tensor in held_tensors(torch, module)]
    is_tied = len(list(module.named_parameters(remove_duplicate=False))) > len(list(module.parameters()))
    is_large = sum(map(_nbytes, tensors)) > LARGE_BYTES
    return is_tied or is_large or any(x.is_meta or x.dtype == torch.bfloat16 for x in tensors)


def _nbytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


@contextmanager
def taking_weights(torch: Any) -> Iterator[dict[str, Any]]:
    """In the block, the tracing exporter writes weights as inputs, and their tensors go into this dict.

    Its own `export_params=False` would lose those that it has computed, such as a convolution's with BatchNorm in it.
    """
    try:
        exporter: Any = importlib.import_module("torch.onnx._internal.torchscript_exporter.utils")
    except ImportError:  # before torch 2.9
        exporter = importlib.import_module("torch.onnx.utils")
    to_graph, infer, taken = exporter._model_to_graph, torch._C._jit_pass_onnx_graph_shape_type_inference, {}

    def without_weights(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any], Any]:
        graph, weights, results = to_graph(*args, **kwargs)
        taken.update(weights)
        return graph, {}, results

    def infer_from_small(graph: Any, weights: dict[str, Any], opset: int) -> None:
        """Shape inference serializes each weight that it is given, and no shape depends on a large one's values."""
        infer(graph, {k: x for k, x in weights.items() if not torch.is_tensor(x) or _nbytes(x) <= _FOLDED_BYTES}, opset)

    exporter._model_to_graph, torch._C._jit_pass_onnx_graph_shape_type_inference = without_weights, infer_from_small
    try:
        yield taken
    finally:
        exporter._model_to_graph, torch._C._jit_pass_onnx_graph_shape_type_inference = to_graph, infer


def take_from_program(torch: Any, program: Any, origin: Origin) -> dict[str, Any]:
    """In what `torch.export` gave, make inputs of the weights that are large, tied or have no values. Returns them."""
    graph, taken = program.model.graph, {}
    for name, value in list(graph.initializers.items()):
        tensor = getattr(value.const_value, "raw", None)
        if not isinstance(tensor, torch.Tensor):
            continue
        is_tied = tensor.ndim == 2 and tensor.is_floating_point() and len(value.uses()) > 1
        if is_tied or origin(tensor) or _nbytes(tensor) > _FOLDED_BYTES:
            del graph.initializers[name]
            taken[name], value.const_value = tensor, None
            graph.inputs.append(value)
    return taken


def with_weights(torch: Any, model: onnx.ModelProto, name: str, tensors: Mapping[str, Any], origin: Origin) -> Original:
    """The model with these initializers. Large ones are copied to a temporary file, since the module may change."""
    weights: dict[str, Weight] = {}
    large, transposes = {}, _transposes(tensors)
    for key, tensor in tensors.items():
        if key in transposes:  # the exporter has folded the second use of a tied weight
            model.graph.node.append(onnx.helper.make_node("Transpose", [transposes[key]], [key]))
            continue
        if missing := origin(tensor):
            weights[key] = Absent(info_of(torch, tensor), missing)
            continue
        is_bfloat16, data = tensor.dtype == torch.bfloat16, tensor.detach().cpu()
        if _nbytes(data) > LAZY_BYTES and data.is_floating_point():
            large[key] = InMemory(data.view(torch.int16).numpy().view(np.uint16) if is_bfloat16 else data.numpy())
        else:
            model.graph.initializer.append(
                numpy_helper.from_array((data.float() if is_bfloat16 else data).numpy(), key)
            )
    for key, stored in zip(large, spill(list(large.values())) if large else ()):
        weights[key] = from_bfloat16(stored) if stored.dtype == np.uint16 else stored
    for key, weight in weights.items():
        model.graph.initializer.add(name=key, dims=weight.shape, data_type=onnx_code(weight.dtype))
    fed = [value for value in model.graph.input if value.name not in tensors]
    del model.graph.input[:]
    model.graph.input.extend(fed)
    _widen_bfloat16(model)
    return Original(model, name, weights)


def _transposes(tensors: Mapping[str, Any]) -> dict[str, str]:
    """For each matrix that is another's transpose in the same memory, the other's name."""
    matrices = {key: x for key, x in tensors.items() if x.ndim == 2}
    plain = {(x.data_ptr(), x.shape): key for key, x in matrices.items() if x.is_contiguous()}
    turned = {key: x.T for key, x in matrices.items() if not x.is_contiguous() and x.T.is_contiguous()}
    return {key: plain[x.data_ptr(), x.shape] for key, x in turned.items() if (x.data_ptr(), x.shape) in plain}


def info_of(torch: Any, tensor: Any) -> Info:
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return Info(tuple(tensor.shape), torch.empty(0, dtype=dtype, device="cpu").numpy().dtype)


def _widen_bfloat16(model: onnx.ModelProto) -> None:
    """An IPU has no bfloat16, and float32 holds all of its values."""
    for tensor in all_tensors(model):
        if tensor.data_type == TensorProto.BFLOAT16:
            wide = from_bfloat16(InMemory(np.frombuffer(tensor.raw_data, np.uint16)))
            tensor.data_type, tensor.raw_data = TensorProto.FLOAT, wide.read().tobytes()
    for attribute in (attribute for node in all_nodes(model) for attribute in node.attribute):
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.BFLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
