"""poptorch.optim, and how it and torch.optim become PopART's optimizers. Their formulas are PopART's."""

from __future__ import annotations

import inspect
import math
import warnings
from typing import Any, Callable, ClassVar, Iterable, Mapping

import torch

from ipu.sim import popart
from ipu.sim.poptorch.errors import BadValue, FailedAssertion, Misused, require

__all__ = ["LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop"]

_TYPES = {torch.float32: popart.DataType.FLOAT, torch.float16: popart.DataType.FLOAT16}
_COMMON = {"loss_scaling": 1.0, "accum_type": torch.float32}
_MOMENTS = dict.fromkeys(["first_order_momentum_accum_type", "second_order_momentum_accum_type"], torch.float32)
_CLIPPED = {"max_grad_norm": math.inf}
# From the keys of a parameter group to PopART's.
_KEYS = {
    "lr": "learningRate",
    "weight_decay": "weightDecay",
    "velocity_scaling": "velocityScaling",
    "max_weight_norm": "maxWeightNorm",
    **{key: key for key in ("momentum", "dampening", "nesterov", "eps", "alpha", "beta1", "beta2")},
}


class VariableAttributes:
    """The values that may change once a model is compiled: at first, those that the optimizer was given."""

    def __init__(self, variable: Iterable[str], known: Iterable[str]) -> None:
        self._variable, self._known = set(variable), list(known)

    def _checked(self, attr: str) -> str:
        require(attr in self._known, f"Unknown attribute {attr}, allowed values: {self._known}", FailedAssertion)
        return attr

    def isConstant(self, attr: str) -> bool:
        return attr not in self._variable

    def markAsVariable(self, attr: str) -> None:
        self._variable.add(self._checked(attr))

    def markAsConstant(self, attr: str) -> None:
        self._variable.discard(self._checked(attr))


class Optimizer:
    """Adds PopTorch's own arguments to a torch optimizer, and the device's state to its `state_dict`."""

    extras: ClassVar[dict[str, Any]]
    defaults: dict[str, Any]
    param_groups: list[dict[str, Any]]
    read_state: Callable[[], dict[str, torch.Tensor]] | None = None  # set by each training step

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = {key: value for key, value in kwargs.items() if value is not None}
        given.update((key, x) for key, x in zip(inspect.signature(super().__init__).parameters, args) if x is not None)
        own = {key: given.get(key, default) for key, default in self.extras.items()}
        valid = all(value in _TYPES for key, value in own.items() if key.endswith("accum_type"))
        require(valid, "Accumulation types must be either torch.float32 or torch.float16", FailedAssertion)
        super().__init__(**{key: value for key, value in given.items() if key not in own})
        for key in own.keys() & _KEYS if own.get("use_combined_accum", True) else ():  # which a group may change
            for group in (self.defaults, *self.param_groups):
                group.setdefault(key, own[key])
        vars(self).update(own)
        self.variable_attrs = VariableAttributes(given, [*self.defaults, "loss_scaling"])
        self.ipu_state = {}
        self.ipu_state_is_dirty = False

    @property
    def ipu_state(self) -> dict[str, torch.Tensor]:
        self.fetch_state()
        return vars(self)["ipu_state"]

    @ipu_state.setter
    def ipu_state(self, state: dict[str, torch.Tensor]) -> None:
        vars(self).update(ipu_state=state, read_state=None)

    def fetch_state(self) -> None:
        if self.read_state:
            self.ipu_state = self.read_state()

    def __getstate__(self) -> dict[str, Any]:
        self.fetch_state()
        return {key: value for key, value in vars(self).items() if not callable(value)}

    def state_dict(self) -> dict[str, Any]:
        """The rates are in `param_groups`, so "ipu_param" has nothing to add."""
        state = dict(self.ipu_state) or None
        return {**torch.optim.Optimizer.state_dict(self), "ipu_state": state, "ipu_param": state and {}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        require("ipu_state" in state, "Only IPU optimizer states can be loaded onto the IPU.", Misused)
        torch.optim.Optimizer.load_state_dict(self, state)
        self.ipu_state, self.ipu_state_is_dirty = dict(state["ipu_state"] or {}), True


class SGD(Optimizer, torch.optim.SGD):  # type: ignore[misc]
    extras: ClassVar = {
        **_COMMON,
        **_CLIPPED,
        "velocity_scaling": 1.0,
        "use_combined_accum": False,
        "velocity_accum_type": torch.float32,
    }


class Adam(Optimizer, torch.optim.Adam):  # type: ignore[misc]
    extras: ClassVar = {**_COMMON, **_MOMENTS, **_CLIPPED}


class AdamW(Optimizer, torch.optim.AdamW):  # type: ignore[misc]
    extras: ClassVar = {**Adam.extras, "bias_correction": True}
    bias_correction: bool

    def step(self, closure: Any = None) -> Any:
        return super().step(closure) if self.bias_correction else _host_step(self, closure)


class RMSprop(Optimizer, torch.optim.RMSprop):  # type: ignore[misc]
    extras: ClassVar = {**_COMMON, **_MOMENTS, "use_tf_variant": False}


class LAMB(Optimizer, torch.optim.AdamW):  # type: ignore[misc]
    """It has AdamW's arguments and defaults."""

    bias_correction: bool
    extras: ClassVar = {**_COMMON, **_MOMENTS, "bias_correction": True, "max_weight_norm": 65500.0}

    def step(self, closure: Any = None) -> Any:
        return _host_step(self, closure)


def _host_step(optimizer: Any, closure: Any) -> Any:
    """AdamW's or LAMB's, outside a training model."""
    loss = closure() if closure else None
    for group in optimizer.param_groups:
        for weight in (weight for weight in group["params"] if weight.grad is not None):
            state, w, gradient = optimizer.state[weight], weight.detach(), weight.grad.detach()
            state["step"] = state.get("step", 0) + 1
            moments = []
            for key, beta, power in zip(("exp_avg", "exp_avg_sq"), group["betas"], (1, 2)):
                state[key] = beta * state.get(key, 0) + (1 - beta) * gradient**power
                moments.append(state[key] / (1 - beta ** state["step"] * optimizer.bias_correction))
            update = moments[0] / (moments[1].sqrt() + group["eps"]) + group["weight_decay"] * w
            if isinstance(optimizer, LAMB) and w.norm() and update.norm():
                update *= w.norm().clamp(max=group["max_weight_norm"]) / update.norm()
            w -= group["lr"] * update
    return loss


def _clipping(own: Mapping[str, Any]) -> list[popart.ClipNormSettings]:
    limit = own.get("max_grad_norm", math.inf)
    return [popart.ClipNormSettings.clipAllWeights(limit)] if limit != math.inf else []


def _types(own: Mapping[str, Any]) -> list[popart.DataType]:
    return [_TYPES[value] for key, value in own.items() if key.endswith("accum_type")]


def _sgd(values: dict[str, Any], own: Mapping[str, Any], optimizer: Any) -> popart.Optimizer:
    if own["use_combined_accum"]:
        return popart.SGD(values, _clipping(own))
    accum, velocity = _types(own)
    return popart.SGD(values, _clipping(own), popart.SGDAccumulatorAndMomentum.Separate, accum, velocity)


def _adam(values: dict[str, Any], own: Mapping[str, Any], optimizer: Any) -> popart.Optimizer:
    mode, corrected = popart.AdamMode.Adam, own.get("bias_correction", True)
    if isinstance(optimizer, LAMB):
        mode = popart.AdamMode.Lamb if corrected else popart.AdamMode.LambNoBias
    elif not corrected:
        mode = popart.AdamMode.AdamNoBias
    decoupled = isinstance(optimizer, torch.optim.AdamW) or optimizer.defaults.get("decoupled_weight_decay")
    decay = popart.WeightDecayMode.Decay if decoupled else popart.WeightDecayMode.L2Regularization
    accum, first, second = _types(own)
    return popart.Adam(values, mode, decay, accum, first, second, _clipping(own))


def _rmsprop(values: dict[str, Any], own: Mapping[str, Any], optimizer: Any) -> popart.Optimizer:
    mode = popart.AdaptiveMode.CenteredRMSProp if optimizer.defaults["centered"] else popart.AdaptiveMode.RMSProp
    accum, first, second = _types(own)
    decay, third = popart.WeightDecayMode.L2Regularization, popart.DataType.FLOAT
    return popart.Adaptive(values, mode, decay, accum, first, second, third, own["use_tf_variant"])


_KINDS: list[tuple[type, type[Optimizer], Callable[..., popart.Optimizer]]] = [
    (torch.optim.SGD, SGD, _sgd),
    (LAMB, LAMB, _adam),
    (torch.optim.AdamW, AdamW, _adam),
    (torch.optim.Adam, Adam, _adam),
    (torch.optim.RMSprop, RMSprop, _rmsprop),
]


def _is_constant(optimizer: Any, key: str, value: float) -> bool:
    """Of one of torch's own optimizers, PopTorch compiles in the values that are the usual ones."""
    key = "betas" if key.startswith("beta") else key
    if isinstance(optimizer, Optimizer):
        return optimizer.variable_attrs.isConstant(key)
    decay = 0.01 if isinstance(optimizer, torch.optim.AdamW) else 0
    usual = {"momentum": 0, "dampening": 0, "eps": 1e-8, "weight_decay": decay, "loss_scaling": 1}
    return key in ("betas", "alpha", "nesterov") or value == usual.get(key)


def _values(optimizer: Any, group: Mapping[str, Any]) -> dict[str, tuple[float, bool]]:
    require(not group.get("amsgrad"), "PopTorch has no amsgrad", BadValue)
    require(not group.get("maximize"), "PopTorch does not maximize. Negate the loss instead.", BadValue)
    flat = {**group, **dict(zip(("beta1", "beta2"), group.get("betas", ())))}
    return {
        _KEYS[key]: (float(value), key == "nesterov" or _is_constant(optimizer, key, value))
        for key, value in flat.items()
        if key in _KEYS
    }


class Settings:
    """An optimizer's values at one moment. With automatic loss scaling, it `scales_itself`."""

    def __init__(self, optimizer: Any, scales_itself: bool) -> None:
        found = [(ours, convert) for kind, ours, convert in _KINDS if isinstance(optimizer, kind)]
        name = type(optimizer).__name__
        require(found, f"PopTorch has SGD, Adam, AdamW, RMSprop and LAMB, not {name}", FailedAssertion)
        ours, convert = found[0]
        if type(optimizer).__module__.partition(".")[0] not in ("torch", "ipu"):
            warnings.warn(
                f"PopTorch does not run Python optimizer code, so {name} trains as {ours.__name__}", stacklevel=4
            )
        own = {key: getattr(optimizer, key, default) for key, default in ours.extras.items()}
        defaults = {
            key if key == "nesterov" else f"default{key[0].upper()}{key[1:]}": value
            for key, value in _values(optimizer, optimizer.defaults).items()
        }
        fixed = not scales_itself and _is_constant(optimizer, "loss_scaling", own["loss_scaling"])
        self._defaults = convert({**defaults, "lossScaling": (own["loss_scaling"], fixed)}, own, optimizer)
        self._groups = {
            id(weight): _values(optimizer, group) for group in optimizer.param_groups for weight in group["params"]
        }

    def for_weights(self, weights: Mapping[int, str]) -> popart.Optimizer:
        """`weights` gives PopART's tensor for the id of each trained parameter."""
        result = self._defaults.snapshot()
        for key, name in weights.items():
            if key in self._groups:
                result.insertSpecific(name, self._groups[key])
        strays = [name for key, name in weights.items() if key not in self._groups]
        if strays:
            warnings.warn(
                f"{len(strays)} parameters, such as {strays[0]!r}, are not in the optimizer. Unlike torch, PopTorch "
                "trains them with its defaults. To freeze them, set requires_grad to False.",
                stacklevel=2,
            )
        return result
