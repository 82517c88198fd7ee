"""Importing a torch module, through torch's own ONNX exporters."""

from __future__ import annotations

import inspect
import io
import warnings
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import onnx

from ipu import builder as bF
from ipu.compiler.importer.model import lower
from ipu.compiler.importer.reading import Original
from ipu.errors import CompileError, ShapeError, import_extra
from ipu.ir.dtypes import Info

_TORCHSCRIPT_OPSET = 17  # the newest that torch 2.0.1 writes in full


def import_torch(module: Any, example_inputs: Any) -> bF.Graph:
    """Lower a torch module, in evaluation mode, for inputs shaped like `example_inputs`.

    Those are a tensor, a tuple of `forward`'s arguments or a dict of its keyword arguments. Inputs are named after
    `forward`'s parameters. Outputs are "output" for one tensor, "output_0", "output_1"... for a tuple, and the
    keys of a dict; a key that is also an input's name gets "output_" before it.
    """
    return lower(export_torch(module, example_inputs)).require()


def zeros_like_shapes(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, np.ndarray] | None:
    """Example inputs for a module that takes float32."""
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} if shapes else None


def export_torch(module: Any, example_inputs: Any) -> Original:
    torch = import_extra("torch", "torch")
    if example_inputs is None:
        raise CompileError(f"A torch module needs example inputs: ipu.compile({type(module).__name__}(...), (x, ...)).")
    arguments = _bind(module, example_inputs)
    inputs = _leaves(torch, _by_name(arguments), "")

    class Flat(torch.nn.Module):  # type: ignore[name-defined]
        """The module with tensors in and tensors out, which is all that every exporter names alike."""

        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def call(self, tensors: Any) -> dict[str, Any]:
            supply = iter(tensors)
            args, kwargs = _refill(torch, (arguments.args, arguments.kwargs), supply)
            result = self.model(*args, **kwargs)
            return _leaves(torch, result, "" if isinstance(result, Mapping) else "output")

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(self.call(tensors).values())

    modes = [(part, part.training) for part in module.modules()]
    # Clones, so that one tensor given twice is two inputs and the module cannot change the caller's.
    flat, tensors = Flat().eval(), tuple(tensor.detach().clone() for tensor in inputs.values())
    try:
        failure = "fails on the example inputs"
        with torch.no_grad():
            results = flat.call([tensor.clone() for tensor in tensors])
        outputs = [f"output_{name}" if name in inputs else name for name in results]
        failure = "could not be exported to ONNX by torch"
        with torch.enable_grad():  # without it, torch's transformer layers take a fused path that has no export
            scripted = isinstance(module, torch.jit.ScriptModule)  # torch 2.0 exports one only inside another
            proto = _export(torch, torch.jit.trace(flat, tensors) if scripted else flat, tensors, list(inputs), outputs)
        return Original(proto, type(module).__name__)
    except Exception as error:  # the module is the user's code, and may raise anything
        raise CompileError(f"{type(module).__name__} {failure}: {error}") from error
    finally:
        for part, training in modes:
            part.training = training


def mend_exporter(torch: Any) -> None:
    """Teach the tracing exporter the ops that this release of torch lacks."""
    if torch.__version__.startswith("2.0."):
        from ipu.compiler.importer.torch_2_0 import add_missing_exports

        add_missing_exports(_TORCHSCRIPT_OPSET)


def _export(torch: Any, module: Any, tensors: tuple, inputs: list[str], outputs: list[str]) -> onnx.ModelProto:
    """Tracing comes first: it is the quicker, and the only exporter of the torch that PopTorch needs."""
    has_dynamo = "dynamo" in inspect.signature(torch.onnx.export).parameters
    mend_exporter(torch)
    names, file = {"input_names": inputs, "output_names": outputs}, io.BytesIO()
    try:
        options = {"dynamo": False} if has_dynamo else {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            torch.onnx.export(module, tensors, file, opset_version=_TORCHSCRIPT_OPSET, **names, **options)
    except Exception:
        if not has_dynamo:
            raise
        model = torch.onnx.export(module, tensors, dynamo=True, verbose=False, **names).model_proto
    else:
        model = onnx.ModelProto.FromString(file.getvalue())
    # Tracing drops an input that is not used, but callers still feed it.
    present = {value.name for value in model.graph.input}
    for name, tensor in zip(inputs, tensors):
        if name not in present:
            model.graph.input.append(Info.of(tensor.numpy()).to_onnx(name))
    return model


def _bind(module: Any, example_inputs: Any) -> inspect.BoundArguments:
    kwargs = example_inputs if isinstance(example_inputs, Mapping) else {}
    args = example_inputs if isinstance(example_inputs, (tuple, list)) else () if kwargs else (example_inputs,)
    try:
        signature = inspect.signature(module.forward)
    except ValueError:  # a TorchScript module
        signature = inspect.signature(lambda *input: None)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        forward = f"{type(module).__name__}.forward({', '.join(signature.parameters)})"
        raise ShapeError(f"The example inputs do not fit {forward}: {error}") from None


def _by_name(arguments: inspect.BoundArguments) -> dict[str, Any]:
    """The arguments in the order of `args` and then `kwargs`, with those of `**kwargs` under their own names."""
    named: dict[str, Any] = {}
    for name, value in arguments.arguments.items():
        is_rest = arguments.signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD
        named.update(value if is_rest else {name: value})
    return named


def _leaves(torch: Any, value: Any, name: str) -> dict[str, Any]:
    """The tensors in nested tuples, lists and dicts, named by their paths."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return {name: torch.as_tensor(value) if isinstance(value, np.ndarray) else value}
    items = (
        value.items() if isinstance(value, Mapping) else enumerate(value if isinstance(value, (tuple, list)) else ())
    )
    found = {}
    for key, item in items:
        found.update(_leaves(torch, item, f"{name}_{key}" if name else str(key)))
    return found


def _refill(torch: Any, value: Any, supply: Iterator[Any]) -> Any:
    """`value` with its tensors replaced, in the order of `_leaves`."""
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return next(supply)
    if isinstance(value, Mapping):
        return {key: _refill(torch, item, supply) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [_refill(torch, item, supply) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value
