"""Optimizers and learning-rate schedules, for `ipu.Session(graph, fetches, loss=..., optimizer=...)`.

Each describes an update and holds no state, so one can serve many sessions.

A session's `optimizer_state()` has these slots for each weight: `momentum` for SGD with momentum; `m`, `v` and
`counter` for Adam; and `momentum`, `gain`, `lr_scale`, `gbar` and `counter` for EGDD.
"""

from __future__ import annotations

import bisect
import math
from numbers import Integral, Real
from typing import Any, Callable, Iterable, Mapping, Sequence, Union

from ipu.builder.ops import elementwise as F
from ipu.builder.ops import reductions
from ipu.builder.tensor import Tensor
from ipu.errors import Error
from ipu.ir.names import resolve

__all__ = ["EGDD", "SGD", "Accumulator", "Adam", "cosine", "piecewise"]

Schedule = Callable[[int], float]
Rate = Union[float, Schedule]

_RANGES: dict[str, Callable[[Any], bool]] = {
    "0 or more": lambda x: 0 <= x < math.inf,
    "above 0": lambda x: 0 < x < math.inf,
    "from 0 to 1": lambda x: 0 <= x <= 1,
    "from 0 to below 1": lambda x: 0 <= x < 1,
    "a whole number of 1 or more": lambda x: isinstance(x, Integral) and int(x) >= 1,
}


def _check(owner: str, wanted: str, **values: Any) -> None:
    for name, value in values.items():
        if not (isinstance(value, Real) and _RANGES[wanted](value)):
            raise Error(f"{owner}: {name} must be {wanted}, not {value!r}")


def cosine(peak: float, steps: int, *, warmup: int = 0, final: float = 0.0, overlap: bool = False) -> Schedule:
    """Rise evenly to `peak` over `warmup` steps, then fall along half a cosine to `final` at step `steps`.

    With `overlap`, the cosine starts at step 0, and the rise scales it.
    """
    _check("cosine", "0 or more", peak=peak, steps=steps, warmup=warmup, final=final)
    start = 0 if overlap else warmup

    def rate(step: int) -> float:
        if step < start:
            return peak * (step + 1) / warmup
        done = min((step - start) / max(steps - start, 1), 1)
        return (final + (peak - final) * (1 + math.cos(math.pi * done)) / 2) * _rise(step, warmup)

    return rate


def piecewise(rate: float, boundaries: Iterable[int], *, factor: float = 0.1, warmup: int = 0) -> Schedule:
    """`rate`, multiplied by `factor` from each of the steps in `boundaries` on, after an even rise over `warmup`."""
    _check("piecewise", "0 or more", rate=rate, factor=factor, warmup=warmup)
    drops = sorted(boundaries)
    return lambda step: rate * factor ** bisect.bisect_right(drops, step) * _rise(step, warmup)


def _rise(step: int, warmup: int) -> float:
    return min((step + 1) / max(warmup, 1), 1)


class Optimizer:
    slots: Sequence[str]  # the names of what it keeps for each weight

    def __init__(self, learning_rate: Rate, loss_scaling: float) -> None:
        self.learning_rate, self.loss_scaling = learning_rate, loss_scaling
        self._check("above 0", loss_scaling=loss_scaling)
        if not callable(learning_rate):
            self._check("0 or more", learning_rate=learning_rate)

    def _check(self, wanted: str, **values: Any) -> None:
        _check(type(self).__name__, wanted, **values)

    def rate(self, step: int) -> float:
        """The learning rate of update number `step`, counted from 0."""
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        self._check("0 or more", **{f"the learning rate at step {step}": rate})
        return float(rate)


class PopartOptimizer(Optimizer):
    """One that PopART has. Its arguments follow popart: python/popart/popart_core/popart.cpp."""

    prefixes: Mapping[str, str]  # each slot, to what PopART puts before the weight's name

    def __init__(
        self,
        learning_rate: Rate,
        loss_scaling: float,
        weight_decay: float,
        max_norm: float | None,
        no_decay: Iterable[str | Tensor],
    ) -> None:
        super().__init__(learning_rate, loss_scaling)
        self._check("0 or more", weight_decay=weight_decay)
        self._check("above 0", max_norm=1 if max_norm is None else max_norm)
        self.weight_decay, self.max_norm, self.slots = weight_decay, max_norm, list(self.prefixes)
        weights = [no_decay] if isinstance(no_decay, (str, Tensor)) else no_decay
        self.no_decay = sorted({weight.name if isinstance(weight, Tensor) else weight for weight in weights})

    def to_popart(
        self, popart: Any, rate: float, micro_batches: int, variables: Mapping[str, Sequence[str]] = {}
    ) -> Any:
        """PopART's optimizer, for gradients averaged over `micro_batches`. Only its learning rate may change.

        `variables` has the tensors that hold each weight: itself, or the parts that the compiler split it into.
        """
        optimizer = self._create(popart, rate, micro_batches)
        for name in (resolve(name, variables) for name in self.no_decay):
            for tensor in variables.get(name, [name]):
                optimizer.insertSpecific(tensor, {"weightDecay": (0.0, True)})
        return optimizer

    def _create(self, popart: Any, rate: float, micro_batches: int) -> Any:
        raise NotImplementedError

    def _values(self, rate: float, **constants: float) -> dict[str, tuple[float, bool]]:
        constants.update(defaultWeightDecay=self.weight_decay, lossScaling=self.loss_scaling)
        return {"defaultLearningRate": (rate, False), **{key: (float(x), True) for key, x in constants.items()}}

    def _clipping(self, popart: Any, scale: float = 1.0) -> list[Any]:
        return [] if self.max_norm is None else [popart.ClipNormSettings.clipAllWeights(self.max_norm * scale)]


class SGD(PopartOptimizer):
    """v = momentum * v + (1 - dampening) * (g + weight_decay * w), then w -= learning_rate * v.

    Args:
        learning_rate: a number, or a function of the step.
        nesterov: step along g + weight_decay * w + momentum * v instead of v.
        loss_scaling: gradients are computed this many times too large, which keeps small ones within float16.
        max_norm: a limit on the joint norm of all gradients or, with momentum, of all v as they are applied.
        no_decay: variables, or their names, that take no weight decay.
    """

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float = 0.0,
        *,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        loss_scaling: float = 1.0,
        max_norm: float | None = None,
        no_decay: Iterable[str | Tensor] = (),
    ) -> None:
        self._check("from 0 to 1", momentum=momentum, dampening=dampening)
        if nesterov and (dampening or not momentum):
            raise Error("SGD: nesterov needs a momentum above 0 and no dampening")
        self.momentum, self.dampening, self.nesterov = momentum, dampening, nesterov
        self.prefixes = {"momentum": "Accl1___"} if momentum else {}
        super().__init__(learning_rate, loss_scaling, weight_decay, max_norm, no_decay)

    def _create(self, popart: Any, rate: float, micro_batches: int) -> Any:
        return popart.SGD(
            self._values(rate, defaultMomentum=self.momentum, defaultDampening=self.dampening, nesterov=self.nesterov),
            # Without momentum PopART clips the sum of the scaled gradients (transforms/clipweightgradientsbynorm.cpp).
            self._clipping(popart, 1 if self.momentum else self.loss_scaling * micro_batches),
            # Separate, since a combined accumulator's contents depend on the number of replicas.
            accumulatorAndMomentum=popart.SGDAccumulatorAndMomentum.Separate,
            accl1Type=popart.DataType.FLOAT,
        )


class Adam(PopartOptimizer):
    """Adam, with the decoupled weight decay of AdamW. The other arguments are as for SGD.

    Args:
        max_norm: a limit on the joint norm of all gradients.
    """

    def __init__(
        self,
        learning_rate: Rate,
        beta1: float = 0.9,
        beta2: float = 0.999,
        *,
        epsilon: float = 1e-6,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        max_norm: float | None = None,
        no_decay: Iterable[str | Tensor] = (),
    ) -> None:
        self._check("from 0 to below 1", beta1=beta1, beta2=beta2)
        self._check("above 0", epsilon=epsilon)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.prefixes = {"m": "Accl1___", "v": "Accl2___", "counter": "Step___"}
        super().__init__(learning_rate, loss_scaling, weight_decay, max_norm, no_decay)

    def _create(self, popart: Any, rate: float, micro_batches: int) -> Any:
        values = self._values(rate, defaultBeta1=self.beta1, defaultBeta2=self.beta2, defaultEps=self.epsilon)
        return popart.Adam(values, clip_norm_settings=self._clipping(popart))


class EGDD(Optimizer):
    """Momentum with a gain for each element and a scale for each weight, both tuned by exponentiated gradient.

    The arguments are those of Lingvo's `egdd.EGDD`. PopART lacks it, so its update is built into the graph.
    """

    slots = ("momentum", "gain", "gbar", "lr_scale", "counter")

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float,
        beta: float = 0.9,
        gain_learning_rate: float = 0.01,
        scale_learning_rate: float = 0.001,
        initial_gain: float = 1.0,
        min_gain: float = 0.01,
        max_gain: float = 100.0,
        initial_scale: float = 1.0,
        min_scale: float = 0.1,
        max_scale: float = 10.0,
        use_directions: bool = True,
        use_signs: bool = True,
        *,
        loss_scaling: float = 1.0,
    ) -> None:
        super().__init__(learning_rate, loss_scaling)
        self._check("from 0 to 1", momentum=momentum)
        self._check("from 0 to below 1", beta=beta)
        self._check("0 or more", gain_learning_rate=gain_learning_rate, scale_learning_rate=scale_learning_rate)
        self._check("0 or more", initial_gain=initial_gain, min_gain=min_gain, max_gain=max_gain)
        self._check("0 or more", initial_scale=initial_scale, min_scale=min_scale, max_scale=max_scale)
        if min_gain > max_gain or min_scale > max_scale:
            raise Error("EGDD: min_gain and min_scale must not exceed max_gain and max_scale")
        self.momentum, self.beta, self.use_directions, self.use_signs = momentum, beta, use_directions, use_signs
        self.gain_learning_rate, self.scale_learning_rate = gain_learning_rate, scale_learning_rate
        self.initial_gain, self.min_gain, self.max_gain = initial_gain, min_gain, max_gain
        self.initial_scale, self.min_scale, self.max_scale = initial_scale, min_scale, max_scale

    def initial_slots(self, shape: Sequence[int]) -> dict[str, tuple[Sequence[int], float]]:
        """Each slot's shape, and the value that fills it."""
        starts = [(shape, 0), (shape, self.initial_gain), (shape, 0), ((), self.initial_scale), ((), 0)]
        return dict(zip(self.slots, starts))

    def update(self, gradient: Tensor, slots: Mapping[str, Tensor], rate: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """What to take from the weight, and each slot's next value. All are float32."""
        momentum, gain, gbar, scale, counter = (slots[name] for name in self.slots)
        if self.use_directions:
            agreement = reductions.sum(_unit(gradient) * _unit(momentum))
        else:
            agreement = reductions.sum(gradient * momentum)
        if self.use_signs:
            trend = F.sign(gradient) * F.sign(gbar)
        else:
            trend = gradient * gbar / (1 - self.beta ** F.maximum(counter, 1))
        scale = F.clip(scale * F.exp(self.scale_learning_rate * agreement), self.min_scale, self.max_scale)
        gain = F.clip(gain * F.exp(self.gain_learning_rate * trend), self.min_gain, self.max_gain)
        momentum = self.momentum * momentum + rate * gain * gradient
        gbar = self.beta * gbar + (1 - self.beta) * gradient
        return scale * momentum, dict(zip(self.slots, (momentum, gain, gbar, scale, counter + 1)))


def _unit(x: Tensor) -> Tensor:
    return x / (F.sqrt(reductions.sum(x * x)) + 1e-10)


class Accumulator:
    """Applies `optimizer` once for every `accum_steps` micro-batches of each replica, to their mean gradient."""

    def __init__(self, optimizer: Optimizer | Accumulator, accum_steps: int) -> None:
        _check("Accumulator", "a whole number of 1 or more", accum_steps=accum_steps)
        if not isinstance(optimizer, (Optimizer, Accumulator)):
            raise Error(f"The optimizer must be one of bF.optimizers, such as SGD(0.1), not {optimizer!r}")
        self.optimizer: Optimizer = optimizer.optimizer if isinstance(optimizer, Accumulator) else optimizer
        self.accum_steps: int = int(accum_steps) * getattr(optimizer, "accum_steps", 1)
