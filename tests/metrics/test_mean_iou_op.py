import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.builder import metrics as device_metrics


def on_device(predictions, labels, classes, **options):
    feeds = {"predictions": np.array(predictions, np.int32), "labels": np.array(labels, np.int32)}
    with bF.Graph() as graph:
        ids = [bF.placeholder("int32", value.shape, name) for name, value in feeds.items()]
        outputs = device_metrics.mean_iou(*ids, classes, **options)
    with ipu.Session(graph, outputs._asdict(), device="sim") as session:
        result = session.run(feeds)
    return float(result.mean), result.wrong.tolist(), result.correct.tolist()


def test_paddles_cases(golden):
    for case in json.loads((golden / "mean_iou" / "cases.json").read_text())["cases"]:
        carried = {name: case[name] for name in ("in_wrongs", "in_corrects", "in_mean_iou")}
        found = on_device(case["predictions"], case["labels"], case["num_classes"], **carried)
        assert found == (pytest.approx(case["out_mean_iou"]), case["out_wrong"], case["out_correct"]), case["name"]


@settings(max_examples=12)
@given(st.integers(1, 160), st.sampled_from([None, 255, 0, -100]))
def test_counts_are_the_sizes_of_sets(classes, ignore_label):
    rng = np.random.RandomState(classes)
    predictions, labels = rng.randint(classes, size=(2, 3, 200))
    predictions[0] = labels[0]
    if ignore_label is not None:
        labels[1], predictions[1, :5] = ignore_label, 999
    kept = labels != ignore_label
    sets = [[set(np.flatnonzero(kept & (ids == k))) for ids in (predictions, labels)] for k in range(classes)]
    ious = [len(a & b) / len(a | b) for a, b in sets if a | b]
    mean, wrong, correct = np.mean(ious or np.nan), [len(a ^ b) for a, b in sets], [len(a & b) for a, b in sets]
    found = on_device(predictions, labels, classes, ignore_label=ignore_label)
    assert found == (pytest.approx(mean, nan_ok=True), wrong, correct)


def test_long_inputs_are_counted_in_parts(monkeypatch):
    monkeypatch.setattr(device_metrics, "_EXACT", 4)
    assert on_device([0] * 9 + [1], [0] * 10, 2)[1:] == ([1, 1], [9, 0])


@pytest.mark.parametrize(
    ("predictions", "labels", "carried"),
    [
        ([3], [0], {}),
        ([0], [-1], {}),
        ([0], [0], {"in_corrects": [[2**31 - 1, 0, 0]]}),
        ([0, 1, 2], [1, 2, 0], {"in_wrongs": [[-1] * 3]}),
    ],
    ids=["prediction", "label", "overflow", "carried"],
)
def test_a_fault_spoils_the_result(predictions, labels, carried):
    mean, wrong, _ = on_device(predictions, labels, 3, **carried)
    assert np.isnan(mean)
    assert wrong == [-1] * 3


def test_counts_add_up_in_variables():
    with bF.Graph() as graph:
        ids = bF.placeholder("int32", [2], "ids")
        wrong, correct = (bF.variable(np.zeros(2, np.int32), name, trainable=False) for name in ("wrong", "correct"))
        step = device_metrics.mean_iou(ids, [0, 1], 2, in_wrongs=[wrong], in_corrects=[correct])
        update = bF.group(bF.assign(wrong, step.wrong), bF.assign(correct, step.correct))
    with ipu.Session(graph, {"mean": step.mean, "update": update}, device="sim") as session:
        means = [session.run({"ids": np.array(guess, np.int32)}).mean for guess in ([0, 1], [0, 0])]
        assert session.weights()["correct"].tolist() == [2, 1]
    assert means == pytest.approx([1, (2 / 3 + 1 / 2) / 2])


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 7], {}, "labels hold the id 7"),
        ([0.0, 1.0], {}, "integer class ids"),
        ([0], {}, "one shape"),
        ([0, 1], {"in_wrongs": [[1]]}, r"in_wrongs must be .* shape \[2\]"),
    ],
)
def test_refusals(labels, options, message):
    with bF.Graph(), pytest.raises(ipu.Error, match=f"mean_iou: .*{message}"):
        device_metrics.mean_iou(bF.placeholder("int32", [2]), labels, 2, **options)
