"""Opening a detection dataset, whatever its format."""

from __future__ import annotations

import glob
import os
from pathlib import Path
from typing import Mapping

from ipu.data.coco import open_coco
from ipu.data.record_dataset import RecordDataset
from ipu.data.samples import Dataset
from ipu.data.tfrecord import Sources, is_tfrecord, tfrecord_files
from ipu.data.voc import open_voc, xml_files
from ipu.errors import DataError
from ipu.files import PathLike

_READERS = {".json": open_coco, ".xml": open_voc, ".txt": open_voc}


def open_dataset(
    path: Sources, *, images: PathLike | None = None, categories: Mapping[int, str] | None = None
) -> Dataset:
    """Open COCO JSON, Pascal VOC XML or TFRecords.

    path: a COCO file; a VOC root, folder of XML files or list of ids; TFRecord files, a folder or a pattern.
    images: the pictures' folder, if it is not in a customary place beside the annotations.
    categories: ids and names in label order, such as a training set's `categories`. By default, the
        dataset's own, by rising id.
    """
    if isinstance(path, (str, os.PathLike)):
        dataset = _open(Path(path), None if images is None else Path(images), categories)
    else:
        dataset = RecordDataset(tfrecord_files(path), categories)
    if len(dataset) == 0:
        raise DataError(f"{path}: the dataset has no images.")
    return dataset


def _open(path: Path, images: Path | None, categories: Mapping[int, str] | None) -> Dataset:
    if path.is_dir():
        if xml_files(path):
            return open_voc(path, images, categories)
        if not any(is_tfrecord(file) for file in path.iterdir() if file.is_file()):
            raise DataError(f"{path}: no VOC XML files or TFRecords are here. For COCO, name the JSON file.")
    elif reader := _READERS.get(path.suffix.lower()):
        if not path.exists():
            raise DataError(f"{path}: no such file.")
        return reader(path, images, categories)
    elif not glob.glob(str(path)) and not path.exists():
        raise DataError(f"{path}: no such file or folder, and nothing matches it as a pattern.")
    return RecordDataset(tfrecord_files(path), categories)
