"""A bundle's manifest.json, and checked access to the files that it lists.

This is version 3 of the format. A bundle says 2 unless it is tensor-parallel or has a subgraph with no program, so
that older readers open it. It holds:

- `manifest.json`, of at most 64 MiB.
- `weights.bin`: every variable, and every constant of 1 KiB or more, once. They are raw and little-endian, at multiples
  of 64 bytes. A run of rows of a split weight lies within the whole.
- `model.onnx`, `model-1.onnx` and so on: each subgraph's program, then each program of several. This is what PopART
  gets. Its weights are external data in `weights.bin`, so PopART opens it as it is from inside the folder.
- `model.source.onnx` and so on: each subgraph before it was split, from which it is split anew or merged with others.
- `*.tensors.json`: each tensor's dtype and shape, for the ONNX file of the same name.
- `ops/0/` and so on: the source of users' ops.
- `generator.json` or `transcriber.json`, at version 1, if it is a saved `Generator` or `Transcriber`.

The manifest's fields are:

- `format`, `version`, `producer`: "ipu-deploy bundle", 2 or 3, and the release that wrote it.
- `precision`, `chip`, `ipus`, `layers_per_ipu`, `layers`: what it was compiled for, and the layers' names.
- `settings`, `replicas`, `training`: the fields of its `Settings`, the replicas that it was planned for, and the fields
  of its `Training` or null. Each may be absent.
- `tensor_parallel`: the replicas that share the weights; 1 if absent. A variable that differs between them is
  stored with a first axis of replicas, as its model's metadata says.
- `subgraphs`: for each, `name`, `fetches`, `feeds`, its `source` as a graph, and the fields of a program, unless it
  was only ever compiled with others.
- `merged`: the programs of several subgraphs.
- `custom_ops`: `domain`, `op` and `folder`, which is null for ours.
- `files`: each file's `bytes` and `sha256`.
- `checksum`: SHA-256 of the other fields, as ASCII JSON with sorted keys and no spaces.

A graph has the files `model` and `tensors`; `copies`, from a variable made for another IPU to its original; and
`roles`, the purpose of each input that the compiler added. A program is a graph with `entries`, the subgraphs that it
runs; `execution`, the session options that decide what PopART copies; and `plan`, whose `float32` list may be absent.

A subgraph with bounded shapes has `extents`. There, `report` is an output of integers, and `lengths` gives each padded
output's place in it for each axis. One of `faults` has occurred if its `slot` holds its `code`. `sites` has each room
and the bytes that it leads to.

In `fetches` and `feeds`, a leaf is a tensor's name or null, a list is a list, a mapping is `{"map": [[key, value],
...]}`, and a tuple is `{"tuple": [...]}`, with `name` and `fields` if it has them.

Version 1 has its weights inside the ONNX files, and no sources. A subgraph's `shared` field takes a weight that is an
input there to the index of the subgraph and the name that store it.
"""

from __future__ import annotations

import collections
import hashlib
import json
import re
from pathlib import Path
from typing import Any, Iterable, Mapping

import numpy as np

from ipu.errors import CompileError, DataError
from ipu.files import PathLike
from ipu.ir.dtypes import Info
from ipu.ir.weight_files import WeightsFile
from ipu.ir.weights import InFile

NAME = "manifest.json"
FORMAT = "ipu-deploy bundle"
VERSION = 3
MAX_BYTES = 2**26


class BundleError(DataError):
    """A folder that cannot be loaded as a bundle, or saved as one."""


def is_bundle(folder: PathLike) -> bool:
    return Path(folder, NAME).exists()


def damaged(folder: Path, problem: str) -> BundleError:
    return BundleError(
        f"The bundle {folder} is damaged: {problem}. Copy it again, or make it again with `ipu compile`."
    )


def describe(content: bytes | Iterable[Any]) -> dict[str, Any]:
    """A file's entry in the manifest, from its bytes or from its pieces."""
    digest, size = hashlib.sha256(), 0
    pieces: Iterable[Any] = [content] if isinstance(content, bytes) else content
    for piece in pieces:
        digest.update(piece)
        size += len(piece)
    return {"bytes": size, "sha256": digest.hexdigest()}


def _checksum(fields: Mapping[str, Any]) -> str:
    """Of the values and not of the text, so that new line endings or indentation do no harm."""
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def dumps(fields: Mapping[str, Any]) -> bytes:
    fields = {"format": FORMAT, "version": VERSION, **fields}
    return json.dumps({**fields, "checksum": _checksum(fields)}, indent=1).encode() + b"\n"


def read(folder: Path) -> dict[str, Any]:
    """The manifest of a bundle of any version, not yet checked."""
    if not (folder / NAME).exists():
        cause = f"it has no {NAME}" if folder.is_dir() else "it is a file" if folder.exists() else "it does not exist"
        raise BundleError(f"{folder} is not a bundle: {cause}. A bundle is the folder that `ipu compile` writes.")
    path = inside(folder, NAME)
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise damaged(folder, f"{NAME} is not a file of at most {MAX_BYTES >> 20} MiB")
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise damaged(folder, f"{NAME} is not JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise BundleError(f'{folder} is not a bundle: its {NAME} does not have "format": "{FORMAT}".')
    return fields


def check(folder: Path, fields: dict[str, Any]) -> None:
    """The version comes first, since a newer format may define its checksum in another way."""
    version = fields.get("version")
    if type(version) is not int or version < 1:
        raise damaged(folder, f"its version is {version!r}")
    if version > VERSION:
        raise BundleError(
            f"The bundle {folder} has format version {version}, which is newer than this ipu-deploy reads "
            f"({VERSION}). Upgrade ipu-deploy, or compile the model again with this one."
        )
    for name in fields["files"]:
        inside(folder, name)
    if fields.get("checksum") != _checksum({key: value for key, value in fields.items() if key != "checksum"}):
        raise damaged(folder, f"{NAME} does not match its checksum")


def inside(folder: Path, name: str) -> Path:
    """The path of a bundle's file. Neither `name` nor a symbolic link may lead out of the folder."""
    path = folder / name
    try:
        leaves = re.search(r"^/|\\|(^|/)\.\.(/|$)", name) or folder.resolve() not in path.resolve().parents
    except RuntimeError:  # a loop of links
        leaves = True
    if leaves:
        raise BundleError(f"The bundle {folder} is refused: its path {name!r} leads outside the folder.")
    return path


def _listed(folder: Path, fields: Mapping[str, Any], name: str) -> Path:
    path, size = inside(folder, name), fields["files"][name]["bytes"]
    if not path.is_file():
        raise damaged(folder, f"{name} is missing")
    if path.stat().st_size != size:
        raise damaged(folder, f"{name} has {path.stat().st_size:,} bytes instead of {size:,}")
    return path


def _compare(folder: Path, fields: Mapping[str, Any], name: str, content: bytes | Iterable[Any]) -> None:
    if describe(content)["sha256"] != fields["files"][name]["sha256"]:
        raise damaged(folder, f"{name} does not match its checksum")


def read_file(folder: Path, fields: Mapping[str, Any], name: str) -> bytes:
    """The bytes that are checked are the bytes that are returned, so the file cannot change in between."""
    content = _listed(folder, fields, name).read_bytes()
    _compare(folder, fields, name, content)
    return content


def open_file(folder: Path, fields: Mapping[str, Any], name: str) -> WeightsFile:
    """As `read_file`, for one that is too large to hold."""
    file = WeightsFile(_listed(folder, fields, name))
    _compare(folder, fields, name, InFile(file, 0, Info((file.size,), np.dtype(np.uint8))).chunks())
    return file


def encode_tree(tree: Any) -> Any:
    """Nested names as JSON that keeps the order and type of keys, and tells tuples from lists."""
    if isinstance(tree, Mapping):
        for key in tree:
            if not isinstance(key, (str, int)):
                raise CompileError(f"The keys of saved fetches and feeds are strings or integers, not {key!r}.")
        return {"map": [[key, encode_tree(value)] for key, value in tree.items()]}
    if isinstance(tree, list):
        return [encode_tree(item) for item in tree]
    if isinstance(tree, tuple):
        named = {"name": type(tree).__name__, "fields": list(tree._fields)} if hasattr(tree, "_fields") else {}
        return {"tuple": [encode_tree(item) for item in tree], **named}
    return tree


def decode_tree(tree: Any) -> Any:
    if isinstance(tree, list):
        return [decode_tree(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "map" in tree:
        return {key: decode_tree(value) for key, value in tree["map"]}
    items = decode_tree(tree["tuple"])
    return collections.namedtuple(tree["name"], tree["fields"], rename=True)(*items) if "name" in tree else tuple(items)
