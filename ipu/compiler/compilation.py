"""`ipu.compile`: from a graph, an ONNX model or a torch module to a Bundle."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Iterable, Mapping, Sequence

from ipu.builder.graph import Graph
from ipu.collector import uncollected
from ipu.compiler import entries, passes
from ipu.compiler.bundle import Bundle, Subgraph
from ipu.compiler.losses import with_loss
from ipu.compiler.modes import in_training
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.chips import DEFAULT_CHIP, Chip, find_chip
from ipu.compiler.planning.plan import PlanError
from ipu.compiler.planning.settings import Settings
from ipu.compiler.planning.stages import find_layers
from ipu.compiler.planning.training import Training
from ipu.compiler.samples import read_samples
from ipu.errors import CompileError


def compile(
    source: Any,
    fetches: Any = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ipus: int | str | None = None,
    precision: str = "float32",
    keep_float32: Sequence[str] = (),
    calibration: Iterable[Mapping[Any, Any]] | Mapping[Any, Any] | None = None,
    tolerance: float | None = None,
    chip: str | Chip | None = None,
    layers_per_ipu: Sequence[int] | None = None,
    training: Training | None = None,
    constants: Mapping[str, Any] | None = None,
    check: bool = True,
    settings: Settings | None = None,
    replicas: int = 1,
    bounded: bool = False,
    bounds: Mapping[str, int] | None = None,
) -> Bundle:
    """Make a model ready for PopART, split over IPUs. The source is not changed, and its weights are not copied.

    Args:
        source: a Graph, an ONNX path or ModelProto, a Bundle to plan again, or a torch model: a module, an
            ExportedProgram, a .pt2 file or "file.py:factory".
        fetches: for a Graph, the nested tensors of its "default" subgraph; for a torch module, example inputs.
        shapes: the shape of each input that an ONNX model leaves open, or of a torch module's float32 inputs.
        ipus: how many IPUs to split over, or "auto" for the fewest that fit. A model is refused if its tensors
            alone exceed them. With None nothing is refused, and the model keeps the stages that it has.
        precision: "float16" converts the model, keeping its inputs and outputs as they are.
        keep_float32: nodes that the conversion leaves alone, each a name, a scope or a pattern with `*`.
        calibration: feeds, one micro-batch each, on which the conversion measures ranges and errors.
        tolerance: the error that calibration allows, as a share of each output's largest value; 2e-2 by default.
        chip: "gc200", "bow" (the default) or "c600".
        layers_per_ipu: how many of the `bF.layer` blocks each IPU takes, instead of letting the planner choose.
        training: plan for the backward pass as well.
        constants: values for some of an imported model's inputs, which are then not fed.
        check: compare the import of a torch module with the module, and refuse a value that is shown to be wrong.
        settings: how PopART is to use memory. A Bundle keeps its own unless these are given.
        replicas: how many the plan is for. They share the host's links, and can shard an optimizer's state.
        bounded: accept shapes that depend on the data. A Session returns each result at its true size.
        bounds: the most items for some nodes or tensors, each a name, a scope or a pattern. It implies `bounded`.
    """
    if not isinstance(source, (Bundle, Graph)):
        from ipu.compiler.importer.model import bounds_of
        from ipu.compiler.importer.sources import lower_source

        options: Any = {"check": check, "trains": training is not None, "bounds": bounds_of(bounded, bounds)}
        source = lower_source(source, fetches, shapes, constants, **options).require()
        fetches = shapes = None
        training = with_loss(source, training) if training and not training.loss else training
    elif constants:
        raise CompileError(f"The inputs of a {type(source).__name__} are fixed; `constants` is for imported models.")
    elif bounds:
        raise CompileError(f"The shapes of a {type(source).__name__} are fixed; `bounds` is for imported models.")
    bundle = prepare(
        source,
        fetches,
        shapes=shapes,
        ipus=ipus,
        precision=precision,
        keep_float32=keep_float32,
        calibration=calibration,
        tolerance=tolerance,
        chip=chip,
        layers_per_ipu=layers_per_ipu,
        training=training,
        settings=settings,
        replicas=replicas,
    )
    for subgraph in bundle.subgraphs.values():
        stages, steps = len(subgraph.plan.stages), training and training.accumulation  # it is refused now, if at all
        if steps and steps < 2 * stages - 1:
            raise PlanError(
                f"PopART trains a pipeline of {stages} stages with an accumulation of {2 * stages - 1} or more, "
                f"not {steps}. Raise it, or use fewer IPUs."
            )
    return bundle


def prepare(
    source: Graph | Bundle,
    fetches: Any = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    chip: str | Chip | None = None,
    offered: Mapping[str, tuple[Any, Any]] | None = None,
    calibration: Any = None,
    settings: Settings | None = None,
    **options: Any,
) -> Bundle:
    """`compile` without an import, leaving each program until it is asked for. `options` are fields of a Target.

    Args:
        offered: the fetches and feeds of a graph's entry points, in place of its own.
    """
    if precision not in ("float32", "float16"):
        raise CompileError(f"precision must be 'float32' or 'float16', not {precision!r}")
    if shapes:
        raise CompileError(f"The shapes of a {type(source).__name__} are fixed; `shapes` is for ONNX models.")
    was, chip = (source.precision, chip or source.chip) if isinstance(source, Bundle) else ("float32", chip)
    target = Target(find_chip(chip or DEFAULT_CHIP), float16=precision == "float16" != was, **options)
    parts = (
        source.subgraph(source.main).target.tensor_parallel if isinstance(source, Bundle) else source.tensor_parallel
    )
    target = replace(target, settings=settings or _own_settings(source, target), tensor_parallel=parts or 1)
    if target.tensor_parallel > 1:
        target = _tensor_parallel(target, calibration is not None)
    _check_target(target)
    _check_calibration(target, calibration is not None)
    if isinstance(source, Bundle):
        if fetches is not None:
            raise CompileError("A bundle's fetches are fixed. Choose one of its subgraphs by name instead.")
        module = source.subgraph(source.main).source.copy(source.subgraphs)
        signatures = {name: subgraph.signatures[name] for name, subgraph in source.subgraphs.items()}
        target = replace(target, layers=source.layers, float32=dict(source.subgraph(source.main).target.float32))
    else:
        graph, training = in_training(source) if target.training else source, target.training
        offered = offered or entries.offered_by(graph, fetches, training is not None)
        with uncollected():
            module, signatures = entries.extract(graph, offered, [training.loss] if training else [])
        training = training and replace(training, frozen={*training.frozen, *graph.frozen})
        target = replace(target, layers=find_layers(graph.layers, graph.module.graph), training=training)
    unused = () if isinstance(source, Bundle) else (value.name for value in graph.module.graph.inputs)
    samples = {} if calibration is None else read_samples(calibration, module, signatures, unused)
    module, subgraphs = passes.run(passes.TO_SOURCE, module, replace(target, calibration=samples)), {}
    for name, signature in signatures.items():
        entries.warn_of_large_streams(module.entries[name])
        earlier = source.subgraphs[name] if isinstance(source, Bundle) else None
        keeps = target.ipus is None and target.layers_per_ipu is None
        subgraphs[name] = Subgraph(
            module, {name: signature}, _keeping(earlier, target) if earlier and keeps else target
        )
    hosted = {name: run for name, run in getattr(source, "host_subgraphs", {}).items() if name not in subgraphs}
    return Bundle(
        subgraphs, "float16" if was == "float16" else precision, target.chip.name.lower(), target.layers, hosted
    )


def _own_settings(source: Graph | Bundle, target: Target) -> Settings:
    """A bundle's, but for those that belong to its stages or to training."""
    own = source.subgraph(source.main).target.settings if isinstance(source, Bundle) else Settings()
    if own.listed and (target.ipus is not None or target.layers_per_ipu is not None):
        own = replace(own, memory_proportion=None)
    return own if target.training else replace(own, offload=False, shard=False)


def _keeping(subgraph: Subgraph, target: Target) -> Target:
    """The target that gives a subgraph the stages that it has. If they cut through a loop, only their number."""
    if subgraph.stages < 2:
        return target
    (name,), nodes = subgraph.signatures, subgraph.module.graph.nodes
    whole = {node.label for node in nodes if node.bodies}
    if not all(node.label in whole for node in subgraph.source.entries[name].nodes if node.bodies):
        return replace(target, ipus=subgraph.stages)
    places = {node.label: node.place for node in nodes}
    return replace(target, places=places, layers_per_ipu=subgraph.target.layers_per_ipu)


def _tensor_parallel(target: Target, calibrates: bool) -> Target:
    """Asking for the replicas that it has anyway changes nothing."""
    count, chip = target.tensor_parallel, target.chip
    opening = f"The model's weights are divided among {count} replicas by bF.per_replica"
    if target.training:
        raise CompileError(f"{opening}, and PopART has no gradient for the sum that joins them. Train it undivided.")
    if calibrates:
        raise CompileError(f"{opening}, and calibration runs only one. Name the nodes to keep with keep_float32.")
    if target.replicas not in (1, count):
        raise CompileError(f"{opening}, so it cannot run on {target.replicas!r}. Leave `replicas` out.")
    each = max(int(target.ipus) if isinstance(target.ipus, Integral) else 1, len(target.layers_per_ipu or ()))
    if each * count > chip.max_ipus:
        raise PlanError(f"{opening}. With {each} IPUs each, they exceed the {chip.max_ipus} that can work together.")
    return replace(target, replicas=1)


def _check_target(target: Target) -> None:
    ipus, counts, chip = target.ipus, target.layers_per_ipu, target.chip
    if ipus not in (None, "auto") and not (isinstance(ipus, Integral) and ipus >= 1):
        raise PlanError(f"ipus must be a positive number or 'auto', not {ipus!r}")
    if counts is not None and not (len(counts) and all(isinstance(n, Integral) and n >= 0 for n in counts)):
        raise PlanError(f"layers_per_ipu must list a number of layers for each IPU, not {counts!r}")
    if max(int(ipus) if isinstance(ipus, Integral) else 0, len(counts or ())) > chip.max_ipus:
        raise PlanError(f"One replica spans at most {chip.max_ipus} {chip.name} IPUs.")
    accumulation, settings = target.training.accumulation if target.training else None, target.settings
    for name, count in (("replicas", target.replicas), ("accumulation", 1 if accumulation is None else accumulation)):
        if not (isinstance(count, Integral) and int(count) >= 1):
            raise PlanError(f"{name} must be a positive number, not {count!r}")
    if not isinstance(settings, Settings):
        raise CompileError(f"settings must be an ipu.compiler.Settings, not a {type(settings).__name__}.")
    if (settings.offload or settings.shard) and (not target.training or target.trains_in_graph):
        raise CompileError("offload and shard move the state of PopART's own optimizers, so they need SGD or Adam.")
    if settings.offload and not chip.streaming_rate:
        raise CompileError(f"A {chip.name} has no memory off the chip, so it cannot offload. Try shard.")
    if target.keep_float32 and not target.float16:
        raise CompileError('keep_float32 applies while a float32 model is converted, with precision="float16".')


def _check_calibration(target: Target, has_data: bool) -> None:
    if has_data and not target.float16:
        raise CompileError('calibration applies while a float32 model is converted, with precision="float16".')
    if target.tolerance is not None and not has_data:
        raise CompileError("tolerance is the error that calibration allows, so give calibration data too.")
    if target.tolerance is not None and not (isinstance(target.tolerance, Real) and target.tolerance >= 0):
        raise CompileError(f"tolerance must be a number from 0 up, such as 0.02, not {target.tolerance!r}")
