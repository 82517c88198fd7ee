"""A model's weights by name, whatever kind of file they are in."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Dict, TypeVar

import numpy as np

from ipu.errors import DataError
from ipu.files import PathLike
from ipu.ir.weights import InMemory, Weight
from ipu.weights.hub import at_revision, weights_file
from ipu.weights.names import bare, unwrapped
from ipu.weights.pth import read_pth
from ipu.weights.safetensors import Contents, open_safetensors
from ipu.weights.shards import is_index, open_shards

Value = TypeVar("Value")
_TORCH_OPENINGS = (b"PK\x03\x04", b"\x80\x02")  # a zip archive and a pickle


class Weights(Dict[str, Value]):
    """Arrays or lazy weights by name. Asking for one that is missing is a DataError that names `source`.

    Indexing also takes a name that still has a wrapper's `module.` or `_orig_mod.` in it.
    """

    source = "the weights"

    def __missing__(self, key: str) -> Value:
        wrapped = isinstance(key, str) and bare(key) != key
        if len(same := [name for name in self if bare(name) == bare(key)] if wrapped else []) == 1:
            return self[same[0]]
        raise DataError(f"There is no tensor {key!r} in {self.source}. Is it a model of another architecture?")


def open_weights(source: PathLike, *, revision: str | None = None, key: str | None = None) -> Weights[Weight]:
    """Lazy weights by name. Of safetensors only the headers are read; of a torch file, the model's tensors.

    Args:
        source: a safetensors file, an index of shards, a torch file, a folder, or a name on the model hub.
        revision: a branch, tag or commit on the hub, as in "owner/model@revision".
        key: the entry of a torch checkpoint to take instead of the model's, such as "model_ema" or "nets/critic".

    A folder or a hub name gives its model.safetensors, or else its index. A weight has a `shape` and a `dtype`. Plain
    slices, `reshape`, `transpose` and `astype` read nothing; `read()` and `np.asarray` read it.

    A safetensors header or an index may have up to 100,000,000 bytes. The error names the file if it is missing, cut
    short or damaged, if offsets overlap, leave a gap or disagree with a shape, if a shard lacks a tensor that the index
    gives it, or if a shard's name leads out of the folder.

    Of a torch file, in the zip format or the older one, this takes:

    - the first of `model`, `state_dict` and `model_state_dict` that has tensors, nested or not;
    - or a state dict, alone or with entries such as `epoch`;
    - or the one state dict under another key. One whose key says `ema` or `swa` is taken only if there is no other. If
      there are several, the error lists them.

    A list or a tuple has its places for keys, as in `key="0"`. Other objects and an optimizer's tensors are passed
    over. A pickled module, and sparse, quantized or complex weights, are refused.

    In every format, names lose the `_orig_mod.` of `torch.compile` and the `module.` of `DataParallel`, at any depth. A
    `module` that has other weights beside it is a layer, and stays. Indexing takes a name as it was saved, too.
    """
    source = os.fspath(at_revision(source, revision))
    path = weights_file(source)
    contents = _open(path)
    if contents and key:
        raise DataError(f"{path} holds one set of tensors, so it has no entry {key!r}. Leave out key=.")
    saved = contents.weights if contents else {name: InMemory(array) for name, array in read_pth(path, key).items()}
    weights: Weights[Weight] = Weights({name: saved[old] for name, old in unwrapped(saved, source).items()})
    weights.source = source
    return weights


def load_weights(source: PathLike, *, revision: str | None = None, key: str | None = None) -> Weights[np.ndarray]:
    """What `open_weights` finds, as NumPy arrays. bfloat16 becomes float32."""
    weights = open_weights(source, revision=revision, key=key)
    arrays = Weights({name: weight.read() for name, weight in weights.items()})
    arrays.source = weights.source
    return arrays


def header_metadata(path: Path) -> dict[str, str]:
    """The strings in the header of a safetensors file, or of an index's first shard. A torch file has none."""
    contents = _open(path)
    return contents.metadata if contents else {}


def is_safetensors(path: Path) -> bool:
    """By its first bytes, or by its name if they are those of no format."""
    try:
        with path.open("rb") as file:
            opening = file.read(9)
    except OSError as error:
        raise DataError(f"The weights file {path} cannot be opened: {error.strerror}.") from None
    return opening[8:] == b"{" or (path.suffix.lower() == ".safetensors" and not opening.startswith(_TORCH_OPENINGS))


def _open(path: Path) -> Contents | None:
    if is_index(path):
        return open_shards(path)
    return open_safetensors(path) if is_safetensors(path) else None
