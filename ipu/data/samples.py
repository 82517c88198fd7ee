"""The one kind of sample that every detection format is read into."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.data.parallel import parallel_map
from ipu.data.tfrecord import check_instance
from ipu.errors import DataError


@dataclass(frozen=True, eq=False)
class Annotation:
    """What is known of a picture without its pixels. The arrays have a row an object."""

    image_id: int | str
    name: str
    boxes: np.ndarray
    """float32 [n, 4]: x1, y1, x2, y2 in pixels."""
    labels: np.ndarray
    """int32 positions in `Dataset.categories`."""
    crowd: np.ndarray
    difficult: np.ndarray
    area: np.ndarray


@dataclass(frozen=True, eq=False)
class Sample(Annotation):
    """An annotation with its picture."""

    image: np.ndarray
    """uint8 [height, width, 3]."""


class Object(NamedTuple):
    """One object as a reader finds it."""

    box: Sequence[float]
    label: int
    crowd: bool = False
    difficult: bool = False
    area: float | None = None


def make_annotation(image_id: int | str, name: str, objects: Sequence[Object]) -> Annotation:
    """Stack `objects`, putting in order the corners of boxes that were dragged backwards."""
    corners = np.array([item.box for item in objects], np.float32).reshape(-1, 2, 2)
    if not np.isfinite(corners).all():
        raise DataError("a box has a coordinate that is not a finite number.")
    corners.sort(axis=1)
    areas = (corners[:, 1] - corners[:, 0]).prod(axis=1)
    return Annotation(
        image_id,
        name,
        boxes=corners.reshape(-1, 4),
        labels=np.array([item.label for item in objects], np.int32),
        crowd=np.array([item.crowd for item in objects], bool),
        difficult=np.array([item.difficult for item in objects], bool),
        area=np.array([item.area or area for item, area in zip(objects, areas)], np.float32),
    )


class Dataset(ABC):
    """Labelled pictures, by index or as a stream. Made by `open_dataset`; safe across threads."""

    def __init__(self, categories: Mapping[int, str], files: Sequence[Path]) -> None:
        self.categories = dict(categories)
        self.category_ids = np.array(list(categories), np.int64)
        self.files = list(files)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def annotation(self, index: int) -> Annotation:
        """A sample without its picture, which is not decoded."""

    @abstractmethod
    def __getitem__(self, index: int) -> Sample: ...

    @abstractmethod
    def _encoded(self, index: int) -> bytes:
        """A sample's picture as it is stored."""

    def _labelled_size(self, index: int) -> tuple[int, int] | None:
        """The (height, width) that a sample's labels give, if its boxes depend on it."""
        return None

    def __iter__(self) -> Iterator[Sample]:
        return self.stream()

    def stream(
        self,
        transform: Callable[[Sample, np.random.Generator], Any] | None = None,
        *,
        seed: int | None = None,
        epochs: int | None = 1,
        start: int = 0,
        instance: int = 0,
        instances: int = 1,
        workers: int | None = None,
    ) -> Iterator[Any]:
        """Yield samples, or `transform(sample, rng)` of each, prepared on `workers` threads.

        The epochs (None: no end) form one sequence, each shuffled anew if there is a `seed`. Instances take
        turns at it from position `start`, so resuming needs only the number of samples that they have
        consumed together. `rng` depends on the seed and the position alone.
        """
        check_instance(instance, instances)
        for name, value in {"seed": seed, "epochs": epochs, "start": start}.items():
            if value is not None and value < 0:
                raise DataError(f"stream: {name} is {value}; it must not be negative.")

        def prepare(turn: tuple[int, int]) -> Any:
            position, index = turn
            if transform is None:
                return self[index]
            return transform(self[index], np.random.default_rng([seed or 0, position]))

        turns = _turns(len(self), seed, epochs, start + instance, instances)
        return parallel_map(prepare, turns, workers=workers)

    def to_coco(self) -> dict[str, Any]:
        """The ground truth as parsed COCO JSON. Difficult objects become crowds, which COCO AP ignores."""
        images = []
        objects: list[dict[str, Any]] = []
        for index in range(len(self)):
            item = self.annotation(index)
            images.append({"id": item.image_id, "file_name": item.name})
            images[-1].update(zip(("height", "width"), self._labelled_size(index) or ()))
            rows = zip(item.boxes.tolist(), item.labels, item.crowd | item.difficult, item.area.tolist())
            for (x1, y1, x2, y2), label, crowd, area in rows:
                ids = {"id": len(objects) + 1, "image_id": item.image_id}
                box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": area, "iscrowd": int(crowd)}
                objects.append({**ids, "category_id": int(self.category_ids[label]), **box})
        categories = [{"id": key, "name": name} for key, name in self.categories.items()]
        return {"images": images, "annotations": objects, "categories": categories}


def _turns(size: int, seed: int | None, epochs: int | None, first: int, step: int) -> Iterator[tuple[int, int]]:
    """Yield (position, index) pairs."""
    positions = itertools.count(first, step) if epochs is None else range(first, epochs * size, step)
    for epoch, group in itertools.groupby(positions, lambda position: position // size):
        # NumPy freezes RandomState's output and not Generator's, and a run may resume on another NumPy.
        bits = np.random.PCG64([seed or 0, epoch])
        order = range(size) if seed is None else np.random.RandomState(bits).permutation(size)
        yield from ((position, int(order[position % size])) for position in group)


def class_name(typed: str) -> str:
    """A name without the stray or non-breaking spaces that would split one class in two."""
    return " ".join(typed.split())


class Labels:
    """Turns a file's category ids or names into positions in `categories`."""

    def __init__(self, categories: Mapping[int, str]) -> None:
        self.categories = categories
        self._by_id = {key: label for label, key in enumerate(categories)}
        self._by_name = {name: label for label, name in enumerate(map(class_name, categories.values()))}

    def find(self, key: int | None, name: str | None) -> int:
        """Names decide, since tools number the same classes differently from one export to the next."""
        label = None if key is None else self._by_id.get(key)
        if name and (label is None or self.categories[key or 0] != name):
            label = self._by_name.get(class_name(name))
        if label is None:
            known = ", ".join(f"{key} ({name})" for key, name in self.categories.items())
            raise DataError(f"the category {name or key!r} is not among the dataset's: {known}.")
        return label
