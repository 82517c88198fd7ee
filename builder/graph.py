"""The Graph that bF calls add to, and the scopes that name and place what they add."""

from __future__ import annotations

import functools
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, NamedTuple, TypeVar, cast

import numpy as np

from ipu.builder.builder import Builder
from ipu.errors import Error, ShapeError
from ipu.ir.extents import Extents
from ipu.ir.flat import Model
from ipu.ir.graph import IPU_NUMBER, PIPELINE_STAGE, Module

F = TypeVar("F", bound=Callable[..., Any])
Stream = Callable[[str, Iterable[Any]], Iterator[Any]]  # `Session.stream` of the subgraph with this name
HostSubgraph = Callable[[Mapping[str, Any], Stream], Any]

_open_graphs: ContextVar[tuple[Graph, ...]] = ContextVar("open_graphs", default=())
_inside_op: ContextVar[bool] = ContextVar("inside_op", default=False)


class Imported(NamedTuple):
    """The model that a graph began as.

    Attributes:
        outputs: the name of each one's tensor. Whatever computes one also has the effects of the graph's module.
        in_training: the same model as it runs in training if that differs, or why it cannot be trained.
        warning: on the graph of training mode, what a Session says when it trains it.
        extents: how the true shapes of its outputs are found, if they depend on the data.
    """

    outputs: Mapping[str, str] = {}
    in_training: Graph | Error | None = None
    warning: str = ""
    extents: Extents | None = None


class Graph:
    """A model under construction. Inside `with graph:`, this thread's bF calls add to it."""

    def __init__(self, model: Module | Model | None = None) -> None:
        self.builder = Builder(model)
        self.frozen: set[str] = set()  # variables that no optimizer may change
        self.infeeds: list[Any] = []  # the queues that fill some of the placeholders
        self.layers: list[str] = []  # the names given to `layer`, in order
        self.subgraphs: dict[str, tuple[Any, Any]] = {}  # name to (fetches, feeds)
        self.host_subgraphs: dict[str, HostSubgraph] = {}
        self.imported = Imported()
        self.tensor_parallel: int | None = None  # the replicas that share its weights, once an op has said

    @property
    def module(self) -> Module:
        return self.builder.module

    @property
    def model(self) -> Model:
        return Model(self.module)

    def __enter__(self) -> Graph:
        _open_graphs.set((*_open_graphs.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _open_graphs.set(_open_graphs.get()[:-1])

    def add_subgraph(self, name: str, fetches: Any, feeds: Any = None) -> None:
        """Offer a named way to run the model: nested tensors to fetch, and nested placeholders to feed."""
        if name in {*self.subgraphs, *self.host_subgraphs}:
            raise Error(f"add_subgraph: the graph already has a subgraph {name!r}")
        self.subgraphs[name] = (fetches, feeds)

    def add_host_subgraph(self, name: str, function: HostSubgraph) -> None:
        """Offer a way to run the model that starts on the host, for feeds that are not fixed arrays, such as text.

        `Session.run(feeds)` returns `function(feeds, stream)`, where `stream(subgraph, many_feeds)` runs another
        of the graph's subgraphs. Being Python, it is left out when a bundle is saved.
        """
        if name in {*self.subgraphs, *self.host_subgraphs}:
            raise Error(f"add_host_subgraph: the graph already has a subgraph {name!r}")
        self.host_subgraphs[name] = function

    def copy(self) -> Graph:
        """A graph with the same tensor names and weights, to which nodes can be added apart."""
        twin = Graph(self.module.copy())
        twin.frozen, twin.infeeds, twin.layers = set(self.frozen), list(self.infeeds), list(self.layers)
        twin.subgraphs, twin.host_subgraphs = dict(self.subgraphs), dict(self.host_subgraphs)
        twin.imported, twin.tensor_parallel = self.imported, self.tensor_parallel
        return twin


class HostOp:
    """Work that `Session.run` does on the calling thread instead of the device, such as an enqueue."""

    def run(self, feeds: Mapping[str, np.ndarray]) -> None:
        raise NotImplementedError


def current_graph() -> Graph:
    graphs = _open_graphs.get()
    if not graphs:
        raise Error("There is no graph to add to. Build inside `with bF.Graph() as graph:`, on the same thread.")
    return graphs[-1]


def name_scope(name: str) -> ContextManager[None]:
    """Put `name/` before the name of every tensor made in the block."""
    return current_graph().builder.nameScope(name)


def stage(index: int, ipu: int | None = None) -> ContextManager[None]:
    """Run the block's ops in pipeline stage `index`, on the IPU of that number unless `ipu` names another."""
    ipu = index if ipu is None else ipu
    if not all(isinstance(number, (int, np.integer)) and number >= 0 for number in (index, ipu)):
        raise ShapeError(f"stage: stages and IPUs count from 0; got stage {index!r} on IPU {ipu!r}")
    return current_graph().builder.settings({PIPELINE_STAGE: int(index), IPU_NUMBER: int(ipu)})


@contextmanager
def layer(name: str) -> Iterator[None]:
    """A name scope that also counts as one layer when a model is split by layers per IPU."""
    graph = current_graph()
    graph.layers.append(graph.builder.getNameScope(name))
    with name_scope(name):
        yield


def _graph_of(values: Any) -> Graph | None:
    for value in values:
        found = _graph_of(value[:1]) if isinstance(value, (list, tuple)) else getattr(value, "graph", None)
        if isinstance(found, Graph):
            return found
    return None


@contextmanager
def users_code() -> Iterator[None]:
    """Inside an op, run a function of the user's, whose own calls of ops are named in errors."""
    token = _inside_op.set(False)
    try:
        yield
    finally:
        _inside_op.reset(token)


def op(function: F) -> F:
    """Make a public op: it builds in its tensors' graph, takes `debugContext=`, and opens errors with its name."""

    @functools.wraps(function)
    def call(*args: Any, debugContext: str = "", **kwargs: Any) -> Any:
        if _inside_op.get() and not debugContext:
            return function(*args, **kwargs)
        with ExitStack() as stack:
            stack.enter_context(_graph_of((*args, *kwargs.values())) or current_graph())
            if debugContext:
                stack.enter_context(name_scope(debugContext))
            stack.callback(_inside_op.reset, _inside_op.set(True))
            try:
                return function(*args, **kwargs)
            except ShapeError as error:
                if not error.caller:
                    given = [value.info for value in (*args, *kwargs.values()) if hasattr(value, "info")]
                    error.name_caller(function.__name__, given)
                raise

    return cast(F, call)
