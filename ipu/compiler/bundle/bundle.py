"""A Bundle: the named subgraphs of a model, each ready for PopART."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field, replace
from typing import Mapping, Sequence

import onnx

from ipu.builder.graph import HostSubgraph
from ipu.compiler.bundle import storage
from ipu.compiler.bundle.subgraph import Subgraph
from ipu.compiler.planning.plan import Plan
from ipu.errors import Error
from ipu.files import PathLike
from ipu.ir.record import assignments


@dataclass(eq=False)
class Bundle:
    """A compiled model, from `ipu.compile` or `ipu.load`."""

    subgraphs: Mapping[str, Subgraph]
    precision: str = "float32"
    chip: str = "bow"
    layers: Sequence[str] = field(default=(), repr=False)
    host_subgraphs: dict[str, HostSubgraph] = field(default_factory=dict, repr=False)  # not saved
    merged: dict[tuple[str, ...], Subgraph] = field(default_factory=dict, repr=False)

    def subgraph(self, name: str | Sequence[str] = "default") -> Subgraph:
        """One subgraph or, for a list of names, the one program that runs them all over the same variables.

        That is compiled when it is first asked for, and is saved with the bundle from then on.
        """
        wanted = [name] if isinstance(name, str) else list(name)
        for each in wanted or [""]:
            if not isinstance(each, str) or each not in self.subgraphs:
                raise Error(f"The model has no subgraph {each!r}. It has: {', '.join(map(repr, self.subgraphs))}.")
        parts = {key: subgraph for key, subgraph in self.subgraphs.items() if key in wanted}
        first = next(iter(parts.values()))
        if len(parts) == 1:
            return first
        if tuple(parts) not in self.merged:
            target = replace(first.target, places={}, training=None)
            if target.ipus is None and target.layers_per_ipu is None and any(x.target.places for x in parts.values()):
                target = replace(target, ipus=max(part.stages for part in parts.values()))
            merged = Subgraph(first.source, {key: part.signatures[key] for key, part in parts.items()}, target)
            merged.program  # noqa: B018  (one that is refused is not kept)
            self.merged[tuple(parts)] = merged
        return self.merged[tuple(parts)]

    def sharing_state(self, names: Sequence[str]) -> list[str]:
        """These subgraphs, and all that must be in one program with them because a variable of theirs is assigned."""
        entries = {name: self.subgraphs[name].source.entries[name] for name in self.subgraphs}
        assigned = {variable for graph in entries.values() for variable in assignments(graph)}
        used = {name: assigned.intersection(graph.values()) if assigned else set() for name, graph in entries.items()}
        found = list(names)
        for name in found:
            found += [other for other in used if other not in found and used[other] & used.get(name, set())]
        return found

    @property
    def main(self) -> str:
        """The subgraph that `onnx` and `plan` describe: "default", or the first if none has that name."""
        return "default" if "default" in self.subgraphs else next(iter(self.subgraphs))

    @property
    def onnx(self) -> onnx.ModelProto:
        """The model that PopART gets for the main subgraph."""
        return self.subgraphs[self.main].onnx

    @property
    def plan(self) -> Plan:
        """The stages of the main subgraph, with their estimated time and memory."""
        return self.subgraphs[self.main].plan

    def save(self, folder: PathLike) -> None:
        """Write the bundle into `folder`. It replaces a bundle that is there, and no other file."""
        if self.host_subgraphs:
            left_out = ", ".join(map(repr, self.host_subgraphs))
            warnings.warn(f"Host subgraphs are Python, so the saved bundle lacks {left_out}.", stacklevel=2)
        contents = storage.Contents(self.subgraphs, list(self.merged.values()), self.precision, self.chip, self.layers)
        storage.save(contents, folder)


def load(folder: PathLike, *, trust_ops: bool = False) -> Bundle:
    """Read the bundle that `Bundle.save` or `ipu compile` wrote, checking every file against its checksum.

    Args:
        trust_ops: compile and load the C++ of the user's ops that the bundle carries. That runs code from the
            bundle with your rights, so without it such a bundle is refused.
    """
    subgraphs, merged, precision, chip, layers = storage.load(folder, trust_ops)
    return Bundle(subgraphs, precision, chip, layers, merged={tuple(each.signatures): each for each in merged})
