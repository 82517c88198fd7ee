import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from ipu.cli import main
from ipu.data import KittiDatabase, open_dataset, parse_example, read_tfrecords
from support.detector_training import ipu, last_json
from support.released import FOLDER

# A journal knows a photograph by its path and its time, and a model by its time. These are what the release saw.
WRITTEN_IN, WRITTEN_AT = "/tmp/release-v1", 10**9


@pytest.fixture(autouse=True)
def inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FOLDER / "v1", tmp_path / "v1"))


def read_json(path):
    return json.loads(Path(path).read_bytes())


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "egdd"])
def test_a_checkpoint_resumes_to_the_weights_that_the_release_reached(optimizer):
    start, expected = load_file(f"{optimizer}/checkpoint.safetensors"), load_file(f"{optimizer}_finished.safetensors")
    result = ipu("train", f"{optimizer}.toml", "--out", optimizer, "--json")
    assert "after step 2" in result.output and last_json(result)["steps"] == 4
    found = load_file(f"{optimizer}/model.safetensors")
    assert found.keys() == expected.keys()
    for name in expected:  # within 1% of how far the last two steps took it
        distance = np.linalg.norm(expected[name] - start[name])
        assert np.linalg.norm(found[name] - expected[name]) <= 0.01 * distance + 1e-6, name


def test_a_detection_job_goes_on_from_its_journal():
    journal = Path("found/.progress/0.jsonl")
    journal.write_text(journal.read_text().replace(WRITTEN_IN, os.getcwd()))
    finished = sorted(Path("found/pictures").iterdir())
    for path in [*Path("photos").iterdir(), Path("sgd_finished.safetensors"), *finished]:
        os.utime(path, (WRITTEN_AT, WRITTEN_AT))
    last_json(ipu("detect", "photos", "--out", "found", "--model", "sgd_finished.safetensors", "--resume", "--json"))
    assert [path.stat().st_mtime for path in finished] == [WRITTEN_AT] * 2
    found, expected = read_json("found/detections.json"), read_json("detections.json")
    assert len(found) == len(expected) and {row["file_name"] for row in found} == {"0.png", "1.png", "2.png"}
    for row, wanted in zip(found, expected):
        if row["file_name"] == "2.png":  # detected just now, from the release's model file
            wanted.update(bbox=pytest.approx(wanted["bbox"], abs=0.01), score=pytest.approx(wanted["score"], abs=1e-4))
        assert row == wanted


def test_a_kitti_database_reads_as_it_did():
    found = [{key: np.asarray(value).tolist() for key, value in vars(x).items()} for x in KittiDatabase("objects.db")]
    assert found == read_json("objects.json")
    assert [x.type for x in KittiDatabase("objects.db", difficulties=["moderate"], min_points=1)] == ["Cyclist"]


def test_tfrecords_give_the_pictures_and_labels_that_they_were_made_from():
    dataset, labels = open_dataset("photos.tfrecord"), read_json("labels.json")
    assert dataset.categories == {3: "red", 7: "unused", 90: "yellow"} and len(dataset) == 3
    for index, image in enumerate(labels["images"]):
        sample, objects = dataset[index], [x for x in labels["annotations"] if x["image_id"] == image["id"]]
        assert (sample.image_id, sample.name) == (image["id"], image["file_name"])
        with Image.open(image["file_name"]) as picture:
            np.testing.assert_array_equal(sample.image, picture)
        corners = [[x, y, x + width, y + height] for x, y, width, height in (each["bbox"] for each in objects)]
        np.testing.assert_allclose(sample.boxes, corners, atol=1e-4)
        found = zip(dataset.category_ids[sample.labels], sample.crowd, sample.area)
        assert list(found) == [(each["category_id"], each["iscrowd"], each["area"]) for each in objects]


def test_new_tfrecords_keep_every_field():
    main(["data", "to-tfrecord", "labels.json", "-o", "new.tfrecord"], standalone_mode=False)
    old, new = ([*map(parse_example, read_tfrecords(name))] for name in ("photos.tfrecord", "new.tfrecord"))
    assert len(old) == len(new) == 3
    for released, current in zip(old, new):
        assert {key: list(current[key]) for key in released} == {key: list(x) for key, x in released.items()}
