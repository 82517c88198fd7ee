"""A detector from an ONNX file or a bundle: how it takes a photograph, and which of its outputs are the detections.

- The input is one RGB picture, [3, H, W] or [H, W, 3], alone or in a batch of 1. It is uint8, or floats from 0 to 1.
  Open sizes become `--size`, or 640. A photograph is scaled to fit its top left, and the rest is black.
- The outputs are boxes [N, 4] as (x1, y1, x2, y2) in the input's pixels, scores [N] and labels [N]. Their names decide
  where shapes and types do not. Others, such as masks, are left out.
- Or one output has rows of (x1, y1, x2, y2, score, class), or of (image, x1, y1, x2, y2, class, score).
- Rows with a score of 0 or less are padding, and so are those past an output named like `num_dets`.
- Classes are named by `--classes`, or else by the file's `names` metadata, or else go by their numbers.
"""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np

from ipu import compiler
from ipu.compiler.bundle import Bundle, manifest
from ipu.compiler.importer.inputs import declared_sizes, fed_inputs
from ipu.compiler.importer.reading import read_model
from ipu.data.yolo_layout import parse_class_names
from ipu.errors import DataError
from ipu.files import PathLike
from ipu.nested import leaves

_OPEN_SIZE = 640  # for a model that leaves its height and width open
_NAMELESS = 2048  # classes, which is above LVIS's 1,203
_FORMS = (
    "It must give boxes [N, 4], scores [N] and labels [N], or rows of (x1, y1, x2, y2, score, class), or rows of "
    "(image, x1, y1, x2, y2, class, score). Export it with its NMS."
)


def is_imported(model: PathLike) -> bool:
    return os.fspath(model).lower().endswith(".onnx") or manifest.is_bundle(model)


class ImportedDetector:
    """It takes one RGB picture, as uint8 or as floats from 0 to 1, and gives boxes in that picture's pixels."""

    def __init__(self, path: PathLike, size: int | None, classes: Mapping[int, str] | None) -> None:
        self._path = Path(path)
        if self._path.is_dir():
            self._bundle = compiler.load(self._path)
        else:
            self._bundle, named = self._imported(size or _OPEN_SIZE)
            classes = classes or (parse_class_names(named, self._path) if named else None)
        self.categories = classes or {key: str(key) for key in range(_NAMELESS)}
        subgraph = self._bundle.subgraph(self._bundle.main)
        self._key, tensor = self._only([*leaves(subgraph.feeds)])
        self._input = subgraph.model.info[tensor]
        self._axes = self._picture_axes(self._input.shape)
        if self._input.dtype.kind != "f" and self._input.dtype != np.uint8:
            raise DataError(f"{path} takes {self._input.dtype}, and a picture is uint8, or floats from 0 to 1.")
        self._canvas = (self._input.shape[self._axes[0]], self._input.shape[self._axes[1]])
        self.size = min(self._canvas)
        if size not in (None, *self._canvas):
            raise DataError("{} takes {} x {} pixels, so its size cannot be chosen.".format(path, *self._canvas))

    def _only(self, inputs: Sequence[Any]) -> Any:
        if len(inputs) != 1:
            raise DataError(
                f"{self._path} has {len(inputs)} inputs, and a detector takes only a picture. Fix the others with "
                "`ipu compile --bounded --constant NAME=VALUE`, and give the bundle."
            )
        return inputs[0]

    def _picture_axes(self, shape: Sequence[Any]) -> list[int]:
        """Those of the height, the width and the colours."""
        if len(shape) == 3 or (len(shape) == 4 and (shape[0] == 1 or isinstance(shape[0], str))):
            if shape[-3] == 3:
                return [-2, -1, -3]
            if shape[-1] == 3:
                return [-3, -2, -1]
        raise DataError(
            f"{self._path} takes {list(shape)}, and one picture is [3, H, W] or [H, W, 3], in a batch of 1."
        )

    def _imported(self, size: int) -> tuple[Bundle, str | None]:
        proto = read_model(self._path).proto
        picture = self._only(fed_inputs(proto.graph))
        declared = declared_sizes(picture)
        self._picture_axes(declared)
        usual = [1, size, size, size][-len(declared) :]
        shape = [given if isinstance(given, int) else other for given, other in zip(declared, usual)]
        bundle = compiler.compile(self._path, shapes={picture.name: shape}, bounded=True)
        return bundle, next((entry.value for entry in proto.metadata_props if entry.key == "names"), None)

    def fit(self, height: int, width: int, size: int) -> tuple[tuple[int, int], tuple[int, int]]:
        scale = min(self._canvas[0] / height, self._canvas[1] / width)
        return self._canvas, (max(1, round(height * scale)), max(1, round(width * scale)))

    def compile(self, canvas: Sequence[int], ipus: int | str | None, precision: str) -> Bundle:
        if ipus is None and precision in ("float32", self._bundle.precision):
            return self._bundle
        precision = "float16" if self._bundle.precision == "float16" else precision
        return compiler.compile(self._bundle, ipus=ipus, precision=precision)

    def feeds(self, pixels: np.ndarray, filled: Sequence[int]) -> Any:
        picture = np.moveaxis(pixels, [0, 1, 2], self._axes).reshape(self._input.shape)
        picture = picture if self._input.dtype == np.uint8 else (picture / np.float32(255)).astype(self._input.dtype)
        return {self._key: picture} if self._key else picture

    def decode(self, results: Any, filled: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        boxes, scores, labels = self._columns({str(key): x for key, x in leaves(results) if x is not None})
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0)]  # a fixed shape is padded with zeros
        boxes, scores, labels = boxes[order].astype(np.float32), scores[order].astype(np.float32), labels[order]
        if (labels % 1).any() or (scores > 1).any():
            raise DataError(f"{self._path} gives a class that is not whole, or a score above 1. {_FORMS}")
        for label in set(labels.tolist()) - set(self.categories):
            raise DataError(f"{self._path} finds class {label:g}, which has no name. List all classes in --classes.")
        if len(boxes) and boxes.max() <= 1.5:
            warnings.warn(f"The boxes of {self._path} look like fractions, and are taken for pixels.", stacklevel=1)
        return boxes / np.array([*filled[::-1]] * 2, np.float32), scores, labels.astype(np.int32)

    def _columns(self, outputs: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        first = next(iter(outputs.values()))
        if len(outputs) == 1 and first.shape[-1:] in ((6,), (7,)):
            rows = first.reshape(-1, first.shape[-1])
            return (
                (rows[:, :4], rows[:, 4], rows[:, 5]) if rows.shape[1] == 6 else (rows[:, 1:5], rows[:, 6], rows[:, 5])
            )
        has_batch = all(x.shape[:1] == (1,) for x in outputs.values()) and any(x.ndim == 3 for x in outputs.values())
        has_batch = has_batch and not any(x.shape == (1, 4) for x in outputs.values())
        arrays = {key: x[0] if has_batch else x for key, x in outputs.items()}
        boxes = _chosen({key: x for key, x in arrays.items() if x.shape[1:] == (4,)}, "box")
        lists = {key: x for key, x in arrays.items() if boxes is not None and x.shape == boxes.shape[:1]}
        scores = _chosen({key: x for key, x in lists.items() if x.dtype.kind == "f"}, "score|conf")
        labels = _chosen({key: x for key, x in lists.items() if x is not scores}, "label|class|categor")
        if boxes is None or scores is None or (labels is None and len(lists) > 1):
            listed = ", ".join(f"{key!r} {list(x.shape)}" for key, x in outputs.items())
            raise DataError(f"{self._path} gives {listed}, which are not detections. {_FORMS}")
        count = next((x.item() for key, x in arrays.items() if x.size == 1 and re.search("num|count", key)), None)
        labels = np.zeros(len(scores), np.int32) if labels is None else labels
        return boxes[: count and int(count)], scores[: count and int(count)], labels[: count and int(count)]


def _chosen(candidates: Mapping[str, np.ndarray], pattern: str) -> np.ndarray | None:
    """The only one, or the only one with such a name."""
    found = [x for key, x in candidates.items() if len(candidates) == 1 or re.search(pattern, key, re.IGNORECASE)]
    return found[0] if len(found) == 1 else None
