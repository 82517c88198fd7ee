"""How `ipu detect --annotations` pairs photographs and classes with a dataset's."""

import json

import pytest
from click.testing import CliRunner

from ipu.cli import main
from ipu.data import find_photos, open_dataset
from ipu.errors import DataError
from ipu.jobs.ground_truth import GroundTruth
from support.detection_files import coco_document, encoded, pixels, put, record, voc_xml, write_coco, write_records
from support.detr import write_tiny_detr


def paired(photos, annotations, **options):
    listing, truth = find_photos(photos), GroundTruth(open_dataset(annotations, **options))
    truth.pair(listing)
    return {photo.name: truth.image_id(photo) for photo in listing}


def test_voc_files_renamed_together_and_namesakes_in_subfolders(tmp_path):
    for stem, stated in {"1": "2.png", "2": "IMG_7.jpg", "a/1": "1.png", "b/1": "1.png"}.items():
        put(tmp_path / f"Annotations/{stem}.xml", voc_xml(stated))
        for folder in ("JPEGImages", "foggy"):
            put(tmp_path / f"{folder}/{stem}.png", encoded(pixels()))
    for folder in ("JPEGImages", "foggy"):
        assert paired(tmp_path / folder, tmp_path) == {f"{stem}.png": stem for stem in ("1", "2", "a/1", "b/1")}
        assert paired(tmp_path / folder / "b", tmp_path) == {"1.png": "b/1"}


def test_a_namesake_in_another_split_is_not_the_picture(tmp_path):
    path = put(tmp_path / "annotations/instances_val.json", json.dumps(coco_document(1)))
    for folder in ("train", "val", "val_fog"):
        put(tmp_path / folder / "0.png", encoded(pixels()))
    assert paired(tmp_path, path) == {"train/0.png": None, "val/0.png": 10, "val_fog/0.png": None}
    assert [paired(tmp_path / folder, path)["0.png"] for folder in ("train", "val_fog")] == [None, 10]


def test_one_file_under_two_ids_is_refused(tmp_path):
    document = coco_document()
    document["images"][1]["file_name"] = "0.png"
    with pytest.raises(DataError, match="0.png matches both image 10 and image 11"):
        paired(tmp_path / "images", write_coco(tmp_path, document=document))


def test_records_are_paired_by_place_id_or_name(tmp_path):
    renumbered = {**record("10", label=1), "image/filename": "1.png"}
    path = write_records(
        tmp_path / "t.tfrecord", record("10", label=1), renumbered, record("0.png", label=1), record(label=1)
    )
    assert list(paired(path, write_coco(tmp_path)).values()) == [10, 11, 10, None]
    assert list(paired(path, path).values()) == ["10#0", "10#1", "0.png", 3]
    assert paired(tmp_path / "images", path) == {"0.png": "0.png", "1.png": "10#1"}


@pytest.mark.parametrize(
    "theirs, ids, doubt",
    [
        ({1: "aeroplane", 2: "Dining_Table"}, {5: 1, 67: 2}, ""),
        ({5: None, 67: None}, {5: 5, 67: 67}, "5 as airplane, 67 as dining table"),
        ({5: "bee", 6: "airplane"}, {5: 6, 67: 67}, "no class for bee"),
        ({67: "bee"}, {5: 5}, "no class for bee"),
    ],
)
def test_classes_are_matched_by_name_and_without_one_by_id(theirs, ids, doubt):
    objects = [{"image_id": 1, "category_id": key, "bbox": [0, 0, 1, 1]} for key in theirs]
    categories = [{"id": key, "name": name} for key, name in theirs.items()]
    truth = GroundTruth({"images": [{"id": 1}], "categories": categories, "annotations": objects})
    model = {5: "airplane", 67: "dining table"}
    doubts = " ".join(truth.doubts(model))
    assert truth.category_ids(model) == ids and doubt in doubts and bool(doubts) == bool(doubt)


def test_detections_made_without_annotations_have_the_datasets_ids(tmp_path):
    path = write_records(tmp_path / "t.tfrecord", *(record(key, label=1) for key in ("a", "a", None)))
    arguments = [
        "detect",
        path,
        "--model",
        write_tiny_detr(tmp_path / "model"),
        "--size",
        64,
        "--out",
        tmp_path / "out",
    ]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    detections = json.loads((tmp_path / "out/detections.json").read_text())
    assert (
        {row["image_id"] for row in detections}
        == {sample.image_id for sample in open_dataset(path)}
        == {"a#0", "a#1", 2}
    )
    assert CliRunner().invoke(main, ["eval", "coco", str(path), str(tmp_path / "out/detections.json")]).exit_code == 0
