"""YOLO's text format, in each tool's layout."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu.data import open_dataset
from ipu.errors import DataError
from ipu.jobs.training.batches import open_datasets
from ipu.jobs.training.config import read_config
from support.detection_files import HEIGHT, WIDTH, contents, encoded, pixels, put

LINE, DOG = "1 0.5 0.25 0.2 0.3\n", [("dog", [12, 2, 18, 8])]
NAMES = "names: [cat, dog]\n"


def write(root, files, pictures="images/train", labels="labels/train", line=LINE):
    """Picture a has a dog, and picture b has no label file."""
    for seed, stem in enumerate("ab"):
        put(root / pictures / f"{stem}.png", encoded(pixels(seed)))
    put(root / labels / "a.txt", line)
    first, *_ = (put(root / name, text) for name, text in files.items())
    return first


@pytest.mark.parametrize(
    "files, pictures, labels",
    [
        (
            {"data.yaml": "path: ../pets\ntrain: images/train\nval:\nnames:\n  0: cat\n  1: dog"},
            "images/train",
            "labels/train",
        ),
        (
            {"data.yaml": "train: ../train/images\nnc: 2\nnames: ['cat', 'dog']\nroboflow: {}"},
            "train/images",
            "train/labels",
        ),
        ({"dataset.yaml": "path: /home/me/export\ntrain: ./images/train/\n" + NAMES}, "images/train", "labels/train"),
        ({"data.yaml": "\ufefftrain: C:\\sets\\pets\\train\\images\r\n" + NAMES}, "train/images", "train/labels"),
        ({"pets.yml": "path: pets\ntrain: [images/train]\n" + NAMES}, "pets/images/train", "pets/labels/train"),
        (
            {
                "data.yaml": "path: .\nTrain: Train.txt\n" + NAMES,
                "Train.txt": "data/images/Train/a.png\n./images/Train/b.png",
            },
            "images/Train",
            "labels/Train",
        ),
        (
            {
                "obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/",
                "obj.names": "cat\ndog\n",
                "train.txt": "data/obj_train_data/a.png\r\ndata/obj_train_data/b.png\r\n",
            },
            "obj_train_data",
            "obj_train_data",
        ),
        ({"classes.txt": "cat\ndog\n", "notes.json": "{}"}, "images", "labels"),
        ({"classes.txt": "cat\r\ndog"}, "", ""),
        ({"images.txt": "data/a.png\ndata/b.png", "obj.names": "cat\ndog"}, "data", "data"),
    ],
    ids=[
        "Ultralytics",
        "Roboflow",
        "FiftyOne",
        "Windows",
        "path",
        "CVAT",
        "Darknet",
        "Label Studio",
        "labelImg",
        "FiftyOne v4",
    ],
)
def test_each_tools_export_opens_by_its_file_and_by_its_folder(tmp_path, files, pictures, labels):
    for path in (write(tmp_path / "export", files, pictures, labels), tmp_path / "export"):
        dataset = open_dataset(path)
        assert (contents(dataset), dataset.categories) == ({"a": DOG, "b": []}, {0: "cat", 1: "dog"})
        np.testing.assert_array_equal([sample.image for sample in dataset], [pixels(0), pixels(1)])


@pytest.mark.parametrize(
    "line, settings",
    [
        ("\ufeff1.0\t5e-1 .25  0.2 0.3 \r\n\r\n", ""),
        ("1 0.5 0.25 0.2 0.3 0.87", ""),
        ("1 0.4 0.1 0.6 0.1 0.5 0.4", ""),
        ("1 0.5 0.1 0.6 0.25 0.5 0.4 0.4 0.25", ""),
        ("1 0.5 0.25 0.2 0.3 0.9 0.9 2 0 0 0", "kpt_shape: [2, 3]"),
        ("1 0.5 0.25 0.2 0.3 0.9 0.9 0.1 0.1", "kpt_shape: [2, 2]"),
    ],
    ids=["typed", "score", "polygon", "rotated", "pose", "pose without visibility"],
)
def test_every_kind_of_line_gives_its_box(tmp_path, line, settings):
    path = write(tmp_path, {"data.yaml": f"train: images/train\n{NAMES}{settings}"}, line=line)
    assert contents(open_dataset(path))["a"] == DOG


@given(
    st.lists(st.tuples(st.integers(0, 14), st.integers(0, 9), st.integers(15, 30), st.integers(10, 20)), max_size=4),
    st.booleans(),
)
def test_fractions_are_of_the_upright_picture(tmp_path_factory, boxes, turned):
    fractions = [
        ((x1 + x2) / 2 / WIDTH, (y1 + y2) / 2 / HEIGHT, (x2 - x1) / WIDTH, (y2 - y1) / HEIGHT)
        for x1, y1, x2, y2 in boxes
    ]
    text = "".join("0 {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in fractions)
    path = write(tmp_path_factory.mktemp("yolo"), {"data.yaml": "train: images/train\nnc: 1"}, line=text)
    if turned:
        put(path.parent / "images/train/a.png", encoded(np.rot90(pixels()), orientation=6))
    sample = open_dataset(path)[0]
    np.testing.assert_allclose(sample.boxes, np.reshape(boxes, (-1, 4)), atol=1e-3)
    np.testing.assert_array_equal(sample.image, pixels())


def test_names_stay_text(tmp_path):
    path = write(tmp_path, {"data.yaml": "train: images/train\nnames: [no, 010, 1.50, 猫]"})
    assert open_dataset(path).categories == {0: "no", 1: "010", 2: "1.50", 3: "猫"}


def test_subfolders_dots_and_letter_case(tmp_path):
    path = write(tmp_path, {"data.yaml": "train: images/train\n" + NAMES})
    for picture, label in {"clip/a.png": None, "x_jpg.rf.1f.PNG": "X_jpg.rf.1f.TXT", "A.png": None}.items():
        put(tmp_path / "images/train" / picture, encoded(pixels()))
        if label:
            put(tmp_path / "labels/train" / label, LINE)
    assert contents(open_dataset(path)) == {"A": [], "a": DOG, "b": [], "x_jpg.rf.1f": DOG, "clip/a": []}


def test_pictures_kept_elsewhere(tmp_path):
    path = write(tmp_path / "export", {"data.yaml": "train: images/train\n" + NAMES}, pictures="../photos")
    with pytest.raises(DataError, match="'images/train', which is not under .*--images"):
        open_dataset(path)
    assert contents(open_dataset(path, images=tmp_path / "photos")) == {"a": DOG, "b": []}


@pytest.mark.parametrize("train, other", [("images/train", "val/c.png"), ("train.txt", "train/c.png")])
def test_a_given_folder_of_pictures_brings_in_no_other_split(tmp_path, train, other):
    files = {"data.yaml": f"train: {train}\n{NAMES}", "train.txt": "images/train/a.png\nimages/train/b.png"}
    path = write(tmp_path / "export", files, pictures="../photos/train")
    put(tmp_path / "photos" / other, encoded(pixels()))
    assert contents(open_dataset(path, images=tmp_path / "photos")) == {"a": DOG, "b": []}


def test_classes_are_found_above_a_splits_folder_and_in_it(tmp_path):
    write(tmp_path / "a", {"data.yaml": NAMES}, "valid/images", "valid/labels")
    write(tmp_path / "b", {"train/_darknet.labels": "cat\ndog", "settings.yaml": "rate: 1"}, "train", "train")
    assert [contents(open_dataset(tmp_path / path))["a"] for path in ("a/valid", "b")] == [DOG, DOG]


def test_training_takes_each_split_from_one_file(tmp_path):
    path = write(tmp_path, {"data.yaml": "train: images/train\nval: images/val\n" + NAMES})
    config = "[data]\ntrain = 'data.yaml'\nvalidation = 'data.yaml'\n{}\n"
    config += "[training]\nsteps = 1\n[optimizer]\nlearning_rate = 1"
    write(tmp_path, {"run.toml": config.format("")}, "images/val", "labels/val", "0" + LINE[1:])
    put(tmp_path / "swapped.toml", config.format("train_split = 'valid'\nvalidation_split = 'train'"))
    for name, expected in {"run.toml": [[1], [0]], "swapped.toml": [[0], [1]]}.items():
        datasets = open_datasets(read_config(tmp_path / name).data, tmp_path)
        assert [dataset[0].labels.tolist() for dataset in datasets] == expected
    with pytest.raises(DataError, match="no split 'test'. Its splits are train, val"):
        open_dataset(path, split="test")


@pytest.mark.parametrize(
    "settings, line, message",
    [
        (NAMES, "2 0.5 0.5 0.1 0.1", "a.txt, line 1: there is no class 2; .*data.yaml has 0 to 1"),
        (NAMES, "0.5 0.5 0.1 0.1 1", "there is no class 0.5"),
        (NAMES, "\n1 15 5 6 6", "line 2: 15 is not a fraction"),
        (NAMES, "1 0,5 0,5 0,1 0,1", "'0,5'"),
        (NAMES, "1 0.5 0.5 0.1", "found 4 numbers"),
        (NAMES, "1 0.5 0.5 0.1 0.1 45", "a track's id or a rotation"),
        (NAMES, "1 0.5 0.5 0.1 0.1 0.5 0.5 2 0.5 0.5 2", "must give kpt_shape"),
        (NAMES + "nc: 3", LINE, "3 classes .nc., but names 2"),
        ("nc: 999999999", LINE, "up to 100,000"),
        ("names: cat, dog", LINE, "neither a list of classes nor a file"),
        ("names: [[cat]]", LINE, "where a name is expected"),
        ("", LINE, "neither 'names' nor 'nc'"),
        ("names: [cat", LINE, "not valid YAML"),
    ],
)
def test_refusals(tmp_path, settings, line, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write(tmp_path, {"data.yaml": f"train: images/train\n{settings}"}, line=line))


@pytest.mark.parametrize(
    "files, pictures, labels, message",
    [
        ({"data.yaml": "train: images/train\n" + NAMES}, "images/train", "lables/train", "no picture has a label file"),
        ({"data.yaml": "train: images/train\n" + NAMES}, "images/train", "labels", "a.txt is not in its picture's"),
        ({"data.yaml": "train: images/train\n" + NAMES}, "images/train", "labels/training", "a.txt is not in its"),
        ({"data.yaml": "train: images/train\n" + NAMES}, "images/train/clip", "labels/train", "a.txt is not in its"),
        ({"data.yaml": "train: /old/train/images\n" + NAMES}, "images", "labels", "which is not under"),
        (
            {"data.yaml": "train: t.txt\n" + NAMES, "t.txt": "images/c.png"},
            "images",
            "labels",
            "t.txt, line 1: the picture",
        ),
        ({"data.yaml": "train: ../images\n" + NAMES, "../images/c.png": ""}, "images", "labels", "could be"),
        ({"classes.txt": "cat\n\ndog"}, "images", "labels", "line 2 is empty"),
    ],
)
def test_a_layout_is_not_guessed_at(tmp_path, files, pictures, labels, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write(tmp_path / "export", files, pictures, labels))


def test_a_test_split_may_have_no_labels_and_the_training_splits_names(tmp_path):
    path = write(tmp_path, {"data.yaml": "train: images/train\ntest: images/test\n" + NAMES})
    put(tmp_path / "images/test/a.png", encoded(pixels()))
    assert [len(sample.boxes) for sample in open_dataset(path, split="test")] == [0]
