"""`ipu data check`."""

import json

import pytest
from click.testing import CliRunner

from ipu.cli import main
from ipu.data import check as checking
from support.detection_files import (
    coco_document,
    encoded,
    pixels,
    put,
    record,
    voc_xml,
    write_coco,
    write_records,
    write_voc,
)
from support.kitti_files import CALIBRATION, line


def check(path, *options):
    result = CliRunner().invoke(main, ["data", "check", str(path), "--json", *options], catch_exceptions=False)
    report = json.loads(result.stdout.splitlines()[-1])
    found = {finding["what"]: finding["count"] for finding in report["findings"]}
    return result.exit_code, found, report


def test_a_clean_set_is_counted_and_has_no_findings(tmp_path):
    status, found, report = check(write_voc(tmp_path), "--strict")
    assert (status, found, report["classes"]) == (0, {}, {"toothbrush": 1})
    keys = ("format", "images", "objects", "difficult", "images_without_objects", "images_decoded")
    assert [report[key] for key in keys] == ["Pascal VOC", 2, 1, 1, 1, 2]


def test_every_fault_of_a_coco_file_is_listed_at_once(tmp_path):
    document = coco_document(5)
    document["images"] += [{"id": 10, "file_name": "x.png"}, {"id": 20, "file_name": "0.png"}]
    document["images"][3]["width"] = 60
    document["categories"] += [{"id": 2, "name": "Tooth_brush"}, {"id": 3}]
    boxes = [[2, 3, 10, 5], [5, 5, 0, 4], [40, 0, 5, 5], [25, 0, 9, 5], [9, 9, -3, -3], [0.1, 0.1, 0.2, 0.2], [1, 2]]
    document["annotations"] += [{"image_id": 10, "category_id": 90, "bbox": box} for box in boxes]
    document["annotations"] += [
        {"image_id": 10, "category_id": 2, "bbox": [4, 8, 12, 4], "attributes": {"rotation": 90}},
        {"image_id": 14, "category_id": 3, "bbox": [1, 1, 2, 2], "area": 900, "segmentation": [[1, 1, 2, 2]]},
        *[{"image_id": 77, "category_id": 3, "bbox": [1, 1, 2, 2]}] * 8,
    ]
    path = write_coco(tmp_path, 6, document)
    (tmp_path / "images/1.png").unlink()
    put(tmp_path / "images/2.png", encoded(pixels())[:200])
    status, found, _ = check(path)
    assert status == 1
    assert found == {
        "image ids that repeat": 1,
        "annotations that cannot be read": 9,
        "pictures that are missing": 1,
        "pictures that cannot be used": 2,
        "rotated boxes, each read as the upright box around it": 1,
        "boxes drawn backwards, which are turned round": 1,
        "pictures that are listed more than once": 1,
        "pictures that the labels do not list": 1,
        "outlines from which no mask can be drawn": 1,
        "boxes without an area": 1,
        "boxes wholly outside their picture": 1,
        "boxes that reach outside their picture": 1,
        "boxes within the first pixel, as fractions of the picture would be": 1,
        "objects whose area is over twice their box's": 1,
        "boxes that repeat another of their class": 1,
        "classes without a name, which are matched by id": 1,
        "classes without objects": 1,
        "classes whose names differ only in spelling": 1,
    }
    text = CliRunner().invoke(main, ["data", "check", str(path)]).output
    assert "COCO: 6 pictures, 9 objects, 4 classes" in text and "0.png: toothbrush at [40, 0, 45, 5]" in text


def test_corners_given_as_a_coco_bbox(tmp_path):
    document = coco_document()
    document["annotations"][0]["bbox"] = [20, 10, 28, 18]
    path = write_coco(tmp_path, document=document)
    assert any("x1, y1, x2, y2" in what for what in check(path)[1])
    assert (check(path)[0], check(path, "--strict")[0]) == (0, 1)


def test_every_split_of_yolo_is_checked(tmp_path):
    path = put(
        tmp_path / "data.yaml", "train: images/train\nval: [images/val, images/train/a.png]\ntest: gone\nnames: [cat]"
    )
    for stem, text in {"train/a": "0 .5 .5 .2 .2", "val/b": "7 .5 .5 .2 .2\n0 50 50 9 9", "val/c": None}.items():
        put(tmp_path / f"images/{stem}.png", encoded(pixels()))
        put(tmp_path / f"labels/{stem if text else 'val/lost'}.txt", text or "")
    status, found, report = check(path)
    assert (status, report["splits"]) == (1, {"train": {"images": 1, "objects": 1}, "val": {"images": 3, "objects": 1}})
    assert found == {
        "labels that cannot be read": 2,
        "datasets that cannot be opened": 1,
        "pictures without a label file, which have no objects": 1,
        "label files without a picture, which are passed over": 1,
        "pictures that are in two splits": 1,
    }
    assert check(path, "--split", "train")[:2] == (0, {})


def test_voc_kitti_and_records_go_on_past_a_faulty_file(tmp_path):
    put(write_voc(tmp_path / "voc") / "Annotations/2.xml", "<annotation>")
    put(tmp_path / "voc/Annotations/0.xml", voc_xml("old.png"))
    assert check(tmp_path / "voc")[1] == {
        "XML files that cannot be read": 1,
        "XML files whose <filename> is not their own name": 1,
    }
    for name, text in {
        "label_2/0.txt": line(),
        "label_2/1.txt": "Car 1",
        "calib/0.txt": CALIBRATION,
        "velodyne/0.bin": "x",
        "velodyne/1.bin": "",
    }.items():
        put(tmp_path / "kitti" / name, text)
    assert check(tmp_path / "kitti")[1] == {
        "label files that cannot be read": 1,
        "frames without a file in calib": 1,
        "files in velodyne that cannot be read": 1,
        "datasets with scans and no pictures": 1,
    }
    path = write_records(tmp_path / "t", record("a", label=1, text="cat"), {"x": 1}, *[record("a", 1, label=1)] * 2)
    put(path, path.read_bytes()[:-3])
    assert check(path)[1] == {
        "damaged files": 1,
        "records that cannot be read": 1,
        "records that share an image/source_id, and are renamed": 2,
    }


@pytest.mark.parametrize("options, decoded, status", [((), 2, 0), (("--decode-all",), 4, 1)])
def test_a_large_set_is_sampled_unless_told_otherwise(tmp_path, monkeypatch, options, decoded, status):
    monkeypatch.setattr(checking, "DECODED_WHOLE", 3)
    monkeypatch.setattr(checking, "DECODED_ONE_IN", 2)
    path = write_coco(tmp_path, 4)
    put(tmp_path / "images/1.png", "damaged")
    result = check(path, *options)
    assert (result[0], result[2]["images_decoded"]) == (status, decoded)
