"""A tuned configuration as flags of ours, and as settings for PopTorch and optimum-graphcore."""

from __future__ import annotations

import json
import re
from typing import Any, Sequence

from ipu.builder.attributes import SERIAL_FACTOR
from ipu.compiler.planning.backward import is_checkpoint
from ipu.compiler.planning.stages import layer_of
from ipu.compiler.planning.training import OPTIMIZERS
from ipu.compiler.tuning.tuner import Tuned
from ipu.ir.names import PREFIX, module_path

_FILLS = 16  # micro-batches for each stage between two calls from the host, so that a pipeline is seldom filling
# A tensor at a time: PopTorch refuses a None, and takes a tuple of one tensor apart along the batch.
_CHECKPOINT_HOOK = """\
def checkpoint(module, inputs, y):
    if isinstance(y, tuple):
        return tuple(checkpoint(module, inputs, each) for each in y)
    return poptorch.recomputationCheckpoint(y) if torch.is_tensor(y) else y"""


def _listed(numbers: Sequence[Any]) -> str:
    return ",".join(map(str, numbers))


def flags(tuned: Tuned, *, with_shapes: bool = True) -> list[str]:
    """The words that make `ipu plan`, `ipu check` or `ipu compile` give the same plan."""
    best, subgraph = tuned.best, tuned.program
    inputs = [x for x in subgraph.source.graph.inputs if with_shapes]
    words = [word for x in inputs for word in ("--shape", f"{x.name}={_listed(x.info.shape)}")]
    words += ["--chip", tuned.plan.chip.lower(), "--precision", best.precision, "--ipus", str(best.ipus)]
    words += ["--layers-per-ipu", _listed(best.layers_per_ipu)] if best.layers_per_ipu else []
    words += ["--replicas", str(best.replicas), "--memory-proportion", _listed(_proportions(tuned))]
    words += ["--partials", best.settings.partials]
    if training := subgraph.target.training:
        names = {states: name for name, states in OPTIMIZERS.items()}
        words += ["--train", names[min(training.optimizer_states, 2)], "--accumulation", str(best.accumulation)]
        chosen = {"--recompute": best.recompute, "--offload": best.settings.offload, "--shard": best.settings.shard}
        words += [flag for flag, is_set in chosen.items() if is_set]
    return words


def _proportions(tuned: Tuned) -> list[float]:
    return [ipu.memory_proportion for ipu in tuned.plan.ipus]


def _submodule(scope: str) -> str:
    """The path of a node's or a layer's module."""
    path = module_path(scope)
    return path[len(PREFIX) :] if path.startswith(PREFIX) else path


def _stage_starts(tuned: Tuned) -> list[tuple[str, int]]:
    """For each stage but the first, the first module in it that no earlier stage has entered, and its IPU."""
    nodes, position, entered, starts = tuned.program.module.graph.nodes, 0, {""}, []
    for stage in tuned.plan.stages:
        paths = (
            re.sub(r"\.[A-Z][^.]*(\.[A-Z].*)?$", "", f".{_submodule(node.name)}")[1:]
            for node in nodes[position : position + stage.nodes]
            if not all(x.weight is not None for x in node.inputs)
        )
        scopes = [
            ".".join(parts[:n]) for parts in (path.split(".") for path in paths) for n in range(1, len(parts) + 1)
        ]
        new = (
            x
            for x, after in zip(scopes, [*scopes[1:], ""])
            if x not in entered and not re.fullmatch(re.escape(x) + r"\.\d+", after)
        )
        starts += [(next(new, ""), stage.ipu)] if position else []
        entered.update(scopes)
        position += stage.nodes
    return starts


def _checkpointed(tuned: Tuned) -> tuple[list[str], bool]:
    """The layers that hold a checkpoint, and whether there is just one at the end of each."""
    nodes, layers = tuned.program.module.graph.nodes, tuned.program.target.layers
    owners = [layer_of(node.name, layers) for node in nodes]
    marked = [index for index, node in enumerate(nodes) if is_checkpoint(node)]
    last = {owner: index for index, (owner, node) in enumerate(zip(owners, nodes)) if not is_checkpoint(node)}
    found = [owner for owner in dict.fromkeys(owners[index] for index in marked) if owner]
    return found, all(owners[index] is None or index > last[owners[index]] for index in marked)


def _notes(tuned: Tuned) -> list[str]:
    """What the estimate relies on that these settings cannot say."""
    nodes, notes = tuned.program.module.graph.nodes, []
    for node in (node for node in nodes if node.attrs.get(SERIAL_FACTOR, 1) > 1):
        notes.append(
            f"The estimate has {node.label!r} serialised over its output channels, by {node.attrs[SERIAL_FACTOR]}."
        )
    if not _checkpointed(tuned)[1]:
        notes.append("The estimate has checkpoints inside layers too, so expect a little more memory.")
    return notes[:6]


def poptorch(tuned: Tuned) -> str:
    """Python that sets up `options` and a torch module named `model`."""
    best, plan = tuned.best, tuned.plan
    shares = {f"IPU{ipu}": share for ipu, share in enumerate(_proportions(tuned))}
    lines = [
        f"micro_batch = {best.micro_batch}  # the batch_size of poptorch.DataLoader",
        "options = poptorch.Options()",
    ]
    lines += [
        f"options.replicationFactor({best.replicas})",
        f"options.setAvailableMemoryProportion({json.dumps(shares)})",
    ]
    lines.append(f"options.Precision.setPartialsType(torch.{best.settings.partials})")
    if plan.training:
        lines += [
            f"options.Training.gradientAccumulation({best.accumulation})",
            'options._Popart.set("decomposeGradSum", True)',
        ]
        if best.settings.offload or best.settings.shard:
            place = f".useOnChipStorage({not best.settings.offload}).useReplicatedTensorSharding({best.settings.shard})"
            lines += [
                f"state = poptorch.TensorLocationSettings(){place}",
                "options.TensorLocations.setOptimizerLocation(state)",
            ]
        if best.recompute:
            kind, number = ("Pipeline", 3) if best.ipus > 1 else ("RecomputeAll", 4)
            lines.append(f'options._Popart.set("autoRecomputation", {number})  # popart.RecomputationType.{kind}')
        if len(plan.stages) > best.ipus:
            lines.append('options._Popart.setPatterns({"TiedGather": True, "TiedGatherAccumulate": True})')
    else:
        lines.append(f"options.deviceIterations({_FILLS * len(plan.stages)})")
    if best.precision == "float16":
        lines.append("model = model.half()  # and give it float16 in place of float32 inputs")
    if best.ipus > 1:
        lines.append("options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))")
        lines.append("poptorch.BeginBlock(model, ipu_id=0)")
    for stage, (path, ipu) in enumerate(_stage_starts(tuned), 1):
        unnamed = f"# Open poptorch.Block(ipu_id={ipu}) in forward(), before {plan.stages[stage].first!r}."
        lines.append(f"poptorch.BeginBlock(model.get_submodule({json.dumps(path)}), ipu_id={ipu})" if path else unnamed)
    if layers := list(map(_submodule, _checkpointed(tuned)[0])):
        lines += [
            _CHECKPOINT_HOOK,
            f"for name in {json.dumps(layers)}:",
            "    model.get_submodule(name).register_forward_hook(checkpoint)",
        ]
    return "\n".join([*lines, *(f"# {note}" for note in _notes(tuned))])


def optimum(tuned: Tuned) -> dict[str, Any] | None:
    """The arguments of optimum-graphcore's IPUConfig. None if the split is not between layers."""
    best, plan = tuned.best, tuned.plan
    if best.ipus > 1 and not best.layers_per_ipu:
        return None
    prefix = "" if plan.training else "inference_"
    config: dict[str, Any] = {
        f"{prefix}ipus_per_replica": best.ipus,
        f"{prefix}layers_per_ipu": list(best.layers_per_ipu or [-1]),
        f"{prefix}replication_factor": best.replicas,
        f"{prefix}matmul_proportion": _proportions(tuned),
        "enable_half_partials": best.settings.partials == "float16",
    }
    if not plan.training:
        return {**config, "inference_device_iterations": _FILLS * len(plan.stages)}
    return {
        **config,
        "gradient_accumulation_steps": best.accumulation,
        "recompute_checkpoint_every_layer": best.recompute,
        "optimizer_state_offchip": best.settings.offload,
        "replicated_tensor_sharding": best.settings.shard,
    }
