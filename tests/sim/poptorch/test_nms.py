import inspect
import io
import sys
import types

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
from torch.testing import assert_close

import ipu
import ipu.torch
from ipu import custom_ops
from ipu.sim import poptorch
from support.nms import brute_force, greedy, metrics_iou, random_boxes, rotated_boxes

HAS_DYNAMO = "dynamo" in inspect.signature(torch.onnx.export).parameters  # unlike the torch that PopTorch needs


class Head(torch.nn.Module):
    """Both calls, with torch's ops before and after them."""

    def __init__(self):
        super().__init__()
        self.score = torch.nn.Linear(4, 3)

    def forward(self, boxes):
        scores = self.score(boxes / 800).sigmoid()
        best, classes = scores.max(2)
        kept = ipu.torch.batched_nms(best, boxes, classes, threshold=0.3, max_detections=12, score_threshold=0.1)
        plain, keep, count = ipu.torch.nms(best, boxes, 0.2, 6)
        return {"indices": kept.indices, "kept": kept.boxes * 2, "first": plain[:, 0], "keep": keep, "count": count}


def boxes_of(seed, images=2, count=30):
    rng = np.random.default_rng(seed)
    return torch.from_numpy(np.stack([random_boxes(rng, count, clusters=4) for _ in range(images)]))


@pytest.fixture
def head():
    torch.manual_seed(0)
    return Head().eval()


def assert_same(results, head, boxes):
    with torch.no_grad():
        assert_close({name: torch.as_tensor(value) for name, value in results.items()}, head(boxes))


@given(st.integers(0, 2**16), st.sampled_from(["one class", "classes", "every class"]), st.sampled_from([0.0, 0.5]))
def test_the_cpu_gives_real_results(seed, kind, sigma):
    rng = np.random.default_rng(seed)
    boxes = random_boxes(rng, 20, clusters=3)
    scores = rng.random((20, 2) if kind == "every class" else 20, np.float32)
    classes = [rng.integers(3, size=20)] if kind == "classes" else []
    tensors = map(torch.from_numpy, [scores, boxes, *classes])
    kept = ipu.torch.batched_nms(*tensors, max_detections=8, score_threshold=0.2, sigma=sigma)
    indices, values, labels = brute_force(scores, boxes, *classes, limit=8, score_threshold=0.2, sigma=sigma)
    assert kept.count.tolist() == [len(indices)]
    assert kept.indices[0].tolist() == [*indices, *[-1] * (8 - len(indices))]
    assert kept.classes[0, : len(indices)].tolist() == list(labels)
    np.testing.assert_allclose(kept.scores[0, : len(indices)], values, rtol=1e-5)


def test_nms_drops_boxes_without_area_and_leaves_its_inputs():
    scores = torch.tensor([0.9, 0.8, -1.0, 0.7], requires_grad=True)
    boxes = torch.tensor([[4, 4, 4, 6], [0, 0, 400, 400], [500, 500, 600, 600], [0, 0, 400, 380]])
    for dtype in (torch.float16, torch.float32, torch.float64):
        kept, keep, count = ipu.torch.nms(scores.to(dtype), boxes.to(dtype), numDetections=3)
        assert (keep.tolist(), count.tolist()) == ([[1, 2, -1]], [2])
        assert kept[0].tolist() == [*boxes[1:3].tolist(), [0] * 4]
    assert_close(scores, torch.tensor([0.9, 0.8, -1.0, 0.7]))
    assert ipu.torch.nms(torch.zeros(0), torch.zeros(0, 4), numDetections=2)[1].tolist() == [[-1, -1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, b: ipu.torch.nms(b, s), r"scores \[B,N\] and then boxes .*got \[3, 4\], \[3\]"),
        (lambda s, b: ipu.torch.nms(s.numpy(), b), "needs torch tensors; got ndarray"),
        (lambda s, b: ipu.torch.batched_nms(s, b, s), "classes must be integers"),
        (lambda s, b: ipu.torch.batched_nms(s, b, s[:2].int()), r"got \[3\], \[3, 4\], \[2\]"),
        (lambda s, b: ipu.torch.batched_nms(s, b, rotated=True), r"boxes \[B,N,5\]; got"),
        (lambda s, b: ipu.torch.batched_nms(s, torch.ones(3, 5)), "or rotated=True"),
        (lambda s, b: ipu.torch.batched_nms(s, b, threshold=50), "threshold from 0 to 1"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ipu.Error, match=message):
        call(torch.ones(3), torch.ones(3, 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning")
@pytest.mark.parametrize("options", [{"dynamo": False}, {"dynamo": True}] if HAS_DYNAMO else [{}])
def test_each_exporter_writes_the_graphcore_node(head, options):
    file, names = io.BytesIO(), {"input_names": ["x"], "output_names": list(head(boxes_of(0)))}
    program = torch.onnx.export(head, (boxes_of(0),), None if options.get("dynamo") else file, **names, **options)
    model = program.model_proto if program else onnx.load_from_string(file.getvalue())
    nodes = [node for node in model.graph.node if node.domain]
    assert [(node.domain, node.op_type, len(node.output)) for node in nodes] == [("ai.graphcore", "Nms", 5)] * 2
    assert {entry.domain: entry.version for entry in model.opset_import}["ai.graphcore"] == 1
    with ipu.Session(ipu.compile(model), device="sim") as session:
        assert_same(session.run({"x": boxes_of(1).numpy()}), head, boxes_of(1))


class BirdsEye(torch.nn.Module):
    def forward(self, boxes):
        kept = ipu.torch.batched_nms(boxes[:, 0], boxes, threshold=0.1, max_detections=6, rotated=True)
        return {"headings": kept.boxes[0, :, 4]}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_rotated_boxes_on_the_cpu_compiled_and_under_poptorch():
    array = rotated_boxes(np.random.default_rng(0), 60, clusters=10)
    expected = array[greedy(array[:, 0], metrics_iou(array).__getitem__, 0.1, 6), 4]
    module, boxes, file = BirdsEye().eval(), torch.from_numpy(array), io.BytesIO()
    results = [module(boxes), poptorch.inferenceModel(module)(boxes)]
    torch.onnx.export(
        module,
        (boxes,),
        file,
        input_names=["boxes"],
        output_names=["headings"],
        **({"dynamo": False} if HAS_DYNAMO else {}),
    )
    for bundle in (ipu.compile(module, (boxes,)), ipu.compile(onnx.load_from_string(file.getvalue()))):
        with ipu.Session(bundle, device="sim") as session:
            results.append(session.run({"boxes": array}))
    for result in results:
        np.testing.assert_array_equal(result["headings"], expected)


def test_ipu_compile_takes_the_module(head, tmp_path):
    ipu.compile(head, (boxes_of(0),), ipus=2).save(tmp_path / "bundle")
    with ipu.Session(ipu.load(tmp_path / "bundle"), device="sim") as session:
        assert_same(session.run({"boxes": boxes_of(1).numpy()}), head, boxes_of(1))


@pytest.mark.parametrize("imported_as_poptorch", [False, True])
def test_the_simulated_poptorch_runs_it(head, imported_as_poptorch, monkeypatch):
    if imported_as_poptorch:
        monkeypatch.setitem(sys.modules, "poptorch", poptorch)
    wrapped = poptorch.inferenceModel(head, poptorch.Options().deviceIterations(2))
    wrapped.compile(boxes_of(0))
    assert_same(wrapped(boxes_of(1)), head, boxes_of(1))


def test_under_the_sdks_poptorch_it_loads_the_op_and_calls_custom_op(monkeypatch):
    calls, compiling = [], [True]
    fake = types.ModuleType("poptorch")
    fake.isRunningOnIpu = lambda: compiling[0]

    def custom_op(inputs, name, domain, domain_version, example_outputs, attributes=None):
        calls.append(([x.dtype for x in inputs], name, domain, domain_version, attributes))
        return list(example_outputs)

    fake.custom_op = custom_op
    scores, boxes, classes = torch.ones(2, 30).half(), boxes_of(0).half(), torch.zeros(2, 30, dtype=torch.int64)
    monkeypatch.setitem(sys.modules, "poptorch", fake)
    with monkeypatch.context() as sdk:
        sdk.setenv("POPLAR_SDK_ENABLED", "/sdk")
        sdk.setattr(custom_ops, "build", lambda sdk: types.SimpleNamespace(load=lambda: calls.append({"sdk": sdk})))
        examples = ipu.torch.batched_nms(scores, boxes, classes, threshold=1, max_detections=5, score_threshold=0)
    attributes = {"threshold": 1.0, "numDetections": 5, "sigma": 0.0, "scoreThreshold": 0.0}
    assert calls == [{"sdk": True}, ([torch.half, torch.half, torch.int32], "Nms", "ai.graphcore", 1, attributes)]
    # PopART would read an int given for a float as 0.
    assert list(map(type, calls[1][-1].values())) == [float, int, float, float]

    compiling[0] = False
    real = ipu.torch.batched_nms(scores, boxes, classes, threshold=1, max_detections=5)
    assert real.count.tolist() == [5, 5] and len(calls) == 2
    assert [(x.shape, x.dtype) for x in examples] == [(x.shape, x.dtype) for x in real]
