"""The training pictures as the graph's feeds, in an order that depends on nothing but the seed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Iterator, Mapping

import numpy as np
from PIL import Image

from ipu import instances
from ipu.data.datasets import open_dataset, read_dataset
from ipu.data.findings import Request
from ipu.data.samples import Dataset, Sample
from ipu.errors import DataError
from ipu.jobs.training.config import Config, Data
from ipu.jobs.training.shapes import write_shapes
from ipu.models.faster_rcnn.detector import fit_inside

MAX_OBJECTS = 2000
_WORKERS = 16


def open_datasets(data: Data, folder: Path) -> tuple[Dataset, Dataset | None]:
    """The training set and the validation set. Shapes are drawn into `folder` unless they are there already."""
    if data.shapes:
        files = [folder / "shapes" / f"{name}.json" for name in ("train", "validation")]
        for seed, (file, count) in enumerate(zip(files, data.shapes)):
            if instances.current().index == 0 and not (file.exists() and len(_open_shapes(file)) == count):
                write_shapes(file, count, seed)
        instances.current().barrier()
        return _open_shapes(files[0]), _open_shapes(files[1])
    train = open_dataset(str(data.train), images=data.train_images, split=data.train_split)
    if data.validation is None:
        return train, None
    images = Path(data.validation_images) if data.validation_images else None
    validation = read_dataset(
        data.validation, Request(images, train.categories, data.validation_split, usual_split="val")
    )
    validation[0]  # so that a wrong folder of pictures shows now, and not hours into the run
    return train, validation


def _open_shapes(file: Path) -> Dataset:
    return open_dataset(file, images=file.with_suffix(""))


def most_objects(dataset: Dataset) -> int:
    """The room that the graph needs for one picture's objects."""
    annotations = map(dataset.annotation, range(len(dataset)))
    count, name = max((int((~item.crowd).sum()), item.name) for item in annotations)
    if not count:
        raise DataError(f"{dataset.files[0]}: no training picture has an object, other than crowds.")
    if count > MAX_OBJECTS:
        raise DataError(f"{name} has {count:,} objects, and the limit is {MAX_OBJECTS:,}. Cut it into tiles.")
    return count


def prepare(
    sample: Sample, rng: np.random.Generator, config: Config, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """One picture's row of each feed in `shapes`. Crowds, and boxes with no area in the picture, are left out."""
    flip = config.data.flip and rng.random() < 0.5
    zoom = rng.uniform(config.data.smallest_zoom, 1)
    height, width = fit_inside(sample.image.shape[:2], np.multiply(config.model.image_size, zoom))
    resized = np.asarray(Image.fromarray(sample.image).resize((width, height), Image.Resampling.BILINEAR))
    pixels = np.zeros(shapes["pixels"][1:], np.uint8)
    pixels[:height, :width] = resized[:, ::-1] if flip else resized
    fractions = (sample.boxes / np.tile(sample.image.shape[1::-1], 2)).clip(0, 1)
    if flip:
        fractions[:, ::2] = 1 - fractions[:, 2::-2]
    boxes = (fractions * np.tile([width, height], 2)).astype(np.float32)
    usable = ~sample.crowd & (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    spare = shapes["labels"][1] - usable.sum()
    ranks = {name: shape[1] for name, shape in shapes.items() if name.endswith("_ranks")}
    return {
        "pixels": pixels,
        "filled": np.array([height, width], np.int32),
        "boxes": np.pad(boxes[usable], [(0, spare), (0, 0)]),
        "labels": np.pad(sample.labels[usable] + 1, (0, spare)),
        **{name: rng.permutation(count).astype(np.float32) for name, count in ranks.items()},
    }


def micro_batches(
    dataset: Dataset, config: Config, shapes: Mapping[str, tuple[int, ...]], position: int
) -> Iterator[dict[str, np.ndarray]]:
    """This instance's feeds, without end, after the whole job has seen `position` pictures.

    Instances take turns by micro-batch, so the same pictures share one however many instances there are.
    """
    job, rows = instances.current(), config.training.micro_batch
    streams = [
        dataset.stream(
            lambda sample, rng: prepare(sample, rng, config, shapes),
            seed=config.training.seed,
            epochs=None,
            start=position,
            instance=job.index * rows + row,
            instances=job.count * rows,
            workers=max(1, min(len(os.sched_getaffinity(0)), _WORKERS) // rows),
        )
        for row in range(rows)
    ]
    for pictures in zip(*streams):
        yield {name: np.stack([picture[name] for picture in pictures]) for name in shapes}
