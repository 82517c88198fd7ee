import json
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ipu.cli import main
from ipu.data import open_dataset
from ipu.jobs import Detector
from ipu.jobs.training.checkpoints import claim
from ipu.metrics import coco_ap
from support.detection_files import encoded, pixels, put, write_coco, write_voc
from support.detector_training import assert_same_run, ipu, last_json, tiny_resnet, train, write_config


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run on one IPU that nothing disturbed, and its report."""
    folder = tmp_path_factory.mktemp("finished")
    return folder / "run", last_json(train(folder))


def test_only_the_named_stages_train(finished):
    weights = load_file(finished[0] / "model.safetensors")
    changed = {name for name, x in tiny_resnet().items() if not np.array_equal(x, weights[f"backbone.body.{name}"])}
    convolutions = ("conv1", "conv2", "downsample.0")
    assert changed == {f"layer{stage}.0.{name}.weight" for stage in (2, 3, 4) for name in convolutions}


@pytest.mark.parametrize("model", ["", "checkpoint.safetensors"])
def test_detect_runs_the_result_and_finds_the_same_ap(finished, tmp_path, model):
    run, report = finished
    pictures = run / "shapes/validation"
    options = ["--annotations", f"{pictures}.json", "--model", run / model, "--out", tmp_path, "--json"]
    detected = last_json(ipu("detect", pictures, *options))
    assert report["steps"] == 3 and report["ar100"] > 0
    assert detected["ar100"] == pytest.approx(report["ar100"])
    assert len(json.loads((tmp_path / "detections.json").read_text())) > 30


@pytest.mark.parametrize("options", [["--ipus", 4], ["--ipus", 2, "--replicas", 2]], ids=["4 IPUs", "2 x 2 IPUs"])
def test_the_layout_does_not_change_the_weights(finished, tmp_path, options):
    last_json(train(tmp_path, *options, training={"recompute": True}))
    assert_same_run(tmp_path / "run", finished[0], atol=1e-5)


def test_float16_moves_the_float32_weights_nearly_as_float32_does(tmp_path):
    for precision in ("float32", "float16"):
        last_json(train(tmp_path, out=precision, training={"precision": precision, "steps": 1}))
    full, half = (load_file(tmp_path / out / "model.safetensors") for out in ("float32", "float16"))
    name = "layer2.0.conv1.weight"
    expected, got = (weights[f"backbone.body.{name}"] - tiny_resnet()[name] for weights in (full, half))
    assert half.keys() == full.keys() and got.dtype == np.float32
    assert 0 < np.linalg.norm(got - expected) < 0.1 * np.linalg.norm(expected)


def test_every_format_trains_and_category_ids_are_kept(tmp_path):
    coco = write_coco(tmp_path / "coco")
    main(["data", "to-tfrecord", str(coco), "--out", str(tmp_path / "a.tfrecord")], standalone_mode=False)
    write_voc(tmp_path / "voc")
    for out, path in {"1": "coco/labels.json", "2": "a.tfrecord", "3": "voc"}.items():
        data = {"shapes": None, "train": path, "validation": path}
        report = last_json(train(tmp_path, out=out, data=data, training={"steps": 1}))
        assert report["model"] == str(tmp_path / out / "model.safetensors") and "ap50" in report
    assert_same_run(tmp_path / "1", tmp_path / "2", atol=1e-5)
    with Detector(tmp_path / "1", device="sim") as detector:
        found = detector(np.zeros((20, 50, 3), np.uint8))
    assert detector.categories == {1: "person", 90: "toothbrush"}
    assert len(found.boxes) and set(found.categories) <= {1, 90} and (found.boxes <= [50, 20, 50, 20]).all()


@pytest.mark.slow
def test_killed_again_and_again_it_ends_with_the_same_weights(tmp_path):
    recipe = {"optimizer": {"name": "adam"}, "training": {"steps": 30, "batch": 2, "checkpoint_every": 2}}
    last_json(train(tmp_path, out="calm", **recipe))
    run = tmp_path / "run"
    command = [sys.executable, "-m", "ipu", "train", write_config(tmp_path, **recipe), "--out", run, "--device", "sim"]
    for last_words, delay in [(None, 0), ("step 4:", 0), ("step 9:", 0.01), ("step 20:", 0.004)]:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while not last_words and not any(run.glob("shapes/train/*")):
                assert process.poll() is None
                time.sleep(0.001)
            assert not last_words or any(line.startswith(last_words) for line in process.stderr)
            time.sleep(delay)
            process.kill()
    (run / ".0123.partial").write_text("half a checkpoint")
    result = train(tmp_path, **recipe)
    assert "Resuming" in result.output and last_json(result)["steps"] == 30
    assert_same_run(run, tmp_path / "calm")
    assert not list(run.glob(".*.partial"))


def test_a_run_goes_on_with_more_steps_but_not_as_another_model(tmp_path):
    constant = {"schedule": "constant"}
    train(tmp_path, out="straight", optimizer=constant, training={"steps": 2})
    train(tmp_path, optimizer=constant, training={"steps": 1})
    assert "training.steps changed from 1 to 2" in train(tmp_path, optimizer=constant, training={"steps": 2}).output
    assert_same_run(tmp_path / "run", tmp_path / "straight")
    refused = train(tmp_path, model={"hidden": 9})
    assert refused.exit_code == 1 and "cannot be resumed: model.hidden changed from 8 to 9" in refused.output


def test_egdd_starts_as_momentum_does_and_resumes_on_another_layout(tmp_path):
    def run(out, name, steps, *options):
        optimizer = {"name": name, "weight_decay": 0, "schedule": "constant"}
        return last_json(train(tmp_path, *options, out=out, optimizer=optimizer, training={"steps": steps}))

    run("sgd", "sgd", 1)
    run("egdd", "egdd", 1)
    sgd, egdd = (load_file(tmp_path / out / "model.safetensors") for out in ("sgd", "egdd"))
    for name in sgd:  # every gain and scale is still 1
        np.testing.assert_allclose(egdd[name], sgd[name], atol=1e-6)
    run("egdd", "egdd", 2, "--ipus", 2, "--replicas", 2)
    run("straight", "egdd", 2)
    straight, resumed = (load_file(tmp_path / out / "checkpoint.safetensors") for out in ("straight", "egdd"))
    for name in sgd:
        np.testing.assert_allclose(resumed[name], straight[name], atol=1e-5)
    assert any("gain" in name and (value != 1).any() for name, value in resumed.items())
    assert "weight_decay = 0" in train(tmp_path, optimizer={"name": "egdd"}).output


def test_a_finished_run_only_writes_its_model_again(finished):
    model = finished[0] / "model.safetensors"
    before = model.read_bytes()
    model.unlink()
    assert last_json(train(finished[0].parent)) == finished[1]
    assert model.read_bytes() == before


def test_a_loss_that_is_not_finite_names_where_it_began(tmp_path):
    weights = tiny_resnet()
    weights["layer3.0.conv2.weight"][0, 0, 1, 1] = np.inf
    save_file(weights, tmp_path / "resnet.safetensors")
    result = train(tmp_path)
    assert result.exit_code == 1
    assert "step 1: the first tensor that is not finite is backbone.body.layer3, and it spoils loss" in result.output


def test_a_run_that_diverges_keeps_a_finite_checkpoint(tmp_path):
    result = train(tmp_path, optimizer={"learning_rate": 1e12}, training={"checkpoint_every": 1})
    assert result.exit_code == 1 and "not finite" in result.output
    assert all(np.isfinite(x).all() for x in load_file(tmp_path / "run/checkpoint.safetensors").values())


@pytest.mark.parametrize(
    "options, sections, message",
    [
        (["--replicas", 16], {}, "multiple of training.micro_batch x replicas = 1 x 16."),
        (["--ipus", 4, "--replicas", 2], {}, "1 x 2, and 7 times that to fill a pipeline of 4 IPUs"),
        ([], {"data": {"shapes": None, "train": "none.json"}}, "none.json: no such file"),
        ([], {"model": {"start": "./none.pth"}}, "There is no file"),
    ],
)
def test_refusals(tmp_path, options, sections, message):
    result = train(tmp_path, *options, **sections)
    assert result.exit_code == 1 and message in result.output


def test_a_folder_that_is_in_use_or_holds_another_model_is_left_alone(tmp_path):
    with claim(tmp_path / "run"):
        assert "Another run is training into" in train(tmp_path).output
    (tmp_path / "run/model.safetensors").write_text("precious")
    assert "no checkpoint to resume from" in train(tmp_path).output
    assert (tmp_path / "run/model.safetensors").read_text() == "precious"


@pytest.mark.parametrize(
    "damage, message",
    [(lambda x: x[:-9], "is damaged"), (lambda x: x.replace(b'version\\": 1', b'version\\": 7'), "format version 7")],
)
def test_a_checkpoint_that_cannot_be_read_is_not_replaced(finished, tmp_path, damage, message):
    content = damage((finished[0] / "checkpoint.safetensors").read_bytes())
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoint.safetensors").write_bytes(content)
    assert message in train(tmp_path).output
    assert (tmp_path / "run/checkpoint.safetensors").read_bytes() == content


def test_a_yolo_dataset_is_trained_on_and_scored_alike_by_every_command(tmp_path):
    for seed, stem in enumerate(("train/a", "train/b", "val/a")):
        put(tmp_path / f"images/{stem}.png", encoded(pixels(seed)))
        put(tmp_path / f"labels/{stem}.txt", "0 0.5 0.5 0.6 0.8")
    labels = put(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [cat]")
    data = {"shapes": None, "train": "data.yaml", "validation": "data.yaml"}
    assert "ap" in last_json(train(tmp_path, data=data, training={"steps": 1}))
    options = ["--annotations", labels, "--model", tmp_path / "run", "--out", tmp_path / "found", "--json"]
    assert "No photograph could be used" in ipu("detect", tmp_path / "images/val", *options).output
    detect, results = (
        ["detect", tmp_path / "images/val", "--split", "val", *options],
        tmp_path / "found/detections.json",
    )
    last_json(ipu(*detect))
    x, y, width, height = np.divide(json.loads(results.read_text())[0]["bbox"], [30, 20, 30, 20])
    put(tmp_path / "labels/val/a.txt", f"0 {x + width / 2} {y + height / 2} {width} {height}")  # what it found best
    assert last_json(ipu(*detect))["ap"] == coco_ap(open_dataset(labels, split="val"), results).ap == pytest.approx(1)
