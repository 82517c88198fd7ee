"""A Bundle: the named subgraphs of a model, each ready for PopART."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Callable, Mapping, Sequence

import onnx

from ipu.builder.graph import HostSubgraph
from ipu.builder.ir import Model
from ipu.compiler.plan import Plan
from ipu.errors import Error
from ipu.files import PathLike


@dataclass(eq=False)
class Subgraph:
    """One way to run a model.

    Attributes:
        model: pruned and placed. Its outputs are the anchors.
        fetches: nested names of outputs, with None for a fetch that has no value.
        feeds: nested names of inputs. One that no fetch depends on is not among the model's inputs.
        copies: the tensors that placing added, each to the weight, constant or input that it stands for.
        by_hand: whether the stages came from `bF.stage`, so that planning again keeps them.
    """

    model: Model = field(repr=False)
    fetches: Any
    feeds: Any
    copies: Mapping[str, str] = field(repr=False)
    by_hand: bool
    make_plan: Callable[[], Plan] = field(repr=False)

    @cached_property
    def plan(self) -> Plan:
        return self.make_plan()

    @property
    def weight_copies(self) -> dict[str, str]:
        """The name of each variable that is a copy for another IPU, to the original's."""
        return {copy: name for copy, name in self.copies.items() if copy in self.model.variables}


@dataclass(eq=False)
class Bundle:
    """A compiled model, from `ipu.compile` or `ipu.load`."""

    subgraphs: Mapping[str, Subgraph]
    precision: str = "float32"
    chip: str = "bow"
    layers: Sequence[str] = field(default=(), repr=False)
    host_subgraphs: dict[str, HostSubgraph] = field(default_factory=dict, repr=False)  # not saved

    def subgraph(self, name: str = "default") -> Subgraph:
        if name not in self.subgraphs:
            raise Error(f"The model has no subgraph {name!r}. It has: {', '.join(map(repr, self.subgraphs))}.")
        return self.subgraphs[name]

    @property
    def main(self) -> str:
        """The subgraph that `onnx` and `plan` describe: "default", or the first if none has that name."""
        return "default" if "default" in self.subgraphs else next(iter(self.subgraphs))

    @property
    def onnx(self) -> onnx.ModelProto:
        """The model that PopART gets for the main subgraph."""
        return self.subgraphs[self.main].model.to_onnx()

    @property
    def plan(self) -> Plan:
        """The stages of the main subgraph, with their estimated time and memory."""
        return self.subgraphs[self.main].plan

    def save(self, folder: PathLike) -> None:
        """Write the bundle into `folder`. It replaces a bundle that is there, and no other file."""
        from ipu.compiler.storage import save

        if self.host_subgraphs:
            left_out = ", ".join(map(repr, self.host_subgraphs))
            warnings.warn(f"Host subgraphs are Python, so the saved bundle lacks {left_out}.", stacklevel=2)
        save(self, folder)
