"""Importing a torch module, through torch's own ONNX exporters."""

from __future__ import annotations

import inspect
import io
import warnings
from contextlib import ExitStack, nullcontext
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
import onnx

from ipu import builder as bF
from ipu.compiler.importer import torch_weights
from ipu.compiler.importer.model import lower
from ipu.compiler.importer.reading import Original
from ipu.errors import CompileError, ShapeError, import_extra

_TORCHSCRIPT_OPSET = 17  # the newest that torch 2.0.1 writes in full
_OLDEST_FOR_META = "2.3"  # before it, a storage is a new Python object each time it is asked for


def import_torch(module: Any, example_inputs: Any) -> bF.Graph:
    """Lower a torch module, in evaluation mode, for inputs shaped like `example_inputs`.

    Those are a tensor, a tuple of `forward`'s arguments or a dict of its keyword arguments. Inputs are named after
    `forward`'s parameters. Outputs are "output" for one tensor, "output_0", "output_1"... for a tuple, and the
    keys of a dict; a key that is also an input's name gets "output_" before it. A module on the meta device gives
    a graph that can be planned, but not saved or run.
    """
    return lower(export_torch(module, example_inputs)).require()


def zeros_like_shapes(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, np.ndarray] | None:
    """Example inputs for a module that takes float32."""
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()} if shapes else None


def as_examples(given: Any) -> Any:
    """Example inputs, from either those or a dict of shapes."""
    is_shapes = isinstance(given, Mapping) and all(
        isinstance(shape, (tuple, list)) and all(isinstance(size, (int, np.integer)) for size in shape)
        for shape in given.values()
    )
    return zeros_like_shapes(given) if is_shapes else given


def export_torch(module: Any, example_inputs: Any) -> Original:
    torch = import_extra("torch", "torch")
    if example_inputs is None:
        raise CompileError(f"A torch module needs example inputs: ipu.compile({type(module).__name__}(...), (x, ...)).")
    arguments = _bind(module, example_inputs)
    inputs = _leaves(torch, _by_name(arguments), "")
    name, held = type(module).__name__, torch_weights.held_tensors(torch, module)
    meta = _without_values(torch, name) if any(tensor.is_meta for _, tensor in held) else None

    class Flat(torch.nn.Module):  # type: ignore[name-defined]
        """The module with tensors in and tensors out, which is all that every exporter names alike."""

        def __init__(self) -> None:
            super().__init__()
            self.model = meta.stand_in(module) if meta else module

        def call(self, tensors: Any) -> dict[str, Any]:
            supply = iter(tensors)
            args, kwargs = _refill(torch, (arguments.args, arguments.kwargs), supply)
            result = self.model(*args, **kwargs)
            return _leaves(torch, result, "" if isinstance(result, Mapping) else "output")

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            return tuple(self.call(tensors).values())

    modes = [(part, part.training) for part in module.modules()]
    # Clones, so that one tensor given twice is two inputs and the module cannot change the caller's.
    tensors = tuple(torch.zeros_like(x, device="cpu") if x.is_meta else x.detach().clone() for x in inputs.values())
    apart = torch_weights.must_stay_apart(torch, module) or any(x.dtype == torch.bfloat16 for x in tensors)
    try:
        failure = "fails on the example inputs"
        with torch.no_grad(), _running(torch, meta):
            results = Flat().eval().call([tensor.clone() for tensor in tensors])
        outputs = [f"output_{key}" if key in inputs else key for key in results]
        failure = "could not be exported to ONNX by torch"
        with torch.enable_grad():  # without it, torch's transformer layers take a fused path that has no export
            flat = Flat().eval()
            if isinstance(module, torch.jit.ScriptModule):  # torch 2.0 exports one only inside another
                flat = torch.jit.trace(flat, tensors)
            model, weights = _export(torch, flat, tensors, list(inputs), outputs, apart=apart, meta=meta)
    except Exception as error:  # the module is the user's code, and may raise anything
        raise CompileError(f"{name} {failure}: {error}") from error
    finally:
        for part, training in modes:
            part.training = training
    if not apart:
        return Original(model, name)
    return torch_weights.with_weights(torch, model, name, weights, _origin(meta))


def _origin(meta: Any) -> torch_weights.Origin:
    return meta.origin if meta else lambda _: None


def _without_values(torch: Any, name: str) -> Any:
    if torch.__version__ < _OLDEST_FOR_META:  # torch's version is a string that compares as a version
        raise CompileError(
            f"{name} has weights on the meta device, which needs torch {_OLDEST_FOR_META} or later, and this is "
            f"{torch.__version__}. Load its weights, or check it where a newer torch is installed."
        )
    from ipu.compiler.importer.torch_meta import WithoutValues

    return WithoutValues()


def _running(torch: Any, meta: Any) -> ExitStack:
    """The context in which the module runs. A caller may still be inside `with torch.device("meta")`."""
    stack = ExitStack()
    if torch.empty(0).is_meta:
        stack.enter_context(torch.device("cpu"))
    if meta:
        stack.enter_context(meta)
    return stack


def mend_exporter(torch: Any) -> None:
    """Teach the tracing exporter the ops that this release of torch lacks."""
    if torch.__version__.startswith("2.0."):
        from ipu.compiler.importer.torch_2_0 import add_missing_exports

        add_missing_exports(_TORCHSCRIPT_OPSET)


def _export(
    torch: Any, module: Any, tensors: tuple, inputs: list[str], outputs: list[str], *, apart: bool, meta: Any
) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The model, and if its weights are to stay `apart`, their tensors by name.

    Tracing comes first: it is the quicker, and the only exporter of the torch that PopTorch needs.
    """
    has_dynamo = "dynamo" in inspect.signature(torch.onnx.export).parameters
    mend_exporter(torch)
    names, file = {"input_names": inputs, "output_names": outputs}, io.BytesIO()
    weights: dict[str, Any]
    try:
        options = {"dynamo": False} if has_dynamo else {}
        taking: Any = torch_weights.taking_weights(torch) if apart else nullcontext({})
        with warnings.catch_warnings(), _running(torch, meta), taking as weights:
            warnings.simplefilter("ignore", DeprecationWarning)
            torch.onnx.export(module, tensors, file, opset_version=_TORCHSCRIPT_OPSET, **names, **options)
    except Exception:
        if not has_dynamo:
            raise
        options = {"optimize": False} if apart else {}  # until they are out of its reach
        with _running(torch, None):
            program = torch.onnx.export(module, tensors, dynamo=True, verbose=False, **names, **options)
        weights = torch_weights.take_from_program(torch, program, _origin(meta)) if apart else {}
        if apart:
            program.optimize()
        model = program.model_proto
    else:
        model = onnx.ModelProto.FromString(file.getvalue())
    # Tracing drops an input that is not used, but callers still feed it.
    present = {value.name for value in model.graph.input}
    for name, tensor in zip(inputs, tensors):
        if name not in present:
            model.graph.input.append(torch_weights.info_of(torch, tensor).to_onnx(name))
    return model, weights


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
