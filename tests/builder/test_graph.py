"""Graphs, scopes, error messages, and the ONNX that comes out."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import onnx
import onnxruntime
import pytest

import ipu
from ipu import builder as bF
from ipu.ir import inference
from support.graphs import normal


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x @ x, r"matmul: the inner sizes 3 and 2 differ; got float32\[2, 3\], float32\[2, 3\]"),
        (lambda x: x + x.T, r"add: shapes \[2, 3\] and \[3, 2\] do not broadcast"),
        (lambda x: x * x.cast("float16"), r"mul: the dtypes differ.*float32\[2, 3\], float16\[2, 3\]"),
        (lambda x: x.reshape(4, -1), r"reshape: 6 elements do not fill the shape \[4, -1\]"),
        (lambda x: x.sum(2), r"sum: axis 2 is out of range.*float32\[2, 3\]"),
        (lambda x: x[2], "index 2 is out of range for an axis of size 2"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: bF.concat([x, x.T]), r"concat: the shapes may differ only on axis 0"),
        (lambda x: bF.topk(x, 4), "topk: k must be from 1 to 3"),
        (lambda x: bF.conv(x[None], np.ones((1, 5, 1))), "conv: the input has 2 channels and the weights expect 5"),
        (lambda x: bF.conv(x[None], np.ones((1, 2, 9))), "conv: .*(larger|shape)"),
        (lambda x: bF.softmax(x.cast("int32")), "softmax: needs float32 or float16"),
        (lambda x: bF.layer_norm(x, np.ones(2)), "layer_norm: .*for each channel"),
        (lambda x: bF.constant(2**40), "1099511627776, which does not fit int32"),
        (lambda x: x.cast("float16") * 1e6, "does not fit float16"),
        (lambda x: bF.placeholder("float32", [None, 3]), "every size fixed"),
        (lambda x: bF.placeholder("float32", [1], name="x"), "already has a tensor named 'x'"),
        (lambda x: bF.placeholder("text", [1]), "'text' is not a dtype"),
        (lambda x: bF.assign(x, x), "'x' is not a variable"),
        (lambda x: bF.batched_nms(x, x), r"batched_nms: .*boxes \[B,N,4\]"),
        (lambda x: bF.nms(x, bF.zeros([2, 3, 4]), threshold=2), "threshold from 0 to 1"),
        (lambda x: 1 if x > 0 else 0, "bF.where"),
    ],
)
def test_a_mistake_raises_at_its_call(mistake, message):
    with bF.Graph(), pytest.raises(ipu.Error, match=message):
        mistake(bF.placeholder("float32", [2, 3], name="x"))


def test_no_state_outlives_the_block():
    with bF.Graph():
        first = bF.placeholder("float32", [1], name="x")
    with pytest.raises(ipu.Error, match="no graph"):
        bF.constant(1)
    with bF.Graph(), pytest.raises(ipu.Error, match="another graph"):
        bF.placeholder("float32", [1], name="x") + first


def test_threads_build_the_same_bytes_apart():
    together = Barrier(4)

    def build(_):
        with bF.Graph() as graph, bF.name_scope("net"):
            x = bF.placeholder("float32", [2])
            for index in range(20):
                together.wait(10)
                x = bF.relu(x + index)
        return graph.builder.getModelProto()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(build, range(4)))) == 1


def test_the_model_is_valid_opset_11_that_plain_onnx_runtime_runs():
    x, w = normal(1, 8), normal(8, 4)
    with bF.Graph() as graph:
        y = bF.relu(bF.placeholder("float32", [1, 8], name="x") @ bF.variable(w, name="w"))[:, 1:]
    model = ipu.compile(graph, y).onnx
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, [(o.domain, o.version) for o in model.opset_import]) == (4, [("", 11)])
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(result, np.maximum(x @ w, 0)[:, 1:], atol=1e-6)


def test_an_op_infers_only_its_own_shapes(monkeypatch):
    calls, infer = [], inference.infer
    monkeypatch.setattr(inference, "infer", lambda node: calls.append(node) or infer(node))
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [2, 2])
        for _ in range(200):
            x = bF.softmax(x @ x + 1)
    assert calls == graph.module.graph.nodes


def test_a_dtype_answers_to_every_spelling():
    with bF.Graph():
        dtype = bF.placeholder("FLOAT", [1]).dtype
    assert dtype == "FLOAT" and dtype == "float32" and dtype == np.float32 and np.dtype(dtype).itemsize == 4
    assert dtype != "FLOAT16"
