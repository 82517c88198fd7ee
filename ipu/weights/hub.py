"""Finding a model's files, in a folder or on the model hub."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ipu.errors import DataError
from ipu.files import PathLike
from ipu.weights.shards import read_index

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def read_config(path: Path) -> dict[str, Any]:
    """A model's config.json. JSON that is not an object has no settings."""
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise DataError(f"{path} is not JSON: {error}") from None
    return config if isinstance(config, dict) else {}


def at_revision(source: PathLike, revision: str | None) -> PathLike:
    """A hub name with `revision` in it."""
    name = os.fspath(source)
    if revision is None:
        return source
    if os.path.exists(name):
        raise DataError(f"{name} is on this machine, and only a name on the model hub has revisions. Leave it out.")
    if "@" in name and name.partition("@")[2] != revision:
        raise DataError(f"{name} names a revision, and revision={revision!r} names another. Give only one.")
    return f"{name.partition('@')[0]}@{revision}"


def pinned(source: PathLike, fetched: Path) -> PathLike:
    """`source` at the commit of a file that was `fetched` from it, so that a branch cannot move between two files."""
    name = os.fspath(source)  # the cache names a folder after its commit
    return source if os.path.isdir(name) else f"{name.partition('@')[0]}@{fetched.parent.name}"


def fetch(name_or_folder: PathLike, filename: str) -> Path:
    """The path of one file of a model, given a folder or a hub name such as "owner/model" or "owner/model@revision".

    A file that was downloaded before is used without touching the network.
    """
    name = os.fspath(name_or_folder)
    if not os.path.isdir(name):
        return _from_hub(name, [filename])
    if not Path(name, filename).is_file():
        raise DataError(f"The folder {name} has no {filename}.")
    return Path(name, filename)


def fetch_if_any(name_or_folder: PathLike, filename: str) -> Path | None:
    """As `fetch`, for a file that a model may lack. With no network, it lacks any that is not in the cache."""
    name = os.fspath(name_or_folder)
    if os.path.isdir(name):
        return Path(name, filename) if Path(name, filename).is_file() else None
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    repository, _, revision = name.partition("@")
    cached = try_to_load_from_cache(repository, filename, revision=revision or None)
    try:
        return _from_hub(name, [filename]) if cached is None or isinstance(cached, str) else None
    except DataError as error:
        if isinstance(error.__cause__, EntryNotFoundError):
            return None
        raise


def weights_file(source: PathLike) -> Path:
    """`source` if it is a file, and otherwise the model.safetensors, or the index, of that folder or hub name.

    From the hub, an index comes with its shards.
    """
    path, name = Path(source), os.fspath(source)
    if path.is_file():
        return path
    if os.path.isdir(name):
        for candidate in (path / WEIGHTS_FILE, path / INDEX_FILE):
            if candidate.is_file():
                return candidate
        raise DataError(f"The folder {name} has no {WEIGHTS_FILE} and no {INDEX_FILE}. Give the weights file itself.")
    if path.suffix.lower() in (".safetensors", ".json", ".pth", ".pt", ".bin", ".ckpt", ".tar"):
        raise DataError(f"There is no file {path}.")
    path = _from_hub(name, [WEIGHTS_FILE, INDEX_FILE])
    if path.name == INDEX_FILE:
        for shard in sorted(set(read_index(path).values())):
            _from_hub(os.fspath(pinned(name, path)), [shard])
    return path


def _from_hub(source: str, filenames: list[str]) -> Path:
    """The first of `filenames` that is in the cache, or else the first that the hub has."""
    import huggingface_hub as hub
    from huggingface_hub.errors import (
        EntryNotFoundError,
        HFValidationError,
        LocalEntryNotFoundError,
        RevisionNotFoundError,
    )

    name, at, revision = source.partition("@")
    if at and not revision:
        raise DataError(f"{source} has no revision after its @. Give a branch, a tag or a commit, or leave the @ out.")
    version = {"revision": revision} if at else {}
    try:
        for filename in filenames:
            if isinstance(cached := hub.try_to_load_from_cache(name, filename, **version), str):
                return Path(cached)
        for filename in filenames[:-1]:
            try:
                return Path(hub.hf_hub_download(name, filename, **version))
            except EntryNotFoundError as error:
                if isinstance(error, LocalEntryNotFoundError):  # the hub did not answer
                    raise
        return Path(hub.hf_hub_download(name, filenames[-1], **version))
    except RevisionNotFoundError as error:
        raise DataError(
            f"{name} has no revision {revision!r} on the model hub. Give one of its branches, tags or commits."
        ) from error
    except HFValidationError as error:
        raise DataError(f"{source} is neither a folder nor a name on the model hub, such as 'owner/model'.") from error
    except Exception as error:  # the hub's releases raise the errors of different HTTP libraries
        reason = str(error).strip().partition("\n")[0]
        raise DataError(
            f"{source} is not a folder, and its {' or '.join(filenames)} could not be downloaded from the model hub "
            f"({reason}). Check the name and the network, or download the model elsewhere and give its folder."
        ) from error
