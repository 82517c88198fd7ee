"""One model at many micro-batches. Importing takes seconds, so the shapes at two sizes give those at the others."""

from __future__ import annotations

import copy
import functools
import warnings
from dataclasses import replace
from typing import Any, Callable, Mapping, NamedTuple

from ipu.builder.graph import Graph
from ipu.compiler.bundle import Bundle, Subgraph
from ipu.compiler.compilation import prepare
from ipu.compiler.importer.inputs import Shapes, fed_inputs, open_batches
from ipu.compiler.importer.model import lower
from ipu.compiler.importer.pytorch import call_of, is_torch, lower_torch
from ipu.compiler.importer.reading import read_model
from ipu.compiler.losses import with_loss
from ipu.compiler.planning.plan import PlanError
from ipu.compiler.planning.settings import Settings
from ipu.compiler.planning.training import Training
from ipu.errors import Error, ShapeError
from ipu.ir.graph import Value

_SMALL, _LARGE = 2, 3  # not 1, which broadcasts


class Model(NamedTuple):
    """`make` takes a micro-batch, and whether an import is to be checked. `fixed` if it comes in only one size.

    `telling` may give a micro-batch that divides just those sizes that are proportional to it, which saves an import.
    """

    make: Callable[[int, bool], Graph | Bundle]
    fixed: int | None = None
    is_imported: bool = True
    telling: Callable[[], int | None] | None = None


def open_model(
    source: Any,
    example_inputs: Any,
    shapes: Shapes,
    constants: Mapping[str, Any],
    trains: bool,
    bounds: Mapping[str, int] | None = None,
) -> Model:
    """An input's first axis is the batch if it is as long as the first input's, or if an ONNX file leaves it open."""
    if isinstance(source, (Graph, Bundle)):
        if shapes or constants:
            raise ShapeError(f"The inputs of a {type(source).__name__} are fixed, so it takes no shapes or constants.")
        return Model(lambda batch, check: source, _rows(prepare(source)), False)
    if is_torch(source):
        call = call_of(source, example_inputs, constants, shapes, bounds)
        sizes = {name: tuple(x.shape) for name, x in call.inputs.items()}
        rows = next((shape[0] for shape in sizes.values() if shape), None)

        def call_at(batch: int) -> Any:
            return call.resized({name: (batch, *shape[1:]) for name, shape in sizes.items() if shape[:1] == (rows,)})

        def imported(batch: int, check: bool) -> Graph:
            return lower_torch(call_at(batch), check=check, trains=trains, only_training=trains and not check).require()

        from ipu.compiler.importer.pytorch.scaling import telling_batch

        return Model(imported, None if rows else 1, telling=lambda: telling_batch(call_at, trains))
    if callable(source):
        return Model(lambda batch, check: source(batch), None, False)
    original = read_model(source)
    inputs = [value for value in fed_inputs(original.proto.graph) if value.name not in constants]
    others = open_batches(inputs, shapes)

    def lowered(batch: int, check: bool) -> Graph:
        return lower(
            original, {**shapes, **{name: (batch, *rest) for name, rest in others.items()}}, constants, bounds=bounds
        ).require()

    return Model(lowered, None if others else _rows(prepare(lowered(1, False))))


def _rows(bundle: Bundle) -> int:
    inputs = bundle.subgraph(bundle.main).source.entries[bundle.main].inputs
    return next((value.info.shape[0] for value in inputs if value.info.shape), 1) or 1


class Batches:
    """`options` are for `prepare`."""

    def __init__(self, model: Model, training: Training | None, options: Mapping[str, Any]) -> None:
        self.model, self.fixed, self._training, self._options = model, model.fixed, training, options
        self._graph = functools.lru_cache(maxsize=2)(functools.partial(self.graph, check=False))
        self._prepared = functools.lru_cache(maxsize=4)(self._prepare)

    def graph(self, batch: int, *, check: bool) -> tuple[Graph | Bundle, Training | None]:
        """With how it trains, now that its loss has a name."""
        graph, training = self.model.make(batch, check), self._training
        if training and isinstance(graph, Graph) and (self.model.is_imported or not training.loss):
            graph = copy.copy(graph)  # the caller's keeps its outputs
            graph.subgraphs = dict(graph.subgraphs)
            training = with_loss(graph, training)
        return graph, training

    def _prepare(self, batch: int, precision: str) -> Subgraph:
        graph, training = self._graph(batch)
        options = {key: x for key, x in self._options.items() if precision == "float16" or key != "keep_float32"}
        # `ipus` and `settings` set aside those of a bundle.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* streams .* bytes")  # of a size that is only tried
            bundle = prepare(graph, precision=precision, training=training, ipus=1, settings=Settings(), **options)
        subgraph = bundle.subgraph(bundle.main)
        if subgraph.by_hand:
            raise PlanError(
                "The model's stages are set by hand, and tuning chooses them.",
                advice="Leave out bF.stage to have it tuned, or keep the stages and use `ipu plan`.",
            )
        return subgraph

    @functools.cached_property
    def _base(self) -> int:
        """The micro-batch whose shapes are scaled."""
        return (self.model.telling and self.model.telling()) or _SMALL

    @functools.cached_property
    def _slopes(self) -> dict[str, tuple[int, ...]] | None:
        """By how much each tensor's shape grows with a sample more. None if the graph itself changes."""
        base = self._base
        try:
            programs = [self._prepared(batch, "float32") for batch in ([_SMALL, _LARGE] if base == _SMALL else [base])]
        except Error:
            return None
        if base != _SMALL:
            graph = programs[0].source.graph
            slopes = {x.name: tuple(0 if n % base else n // base for n in x.info.shape) for x in graph.values()}
            return None if any(node.bodies for node in graph.nodes) else slopes
        small, large = (each.source.entries[name] for each in programs for name in each.signatures)
        if [(x.op, bool(x.bodies)) for x in small.nodes] != [(x.op, False) for x in large.nodes]:
            return None
        pairs = [*zip(small.inputs, large.inputs)]
        pairs += (
            pair
            for a, b in zip(small.nodes, large.nodes)
            for pair in zip((*a.inputs, *a.outputs), (*b.inputs, *b.outputs))
        )
        if any(len(a.info.shape) != len(b.info.shape) for a, b in pairs):
            return None
        return {a.name: tuple(n - m for m, n in zip(a.info.shape, b.info.shape)) for a, b in pairs}

    def at(self, batch: int, precision: str) -> Subgraph:
        """A copy that is good for estimates. It may not run, since its constants are those of another size."""
        slopes = None if self.fixed else self._slopes
        subgraph = self._prepared(batch if slopes is None else self._base, precision)
        module = subgraph.source.copy(subgraph.signatures)
        if slopes is not None:
            found: dict[Value, tuple[int, ...]] = {}
            for value in module.graph.values():  # one that float16 added has the shape of what it is made from
                like = (
                    found.get(x)
                    for x in (value.producer.inputs if value.producer else ())
                    if x.info.shape == value.info.shape
                )
                named = (slopes.get(name) for name in (value.name, value.name.rpartition("/")[0]))
                found[value] = next((x for x in (*named, *like) if x and len(x) == len(value.info.shape)), ())
            for value, slope in ((value, slope) for value, slope in found.items() if any(slope)):
                value.info = value.info._replace(
                    shape=tuple(n + (batch - self._base) * d for n, d in zip(value.info.shape, slope))
                )
        return Subgraph(module, subgraph.signatures, replace(subgraph.target, sketch=slopes is not None))
