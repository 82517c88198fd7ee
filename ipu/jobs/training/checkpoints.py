"""A run's folder: the model so far, and the checkpoint that the run resumes from."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
from safetensors.numpy import save

from ipu.errors import DataError, Error
from ipu.files import write_atomically
from ipu.jobs.model_files import STATE, describe, is_ours, read_metadata
from ipu.models.faster_rcnn.detector import FasterRcnn
from ipu.outputs import own_folder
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
    """Own `folder`. The header of the model or of the checkpoint shows whether it is ours to replace."""
    with own_folder(folder, ["shapes"], doing="training into", keep=True):
        model = folder / WEIGHTS_FILE
        if model.exists() and not (folder / CHECKPOINT_FILE).exists():
            raise Error(f"{folder} holds a {WEIGHTS_FILE} and no checkpoint to resume from. Choose another --out.")
        if model.exists() and not is_ours(model):
            raise Error(f"{model} was not written by `ipu train`, and would be overwritten. Move it first.")
        yield


def _write(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    write_atomically(path, save({name: np.asarray(value, order="C") for name, value in tensors.items()}, metadata))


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
