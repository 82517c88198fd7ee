"""Weights that stay in the file beside an ONNX model, and what becomes of that file afterwards."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest

import ipu
from support.onnx_models import assert_same, parse

W = np.random.default_rng(0).normal(size=(512, 2048)).astype(np.float32)
X = np.ones((1, 512), np.float32)


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    model = parse("g (float[1,512] x) => (y) { y = MatMul(x, w) }", w=W)
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


def assert_runs(bundle):
    with ipu.Session(bundle, device="sim") as session:
        assert_same(dict(session.run({"x": X})), {"y": X @ W}, atol=1e-3)


def test_compiling_reads_no_weight_and_the_working_directory_does_not_matter(saved, tmp_path, monkeypatch):
    (tmp_path / "weights.bin").write_bytes(bytes(W.nbytes))
    monkeypatch.chdir(tmp_path)
    ipu.compile(saved)  # so that loading our own modules is not counted
    tracemalloc.start()
    try:
        bundle = ipu.compile("model/model.onnx")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < W.nbytes / 4
    monkeypatch.chdir(tmp_path.parent)
    assert_runs(bundle)


@pytest.mark.parametrize("replaced", [False, True])
def test_the_file_may_be_deleted_or_replaced_after_compiling(saved, tmp_path, replaced):
    bundle, data = ipu.compile(saved), saved.with_name("weights.bin")
    if replaced:
        (tmp_path / "new.bin").write_bytes(bytes(W.nbytes))
        os.replace(tmp_path / "new.bin", data)
    else:
        data.unlink()
    assert_runs(bundle)
    bundle.save(tmp_path / "bundle")
    assert_runs(ipu.load(tmp_path / "bundle"))


@pytest.mark.parametrize(("size", "message"), [(100, "cut short"), (W.nbytes, "overwritten in place")])
def test_a_file_written_to_after_compiling_is_named(saved, tmp_path, size, message):
    bundle = ipu.compile(saved)
    saved.with_name("weights.bin").write_bytes(bytes(size))
    with pytest.raises(ipu.Error, match=f"weights.bin was {message}"):
        assert_runs(bundle)
    with pytest.raises(ipu.Error, match=f"weights.bin was {message}"):
        bundle.save(tmp_path / "bundle")


def test_a_file_that_is_short_or_missing_from_the_start_is_named(saved):
    os.truncate(saved.with_name("weights.bin"), W.nbytes - 1)
    with pytest.raises(ipu.Error, match="'weights.bin', which is cut short"):
        ipu.compile(saved)
    saved.with_name("weights.bin").unlink()
    with pytest.raises(ipu.Error, match="'weights.bin', which is missing"):
        ipu.compile(saved)
