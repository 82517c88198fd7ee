"""What each of PopART's optimizers does to a weight (willow/src/patterns/*decompose.cpp).

An update has two halves. The first gives the tensor that PopART's norm clipping acts on, and the second uses it.
Arithmetic is in float32, and each result is stored in its tensor's own type. No array is changed in place.
"""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Dict, Mapping

import numpy as np

from ipu.engine.errors import require
from ipu.engine.overflow import Overflows
from ipu.sim.popart.optimizers import (
    SGD,
    Adam,
    AdamMode,
    AdaptiveMode,
    Optimizer,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)

Variables = Dict[str, np.ndarray]


def _mix(a: float, x: np.ndarray, b: float, y: np.ndarray) -> np.ndarray:
    """a * x + b * y, in as few passes as NumPy allows."""
    if not b:
        return x if a == 1 else a * x
    if b == 1:
        a, x, b, y = b, y, a, x
    result = b * y
    result += x if a == 1 else a * x
    return result


class Update:
    """One step for the weight `name`. Gradients arrive multiplied by `scale`."""

    def __init__(
        self, optimizer: Optimizer, name: str, variables: Variables, overflows: Overflows, scale: float
    ) -> None:
        self.overflows = overflows
        self.name, self.variables, self.scale, self.settings = name, variables, scale, optimizer.settings
        values = optimizer.values(name)
        self.h = SimpleNamespace(**{key: value for key, (value, _) in values.items()})
        self.mode, self.has_momentum = self.settings["mode"], values.get("momentum") != (0, True)
        self.l2 = self.h.weightDecay if self.settings.get("decay") == WeightDecayMode.L2Regularization else 0.0
        self.decay = self.h.weightDecay - self.l2

    def _id(self, slot: str) -> str:
        return f"{slot}___{self.name}" if slot else self.name

    def get(self, slot: str = "") -> np.ndarray:
        return self.variables[self._id(slot)].astype(np.float32, copy=False)

    def put(self, slot: str, value: np.ndarray) -> np.ndarray:
        name = self._id(slot)
        self.variables[name] = self.overflows.rounded(value, self.variables[name].dtype, f"the update of {name!r}")
        return self.get(slot)

    def _full(self, slot: str, value: float = 0.0) -> Variables:
        weight = self.variables[self.name]
        return {self._id(slot): np.full(weight.shape, value, self.settings[slot].value or weight.dtype)}

    def initial_state(self) -> Variables:
        raise NotImplementedError

    def begin(self, gradient: np.ndarray) -> np.ndarray:
        return _mix(1 / self.scale, gradient, self.l2, self.get())

    def finish(self, clipped: np.ndarray) -> None:
        raise NotImplementedError


class PlainSGD(Update):
    def initial_state(self) -> Variables:
        return {}

    def begin(self, gradient: np.ndarray) -> np.ndarray:
        return gradient

    def finish(self, clipped: np.ndarray) -> None:
        rate = self.h.learningRate * (1 - self.h.dampening)
        self.put("", _mix(1 - rate * self.decay, self.get(), -rate / self.scale, clipped))


class MomentumSGD(Update):
    """Combined keeps the next step's velocity, less its gradient, in Accl. Separate keeps the velocity in Accl1."""

    def initial_state(self) -> Variables:
        if self.mode == SGDAccumulatorAndMomentum.Separate:
            return self._full("Accl1")
        weight = self.variables[self.name]
        return {self._id("Accl"): np.asarray(self._gain * self.decay * weight, weight.dtype)}

    @property
    def _gain(self) -> float:
        return (1 - self.h.dampening) * self.h.velocityScaling

    def begin(self, gradient: np.ndarray) -> np.ndarray:
        h, gain = self.h, self._gain
        separate = self.mode == SGDAccumulatorAndMomentum.Separate
        if separate or h.nesterov:
            pull = _mix(gain / self.scale, gradient, gain * self.decay, self.get())
        if separate:
            velocity = self.put("Accl1", _mix(1, pull, h.momentum, self.get("Accl1")))
        else:
            velocity = self.put("Accl", _mix(1, self.get("Accl"), gain / self.scale, gradient))
        return _mix(1, pull, h.momentum, velocity) if h.nesterov else velocity

    def finish(self, clipped: np.ndarray) -> None:
        weight = self.put("", _mix(1, self.get(), -self.h.learningRate / self.h.velocityScaling, clipped))
        if self.mode == SGDAccumulatorAndMomentum.Combined:
            self.put("Accl", _mix(self.h.momentum, self.get("Accl"), self._gain * self.decay, weight))


class AdamUpdate(Update):
    @property
    def _corrects_bias(self) -> bool:
        return self.mode not in (AdamMode.AdamNoBias, AdamMode.LambNoBias)

    def initial_state(self) -> Variables:
        step = {self._id("Step"): np.zeros((), np.float32)} if self._corrects_bias else {}
        return {**self._full("Accl1"), **self._full("Accl2"), **step}

    def finish(self, clipped: np.ndarray) -> None:
        h, weight = self.h, self.get()
        step = float(self.put("Step", self.get("Step") + 1)) if self._corrects_bias else math.inf
        mean = self.put("Accl1", _mix(h.beta1, self.get("Accl1"), 1 - h.beta1, clipped))
        if self.mode == AdamMode.AdaMax:
            size, root = self.put("Accl2", np.maximum(h.beta2 * self.get("Accl2"), abs(clipped))), 1.0
        else:
            size = np.sqrt(self.put("Accl2", _mix(h.beta2, self.get("Accl2"), 1 - h.beta2, clipped * clipped)))
            root = math.sqrt(1 - h.beta2**step)
        # The bias corrections are moved out into one factor, which saves two passes.
        direction, factor, rate = mean / (size + h.eps * root), root / (1 - h.beta1**step), h.learningRate
        if self.mode in (AdamMode.Lamb, AdamMode.LambNoBias):
            reach = min(math.sqrt(_square_sum(weight)), h.maxWeightNorm)
            length = math.sqrt(_square_sum(_mix(factor, direction, self.decay, weight)))
            rate *= reach / length if reach and length else 1
        self.put("", _mix(1 - rate * self.decay, weight, -rate * factor, direction))


class AdaptiveUpdate(Update):
    def initial_state(self) -> Variables:
        second = self.mode in (AdaptiveMode.CenteredRMSProp, AdaptiveMode.AdaDelta)
        return {
            **self._full("Accl1", self.settings["tf"]),
            **(self._full("Accl2") if second else {}),
            **(self._full("Accl3") if self.has_momentum else {}),
        }

    def _average(self, slot: str, value: np.ndarray) -> np.ndarray:
        old, new = (1, 1) if self.mode == AdaptiveMode.AdaGrad else (self.h.alpha, 1 - self.h.alpha)
        return self.put(slot, _mix(old, self.get(slot), new, value))

    def finish(self, clipped: np.ndarray) -> None:
        h, tensorflow, square = self.h, self.settings["tf"], self._average("Accl1", clipped * clipped)
        if self.mode == AdaptiveMode.CenteredRMSProp:
            square = square - self._average("Accl2", clipped) ** 2
        if self.mode == AdaptiveMode.AdaDelta:
            direction = np.sqrt((self.get("Accl2") + h.eps) / (square + h.eps)) * clipped
            self._average("Accl2", direction * direction)
        else:
            direction = clipped / (np.sqrt(square + h.eps) if tensorflow else np.sqrt(square) + h.eps)
        rate = h.learningRate
        if self.has_momentum:
            inside, rate = (rate, 1) if tensorflow else (1, rate)
            direction = self.put("Accl3", _mix(h.momentum, self.get("Accl3"), inside, direction))
        self.put("", _mix(1 - rate * self.decay, self.get(), -rate, direction))


def kind_of(optimizer: Optimizer, name: str) -> type[Update]:
    if isinstance(optimizer, SGD):
        return PlainSGD if optimizer.values(name)["momentum"] == (0, True) else MomentumSGD
    return AdamUpdate if isinstance(optimizer, Adam) else AdaptiveUpdate


def update_for(
    optimizer: Optimizer, name: str, variables: Variables, overflows: Overflows, scale: float = 1.0
) -> Update:
    return kind_of(optimizer, name)(optimizer, name, variables, overflows, scale)


def _square_sum(x: np.ndarray) -> float:
    flat = x.reshape(-1)
    return float(np.einsum("i,i", flat, flat))  # np.dot would wake BLAS's threads, which then spin


def check_clipping(optimizer: Optimizer, weights: Mapping[str, object]) -> None:
    for group in optimizer.clip:
        require(group.weightIds or len(optimizer.clip) == 1, "clipAllWeights must be the only clip group")
        for name in group.weightIds:
            require(name in weights, f"The clip group names {name!r}, which is not a weight that is trained")


def apply(optimizer: Optimizer, variables: Variables, gradients: Variables, scale: float, overflows: Overflows) -> None:
    """Replace the entries of `variables` by their values after one step. `gradients` is used up."""
    groups = [(group.weightIds or list(gradients), group.maxNorm) for group in optimizer.clip]
    clipped = {name for names, _ in groups for name in names}
    groups += [([name], math.inf) for name in gradients if name not in clipped]
    with np.errstate(all="ignore"):
        for names, limit in groups:
            updates = [update_for(optimizer, name, variables, overflows, scale) for name in names if name in gradients]
            halves = [u.begin(gradients.pop(u.name).astype(np.float32, copy=False)) for u in updates]
            norm = math.sqrt(sum(map(_square_sum, halves))) if limit < math.inf else 0
            for update, half in zip(updates, halves):
                update.finish(half * (limit / norm) if norm > limit else half)
