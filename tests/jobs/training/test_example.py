"""A short version of the shipped example, with the real backbone."""

import re
from pathlib import Path

import pytest

from ipu import builder as bF
from ipu import compiler
from ipu.jobs.model_files import read_weights
from ipu.jobs.training import run
from ipu.jobs.training.config import read_config
from ipu.weights.hub import weights_file
from support.detector_training import ipu, last_json

EXAMPLE = Path(__file__).parents[3] / "examples/train_shapes.toml"


@pytest.mark.slow
def test_it_learns_over_four_ipus_and_detect_agrees(tmp_path):
    text = re.sub(r"(?m)^steps = .*", "steps = 60", EXAMPLE.read_text())
    (tmp_path / "short.toml").write_text(re.sub(r"(?m)^shapes = .*", "shapes = [480, 40]", text))
    report = last_json(ipu("train", tmp_path / "short.toml", "--out", tmp_path, "--ipus", 4, "--json"))
    assert report["ap50"] > 0.5

    pictures = tmp_path / "shapes/validation"
    options = [pictures, "--annotations", f"{pictures}.json", "--model", tmp_path, "--out", tmp_path / "out", "--json"]
    assert last_json(ipu("detect", *options))["ap"] == pytest.approx(report["ap"], abs=1e-3)
    assert last_json(ipu("detect", *options, "--precision", "float16"))["ap"] == pytest.approx(report["ap"], abs=0.02)


@pytest.mark.slow
def test_the_coco_example_is_estimated_to_fit_its_eight_ipus():
    config = read_config(EXAMPLE.with_name("train_coco.toml"))
    model, training = config.model, config.training
    sizes = {"channels": model.channels, "hidden": model.hidden, "anchors": len(model.aspect_ratios)}
    weights = run.initial_weights(read_weights(weights_file(model.start)), **sizes, classes=80, seed=0)
    with bF.Graph() as graph:
        losses = run.build_losses(run.Network(weights, model.settings, model.train_stages), training.micro_batch, 100)
    adds = compiler.Training(losses["loss"].name, 1, recompute=training.recompute, accumulation=training.batch)
    assert compiler.compile(graph, losses, ipus=8, precision=training.precision, training=adds).plan.verdict == "fits"
