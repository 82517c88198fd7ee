"""The stand-in's tensors, programs, fields and library calls against NumPy, through the op in tour/."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ipu
from ipu import custom_ops

UNSORTED, ASCENDING, DESCENDING = range(3)


@pytest.fixture(scope="module", autouse=True)
def tour():
    custom_ops.load(Path(__file__).parent / "tour")


def grow(what, *inputs, **attributes):
    specs = [(array.shape, array.dtype) for array in inputs]
    return custom_ops.HostOp("test", "Tour", {"what": what, **attributes}, specs, checks=True)


def check(what, inputs, expected, **attributes):
    op = grow(what, *inputs, expected, **attributes)
    np.testing.assert_array_equal(op.run([*inputs, np.zeros_like(expected)])[0], expected)
    return op


@given(arrays.array_shapes(max_dims=4, min_side=0, max_side=4), st.randoms(use_true_random=False))
def test_dim_shuffle(shape, random):
    order = random.sample(range(len(shape)), len(shape))
    x = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    check("shuffle", [x], x.transpose(order), ints=order)


def test_views():
    x = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
    check("views", [x], np.hstack([x[1:3, :2, 1:4].reshape(4, 3).T, np.tile(x[0, 1, :3, None], 2)]))


def test_a_copy_reads_all_before_it_writes():
    x = np.arange(9, dtype=np.int32).reshape(3, 3)
    check("overlapping copy", [x], x.T)


def test_regions_cover_a_tensor_once():
    x = np.arange(1001, dtype=np.float16)
    assert check("regions", [x], x).profile()["exchanged_bytes"] == 0


def test_every_half_widens_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    check("cast", [halves], halves.astype(np.float32))


def test_floats_round_to_the_nearest_even_half():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    middles = np.append((halves[:-1] + halves[1:]) / 2, np.float32([65520, 1e9, np.inf, np.nan]))
    floats = np.concatenate([halves, middles, np.nextafter(middles, 0), -np.nextafter(middles, np.inf)])
    with np.errstate(over="ignore"):
        check("cast", [floats], floats.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_map_broadcasts_and_rounds_at_each_step(dtype):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(5, 1, 7)).astype(dtype), rng.normal(size=(3, 1)).astype(dtype)
    check("map", [x, y], np.where(x < 0, dtype(0.1) * x, x) + y * y)


def test_map_refuses_mixed_types():
    with pytest.raises(ipu.Error, match="an operand is half where float is needed"):
        grow("map", np.float32([1]), np.float16([1]), np.float32([1]))


@given(st.sampled_from(["f2", "f4", "i4", "u4"]), st.integers(1, 200), st.booleans(), st.booleans(), st.data())
def test_top_k_is_stable(dtype, n, largest, descending, data):
    k = data.draw(st.integers(1, n))
    x = np.random.default_rng(n).integers(-9, 9, (2, n)).astype(dtype)
    best = np.argsort(x.astype(float) * (-1 if largest else 1), axis=1, kind="stable")[:, :k]
    keys = np.take_along_axis(x, best, 1).astype(float) * (-1 if descending else 1)
    positions = np.take_along_axis(best, np.argsort(keys, axis=1, kind="stable"), 1)
    ints = [k, largest, DESCENDING if descending else ASCENDING]
    check("top positions", [x], positions.astype(np.uint32), ints=ints)
    check("top keys", [x], np.take_along_axis(x, positions, 1), ints=ints)


@pytest.mark.parametrize("spread", [1e-6, 1e-3, 1.0, 1e30])
def test_top_k_orders_keys_that_differ_only_in_their_last_bits(spread):
    rng = np.random.default_rng(0)
    x = np.float32(rng.choice([-1e38, -1, 1, 3e20], 20_000) + rng.normal(0, spread, 20_000))
    check("top positions", [x], np.argsort(x, kind="stable").astype(np.uint32), ints=[len(x), False, ASCENDING])


@pytest.mark.parametrize(("n", "k", "steps"), [(1024, 1024, 55), (1025, 1025, 66), (1024, 4, 3 + 8 * 3), (1, 1, 0)])
def test_top_k_is_charged_the_steps_of_a_bitonic_network(n, k, steps):
    x = np.arange(n, dtype=np.float32)
    op = check("top keys", [x], x[:k], ints=[k, False, ASCENDING])
    assert op.profile()["compute_sets"] == 1 + steps  # One more numbers the positions.


def test_lookup_refuses_an_offset_past_the_table():
    table, rows = np.arange(12, dtype=np.int32).reshape(4, 3), np.uint32([[3], [0], [3]])
    op = check("lookup", [table, rows], table[rows])
    with pytest.raises(ipu.Error, match="offset 4 is outside the 4 rows of tensor 'input 0'"):
        op.run([table, rows + 1, table[rows]])


def test_fields_of_every_kind_and_their_costs():
    x = np.float32([[1, 2, 3], [10, 20, 30]])
    expected = 0.5 + 2 * (3 * x[0] - x[1])
    op = check("fields", [x], expected, floats=[3.0, -1.0])
    # The vertex is on tile 3 and the tensors on tile 0: 7 floats go there and 3 come back, 4 bytes a cycle, each way
    # after a sync of 150 cycles. One worker's 100 cycles are 600 of its tile's.
    profile = op.profile()
    assert (profile["compute_sets"], profile["exchanged_bytes"], profile["cycles"]) == (1, 40, 157 + 600 + 153)
    np.testing.assert_array_equal(op.run([x, expected])[0], expected + 1)


@pytest.mark.parametrize(("start", "more", "steps"), [(27, 0, 111), (6, 0, 8), (6, 1, 8 + 6)])
def test_loops_and_branches(start, more, steps):
    op = check("loops", [np.int32([start, 0, more])], np.array(steps, np.int32))
    assert op.profile()["compute_sets"] == steps


@pytest.mark.parametrize(
    ("what", "attributes", "message"),
    [
        ("fields", {"floats": [1, 2]}, "'floats' must be a list of floats, but is a list of ints"),
        ("fields", {}, "the attribute 'floats' is missing"),
        ("fields", {"floats": None}, "the attribute 'floats' is None"),
        ("views", {}, r"\[1, 3\) of dimension 0 is outside tensor 'input 0' of shape \[2, 3\]"),
        ("shuffle", {"ints": [0, 0]}, "dimShuffle needs a permutation"),
        ("top keys", {"ints": [4, 1, UNSORTED]}, "cannot take the top 4"),
    ],
)
def test_misuse_is_named(what, attributes, message):
    x = np.zeros((2, 3), np.float32)
    with pytest.raises(ipu.Error, match=message):
        grow(what, x, x[0], **attributes)
