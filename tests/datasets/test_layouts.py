"""Each split's labels find that split's pictures, however the folders are arranged."""

import json

import pytest
from numpy.testing import assert_array_equal

from ipu.data import open_dataset
from ipu.errors import DataError
from support.detection_files import encoded, pixels, put, voc_xml
from support.kitti_files import line

OWN, OTHER = encoded(pixels(1)), encoded(pixels(2))
VOC, KITTI = voc_xml("0.png"), line()


def coco(*names):
    return json.dumps({"images": [{"id": name, "file_name": f"{name}.png"} for name in names or "0"]})


def write(root, files):
    for name, content in files.items():
        put(root / name, content)


@pytest.mark.parametrize(
    "files, path, split",
    [
        ({"annotations/instances_val2017.json": coco(), "val2017/0.png": OWN}, "", "val"),
        ({"val.json": coco(), "images/valid/0.png": OWN, "images/train/0.png": OTHER}, "val.json", None),
        ({"val_labels.json": coco(), "val/0.png": OWN, "train/0.png": OTHER}, "val_labels.json", None),
        ({"validation/labels.json": coco(), "validation/data/0.png": OWN, "train/labels.json": coco()}, "", "val"),
        ({"result.json": coco(), "0.png": OWN, "config.xml": "<View/>", "detections.json": "[]"}, "", None),
        ({"V/Annotations/0.xml": VOC, "V/JPEGImages/0.png": OWN, "V/ImageSets/Main/val.txt": "0"}, "", "val"),
        ({"labels/val/0.xml": VOC, "images/val/0.png": OWN, "images/train/0.png": OTHER}, "labels/val", None),
        ({"labels/0.xml": VOC, "data/0.png": OWN}, "labels", None),
        ({"val/labels/0.txt": KITTI, "val/images/0.png": OWN, "train/labels/1.txt": KITTI}, "", "val"),
        ({"training/label_2/0.txt": KITTI, "training/image_2/0.png": OWN, "ImageSets/val.txt": "0"}, "training", "val"),
    ],
)
def test_the_picture_is_the_splits_own(tmp_path, files, path, split):
    write(tmp_path, files)
    (sample,) = open_dataset(tmp_path / path, split=split)
    assert_array_equal(sample.image, pixels(1))


@pytest.mark.parametrize(
    "files, path",
    [
        ({"val_labels.json": coco("0", "1"), "val/1.png": OWN, "train/0.png": OTHER}, "val_labels.json"),
        ({"VOC2012/Annotations/0.xml": VOC, "VOC2012/SegmentationClass/0.png": OTHER}, ""),
    ],
)
def test_no_namesake_stands_in_for_a_missing_picture(tmp_path, files, path):
    write(tmp_path, files)
    with pytest.raises(DataError, match="is not under"):
        open_dataset(tmp_path / path)[0]


def test_two_folders_of_one_split_are_not_chosen_between(tmp_path):
    write(tmp_path, {"train_labels.json": coco(), "train_gt/0.png": OTHER, "train_photos/0.png": OWN})
    with pytest.raises(DataError, match="could be"):
        open_dataset(tmp_path / "train_labels.json")[0]
