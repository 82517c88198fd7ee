"""PoplarExecutor, which inferenceModel and trainingModel return: compiled by its first call, for those inputs."""

from __future__ import annotations

import copy
import inspect
import re
from contextlib import contextmanager
from typing import Any, Iterator
from weakref import WeakKeyDictionary

import torch

from ipu import errors
from ipu.compiler.importer.pytorch import import_torch
from ipu.engine.errors import NotSimulated
from ipu.sim.poptorch import optim
from ipu.sim.poptorch.enums import ConnectionType, MeanReductionStrategy, OutputMode
from ipu.sim.poptorch.errors import BadCall, Error, FailedAssertion, Unsupported, require
from ipu.sim.poptorch.options import Options
from ipu.sim.poptorch.program import Program
from ipu.sim.poptorch.strategies import ShardedExecution
from ipu.sim.poptorch.structures import mapped, rebuilt, require_same, tensors_in

# How often each module has been trained. An inference model of that same module follows it.
_steps: WeakKeyDictionary[torch.nn.Module, int] = WeakKeyDictionary()
# The user's module, for each inference model's copy of it.
_originals: WeakKeyDictionary[torch.nn.Module, torch.nn.Module] = WeakKeyDictionary()


@contextmanager
def _as_poptorch_error() -> Iterator[None]:
    try:
        yield
    except (Error, NotSimulated):
        raise
    except errors.Error as error:
        raise Error(str(error)) from error


class _Call(torch.nn.Module):  # type: ignore[misc]
    """A function as a module, or a module as one that takes only the tensors in `arguments`."""

    def __init__(self, function: Any, arguments: Any = None) -> None:
        super().__init__()
        self.function, self.arguments = function, arguments

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.arguments:
            args, kwargs = rebuilt(self.arguments, iter(args))
        return self.function(*args, **kwargs)


def _other_way(module: torch.nn.Module, arguments: Any) -> str:
    try:
        import_torch(_Call(module, arguments), tuple(tensors_in(arguments)))
    except Exception:  # whatever the reason, there is nothing to recommend
        return ""
    return " ipu.compile takes this model as it is, without PopTorch."


class PoplarExecutor:
    def __init__(self, model: Any, options: Options | None, training: bool, optimizer: Any = None) -> None:
        self.model: Any = model.model if isinstance(model, PoplarExecutor) else model
        require(callable(self.model), f"The model must be a torch.nn.Module or a function, not {model!r}")
        # As in PopTorch, the copy keeps the mode that the model has now, and shares its layers and weights.
        self._module = copy.copy(self.model) if isinstance(self.model, torch.nn.Module) else _Call(self.model)
        self._lineage = self._module
        if isinstance(self.model, torch.nn.Module):
            self._lineage = _originals.get(self.model, self.model)
            if not training:  # whose `model` is the copy, so that its own eval() counts until the first call
                self.model, _originals[self._module] = self._module, self._lineage
        options = Options() if options is None else options
        require(
            isinstance(options, Options),
            f"Invalid type: 'options' is of type {type(options)} (Expected poptorch.Options)",
        )
        require(
            training or options.Training.gradient_accumulation == 1,
            "You must set poptorch.Options().Training.gradientAccumulation to 1 or leave it as its default value (1) "
            "when running a poptorch.inferenceModel()."
            + " Use poptorch.Options().deviceIterations to process a sufficient number of batches each run for "
            "pipelined execution instead." * (not isinstance(options._execution_strategy, ShardedExecution)),
        )
        self._batches = options._take()
        self.options = options.clone()
        if options.defaultOutputMode():
            self.options.outputMode(OutputMode.Final if training else OutputMode.All)
        self.options._freeze()
        self._program: Program | None = None
        self._inputs: dict[str, Any] = {}
        self.training = training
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
        require(self._program, "Model has not been compiled or has been destroyed.")
        assert self._program
        return self._program

    def _bind(self, args: tuple, kwargs: dict[str, Any]) -> inspect.BoundArguments:
        """As in PopTorch, a default that is a tensor is an input like any other."""
        function = self._module.forward if inspect.isbuiltin(self.model) else getattr(self.model, "forward", self.model)
        try:
            bound = inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            problem = re.sub(r"missing a required argument: '(\w+)'", r"Mandatory parameter \1 missing", str(error))
            raise BadCall(f"The model was called wrongly: {problem}") from None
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
        with torch.inference_mode(False), _as_poptorch_error():
            example = mapped(self._micro_batch, (bound.args, bound.kwargs))
            try:
                self._program = Program(self._module, example, self.options, self._settings)
            except Unsupported as error:
                raise Unsupported(f"{error}{_other_way(self._module, example)}") from None
        self._inputs = mapped(lambda x: x.new_empty([]).expand(x.shape), dict(bound.arguments))
        self._attached = self.options.connection_type != ConnectionType.Never
        self._version = _steps.get(self._lineage, 0)
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.ipu_state_is_dirty = bool(self._optimizer.ipu_state)
            if self._attached and not self._optimizer.ipu_state_is_dirty:
                self._optimizer.read_state = self._program.optimizer_state

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        offline = self.options.connection_type == ConnectionType.Never
        require(not offline, "Trying to run a model on an offline device. Call compile() instead.", FailedAssertion)
        self.compile(*args, **kwargs)
        program, bound = self._compiled(), self._bind(args, kwargs)
        for name, given in bound.arguments.items():
            if bound.signature.parameters[name].kind == inspect.Parameter.VAR_POSITIONAL:
                more = len(self._inputs[name]) - len(given)
                require(
                    not more,
                    f"Number of positional arguments mismatch: expected {len(bound.args) + more} arguments but got "
                    f"{len(bound.args)}.",
                )
            if bound.signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD:
                for key in given.keys() & self._inputs[name].keys():
                    require_same(key, self._inputs[name][key], given[key])
            require_same(name, self._inputs[name], given)
        if not self._attached:
            self.attachToDevice()
        if self._optimizer is None and self._version != _steps.get(self._lineage, 0):
            self.copyWeightsToDevice()
        with _as_poptorch_error():
            self._restore_optimizer()
            outputs = iter(program.run(tensors_in(dict(bound.arguments), self._inputs)))
        if self._optimizer is not None:
            program.note_training()
            _steps[self._lineage] = _steps.get(self._lineage, 0) + 1
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.read_state = program.optimizer_state
        return rebuilt(program.result, outputs)

    def _restore_optimizer(self) -> None:
        optimizer = self._optimizer
        if isinstance(optimizer, optim.Optimizer) and optimizer.ipu_state_is_dirty:
            self._compiled().load_optimizer_state(optimizer.ipu_state)
            optimizer.ipu_state_is_dirty = False

    def setOptimizer(self, optimizer: Any) -> None:
        """Take the optimizer's values as they are now. A scheduler's step has no effect until this is called."""
        with _as_poptorch_error():
            self._settings = optim.Settings(optimizer, self.options.Training.scales_automatically)
            half = getattr(optimizer, "accum_type", None) == torch.float16
            if half and not self._program and not getattr(optimizer, "use_combined_accum", False):
                vars(self.options.Training)["meanAccumulationAndReplicationReductionStrategy"] = (
                    MeanReductionStrategy.Running
                )
            if self._program:
                self._program.set_optimizer(self._settings)
        if isinstance(self._optimizer, optim.Optimizer) and optimizer is not self._optimizer:
            self._optimizer.fetch_state()
        self._optimizer = optimizer

    def copyWeightsToHost(self) -> None:
        self._compiled().weights_to_host()

    def copyWeightsToDevice(self) -> None:
        self._compiled().stale.forget()
        self._compiled().weights_to_device()
        self._version = _steps.get(self._lineage, 0)

    def getTensorNames(self) -> list[str]:
        require(self._program, "Model must be compiled before calling getTensorNames", FailedAssertion)
        return self._compiled().tensor_names()

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        anchored = self._program.anchored if self._program else {}
        require(short_name in anchored, f"No tensor with name {short_name} found.", FailedAssertion)
        return anchored[short_name]

    def copyWeightsToHostIfNeeded(self) -> bool:
        return self._program is not None and self._program.stale.refresh()

    def copyNamedBuffersToDevice(self) -> None:
        program, names = self._compiled(), self.options._Popart.options.get("updatableNamedBuffers")
        require(names, "No named buffers marked as updatable via updatableNamedBuffers option")
        program.weights_to_device(names)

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
        require(self._attached, "Device is not attached")
        self.copyWeightsToHostIfNeeded()
        self._attached = False

    def attachToDevice(self) -> None:
        require(not self._attached, "Device is already attached")
        self.copyWeightsToDevice()
        self._attached = True

    def destroy(self) -> None:
        self.copyWeightsToHostIfNeeded()
        if isinstance(self._optimizer, optim.Optimizer):
            self._optimizer.fetch_state()
        self._program, self._attached = None, False


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    return PoplarExecutor(model, options, training=False)


def trainingModel(model: Any, options: Options | None = None, optimizer: Any = None) -> PoplarExecutor:
    return PoplarExecutor(model, options, training=True, optimizer=optimizer)
