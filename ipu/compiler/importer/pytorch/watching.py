"""Running a module eagerly, to see what it gives and what an exporter would miss."""

from __future__ import annotations

import copy
import inspect
import linecache
import random
import re
import sys
import weakref
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping, NamedTuple, Sequence, Union

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from ipu.compiler.importer.aten.origins import recorded_line, users_line
from ipu.compiler.importer.aten.tensors import same_values
from ipu.compiler.importer.pytorch.borrowing import borrowed, held_tensors, storage_of, tensors_in, written_by
from ipu.compiler.importer.pytorch.calling import Call

# The ways in which Python gets at a tensor's values.
TESTS = ("__bool__", "is_nonzero", "equal", "allclose", "__contains__")
READS = (*TESTS, "item", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__")
_SHAPE_ONLY = ("zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty")
_RESIZING = ("nms", "masked_select", "unique", "unique_dim", "local_scalar_dense")
_DROPS = re.compile("dropout|attention|^(lstm|gru|rnn)")  # functions whose only randomness is dropout
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))
_ORIGINS: Any = weakref.WeakKeyDictionary()


class Site(NamedTuple):
    line: str
    how: str


class Read(NamedTuple):
    value: Any
    varies: bool  # it depends on an input, or on something else that changes from call to call


# For a line that reads: one outcome of its test, or what each visit read in another run.
Answers = Mapping[Site, Union[bool, Sequence[Read]]]


class Runaway(Exception):
    """A loop whose test was answered for it does not end."""


@dataclass
class Run:
    """What one call did.

    Attributes:
        storages: where each output lay.
        changed: the names of the parameters and buffers that it wrote to or replaced.
        functions: the autograd Functions that it called, each with a line that does.
        selects: whether it chose rows by a mask that varies.
        resizes: whether it ran an op whose result's shape may depend on values that vary.
        remembered: the plain attributes to which it gave another number, or a tensor that varies.
        uncounted: the lines where `one_hot` counted its classes in a tensor that varies.
        noise: how many of torch's random ops it ran, those of dropout aside.
        draws: whether it drew from Python's or NumPy's random generator.
    """

    outputs: dict[str, Any] = field(default_factory=dict)
    storages: dict[str, int] = field(default_factory=dict)
    reads: dict[Site, list[Read]] = field(default_factory=dict)
    changed: set[str] = field(default_factory=set)
    functions: dict[type, str] = field(default_factory=dict)
    dtypes: set[Any] = field(default_factory=set)
    selects: bool = False
    resizes: bool = False
    remembered: list[str] = field(default_factory=list)
    uncounted: list[str] = field(default_factory=list)
    noise: int = 0
    draws: bool = False
    ops: int = 0

    @property
    def uncomputed(self) -> list[str]:
        """The custom ops for which it took zeros."""
        return sorted({name for function in self.functions if (name := getattr(function, "stands_for", ""))})


def _frames() -> Iterator[Any]:
    """Those inside the module's call, innermost first."""
    frame: Any = sys._getframe()
    while frame and frame.f_code is not Call.__call__.__code__:
        yield frame
        frame = frame.f_back


def _origins(module: Any) -> dict[str, Any]:
    if module not in _ORIGINS:
        _ORIGINS[module] = {
            node.name: {key: node.meta.get(key) for key in ("stack_trace", "nn_module_stack")}
            for node in module.graph.nodes
        }
    return _ORIGINS[module]


def current_origin() -> dict[str, Any]:
    """In an exported program, what it recorded of the op that is running: its line and its modules."""
    for frame in _frames():
        module = frame.f_locals.get("self") if frame.f_code.co_filename.startswith("<eval_with_key>") else None
        if isinstance(module, torch.fx.GraphModule):
            name = linecache.getline(frame.f_code.co_filename, frame.f_lineno).partition("=")[0].strip()
            return _origins(module).get(name, {})
    return {}


def current_line(frames: Any = None) -> str:
    return recorded_line(current_origin()) or users_line(
        [(frame.f_code.co_filename, frame.f_lineno) for frame in frames or _frames()][::-1]
    )


def minds_tracing() -> bool:
    """Whether the function that calls torch now asks if it is traced, and so has seen to its own sizes."""
    line = current_line()
    names = (x.f_code.co_names for x in _frames() if f"{x.f_code.co_filename}:{x.f_lineno}" == line)
    return any(name.endswith(("is_tracing", "is_in_onnx_export")) for name in next(names, ()))


def in_function() -> bool:
    """Whether this is the `forward` of an autograd Function, the only place with both kinds of gradient off."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def writes(name: str) -> bool:
    """Whether the method of this name writes to its tensor."""
    return (name.endswith("_") and not name.endswith("__")) or name.startswith("__i") or name == "__setitem__"


def _functions() -> dict[Any, type]:
    """Every autograd Function, by the code of its `forward`."""
    found = [torch.autograd.Function]
    for function in found:
        found += function.__subclasses__()
    return {getattr(inspect.unwrap(x.forward), "__code__", None): x for x in found if "forward" in vars(x)}


def name_of(op: Any) -> str:
    return str(getattr(op, "overloadpacket", op).__name__)


class Tracker(TorchDispatchMode):  # type: ignore[misc]
    """Follows which tensors vary."""

    supports_higher_order_operators = True

    def __init__(self, run: Run, varying: Sequence[Any], limit: float = float("inf")) -> None:
        super().__init__()
        self.run, self._limit = run, limit
        self._varying = set(map(storage_of, tensors_in(varying)))
        self._uniform: set[int] = set()  # the storages that hold what `rand` gave

    def varies(self, values: Any) -> bool:
        return not self._varying.isdisjoint(map(storage_of, tensors_in(values)))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.run.ops += 1
        if self.run.ops > self._limit:
            raise Runaway
        name, kwargs = name_of(op), kwargs or {}
        varies = self.varies((args, kwargs)) and name not in _SHAPE_ONLY
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            varies, self.run.noise = True, self.run.noise + 1
        if name == "lt" and isinstance(args[1], (int, float)) and storage_of(args[0]) in self._uniform:
            varies = 0 < args[1] < 1  # LayerDrop draws even at a rate of 0
        result = self.compute(op, args, kwargs, varies)
        results = {*map(storage_of, tensors_in(result)), *map(storage_of, written_by(op, args, kwargs))}
        (self._varying.update if varies else self._varying.difference_update)(results)
        if not getattr(op, "is_view", False):
            (self._uniform.update if name == "rand" else self._uniform.difference_update)(results)
        if varies and name == "_local_scalar_dense":  # also where torch takes a tensor for a number
            self.run.reads.setdefault(Site(current_line(), name), []).append(Read(result, True))
        self.run.dtypes.update(x.dtype for x in tensors_in(result))
        masks = [x for x in tensors_in(args[1]) if x.dtype == torch.bool] if name == "index" else []
        self.run.selects |= self.varies(args if name == "nonzero" else masks)
        self.run.resizes |= self.run.selects or (varies and name.strip("_2") in _RESIZING)
        return result

    def compute(self, op: Any, args: Any, kwargs: Any, varies: bool) -> Any:
        return op(*args, **kwargs)


class _Reader(TorchFunctionMode):  # type: ignore[misc]
    """Notes what Python reads. With it entered, torch's transformer layers also leave their fused path."""

    def __init__(self, tracker: Tracker, answers: Answers) -> None:
        super().__init__()
        self._tracker, self._answers = tracker, answers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, name = self._tracker.run, getattr(function, "__name__", "")
        noise, result = run.noise, function(*args, **(kwargs or {}))
        if _DROPS.search(name):
            run.noise = noise
        if in_function():
            frames, functions = list(_frames()), _functions()
            for depth, frame in enumerate(frames):
                if frame.f_code in functions:
                    run.functions.setdefault(functions[frame.f_code], current_line(frames[depth + 1 :]))
        classes = (*args[1:], (kwargs or {}).get("num_classes", -1))[0] if name == "one_hot" else None
        if classes == -1 and self._tracker.varies((args, kwargs)):
            run.uncounted.append(current_line())
        if name in READS:
            site, varies = Site(current_line(), name), self._tracker.varies((args, kwargs))
            reads, answer = run.reads.setdefault(site, []), self._answers.get(site)
            if varies and answer is not None:
                result = answer if isinstance(answer, bool) else copy.copy(answer[len(reads)].value)
            reads.append(Read(copy.copy(result), varies))
        return result


class Eager:
    """Calls of the module in one mode. Each `runs` starts from the module as the user gave it."""

    def __init__(self, call: Call, *, training: bool) -> None:
        self.call, self.training = call, training
        self.state: set[str] = set()  # the names of the held tensors that count as varying

    def borrowed(self) -> Any:
        return borrowed(self.call.module, training=self.training, has_values=not self.call.meta)

    def runs(self, batches: Sequence[Sequence[Any]], answers: Answers | None = None, last: Any = Tracker) -> list[Run]:
        """One call after another. `answers` stand in for what Python's tests of tensors give, and `last` for the
        Tracker of the last call.
        """
        trackers = [*[Tracker] * (len(batches) - 1), last]
        with self.borrowed() as loan, self.call.running():
            return [self.run_in(loan, batch, answers or {}, tracker) for batch, tracker in zip(batches, trackers)]

    def run(self, answers: Answers | None = None, tracker: Any = Tracker) -> Run:
        return self.runs([self.call.examples()], answers, tracker)[0]

    def run_in(self, loan: Any, batch: Sequence[Any], answers: Answers, tracker: Any = Tracker) -> Run:
        """One call of the module, which is already borrowed."""
        module, run, tensors = self.call.module, Run(), [x.clone() for x in batch]
        before = dict(held_tensors(module))
        storages = {name: storage_of(x) for name, x in before.items() if x.layout == torch.strided}
        loan.written.clear()
        following = tracker(run, [*tensors, *(before[name] for name in self.state & before.keys())])
        attributes, generators = _attributes(module), _generators()
        with torch.no_grad(), loan, following, _Reader(following, answers):
            outputs = self.call(tensors)
        run.draws = generators != _generators()
        for name, values in _attributes(module).items():
            if _numbers(values) != _numbers(attributes.get(name, ())) or following.varies(values):
                run.remembered.append(name)
        run.outputs = {name: x if self.call.meta else x.detach().clone() for name, x in outputs.items()}
        run.storages = {name: storage_of(x) for name, x in outputs.items() if x.layout == torch.strided}
        parameters = dict(module.named_parameters())
        for name, x in (*parameters.items(), *module.named_buffers()):
            if name in before and x.layout == torch.strided:
                is_kept = storage_of(x) == storages.get(name)
                if not is_kept or storage_of(x) in loan.written or (name not in parameters and loan.has_changed(x)):
                    run.changed.add(name)
        return run


def _attributes(module: Any) -> dict[str, list[Any]]:
    parts = ((path, part) for path, part in module.named_modules() if not isinstance(part, torch.fx.GraphModule))
    return {
        f"{path}.{key}".lstrip("."): tree_flatten(value)[0]
        for path, part in parts
        for key, value in vars(part).items()
        if key not in _TORCHS_OWN
    }


def _numbers(values: Sequence[Any]) -> list[Any]:
    return [x for x in values if isinstance(x, (int, float))]


def _generators() -> tuple[Any, ...]:
    _, keys, *place = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), place


def same_outputs(a: Run, b: Run) -> bool:
    return a.outputs.keys() == b.outputs.keys() and all(map(same_values, a.outputs.values(), b.outputs.values()))
