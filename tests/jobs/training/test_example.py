"""A short version of the shipped example, with the real backbone."""

import re
from pathlib import Path

import pytest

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
