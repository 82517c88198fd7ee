"""Weights in several safetensors files, and the index that says which holds each tensor."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath

from ipu.errors import DataError
from ipu.weights.safetensors import MAX_HEADER_BYTES, Contents, open_safetensors, parse_json

_ADVICE = "Copy or download the whole model again."


def is_index(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's shard, as a path within the index's folder."""
    try:
        if path.stat().st_size > MAX_HEADER_BYTES:
            raise ValueError(f"it is over the limit of {MAX_HEADER_BYTES:,} bytes")
        index = parse_json(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"{path} cannot be read as an index of shards: {error}. {_ADVICE}") from None
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not shards or not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise DataError(
            f"{path} is not an index of shards: it has no weight_map from tensors' names to files. "
            "Give the model's folder or its model.safetensors.index.json."
        )
    for shard in dict.fromkeys(shards.values()):
        # The name is checked, not where it resolves to: in the hub's cache, every file is a link out of its folder.
        if os.path.isabs(shard) or ".." in PurePosixPath(shard).parts:
            raise DataError(
                f"{path} lists the shard {shard!r}, which leads out of its folder. "
                "Put the shards beside the index, and list them by their names alone."
            )
    return shards


def open_shards(path: Path) -> Contents:
    """The tensors that the index at `path` lists, and the metadata of its first shard."""
    shards, opened = read_index(path), {}
    for shard in sorted(set(shards.values())):
        if not os.path.isfile(path.parent / shard):
            raise DataError(f"{path} lists the shard {shard!r}, which is missing from its folder. {_ADVICE}")
        opened[shard] = open_safetensors(path.parent / shard)
    for name, shard in shards.items():
        if name not in opened[shard].weights:
            raise DataError(f"{path.parent / shard} has no tensor {name!r}, though {path.name} says so. {_ADVICE}")
    return Contents({name: opened[shard].weights[name] for name, shard in shards.items()}, opened[min(opened)].metadata)
