"""PopART's optimizer classes: their values, and the checks made of them (willow/src/sgd.cpp and its neighbours)."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from typing import Any, ClassVar, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.builder.enums import Enum
from ipu.builder.opsets import POPART_TYPES
from ipu.engine.errors import NotSimulated, require


class DataType(Enum):
    UNDEFINED, FLOAT, FLOAT16, BOOL = None, "float32", "float16", "bool"
    INT8, INT16, INT32, INT64 = "int8", "int16", "int32", "int64"
    UINT8, UINT16, UINT32 = "uint8", "uint16", "uint32"

    def __index__(self) -> int:
        return next((number for number, name in POPART_TYPES.items() if name == self.value), 18)


class WeightDecayMode(Enum):
    Decay, L2Regularization = range(2)


class SGDAccumulatorAndMomentum(Enum):
    Combined, Separate = range(2)


class AdamMode(Enum):
    Adam, AdamNoBias, AdaMax, Lamb, LambNoBias = range(5)


class AdaptiveMode(Enum):
    AdaGrad, RMSProp, CenteredRMSProp, AdaDelta = range(4)


class OptimizerValue(NamedTuple):
    value: float = 0.0
    constant: bool = True

    def val(self) -> float:
        return self.value

    def isConst(self) -> bool:
        return self.constant


class OptimizerValueMap(NamedTuple):
    default: OptimizerValue

    def getDefault(self) -> OptimizerValue:
        return self.default


@dataclass
class ClipNormSettings:
    """Limits the joint norm of these weights' updates. No ids means all weights."""

    weightIds: list[str] = field(default_factory=list)
    maxNorm: float = 0.0

    @classmethod
    def clipWeights(cls, weightIds: Sequence[str], maxNorm: float) -> ClipNormSettings:
        return cls(list(weightIds), maxNorm)

    @classmethod
    def clipAllWeights(cls, maxNorm: float) -> ClipNormSettings:
        return cls([], maxNorm)


Values = Mapping[str, OptimizerValue]


def _parse(given: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, OptimizerValue]:
    """`given` under the names that `keys` maps to."""
    values = {}
    for key, pair in given.items():
        require(key in keys, f"Invalid key {key!r} for this optimizer. The keys are: {', '.join(keys)}")
        require(
            isinstance(pair, tuple) and len(pair) == 2,
            f"The optimizer's {key!r} must be a (value, isConst) tuple, not {pair!r}",
        )
        values[keys[key]] = OptimizerValue(float(np.float32(pair[0])), bool(pair[1]))
    return values


class Optimizer:
    _DEFAULTS: ClassVar[dict[str, float]]
    _POSITIVE = ("eps", "velocityScaling")

    def __init__(self, given: Mapping[str, Any], clip: Sequence[ClipNormSettings], **settings: Any) -> None:
        keys = {name if name == "nesterov" else f"default{name[0].upper()}{name[1:]}": name for name in self._DEFAULTS}
        defaults = {name: (value, True) for name, value in {**self._DEFAULTS, "lossScaling": 1}.items()}
        self._values = _parse(defaults, {name: name for name in defaults})
        self._values.update(_parse(given, {**keys, "lossScaling": "lossScaling"}))
        self._check(self._values)
        self._specific: dict[str, Values] = {}
        self.clip, self.settings = list(clip), settings

    def _check(self, values: Values) -> None:
        for name, (value, _) in values.items():
            require(value >= 0, f"Negative {name} ({value}) in {type(self).__name__}")
            require(value > 0 or name not in self._POSITIVE, f"Non-positive {name} in {type(self).__name__}")
        require(values["learningRate"] != (0, True), f"Constant, zero learning rate in {type(self).__name__}")

    def insertSpecific(self, id: str, values: Mapping[str, Any]) -> None:
        require(id not in self._specific, f"The optimizer already has specific values for {id!r}")
        merged = {**self._values, **_parse(values, {name: name for name in self._DEFAULTS})}
        self._check(merged)
        self._specific[id] = merged

    def getLossScalingVal(self) -> float:
        return self._values["lossScaling"].value

    def __getattr__(self, name: str) -> Any:
        """The accessors, such as learningRates() and beta1s()."""
        key = name if name == "nesterov" else name[:-1]
        if key not in self._DEFAULTS:
            raise NotSimulated(f"popart.{type(self).__name__}.{name} is not in the simulator")
        return lambda: OptimizerValueMap(self._values[key])

    def values(self, weight: str) -> Values:
        return self._specific.get(weight, self._values)

    def snapshot(self) -> Optimizer:
        """A session keeps a copy, so later calls of insertSpecific do not reach it."""
        twin = copy.copy(self)
        twin._specific = dict(self._specific)
        return twin

    def check_replacement(self, other: Optimizer) -> None:
        """Whatever the compiled program has built in must stay the same."""
        problem = "The new optimizer cannot replace the session's"
        require(self._DEFAULTS is other._DEFAULTS, f"{problem}: one is {type(other).__name__}")
        require((self.clip, self.settings) == (other.clip, other.settings), f"{problem}: their settings differ")
        require(self._specific.keys() == other._specific.keys(), f"{problem}: their specific tensors differ")
        for weight in ("", *self._specific):
            for name, old in self.values(weight).items():
                new = other.values(weight)[name]
                require(old.constant == new.constant, f"{problem}: {name} is constant in only one of them")
                require(not old.constant or old == new, f"{problem}: {name} is the constant {old.value}")


class SGD(Optimizer):
    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "momentum": 0,
        "dampening": 0,
        "velocityScaling": 1,
        "nesterov": 0,
    }

    def __init__(
        self,
        pyd: Mapping[str, Any],
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: SGDAccumulatorAndMomentum = SGDAccumulatorAndMomentum.Combined,
        accumType: DataType = DataType.UNDEFINED,
        accl1Type: DataType = DataType.UNDEFINED,
        debugContext: str = "sgd",
    ) -> None:
        super().__init__(pyd, clip_norm_settings, mode=accumulatorAndMomentum, Accum=accumType, Accl1=accl1Type)

    def _check(self, values: Values) -> None:
        super()._check(values)
        require(not (values["nesterov"].value and values["dampening"].value), "Nesterov momentum needs dampening 0")


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        values = {"defaultLearningRate": learning_rate, "defaultWeightDecay": weight_decay, "lossScaling": loss_scaling}
        super().__init__({key: (value, True) for key, value in values.items()}, clip_norm_settings)


class Adam(Optimizer):
    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10,
    }

    def __init__(
        self,
        values: Mapping[str, Any],
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
        debugContext: str = "adam",
    ) -> None:
        if scaled_optimizer_state:
            raise NotSimulated("Adam's scaled_optimizer_state is not simulated")
        values = {"defaultMaxWeightNorm" if key == "maxWeightNorm" else key: pair for key, pair in values.items()}
        types = {"Accum": accum_type, "Accl1": accl1_type, "Accl2": accl2_type}
        super().__init__(values, clip_norm_settings, mode=mode, decay=weight_decay_mode, **types)


class Adaptive(Optimizer):
    _DEFAULTS: ClassVar = {"learningRate": 0.01, "weightDecay": 0, "alpha": 0.99, "momentum": 0, "eps": 1e-6}

    def __init__(
        self,
        values: Mapping[str, Any],
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: DataType = DataType.UNDEFINED,
        accl1_type: DataType = DataType.FLOAT,
        accl2_type: DataType = DataType.FLOAT,
        accl3_type: DataType = DataType.UNDEFINED,
        rmsprop_tf_variant: bool = False,
        debugContext: str = "adaptive",
    ) -> None:
        rmsprop = mode in (AdaptiveMode.RMSProp, AdaptiveMode.CenteredRMSProp)
        require(rmsprop or not rmsprop_tf_variant, "rmsprop_tf_variant needs the mode RMSProp or CenteredRMSProp")
        types = {"Accum": accum_type, "Accl1": accl1_type, "Accl2": accl2_type, "Accl3": accl3_type}
        super().__init__(values, (), mode=mode, decay=weight_decay_mode, tf=rmsprop_tf_variant, **types)
