import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.compiler import PlanError, Training
from support.compiling import mlp, places, run
from support.graphs import normal
from support.shipped import weight


@pytest.mark.parametrize("ipus", [1, 2, 3, 4, 8])
def test_a_split_model_gives_the_same_results(ipus):
    graph, y, reference = mlp()
    before = graph.model.to_onnx()
    bundle = ipu.compile(graph, {"y": y}, ipus=ipus)
    assert len(bundle.plan.stages) == ipus
    np.testing.assert_allclose(run(bundle, {"x": normal(2, 8)}).y, reference(normal(2, 8)), atol=1e-5)
    assert graph.model.to_onnx() == before


def test_an_input_is_routed_and_a_weight_is_copied():
    bundle = ipu.compile(*mlp()[:2], ipus=4)
    model, where = bundle.subgraph().model, places(bundle)
    for name in (*model.inputs, *model.variables):
        assert len({where[node.name] for node in model.nodes if name in node.inputs}) == 1
    assert bundle.subgraph().weight_copies == {"w0/ipu3": "w0"}


def test_planning_a_bundle_again_equals_planning_the_graph():
    graph, y, _ = mlp()
    split = ipu.compile(graph, y, ipus=4)
    assert ipu.compile(split).onnx == split.onnx
    for ipus in (1, 2):
        assert ipu.compile(ipu.compile(split), ipus=ipus).onnx == ipu.compile(graph, y, ipus=ipus).onnx


def staged(*marks):
    """A chain of Relus, each with a (stage, IPU) or with none."""
    with bF.Graph() as graph:
        tensors = [bF.placeholder("float32", [2], "x")]
        for mark in marks:
            with bF.stage(*mark) if mark else bF.name_scope("free"):
                tensors.append(bF.relu(tensors[-1]))
    return graph, tensors[-1]


@pytest.mark.parametrize(
    ("marks", "expected"),
    [
        ([None, (0,), None, (1,), None], [(0, 0), (0, 0), (0, 0), (1, 1), (1, 1)]),
        ([(0, 0), (1, 1), (2, 0)], [(0, 0), (1, 1), (2, 0)]),
        ([(0, 0), (1, 0), (2, 1)], [(0, 0), (0, 0), (1, 1)]),
    ],
)
@pytest.mark.parametrize("ipus", [None, 2, 4, "auto"])
def test_stages_set_by_hand_are_kept(marks, expected, ipus):
    bundle = ipu.compile(*staged(*marks), ipus=ipus)
    assert list(places(bundle).values()) == list(places(ipu.compile(bundle, ipus=4)).values()) == expected
    assert run(bundle, {"x": [-1, 2]}).tolist() == [0, 2]


@pytest.mark.parametrize(
    ("marks", "options", "message"),
    [
        ([(0,), (2,)], {}, "Stage 1 has no ops"),
        ([(1,), (0,)], {}, "is in stage 0 and reads Relu node 'Relu', of the later stage 1"),
        ([(0, 0), (0, 1)], {}, "Stage 0 is on IPU 0, but"),
        ([(0,), (1,), (2,)], {"ipus": 2}, "need 3 IPUs"),
        ([(0,), (1,)], {"layers_per_ipu": [1, 1]}, "cannot take layers_per_ipu"),
        ([(0,), (1,)], {"training": Training("Relu:0")}, "must be computed in the last stage"),
        ([None], {"training": Training("x")}, "computes the loss 'x'"),
        ([None], {"layers_per_ipu": [1]}, "no layers"),
    ],
)
def test_stages_set_by_hand_are_checked(marks, options, message):
    with pytest.raises(ipu.Error, match=message):
        ipu.compile(*staged(*marks), **options)


def test_stages_set_by_hand_must_fit():
    with bF.Graph() as graph:
        with bF.stage(0):
            x = bF.relu(bF.placeholder("float16", [1, 30000]))
        with bF.stage(1):
            y = x @ weight(30000, 30000)
    with pytest.raises(PlanError, match="set by hand do not fit: stage 1"):
        ipu.compile(graph, y, ipus=2)


def test_a_gap_that_pruning_leaves_is_closed():
    with bF.Graph() as graph:
        x, results = bF.placeholder("float32", [2], "x"), []
        for index in range(3):
            with bF.stage(index):
                results.append(x + index)
    bundle = ipu.compile(graph, results[::2])
    assert set(places(bundle).values()) == {(0, 0), (1, 2)}
    assert np.array_equal(run(bundle, {"x": [1, 2]}), [[1, 2], [3, 4]])


def test_an_assigned_variable_is_never_copied():
    with bF.Graph() as graph:
        count = bF.variable(np.zeros(2, np.float32), "count")
        with bF.stage(0):
            total = count + bF.placeholder("float32", [2])
        with bF.stage(1):
            update = bF.assign(count, total)
    with pytest.raises(PlanError, match="'count' changes"):
        ipu.compile(graph, update)


def language_model(scope=bF.layer):
    with bF.Graph() as graph:
        with bF.name_scope("embedding"):
            x = bF.embedding(weight(50, 8), bF.placeholder("int32", [1, 4]))
        for index in range(12):
            with scope(f"encoder/layer.{index}"), scope("inner.0"):
                x = x @ weight(8, 8).T
        return graph, bF.softmax(x, debugContext="head")


def test_a_dotted_module_path_belongs_to_its_layer():
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [2])
        for scope in ("blocks.1.down.0", "blocks.1", "blocks.10.down.0"):
            x = bF.relu(x, debugContext=scope)
    assert list(places(ipu.compile(graph, x, layers_per_ipu=[1, 1])).values()) == [(0, 0), (0, 0), (1, 1)]


@pytest.mark.parametrize("scope", [bF.layer, bF.name_scope])
def test_layers_per_ipu(scope):
    where = places(ipu.compile(*language_model(scope), layers_per_ipu=[0, 4, 4, 4]))
    assert {name.split("/")[0] for name, place in where.items() if place == (0, 0)} == {"embedding"}
    for index in range(12):
        assert {place for name, place in where.items() if f"layer.{index}/" in name} == {(1 + index // 4,) * 2}
    assert where["head/Softmax"] == (3, 3)
    assert places(ipu.compile(*language_model(scope), layers_per_ipu=[6, 6, 0]))["head/Softmax"] == (2, 2)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([0, 4, 4, 3], "11 of 12 layers are placed"),
        ([4, 4, 4, 4], "16 of 12"),
        ([6, 0, 6], "leaves IPU 1 with nothing"),
        ([13, -1], "must list a number"),
        ("0,4,4,4", "must list a number"),
    ],
)
def test_layers_per_ipu_are_checked(counts, message):
    with pytest.raises(PlanError, match=message):
        ipu.compile(*language_model(), layers_per_ipu=counts)


@pytest.mark.parametrize("ipus", [None, 2])
def test_inputs_weights_and_constants_can_be_fetched(ipus):
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [2], "x")
        fetches = [x, bF.variable([1.0, 2.0]), bF.constant([3, 4]), bF.relu(-x), x]
    assert np.array_equal(
        run(ipu.compile(graph, fetches, ipus=ipus), {"x": [-5, 6]}), [[-5, 6], [1, 2], [3, 4], [5, 0], [-5, 6]]
    )


@pytest.mark.parametrize(
    ("fetches", "message"),
    [(None, "nothing to compute"), ([3], "one is a int"), (mlp()[1], "another graph"), ("z", "'z'")],
)
def test_bad_fetches_are_refused(fetches, message):
    with pytest.raises(ipu.Error, match=message):
        ipu.compile(mlp()[0], fetches)
