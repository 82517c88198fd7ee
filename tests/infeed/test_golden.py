"""Every case recorded from TensorFlow's tpu_feed and Lingvo's get_zero_batch."""

import builtins
import inspect
import json
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu import infeed


@pytest.fixture(scope="module")
def cases(golden):
    return json.loads((golden / "infeed" / "cases.json").read_text())


@pytest.fixture(scope="module")
def arrays(golden):
    return dict(np.load(golden / "infeed" / "arrays.npz"))


@contextmanager
def ends_as(case):
    with bF.Graph():
        if case["error"] is None:
            yield
            return
        with pytest.raises(getattr(builtins, case["error"])) as raised:
            yield
    assert isinstance(raised.value, ipu.Error), case


def assert_same(found, keys, arrays):
    assert [(x.dtype, x.shape, x.tolist()) for x in found] == [
        (arrays[key].dtype, arrays[key].shape, arrays[key].tolist()) for key in keys
    ]


def check_queue(queue, ops, case, arrays):
    if case["error"]:
        return
    assert [op.device_ordinal for op in ops] == [op["device_ordinal"] for op in case["enqueues"]]
    for op, expected in zip(ops, case["enqueues"]):
        assert_same(op.evaluate(arrays), expected["arrays"], arrays)
    assert queue.number_of_shards == case["number_of_shards"]
    assert [shape.as_list() for shape in queue.tuple_shapes] == case["tuple_shapes"]
    # TensorFlow forgets that a scalar is one, and records null.
    assert [x.pureShape for x in queue.generate_dequeue_op()] == [s or [] for s in case["dequeue_shapes"]]


@pytest.fixture(params=["placeholder", "constant", "array"])
def inputs(request, arrays):
    make = {
        "placeholder": lambda key: bF.placeholder(arrays[key].dtype, arrays[key].shape, key),
        "constant": lambda key: bF.constant(arrays[key]),
        "array": arrays.get,
    }[request.param]
    return lambda keys: [make(key) for key in keys]


def test_host(cases, arrays):
    for case in cases["host"]:
        with ends_as(case):
            parts = infeed.partition_or_replicate_on_host(arrays[case["input"]], case["dims"])
            assert_same(islice(parts, 3) if case["endless"] else parts, case["parts"], arrays)


def test_split(cases, arrays, inputs):
    for case in cases["split"]:
        with ends_as(case):
            queue = infeed.InfeedQueue(len(case["inputs"]), shard_dimensions=case["shard_dimensions"])
            if case["set_number_of_shards"] is not None:
                queue.set_number_of_shards(case["set_number_of_shards"])
            check_queue(queue, queue.split_inputs_and_generate_enqueue_ops(inputs(case["inputs"])), case, arrays)


def test_presharded(cases, arrays, inputs):
    for case in cases["presharded"]:
        with ends_as(case):
            queue = infeed.InfeedQueue(len(case["inputs"][0]), shard_dimensions=case["shard_dimensions"])
            check_queue(queue, queue.generate_enqueue_ops(list(map(inputs, case["inputs"]))), case, arrays)


def test_partitioned(cases, arrays, inputs):
    for case in cases["partitioned"]:
        with ends_as(case):
            assignment = infeed.DeviceAssignment(
                num_replicas=case["replicas"], num_cores_per_replica=case["cores_per_replica"]
            )
            dims = case["input_partition_dims"]
            queue = infeed._PartitionedInfeedQueue(len(case["shapes"]), assignment, 0, dims)
            check_queue(queue, queue.generate_enqueue_ops(list(map(inputs, case["inputs"]))), case, arrays)


def test_scripts(cases):
    for case in cases["scripts"]:
        steps = 0
        with ends_as(case):
            queue = infeed.InfeedQueue(**case["init"])
            steps += 1
            for method, *arguments in case["calls"]:
                if method.startswith("split"):
                    arguments = [[bF.placeholder("int32", [4, 2]) for _ in arguments[0]]]
                getattr(queue, method)(*arguments)
                steps += 1
            for name in ("number_of_tuple_elements", "number_of_shards", "shard_dimensions"):
                assert getattr(queue, name) == case.get(name), case
        assert steps == case["steps_completed"], case


def test_zero_batch(cases):
    for case in cases["zero_batch"]:
        with ends_as(case):
            batch = infeed.get_zero_batch(**case["kwargs"])
            fields = [{"shape": list(x.shape), "dtype": x.dtype.name, "all_zero": not x.any()} for x in batch]
            assert (type(batch).__name__, fields) == (case["container"], case["fields"])


@pytest.mark.parametrize(
    ("section", "owner"),
    [
        ("api_infeed_queue", infeed.InfeedQueue),
        ("api_partitioned_infeed_queue", infeed.PartitionedInfeedQueue),
        ("api_functions", infeed),
    ],
)
def test_signatures(cases, section, owner):
    for name, expected in cases[section].items():
        member = getattr(owner, name)
        if expected == "property":
            assert isinstance(member, property)
            continue
        shared = [p for p in inspect.signature(member).parameters.values() if p.kind != p.KEYWORD_ONLY]
        assert str(inspect.Signature([p.replace(annotation=p.empty) for p in shared])) == expected
