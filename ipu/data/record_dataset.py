"""Datasets read from TFRecords, and written to them."""

from __future__ import annotations

import io
import itertools
import tempfile
from array import array
from bisect import bisect_right
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Mapping, Sequence

import numpy as np
from PIL import Image

from ipu.data import tfrecord
from ipu.data.decoder import BOX_KEYS, flags, per_object, read_objects
from ipu.data.example import Features, as_image_id, make_example
from ipu.data.pixels import decode_image, open_image, orientation
from ipu.data.samples import Annotation, Dataset, Labels, Object, Sample, make_annotation
from ipu.data.tfrecord import Place
from ipu.errors import DataError

FORMAT_VERSION = 1
_LABEL, _TEXT = "image/object/class/label", "image/object/class/text"


class RecordDataset(Dataset):
    """Random access through an index of 8 bytes a record. Gzipped files are unpacked to a temporary folder."""

    def __init__(self, files: Sequence[Path], categories: Mapping[int, str] | None) -> None:
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._plain = [self._unzipped(file, number) for number, file in enumerate(files)]
        self._offsets = array("q")
        self._firsts = []
        for file in self._plain:
            self._firsts.append(len(self._offsets))
            self._offsets.extend(place.offset for place, _ in tfrecord.scan(file, itertools.repeat(False)))
        self.files = list(files)
        self._labels = Labels(self._find_categories() if categories is None else categories)
        super().__init__(self._labels.categories, files)

    def __len__(self) -> int:
        return len(self._offsets)

    def annotation(self, index: int) -> Annotation:
        with self._features(index) as features:
            with open_image(features.required("image/encoded", "bytes"), "image/encoded") as image:
                width, height = image.size
            return self._annotation(index, features, height, width)

    def __getitem__(self, index: int) -> Sample:
        with self._features(index) as features:
            image = decode_image(features.required("image/encoded", "bytes"), "image/encoded")
            return Sample(**vars(self._annotation(index, features, *image.shape[:2])), image=image)

    def _encoded(self, index: int) -> bytes:
        with self._features(index) as features:
            return features.required("image/encoded", "bytes")

    def _annotation(self, index: int, features: Features, height: int, width: int) -> Annotation:
        found = read_objects(features, height * width)
        boxes = found["boxes"][:, [1, 0, 3, 2]] * [width, height, width, height]
        labels = [self._labels.find(key, name) for key, name in _classes(features)]
        difficult = flags(features, "image/object/difficult", len(boxes))
        objects = list(map(Object, boxes, labels, found["is_crowd"], difficult, found["area"]))
        source_id = features.text("image/source_id") or str(index % len(self))
        return make_annotation(as_image_id(source_id), features.text("image/filename") or source_id, objects)

    @contextmanager
    def _features(self, index: int) -> Iterator[Features]:
        """A record's features. An error in the block gets the record's place."""
        index = range(len(self))[index]
        file = bisect_right(self._firsts, index) - 1
        place = Place(self.files[file], index - self._firsts[file], self._offsets[index])
        with open(self._plain[file], "rb") as stream:
            stream.seek(place.offset)
            record = tfrecord.read_record(stream, place)
        try:
            yield Features(record)
        except DataError as error:
            raise DataError(f"{place}: {error}") from None

    def _unzipped(self, file: Path, number: int) -> Path:
        if not tfrecord.is_gzipped(file):
            return file
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="ipu-tfrecords-")
        plain = Path(self._scratch.name, str(number))
        with open(plain, "wb") as stream:
            stream.writelines(map(tfrecord.frame, tfrecord.read_tfrecords(file)))
        return plain

    def _find_categories(self) -> dict[int, str]:
        """Our own files list them in their first record. Any other file has to be read through."""
        names: dict[int, str] = {}
        for first, end in zip(self._firsts, [*self._firsts[1:], len(self)]):
            for index in range(first, end):
                with self._features(index) as features:
                    table = _category_table(features)
                    for key, name in table or _classes(features):
                        if name and names.get(key) not in (None, "", name):
                            raise DataError(f"class {key} is {name!r} here, but {names[key]!r} earlier.")
                        names[key] = name or names.get(key, "")
                if table:
                    break
        return {key: names[key] or str(key) for key in sorted(names)}


def sample_record(dataset: Dataset, index: int, *, first_in_file: bool) -> bytes:
    """A sample as a tf.Example in the Model Garden's layout."""
    sample = dataset[index]
    height, width = sample.image.shape[:2]
    encoded, format = _portable(dataset._encoded(index), sample.image)
    fractions = (sample.boxes / [width, height, width, height])[:, [1, 0, 3, 2]]
    ids = dataset.category_ids[sample.labels]
    features = {
        "image/encoded": encoded,
        "image/format": format,
        "image/filename": sample.name,
        "image/source_id": str(sample.image_id),
        "image/height": height,
        "image/width": width,
        **dict(zip(BOX_KEYS, fractions.T)),
        _LABEL: ids,
        _TEXT: [dataset.categories[key] for key in ids],
        "image/object/is_crowd": sample.crowd,
        "image/object/difficult": sample.difficult,
        "image/object/area": sample.area,
    }
    if first_in_file:
        features["ipu/version"] = FORMAT_VERSION
        features["ipu/category/id"] = dataset.category_ids
        features["ipu/category/name"] = list(dataset.categories.values())
    return make_example(features)


def _portable(encoded: bytes, pixels: np.ndarray) -> tuple[bytes, str]:
    """The stored bytes if TensorFlow would decode them to `pixels`, and otherwise a PNG."""
    with open_image(encoded) as image:
        if image.format in ("JPEG", "PNG") and image.mode in ("RGB", "L") and orientation(image) == 1:
            return encoded, image.format.lower()
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue(), "png"


def _classes(features: Features) -> list[tuple[int, str]]:
    """Each object's class id and name; the name may be empty."""
    keys = features.values(_LABEL, "int64").tolist()
    names = per_object(features, _TEXT, "bytes", len(keys), default=[b""] * len(keys))
    return [(key, name.decode(errors="replace")) for key, name in zip(keys, names)]


def _category_table(features: Features) -> list[tuple[int, str]]:
    version = features.optional("ipu/version", "int64", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise DataError(f"written in format {version}, but this reads {FORMAT_VERSION}. Upgrade ipu-deploy.")
    names = [name.decode(errors="replace") for name in features.values("ipu/category/name", "bytes")]
    return list(zip(features.values("ipu/category/id", "int64").tolist(), names))
