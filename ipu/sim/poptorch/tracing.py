"""Recording a module as ONNX, with what torch's exporter alone would lose: blocks, losses and stopped gradients."""

from __future__ import annotations

import inspect
import io
import sys
import warnings
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any, Callable, Iterator, Mapping, Sequence

import onnx
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from ipu.compiler.importer.pytorch import mend_exporter
from ipu.engine.errors import NotSimulated
from ipu.ir.graph import GRAPHCORE
from ipu.sim.poptorch.errors import Error, require
from ipu.sim.poptorch.strategies import PipelinedExecution
from ipu.torch import traced_node

SCOPE = "block"  # with a number, the start of each node's name
OUTSIDE = (-1, -1)  # the stage and IPU after a `with Block()` has ended
_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)
_OTHER_LOSSES = ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div")
_LOSSES = {getattr(functional, name) for name in dir(functional) if name.endswith("_loss") or name in _OTHER_LOSSES}
# Only the tracing exporter runs Python as it is, hooks and all. Newer versions of torch must be asked for it.
_TRACING = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
_EXPORT = {"opset_version": 17, "do_constant_folding": False, "training": torch.onnx.TrainingMode.PRESERVE, **_TRACING}
active: ContextVar[Trace | None] = ContextVar("active", default=None)


def mark(op: str, x: torch.Tensor, **attributes: Any) -> torch.Tensor:
    """`x`, through one of PopART's ops that keep its value."""
    return traced_node(GRAPHCORE, op, attributes, [x], lambda tensor: [tensor.clone()])[0]


def _batch_norm(
    x: Any, mean: Any, variance: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> torch.Tensor:
    """Spelled out when training, so that the new statistics show as assignments to the buffers."""
    if not training:
        return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)
    axes, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    batch_mean = x.float().mean(axes)
    centred = x.float() - batch_mean.reshape(shape)
    batch_variance = (centred * centred).mean(axes)
    if mean is not None:
        count = int(x.numel() // x.shape[1])
        mean.mul_(1 - momentum).add_((batch_mean * momentum).to(mean.dtype))
        variance.mul_(1 - momentum).add_((batch_variance * (momentum * count / max(count - 1, 1))).to(mean.dtype))
    y = centred * torch.rsqrt(batch_variance + eps).reshape(shape)
    y = y if weight is None else y * weight.reshape(shape)
    return (y if bias is None else y + bias.reshape(shape)).to(x.dtype)


def _embedding(ids: Any, weight: Any, padding_idx: int | None = None, **options: Any) -> torch.Tensor:
    rows = functional.embedding(ids, weight, **options)
    if padding_idx is None:
        return rows
    return torch.where((ids == padding_idx % len(weight))[..., None], mark("Detach", rows), rows)


def _huber(error: Any, delta: float) -> torch.Tensor:
    return torch.where(error.abs() < delta, error * error / 2, delta * (error.abs() - delta / 2))


def _from_elements(each: Callable[..., Any]) -> Callable[..., Any]:
    """A loss that the exporter lacks, from its value for each element."""

    def loss(x: Any, y: Any, *, reduction: str, weight: Any = None, **options: Any) -> torch.Tensor:
        legacy = [options.pop(name, None) for name in ("size_average", "reduce")]
        require(legacy == [None, None], "Give the loss a `reduction` instead of `size_average` and `reduce`")
        losses = each(x, y, **options)
        return reduced(losses if weight is None else losses * weight, reduction)

    return loss


def reduced(x: torch.Tensor, reduction: str) -> torch.Tensor:
    return x if reduction == "none" else getattr(x, reduction)()


_REWRITTEN: dict[Any, Callable[..., Any]] = {
    functional.batch_norm: _batch_norm,
    functional.embedding: _embedding,
    functional.l1_loss: _from_elements(lambda x, y: (x - y).abs()),
    functional.huber_loss: _from_elements(lambda x, y, delta: _huber(x - y, delta)),
    functional.smooth_l1_loss: _from_elements(lambda x, y, beta: _huber(x - y, beta) / beta if beta else (x - y).abs()),
    functional.binary_cross_entropy: _from_elements(
        lambda x, y: (y - 1) * (1 - x).clamp(min=1e-38).log() - y * x.clamp(min=1e-38).log()
    ),
}


class Trace(TorchFunctionMode):  # type: ignore[misc]
    """Sees each torch call of one forward pass, and names its nodes after the block that is open."""

    def __init__(self, strategy: PipelinedExecution, training: bool) -> None:
        super().__init__()
        self.strategy, self.training = strategy, training
        self.places = [(0, 0)]  # the stage and IPU of each block that was opened, in order
        self.next_id = 0
        self.result: Any = None  # of the module, for its structure
        self.assigned: list[str] = []  # the buffers that it changed
        self._stages: dict[str, int] = {}
        self._buffers: set[int] = set()
        self._detached: list[tuple[torch.Tensor, int]] = []

    def auto_id(self) -> str:
        self.next_id += 1
        return str(self.next_id - 1)

    def begin(self, user_id: str | None, ipu: int | None) -> None:
        self.places.append(self.strategy.place(user_id or self.auto_id(), ipu, self._stages))

    @contextmanager
    def scope(self) -> Iterator[None]:
        state = torch._C._get_tracing_state()
        if state:  # torch pauses its tracer inside some calls
            state.push_scope(f"Block::{SCOPE}{len(self.places) - 1}")
        try:
            yield
        finally:
            if state:
                state.pop_scope()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not torch._C._is_fwd_grad_enabled():  # inside an autograd.Function, whose no_grad is not the user's
            return function(*args, **(kwargs or {}))
        with self.scope():
            if function in _DETACHING:
                return self._detach(*args)
            result = _REWRITTEN.get(function, function)(*args, **(kwargs or {}))
            if not self.training:
                return result
            if function in _LOSSES:
                result = mark("IdentityLoss", result, reduction="None")
            if torch.is_grad_enabled() or (args and result is args[0]):
                return result
            return tree_map_only(torch.Tensor, lambda x: mark("Detach", x) if x.is_floating_point() else x, result)

    def _detach(self, x: torch.Tensor) -> torch.Tensor:
        """A buffer has no gradient anyway. Anything else is copied, so `x` would miss a write to the result."""
        if not self.training or id(x) in self._buffers:
            return x
        copy = mark("Detach", x)
        self._detached.append((copy, copy._version))
        return copy

    def record(self, module: Any, arguments: Any, state: Mapping[str, torch.Tensor]) -> onnx.ModelProto:
        """The inputs are "input/0"... and then the state. The outputs are the result's and then `assigned`.

        As inputs, weights keep their names and cannot be folded away. Integer buffers come and go as floats,
        since PopART trains only on those.
        """
        leaves, structure = tree_flatten(arguments)
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        trace, stdout = self, sys.stdout

        class Flat(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
                supply = iter(tensors)
                args, kwargs = tree_unflatten(
                    [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves], structure
                )
                with redirect_stdout(stdout):
                    return trace._call(module, args, kwargs, state, list(supply))

        names = [*(f"input/{index}" for index in range(len(inputs))), *state]
        tensors = [*(x.detach().clone() for x in inputs), *(as_weight(x) for x in state.values())]
        mend_exporter(torch)
        token, file = active.set(self), io.BytesIO()
        try:
            # The exporter prints reports of its own. What the module prints still shows.
            with warnings.catch_warnings(), torch.enable_grad(), redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore")  # of shapes that become fixed, and of training mode
                torch.onnx.export(Flat(), tuple(tensors), file, input_names=names, **_EXPORT)
        except torch.onnx.errors.OnnxExporterError as error:
            raise Error(f"The simulator could not trace {type(module).__name__}: {error}") from error
        finally:
            active.reset(token)
        return onnx.ModelProto.FromString(file.getvalue())

    def _call(self, module: Any, args: Any, kwargs: Any, state: Mapping[str, Any], traced: Sequence[Any]) -> tuple:
        stand_ins = {id(old): new.to(old.dtype, copy=True) for old, new in zip(state.values(), traced)}
        versions = {key: tensor._version for key, tensor in stand_ins.items()}
        self._buffers = {id(stand_ins[id(buffer)]) for buffer in module.buffers()}
        with _replaced(module, stand_ins), self:
            self.result = module(*args, **kwargs)
        if any(copy._version != version for copy, version in self._detached):
            raise NotSimulated("Writing in place to the result of .detach() or .data is not simulated. Clone it first.")
        self.assigned = [name for name, old in state.items() if stand_ins[id(old)]._version != versions[id(old)]]
        outputs = [leaf for leaf in tree_flatten(self.result)[0] if isinstance(leaf, torch.Tensor)]
        require(outputs, f"{type(module).__name__} returns no tensor")
        return (*outputs, *(as_weight(stand_ins[id(state[name])]) for name in self.assigned))


def as_weight(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.dtype == torch.float16 else tensor.detach().float()


@contextmanager
def _replaced(module: Any, stand_ins: Mapping[int, torch.Tensor]) -> Iterator[None]:
    """Swap the module's parameters and buffers. torch.func.functional_call would, but refuses to in a trace."""
    slots = [
        (f"{prefix}.{name}".lstrip("."), table, name, tensor)
        for prefix, part in module.named_modules()
        for table in (part._parameters, part._buffers)
        for name, tensor in table.items()
        if tensor is not None
    ]
    for _, table, name, tensor in slots:
        table[name] = stand_ins[id(tensor)]
    try:
        yield
        for path, table, name, tensor in slots:
            require(
                table.get(name) is stand_ins[id(tensor)], f"The model replaces {path!r}. Change it in place: copy_()."
            )
    finally:
        for _, table, name, tensor in slots:
            table[name] = tensor
