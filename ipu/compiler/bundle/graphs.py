"""A module as a bundle's two files: its ONNX, and the type of each tensor, so that loading infers nothing."""

from __future__ import annotations

import json
from typing import Any, Callable, Mapping

import onnx

from ipu.compiler.bundle import manifest
from ipu.compiler.bundle.subgraph import Signature
from ipu.ir import metadata, serde
from ipu.ir.dtypes import Info, as_dtype
from ipu.ir.extents import Extents
from ipu.ir.graph import Graph, Module
from ipu.nested import leaves, map_leaves

Write = Callable[[str, bytes], str]  # adds a file to the bundle and returns its name
Read = Callable[[str], bytes]


def write_module(module: Module, stem: str, places: serde.Places, write: Write) -> dict[str, Any]:
    values = module.graph.values()
    types = {value.name: [value.info.dtype.name, list(map(int, value.info.shape))] for value in values}
    return {
        "model": write(f"{stem}.onnx", serde.to_onnx(module, places).SerializeToString()),
        "tensors": write(f"{stem}.tensors.json", json.dumps(dict(sorted(types.items()))).encode()),
        "copies": {
            value.name: value.origin.name
            for value in values
            if value.origin and value.is_variable and not value.is_part
        },
        "roles": {value.name: value.role for value in values if value.role},
    }


def read_module(record: Mapping[str, Any], read: Read, opener: serde.Opener) -> Module:
    module = serde.from_onnx(onnx.load_model_from_string(read(record["model"])), opener)
    metadata.restore_parts(module)
    types = {
        name: Info(tuple(shape), as_dtype(dtype))
        for name, (dtype, shape) in json.loads(read(record["tensors"])).items()
    }
    values = [*module.variables, *module.graph.values()]
    named = {value.name: value for value in values}
    for value in values:
        if value.name not in types or (value.weight is not None and value.info != types[value.name]):
            raise ValueError(f"the files disagree about the tensor {value.name}")
        value.info, value.role = types[value.name], record.get("roles", {}).get(value.name, "")
    for copy, original in record["copies"].items():
        named[copy].origin = named[original]
    return module


def read_signature(record: Mapping[str, Any], graph: Graph) -> Signature:
    fetches, feeds = (map_leaves(lambda name: name, manifest.decode_tree(record[key])) for key in ("fetches", "feeds"))
    unknown = {name for _, name in leaves(fetches)} - {None, *(value.name for value in graph.outputs)}
    if unknown:
        raise ValueError(f"the files disagree about the tensor {min(unknown)}")
    extents = record.get("extents")
    return Signature(fetches, feeds, extents and Extents.from_json(extents, {value.name for value in graph.outputs}))
