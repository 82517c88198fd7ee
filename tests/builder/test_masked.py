import json
import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.builder import masked

# Each recorded call, in our spelling.
CALLS = {
    "add": lambda t: t.a + t.b,
    "sub": lambda t: t.a - t.b,
    "mul": lambda t: t.a * t.b,
    "truediv": lambda t: t.a / t.b,
    "add_scalar": lambda t: t.a + 2.0,
    "mul_scalar": lambda t: t.a * 3.0,
    "div_scalar": lambda t: t.a / 4.0,
    "scalar_div": lambda t: 2.0 / t.a,
    "add_plain": lambda t: t.a + t.plain,
    "add_broadcast": lambda t: t.a + t.row,
    "pow": lambda t: t.a**2,
    "equal": lambda t: t.a == t.b,
    "sum_0": lambda t: t.b.sum(0),
    "sum_last": lambda t: t.a.sum(-1),
    "sum_all": lambda t: t.a.sum(None),
    "mean_0": lambda t: t.a.mean(0),
    "mean_last": lambda t: t.a.mean(-1),
    "mean_all": lambda t: t.a.mean(),
    "variance_0": lambda t: t.a.variance(0),
    "std_0": lambda t: t.a.std(0),
    "matmul_square": lambda t: t.a.matmul(t.m44),
    "matmul_narrow": lambda t: t.a.matmul(t.m42),
    "square": lambda t: t.a.square(),
    "sqrt": lambda t: t.a.sqrt(),
    "zero_filled": lambda t: t.a.zero_filled(),
    "zero_filled_nonfinite": lambda t: t.odd.zero_filled(),
    "fix_nan": lambda t: t.odd.fix_nan(),
    "slice": lambda t: t.a[1:],
    "gather": lambda t: t.a.gather([2, 0]),
    "transpose": lambda t: t.a.transpose([1, 0]),
    "reshape": lambda t: t.a.reshape((2, 6)),
    "default_mask": lambda t: bF.MaskedTensor(t.plain),
    "concat_0": lambda t: masked.concat([t.a, t.b], axis=0),
    "concat_1": lambda t: masked.concat([t.a, t.b], axis=1),
    "concat_plain": lambda t: masked.concat([t.a, t.plain], axis=0),
    "stack_0": lambda t: masked.stack([t.a, t.b], axis=0),
    "stack_last": lambda t: masked.stack([t.a, t.b], axis=-1),
    "zeros": lambda t: masked.zeros((2, 3), dtype="float32"),
    "zeros_no_dtype": lambda t: masked.zeros((2, 3)),
    **{
        f"fallback_{name}": lambda t, name=name: getattr(masked, name)(t.a)
        for name in ("sqrt", "square", "cos", "sin", "tan", "acos", "asin", "atan", "abs", "exp")
    },
    "fallback_reduce_sum": lambda t: masked.sum(t.a),
    "fallback_reduce_mean": lambda t: masked.mean(t.a),
    "fallback_plain": lambda t: masked.square(t.plain),
}


def evaluate(function, **inputs):
    """Feeds each array, or (array, mask) pair. Masked results come back as dicts of `tensor` and `mask`."""
    feeds = {}

    def fed(array):
        tensor = bF.placeholder(array.dtype, array.shape)
        feeds[tensor] = array
        return tensor

    with bF.Graph() as graph:
        given = {k: bF.MaskedTensor(*map(fed, v)) if isinstance(v, tuple) else fed(v) for k, v in inputs.items()}
        results = function(ipu.NestedMap(given))
    fetches = ipu.nested.map_leaves(lambda x: vars(x) if isinstance(x, bF.MaskedTensor) else x, results)
    with ipu.Session(graph, fetches, device="sim") as session:
        return session.run(feeds)


def random_pair(seed, shape, present=0.7):
    rng = np.random.default_rng(seed)
    return rng.normal(size=shape).astype(np.float32), np.asarray(rng.random(shape) < present)


def assert_masked(found, tensor, mask):
    assert found.tensor.shape == found.mask.shape == np.shape(tensor)
    np.testing.assert_allclose(found.tensor, tensor, rtol=1e-5, atol=1e-5)
    np.testing.assert_array_equal(found.mask, np.broadcast_to(mask, found.mask.shape))


@pytest.mark.parametrize("version", ["0.0.4", "0.15.0"])
def test_matches_pose_format_except_for_its_faults(golden, version):
    recorded = dict(np.load(golden / "pose" / f"masked_{version}.npz"))
    cases = json.loads((golden / "pose" / f"masked_{version}.json").read_text())
    inputs = {name: recorded[f"input.{name}.tensor"] for name in ("a", "b", "row", "odd", "plain", "m44", "m42")}
    inputs.update({name: (inputs[name], recorded[f"input.{name}.mask"]) for name in ("a", "b", "row", "odd")})
    found = evaluate(lambda t: {name: call(t) for name, call in CALLS.items()}, **inputs)

    mask, (odd, odd_mask) = inputs["a"][1], inputs["odd"]
    recorded["zero_filled_nonfinite.tensor"] = np.where(odd_mask, odd, 0)
    recorded["fix_nan.tensor"] = np.nan_to_num(recorded["fix_nan.tensor"], posinf=0, neginf=0)  # as 0.15.0 does
    recorded["matmul_square.mask"] = recorded["matmul_narrow.mask"] = mask.all(-1, keepdims=True)
    recorded["fallback_abs.mask"] = recorded["fallback_exp.mask"] = mask
    for name in (name for name, case in cases.items() if case["result"] != "error"):
        if f"{name}.mask" in recorded:
            assert_masked(found[name], recorded[f"{name}.tensor"], recorded[f"{name}.mask"])
        else:
            np.testing.assert_allclose(found[name], recorded[f"{name}.tensor"], rtol=1e-5, err_msg=name)


@given(st.integers(0, 999), st.sampled_from([None, 0, -1, (0, 2)]), st.booleans(), st.sampled_from([0, 0.3, 0.9]))
def test_reductions_skip_missing_values_as_numpy_ma_does(seed, axis, keepdims, present):
    values, mask = random_pair(seed, (3, 2, 4), present)
    names = {"mean": "mean", "variance": "var", "std": "std", "max": "max", "min": "min"}
    poisoned = np.where(mask, values, np.nan).astype(np.float32)
    found = evaluate(lambda t: {name: getattr(t.x, name)(axis, keepdims) for name in names}, x=(poisoned, mask))
    for name, theirs in names.items():
        expected = getattr(np.ma.array(values, mask=~mask), theirs)(axis, keepdims=True).filled(0)
        some = mask.any(axis, keepdims=keepdims)
        assert_masked(found[name], expected.reshape(some.shape), some)


@pytest.mark.parametrize(
    ("left", "right"), [((3, 2), (2, 4)), ((2,), (5, 2, 3)), ((5, 3, 2), (2,)), ((2,), (2,)), ((4, 1, 3, 2), (5, 2, 3))]
)
def test_a_product_is_missing_wherever_nan_would_reach(left, right):
    (a, a_mask), (b, b_mask) = random_pair(1, left), random_pair(2, right)
    found = evaluate(lambda t: [t.a @ t.b, t.a @ t.b.tensor, t.a.tensor @ t.b, a @ t.b], a=(a, a_mask), b=(b, b_mask))
    holed_a, holed_b = np.where(a_mask, a, np.nan), np.where(b_mask, b, np.nan)
    for result, reach in zip(found, [holed_a @ holed_b, holed_a @ b, a @ holed_b, a @ holed_b]):
        assert_masked(result, a @ b, ~np.isnan(reach))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod"])
def test_a_plain_operand_on_either_side_broadcasts_the_mask(name):
    apply, (row, mask), (wide, _) = getattr(operator, name), random_pair(3, (4,)), random_pair(4, (3, 4))
    found = evaluate(lambda t: [apply(t.x, t.wide), apply(t.wide, t.x), apply(wide, t.x)], x=(row, mask), wide=wide)
    for result, expected in zip(found, [apply(row, wide), apply(wide, row), apply(wide, row)]):
        assert_masked(result, expected, mask)


def test_indexing_moves_the_mask_with_the_values():
    values, mask = random_pair(5, (3, 4, 2))
    keys = [1, (Ellipsis, None, 0), (slice(None, None, -1), [3, 0]), [2, 0]]
    found = evaluate(lambda t: [*(t.x[key] for key in keys), t.x.split(2, 1)[1]], x=(values, mask))
    for result, key in zip(found, [*keys, (slice(None), slice(2, 4))]):
        assert_masked(result, values[key], mask[key])


def test_the_fallback_keeps_masks_only_for_elementwise_functions():
    (a, a_mask), (b, b_mask) = random_pair(6, (2, 3)), random_pair(7, (2, 3))
    found = evaluate(
        lambda t: [
            masked.maximum(t.a, b=t.b),
            masked.mul([t.a, t.b]),
            masked.relu(t.a),
            masked.stack([t.a, b]),
            masked.cumsum(t.a),
        ],
        a=(a, a_mask),
        b=(b, b_mask),
    )
    assert_masked(found[0], np.maximum(a, b), a_mask & b_mask)
    assert_masked(found[1], a * b, a_mask & b_mask)
    assert_masked(found[2], a.clip(0), a_mask)
    assert_masked(found[3], np.stack([a, b]), np.stack([a_mask, np.ones_like(a_mask)]))
    np.testing.assert_allclose(found[4], a.cumsum(-1), rtol=1e-5)
    assert not hasattr(masked, "no_such_op")


def test_missing_nan_reaches_no_gradient():
    values, mask = np.array([1, np.nan, 4, np.inf], np.float32), np.array([True, False, True, False])
    found = evaluate(lambda t: bF.gradients(t.x.variance().tensor, [t.x.tensor]), x=(values, mask))
    np.testing.assert_allclose(found[0], [-1.5, 0, 1.5, 0])


def test_a_float16_mean_of_many_values_does_not_overflow():
    found = evaluate(lambda t: t.x.mean(), x=(np.full(70_000, 3, np.float16), np.ones(70_000, bool)))
    assert (found.tensor, found.tensor.dtype) == (3, np.float16)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: bF.MaskedTensor(x, x), "must be bool"),
        (lambda x: bF.MaskedTensor(x, np.ones(2, bool)), "must broadcast"),
        (lambda x: bF.exp(bF.MaskedTensor(x)), "zero_filled"),
        (lambda x: bool(bF.MaskedTensor(x)), "no value"),
    ],
)
def test_misuse_is_explained(build, message):
    with bF.Graph(), pytest.raises(ipu.Error, match=message):
        build(bF.placeholder("float32", [2, 3]))
