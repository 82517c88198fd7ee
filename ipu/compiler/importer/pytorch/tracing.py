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
from contextlib import nullcontext
from typing import Any, Callable

import numpy as np
import onnx
import torch
from onnx import TensorProto

from ipu import builder as bF
from ipu.compiler.importer.aten.tensors import dtype_of, known
from ipu.compiler.importer.model import Lowered, Outside, lower
from ipu.compiler.importer.pytorch import TORCHSCRIPT_OPSET, mend_exporter
from ipu.compiler.importer.pytorch.calling import Call
from ipu.compiler.importer.pytorch.faithful import Faithful
from ipu.compiler.importer.pytorch.parameters import Copies, Variables
from ipu.compiler.importer.pytorch.traced_builtins import traced_builtins
from ipu.compiler.importer.pytorch.watching import READS, Eager, Run, Site, current_line
from ipu.compiler.importer.reading import Original, all_nodes, all_tensors
from ipu.ir.dtypes import Info
from ipu.ir.names import PREFIX
from ipu.ir.weights import InMemory, from_bfloat16

HAS_DYNAMO = "dynamo" in inspect.signature(torch.onnx.export).parameters
_NEW = "/new"  # ends the name of the output that a buffer is to take


class ExporterFailed(Exception):
    """What went wrong in the child, as text."""


def trace(eager: Eager, run: Run, copies: Copies, *, dynamo: bool) -> tuple[Lowered, set[Site]]:
    """The import, and where a value that varies has become a constant."""
    call = eager.call
    with eager.borrowed() as loan:
        content, warned, sites = _in_child(functools.partial(_export, call, run, dynamo))
        model = onnx.ModelProto.FromString(content)
        for node in (node for node in all_nodes(model) if node.op_type == "Dropout"):
            del node.output[1:]  # the mask, which torch 2.0 lists and never reads
        for node in (node for node in all_nodes(model) if node.op_type == "NonMaxSuppression"):
            node.attribute.extend([onnx.helper.make_attribute("as_torchvision", 1)] * (call.bounds is not None))
        _widen_bfloat16(model)
        held = [x.name for x in model.graph.input if x.name not in call.inputs]
        del model.graph.input[:]  # tracing drops an input that is not used, but callers still feed it
        model.graph.input.extend(Info(tuple(x.shape), dtype_of(x.dtype)).to_onnx(n) for n, x in call.inputs.items())
        for info, example in zip(model.graph.input, call.inputs.values()):
            if example.element_size() == 8:
                info.type.tensor_type.elem_type = (
                    TensorProto.DOUBLE if example.is_floating_point() else TensorProto.INT64
                )

        @functools.lru_cache(maxsize=1)
        def variables(builder: Any) -> Variables:  # a model may be lowered more than once
            return Variables(call, copies, loan, run.changed, training=eager.training)

        def read(name: str) -> Any:
            name, own = name[len(PREFIX) :], variables(bF.get_builder())
            return own.read(name) if own.is_variable(name) else known(own.constant(name))

        def write(name: str, value: bF.Tensor) -> bF.Tensor:
            return variables(bF.get_builder()).write(name, value)

        writes = {name + _NEW: functools.partial(write, name) for name in sorted(run.changed)}
        assumed = {x.name: _assumption(site) for x, site in zip(model.graph.output[::-1], sites[::-1])}
        outside = Outside({name: functools.partial(read, name) for name in held}, writes, eager.training, assumed)
        lowered = lower(Original(model, call.name), outside=outside, bounds=call.bounds)
    varying = {site for site, reads in run.reads.items() if any(x.varies for x in reads)}
    explicit = {site for site in varying if site.how in READS and not dynamo}
    unexplained = warned - {site.line for site in explicit}
    return lowered, explicit | {site for site in varying if site.line in unexplained}


def _assumption(site: Site) -> str:
    if site.how == "__bool__":
        return (
            f"Python branches on a length at {site.line}, and the graph holds only the example's way. "
            "Let the same ops serve any length, or put the branch into a function under torch.jit.script."
        )
    return (
        f"Python takes a length as a number at {site.line}, and the graph holds only the example's. "
        "Give it to torch's ops as it is, and work on the whole tensor instead of looping over its rows."
    )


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


def _export(call: Call, run: Run, dynamo: bool) -> tuple[bytes, set[str], list[Site]]:
    """A model with the parameters and buffers among its inputs, and the lines at which the tracer lost a value.

    Last come the places where Python read a size. For each, one of the model's last outputs tells if it differs.
    """
    module, tensors, changed = call.module, tuple(call.examples()), sorted(run.changed)
    slots = call.slots(changed)
    sites: list[Site] = []
    for path, part in module.named_modules():  # the tracer copies what the state dict lacks into the graph
        for name, x in part.named_buffers(path, recurse=False):
            if name in changed or (call.meta and call.meta.origin(x)):
                getattr(part, "_non_persistent_buffers_set", set()).discard(name.rpartition(".")[2])

    def forward(tensors: Any) -> Any:
        before = [held[key] for held, key in slots]
        for (held, key), x in zip(slots, before):
            held[key] = x.clone()
        follows = call.bounds is not None and not dynamo
        with Faithful(traces=not dynamo, assumes=follows) as faithful, traced_builtins() if follows else nullcontext():
            results = [*call(tensors).values(), *(held[key] for held, key in slots)]
        of_sizes = [(site, x) for site, x in faithful.assumed if site not in run.reads and isinstance(x, torch.Tensor)]
        sites[:], results = [site for site, _ in of_sizes], [*results, *(x.clone() for _, x in of_sizes)]
        for (held, key), x in zip(slots, before):
            held[key] = x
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
            return program.model_proto.SerializeToString(), set(), []
        flat.training = True  # of the wrapper alone. Otherwise torch 2.0 merges weights whose values are equal.
        if isinstance(module, torch.jit.ScriptModule):  # torch 2.0 exports one only inside another
            flat = torch.jit.trace(flat, tensors, check_trace=False)
        options = {"export_params": False, "do_constant_folding": False, "keep_initializers_as_inputs": True}
        options.update({"dynamo": False} if HAS_DYNAMO else {}, training=torch.onnx.TrainingMode.PRESERVE)
        torch.onnx.export(flat, tensors, file, opset_version=TORCHSCRIPT_OPSET, **names, **options)
    return file.getvalue(), lost, sites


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
