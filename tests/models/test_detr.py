"""facebook/detr-resnet-50 against what transformers gave on the same photographs."""

import json

import numpy as np
import pytest

transformers = pytest.importorskip("transformers")
from click.testing import CliRunner
from PIL import Image

from ipu import builder as bF
from ipu.cli import main
from ipu.jobs.detector import DEFAULT_MODEL, load_architecture
from support.graphs import evaluate

pytestmark = pytest.mark.slow


def test_unpadded_logits(golden):
    raw = np.load(golden / "detr/raw.npz")
    photo = Image.open(golden / f"coco/images/{raw['image_ids'][3]:012d}.jpg")
    pixels = transformers.DetrImageProcessor()(photo, return_tensors="np")["pixel_values"]
    detr = load_architecture(DEFAULT_MODEL)
    logits, boxes = evaluate(lambda x: detr.predict(x, bF.ones((1, *x.shape[2:]), bool)), np.asarray(pixels))
    # Each side is up to 1e-3 from the same model in float64.
    np.testing.assert_allclose(logits[0], raw["logits"][3], atol=3e-3)
    np.testing.assert_allclose(boxes[0], raw["pred_boxes"][3], atol=3e-4)


def test_ap_on_coco_photographs(golden, tmp_path):
    arguments = ["detect", golden / "coco/images", "--annotations", golden / "coco/instances.json", "--out", tmp_path]
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    reference = json.loads((golden / "detr/summary.json").read_text())["stats"]["AP"]
    assert json.loads(result.stdout)["ap"] == pytest.approx(reference, abs=0.015)


def test_the_demo_finds_what_its_photographs_show(tmp_path):
    result = CliRunner().invoke(
        main, ["demo", "--out", str(tmp_path), "--size", "416", "--json"], catch_exceptions=False
    )
    found = json.loads(result.stdout)["found"]
    for name, thing in {
        "astronaut": "person",
        "chelsea": "cat",
        "coffee": "cup",
        "motorcycle_left": "motorcycle",
    }.items():
        assert thing in found[f"{name}.png"] and (tmp_path / f"pictures/{name}.png").exists()
