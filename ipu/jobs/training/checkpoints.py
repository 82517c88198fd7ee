"""A run's folder: the model so far, and the checkpoint that the run resumes from."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from safetensors.numpy import save

from ipu.errors import DataError, Error
from ipu.files import atomic_path
from ipu.jobs.model_files import STATE, describe, read_metadata
from ipu.models.faster_rcnn.detector import FasterRcnn
from ipu.weights.hub import WEIGHTS_FILE
from ipu.weights.loading import Weights, load_weights

CHECKPOINT_FILE = "checkpoint.safetensors"
# With another value of one of these, the checkpoint's tensors or its place in the data would mean something else.
_FIXED = (
    *(f"model.{key}" for key in ("train_stages", "channels", "hidden", "aspect_ratios", "anchor_sizes")),
    "optimizer.name",
    "training.seed",
    "the starting weights",
    "the categories",
    "the number of training pictures",
)


class Progress(NamedTuple):
    step: int
    position: int  # pictures seen by all instances
    recipe: dict[str, Any]  # the config's values by key, and facts about the data


class Checkpoint(NamedTuple):
    weights: Weights
    state: dict[str, np.ndarray]  # the optimizer's
    progress: Progress


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`, and clear what a killed one left half written."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise Error(f"Another run is training into {folder}. Wait for it, or choose another --out.") from None
    with held:
        if (folder / WEIGHTS_FILE).exists() and not (folder / CHECKPOINT_FILE).exists():
            raise Error(f"{folder} holds a {WEIGHTS_FILE} and no checkpoint to resume from. Choose another --out.")
        for partial in folder.glob(".*.partial"):
            partial.unlink()
        yield


def _write(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    with atomic_path(path) as partial, partial.open("wb") as file:
        file.write(save({name: np.asarray(value, order="C") for name, value in tensors.items()}, metadata))
        file.flush()
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file


def write_model(folder: Path, model: FasterRcnn) -> None:
    _write(folder / WEIGHTS_FILE, model.weights, describe(model))


def write_checkpoint(folder: Path, model: FasterRcnn, state: Mapping[str, np.ndarray], progress: Progress) -> None:
    tensors = {**model.weights, **{STATE + name: value for name, value in state.items()}}
    _write(folder / CHECKPOINT_FILE, tensors, describe(model, progress=progress._asdict()))


def read_checkpoint(folder: Path) -> Checkpoint | None:
    path = folder / CHECKPOINT_FILE
    if not path.exists():
        return None
    progress = read_metadata(path).get("progress")
    if not progress:
        raise DataError(f"{path} is not a checkpoint of `ipu train`. Choose another --out.")
    weights = load_weights(path)
    state = {name[len(STATE) :]: weights.pop(name) for name in list(weights) if name.startswith(STATE)}
    return Checkpoint(weights, state, Progress(**progress))


def changes(folder: Path, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """How the recipe differs from the checkpoint's, in words. A difference that it cannot go on with is an error."""
    found = {key: f"{key} changed from {old.get(key)} to {new[key]}" for key in new if old.get(key) != new[key]}
    refused = [text for key, text in found.items() if key in _FIXED]
    if refused:
        raise DataError(
            f"The run in {folder} cannot be resumed: {'; '.join(refused)}. Choose another --out. To start the new "
            "run from these weights, set model.start to that folder."
        )
    return list(found.values())
