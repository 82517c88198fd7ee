"""The route through torch's own ONNX exporters, for torch 2.0, TorchScript, and what torch.export cannot give us.

They run in a child process: they print whole graphs, and some ops crash them.
"""

from __future__ import annotations

import functools
import inspect
import io
import os
import pickle
import signal
import tempfile
import warnings
from typing import Any, Callable

import numpy as np
import onnx
import torch
from onnx import TensorProto
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ipu.compiler.importer.aten.tensors import dtype_of, known
from ipu.compiler.importer.model import Lowered, Outside, lower
from ipu.compiler.importer.pytorch import TORCHSCRIPT_OPSET, mend_exporter
from ipu.compiler.importer.pytorch.calling import Call
from ipu.compiler.importer.pytorch.parameters import Copies, Variables
from ipu.compiler.importer.pytorch.watching import READS, Eager, Run, Site, current_line, in_function
from ipu.compiler.importer.reading import Original, all_nodes, all_tensors
from ipu.ir.dtypes import Info
from ipu.ir.graph import GRAPHCORE
from ipu.ir.names import PREFIX
from ipu.ir.weights import InMemory, from_bfloat16
from ipu.torch import traced_node

HAS_DYNAMO = "dynamo" in inspect.signature(torch.onnx.export).parameters
_NEW = "/new"  # ends the name of the output that a buffer is to take


class ExporterFailed(Exception):
    """What went wrong in the child, as text."""


def trace(eager: Eager, run: Run, copies: Copies, *, dynamo: bool) -> tuple[Lowered, set[Site]]:
    """The import, and where a value that varies has become a constant."""
    call = eager.call
    with eager.borrowed() as loan:
        content, warned = _in_child(functools.partial(_export, call, run, dynamo))
        model = onnx.ModelProto.FromString(content)
        _widen_bfloat16(model)
        held = [x.name for x in model.graph.input if x.name not in call.inputs]
        del model.graph.input[:]  # tracing drops an input that is not used, but callers still feed it
        model.graph.input.extend(Info(tuple(x.shape), dtype_of(x.dtype)).to_onnx(n) for n, x in call.inputs.items())
        for info, example in zip(model.graph.input, call.inputs.values()):
            if example.element_size() == 8:
                info.type.tensor_type.elem_type = (
                    TensorProto.DOUBLE if example.is_floating_point() else TensorProto.INT64
                )
        variables = Variables(call, copies, loan, run.changed, training=eager.training)

        def read(name: str) -> Any:
            name = name[len(PREFIX) :]
            return variables.read(name) if variables.is_variable(name) else known(variables.constant(name))

        writes = {name + _NEW: functools.partial(variables.write, name) for name in sorted(run.changed)}
        outside = Outside({name: functools.partial(read, name) for name in held}, writes, eager.training)
        lowered = lower(Original(model, call.name), outside=outside)
    varying = {site for site, reads in run.reads.items() if any(x.varies for x in reads)}
    explicit = {site for site in varying if site.how in READS and not dynamo}
    unexplained = warned - {site.line for site in explicit}
    return lowered, explicit | {site for site in varying if site.line in unexplained}


def _in_child(function: Callable[[], Any]) -> Any:
    with tempfile.TemporaryFile() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads, none of which the child needs
        if not (child := os.fork()):
            try:
                quiet = os.open(os.devnull, os.O_WRONLY)
                os.dup2(quiet, 1), os.dup2(quiet, 2)
                import faulthandler

                faulthandler.disable()
                torch.set_num_threads(1)
                try:
                    outcome = function()
                except Exception as error:  # the module is the user's code, and may raise anything
                    outcome = ExporterFailed(str(error))
                pickle.dump(outcome, file)
                file.flush()
            finally:
                os._exit(0)
        try:
            status = os.waitpid(child, 0)[1]
        except BaseException:
            os.kill(child, signal.SIGKILL)
            raise
        if status or not file.tell():
            raise ExporterFailed(
                f"torch's exporter crashed with {signal.strsignal(os.WTERMSIG(status) or signal.SIGABRT)!r}"
            )
        file.seek(0)
        outcome = pickle.load(file)  # written by this process's own child
    if isinstance(outcome, ExporterFailed):
        raise outcome
    return outcome


def _export(call: Call, run: Run, dynamo: bool) -> tuple[bytes, set[str]]:
    """A model with the parameters and buffers among its inputs, and the lines at which the tracer lost a value."""
    module, tensors, changed = call.module, tuple(call.examples()), sorted(run.changed)
    places = (
        [(module.get_submodule(path), key) for path, _, key in (name.rpartition(".") for name in changed)]
        if changed
        else []
    )
    for part, key in places:
        getattr(part, "_non_persistent_buffers_set", set()).discard(key)
    for part in module.modules() if call.meta else ():  # the tracer copies what the state dict lacks into the graph
        part._non_persistent_buffers_set -= {key for key, x in part.named_buffers(recurse=False) if call.meta.origin(x)}

    def forward(tensors: Any) -> Any:
        before = [getattr(part, key) for part, key in places]
        for (part, key), x in zip(places, before):
            (part._parameters if key in part._parameters else part._buffers)[key] = x.clone()
        with _Faithful(dynamo):
            results = [*call(tensors).values(), *(getattr(part, key) for part, key in places)]
        for (part, key), x in zip(places, before):
            (part._parameters if key in part._parameters else part._buffers)[key] = x
        return results

    flat, file, lost = call.flat(forward), io.BytesIO(), set()
    names = {"input_names": list(call.inputs), "output_names": [*run.outputs, *(name + _NEW for name in changed)]}
    mend_exporter(torch)
    # Without gradients, torch's transformer layers take a fused path that has no export.
    with warnings.catch_warnings(), torch.enable_grad(), call.running(hollow=not dynamo):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", torch.jit.TracerWarning)
        warnings.showwarning = lambda *_: lost.add(current_line())  # type: ignore[assignment]
        if dynamo:
            program = torch.onnx.export(flat, tensors, dynamo=True, optimize=False, verbose=False, **names)
            graph, known = program.model.graph, flat.state_dict()
            for name in [name for name in graph.initializers if name in known]:
                graph.inputs.append(graph.initializers.pop(name))
            return program.model_proto.SerializeToString(), set()
        if isinstance(module, torch.jit.ScriptModule):  # torch 2.0 exports one only inside another
            flat = torch.jit.trace(flat, tensors, check_trace=False)
        options = {"export_params": False, "do_constant_folding": False, "keep_initializers_as_inputs": True}
        options.update({"dynamo": False} if HAS_DYNAMO else {}, training=torch.onnx.TrainingMode.PRESERVE)
        torch.onnx.export(flat, tensors, file, opset_version=TORCHSCRIPT_OPSET, **names, **options)
    return file.getvalue(), lost


class _Faithful(TorchFunctionMode):  # type: ignore[misc]
    """Writes out what the exporters drop: where gradients stop, and the update of a batch norm's statistics."""

    def __init__(self, dynamo: bool) -> None:
        super().__init__()
        self._traces = not dynamo

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is torch.nn.functional.batch_norm and kwargs["training"]:
            return _batch_norm(*args, **kwargs)
        result = function(*args, **kwargs)
        if function is torch.nn.functional.embedding and kwargs["padding_idx"] is not None and self._traces:
            return torch.where((args[0] == kwargs["padding_idx"] % len(args[1]))[..., None], _detached(result), result)
        stops = name == "detach" or not (torch.is_grad_enabled() or in_function() or name.endswith("_"))
        if self._traces and stops and any(getattr(x, "requires_grad", False) for x in args):
            return tree_map(_detached, result) if isinstance(result, torch.Tensor) else result
        return result


def _detached(x: Any) -> Any:
    return traced_node(GRAPHCORE, "Detach", {}, [x], lambda x: [x.clone()])[0] if x.is_floating_point() else x


def _batch_norm(
    x: Any, running_mean: Any, running_var: Any, *, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Any:
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    centred = x - (mean := x.mean(axes)).reshape(shape)
    variance = (centred * centred).mean(axes)
    if running_mean is not None:
        count = int(x.numel()) // int(x.shape[1])
        running_mean.mul_(1 - momentum).add_(mean * momentum)
        running_var.mul_(1 - momentum).add_(variance * (momentum * count / max(count - 1, 1)))
    y = centred * torch.rsqrt(variance + eps).reshape(shape)
    y = y if weight is None else y * weight.reshape(shape)
    return y if bias is None else y + bias.reshape(shape)


def _widen_bfloat16(model: onnx.ModelProto) -> None:
    for tensor in all_tensors(model):
        if tensor.data_type == TensorProto.BFLOAT16:
            wide = from_bfloat16(InMemory(np.frombuffer(tensor.raw_data, np.uint16)))
            tensor.data_type, tensor.raw_data = TensorProto.FLOAT, wide.read().tobytes()
    for attribute in (attribute for node in all_nodes(model) for attribute in node.attribute):
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.BFLOAT16:
            attribute.i = TensorProto.FLOAT
    for value in (*model.graph.output, *model.graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
