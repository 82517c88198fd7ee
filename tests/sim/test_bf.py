"""The interface of the IPU package in Graphcore's Faster R-CNN example, with that package's meanings."""

import subprocess
import sys

import numpy as np
import pytest

from ipu.sim import popart
from ipu.sim.bf import _globals, gcop
from ipu.sim.bf import basic_func as bF
from ipu.sim.bf import combined_func as cF
from ipu.sim.bf.gc_session import DeviceScope, Session, add_aux_vars_to_tensor
from support.popart_scripts import builder

X = np.float32([[1, -5, 3], [4, 2, -6]])


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(DeviceScope, "IPUCount", 0)
    for key, value in list(_globals.GLOBAL_V.items()):
        monkeypatch.setitem(_globals.GLOBAL_V, key, [] if isinstance(value, list) else value)
    _globals.GLOBAL_V.update(builder=builder(), options=popart.SessionOptions())


def run(function, *arrays):
    inputs = {gcop.placeholder(array.shape, array.dtype): array for array in arrays}
    y = function(*inputs)
    return Session([y]).run(inputs)[0].data


def ints(*values):
    return bF.constant(np.int64(values))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.cast("INT32") / 2, np.int32([[0, -2, 1], [2, 1, -3]])),
        (lambda x: x * 0.1, X * np.float32(np.float16(0.1))),
        (lambda x: x.cast("FLOAT16") + x.cast("INT32"), np.float16(2 * X)),
        (lambda x: bF.reduceSum(x) * 2, np.float32([-2])),
        (lambda x: -x[1, 1:], np.float32([-2, 6])),
        (lambda x: x[bF.constant(1)], X[1:]),
        (bF.argmax, np.int32([1, 1, 0])),
        (bF.reducemax, X.max(0)),
        (gcop.reduce_min, X.min()),
        (lambda x: bF.reduceprod(x, 1), X.prod(1)),
        (lambda x: gcop.maximum(x.cast("INT32"), 2), np.int32(np.maximum(X, 2))),
        (lambda x: gcop.minimum(x.cast("INT32"), 2), np.int32(np.minimum(X, 2))),
        (lambda x: bF.mean([x, x * 3]), 2 * X),
        (lambda x: bF.clip(x, maxmun=2), np.minimum(X, 2)),
        (lambda x: cF.less_equal(x, 2), X <= 2),
        (lambda x: gcop.pad(x, [[0, 1], [2, 0]], constant_values=7), np.pad(X, [[0, 1], [2, 0]], constant_values=7)),
        (lambda x: gcop.slice(x, [0, 1], [1, -1]), X[:1, 1:]),
        (lambda x: gcop.tile(x, [1, x.shape[0]]), np.tile(X, [1, 2])),
        (lambda x: bF.split(x, [1, 2], 1)[1], X[:, 1:]),
        (lambda x: cF.concat([x[0, 0], x[1, 1]], 0), np.float32([[1, 2]])),
        (lambda x: gcop.nn.top_k(x, 2)[0], np.float32([[3, 1], [4, 2]])),
        (lambda x: gcop.math.cumsum(x, 1, reverse=1), X[:, ::-1].cumsum(1)[:, ::-1]),
        (lambda x: bF.resize(x, sizes=ints(2, 6)), X.repeat(2, 1)),
        (lambda x: bF.expand(x, ints(2, 2, 3)), np.stack([X, X])),
        (lambda x: cF.select_by_idx(x, gcop.constant([1, -1], gcop.int32), 0), np.stack([X[1], 0 * X[0]])),
        (lambda x: bF.maxPooling(x.reshape([1, 1, 2, 3]), [1, 1]), np.float32([[[[4, 3]]]])),
        (lambda x: bF.avgPooling(x.reshape([1, 1, 2, 3]), 1), np.float32([[[[0.5, -1.5]]]])),
        (lambda x: cF.batch_norm(x.reshape([1, 6, 1, 1]), epsilon=1)[0].flatten(), X.ravel()),
        (lambda x: cF.fc(x, 1, bias_data=np.ones(1), fp16_on=True), X.sum(1, keepdims=True) + 1),
        (lambda x: cF.conv2d(x.reshape([1, 1, 2, 3]), 1)[0, 0, 0], np.float32([2, -1, -6])),
    ],
)
def test_meanings(function, expected):
    found = run(function, X)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_constants_are_computed_by_numpy():
    shape = gcop.placeholder([7, 2]).shape
    assert (shape.ndims, (shape[0] / shape[1]).as_list(), bF.max([shape, shape]).as_list()) == (2, 3.5, 7)
    assert shape[1] < shape[0] == 7
    assert not bF.get_builder().graph.nodes


def test_a_shuffle_moves_all_the_elements():
    x = np.arange(60, dtype=np.int32).reshape(6, 10)
    found = run(gcop.random.shuffle, x)
    assert sorted(found.ravel()) == list(range(60))
    assert (found // 10 != found[:, :1] // 10).any()


def test_nms_keeps_a_score_of_zero_and_drops_an_empty_box():
    boxes = np.float32([[[0, 0, 9, 9], [0, 0, 9, 10], [20, 20, 30, 30], [5, 5, 5, 9]]])
    inputs = {gcop.placeholder([1, 4]): np.float32([[0.5, 0.9, 0, 1]]), gcop.placeholder([1, 4, 4]): boxes}
    kept, indices, count = (x.data.tolist() for x in Session(gcop.cOps.nms(*inputs, 0.5, 3)).run(inputs))
    assert (kept, indices, count) == ([[*boxes[0, 1:3].tolist(), [0] * 4]], [[1, 2, -1]], [2])


def test_roi_align_samples_the_middle_of_each_bin():
    ramp = np.tile(np.arange(8, dtype=np.float32), (1, 1, 8, 1))
    found = run(lambda x, rois: gcop.cOps.roi_align(x, rois, 0.5, 1, 1, 2), ramp, np.float32([[[4, 4, 12, 12]]]))
    assert found.tolist() == [[[[[2.5, 4.5]]]]]


def test_training_from_loaded_weights_on_two_ipus():
    sections = {"COMMON": {"CFGS": {"VirtualGraphMode": "Manual"}, "device_iterations": 1}, "TRAIN": {"CFGS": {}}}
    gcop.set_options(sections)
    gcop.enable_global_initializer({"net/head/weight": np.float32([[1], [2], [3]])})
    x = gcop.placeholder([2, 3])
    with gcop.device("0"), gcop.variable_scope("net"):
        y = gcop.layers.dense(x, 1, use_bias=False, name="head")
    with gcop.device("1"):
        loss = gcop.reduce_sum(y)
    (weight,), optimizer = gcop.trainable_variables(), bF.SGD(1.0, momentum=0, weight_decay=0)
    add_aux_vars_to_tensor(weight, ["Gradient___"])
    session = Session({"weight": weight}, optimizer, loss)
    session.run({x: X})
    optimizer.adj_lr(0.5, session.session)
    session.run({x: X})
    assert weight.grad.ravel().tolist() == X.sum(0).tolist()
    assert weight.data.ravel().tolist() == ([1, 2, 3] - 1.5 * X.sum(0)).tolist()


def test_strict_loading_names_the_weight_that_is_missing():
    gcop.set_load_strict()
    with pytest.raises(popart.popart_exception, match="'head/weight'"):
        gcop.layers.dense(gcop.placeholder([2, 3]), 1, name="head")


def test_ipu_sim_supplies_each_module_under_both_of_its_names(tmp_path):
    (tmp_path / "script.py").write_text(
        "import basic_func, combined_func, customized_ops, gc_session, libpvti\n"
        "from IPU.basic_func import TTensor\n"
        "from IPU.ipu_tensor import gcop\n"
        "assert TTensor is basic_func.TTensor and gcop.cF is combined_func and gcop.cOps is customized_ops\n"
        "with libpvti.Tracepoint(libpvti.createTraceChannel('channel'), 'run'):\n"
        "    x = gcop.placeholder([1])\n"
        "    print(gc_session.Session([x + 1]).run({x: gcop.ones(1).data})[0].data)\n"
    )
    command = [sys.executable, "-m", "ipu", "sim", "script.py"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[2.]\n"
