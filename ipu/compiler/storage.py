"""Saving a Bundle as a folder, and loading one. Loading infers and plans nothing, so it reads what was written."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np
import onnx
from google.protobuf.message import DecodeError

import ipu
from ipu import custom_ops
from ipu.builder.ir import Info, Model
from ipu.builder.loading import read_model
from ipu.builder.popart_ops import is_custom
from ipu.compiler import manifest
from ipu.compiler.bundle import Bundle, Subgraph
from ipu.compiler.chips import CHIPS
from ipu.compiler.manifest import BundleError
from ipu.compiler.plan import Plan
from ipu.files import PathLike, atomic_path
from ipu.ir.dtypes import as_dtype
from ipu.nested import leaves, map_leaves

Write = Callable[[str, bytes], str]  # adds a file to the bundle and returns its name
Read = Callable[[str], bytes]


def model_file(index: int) -> str:
    return f"model-{index}.onnx" if index else "model.onnx"


def save(bundle: Bundle, folder: PathLike) -> None:
    """Every file is written in full before any takes its name, and the manifest takes its name last."""
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise BundleError(f"{folder} is a file, and a bundle is a folder. Choose another name.")
    older = _older_files(folder)
    files: dict[str, Any] = {}
    with ExitStack() as renames:
        pending = renames.enter_context(atomic_path(folder / manifest.NAME))

        def write(name: str, content: bytes) -> str:
            path = manifest.inside(folder, name)
            if path.exists() and name not in older:
                raise BundleError(f"{path} is not part of a bundle, and would be overwritten. Choose another folder.")
            renames.enter_context(atomic_path(path)).write_bytes(content)
            files[name] = manifest.describe(content)
            return name

        fields = {
            "producer": f"ipu-deploy {ipu.__version__}",
            "precision": bundle.precision,
            "chip": bundle.chip,
            "layers": list(bundle.layers),
            "subgraphs": _save_subgraphs(bundle, write),
            "custom_ops": _save_ops(bundle, write),
            "files": files,
        }
        pending.write_bytes(manifest.dumps(fields))
    for name in older - files.keys():
        (folder / name).unlink(missing_ok=True)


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


def _save_subgraphs(bundle: Bundle, write: Write) -> list[dict[str, Any]]:
    records = []
    stored: dict[int, list[Any]] = {}  # an array's identity, to the subgraph and the name that it is stored under
    for index, (name, subgraph) in enumerate(bundle.subgraphs.items()):
        model = subgraph.model
        shared = {weight: stored[id(array)] for weight, array in model.variables.items() if id(array) in stored}
        own = {weight: array for weight, array in model.variables.items() if weight not in shared}
        stored.update({id(array): [index, weight] for weight, array in own.items()})
        proto = replace(model, inputs=[*model.inputs, *shared], variables=own).to_onnx()
        tensors = {tensor: [info.dtype.name, list(map(int, info.shape))] for tensor, info in model.info.items()}
        records.append(
            {
                "name": name,
                "model": write(model_file(index), proto.SerializeToString()),
                "tensors": write(model_file(index).replace(".onnx", ".tensors.json"), json.dumps(tensors).encode()),
                "fetches": manifest.encode_tree(subgraph.fetches),
                "feeds": manifest.encode_tree(subgraph.feeds),
                "shared": shared,
                "copies": dict(subgraph.copies),
                "by_hand": subgraph.by_hand,
                "plan": subgraph.plan.to_json(),
            }
        )
    return records


def _save_ops(bundle: Bundle, write: Write) -> list[dict[str, Any]]:
    """Users' ops travel as source, since the SDK and the simulator each need a build of their own."""
    nodes = (node for subgraph in bundle.subgraphs.values() for node in subgraph.model.nodes)
    folders: dict[Path, str] = {}
    records = []
    for domain, op in sorted({(node.domain, node.op) for node in nodes if is_custom(node)}):
        source = custom_ops.folder_of(domain, op)
        if source is not None and source not in folders:
            folders[source] = f"ops/{len(folders)}"
            for name, content in custom_ops.source_files(source).items():
                write(f"{folders[source]}/{name}", content)
        records.append({"domain": domain, "op": op, "folder": source and folders[source]})
    return records


def load(folder: PathLike, *, trust_ops: bool = False) -> Bundle:
    """Read the bundle that `Bundle.save` or `ipu compile` wrote, checking every file against its checksum.

    Args:
        trust_ops: compile and load the C++ of the user's ops that the bundle carries. That runs code from the
            bundle with your rights, so without it such a bundle is refused.
    """
    folder = Path(folder)
    fields = manifest.read(folder)

    def read(name: str) -> bytes:
        return manifest.read_file(folder, fields, name)

    try:
        manifest.check(folder, fields)
        subgraphs: dict[str, Subgraph] = {}
        for record in fields["subgraphs"]:
            subgraphs[record["name"]] = _load_subgraph(record, read, list(subgraphs.values()))
        if not subgraphs or fields["chip"] not in CHIPS:
            raise ValueError("it needs a subgraph and a known chip")
        bundle = Bundle(subgraphs, fields["precision"], fields["chip"], list(fields["layers"]))
        foreign = _foreign_ops(folder, fields, read)
    except BundleError:
        raise
    except (AttributeError, DecodeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise manifest.damaged(folder, f"its contents are not as the format says ({error!r})") from None
    if foreign and not trust_ops:
        raise BundleError(
            f"The bundle {folder} carries C++ for {', '.join(foreign)}, and loading it would compile and run that "
            "code. If you trust it, pass trust_ops=True or --trust-ops."
        )
    for source in dict.fromkeys(foreign.values()):
        custom_ops.load(source)
    return bundle


def _load_subgraph(record: Mapping[str, Any], read: Read, earlier: list[Subgraph]) -> Subgraph:
    proto = onnx.load_model_from_string(read(record["model"]))
    attributes = [attribute for node in proto.graph.node for attribute in node.attribute]
    for tensor in (*proto.graph.initializer, *(t for a in attributes for t in (a.t, *a.tensors))):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError(f"{tensor.name} keeps its data in another file")
    model = read_model(proto)
    model.inputs = [name for name in model.inputs if name not in record["shared"]]
    model.variables.update({name: earlier[k].model.variables[own] for name, (k, own) in record["shared"].items()})
    tensors = json.loads(read(record["tensors"]))
    model.info = {name: Info(tuple(shape), as_dtype(dtype)) for name, (dtype, shape) in tensors.items()}
    for copy, original in record["copies"].items():  # one array again, as it was before saving
        for table in (model.variables, model.constants):
            if copy in table:
                table[copy] = table[original]
    fetches, feeds = (map_leaves(lambda name: name, manifest.decode_tree(record[key])) for key in ("fetches", "feeds"))
    _check_names(model, fetches, record["copies"])
    plan = Plan.from_json(record["plan"])
    return Subgraph(model, fetches, feeds, record["copies"], record["by_hand"], lambda: plan)


def _check_names(model: Model, fetches: Any, copies: Mapping[str, str]) -> None:
    used = {name for node in model.nodes for name in (*node.inputs, *node.outputs) if name}
    unknown = {*used, *model.inputs, *copies, *copies.values()} - model.info.keys()
    unknown |= {name for _, name in leaves(fetches)} - {None, *model.outputs}
    arrays: dict[str, np.ndarray] = {**model.variables, **model.constants}
    unknown |= {name for name, array in arrays.items() if model.info.get(name) != Info.of(array)}
    if unknown:
        raise ValueError(f"the files disagree about the tensor {min(unknown)}")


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
