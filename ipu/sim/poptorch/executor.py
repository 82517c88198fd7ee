"""PoplarExecutor, which inferenceModel and trainingModel return: compiled by its first call, for those inputs."""

from __future__ import annotations

import inspect
from contextlib import contextmanager
from typing import Any, Iterator
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_flatten, tree_map_only

from ipu import errors
from ipu.engine.errors import NotSimulated
from ipu.sim.poptorch import optim
from ipu.sim.poptorch.enums import ConnectionType, OutputMode
from ipu.sim.poptorch.errors import Error, FailedAssertion, require
from ipu.sim.poptorch.options import Options
from ipu.sim.poptorch.program import Program

# How often each module has been trained. An inference model of that same module follows it.
_steps: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()


@contextmanager
def _as_poptorch_error() -> Iterator[None]:
    try:
        yield
    except (Error, NotSimulated):
        raise
    except errors.Error as error:
        raise Error(str(error)) from error


def _describe(argument: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}", argument)


def _tensors(arguments: Any, first: Any) -> list[torch.Tensor]:
    """The tensors in nested arguments. Those in a dict come in the order that its keys had in the first call."""
    if isinstance(arguments, dict):
        return [tensor for key in first for tensor in _tensors(arguments[key], first[key])]
    if isinstance(arguments, (list, tuple)):
        return [tensor for pair in zip(arguments, first) for tensor in _tensors(*pair)]
    return [leaf for leaf in tree_flatten(arguments)[0] if isinstance(leaf, torch.Tensor)]


class PoplarExecutor:
    def __init__(self, model: Any, options: Options | None, training: bool, optimizer: Any = None) -> None:
        self.model: Any = model.model if isinstance(model, PoplarExecutor) else model
        require(isinstance(self.model, torch.nn.Module), f"The model must be a torch.nn.Module, not {model!r}")
        options = Options() if options is None else options
        require(isinstance(options, Options), f"The options must be poptorch.Options, not {type(options).__name__}")
        require(
            training or options.Training.gradient_accumulation == 1,
            "Training.gradientAccumulation must be 1 for an inferenceModel. Fill a pipeline with deviceIterations.",
        )
        self._batches = options._take()
        self.options = options.clone()
        if options.defaultOutputMode():
            self.options.outputMode(OutputMode.Final if training else OutputMode.All)
        self.options._freeze()
        self._program: Program | None = None
        self._inputs: dict[str, Any] = {}
        self._attached, self._version, self._optimizer = False, 0, None
        self._settings: optim.Settings | None = None
        if training:
            self.setOptimizer(optimizer or optim.SGD(self.model.parameters(), lr=0.01))

    def __getattr__(self, name: str) -> Any:
        if name != "model" and hasattr(self.model, name):
            return getattr(self.model, name)
        raise NotSimulated(f"{name!r} is not in the model, nor in the simulator's poptorch.PoplarExecutor")

    def __repr__(self) -> str:
        return repr(self.model)

    def _compiled(self) -> Program:
        require(self._program, "The model has not been compiled, or has been destroyed")
        assert self._program
        return self._program

    def _bind(self, args: tuple, kwargs: dict[str, Any]) -> inspect.BoundArguments:
        """As in PopTorch, a default that is a tensor is an input like any other."""
        bound = inspect.signature(self.model.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound

    def _micro_batch(self, tensor: torch.Tensor) -> torch.Tensor:
        rows, options = len(tensor) if tensor.dim() else 1, self.options
        require(
            rows % self._batches == 0,
            f"Invalid batch dimension: an input of shape {list(tensor.shape)} has {rows} rows, which is not a multiple "
            f"of deviceIterations x replicationFactor x gradientAccumulation = {options.device_iterations} x "
            f"{options.replication_factor} x {options.Training.gradient_accumulation} = {self._batches}",
            FailedAssertion,
        )
        return tensor[: rows // self._batches] if tensor.dim() else tensor

    def compile(self, *args: Any, **kwargs: Any) -> None:
        if self._program:
            return
        bound = self._bind(args, kwargs)
        example = tree_map_only(torch.Tensor, self._micro_batch, (bound.args, bound.kwargs))
        with _as_poptorch_error():
            self._program = Program(self.model, example, self.options, self._settings)
        self._inputs = _describe(dict(bound.arguments))
        self._attached = self.options.connection_type != ConnectionType.Never
        self._version = _steps.get(self.model, 0)
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.ipu_state_is_dirty = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        offline = self.options.connection_type == ConnectionType.Never
        require(not offline, "An offline target cannot run a model. Call compile() instead.", FailedAssertion)
        self.compile(*args, **kwargs)
        program, bound = self._compiled(), self._bind(args, kwargs)
        given = _describe(dict(bound.arguments))
        for (name, old), new in zip(self._inputs.items(), given.values()):
            require(old == new, f"Input mismatch for {name}: the model was compiled for {old}, and is given {new}")
        if not self._attached:
            self.attachToDevice()
        if self._optimizer is None and self._version != _steps.get(self.model, 0):
            self.copyWeightsToDevice()
        with _as_poptorch_error():
            self._restore_optimizer()
            outputs = iter(program.run(_tensors(dict(bound.arguments), self._inputs)))
        if self._optimizer is not None:
            program.weights_to_host(program.changing)
            _steps[self.model] = _steps.get(self.model, 0) + 1
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.ipu_state = program.optimizer_state()
        return tree_map_only(torch.Tensor, lambda _: next(outputs), program.result)

    def _restore_optimizer(self) -> None:
        optimizer = self._optimizer
        if isinstance(optimizer, optim.Optimizer) and optimizer.ipu_state_is_dirty:
            self._compiled().load_optimizer_state(optimizer.ipu_state)
            optimizer.ipu_state_is_dirty = False

    def setOptimizer(self, optimizer: Any) -> None:
        """Take the optimizer's values as they are now. A scheduler's step has no effect until this is called."""
        with _as_poptorch_error():
            self._settings = optim.Settings(optimizer)
            if self._program:
                self._program.set_optimizer(self._settings)
        self._optimizer = optimizer

    def copyWeightsToHost(self) -> None:
        self._compiled().weights_to_host()

    def copyWeightsToDevice(self) -> None:
        self._compiled().weights_to_device()
        self._version = _steps.get(self.model, 0)

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> Any:
        outcome = self.model.load_state_dict(state_dict, strict)
        if self._attached:
            self.copyWeightsToDevice()
        return outcome

    def isCompiled(self) -> bool:
        return self._program is not None

    def isAttachedToDevice(self) -> bool:
        return self._attached

    def detachFromDevice(self) -> None:
        self._compiled()
        require(self._attached, "The device is not attached")
        self._attached = False

    def attachToDevice(self) -> None:
        require(not self._attached, "The device is already attached")
        self.copyWeightsToDevice()
        self._attached = True

    def destroy(self) -> None:
        self._program, self._attached = None, False


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    return PoplarExecutor(model, options, training=False)


def trainingModel(model: Any, options: Options | None = None, optimizer: Any = None) -> PoplarExecutor:
    return PoplarExecutor(model, options, training=True, optimizer=optimizer)
