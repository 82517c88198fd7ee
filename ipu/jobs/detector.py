"""Detector: from photographs of any size to boxes, through a few fixed canvases."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, TypeVar

import numpy as np
from PIL import Image
from typing_extensions import Self

from ipu import builder as bF
from ipu import instances
from ipu.compiler import Bundle, compile
from ipu.errors import DataError, Error
from ipu.files import PathLike
from ipu.infeed import prefetch
from ipu.jobs.imported_detector import ImportedDetector, is_imported
from ipu.models.architecture import Architecture
from ipu.models.detr import Detr
from ipu.runtime import Device, Session
from ipu.weights import open_weights
from ipu.weights.hub import at_revision, fetch, pinned, read_config, weights_file

DEFAULT_MODEL = "facebook/detr-resnet-50"
MIN_SIZE, MAX_SIZE = 32, 2048
_CHOICE = 8  # photographs that an instance reads beyond a step, so that several are likely to agree on a canvas
Key = TypeVar("Key")


class Boxes(NamedTuple):
    """What was found in one photograph, best first."""

    boxes: np.ndarray  # [n, 4]: (x1, y1, x2, y2) in its pixels
    scores: np.ndarray
    categories: np.ndarray


def load_architecture(model: PathLike) -> Architecture:
    """The model in a folder or a file, or of that name on the model hub."""
    local = os.path.exists(model) or os.fspath(model).endswith((".safetensors", ".json", ".pth"))
    if local and not os.path.exists(os.path.join(model, "config.json")):
        from ipu.jobs.model_files import load_faster_rcnn  # it imports pydantic, which DETR need not wait for

        return load_faster_rcnn(weights_file(model))
    config = read_config(path := fetch(model, "config.json"))
    if config.get("model_type") != "detr":
        raise DataError(f"{model} is not a detector that is known here. Try {DEFAULT_MODEL}.")
    return Detr(config, open_weights(pinned(model, path)))


class BuiltDetector:
    """One of our own networks, with the methods of an ImportedDetector."""

    def __init__(self, architecture: Architecture, size: int | None, classes: Mapping[int, str] | None) -> None:
        if classes:
            raise DataError("This model names its own classes. Names are for an ONNX file or a bundle.")
        self.categories, self.size, self.fit = architecture.categories, size or architecture.size, architecture.fit
        self._architecture = architecture

    def build(self, canvas: Sequence[int]) -> tuple[bF.Graph, Any]:
        with bF.Graph() as graph:
            pixels = bF.placeholder("uint8", (1, *canvas, 3), "pixels")
            return graph, self._architecture.detect(pixels, bF.placeholder("int32", (1, 2), "filled"))

    def compile(self, canvas: Sequence[int], ipus: int | str | None, precision: str) -> Bundle:
        return compile(*self.build(canvas), ipus=ipus, precision=precision)

    def feeds(self, pixels: np.ndarray, filled: Sequence[int]) -> Any:
        return {"pixels": pixels[None], "filled": np.array([filled], np.int32)}

    def decode(self, found: Any, filled: Sequence[int]) -> tuple[np.ndarray, ...]:
        """Boxes as fractions of the photograph, scores and categories."""
        return tuple(values[0, : found.count[0]] for values in found[:3])


class _Placed(NamedTuple):
    key: Any
    size: tuple[int, ...]  # of the photograph
    canvas: tuple[int, int]
    filled: tuple[int, int]
    feeds: Any


def _most_wanted(waiting: Mapping[tuple[int, ...], list[Any]], step: int) -> tuple[int, ...] | None:
    """The canvas on which a step of every instance does the most photographs. All of them get the same answer."""
    done: Counter[tuple[int, ...]] = Counter()
    queued: Counter[tuple[int, ...]] = Counter()
    for share in instances.current().allgather([(canvas, len(items)) for canvas, items in waiting.items() if items]):
        done.update({tuple(canvas): min(count, step) for canvas, count in share})
        queued.update({tuple(canvas): count for canvas, count in share})
    return max(done, key=lambda canvas: (done[canvas], queued[canvas]), default=None)


class Detector:
    """Finds objects in photographs. A canvas is compiled when the first photograph needs it.

    Args:
        model: a name on the model hub, a folder, a file of Faster R-CNN weights, an ONNX file or a bundle.
        size: the short side that photographs are scaled to. Smaller is faster and misses more.
        revision: a branch, tag or commit on the hub, as in "owner/model@revision".
        classes: the name of each label that an ONNX file or a bundle gives.
    """

    def __init__(
        self,
        model: PathLike | Architecture = DEFAULT_MODEL,
        *,
        size: int | None = None,
        device: str | Device = "auto",
        ipus: int | str | None = None,
        replicas: int = 1,
        precision: str = "float32",
        revision: str | None = None,
        classes: Mapping[int, str] | None = None,
    ) -> None:
        if isinstance(model, (str, os.PathLike)):
            model = at_revision(model, revision)
        if size is not None and not MIN_SIZE <= size <= MAX_SIZE:
            raise DataError(f"The size must be from {MIN_SIZE} to {MAX_SIZE} pixels, not {size}.")
        self._device = device if isinstance(device, Device) else Device(device)
        self._owns_device = self._device is not device
        if not isinstance(model, (str, os.PathLike)):
            self._model: Any = BuiltDetector(model, size, classes)
        elif is_imported(model):
            self._model = ImportedDetector(model, size, classes)
        else:
            self._model = BuiltDetector(load_architecture(model), size, classes)
        self.categories, self.size = self._model.categories, self._model.size
        self._ipus, self._replicas, self._precision = ipus, replicas, precision
        self._sessions: dict[tuple[int, ...], Session] = {}
        self._closings = 0
        if ipus == "auto":  # all canvases share one device, so the largest decides
            widest = self._compile(self._model.fit(1, 100, self.size)[0])
            self._ipus = len(widest.plan.stages)

    def _compile(self, canvas: tuple[int, ...]) -> Any:
        return self._model.compile(canvas, self._ipus, self._precision)

    def _session(self, canvas: tuple[int, ...]) -> Session:
        if canvas not in self._sessions:
            self._sessions[canvas] = self._open(canvas)
        return self._sessions[canvas]

    def _open(self, canvas: tuple[int, ...]) -> Session:
        return Session(self._compile(canvas), device=self._device, replicas=self._replicas)

    def _place(self, key: Key, photo: np.ndarray) -> _Placed:
        if not isinstance(photo, np.ndarray):
            raise DataError(f"A photograph is an array, not a {type(photo).__name__}. See ipu.data.read_photo.")
        if photo.dtype != np.uint8 or photo.shape[2:] != (3,) or not photo.size:
            raise DataError(f"A photograph is uint8 [height, width, 3], not {photo.dtype}{list(photo.shape)}.")
        canvas, filled = self._model.fit(photo.shape[0], photo.shape[1], self.size)
        pixels = np.zeros((*canvas, 3), np.uint8)
        pixels[: filled[0], : filled[1]] = np.asarray(
            Image.fromarray(photo).resize(filled[::-1], Image.Resampling.BILINEAR)
        )
        return _Placed(key, photo.shape[:2], canvas, filled, self._model.feeds(pixels, filled))

    def __call__(self, photo: np.ndarray) -> Boxes:
        """The objects in one photograph, uint8 [height, width, 3]."""
        ((_, found),) = self.stream([(None, photo)])
        return found

    def stream(self, photos: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[Key, Boxes]]:
        """Yield (key, boxes) for each (key, photograph), which a thread reads and scales ahead.

        With a pipeline, replicas or instances, photographs wait for others of their canvas, so the order may change.
        The instances of a job must all call it, each with any number of photographs. They take their steps together.
        """
        job, closings = instances.current(), self._closings
        waiting: dict[tuple[int, ...], list[Any]] = defaultdict(list)
        with prefetch(self._placed(photos, closings), depth=2) as placed:
            while True:
                self._check_open(closings)
                step = max((session.step_size for session in self._sessions.values()), default=1)
                enough = step + _CHOICE * (job.count > 1)
                while all(len(items) < enough for items in waiting.values()) and (item := next(placed, None)):
                    waiting[item.canvas].append(item)
                canvas = _most_wanted(waiting, step)
                if canvas is None:
                    return
                if canvas not in self._sessions:
                    self._session(canvas)  # which tells how many photographs a step takes
                    continue
                size = self._session(canvas).step_size
                items, waiting[canvas] = waiting[canvas][:size], waiting[canvas][size:]
                yield from self._run(canvas, items)

    def _placed(self, photos: Iterable[tuple[Key, np.ndarray]], closings: int) -> Iterator[Any]:
        for key, photo in photos:
            yield self._place(key, photo)
            self._check_open(closings)

    def _check_open(self, closings: int) -> None:
        """`close` ends the streams that have begun. A later call starts afresh."""
        if self._closings != closings:
            raise Error("The detector is closed")

    def _run(self, canvas: tuple[int, ...], items: list[Any]) -> Iterator[tuple[Any, Boxes]]:
        """One step. An instance with nothing for this canvas runs it blank, or the others would wait forever."""
        feeds = [item.feeds for item in items] or [self._model.feeds(np.zeros((*canvas, 3), np.uint8), canvas)]
        for item, found in zip(items, list(self._session(canvas).stream(feeds))):
            boxes, scores, categories = self._model.decode(found, item.filled)
            yield item.key, Boxes(boxes.clip(0, 1) * np.array(item.size[::-1] * 2, np.float32), scores, categories)

    def close(self) -> None:
        self._closings += 1
        while self._sessions:
            self._sessions.popitem()[1].close()
        if self._owns_device:
            self._device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
