"""COCO, VOC and KITTI as labelling tools write them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pycocotools import mask as coco_mask

from ipu.data import open_dataset, read_kitti_calibration, read_kitti_labels
from ipu.errors import DataError
from ipu.metrics import coco_ap, kitti_ap, voc_ap
from support.detection_files import coco_document, contents, encoded, pixels, put, voc_xml, write_coco
from support.eval_files import coco_result
from support.kitti_files import CALIBRATION, line

BOX = "<bndbox><xmin>3</xmin><ymin>4</ymin><xmax>12</xmax><ymax>8</ymax></bndbox>"
CAT = f"<object><name>cat</name>{BOX}</object>"


def with_object(**fields):
    return {**coco_document(), "annotations": [{"image_id": 10, "category_id": 90, **fields}]}


@pytest.mark.parametrize(
    "fields, box",
    [
        (dict(segmentation=[[2, 3, 5, 3, 5, 5], [8, 6, 12, 6, 12, 8]]), [2, 3, 12, 8]),
        (dict(bbox=None, segmentation=[2, 3, 12, 3, 5, 8]), [2, 3, 12, 8]),
        (dict(bbox=[0, 0, 0, 0], segmentation=[[2, 3, 12, 3, 5, 8]]), [2, 3, 12, 8]),
        (dict(segmentation=[[[2, 3], [12, 3], [5, 8]]]), [2, 3, 12, 8]),
        (dict(segmentation={"size": [20, 30], "counts": [43, 5, 15, 5, 532]}), [2, 3, 4, 8]),
        (dict(keypoints=[2, 3, 2, 0, 0, 0, 12, 8, 1]), [2, 3, 12, 8]),
        (dict(bbox=[4, 8, 12, 4], attributes={"occluded": False, "rotation": 90.0}), [8, 4, 12, 16]),
        (dict(bbox=[4, 8, 12, 4], attributes={"rotation": 180}), [4, 8, 16, 12]),
        (dict(bbox=[4, 8, 12, 4], attributes={"rotation": "left"}), [4, 8, 16, 12]),
        (dict(bbox=[5, 5, 10, 10], attributes={"rotation": 315}), 10 + np.sqrt(50) * np.array([-1, -1, 1, 1])),
        (
            dict(bbox=[4, 8, 12, 4], attributes={"rotation": 90}, segmentation=[[4, 8, 16, 8, 16, 12, 4, 12]]),
            [8, 4, 12, 16],
        ),
        (
            dict(bbox=[8, 4, 4, 12], attributes={"rotation": 70}, segmentation=[[8, 10, 10, 4, 12, 10, 10, 16]]),
            [8, 4, 12, 16],
        ),
        (dict(bbox=[2, 3, 10, 5], iscrowd="false", image_id=10.0), [2, 3, 12, 8]),
    ],
)
def test_the_dataset_and_both_metrics_see_the_same_box(tmp_path, fields, box):
    path = write_coco(tmp_path, document=with_object(**fields))
    assert_allclose(open_dataset(path)[0].boxes, [box], atol=1e-5)
    found = [coco_result(10, 90, [box[0], box[1], box[2] - box[0], box[3] - box[1]])]
    assert (coco_ap(path, found).ap, voc_ap(path, found, iou_threshold=0.99).ap) == pytest.approx((1, 1))


@given(st.integers(0, 10_000), st.floats(0.01, 0.3))
def test_the_box_of_packed_run_lengths_is_the_one_around_their_pixels(tmp_path_factory, seed, share):
    mask = np.random.default_rng(seed).random((7, 40)) < share**2
    mask[3, 20] = True
    packed = coco_mask.encode(np.asfortranarray(mask.astype(np.uint8)))
    document = with_object(segmentation={"size": [7, 40], "counts": packed["counts"].decode()})
    dataset = open_dataset(put(tmp_path_factory.mktemp("coco") / "a.json", json.dumps(document)))
    rows, columns = np.nonzero(mask)
    assert dataset.annotation(0).boxes.tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


def test_an_odd_annotation_among_thousands_keeps_its_place(tmp_path):
    document = coco_document()
    document["annotations"] = [{"image_id": 10 + n % 2, "category_id": 1, "bbox": [n, 0, 1, 1]} for n in range(5000)]
    document["annotations"][3000] = {"image_id": "10", "category_id": 1, "segmentation": [[3000, 0, 3001, 0, 3001, 1]]}
    path = write_coco(tmp_path, document=document)
    assert open_dataset(path).annotation(0).boxes[:, 0].tolist() == list(range(0, 5000, 2))
    document["annotations"][4500]["bbox"] = "1234"
    with pytest.raises(DataError, match=r"annotations\[4500\]: its bbox is '1234'"):
        open_dataset(write_coco(tmp_path, document=document))


def test_lvis_addresses_panoptic_segments_and_no_categories(tmp_path):
    document = {
        "images": [{"id": 5, "coco_url": "http://images.example/val2017/1.png"}] * 2,
        "annotations": [{"image_id": 5, "segments_info": [{"category_id": 7, "bbox": [2, 3, 10, 5]}]}],
    }
    dataset = open_dataset(write_coco(tmp_path, document=document))
    assert contents(dataset) == {5: [("7", [2, 3, 12, 8])]}
    assert_array_equal(dataset[0].image, pixels(1))
    assert contents(open_dataset(tmp_path, categories={3: "cat", 7: "dog"})) == {5: [("dog", [2, 3, 12, 8])]}


@pytest.mark.parametrize(
    "document, message",
    [
        (with_object(bbox=[1, 2, 3, 4, 0.5]), "a rotation"),
        (with_object(segmentation=[[1, 2, 3]]), "its segmentation is"),
        (with_object(segmentation={"size": [20, 30], "counts": [5, 5]}), "do not add up"),
        (with_object(caption="A cat."), "holds captions"),
        ({"images": [{"id": 1}], "Annotations": [{}]}, "under 'Annotations'"),
        ({"images": [{"id": 1, "file_name": "a"}, {"id": "1", "file_name": "b"}]}, "image id 1 occurs twice"),
        ([{"id": 1, "data": {}, "annotations": []}], "Label Studio's own format"),
    ],
)
def test_the_dataset_and_the_metric_refuse_alike(tmp_path, document, message):
    path = put(tmp_path / "a.json", json.dumps(document))
    for read in (open_dataset, lambda path: coco_ap(path, [])):
        with pytest.raises(DataError, match=message):
            read(path)


def test_the_metric_counts_the_strays_that_it_leaves_out():
    document = coco_document()
    document["annotations"] += [{"image_id": 7, "category_id": 90, "bbox": [0, 0, 5, 5]}]
    result = coco_ap(document, [coco_result(10, 90, [2, 3, 10, 5])])
    assert (result.ap, result.stray_annotations) == (pytest.approx(1), 1)


@pytest.mark.parametrize("score", [coco_ap, voc_ap])
def test_ids_that_differ_in_leading_zeros(tmp_path, score):
    for stem, objects in {"01": CAT, "001": "", "0002": ""}.items():
        put(tmp_path / f"{stem}.xml", voc_xml(stem, objects))
    aps = [score(tmp_path, [coco_result(key, 1, [2, 3, 10, 5])]).ap for key in ("01", "001", 2)]
    assert aps == pytest.approx([1, 0, 0])
    with pytest.raises(DataError, match="the id 1 could be '001' or '01'"):
        score(tmp_path, [coco_result(1, 1)])


def test_roboflows_splits_and_its_parent_class_of_the_same_name(tmp_path):
    categories = [{"id": 0, "name": "bee", "supercategory": "none"}, {"id": 90, "name": "bee", "supercategory": "bee"}]
    for count, split in enumerate(("train", "valid"), start=1):
        put(tmp_path / split / "_annotations.coco.json", json.dumps({**coco_document(count), "categories": categories}))
    assert [len(open_dataset(tmp_path, split=split)) for split in (None, "val")] == [1, 2]
    put(tmp_path / "results/bee.txt", "10 0.9 3 4 12 8")
    assert voc_ap(tmp_path, tmp_path / "results").per_class["bee (90)"].ap == 1
    with pytest.raises(DataError, match="no split 'test'. Its splits are train, valid"):
        open_dataset(tmp_path, split="test")


@pytest.fixture
def clips(tmp_path):
    for seed, stem in enumerate(("0001", "clip1/0001", "clip2/0001")):
        put(tmp_path / f"Annotations/{stem}.xml", voc_xml("0001.png", CAT))
        put(tmp_path / f"JPEGImages/{stem}.png", encoded(pixels(seed)))
    return tmp_path


@pytest.mark.parametrize(
    "path, expected",
    [
        ("", {"0001": 0, "clip1/0001": 1, "clip2/0001": 2}),
        ("Annotations", {"0001": 0, "clip1/0001": 1, "clip2/0001": 2}),
        ("Annotations/clip2", {"0001": 2}),
        ("Annotations/clip1/0001.xml", {"0001": 1}),
        ("ImageSets/Main/val.txt", {"clip2/0001": 2, "clip1/0001": 1}),
    ],
)
def test_voc_in_subfolders_gets_each_its_own_picture(clips, path, expected):
    put(clips / "ImageSets/Main/val.txt", "clip2\\0001 -1\nJPEGImages/clip1/0001.png Annotations/clip1/0001.xml\n")
    put(clips / "Annotations/notes/project.xml", "<project/>")
    samples = list(open_dataset(clips / path))
    assert [sample.image_id for sample in samples] == list(expected)
    assert_array_equal([sample.image for sample in samples], [pixels(seed) for seed in expected.values()])


@pytest.mark.parametrize("index, stem", [(0, "0001"), (2, "clip2/0001")])
def test_no_namesake_stands_in_for_a_missing_voc_picture(clips, index, stem):
    (clips / f"JPEGImages/{stem}.png").unlink()
    with pytest.raises(DataError, match=f"'{stem}.png' is not under"):
        open_dataset(clips)[index]


def test_a_voc_file_beside_the_annotations_folder_is_not_passed_over(clips):
    put(clips / "project.xml", "<project/>")
    assert len(open_dataset(clips)) == 3
    put(clips / "loose.xml", voc_xml("loose.png"))
    with pytest.raises(DataError, match="loose.xml is outside"):
        open_dataset(clips)


def test_several_voc_roots_in_one_folder(tmp_path):
    for seed, year in enumerate(("VOC2007", "VOC2012")):
        put(tmp_path / year / "Annotations/a.xml", voc_xml("a.jpg"))
        put(tmp_path / year / "JPEGImages/a.png", encoded(pixels(seed)))
    assert_array_equal([sample.image for sample in open_dataset(tmp_path)], [pixels(0), pixels(1)])


def test_a_stale_filename_never_takes_another_files_picture(tmp_path):
    for stem, stated in {"a": "b.png", "b": "b.png", "c": "camera.png", "d": "old.jpg"}.items():
        put(tmp_path / f"{stem}.xml", voc_xml(stated))
    for seed, name in enumerate(("b.png", "camera.png", "d.png", "old.jpg")):
        put(tmp_path / name, encoded(pixels(seed)))
    dataset = open_dataset(tmp_path)
    assert_array_equal([dataset[index].image for index in (1, 2, 3)], [pixels(0), pixels(1), pixels(2)])
    with pytest.raises(DataError, match="'a.png' is not under"):
        dataset[0]


def test_a_split_of_datumaro_lists_pictures_that_have_no_xml(clips):
    put(clips / "JPEGImages/empty one.png", encoded(pixels()))
    put(clips / "ImageSets/Main/cat_val.txt", "0001 1\n")
    put(clips / "ImageSets/Main/val.txt", "0001\nempty one\n")
    with pytest.raises(DataError, match="no XML file for 'empty one'"):
        open_dataset(clips, split="val")
    put(clips / "labelmap.txt", "cat:0,0,0::\n")
    assert [len(sample.boxes) for sample in open_dataset(clips, split="val")] == [1, 0]


@pytest.mark.parametrize(
    "encoding, name",
    [("gb2312", "猫"), ("GBK", "貓"), ("Shift_JIS", "ねこ"), ("UTF-16", "猫"), ("windows-1251", "кот")],
)
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, encoding, name):
    text = voc_xml("a.png", CAT.replace("cat", name))
    put(tmp_path / "a.xml", f'<?xml version="1.0" encoding="{encoding}"?>{text}'.encode(encoding))
    assert open_dataset(tmp_path).categories == {1: name}


def test_no_encoding_is_guessed_and_no_entity_is_fetched(tmp_path):
    put(tmp_path / "a.xml", voc_xml("a.png", CAT.replace("cat", "狗")).encode("gb2312"))
    with pytest.raises(DataError, match="a.xml: not valid XML.*declares its encoding"):
        open_dataset(tmp_path)
    entity = f'<!DOCTYPE a [<!ENTITY x SYSTEM "{put(tmp_path / "other", "dog").as_uri()}">]>'
    put(tmp_path / "a.xml", entity + voc_xml("a.png", CAT.replace("cat", "&x;")))
    with pytest.raises(DataError, match="a.xml: not valid XML"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    "shape, boxes",
    [
        (
            BOX + "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
            [[4.5, 0.5, 9.5, 10.5]],
        ),
        (f"<robndbox><cx>10</cx><cy>10</cy><w>12</w><h>4</h><angle>{np.pi / 2}</angle></robndbox>", [[8, 4, 12, 16]]),
        ("<polygon><x1>2</x1><y1>3</y1><x2>12</x2><y2>3</y2><x3>5</x3><y3>8</y3></polygon>", [[2, 3, 12, 8]]),
        (
            "<polygon><pt><x>2</x><y>3</y></pt><pt><x>12</x><y>8</y></pt><pt><x>5</x><y>8</y></pt></polygon>",
            [[2, 3, 12, 8]],
        ),
        (BOX + BOX.replace("12", "20"), [[2, 3, 12, 8], [2, 3, 20, 8]]),
        (BOX.replace("12", "1<!-- was 3 -->2"), [[2, 3, 12, 8]]),
        (BOX + "<deleted>1</deleted>", []),
    ],
)
def test_voc_shapes(tmp_path, shape, boxes):
    path = put(tmp_path / "a.xml", voc_xml("a.png", f"<objects><object><name>cat</name>{shape}</object></objects>"))
    assert_allclose(open_dataset(path).annotation(0).boxes, np.reshape(boxes, (-1, 4)), atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        CALIBRATION.replace("R0_rect:", "R_rect").replace("Tr_velo_to_cam:", "Tr_velo_cam"),
        CALIBRATION.replace("R0_rect: 1 0 0 0 1 0 0 0 1\n", "").replace("Tr_velo_to_cam", "Tr"),
        CALIBRATION.replace(": ", ":"),
        CALIBRATION.replace(": ", " : "),
        CALIBRATION.replace("1 0 0 0 1 0 0 0 1\n", "1 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1\n").rstrip() + " 0 0 0 1",
    ],
    ids=["tracking", "odometry", "no space", "more spaces", "4 x 4"],
)
def test_kitti_calibration(tmp_path, text):
    calibration = read_kitti_calibration(put(tmp_path / "0.txt", text))
    assert (calibration.velo_to_image @ [10, 1, 0, 1]).tolist() == [5300, 1800, 10]


def test_kitti_labels_from_cvat_and_in_two_dimensions(tmp_path):
    text = "traffic light 0.0 0 -1 8.0 4.0 24.0 20.0 -1 -1 -1 -1 -1 -1 -1 1.0\n"
    short = "person sitting 0 0 0 1 2 3 4\n"
    with pytest.raises(DataError, match="line 2: .*cut short"):
        read_kitti_labels(put(tmp_path / "cut", text + short))
    assert not read_kitti_labels(put(tmp_path / "short", short)).has_3d.any()
    text += short.rstrip() + " 0" * 7
    for split in ("train", "val"):
        labels = read_kitti_labels(put(tmp_path / split / "label_2/clip/0.txt", text))
    assert (labels.type.tolist(), labels.has_3d.tolist()) == (["traffic light", "Person_sitting"], [False, False])
    put(tmp_path / "val/image_2/clip/0.png", encoded(pixels()))
    dataset = open_dataset(tmp_path, split="val")
    assert contents(dataset) == {"clip/0": [("traffic light", [8, 4, 24, 20]), ("Person_sitting", [1, 2, 3, 4])]}
    assert_array_equal(dataset[0].image, pixels())


@pytest.mark.parametrize("frames", [None, ["7", "8", "image_2/clip/000009"]])
def test_kitti_results_are_paired_whatever_their_zeros(tmp_path, frames):
    for label, result in {"000007": "7", "000008": "000008", "clip/000009": "clip/000009"}.items():
        put(tmp_path / f"label_2/{label}.txt", line())
        put(tmp_path / f"results/{result}.txt", line(score=int(label[-1])))
    report = kitti_ap(tmp_path, tmp_path / "results", frames=frames)
    # Each match fills one recall point, and the first of those is not counted.
    assert (report.frames, report.official["Car", "3d", "easy"].ap) == (3, pytest.approx(2 / 40))
