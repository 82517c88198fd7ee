"""PopART's rules for placing ops on IPUs and in pipeline stages (ir.cpp, transforms/pipeline.cpp)."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Sequence

from ipu.builder.attributes import RECOMPUTE
from ipu.engine.errors import require
from ipu.ir.graph import IPU_NUMBER, PIPELINE_STAGE, Graph, Node, Value
from ipu.sim.popart.devices import DeviceInfo
from ipu.sim.popart.options import RecomputeType, SessionOptions, VirtualGraphMode


def ipus_per_replica(options: SessionOptions, device: DeviceInfo, replicas: int) -> int:
    ipus = device.numIpus
    require(ipus % replicas == 0, f"The device's {ipus} IPUs do not divide among {replicas} replicas")
    require(
        options.virtualGraphMode != VirtualGraphMode.Off or ipus == replicas,
        f"With virtualGraphMode Off, {replicas} replicas need exactly {replicas} IPUs, and the device has {ipus}",
    )
    return ipus // replicas


def _all_or_none(nodes: Sequence[Node], key: str, what: str) -> bool:
    lacking = [str(node) for node in nodes if key not in node.attrs]
    require(
        len(lacking) in (0, len(nodes)),
        f"Either every op has {what} or none has. These have none: {', '.join(lacking[:10])}",
    )
    return bool(nodes) and not lacking


def _assign_ipus(graph: Graph, options: SessionOptions, available: int) -> dict[Node, int]:
    mode, nodes = options.virtualGraphMode, graph.nodes
    if mode == VirtualGraphMode.Off:  # PopART forgets where ops were placed
        return dict.fromkeys(nodes, 0)
    if mode == VirtualGraphMode.ExecutionPhases:  # it places whatever ops are left, and no result depends on where
        return dict.fromkeys(nodes, 0)
    if _all_or_none(list(graph.walk()), IPU_NUMBER, "an IPU (virtualGraph)"):
        for node in graph.walk():
            number = node.attrs[IPU_NUMBER]
            require(0 <= number < available, f"{node} is on IPU {number}, but a replica has {available} IPUs")
        return {node: node.attrs[IPU_NUMBER] for node in nodes}
    require(mode != VirtualGraphMode.Manual or not nodes, "virtualGraphMode is Manual, but no op is placed on an IPU")
    # Auto. PopART balances by its own costs; any cut in running order gives the same results.
    parts = min(available, len(nodes))
    return {node: node.attrs.get(PIPELINE_STAGE, i * parts // len(nodes)) for i, node in enumerate(nodes)}


def _check_sharing(graph: Graph, weights: Sequence[Value], ipus: dict[Node, int]) -> None:
    """Inputs need no check: PopART streams one to the first IPU that uses it, and copies it on (interipucopy.cpp)."""
    users = defaultdict(set)
    for node in graph.nodes:
        for value in (value for each in node.walk() for value in each.inputs):
            users[value].add(ipus[node])
    for weight in weights:
        require(
            len(users[weight]) <= 1,
            f"In a pipeline the weight {weight.name!r} may feed only one IPU, not {sorted(users[weight])}. "
            "Put its users on one IPU, or give each its own copy.",
        )


def assign_stages(graph: Graph, weights: Sequence[Value], options: SessionOptions, available: int) -> dict[Node, int]:
    """Each node's pipeline stage, once neighbouring stages on one IPU are merged. All 0 without pipelining."""
    ipus = _assign_ipus(graph, options, available)
    if not options.enablePipelining:
        return dict.fromkeys(graph.nodes, 0)
    explicit = options.explicitPipeliningEnabled()  # which lifts some of the rules
    require(
        explicit or len(set(ipus.values())) > 1,
        "Pipelining needs ops on more than one IPU of a replica, and the virtualGraphMode Manual or Auto",
    )
    staged = _all_or_none(graph.nodes, PIPELINE_STAGE, "a pipeline stage")
    stages = {node: node.attrs[PIPELINE_STAGE] if staged else ipus[node] for node in graph.nodes}
    numbers = sorted(set(stages.values()))
    require(numbers == list(range(len(numbers))), f"Pipeline stages must run from 0 with no gap, unlike {numbers}")
    homes: dict[int, int] = {}
    made_in: dict[Value, int] = {}
    for node, stage in stages.items():
        home = homes.setdefault(stage, ipus[node])
        require(home == ipus[node], f"Stage {stage} is on IPU {home}, but its {node} is on IPU {ipus[node]}")
        require(
            explicit or node.attrs.get(RECOMPUTE) != RecomputeType.Recompute.value,
            f"{node} is marked Recompute, which a pipeline refuses. Use autoRecomputation and checkpointOutput.",
        )
        for value in node.reads:
            require(made_in.get(value, 0) <= stage, f"{node} in stage {stage} uses {value.name!r} from a later stage")
        made_in.update(dict.fromkeys(node.outputs, stage))
    if staged or options.virtualGraphMode == VirtualGraphMode.Manual:
        _check_sharing(graph, weights, ipus)
    merged = list(itertools.accumulate(int(homes[n] != homes[max(n - 1, 0)]) for n in numbers))
    return {node: merged[stage] for node, stage in stages.items()}


def check_depth(stages: int, options: SessionOptions, batches_per_step: int) -> None:
    """A step must be long enough to fill a pipeline of `stages`, counting backward ones."""
    name, depth = (
        ("accumulationFactor", options.accumulationFactor)
        if options.enableGradientAccumulation
        else ("batchesPerStep", batches_per_step)
    )
    require(
        not options.enablePipelining or depth >= stages,
        f"The pipeline has {stages} stages, so {name} must be at least {stages}, not {depth}",
    )
