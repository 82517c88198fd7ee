"""What a model calls in its forward pass: blocks, custom ops, losses, and hints to the compiler."""

from __future__ import annotations

import functools
import math
from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Mapping, Sequence

import torch

from ipu.sim.poptorch.enums import MatMulSerializationMode, MultiConvPlanType, OverlapMode
from ipu.sim.poptorch.errors import BadValue, FailedAssertion, require
from ipu.sim.poptorch.forms import mark, norm
from ipu.sim.poptorch.losses import reduced
from ipu.sim.poptorch.support import users_line
from ipu.sim.poptorch.tracing import OUTSIDE, active
from ipu.torch import fixed_shape, traced_node


def isRunningOnIpu() -> bool:
    """Whether a wrapped model is being compiled."""
    return active.get() is not None


class Block(torch.nn.Module):  # type: ignore[misc]
    """`with Block(...)` puts the ops inside on one IPU. Outside a wrapped model it does nothing."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
        self._user_id, self._ipu_id = user_id, ipu_id

    @staticmethod
    def useAutoId() -> None:
        if trace := active.get():
            trace.next_id = 0

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        if trace := active.get():
            trace.begin(user_id, ipu_id)

    def __enter__(self) -> None:
        self.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: object) -> None:
        if trace := active.get():
            trace.places.append(OUTSIDE)


class _BlockHook:
    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self.user_id, self.ipu_id = user_id, ipu_id

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self.user_id}, ipu_id={self.ipu_id})"

    def __call__(self, *ignored: Any) -> None:
        if trace := active.get():
            self.user_id = self.user_id or trace.auto_id()
            trace.begin(self.user_id, self.ipu_id)


class _BlockCall(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


def BeginBlock(layer_to_call: Any, user_id: str | None = None, ipu_id: int | None = None) -> Any:
    """Make a module, in place, the start of a block that lasts until the next one begins."""
    require(callable(layer_to_call), f"BeginBlock takes a torch.nn.Module or a function, not {layer_to_call!r}")
    module = layer_to_call if isinstance(layer_to_call, torch.nn.Module) else _BlockCall(layer_to_call)
    taken = any(isinstance(hook, _BlockHook) for hook in module._forward_pre_hooks.values())
    require(not taken, f"This {type(module).__name__} module has already been assigned to a block.")
    module.register_forward_pre_hook(_BlockHook(user_id, ipu_id))
    return module


def removeBlocks(module: torch.nn.Module) -> None:
    for hooks in (part._forward_pre_hooks for part in module.modules()):
        for key in [key for key, hook in hooks.items() if isinstance(hook, _BlockHook)]:
            del hooks[key]


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return call

    return decorate


def custom_op(
    inputs: Sequence[torch.Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[torch.Tensor],
    attributes: Mapping[str, Any] | None = None,
) -> list[torch.Tensor]:
    """A PopART op by its identifier. Outside a wrapped model the results are zeros, as in PopTorch."""
    for key, value in (attributes or {}).items():
        items = value if isinstance(value, (list, tuple)) else [value]
        uniform = any(all(isinstance(item, kind) for item in items) for kind in (int, float, str))
        require(
            isinstance(key, str) and uniform and all(str(item).isascii() for item in (key, *items)),
            f"custom_op: {key!r} is {value!r}. An attribute is a float, an int, an ASCII str, or a list of one kind.",
            BadValue,
        )
    if (domain, name) == ("poptorch.custom_ops", "FastGatherLastDim") and isRunningOnIpu():  # which PopTorch ships
        require(
            inputs[0].dim() == inputs[1].dim() and inputs[0].shape[:-1] == inputs[1].shape[:-1],
            "FastGatherLastDim: Input and Index tensors do not have same rank, or differ before the last axis",
        )
        return [inputs[0].gather(-1, inputs[1].long())]
    trace, is_traced = active.get(), torch.jit.is_tracing()
    require(
        domain_version == 1 or not is_traced,
        f"custom_op: only version 1 of {domain}.{name} can be found, not {domain_version}",
    )
    outputs = [(fixed_shape(example), example.dtype) for example in example_outputs]
    given = {key: value for key, value in (attributes or {}).items() if value not in ([], ())}

    def zeros(*_: Any) -> list[torch.Tensor]:
        return [torch.zeros(shape, dtype=dtype) for shape, dtype in outputs]

    with trace.scope() if trace else nullcontext():  # a node even without a trace, so that ipu.compile notices it
        results = traced_node(domain, name, given, inputs, zeros, only_shapes=True)
    if trace:
        trace.computed(results, inputs)
        trace.kept.append(results[0])
    return [x if is_traced else x.detach() for x in results]


def identity_loss(x: torch.Tensor, reduction: str) -> torch.Tensor:
    """Reduce `x`, and make it the loss that a training model minimises."""
    require(reduction in ("sum", "mean", "none"), f"Unsupported reduction {reduction!r}", FailedAssertion)
    trace, loss = active.get(), reduced(x, reduction)
    if not trace:
        return loss
    with trace.scope():
        return mark("IdentityLoss", loss, reduction="None")


def nop(tensor: torch.Tensor) -> torch.Tensor:
    require(torch.is_tensor(tensor), f"nop must take a torch.tensor argument. {type(tensor)} is not supported.")
    return tensor


def ipu_print_tensor(tensor: torch.Tensor, title: str = "", *layout: Any, **named_layout: Any) -> torch.Tensor:
    """Prints once the call has run, in NumPy's layout and without the gradient."""
    require(torch.is_tensor(tensor), f"ipu print tensor must take a torch.tensor argument, not {type(tensor)}")
    if trace := active.get():
        trace.printed.append((title, tensor.clone()))
    return tensor


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Recomputing changes no value."""
    given = tensors[0] if len(tensors) == 1 else tensors
    require(
        all(map(torch.is_tensor, given if isinstance(given, (list, tuple)) else tensors)),
        "All inputs must be tensors",
        BadValue,
    )
    return given


def set_available_memory(tensor: torch.Tensor, available_memory_proportion: float) -> torch.Tensor:
    require(torch.is_tensor(tensor), f"You may only set available memory for torch.tensor values, not {type(tensor)}")
    return tensor


def set_overlap_for_input(input_tensors: Any, mode: OverlapMode) -> Any:
    trace = active.get()
    return trace.overlaps.mark_inputs(input_tensors, mode) if trace else input_tensors


def set_overlap_for_output(output_tensors: Any, mode: OverlapMode) -> Any:
    if trace := active.get():
        trace.overlaps.mark_outputs(output_tensors, mode)
    return output_tensors


class MultiConv:
    """Running convolutions side by side changes no value."""

    def __enter__(self) -> None:
        if trace := active.get():
            require(trace.grouped is None, "Nested poptorch.MultiConv is not supported")
            trace.grouped = 0

    def __exit__(self, failure: object, *details: object) -> None:
        if trace := active.get():
            count, trace.grouped = trace.grouped, None
            require(failure or count, "Unexpected end_multi_conv: a poptorch.MultiConv needs a convolution")

    def partialsTypes(self, value: Any) -> MultiConv:
        types = set(value) if isinstance(value, (list, tuple)) else {value}
        require(
            types <= {torch.float, torch.half}, "Invalid partials types. Expecting torch.float or torch.half", BadValue
        )
        return self

    def planType(self, value: MultiConvPlanType | None) -> MultiConv:
        require(value is None or isinstance(value, MultiConvPlanType), f"Invalid plan type {value!r}", FailedAssertion)
        return self

    def _tune(self, value: Any) -> MultiConv:
        return self

    availableMemoryProportions = enableConvDithering = perConvReservedTiles = cycleBackOff = _tune


def Attribute(**attributes: Mapping[str, str]) -> ContextManager[None]:
    return nullcontext()


def serializedMatMul(
    lhs: torch.Tensor, rhs: torch.Tensor, mode: MatMulSerializationMode, factor: int = 0, keep_precision: bool = False
) -> torch.Tensor:
    """Serialising changes no value, but PopART needs a factor that divides the axis (op/matmul.cpp)."""
    modes = MatMulSerializationMode
    require(isinstance(mode, modes), f"{mode!r} is not a MatMulSerializationMode", FailedAssertion)
    if isRunningOnIpu() and mode != modes.Disabled:
        rows, inner = (1, *fixed_shape(lhs))[-2:]
        columns = fixed_shape(rhs)[-1] if rhs.dim() > 1 else 1
        size = {modes.InputChannels: rows, modes.ReducingDim: inner, modes.OutputChannels: columns}[mode]
        require(
            factor > 0 and size % factor == 0,
            f"{users_line()}: Invalid serialisation factor {factor} for {mode.value} dim {size}. "
            "Choose one that divides it, or pad that axis.",
        )
    return torch.matmul(lhs, rhs)


def NameScope(name: str) -> ContextManager[None]:
    return nullcontext()


def nearest(x: torch.Tensor, y: torch.Tensor, batch_x: Any = None, batch_y: Any = None) -> torch.Tensor:
    """For each point of `x`, the index of the closest point of `y` in the same sample."""
    for name, points in (("x", x), ("y", y)):
        require(torch.is_tensor(points), f"`nearest` must take a torch.tensor `{name}` input, not {type(points)}.")
    distances = norm(x.reshape(len(x), 1, -1) - y.reshape(1, len(y), -1), 2)
    samples = [
        torch.zeros(len(points)) if batch is None or not len(batch) else torch.as_tensor(batch)
        for points, batch in ((x, batch_x), (y, batch_y))
    ]
    return distances.masked_fill(samples[0].to(x.device)[:, None] != samples[1].to(x.device), math.inf).argmin(1)


# Graphcore's own models call these through torch.ops, where PopTorch's compiled core puts them.
torch.ops.poptorch.push_name_scope = torch.ops.poptorch.pop_name_scope = lambda *name: None
torch.ops.poptorch.internal_cast = lambda x, dtype: x.to({"FLOAT": torch.float, "FLOAT16": torch.half}[dtype])
