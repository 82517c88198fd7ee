"""Every op that PopART has has one whole record, which agrees with PopART's source and with ONNX."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import ipu
from ipu import builder as bF
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import same_shape
from ipu.builder.tensor import emit
from ipu.ir.graph import GRAPHCORE, Node, Value
from ipu.ir.record import ANY, RECORDS, Flow, Lacking, Op, define
from support.compiling import run


def gaps(record):
    """What a record must have and lacks."""
    runs = callable(record.simulate) or record.host or (record.folded and record.compute)
    checks = {
        "shape": callable(record.shape),
        "cost": callable(record.cost),
        "range": callable(record.range),
        "gradient": callable(record.gradient) or isinstance(record.gradient, (Flow, Lacking)),
        "simulate": callable(record.simulate) or (isinstance(record.simulate, Lacking) and record.simulate.reason),
        "compute": record.compute or not record.folded,
        "methods": record.methods or record.domain != GRAPHCORE or record.custom or record.collective or not runs,
        "expand": not record.control or record.control.trains or record.control.expand,
    }
    return [name for name, present in checks.items() if not present]


@pytest.mark.parametrize("key", RECORDS, ids=".".join)
def test_a_record_is_whole(key):
    assert gaps(RECORDS[key]) == []


@pytest.mark.parametrize("field", ["shape", "gradient", "cost", "range", "simulate"])
def test_an_incomplete_record_is_noticed(field):
    whole = RECORDS[GRAPHCORE, "Swish"]
    assert gaps(dataclasses.replace(whole, **{field: None}))[0] == field
    with pytest.raises(TypeError, match=field):
        Op(**{key: value for key, value in vars(whole).items() if key != field})


def test_the_records_are_poparts(shared):
    domains = json.loads((shared / "sdk/popart_ops.json").read_text())["domains"]
    theirs = {
        (domain.replace("ai.onnx", ""), op): facts for domain, ops in domains.items() for op, facts in ops.items()
    }
    ours = {key: record for key, record in RECORDS.items() if record.name != ANY and not record.custom}
    assert ours.keys() == theirs.keys()
    for key, record in ours.items():
        if record.control:
            assert record.control.trains == (theirs[key]["grad"] == "yes"), key
        elif callable(record.gradient):
            assert theirs[key]["grad"] in ("yes", "via_lowering"), key
        elif theirs[key]["grad"] == "zero" and callable(record.simulate):
            assert isinstance(record.gradient, Flow), key


def test_only_ops_that_onnx_defines_for_float16_can_be_converted():
    for record in RECORDS.values():
        if not record.domain and record.range is not ranges.unknown:
            types = {
                name
                for rule in onnx.defs.get_schema(record.name, 11).type_constraints
                for name in rule.allowed_type_strs
            }
            x = Value("x", ipu.ir.dtypes.Info((1,), np.dtype("float32")))
            assert "tensor(float16)" in types or record.range(Node(record.name, [x], []), [ranges.Range(1)]).precise


def test_one_record_is_all_that_a_new_primitive_needs(monkeypatch):
    monkeypatch.setitem(RECORDS, (GRAPHCORE, "Cube"), None)
    del RECORDS[GRAPHCORE, "Cube"]
    define(
        GRAPHCORE,
        "Cube",
        shape=same_shape,
        gradient=lambda node, dy, y, x: dy * 3 * x * x,
        cost=costs.elementwise(2),
        range=ranges.unknown,
        simulate=lambda t, node, x: t("Mul", x, t("Mul", x, x)),
    )
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [2], "x")
        y = emit("Cube", bF.relu(x), domain=GRAPHCORE)
        fetches = y, bF.gradients(y, x)
    bundle = ipu.compile(graph, fetches, ipus=2, precision="float16")
    np.testing.assert_array_equal(run(bundle, {"x": [2, 3]}), [[8, 27], [12, 27]])


def test_a_custom_op_does_not_borrow_the_gradient_of_onnxs_op_of_its_name():
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [2])
        y = Value("y", x.info)
        graph.module.graph.nodes.append(Node("Relu", [x.ir], [y], domain="com.acme", name="mine"))
        with pytest.raises(ipu.Error, match="Relu node 'mine'.*no gradient rule"):
            bF.gradients(bF.Tensor(y), x)


def test_no_other_code_keeps_a_list_of_op_names():
    """The importer reads other people's ONNX, whose ops are not PopART's. So do the readers of older files."""
    names, root = {record.name for record in RECORDS.values()}, Path(ipu.__file__).parent
    names -= {"Sum", "Mean", "Max", "Min", "Zeros", "RandomNormal", "RandomUniform"}  # also PopART's enumerations
    for path in (path for folder in ("compiler", "runtime", "sim") for path in (root / folder).rglob("*.py")):
        if not {"importer", "poptorch", "older_layouts.py", "older_states.py"} & set(path.parts):
            for line in path.read_text().splitlines():
                assert len(names.intersection(re.findall(r'"(\w+)"', line))) < 2, (path, line)
