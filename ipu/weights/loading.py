"""Finding a model's files, in a folder or on the model hub, and reading its weights without torch."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Dict

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from ipu.errors import DataError
from ipu.files import PathLike
from ipu.weights.pth import read_pth

WEIGHTS_FILE = "model.safetensors"


class Weights(Dict[str, np.ndarray]):
    """Arrays by name. Asking for one that is missing is a DataError that names `source`."""

    source = "the weights"

    def __missing__(self, key: str) -> np.ndarray:
        raise DataError(f"There is no tensor {key!r} in {self.source}. Is it a model of another architecture?")


def fetch(name_or_folder: PathLike, filename: str) -> Path:
    """The path of one file of a model, given a folder or a hub name such as "timm/resnet18.a1_in1k".

    A file that was downloaded before is used without touching the network.
    """
    name = os.fspath(name_or_folder)
    if os.path.isdir(name):
        if not Path(name, filename).is_file():
            raise DataError(f"The folder {name} has no {filename}.")
        return Path(name, filename)
    import huggingface_hub as hub
    from huggingface_hub.errors import HFValidationError

    try:
        cached = hub.try_to_load_from_cache(name, filename)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(name, filename))
    except HFValidationError as error:
        raise DataError(f"{name} is neither a folder nor a name on the model hub, such as 'owner/model'.") from error
    except Exception as error:  # the hub's releases raise the errors of different HTTP libraries
        reason = str(error).strip().partition("\n")[0]
        raise DataError(
            f"{name} is not a folder, and its {filename} could not be downloaded from the model hub ({reason}). "
            "Check the name and the network, or download the model elsewhere and give its folder."
        ) from error


def weights_file(source: PathLike) -> Path:
    """`source` if it is a file, and otherwise the model.safetensors of that folder or of that model on the hub."""
    path = Path(source)
    if not path.is_file():
        if path.suffix.lower() in (".safetensors", ".pth", ".pt", ".bin") and not path.is_dir():
            raise DataError(f"There is no file {path}.")
        path = fetch(source, WEIGHTS_FILE)
    return path


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # the JSON header, after its length


def load_weights(source: PathLike) -> Weights:
    """Read the safetensors or torch file that `weights_file` finds."""
    path = weights_file(source)
    try:
        weights = Weights(load_file(path) if is_safetensors(path) else read_pth(path))
    except (SafetensorError, TypeError, AttributeError) as error:  # the last two: a dtype that NumPy lacks
        raise DataError(f"{path} is damaged, or holds a dtype such as bfloat16 that NumPy lacks: {error}") from error
    weights.source = os.fspath(source)
    return weights
