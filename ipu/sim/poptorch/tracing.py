"""Recording a module as ONNX, with what torch's exporter alone would lose: blocks, losses and stopped gradients."""

from __future__ import annotations

import inspect
import io
import re
import sys
import warnings
from contextlib import contextmanager, nullcontext, redirect_stdout
from contextvars import ContextVar
from typing import Any, Iterator, Mapping, Sequence

import onnx
import torch
from torch.overrides import TorchFunctionMode

from ipu.compiler.importer.pytorch import faithful, mend_exporter
from ipu.engine.errors import NotSimulated
from ipu.sim.poptorch import draws, functions, hooks, scatters, support  # noqa: F401  (draws and scatters add to FORMS)
from ipu.sim.poptorch.errors import Error, require
from ipu.sim.poptorch.forms import COMPOSITES, FORMS, mark, promoted, strided_group_norm, with_padding_in_numbers
from ipu.sim.poptorch.losses import LOSSES
from ipu.sim.poptorch.overlap import Overlaps
from ipu.sim.poptorch.strategies import PipelinedExecution
from ipu.sim.poptorch.structures import mapped, rebuilt, require_reachable, tensors_in
from ipu.sim.poptorch.views import Views, untraced

SCOPE = "block"  # with a number, the start of each node's name
OUTSIDE = (-1, -1)  # the stage and IPU after a `with Block()` has ended
_DETACHING = (torch.detach, torch.Tensor.detach, torch.Tensor.data.__get__)
_SIZES = (torch.Tensor.size, torch.Tensor.shape.__get__, torch.Tensor.numel, torch.numel, torch.Tensor.__len__)
_PRINTING = ("__repr__", "__str__", "__format__")
_TO_HOST = ("tolist", "numpy", "__array__")
# Which PopTorch sends to the IPU.
_FACTORIES = "arange empty full full_like linspace logspace ones range tensor zeros zeros_like".split()
_SHAPED_AS = ("expand_as", "reshape_as", "view_as")
_TAKING_FROM_HOST = (*_SHAPED_AS, *"__getitem__ __setitem__ copy_ new_tensor result_type to type_as".split())
_AUGMENTED = re.compile("__i(add|sub|mul|truediv|div|floordiv|mod|pow|and|or|xor)__")
_CONVOLUTION = re.compile(r"conv(_transpose)?\dd|convolution(\.default)?")
_LOGICAL = {"add": "__or__", "__add__": "__or__", "mul": "__and__", "__mul__": "__and__"}  # on bool
_ARITHMETIC = "add radd sub mul rmul eq ne".split()
# With these, torch's transformer layers look for a quicker way. On a pod they find none.
_SHORTCUTS = ("__bool__", "equal", "_nested_tensor_from_mask_left_aligned")
_HIDES_INDEXING = torch.__version__ < "2.1"
_RESHAPING = ("squeeze_", "unsqueeze_", "transpose_", "t_", "requires_grad_", "detach_")
# Only the tracing exporter runs Python as it is, hooks and all. Newer versions of torch must be asked for it.
_TRACING = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
_EXPORT = {"opset_version": 17, "do_constant_folding": False, "training": torch.onnx.TrainingMode.PRESERVE, **_TRACING}
active: ContextVar[Trace | None] = ContextVar("active", default=None)


def _is_ipu(x: Any) -> bool:
    """A torch.device is taken to be a tensor's own, which on a pod is the IPU."""
    return isinstance(x, torch.device) or (isinstance(x, str) and x.partition(":")[0] == "ipu")


class _Seen(torch.Tensor):  # type: ignore[misc]
    """torch 2.0 shows a mode the indexing of a tensor only if that is of a subclass."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def _show_indexing(tensors: Any) -> None:
    for x in tensors_in(tensors) if _HIDES_INDEXING else ():
        if type(x) is torch.Tensor:
            x.__class__ = _Seen


class _PlainSizes(TorchFunctionMode):  # type: ignore[misc]
    """Sizes are plain numbers, as on a pod. The tracer would make tensors of them."""

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with untraced() if function in _SIZES else nullcontext():
            return function(*args, **(kwargs or {}))


_plain_sizes = _PlainSizes()


class Trace(TorchFunctionMode):  # type: ignore[misc]
    """Sees each torch call of one forward pass, and names its nodes after the block that is open."""

    def __init__(self, strategy: PipelinedExecution, training: bool, strided_groups: bool) -> None:
        super().__init__()
        self.strategy, self.training = strategy, training
        self.places = [(0, 0)]  # the stage and IPU of each block that was opened, in order
        self._forms = {**FORMS, "group_norm": strided_group_norm} if strided_groups else FORMS
        self.next_id = 0
        self.grouped: int | None = None  # the convolutions in the open MultiConv
        self.result: Any = None  # of the module, for its structure
        self.assigned: list[str] = []  # the buffers that it changed
        self.written: list[str] = []  # those of them that are not a norm's statistics, which PopART keeps itself
        self._statistics: set[int] = set()
        self.kept: list[torch.Tensor] = []  # of each custom op, which PopART gets though nothing may read it
        self.printed: list[tuple[str, torch.Tensor]] = []  # with titles
        self.changed_inputs: list[int] = []
        self.overlaps = Overlaps([])
        self._fed: list[torch.Tensor] = []
        self._views, self._judge = Views(), support.Judge([])
        self._functions: set[str] = set()  # the user's autograd Functions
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

    def writes(self) -> list[int]:
        """How often each input and each tensor of the state has been written to."""
        return [x._version for x in self._fed]

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function in _SIZES:
            with untraced():
                return function(*args, **kwargs)
        in_function = not torch._C._is_fwd_grad_enabled()  # an autograd.Function, whose no_grad is not the user's
        if in_function:
            if not (own := functions.not_inlined()):
                with self._judge.excusing():
                    return function(*args, **kwargs)
            self._functions.add(own)
        given = tensors_in([args, kwargs])
        to_host = any(isinstance(x, str) and x == "cpu" for x in (*args, *kwargs.values()))
        to_device = any(map(_is_ipu, (*args, *kwargs.values()))) or name == "ipu"
        on_device = self._judge.on_device(given)
        if name in ("to", "ipu", "type_as") and args[0].requires_grad and not self._judge.on_device(args[0]):
            with untraced():  # a weight from outside the model is a constant
                args = (args[0].detach(), *args[1:])
        if to_device:
            function = torch.Tensor.cpu if name == "ipu" else function
            args = tuple("cpu" if _is_ipu(x) else x for x in args)
            kwargs = {key: "cpu" if _is_ipu(x) else x for key, x in kwargs.items()}
        if name in _SHORTCUTS and sys._getframe(1).f_globals.get("__name__") == "torch.nn.modules.transformer":
            return False
        if on_device:
            if name in _PRINTING:
                return f"tensor(<unavailable>, dtype={args[0].dtype})"
            if name == "cpu" or (name == "to" and to_host):
                support.refuse('Illegal move to CPU (via `.to("cpu")`). Instead, return this output as an IPU tensor.')
            self._check(name, args, kwargs, given)
        with nullcontext() if in_function else self.scope():  # the exporter cannot open a Function with scopes
            with self._judge.excusing(), _plain_sizes:
                self._views.refresh(given)
            if function in _DETACHING and not in_function:
                return self._detach(*args)
            # torch 2.0 would make a TypeError of a refusal from __index__. The next call raises it.
            with nullcontext() if name == "__index__" else self._judge.refusing_reads():
                result = self._apply(function, name, args, kwargs)
            if made := tensors_in(result):
                self._views.note(made, given)
                self.overlaps.note_use(given)
            if to_device or (name in _FACTORIES and not to_host) or (on_device and name not in _SHAPED_AS):
                result = self._moved(result, given)
            if self.training and function in LOSSES:
                result = mark("IdentityLoss", result, reduction="None")
            if self.training and not (torch.is_grad_enabled() or in_function or (args and result is args[0])):
                result = mapped(lambda x: mark("Detach", x) if x.is_floating_point() else x, result)
            if self._judge.on_device(result):
                _show_indexing(result)
            return result

    def _moved(self, result: Any, given: Sequence[torch.Tensor]) -> Any:
        """A tensor of the host's stays there, and its copy is on the IPU."""
        if torch.is_tensor(result) and not self._judge.on_device(result) and any(result is x for x in given):
            result = result.clone()
        self._judge.put_on_device(result)
        return result

    def computed(self, results: Any, given: Any) -> None:
        """Note the results of an op that torch does not see."""
        self._judge.follow(results, given)

    def _check(self, name: str, args: tuple, kwargs: dict[str, Any], given: Sequence[torch.Tensor]) -> None:
        for x in given if name not in _TAKING_FROM_HOST else ():
            if not self._judge.on_device(x):
                with untraced():
                    support.refuse_host_tensor(x)
        if name in _TO_HOST:
            support.refuse_read(f"`.{name}()`")
        if name == "embedding_bag" and self._judge.varies([args[2:3], kwargs.get("offsets")]):
            support.refuse("Unsupported aten::embedding_bag operation: offsets tensor must be a constant.")
        with untraced():
            if name in support.FUNCTION_RULES and (problem := support.FUNCTION_RULES[name](*args, **kwargs)):
                support.refuse(problem)

    def _apply(self, function: Any, name: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Call the function or its form, so that a write reaches every tensor that shares the memory."""
        if function == torch.Tensor.mT.__get__:  # which the exporter lacks
            return args[0].transpose(-2, -1)
        if function is torch.where and len(args) == 3:
            with self._judge.excusing():
                args = (args[0], *promoted(*args[1:]))
        if faithful.pools_one_sample(name, args):
            return faithful.with_batch(lambda *batched: self._apply(function, name, batched, kwargs), *args)
        pure = name.replace("i", "", 1) if _AUGMENTED.fullmatch(name) else re.sub("(?<!_)_$", "", name)
        writes = name not in _RESHAPING and (pure != name or name == "__setitem__" or kwargs.get("inplace"))
        target: Any = kwargs.get("out", args[0] if writes and args else None)
        form = self._forms.get(name) or self._forms.get(pure)
        if pure in _LOGICAL and all(isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in args):
            form = FORMS[_LOGICAL[pure]]
        elif pure.strip("_") in _ARITHMETIC:  # the tracer cannot record a bool here, nor promote one
            args = tuple(int(x) if isinstance(x, bool) else x for x in args)
            if any(isinstance(x, int) for x in args):
                args = tuple(
                    x.long() if getattr(x, "dtype", None) == torch.bool and x is not target else x for x in args
                )
        if not torch.is_tensor(target):
            target = None
        elif "out" in kwargs:
            kwargs = {key: value for key, value in kwargs.items() if key != "out"}
            with untraced(), self._judge.excusing():
                result = function(*args, **kwargs) if not target.numel() else target
                target.resize_(result.shape)
            if name in ("cumsum", "cumprod", "sum", "prod"):  # which count in the type of `out`
                kwargs.setdefault("dtype", target.dtype)
            return self._assign(target, self._apply(function, name, args, kwargs))
        if name in ("batch_norm", "instance_norm"):
            self._statistics.update(map(id, (*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var"))))
        if function is torch.nn.functional.batch_norm and kwargs["training"] and not self.training:
            args = (args[0], None, None)  # only a training session keeps the new statistics
        if _CONVOLUTION.fullmatch(name):
            self.grouped = None if self.grouped is None else self.grouped + 1
            if any(isinstance(x, str) for x in (*args, *kwargs.values())):
                args, kwargs = with_padding_in_numbers(*args, **kwargs), {}
            return self._judge.convolve(function, args, kwargs)
        if name == "interpolate" and kwargs["mode"] == "area":  # which is exported only with a size in numbers
            with untraced():
                kwargs = {"size": function(*args, **kwargs).shape[2:], "mode": "area"}
        if name in COMPOSITES and args:
            return getattr(torch.ops.aten, name).default.decompose(*args, **kwargs)
        if form and (args or name in ("normal", "randint", "randperm")):
            with self._judge.excusing(), _plain_sizes, support.blaming():
                copy = args if target is None else (target.clone(), *args[1:])
                result = form(function, *copy, **{key: value for key, value in kwargs.items() if key != "out"})
            return result if target is None else self._assign(target, result)
        with self._judge.excusing(name in support.WHOLE):
            if target is None or target not in self._views:
                return function(*args, **kwargs)
            function(copy := target.clone(), *args[1:], **kwargs)
        return self._assign(target, copy)

    def _assign(self, target: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        with self._judge.excusing(), _plain_sizes:
            return self._views.assign(target, value)

    def _detach(self, x: torch.Tensor) -> torch.Tensor:
        """A buffer has no gradient anyway. Anything else is copied, so `x` would miss a write to the result."""
        if not self.training or id(x) in self._buffers:
            return x
        copy = mark("Detach", x)
        self._detached.append((copy, copy._version))
        return copy

    def record(self, module: Any, arguments: Any, state: Mapping[str, torch.Tensor]) -> onnx.ModelProto:
        """The inputs are "input/0"... and then the state. The outputs are the result's, what is printed,
        the inputs that were changed, `assigned`, and then `kept`.

        As inputs, weights keep their names and cannot be folded away. Integer buffers come and go as floats,
        since PopART trains only on those.
        """
        inputs = tensors_in(arguments)
        trace, stdout = self, sys.stdout

        class Flat(torch.nn.Module):  # type: ignore[misc]
            def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
                with redirect_stdout(stdout), functions.inlining(trace._functions):
                    return trace._call(module, arguments, state, tensors)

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
        if self.training and self._functions:
            warnings.warn(
                f"PopTorch never calls the backward of {', '.join(sorted(self._functions))}: it differentiates the "
                "forward. For another gradient use detach(), as in x + (f(x) - x).detach(), or a custom op.",
                stacklevel=2,
            )
        return onnx.ModelProto.FromString(file.getvalue())

    def _call(self, module: Any, arguments: Any, state: Mapping[str, Any], traced: Sequence[Any]) -> tuple:
        count = len(traced) - len(state)
        inputs = [x.clone() for x in traced[:count]]
        stand_ins = {id(old): new.to(old.dtype, copy=True) for old, new in zip(state.values(), traced[count:])}
        self._fed = [*inputs, *stand_ins.values()]
        _show_indexing(self._fed)
        for weight in module.parameters():
            stand_ins[id(weight)]._is_param = True  # for isinstance
        self.overlaps = Overlaps(inputs)
        self._judge, versions = support.Judge(self._fed), self.writes()
        self._buffers = {id(stand_ins[id(buffer)]) for buffer in module.buffers()}
        args, kwargs = rebuilt(arguments, iter(inputs))
        with _replaced(module, stand_ins), hooks.compiling(), self._judge.refusing_reads(), self._judge, self:
            self.result = module(*args, **kwargs)
        if any(copy._version != version for copy, version in self._detached):
            raise NotSimulated("Writing in place to the result of .detach() or .data is not simulated. Clone it first.")
        require_reachable(self.result)
        changed = [old != new for old, new in zip(versions, self.writes())]
        self.changed_inputs = [index for index in range(count) if changed[index]]
        self.assigned = [name for name, written in zip(state, changed[count:]) if written]
        outputs = [
            *tensors_in(self.result),
            *(x for _, x in self.printed),
            *(inputs[index] for index in self.changed_inputs),
        ]
        stored = [stand_ins[id(state[name])] for name in self.assigned]
        self.written = [
            name
            for name, x in zip(self.assigned, stored)
            if id(x) not in self._statistics and not name.endswith("num_batches_tracked")
        ]
        require(outputs or stored, f"{type(module).__name__} returns no tensor")
        self._judge.require_lowered([outputs, stored])
        with _plain_sizes:
            self._views.refresh(outputs)
        return (*outputs, *map(as_weight, stored), *self.kept)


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
            what = f"{'Parameter' if isinstance(tensor, torch.nn.Parameter) else 'Buffer'} {path}"
            require(name in table, f"{what} is removed from the model when calling the forward method.")
            require(
                table[name] is stand_ins[id(tensor)],
                f"{what} is reassigned within the model when calling the forward method. This is not supported. "
                f"Consider using self.{name}.copy_(src) to copy data from a source tensor, where src is the name of "
                "the source tensor.",
            )
    finally:
        for _, table, name, tensor in slots:
            table[name] = tensor
