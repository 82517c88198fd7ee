"""Google's Magika, a library on ONNX Runtime with a model of its own, runs with its one import changed."""

from pathlib import Path

import pytest

magika = pytest.importorskip("magika.magika")

import onnxruntime

import ipu.onnxruntime

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize(
    "change",
    [(magika, "rt", ipu.onnxruntime), (onnxruntime, "InferenceSession", ipu.InferenceSession)],
    ids=["import", "attribute"],
)
def test_magika_finds_the_same_types(monkeypatch, change):
    paths = [ROOT / name for name in ("setup.py", "README.md", "run_ipu.sh", "pyproject.toml")]
    expected = magika.Magika().identify_paths(paths)
    monkeypatch.setattr(*change)
    ours = magika.Magika()
    assert isinstance(ours._onnx_session, ipu.InferenceSession)
    found = ours.identify_paths(paths)
    assert [x.output.label for x in found] == [x.output.label for x in expected] and found[0].output.label == "python"
    assert [x.score for x in found] == pytest.approx([x.score for x in expected], abs=1e-4)
