"""Weights that are too large for one ONNX file, or that have no bytes, and the copies that a plan counts."""

import os
import re
import shutil

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ipu
from ipu import builder as bF
from ipu.compiler import PlanError
from ipu.ir import serde
from support.graphs import normal

MIB = 2**20
X, W = normal(2, 64), normal(2, 64, 64) / 8
EXPECTED = np.tanh(X @ W[0]) @ W[1]


@pytest.fixture(params=[False, True], ids=["under the limit", "over it"])
def is_large(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(serde, "MAX_MODEL_BYTES", W[0].nbytes)
    return request.param


def compiled(**options):
    with bF.Graph() as graph:
        y = bF.tanh(bF.placeholder("float32", X.shape, "x") @ bF.variable(W[0], "a")) @ bF.variable(W[1], "b")
    return ipu.compile(graph, y, **options)


@pytest.fixture
def folder(tmp_path):
    compiled().save(tmp_path / "bundle")
    return tmp_path / "bundle"


def assert_runs(bundle, **options):
    with ipu.Session(bundle, device="sim", **options) as session:
        np.testing.assert_allclose(session.run({"x": X}), EXPECTED, atol=1e-5)
        np.testing.assert_array_equal(session.weights()["b"], W[1])
        return session.onnx


@pytest.mark.parametrize("ipus", [1, 2])
def test_onnx_is_self_contained_only_under_the_limit(is_large, ipus):
    bundle = compiled(ipus=ipus)
    for model in (bundle.onnx, assert_runs(bundle)):
        locations = [
            entry.value for x in model.graph.initializer for entry in x.external_data if entry.key == "location"
        ]
        assert len(locations) == 2 * is_large and all(map(os.path.isabs, locations))


def test_onnx_itself_reads_a_bundles_files(folder):
    model = onnx.load(folder / "model.onnx")
    np.testing.assert_allclose(ReferenceEvaluator(model).run(None, {"x": X})[0], EXPECTED, atol=1e-5)


@pytest.mark.parametrize("change", ["chdir", "delete", "replace"])
def test_a_loaded_bundle_outlives_its_folder(is_large, folder, monkeypatch, change):
    monkeypatch.chdir(folder.parent)
    bundle = ipu.load("bundle")
    if change == "chdir":
        monkeypatch.chdir("/")
    elif change == "delete":
        shutil.rmtree(folder)
    else:
        compiled(precision="float16").save(folder)
    assert_runs(bundle)
    assert_runs(bundle, ipus=2)


def test_a_bundle_is_saved_over_the_folder_that_it_reads(is_large, folder):
    ipu.compile(ipu.load(folder), ipus=2).save(folder)
    assert_runs(ipu.load(folder))


@pytest.mark.parametrize(("size", "message"), [(100, "cut short"), (W.nbytes, "overwritten in place")])
def test_a_write_after_loading_is_named_and_spares_a_running_session(is_large, folder, size, message):
    bundle = ipu.load(folder)
    with ipu.Session(bundle, device="sim") as session:
        (folder / "weights.bin").write_bytes(bytes(size))
        np.testing.assert_allclose(session.run({"x": X}), EXPECTED, atol=1e-5)
    with pytest.raises(ipu.Error, match=rf"weights\.bin was {message}"):
        ipu.Session(bundle, device="sim")


def hollow(use, layers=1, width=4096):
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [1, width], "x")
        for index in range(layers):
            x = use(x, bF.variable(shape=[width, width], name=f"w{index}"))
    return graph, x


def test_a_model_without_bytes_is_planned_but_neither_run_nor_saved(tmp_path):
    bundle = ipu.compile(*hollow(bF.matmul), ipus=1)
    assert bundle.plan.ipus[0].memory.weights == 64 * MIB
    for action in (lambda: bundle.save(tmp_path / "bundle"), lambda: ipu.Session(bundle, device="sim")):
        with pytest.raises(ipu.Error, match="w0"):
            action()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_model_too_large_for_any_replica_is_told_by_how_much():
    with pytest.raises(PlanError, match="64 IPUs") as raised:
        ipu.compile(*hollow(bF.matmul, layers=2048), ipus="auto")
    excess = int(re.search(r"exceeds by ([\d,]+) MiB", str(raised.value))[1].replace(",", ""))
    assert 0 < excess - (2048 * 64 - 64 * 897) < 64 * 150  # each IPU's code and scratch space


def in_a_branch(x, w):
    return bF.cond(x.sum() > 0, lambda: x @ w, lambda: x)


def in_a_loop(x, w):
    return bF.while_loop(lambda h: h.sum() > 0, lambda h: h @ w, x, max_iterations=10**6)


def assigned_in_a_loop(x, w):
    return bF.while_loop(lambda h: h.sum() > 0, lambda h: h @ bF.assign(w, -w), x, max_iterations=10**6)


@pytest.mark.parametrize(("use", "least", "most"), [(in_a_loop, 0, 0), (in_a_branch, 1, 1), (assigned_in_a_loop, 2, 5)])
def test_the_plan_charges_the_copies_of_a_weight(use, least, most):
    plain, nested = (ipu.compile(*hollow(each), ipus=1).plan.ipus[0].memory.total for each in (bF.matmul, use))
    assert least <= round((nested - plain) / (64 * MIB)) <= most


def test_a_branch_that_would_copy_more_than_an_ipu_holds_overflows():
    assert ipu.compile(*hollow(bF.matmul, width=12_000), ipus=1).plan.fits
    with pytest.warns(UserWarning, match="estimated to overflow"):
        assert not ipu.compile(*hollow(in_a_branch, width=12_000), ipus=1).plan.fits
