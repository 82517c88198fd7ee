"""The one kind of sample that every detection format is read into."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from ipu.data.findings import Findings
from ipu.data.parallel import parallel_map
from ipu.data.table import Object, Picture, Table, tabulate
from ipu.data.tfrecord import check_instance
from ipu.errors import DataError


@dataclass(frozen=True, eq=False)
class Annotation:
    """What is known of a picture without its pixels. The arrays have a row an object.

    Attributes:
        image_id: COCO's id; the label file's path in its folder, without the suffix; or a record's source id or index.
        name: the picture's name in the labels.
        area: as labelled, or else the box's.

    Boxes are not clipped to the picture, and there is no background label.
    """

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


def annotation_in(table: Table, index: int) -> Annotation:
    """Its arrays are copies, so that augmenting in place leaves the next epoch's boxes alone."""
    picture, rows = table.pictures[index], table.rows(index)
    return Annotation(
        picture.image_id,
        picture.name,
        boxes=table.corners(rows).astype(np.float32),
        labels=table.labels[rows].copy(),
        crowd=table.crowd[rows].copy(),
        difficult=table.difficult[rows].copy(),
        area=table.area[rows].astype(np.float32),
    )


class Dataset(ABC):
    """Labelled pictures, by index or as a stream. Made by `open_dataset`; safe across threads.

    `len`, indexing and iteration give each `Sample`. `categories` has the names by category id, in label order,
    `category_ids` has those ids as an array, and `files` lists the annotation or record files that were read.
    """

    _format = ""
    _split: str | None = None  # the one that was opened, if the dataset has several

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

    def _file_name(self, index: int) -> str:
        """The name of a sample's picture, even where its labels give an outdated one."""
        return self.annotation(index).name

    def _outlines(self, index: int) -> Sequence[Any]:
        """An outline or None for each of a sample's objects, or nothing."""
        return []

    def _has_outlines(self) -> bool:
        return False

    def _picture(self, index: int) -> Picture:
        item = self.annotation(index)
        columns = item.boxes, self.category_ids[item.labels], item.crowd, item.difficult, item.area
        return Picture(item.image_id, item.name, None, list(map(Object, *(column.tolist() for column in columns))))

    def _tabulate(self, findings: Findings) -> Table:
        """All the labels at once."""
        pictures = []
        for index in range(len(self)):
            try:
                pictures.append(self._picture(index))
            except DataError as error:
                findings.error("records that cannot be read", error)
                pictures.append(Picture(f"#{index}", "", None))
        return tabulate(pictures, self.categories, findings)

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
        return self._tabulate(Findings()).to_coco()


def _turns(size: int, seed: int | None, epochs: int | None, first: int, step: int) -> Iterator[tuple[int, int]]:
    """Yield (position, index) pairs."""
    positions = itertools.count(first, step) if epochs is None else range(first, epochs * size, step)
    for epoch, group in itertools.groupby(positions, lambda position: position // size):
        # NumPy freezes RandomState's output and not Generator's, and a run may resume on another NumPy.
        bits = np.random.PCG64([seed or 0, epoch])
        order = range(size) if seed is None else np.random.RandomState(bits).permutation(size)
        yield from ((position, int(order[position % size])) for position in group)
