"""Saving a Bundle as a folder, and loading one. Loading infers and plans nothing, so it reads what was written."""

from __future__ import annotations

import itertools
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import ipu
from ipu import custom_ops
from ipu.compiler.bundle import manifest, version1
from ipu.compiler.bundle.graphs import Read, Write, read_module, read_signature, write_module
from ipu.compiler.bundle.manifest import BundleError
from ipu.compiler.bundle.subgraph import INLINE_BYTES, Program, Subgraph
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.chips import CHIPS
from ipu.compiler.planning.execution import Execution
from ipu.compiler.planning.plan import Plan
from ipu.compiler.planning.settings import Settings
from ipu.compiler.planning.training import Training
from ipu.errors import CompileError
from ipu.files import PathLike, atomic_path, naming_failures
from ipu.ir.graph import Module, Value
from ipu.ir.record import record_of
from ipu.ir.weight_files import WeightsFile
from ipu.ir.weights import InFile, Part, Weight
from ipu.outputs import own_folder

WEIGHTS_FILE = "weights.bin"
_ALIGNMENT = 64


class Contents(NamedTuple):
    subgraphs: Mapping[str, Subgraph]
    merged: Sequence[Subgraph]
    precision: str
    chip: str
    layers: Sequence[str]

    @property
    def programs(self) -> list[Subgraph]:
        return [*self.subgraphs.values(), *self.merged]

    def stores(self, program: Subgraph) -> bool:
        """A subgraph that has been compiled only with others is left at that. Alone, it may not even fit."""
        return program.is_compiled or not any(program.signatures.keys() <= x.signatures.keys() for x in self.merged)


def _stem(index: int) -> str:
    return f"model-{index}" if index else "model"


def model_file(index: int) -> str:
    return f"{_stem(index)}.onnx"


def save(bundle: Contents, folder: PathLike) -> None:
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise BundleError(f"{folder} is a file, and a bundle is a folder. Choose another name.")
    with own_folder(folder, ["ops"], again=True):
        _save(bundle, folder)


def _save(bundle: Contents, folder: Path) -> None:
    """Every file is written in full before any takes its name, and the manifest takes its name last."""
    older = _older_files(folder)
    files: dict[str, Any] = {}
    with ExitStack() as renames:
        pending = renames.enter_context(atomic_path(folder / manifest.NAME))

        def claim(name: str) -> Path:
            path = manifest.inside(folder, name)
            if path.exists() and name not in older:
                raise BundleError(f"{path} is not part of a bundle, and would be overwritten. Choose another folder.")
            return renames.enter_context(atomic_path(path))

        def write(name: str, content: bytes) -> str:
            with naming_failures(folder / name):
                claim(name).write_bytes(content)
            files[name] = manifest.describe(content)
            return name

        sources = {name: each.source.copy([name]) for name, each in bundle.subgraphs.items()}
        stored = {index: each for index, each in enumerate(bundle.programs) if bundle.stores(each)}
        places, partial = _lay_out([*(x.module for x in stored.values()), *sources.values()]), claim(WEIGHTS_FILE)
        records: list[dict[str, Any]] = [{} for _ in bundle.programs]
        for index, each in stored.items():
            records[index] = _save_program(each, _stem(index), places, write)
        for index, (name, subgraph) in enumerate(bundle.subgraphs.items()):
            *signature, extents = subgraph.signatures[name]
            source = write_module(sources[name], f"{_stem(index)}.source", places, write)
            records[index].update(
                zip(("fetches", "feeds"), map(manifest.encode_tree, signature)), name=name, source=source
            )
            records[index].update({"extents": extents.to_json()} if extents else {})
        with naming_failures(folder / WEIGHTS_FILE), partial.open("wb") as file:
            files[WEIGHTS_FILE] = manifest.describe(_written(places, file))
        target = bundle.programs[0].target
        ipus, counts, training = target.ipus, target.layers_per_ipu, target.training
        fields = {
            # The lowest that can say what it holds, so that earlier releases open all that they can run.
            "version": 2 if target.tensor_parallel == 1 and len(stored) == len(records) else 3,
            "producer": f"ipu-deploy {ipu.__version__}",
            "precision": bundle.precision,
            "chip": bundle.chip,
            "layers": list(bundle.layers),
            "ipus": ipus if ipus in (None, "auto") else int(ipus),
            "layers_per_ipu": counts and list(map(int, counts)),
            "settings": asdict(target.settings),
            "replicas": target.replicas,
            "tensor_parallel": target.tensor_parallel,
            "training": training and {**asdict(training), "frozen": sorted(training.frozen)},
            "subgraphs": records[: len(sources)],
            "merged": records[len(sources) :],
            "custom_ops": _save_ops(bundle, write),
            "files": files,
        }
        with naming_failures(folder / manifest.NAME):
            pending.write_bytes(manifest.dumps(fields))
    for name in older - files.keys():
        (folder / name).unlink(missing_ok=True)


def files_of(folder: Path) -> list[Path]:
    """The files of the bundle in `folder`, if there is one."""
    return [folder / name for name in (manifest.NAME, *_older_files(folder))]


def _older_files(folder: Path) -> set[str]:
    """The files of the bundle that is being replaced. Nothing else in the folder is touched."""
    if not (folder / manifest.NAME).exists():
        return set()
    try:
        fields = manifest.read(folder)
        manifest.check(folder, fields)
    except (BundleError, KeyError, TypeError) as error:
        raise BundleError(f"{folder} has a {manifest.NAME} that cannot be replaced. Remove it first. {error}") from None
    return set(fields["files"])


def _lay_out(modules: Sequence[Module]) -> dict[Weight, tuple[str, int]]:
    """A place in the weights file for each variable and each large constant, once however many programs use it."""
    values = (value for module in modules for value in module.weights())
    weights = dict.fromkeys(x.weight for x in values if x.info.nbytes >= (1 if x.is_variable else INLINE_BYTES))
    inner = {x: x.offset for x in weights if isinstance(x, Part) and x.offset is not None and x.source in weights}
    places, end = {}, 0
    for weight in (weight for weight in weights if weight not in inner):
        places[weight] = (WEIGHTS_FILE, end)
        end += weight.stored.nbytes + -weight.stored.nbytes % _ALIGNMENT
    for part, offset in sorted(inner.items(), key=lambda item: -item[0].size):
        places[part] = (WEIGHTS_FILE, places[part.source][1] + offset)
    return places


def _written(places: Mapping[Weight, tuple[str, int]], file: BinaryIO) -> Iterator[Any]:
    """Write the weights a piece at a time, and yield each piece. Those that lie within another come last."""
    for weight, (_, offset) in itertools.takewhile(lambda item: item[1][1] >= file.tell(), places.items()):
        padding = memoryview(bytes(offset - file.tell()))
        for piece in itertools.chain([padding], (chunk.view(np.uint8).data for chunk in weight.stored.chunks())):
            file.write(piece)
            yield piece


def _save_program(subgraph: Subgraph, stem: str, places: Any, write: Write) -> dict[str, Any]:
    return {
        "entries": list(subgraph.signatures),
        **write_module(subgraph.module, stem, places, write),
        "execution": subgraph.program.execution._asdict(),
        "plan": subgraph.plan.to_json(),
    }


def _save_ops(bundle: Contents, write: Write) -> list[dict[str, Any]]:
    """Users' ops travel as source, since the SDK and the simulator each need a build of their own."""
    nodes = (node for name, each in bundle.subgraphs.items() for node in each.source.entries[name].walk())
    folders: dict[Path, str] = {}
    records = []
    for domain, op in sorted({(node.domain, node.op) for node in nodes if record_of(node).custom}):
        source = custom_ops.folder_of(domain, op)
        if source is not None and source not in folders:
            folders[source] = f"ops/{len(folders)}"
            for name, content in custom_ops.source_files(source).items():
                write(f"{folders[source]}/{name}", content)
        records.append({"domain": domain, "op": op, "folder": source and folders[source]})
    return records


def load(folder: PathLike, trust_ops: bool) -> Contents:
    folder = Path(folder)
    fields = manifest.read(folder)

    def read(name: str) -> bytes:
        return manifest.read_file(folder, fields, name)

    try:
        manifest.check(folder, fields)
        if not fields["subgraphs"] or fields["chip"] not in CHIPS:
            raise ValueError("it needs a subgraph and a known chip")
        target = Target(CHIPS[fields["chip"]], fields.get("ipus"), list(fields["layers"]), fields.get("layers_per_ipu"))
        training = fields.get("training") and Training(
            **{**fields["training"], "frozen": set(fields["training"]["frozen"])}
        )
        settings = Settings(**fields.get("settings", {}))
        target = replace(target, training=training, settings=settings, replicas=int(fields.get("replicas", 1)))
        target = replace(target, tensor_parallel=int(fields.get("tensor_parallel", 1)))
        merged: list[Subgraph] = []
        if fields["version"] == 1:
            subgraphs = version1.read_subgraphs(fields, read, target)
        else:
            subgraphs, merged = _read_subgraphs(fields, read, manifest.open_file(folder, fields, WEIGHTS_FILE), target)
        bundle = Contents(subgraphs, merged, fields["precision"], fields["chip"], target.layers)
        foreign = _foreign_ops(folder, fields, read)
    except BundleError:
        raise
    except (AttributeError, CompileError, DecodeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise manifest.damaged(folder, f"its contents are not as the format says ({error!r})") from None
    if foreign and not trust_ops:
        raise BundleError(
            f"The bundle {folder} carries C++ for {', '.join(foreign)}, and loading it would compile and run that "
            "code. If you trust it, pass trust_ops=True or --trust-ops."
        )
    for source in dict.fromkeys(foreign.values()):
        custom_ops.load(source)
    return bundle


def _read_subgraphs(
    fields: Mapping[str, Any], read: Read, file: WeightsFile, target: Target
) -> tuple[dict[str, Subgraph], list[Subgraph]]:
    weights: dict[Any, Weight] = {}

    def opener(tensor: onnx.TensorProto, location: str) -> WeightsFile:
        if location != WEIGHTS_FILE:
            raise ValueError(f"{tensor.name} keeps its data in another file")
        return file

    def module_of(record: Mapping[str, Any]) -> Module:
        module = read_module(record, read, opener)
        for value in module.weights():
            if isinstance(value.weight.stored, InFile):  # one weight again, as it was before saving
                value.weight = weights.setdefault((value.weight.stored.offset, value.info), value.weight)
        return module

    def program_of(record: Mapping[str, Any]) -> Subgraph:
        subgraph = Subgraph(source, {name: signatures[name] for name in record["entries"]}, target)
        subgraph.program = Program(module_of(record), Execution(**record["execution"]), Plan.from_json(record["plan"]))
        if target.ipus is None and subgraph.stages > 1:
            subgraph.target = replace(target, places={node.label: node.place for node in subgraph.module.graph.nodes})
        return subgraph

    source, signatures = Module({}), {}
    variables: dict[Any, Value] = {}
    for record in fields["subgraphs"]:
        module = module_of(record["source"])
        graph = source.entries[record["name"]] = module.graph
        graph.substitute({value: variables.setdefault((value.name, value.info), value) for value in module.variables})
        signatures[record["name"]] = read_signature(record, graph)
    source.variables = list(variables.values())
    merged, subgraphs = list(map(program_of, fields["merged"])), {}
    for record in fields["subgraphs"]:
        name, is_stored = record["name"], "model" in record
        subgraphs[name] = program_of(record) if is_stored else Subgraph(source, {name: signatures[name]}, target)
        planned = subgraphs[name] if is_stored else [each for each in merged if name in each.signatures][0]  # noqa: RUF015
        target.float32[name] = dict(planned.plan.float32)
    return subgraphs, merged


def _foreign_ops(folder: Path, fields: Mapping[str, Any], read: Read) -> dict[str, Path]:
    """The ops whose very source this process has not loaded already, each with its folder in the bundle."""
    found = {}
    for record in fields["custom_ops"]:
        if record["folder"] is not None:
            source, prefix = manifest.inside(folder, record["folder"]), f"{record['folder']}/"
            listed = {name[len(prefix) :]: read(name) for name in fields["files"] if name.startswith(prefix)}
            extra = custom_ops.source_files(source).keys() - listed.keys()
            if extra:
                raise manifest.damaged(folder, f"{prefix}{min(extra)} is not listed in its manifest")
            loaded = custom_ops.folder_of(record["domain"], record["op"])
            if loaded is None or custom_ops.source_files(loaded) != listed:
                found[f"{record['domain']}.{record['op']}"] = source
    return found
