"""Sets of shards, other converters' records, and masks."""

import io
import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from pycocotools import mask as coco_mask

from ipu.cli import main
from ipu.data import TfExampleDecoder, find_photos, open_dataset, parse_example, read_tfrecords
from ipu.errors import DataError
from ipu.metrics import coco_ap
from support.detection_files import (
    coco_document,
    contents,
    encoded,
    pixels,
    put,
    record,
    write_coco,
    write_records,
    write_voc,
)
from support.eval_files import coco_result

BOX = [2, 3, 12, 8]
COUNTERS = [
    lambda path: len(list(read_tfrecords(path))),
    lambda path: len(open_dataset(path)),
    lambda path: len(list(find_photos(path))),
]


def write_shards(folder, *names):
    return [write_records(folder / name, record(name, label=1)) for name in names]


def convert(source, out, *options):
    result = CliRunner().invoke(main, ["data", "to-tfrecord", *map(str, (source, "-o", out, *options))])
    assert result.exit_code == 0, result.output
    return result.output


def masks_in(path):
    decoded = map(TfExampleDecoder(include_mask=True).decode, read_tfrecords(path))
    return {item["source_id"]: item["groundtruth_instance_masks"] for item in decoded}


@pytest.mark.parametrize("count", COUNTERS, ids=["records", "dataset", "photographs"])
@pytest.mark.parametrize("form", ["t.tfrecord-0000{}-of-00004", "t-0000{}-of-00004.tfrecord.gz", "t_{}_of_4.record"])
def test_a_missing_shard_is_noticed_and_a_chosen_part_is_read(tmp_path, count, form):
    files = write_shards(tmp_path, *map(form.format, (0, 1, 3)))
    for source in (tmp_path, tmp_path / "t*", tmp_path / form.format("[12]"), [tmp_path / form.format("?")]):
        with pytest.raises(DataError, match=f"{form.format(2)} is missing"):
            count(source)
    assert [count(part) for part in (files, files[2], tmp_path / form.format("[01]"))] == [3, 1, 2]


def test_shards_counted_from_one_or_spread_over_disks(tmp_path):
    write_shards(tmp_path, "one/t-1-of-2", "one/t-2-of-2", "disks/a/t-0-of-2", "disks/b/t-1-of-2")
    assert [len(open_dataset(tmp_path / path)) for path in ("one", "disks/*/t-*")] == [2, 2]
    for source in ("disks/a", "disks/[a]"):
        with pytest.raises(DataError, match="t-1-of-2 is missing"):
            find_photos(tmp_path / source)


@pytest.mark.parametrize("count", COUNTERS, ids=["records", "dataset", "photographs"])
@pytest.mark.parametrize("stale", ["t.tfrecord", "t.tfrecord-00000-of-00002.gz", "t-00000-of-00001.tfrecord"])
def test_an_earlier_runs_files_do_not_count_twice(tmp_path, count, stale):
    write_shards(tmp_path, "t.tfrecord-00000-of-00002", "t.tfrecord-00001-of-00002", stale)
    with pytest.raises(DataError, match="different sets of shards"):
        count(tmp_path)


def test_a_copy_under_another_name_and_a_shard_of_another_run(tmp_path):
    for count in (2, 3):
        convert(write_coco(tmp_path / f"coco{count}", count), tmp_path / f"{count}/t", "--shards", 2)
    shutil.copy(tmp_path / "2/t-00001-of-00002", tmp_path / "2/backup.tfrecord")
    with pytest.raises(DataError, match="both hold the picture with image/source_id 11"):
        open_dataset(tmp_path / "2")
    shutil.copy(tmp_path / "2/t-00001-of-00002", tmp_path / "3")
    with pytest.raises(DataError, match="different sets of shards"):
        open_dataset(tmp_path / "3")


def test_a_split_of_a_folder(tmp_path):
    write_shards(tmp_path, "train-0-of-3", "pets_val.record-0-of-2", "pets_val.record-1-of-2")
    assert len(open_dataset(tmp_path, split="val")) == 2


def test_records_that_share_an_id_stay_apart(tmp_path):
    path = write_records(tmp_path / "t", *(record(key, seed, label=1) for seed, key in enumerate(["0", "07", "0", 7])))
    assert list(contents(open_dataset(path))) == ["0#0", "07", "0#2", 7]
    with pytest.raises(DataError, match="source_id"):
        coco_ap(path, [coco_result(0, 1)])
    convert(path, tmp_path / "ours")
    put(tmp_path / "joined", (tmp_path / "ours").read_bytes() * 2)
    assert len(contents(open_dataset(tmp_path / "joined"))) == 8


def test_classes_with_only_a_name_or_only_an_id(tmp_path):
    named = write_records(tmp_path / "a/t", record(text="dog"), record(text="cat"))
    numbered = write_records(tmp_path / "b/t", record(label=18), record(label=17))
    pets = {0: [("dog", BOX)], 1: [("cat", BOX)]}
    assert (contents(open_dataset(named)), open_dataset(numbered).categories) == (pets, {17: "17", 18: "18"})
    convert(numbered, tmp_path / "ours")
    for path in (named, numbered, tmp_path / "ours"):
        assert contents(open_dataset(path, categories={17: "cat", 18: "dog"})) == pets
    put(
        tmp_path / "b/label_map.pbtxt",
        "item {\n name: '/m/01'\n id: 17\n display_name: \"cat\"\n}\nitem { id: 18, name: 'dog' }",
    )
    assert contents(open_dataset(numbered)) == pets


@pytest.mark.parametrize(
    "features, message",
    [
        ({**record(label=1), "image/object/bbox/xmax": [12.0], "image/object/bbox/ymax": [8.0]}, "not pixels"),
        ({"image/encoded": encoded(pixels()), "objects/bbox": [0.1, 0.1, 0.5, 0.5]}, "boxes are in 'objects/bbox'"),
        (record(), "'image/object/class/label' has 0 values"),
    ],
)
def test_records_in_another_layout_are_refused(tmp_path, features, message):
    with pytest.raises(DataError, match=f"record 0 at offset 0: .*{message}"):
        open_dataset(write_records(tmp_path / "t", features)).annotation(0)


def test_masks_equal_the_model_gardens(golden, tmp_path):
    convert(golden / "coco/instances.json", tmp_path / "ours")
    convert(golden / "tfrecord/coco.tfrecord", tmp_path / "again")
    ours, again = masks_in(tmp_path / "ours"), masks_in(tmp_path / "again")
    for source_id, theirs in masks_in(golden / "tfrecord/coco.tfrecord").items():
        assert np.array_equal(ours[source_id], theirs) and np.array_equal(again[source_id], theirs)


def test_each_kind_of_outline_becomes_its_mask(tmp_path):
    expected = np.zeros((5, 20, 30), np.uint8)
    expected[:3, 3:8, 2:4] = 1
    expected[3:, 3:8, 2:12] = 1
    packed = coco_mask.encode(np.asfortranarray(expected[0]))["counts"].decode()
    runs = [{"size": [20, 30], "counts": counts} for counts in ([43, 5, 15, 5, 532], packed)]
    document = coco_document()
    shapes = [[[2, 3, 4, 3, 4, 8, 2, 8]], *runs, [], [[0, 0, 1e9, 0, 5, 5]]]
    document["annotations"] = [{**document["annotations"][0], "segmentation": shape} for shape in shapes]
    path = write_coco(tmp_path, document=document)
    assert "2 objects have their filled box for a mask" in convert(path, tmp_path / "t")
    masks = masks_in(tmp_path / "t")
    assert np.array_equal(masks["10"], expected) and masks["11"].shape == (0, 20, 30)
    convert(path, tmp_path / "t", "--no-masks")
    first = parse_example(next(read_tfrecords(tmp_path / "t")))
    assert "image/object/mask" not in first and first["ipu/version"].tolist() == [1]


def test_masks_from_voc_and_yolo(tmp_path):
    expected = np.zeros((1, 20, 30), np.uint8)
    expected[0, 4:8, 3:6] = 1
    voc = write_voc(tmp_path / "voc")
    result = CliRunner().invoke(main, ["data", "to-tfrecord", str(voc), "-o", str(tmp_path / "t"), "--masks"])
    assert "no outlines" in result.output
    instances = Image.fromarray(np.where(expected[0], 1, 255).astype(np.uint8))
    instances.putpalette(bytes(range(256)) * 3)
    instances.save(buffer := io.BytesIO(), "PNG")
    put(voc / "SegmentationObject/0.png", buffer.getvalue())
    put(tmp_path / "yolo/0.png", encoded(pixels()))
    put(tmp_path / "yolo/0.txt", "0 0.1 0.2 0.2 0.2 0.2 0.4 0.1 0.4")
    for source in (voc, tmp_path / "yolo"):
        convert(source, tmp_path / "t")
        assert np.array_equal(masks_in(tmp_path / "t")["0"], expected)


def test_a_shard_that_was_emptied_is_noticed_and_one_written_empty_is_not(tmp_path):
    convert(write_coco(tmp_path), tmp_path / "records/x", "--shards", 3)
    assert len(open_dataset(tmp_path / "records")) == 2
    (tmp_path / "records/x-00001-of-00003").write_bytes(b"")
    with pytest.raises(DataError, match="x-00001-of-00003 is empty"):
        open_dataset(tmp_path / "records")


@pytest.mark.parametrize("count", COUNTERS)
@pytest.mark.parametrize("mark", [" (1)", " copy", " - Copy"])
def test_a_second_download_does_not_count_twice(tmp_path, count, mark):
    files = [write_records(tmp_path / f"x{end}.tfrecord", record(label=1)) for end in ("", mark)]
    with pytest.raises(DataError, match="looks like a copy"):
        count(tmp_path)
    assert count(files) == 2


def test_a_split_after_a_dot_and_a_labelmap(tmp_path):
    write_shards(tmp_path, "pets.train.tfrecord", "pets.val.tfrecord")
    put(tmp_path / "labelmap.pbtxt", "item {\n  id: 1\n  name: 'cat'\n}")
    dataset = open_dataset(tmp_path, split="val")
    assert (dataset.files, dataset.categories) == ([tmp_path / "pets.val.tfrecord"], {1: "cat"})
