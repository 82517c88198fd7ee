"""The model of PopLibs, against Poplar's own figures and against what the hardware allows."""

import json
import math

import numpy as np
import pytest

from ipu import builder as bF
from ipu.builder.records import costs
from ipu.builder.records.costs.partition import good_plans
from ipu.builder.tensor import emit
from ipu.ir.dtypes import Info
from ipu.ir.record import RECORDS, record_of
from ipu.sdk import TILE_BYTES, TILES
from support import poplar_layers

MACS_A_CYCLE = {("float16", "HALF"): 64, ("float16", "FLOAT"): 32, ("float32", "HALF"): 16, ("float32", "FLOAT"): 16}


def cost(layer, *shapes, dtype="float16", **attributes):
    """Of the last node of a layer, with the attributes that PopART starts with two underscores."""
    with bF.Graph():
        node = layer(*(bF.placeholder(dtype, shape) for shape in shapes)).ir.producer
    node.attrs.update({f"__{name}": value for name, value in attributes.items()})
    return record_of(node).cost(node)


def figures(found):
    return found.cycles, found.scratch, found.code, found.backward, found.backward_scratch, found.backward_code


def running_sum(x):
    return emit("CumSum", x, bF.constant(1))


def lookup(count, axis=0):
    return lambda table: bF.gather(table, bF.placeholder("int32", [count]), axis)


@pytest.mark.parametrize(
    ("kinds", "limits"),
    [
        (poplar_layers.PLANNED, [[0.08, 0.20], [0.20, 0.50]]),
        (["max_pool"], [[0.20, 0.25], [0.40, 0.50]]),
        (["lstm", "gru"], [[0.20, 0.40], [0.30, 0.60]]),
    ],
)
def test_layers_cost_what_poplar_reported(shared, kinds, limits):
    rows = [row for row in json.loads((shared / "sdk/poplar_layers.json").read_text()) if row["kind"] in kinds]
    np.testing.assert_array_less(poplar_layers.errors(poplar_layers.ratios(rows)), limits)


def random_layer(rng):
    """A product or a convolution, its operands' shapes and its multiply-adds."""

    def size(most):
        return int(most ** rng.random())

    if rng.random() < 0.4:
        groups, rows, inner, columns = size(64), size(8192), size(8192), size(8192)
        return bF.matmul, [(groups, rows, inner), (groups, inner, columns)], groups * rows * inner * columns
    rank, stride = rng.integers(1, 4), int(rng.integers(1, 3))
    batch, groups, inputs, outputs = size(16), size(32), size(256), size(256)
    kernel, narrow = [size(8) for _ in range(rank)], [size(20_000 ** (1 / rank)) for _ in range(rank)]
    weights = (groups * outputs, inputs, *kernel)
    macs = batch * math.prod(narrow) * math.prod(weights)
    if rng.random() < 0.3:
        shapes = [(batch, groups * outputs, *narrow), weights]
        return lambda x, w: bF.conv_transpose(x, w, stride=stride, groups=groups), shapes, macs
    wide = [(n - 1) * stride + k for n, k in zip(narrow, kernel)]
    return lambda x, w: bF.conv(x, w, stride=stride, groups=groups), [(batch, groups * inputs, *wide), weights], macs


@pytest.mark.parametrize("seed", range(60))
def test_no_plan_beats_the_hardware_and_less_memory_is_no_faster(seed):
    rng = np.random.default_rng(seed)
    layer, shapes, macs = random_layer(rng)
    (dtype, partials), rate = list(MACS_A_CYCLE.items())[rng.integers(4)]
    free, tight = (cost(layer, *shapes, dtype=dtype, partials_type=partials, available_memory=p) for p in (1.0, 0.05))
    for found in (free, tight):
        assert np.isfinite(figures(found)).all() and min(figures(found)) > 0
        assert min(found.cycles, found.cycles * found.backward / 2) >= macs / rate / TILES
    assert tight.cycles >= 0.95 * free.cycles and tight.scratch <= 1.05 * free.scratch


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (bF.matmul, [(4096, 1024), (1024, 4096)]),
        (lambda x, w: bF.conv(x, w, padding=1), [(16, 256, 28, 28), (256, 256, 3, 3)]),
    ],
)
def test_the_proportion_bounds_the_temporaries_of_all_three_passes(layer, shapes):
    shares = (0.6, 0.2, 0.05)
    found = [cost(layer, *shapes, available_memory=share) for share in shares]
    assert figures(found[0]) == figures(cost(layer, *shapes))
    for each, share in zip(found, shares):
        assert max(each.scratch, each.backward_scratch) <= share * TILE_BYTES * TILES
    assert found[0].scratch > 2 * found[-1].scratch and found[-1].cycles > 1.1 * found[0].cycles


@pytest.mark.parametrize("share", [1e-5, [1e-5], 0.0])
def test_a_proportion_that_no_plan_meets_is_raised(share):
    assert 1e-5 * TILE_BYTES < cost(bF.matmul, (512, 512), (512, 512), available_memory=share).scratch / TILES < 4096


def test_a_gather_keeps_to_the_proportion():
    free, tight = (cost(lookup(65536), (50000, 1024), available_memory=share) for share in (0.6, 0.1))
    assert tight.scratch <= 0.1 * TILE_BYTES * TILES < free.scratch and tight.cycles > free.cycles
    assert free.cycles > 65536 * 2048 / TILES / 8  # the rows must be stored


def test_half_partials_are_faster_for_float16_alone():
    shapes = (2048, 2048), (2048, 2048)
    assert cost(bF.matmul, *shapes, partials_type="HALF").cycles < 0.7 * cost(bF.matmul, *shapes).cycles
    assert cost(bF.matmul, *shapes, partials_type="half")[:3] == cost(bF.matmul, *shapes, partials_type="HALF")[:3]
    wide = [cost(bF.matmul, *shapes, dtype="float32", partials_type=name) for name in ("HALF", "FLOAT")]
    assert figures(wide[0]) == figures(wide[1])


@pytest.mark.parametrize(
    ("mode", "part"),
    [
        ("input_channels", [(128, 1024), (1024, 8192)]),
        ("output_channels", [(512, 1024), (1024, 2048)]),
        ("reducing_dim", [(512, 256), (256, 8192)]),
    ],
)
def test_a_serialised_product_is_smaller_products_that_share_code(mode, part):
    whole = cost(bF.matmul, (512, 1024), (1024, 8192), serialize_matmul_mode=mode, serialize_matmul_factor=4)
    one = cost(bF.matmul, *part)
    if mode == "reducing_dim":  # the results are added up as well
        assert 4 * one.cycles < whole.cycles < 5 * one.cycles and whole.scratch >= one.scratch + 2 * 512 * 8192
    else:
        assert whole[:3] == (4 * one.cycles, one.scratch, one.code)
    assert whole.code < 2 * one.code and whole.backward_code < 2 * one.backward_code


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (bF.matmul, [(4, 64, 96), (96, 512)]),
        (bF.matmul, [(4, 1, 64, 96), (1, 8, 96, 64)]),
        (lambda a, b: emit("Gemm", a, b, transA=1, transB=1), [(96, 256), (512, 96)]),
    ],
)
def test_a_product_costs_the_same_however_it_is_written(layer, shapes):
    assert figures(cost(layer, *shapes)) == figures(cost(bF.matmul, (256, 96), (96, 512)))


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (1, 64), (2, 4)])
def test_our_gradient_ops_cost_what_popart_s_do(stride, groups):
    with bF.Graph() as graph:
        x, w = bF.placeholder("float16", [4, 64, 29, 29]), bF.placeholder("float16", [64, 64 // groups, 3, 3])
        bF.gradients(bF.conv(x, w, stride=stride, padding=1, groups=groups), [x, w])
    forward, *backward = (record_of(node).cost(node) for node in graph.module.graph.nodes if "Conv" in node.op)
    assert forward.cycles * forward.backward == pytest.approx(sum(each.cycles for each in backward))
    assert forward.backward_scratch == max(each.scratch for each in backward)
    assert forward.backward_code == sum(each.code for each in backward)


def test_gradients_are_planned_when_asked_for_and_proportions_share_a_search():
    good_plans.cache_clear()
    found = [cost(bF.matmul, (100, 200), (200, 300), available_memory=share) for share in (0.6, 0.3)]
    assert good_plans.cache_info().misses == 1
    assert found[0].backward == found[1].backward and good_plans.cache_info().misses == 3


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (bF.matmul, [(0, 4), (4, 3)]),
        (bF.matmul, [(4,), (4,)]),
        (bF.matmul, [(2**20, 2**16), (2**16, 2**18)]),
        (bF.conv, [(0, 2, 5), (2, 2, 3)]),
        (lookup(0), [(3, 2)]),
        (lookup(5, -1), [(0, 2)]),
        (lambda x: emit("ReduceSum", x), [(0, 3)]),
        (lambda x: emit("ReduceSum", x, axes=[0]), [(3, 0)]),
        (running_sum, [(3, 0)]),
        (bF.softmax, [(0, 3)]),
        (lambda x: bF.max_pool(x, 2), [(0, 1, 4, 4)]),
        (lambda x: bF.topk(x, 1)[0], [(1,)]),
    ],
)
def test_empty_and_huge_tensors_have_a_cost(layer, shapes):
    found = figures(cost(layer, *shapes))
    assert np.isfinite(found).all() and min(found) >= 0


def test_a_running_sum_needs_its_triangle():
    assert cost(running_sum, (2, 8192)).scratch >= 2 * 8192**2


def test_keeping_fewer_of_a_sort_is_cheaper():
    few, whole = (cost(lambda x, k=k: bF.topk(x, k)[0], (16384,), dtype="float32") for k in (4, 16384))
    assert few.cycles < whole.cycles / 2 and whole.cycles > 105 * 150  # 14 * 15 / 2 steps, each with a sync


@pytest.mark.parametrize(
    ("shape", "dtype", "expected"),
    [
        ((0,), "float32", 0),
        ((), "float32", 4),
        ((1024,), "float16", 128),  # PopLibs' linear mapping fills 128 bytes before it takes another tile
        ((TILES * 100 + 1,), "float32", 408),
        ((TILES, 1024), "float16", 2048),
        ((TILES + 1, 1024), "float16", 2080),
    ],
)
def test_a_tile_holds_whole_grains(shape, dtype, expected):
    assert costs.on_fullest_tile(Info(shape, np.dtype(dtype))) == expected


def test_the_ops_that_honour_the_proportion():
    """Those whose creators read it, in popart's willow/src/op. Gemm hands it to a MatMul."""
    expected = "Conv ConvTranspose Gather Gemm LSTM MatMul Scatter ScatterElements ScatterReduce TopK"
    assert sorted(record.name for record in RECORDS.values() if record.has_proportion) == expected.split()


def test_an_op_that_is_written_in_others_costs_what_they_do():
    shapes = (1, 64, 56, 56), (64, 64, 3, 3)
    plain = cost(lambda x, w: emit("Conv", x, w), *shapes)
    several = cost(lambda x, w: emit("MultiConv", x, w, domain="ai.graphcore", numConvs=1), *shapes)
    assert figures(several) == pytest.approx(figures(plain), rel=0.1)
