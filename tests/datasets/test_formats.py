import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from ipu.cli import main
from ipu.data import TfExampleDecoder, make_example, open_dataset, read_tfrecords, write_tfrecords
from ipu.errors import DataError
from support.detection_files import coco_document, encoded, pixels, put, voc_xml, write_coco, write_voc


def to_tfrecord(*arguments):
    return CliRunner().invoke(main, ["data", "to-tfrecord", *map(str, arguments)])


def converted(source, out, *options):
    result = to_tfrecord(source, "-o", out, "--json", *options)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])["files"]


def assert_is_the_toothbrush_set(dataset):
    first, second = dataset
    np.testing.assert_allclose(first.boxes, [[2, 3, 12, 8]], atol=1e-5)
    np.testing.assert_array_equal([first.image, second.image], [pixels(0), pixels(1)])
    assert [dataset.categories[key] for key in dataset.category_ids[first.labels]] == ["toothbrush"]
    assert (first.area.tolist(), first.crowd.tolist()) == ([50], [False])
    assert (second.boxes.shape, second.boxes.dtype, second.labels.dtype) == ((0, 4), np.float32, np.int32)


@pytest.mark.parametrize("write", [write_coco, write_voc])
@pytest.mark.parametrize("name, shards", [("t.tfrecord", 1), ("t.tfrecord.gz", 3)])
def test_every_format_gives_the_same_samples(tmp_path, write, name, shards):
    source = open_dataset(write(tmp_path))
    converted(source.files[0], tmp_path / "out" / name, "--shards", shards)
    records = open_dataset(tmp_path / "out")
    for dataset in (source, records):
        assert_is_the_toothbrush_set(dataset)
        assert dataset.annotation(0).difficult.tolist() == [write is write_voc]
    assert records.categories == source.categories
    assert [str(sample.image_id) for sample in records] == [str(sample.image_id) for sample in source]


def test_sparse_ids_become_dense_labels_that_map_back(tmp_path):
    dataset = open_dataset(write_coco(tmp_path))
    assert (dataset[0].labels.tolist(), dataset.category_ids.tolist()) == ([1], [1, 90])


def test_given_categories_are_matched_by_name(tmp_path):
    categories = {90: "cat", 5: "dog", 7: "toothbrush"}
    for path in (write_coco(tmp_path / "coco"), write_voc(tmp_path / "voc")):
        assert open_dataset(path, categories=categories)[0].labels.tolist() == [2]
        with pytest.raises(DataError, match=r"'toothbrush' is not among the dataset's: 90 \(cat\)"):
            open_dataset(path, categories={90: "cat"})
    files = converted(tmp_path / "voc", tmp_path / "t", "--categories-from", tmp_path / "coco/labels.json")
    assert TfExampleDecoder().decode(next(read_tfrecords(files)))["groundtruth_classes"].tolist() == [90]


def test_coco_json_agrees_with_the_model_gardens_conversion_of_it(golden, tmp_path):
    (file,) = converted(golden / "coco/instances.json", tmp_path / "ours")
    ours = {item["source_id"]: item for item in map(TfExampleDecoder().decode, read_tfrecords(file))}
    for theirs in map(TfExampleDecoder().decode, read_tfrecords(golden / "tfrecord/coco.tfrecord")):
        for key in theirs.keys() - {"source_id"}:
            np.testing.assert_allclose(ours[theirs["source_id"]][key], theirs[key], rtol=1e-5)


def test_foreign_records_get_their_categories_from_their_objects(golden):
    theirs = open_dataset(golden / "tfrecord/coco.tfrecord")
    coco = open_dataset(golden / "coco/instances.json")
    assert theirs.categories.items() <= coco.categories.items()
    boxes = {item.image_id: item.boxes for item in map(coco.annotation, range(len(coco)))}
    for sample in theirs:
        np.testing.assert_allclose(sample.boxes, boxes[sample.image_id], atol=1e-3)


def test_to_coco_gives_back_the_boxes(tmp_path):
    document = open_dataset(write_coco(tmp_path)).to_coco()
    assert json.loads(json.dumps(document))["annotations"] == [{**coco_document()["annotations"][0], "area": 50}]


def changed_coco(tmp_path, section, changes):
    document = coco_document()
    document[section][0].update(changes)
    return write_coco(tmp_path, document=document)


@pytest.mark.parametrize(
    "section, changes",
    [
        ("annotations", {"bbox": ["2", "3.0", "10", "5"], "image_id": "10", "category_id": "90", "iscrowd": "0"}),
        ("annotations", {"bbox": [12, 8, -10, -5], "area": -50, "iscrowd": False}),
        ("annotations", {"bbox": [], "segmentation": [[2, 3, 12, 3, 5, 8]], "area": None}),
        ("images", {"file_name": "C:\\Users\\me\\images\\0.PNG"}),
        ("images", {"file_name": "/data/upload/%30.png"}),
        ("categories", {"name": " toothbrush\u00a0"}),
        ("images", {"height": None, "width": 0}),
    ],
)
def test_coco_as_tools_save_it(tmp_path, section, changes):
    path = changed_coco(tmp_path, section, changes)
    put(path, "\ufeff" + path.read_text())
    assert_is_the_toothbrush_set(open_dataset(path))


@pytest.mark.parametrize(
    "labels, folder",
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_default.json", "images/default"),
        ("train/_annotations.coco.json", "train"),
    ],
)
def test_pictures_are_found_in_the_customary_places(tmp_path, labels, folder):
    for i in range(2):
        put(tmp_path / folder / f"{i}.png", encoded(pixels(i)))
    assert_is_the_toothbrush_set(open_dataset(put(tmp_path / labels, json.dumps(coco_document()))))


def test_a_namesake_from_another_clip_does_not_stand_in(tmp_path):
    document = coco_document()
    for image, clip in zip(document["images"], "ab"):
        image["file_name"] = f"/old/{clip}/x.png"
    put(tmp_path / "a/x.png", encoded(pixels()))
    dataset = open_dataset(write_coco(tmp_path, document=document))
    np.testing.assert_array_equal(dataset[0].image, pixels())
    with pytest.raises(DataError, match="b/x.png' is not under"):
        dataset[1]


def test_two_candidates_for_a_picture_are_not_guessed_between(tmp_path):
    path = changed_coco(tmp_path, "images", {"file_name": "x.png"})
    for seed, folder in enumerate("ab"):
        put(tmp_path / folder / "x.png", encoded(pixels(seed)))
    with pytest.raises(DataError, match="could be .*a/x.png or .*b/x.png"):
        open_dataset(path)[0]
    np.testing.assert_array_equal(open_dataset(path, images=tmp_path / "b")[0].image, pixels(1))


@pytest.mark.parametrize(
    "section, changes, message",
    [
        ("annotations", {"bbox": [1, 2, 3]}, r"labels.json, annotations\[0\]: its bbox is \[1, 2, 3\]"),
        ("annotations", {"bbox": [1, 2, 3, float("nan")]}, r"annotations\[0\].*not a finite number"),
        ("annotations", {"image_id": 7}, "image_id 7 is not in 'images'"),
        ("annotations", {"category_id": 7}, "category_id 7 is not in 'categories'"),
        ("images", {"id": 11}, "image id 11 occurs twice"),
        ("images", {"file_name": "gone.png"}, "'gone.png' is not under .*--images"),
        ("images", {"width": 60}, r"0.png has a height and width of \(20, 30\), but its labels are for \(20, 60\)"),
    ],
)
def test_faulty_coco_names_the_cause(tmp_path, section, changes, message):
    with pytest.raises(DataError, match=message):
        list(open_dataset(changed_coco(tmp_path, section, changes)))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.json", "{", "not valid JSON"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", '[{"image_id": 1}]', "not COCO annotations"),
        ("a.json", '{"images": []}', "no images"),
        ("a.xml", "<annotation>", "not valid XML"),
        ("a.xml", "<annotations/>", "not Pascal VOC"),
        ("a.xml", voc_xml("a").replace("<xmax>12</xmax>", ""), "<bndbox/xmax> is missing"),
        ("a.xml", voc_xml("a").replace(">12<", ">12,5<"), "<bndbox/xmax> is '12,5'"),
        ("a.xml", voc_xml("a").replace(">12<", ">nan<"), "not a finite number"),
        ("a.txt", "17\n", "line 1: no XML file for '17'"),
        ("a.csv", "name,x,y,width,height\n", "not a plain or gzipped TFRecord"),
    ],
    ids=lambda value: value[:12],
)
def test_other_faulty_files_are_named(tmp_path, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        open_dataset(put(tmp_path / "deep/down" / name, content))


@pytest.mark.parametrize(
    "old, new",
    [
        ("\n", "\r\n"),
        ("<annotation>", '\ufeff<?xml version="1.0"?><annotation verified="yes" xmlns="urn:voc">'),
        (">toothbrush<", ">\n  toothbrush\n<"),
        ("<xmin>3</xmin><ymin>4</ymin><xmax>12</xmax>", "<xMin>12.0</xMin><ymin> 4 </ymin><xmax>3</xmax>"),
        ("<difficult>1</difficult>", ""),
        ("<difficult>1", "<difficult>Unspecified"),
        ("<width>30", "<width>0"),
        ("0.png", "1.png"),
        ("0.png", "0.JPG"),
        ("<filename>0.png</filename>", ""),
    ],
)
def test_voc_as_tools_save_it(tmp_path, old, new):
    put(write_voc(tmp_path) / "Annotations/0.xml", voc_xml("0.png").replace(old, new))
    assert_is_the_toothbrush_set(open_dataset(tmp_path))


def test_voc_annotations_need_no_pictures_and_follow_an_image_set(tmp_path):
    for name in ("a b", "c", "d"):
        put(tmp_path / f"Annotations/{name}.xml", voc_xml(name))
    dataset = open_dataset(put(tmp_path / "ImageSets/Main/val.txt", "\ufeffd  1\r\n\r\na b\r\n"))
    assert [dataset.annotation(index).image_id for index in range(len(dataset))] == ["d", "a b"]


@pytest.mark.parametrize("stored", [np.rot90(pixels()), pixels()], ids=["tool turned it", "tool did not"])
def test_exif_is_applied_if_the_labelling_tool_applied_it(tmp_path, stored):
    path = write_coco(tmp_path)
    put(tmp_path / "images/0.png", encoded(stored, orientation=6))
    assert_is_the_toothbrush_set(open_dataset(path))
    assert_is_the_toothbrush_set(open_dataset(converted(path, tmp_path / "t")))


def test_records_hold_jpeg_untouched_and_other_formats_as_png(tmp_path):
    path, jpeg = write_coco(tmp_path), encoded(pixels(), "JPEG")
    put(tmp_path / "images/0.png", jpeg)
    put(tmp_path / "images/1.png", encoded(Image.fromarray(pixels(1)), "TIFF"))
    first, second = read_tfrecords(converted(path, tmp_path / "t"))
    assert jpeg in first
    assert b"\x89PNG" in second


def test_a_failed_conversion_leaves_nothing_and_spares_its_input(tmp_path):
    path = write_coco(tmp_path)
    assert "also an input" in to_tfrecord(path, "-o", path).output
    assert "a picture's name" in to_tfrecord(path, "-o", tmp_path / "images/0.png").output
    put(tmp_path / "images/1.png", b"damaged")
    result = to_tfrecord(path, "-o", tmp_path / "out/t", "--shards", 2)
    assert (result.exit_code, "1.png" in result.output) == (1, True)
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize(
    "features, message", [({"image/encoded": b"?"}, "not a picture"), ({"ipu/version": 2}, "format 2")]
)
def test_a_faulty_record_is_named_with_its_place(tmp_path, features, message):
    write_tfrecords(tmp_path / "t.gz", [make_example(features)])
    with pytest.raises(DataError, match=f"t.gz, record 0 at offset 0: .*{message}"):
        open_dataset(tmp_path / "t.gz")[0]
