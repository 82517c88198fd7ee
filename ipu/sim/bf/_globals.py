"""The one builder of the process, its session options, and the other settings that all ops share."""

from __future__ import annotations

import copy
import time
from typing import Any, Callable, Mapping, Sequence

from ipu.engine.errors import require
from ipu.sim import popart

_OPSETS = {"ai.onnx": 11, "ai.graphcore": 1}
GLOBAL_V: dict[str, Any] = {
    "builder": popart.Builder(opsets=_OPSETS),
    "options": popart.SessionOptions(),
    "seed": int(time.time()),
    "deviceType": "ipu",
    "deviceIterations": 1,
    "AnchorReturnType": "FINAL",
    "global_initializer": {},
    **dict.fromkeys(["safe_mode", "training", "load_strict"], False),
    **dict.fromkeys(["weight_fp16", "available_memory_proportion"]),
    **{key: [] for key in ("exclude_weights", "all_weights", "all_trainable_weights", "all_tensors_info")},
}
_ENUM_OPTIONS: dict[str, tuple[str, Any]] = {
    "VirtualGraphMode": ("virtualGraphMode", popart.VirtualGraphMode),
    "RecomputationType": ("autoRecomputation", popart.RecomputationType),
    "accumulationAndReplicationReductionType": ("accumulationAndReplicationReductionType", popart.ReductionType),
}


def _getter(key: str) -> Callable[[], Any]:
    return lambda: GLOBAL_V[key]


def _switch(key: str, on: bool) -> Callable[[], None]:
    return lambda: GLOBAL_V.update({key: on})


get_builder, get_options, get_seed = _getter("builder"), _getter("options"), _getter("seed")
get_device_type, get_batch_size = _getter("deviceType"), _getter("deviceIterations")
get_weight_fp16, get_memory_proportion = _getter("weight_fp16"), _getter("available_memory_proportion")
get_global_initializer, get_exclude_weights = _getter("global_initializer"), _getter("exclude_weights")
get_all_tensors_info = _getter("all_tensors_info")
safe_mode, safe_mode_on, safe_mode_off = _getter("safe_mode"), _switch("safe_mode", True), _switch("safe_mode", False)
train_mode, train_mode_on = _getter("training"), _switch("training", True)
load_strict, set_load_strict = _getter("load_strict"), _switch("load_strict", True)


def set_builder(builder: popart.Builder) -> None:
    GLOBAL_V["builder"] = builder


def load_model(modelPath: str) -> None:
    set_builder(popart.Builder(modelPath, _OPSETS))


def set_seed(seed: int) -> None:
    GLOBAL_V["seed"] = seed


def set_batch(N: int) -> None:
    GLOBAL_V["deviceIterations"] = N


def set_device(deviceType: str) -> None:
    require(deviceType in ("cpu", "ipu"), f"set_device takes 'cpu' or 'ipu', not {deviceType!r}")
    GLOBAL_V["deviceType"] = deviceType


def set_weight_fp16(_state: bool | None) -> None:
    GLOBAL_V["weight_fp16"] = _state


def set_memory_proportion(proportion: float | None) -> None:
    GLOBAL_V["available_memory_proportion"] = proportion


def set_exclude_weights(exclude_weights: str | Sequence[str]) -> None:
    GLOBAL_V["exclude_weights"] = [exclude_weights] if isinstance(exclude_weights, str) else list(exclude_weights)


def enable_global_initializer(global_initializer: Mapping[str, Any]) -> None:
    """Weights that are made later take their values from here, by name."""
    GLOBAL_V["global_initializer"] = copy.deepcopy(global_initializer)


def get_all_trainable_weights() -> list[Any]:
    return list(GLOBAL_V["all_trainable_weights"])


def get_ai_onnx_version() -> int:
    return get_builder().aiOnnx.version


def get_anchor_return_type() -> popart.AnchorReturnType:
    return popart.AnchorReturnType(GLOBAL_V["AnchorReturnType"])


def get_replication_factor() -> int:
    return get_options().replicatedGraphCount


def set_options(options: Mapping[str, Any], training: bool = True) -> None:
    """From the sections COMMON, and then TRAIN or EVAL. Each has session options, and some more under CFGS."""
    target = get_options()
    for section in (options["COMMON"], options["TRAIN" if training else "EVAL"]):
        named = section["CFGS"]
        for key in named.keys() & _ENUM_OPTIONS.keys():
            setattr(target, _ENUM_OPTIONS[key][0], _ENUM_OPTIONS[key][1][named[key]])
        if "convolutionOptions" in named:
            target.convolutionOptions = dict(named["convolutionOptions"])
        if named.get("replication_factor", 1) > 1:
            target.enableReplicatedGraphs, target.replicatedGraphCount = True, named["replication_factor"]
        for key in section.keys() - {"CFGS", "device_iterations"}:  # the example's scripts read that one themselves
            setattr(target, key, copy.deepcopy(section[key]))
