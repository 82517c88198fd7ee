"""What a model's metadata tells PopART about replicas (builder_impl.cpp and ir.cpp). A key is `prefix/tensor`."""

from __future__ import annotations

from ipu.ir.graph import Module
from ipu.ir.weights import PerReplica

GROUP_TYPE, GROUP_SIZE, RETRIEVAL = "__comm_group_type", "__comm_group_size", "__variable_settings"
STREAM_MODE = "__replicated_stream_mode"
BROADCAST = 0  # ReplicatedStreamMode
_CONSECUTIVE, _ONE_PER_GROUP = 1, 0  # CommGroupType and VariableRetrievalMode


def variable_settings(name: str, group_type: int, group_size: int, retrieval: int) -> dict[str, str]:
    settings = {GROUP_TYPE: group_type, GROUP_SIZE: group_size, RETRIEVAL: retrieval}
    return {f"{prefix}/{name}": str(number) for prefix, number in settings.items()}


def stream_mode(name: str, mode: int) -> dict[str, str]:
    return {f"{STREAM_MODE}/{name}": str(mode)}


def of(module: Module) -> dict[str, str]:
    """Its own, and for each variable that differs between replicas, groups of one replica."""
    found = dict(module.metadata)
    for value in module.variables:
        if isinstance(value.weight, PerReplica):
            found.update(variable_settings(value.name, _CONSECUTIVE, 1, _ONE_PER_GROUP))
    return found


def restore_parts(module: Module) -> None:
    """Undo what writing a module does to a PerReplica weight."""
    for value in module.variables:
        if module.metadata.get(f"{GROUP_SIZE}/{value.name}") == "1":
            value.hold(PerReplica(value.weight))
    module.metadata = {key: text for key, text in module.metadata.items() if key.startswith(STREAM_MODE)}
