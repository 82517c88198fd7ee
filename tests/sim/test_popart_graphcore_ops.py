"""The less common ops of `aiGraphcore`, against NumPy, SciPy and torch, and PopART's wording of errors."""

import itertools
import pickle

import numpy as np
import pytest
from scipy.interpolate import BSpline

from ipu.sim import popart
from support.popart_scripts import apply, builder, run, session

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def op(name, *arrays, index=None, **attributes):
    def build(b, *ids):
        results = getattr(b.aiGraphcore, name)(list(ids), **attributes)
        return results if index is None else results[index]

    return apply(build, *arrays)


def trained(build, x, *others):
    """The result, and the gradient of its sum."""
    b = builder()
    ids = [b.addInputTensor(popart.TensorInfo(array)) for array in (x, *others)]
    y = build(b.aiGraphcore, *ids)
    loss = b.aiGraphcore.identityloss([y], popart.ReductionType.Sum)
    flow, device = popart.DataFlow(1, [y, f"Gradient___{ids[0]}"]), popart.DeviceManager().createCpuDevice()
    made = popart.TrainingSession(b.getModelProto(), flow, loss, popart.ConstSGD(1), device)
    made.prepareDevice()
    made.setRandomSeed(0)
    return tuple(run(made, dict(zip(ids, (x, *others)))).values())


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
@pytest.mark.parametrize("descending", [0, 1])
def test_sort_is_stable(dtype, descending):
    x = RANDOM.integers(-3, 3, (9, 4)).astype(dtype)
    order = np.argsort(-x if descending else x, 0, kind="stable")
    np.testing.assert_array_equal(op("sort", x, index=1, axis=0, descending=descending), order)
    np.testing.assert_array_equal(
        op("sort", x, index=0, axis=0, descending=descending), np.take_along_axis(x, order, 0)
    )


def test_the_median_is_the_lower_one_and_alone_has_a_gradient():
    x = normal(2, 3, 4)
    y, dx = trained(lambda g, x: g.reducemedian([x], [0, -1])[0], x)
    np.testing.assert_array_equal(y, np.quantile(x, 0.5, (0, 2), method="lower", keepdims=True))
    np.testing.assert_array_equal(dx, x == y)


@pytest.mark.parametrize("count", [1, 2, 7, 8])
@pytest.mark.parametrize("side", ["left", "right"])
def test_bucketize(count, side):
    edges, x = np.sort(RANDOM.integers(0, 5, count)).astype(np.float32), np.float32([*range(-1, 6), np.nan, np.inf])
    np.testing.assert_array_equal(op("bucketize", x, edges, right=side == "right"), np.searchsorted(edges, x, side))


def test_small_ops():
    table, rows = normal(2, 3, 4), np.int32([[2, 0], [1, 1]])
    np.testing.assert_array_equal(op("groupedgather", table, rows, axis=1, group_size=2), table[[[0], [1]], rows])
    assert op("incrementmod", np.uint32([0, 1, 9]), increment=3, modulus=4).tolist() == [3, 0, 0]
    assert op("tensorremap", rows).tolist() == rows.tolist()
    image = op("normalize_image", np.uint8([[[[4, 8, 12]]]]), np.float16([1, 1, 1]), np.float16([1, 2, 3]), scale=0.5)
    assert (image.dtype, image.ravel().tolist()) == (np.float16, [1, 6, 15, 0])


@pytest.mark.parametrize(("zero", "rest"), [(0, 9), (1, 0)])
def test_sequence_slice(zero, rest):
    runs = np.uint32([[2, 0, 1], [3, 0, 0], [0, 4, 3]])
    y = op("sequenceslice", np.float32([1, 2, 3, 4, 5]), np.float32([9] * 5), *runs, zeroUnused=zero)
    assert y.tolist() == [4, 5, rest, 1, rest]


def test_packed_data_block_pads_with_zeros_and_may_read_outer_tensors():
    def build(b, data, offsets, lengths, factor):
        inner = b.createSubgraphBuilder()
        x = inner.addUntypedInputTensor()
        total = inner.aiOnnx.mul([inner.aiOnnx.reducesum([x], [1]), factor])
        inner.addOutputTensor(inner.aiOnnx.add([x, total]))
        return b.aiGraphcore.packedDataBlock([data, offsets, lengths, offsets, lengths], [3], 6, 1, inner)

    y = apply(build, np.float32([1, 2, 3, 4, 5, 6]), np.uint32([0, 2]), np.uint32([2, 3]), np.float32([10]))
    assert y.tolist() == [31, 32, 123, 124, 125, 0]


def test_shaped_dropout_drops_whole_rows():
    y, dx = trained(lambda g, x: g.shapeddropout([x], [64, 1], 0.75), np.ones((64, 2), np.float32))
    assert set(map(tuple, y.tolist())) == {(0, 0), (4, 4)}
    np.testing.assert_array_equal(dx, y)


def test_multiconv():
    torch = pytest.importorskip("torch")
    x, w, bias = normal(1, 4, 5), normal(6, 2, 2), normal(6)
    options = {"strides": [[1], [2]], "pads": [[0, 0], [1, 1]], "inDilations": [[1], [2]]}
    y, dx = trained(lambda g, x, w, bias: g.multiconv([[x, w], [x, w, bias]], **options)[1], x, w, bias)
    given, spread = torch.tensor(x, requires_grad=True), torch.zeros(1, 4, 9)
    spread[..., ::2] = given
    expected = torch.conv1d(spread, torch.tensor(w), torch.tensor(bias), 2, 1, 1, 2)
    expected.sum().backward()
    np.testing.assert_allclose(y, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(dx, given.grad, atol=1e-5)


def test_lstm_has_the_gates_of_poplibs():
    x, weights, biases, state = normal(3, 2, 4), normal(4, 9, 5), normal(4, 5), normal(2, 2, 5)
    h, c = state
    for step in x:
        forget, keep, new, out = np.concatenate([step, h], 1) @ weights + biases[:, None]
        c = c / (1 + np.exp(-forget)) + np.tanh(new) / (1 + np.exp(-keep))
        h = np.tanh(c) / (1 + np.exp(-out))
    for index, expected in enumerate([h, c]):
        found = op("lstm", x, weights, biases, state, index=index, outputFullSequence=0)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_splines(degree):
    pseudo, sizes = RANDOM.random((6, 2), np.float32), np.int32([4, 5])
    basis, indices = (op("splinebasis", pseudo, sizes, np.uint8([1, 1]), degree=degree, index=i) for i in (0, 1))
    first, second = (
        BSpline(np.arange(-degree, n + 1), np.eye(n), degree)(at * (n - degree)) for at, n in zip(pseudo.T, sizes)
    )
    x, weights = normal(6, 3), normal(20, 3, 2)
    expected = np.einsum("ea,eb,ei,baio->eo", first, second, x, weights.reshape(5, 4, 3, 2))
    np.testing.assert_allclose(op("splineweighting", x, weights, basis, indices), expected, atol=1e-5)


def test_ctc_loss():
    torch = pytest.importorskip("torch")
    logits = torch.tensor(normal(6, 4, 3), requires_grad=True)
    rest = np.int32([[1, 1, 2], [2, 1, 0], [0, 0, 0], [1, 1, 1]]), np.int32([6, 4, 5, 3]), np.int32([3, 2, 0, 3])
    scores = logits.log_softmax(2)
    expected = torch.nn.functional.ctc_loss(scores, *map(torch.tensor, rest), zero_infinity=True)
    expected.backward()
    y, dx = trained(lambda g, *ids: g.ctcloss(ids, zeroInfinity=True), scores.detach().numpy(), *rest)
    np.testing.assert_allclose(y, expected.item(), rtol=1e-5)
    np.testing.assert_allclose(dx - scores.detach().exp().numpy() * dx.sum(2, keepdims=True), logits.grad, atol=1e-6)


def test_a_wide_beam_finds_the_likeliest_labellings():
    chances, totals = RANDOM.dirichlet(np.ones(3), 5), {}
    for path in itertools.product(range(3), repeat=4):
        labels = tuple(label for label, _ in itertools.groupby(path) if label)
        totals[labels] = totals.get(labels, 0) + chances[range(4), path].prod()
    given = np.log(chances)[:, None].astype(np.float32), np.uint32([4])
    scores, lengths, labels = (op("ctcbeamsearchdecoder", *given, top_paths=3, index=i)[0] for i in range(3))
    best = sorted(totals, key=totals.get, reverse=True)[:3]
    assert [tuple(row[:length]) for row, length in zip(labels, lengths)] == best
    np.testing.assert_allclose(np.exp(scores), [totals[labels] for labels in best], rtol=1e-5)


def test_print_and_abort_run_though_nothing_reads_them(capsys):
    b = builder()
    x = b.addInputTensor("INT32", [1], "x")
    b.aiGraphcore.printtensor([x], title="seen")
    b.aiGraphcore.abort([x])
    made = session(b, [b.aiOnnx.neg([x])], batches=2)
    run(made, {x: np.int32([0, 0])})
    assert capsys.readouterr().err == "seen: [0]\n" * 2
    with pytest.raises(popart.poplar_application_runtime_error, match="Abort.*stopped the program"):
        run(made, {x: np.int32([0, 1])})


def test_a_gradient_is_printed_too(capsys):
    trained(lambda g, x: g.printtensor([x], title="x"), np.float32([3]))
    assert sorted(capsys.readouterr().err.splitlines()) == ["x: [3.]", "x_gradient: [1.]"]


def calling(b, x, inputs, outputs):
    inner = b.createSubgraphBuilder()
    inner.addOutputTensor(inner.aiOnnx.neg([inner.addUntypedInputTensor()]))
    return b.aiGraphcore.call([x] * inputs, outputs, inner, "f")


@pytest.mark.parametrize(
    ("build", "theirs", "ours"),
    [
        (lambda b, x: b.aiOnnx.reducesum([x], [2]), "Axis 2 is out of acceptable range [-2, 1]", "float32[2, 3]"),
        (lambda b, x: "y", "Anchor tensor `y' not in Ir Tensors.", "not a tensor of the model"),
        (lambda b, x: calling(b, x, 2, 1), "For CallOp 'f', number of inputs (2) does not", "1 inputs for 2"),
        (lambda b, x: calling(b, x, 1, 2), "For CallOp 'f', number of outputs (2) does not", "1 outputs, not 2"),
        (lambda b, x: b.aiOnnx.add([x, b.aiOnnx.transpose([x])]), "frames [2, 3] and [3, 2] are not", "broadcast;"),
        (lambda b, x: b.aiOnnx.mul([x, b.aiOnnx.cast([x], "INT32")]), "types FLOAT and INT32", "cast one"),
        (lambda b, x: b.aiOnnx.cast([x], "DOUBLE"), "The data type DOUBLE is not supported", "32 bits or fewer"),
        (lambda b, x: b.aiGraphcore.nllloss([x, b.aiOnnx.cast([x], "INT32")]), "must have shape [2] to", "each row"),
        (lambda b, x: b.aiOnnx.randomnormallike([x], seed=1), "Optional seed attribute", "left out"),
        (lambda b, x: b.aiOnnx.transpose([x], [0]), "Rank of permutation tensor [0], rank 1", "not an order"),
        (lambda b, x: b.reshape_const(b.aiOnnx, [x], [-1, -1]), "can only use -1 to specify one", "do not fill"),
        (lambda b, x: b.aiGraphcore.shapeddropout([x], [4]), "incompatible input tensor and dropout", "broadcast"),
    ],
)
def test_an_error_has_poparts_words_and_then_ours(build, theirs, ours):
    with pytest.raises(popart.popart_exception) as caught:
        apply(build, normal(2, 3))
    assert theirs in caught.value.args[0]
    assert ours in str(caught.value).split("\n", 1)[1]
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_zero_to_a_negative_power_has_an_infinite_slope_in_the_exponent():
    def power(g, exponent, base):
        return g._builder.aiOnnx.pow([base, exponent])

    assert trained(power, np.float32([-2, 0, 2]), np.zeros(3, np.float32))[1].tolist() == [-np.inf, 0, 0]
