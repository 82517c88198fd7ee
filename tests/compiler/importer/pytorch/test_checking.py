"""An import that is shown to be wrong is refused with its line, and no other is."""

import pytest

torch = pytest.importorskip("torch")

import copy
import dataclasses
import inspect
import os
import random
import signal
import warnings
from collections import UserDict

import numpy as np
from torch import nn

import ipu
from ipu import builder as bF
from ipu.compiler.importer.aten.registry import RULES, Rule
from support.torch_modules import Calls, normal, run_imported

pytestmark = pytest.mark.filterwarnings("ignore:.*not fully checked")
X = torch.tensor([-7.0, -0.5, 3.0, 7.5])
needs_export = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch.export")


def line_of(function, offset=0):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def doubts(module, example):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ipu.compile(module, example)
    return [str(each.message) for each in caught if "not fully checked" in str(each.message)]


def three_steps(x):
    y = x.tanh() + 1
    y = y.log1p()
    return y.flip(0) * 3


@needs_export
def test_a_wrong_rule_is_named_with_its_line(monkeypatch):
    monkeypatch.setitem(RULES, "aten::log1p", Rule(bF.sqrt, frozenset()))
    with pytest.raises(ipu.Error, match=f"log1p at '{line_of(three_steps, 2)}'.*on the example.*'output'"):
        ipu.compile(Calls(three_steps), X)
    assert ipu.compile(Calls(three_steps), X, check=False).plan.fits


@needs_export
def test_a_rule_that_is_right_only_for_the_example_is_refused(monkeypatch):
    monkeypatch.setitem(RULES, "aten::tanh", Rule(bF.sin, frozenset()))
    with pytest.raises(ipu.Error, match=f"tanh at '{line_of(three_steps, 1)}'.*other than the example"):
        ipu.compile(Calls(three_steps), torch.zeros(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([(x + 1) // 2, x.long() // 2, 9 // x]),
        lambda x: x.long().exp(),
        lambda x: nn.functional.logsigmoid(x * 30),
        lambda x: nn.functional.layer_norm(x, [4]),
        lambda x: torch.cat([torch.cdist(x.view(2, 2), x.view(2, 2).T, p) for p in (1, 3, np.inf)]),
        lambda x: x.clone().index_add_(0, torch.tensor([0, 0, 2, 0]), x, alpha=2),
        lambda x: torch.atan2(x[:, None].round(), x.round() + 0),
    ],
)
def test_ops_that_an_exporter_gets_wrong(function, route):
    x = torch.tensor([7.5, -3.0, 0.25, -6.0])
    np.testing.assert_allclose(*run_imported(Calls(function), X, x), function(x), rtol=1e-5, atol=1e-6)


def test_integers_that_outgrow_32_bits_are_refused(route):
    with pytest.raises(ipu.Error, match=r"(?s)mul at.*32 bits"):
        ipu.compile(Calls(lambda x: x * x % 7), torch.tensor([100_000, 3]))


def until_small(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


READS = {
    "a branch": lambda x: x * 2 if x.sum() > 0 else x * 3,
    "a branch that random input never takes": lambda x: x * 2 if x[0] == 12.25 else x,
    "a branch that changes nothing for the example": lambda x: x.clamp(min=-20) if x.max() > 5 else x,
    "a list": lambda x: x * x.tolist()[0],
    "NumPy": lambda x: x + torch.from_numpy(np.sort(x.numpy())),
    "a length": lambda x: x[: int((x > 0).sum())].sum(),
    "a loop": until_small,
    "a comparison": lambda x: x + torch.equal(x, x.abs()),
}


@pytest.mark.parametrize("name", READS)
def test_what_python_reads_is_not_baked_in(name, route):
    function, others = READS[name], [-X, X * 0, X * 50, X - 100, X.abs(), torch.tensor([12.25, 1, 2, 3])]
    try:
        found = run_imported(Calls(function), X, *others)
    except ipu.Error as error:
        assert line_of(function, int(name == "a loop")) in str(error) and "torch.where" in str(error)
    else:
        for x, y in zip(others, found):
            np.testing.assert_allclose(y, function(x), rtol=1e-5)


def asserting(x):
    assert x.isfinite().all() and x.min() > -1e9
    if x.isnan().any():
        raise ValueError
    return x + 1


def skipping(x):
    keep = x > -100
    return x if keep.all() else x * keep


@needs_export
@pytest.mark.parametrize(
    "function",
    [
        asserting,
        lambda x: x / (x.abs().max().item() * 2 + 1),
        lambda x: x * x[x.argmax().item()],
        lambda x: x.reshape(torch.tensor([2, 2]).tolist()).T,
        lambda x: x.data * 2,
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
)
def test_a_read_that_loses_nothing_is_accepted_without_a_word(function):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not fully checked")
        found = run_imported(Calls(function), X, -X * 20)
    np.testing.assert_allclose(*found, function(-X * 20), rtol=1e-5)


@needs_export
def test_a_branch_that_only_skips_work_is_kept_and_mentioned():
    (message,) = doubts(Calls(skipping), X)
    assert line_of(skipping, 2) in message
    np.testing.assert_array_equal(*run_imported(Calls(skipping), X, X * 50), skipping(X * 50))


def test_an_assertion_is_no_reason_to_refuse(route):
    assert not doubts(Calls(asserting), X)


@pytest.mark.parametrize(
    ("function", "example", "reason"),
    [
        (lambda x: x + torch.randn_like(x), X, "random"),
        pytest.param(lambda x: nn.functional.dropout(x, 0.5), X, "random", marks=needs_export),
        (lambda x: x + random.random(), X, "two runs"),
    ],
)
def test_what_prevents_a_comparison_is_said_once(function, example, reason):
    (message,) = doubts(Calls(function), example)
    assert reason in message


def test_a_module_that_takes_only_the_example_is_compared_on_that():
    def only(x):
        assert torch.equal(x, X)
        return x * 2

    (message,) = doubts(Calls(only), X)
    assert "on the example alone" in message


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 0).topk(3)[1],
        lambda x: x.softmax(-1).sum(-1).argmax(),
        lambda x: (x.softmax(-1).sum(-1) > 1).float(),
        lambda x: (x.exp().sum(-1) * 1e6).sin(),
        lambda x: nn.functional.layer_norm(x * 1e-4 + 100, (70,), eps=1e-12),
        lambda x: (x - x.mean(-1, keepdim=True)).sum(-1),
    ],
    ids=["ties", "near ties", "a threshold", "sensitive", "cancellation", "nothing but rounding"],
)
def test_rounding_is_no_reason_to_refuse(function, route):
    assert len(doubts(Calls(function), normal(40, 70))) <= 1


class Counting(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.calls = start

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize(
    ("kind", "line"), [(int, line_of(Counting.forward, 2)), (torch.tensor, "")], ids=["int", "tensor"]
)
def test_state_outside_a_buffer_is_refused(kind, line, route):
    module = Counting(kind(0))
    with pytest.raises(ipu.Error, match=f"(?s){line}.*register_buffer"):
        ipu.compile(module, X)
    assert module.calls == 0


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(4, 3, max_norm=0.1), nn.BatchNorm1d(3)
        self.history = []
        self.register_buffer("last", torch.zeros(4, 3), persistent=False)

    def forward(self, x):
        self.history.append(1)
        self.last = self.norm(self.table(x)) + self.last / 2
        self.made = x
        return self.last


@needs_export
def test_the_module_and_the_random_generator_are_left_as_they_were():
    module, ids = Restless(), torch.arange(4)
    twin, buffer, seed = copy.deepcopy(module), module.last, torch.get_rng_state()
    graph = ipu.compiler.importer.import_torch(module, ids)
    assert module.training and module.last is buffer and not module.history and not hasattr(module, "made")
    assert not buffer.any() and torch.equal(seed, torch.get_rng_state())
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)
    with ipu.Session(graph, device="sim") as session:
        for _ in range(3):
            np.testing.assert_allclose(session.run({"x": ids}).output, twin.eval()(ids).detach(), atol=1e-6)


class Swapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("older", torch.zeros(4), persistent=False)
        self.register_buffer("old", torch.ones(4))

    def forward(self, x):
        result, self.older, self.old = self.older, self.old, x
        return result


def test_buffers_that_take_each_others_places(route):
    found = run_imported(Swapping(), X, X, -X, X * 2, X)
    np.testing.assert_array_equal(found, torch.stack([X * 0, X * 0 + 1, X, -X]))


class Steps(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("recent", torch.zeros(4))

    def forward(self, x):
        before = self.recent.clone()
        self.count += 1
        self.recent.copy_(x)
        return before - x


def test_buffers_last_though_no_output_needs_their_update(route):
    module = Steps()
    with ipu.Session(ipu.compile(module, X), device="sim") as session:
        found = [session.run({"x": x}).output for x in (X, 3 * X, -X)]
        ipu.torch.load_weights(module, session.weights())
    np.testing.assert_array_equal(found, torch.stack([-X, -2 * X, 4 * X]))
    assert module.count == 3 and torch.equal(module.recent, -X)


def test_an_exporter_neither_prints_nor_ends_the_process(monkeypatch, capfd):
    def crash(*args, **kwargs):
        os.write(1, b"graph(...)")
        os.kill(os.getpid(), signal.SIGSEGV)

    monkeypatch.setattr("ipu.compiler.importer.pytorch.importing._OLDEST_EXPORT", "99")
    monkeypatch.setattr(torch.onnx, "export", crash)
    with pytest.raises(ipu.Error, match="exporter crashed"):
        ipu.compile(Calls(torch.relu), X)
    assert capfd.readouterr() == ("", "")


def eigenvalues(x):
    return torch.linalg.eigvalsh(x.reshape(2, 2))


@needs_export
def test_an_op_without_a_rule_is_refused_by_name_and_quietly(capfd):
    with pytest.raises(ipu.Error, match=f"linalg_eigvalsh at '{line_of(eigenvalues, 1)}'"):
        ipu.compile(Calls(eigenvalues), X)
    assert capfd.readouterr() == ("", "")


def test_random_numbers_do_not_hide_what_python_reads():
    with pytest.raises(ipu.Error, match="reads a tensor's value"):
        ipu.compile(Calls(lambda x: x / float(x.numpy()[0]) + torch.rand(4)), X)


class Delayed(nn.Module):
    last = 0

    def forward(self, x):
        result, self.last = x + self.last, x
        return result


def test_state_that_an_example_of_zeros_would_hide():
    with pytest.raises(ipu.Error, match="(?s)'last'.*register_buffer"):
        ipu.compile(Delayed(), X * 0)


@dataclasses.dataclass(frozen=True)
class Pair:
    a: object
    b: object = None


class Fields(UserDict):
    a = property(lambda self: self["a"])


@pytest.mark.parametrize("example", [Pair(X, 2), Fields(a=X)], ids=["dataclass", "mapping"])
def test_fields_are_inputs_and_outputs(example, route):
    with ipu.Session(ipu.compile(Calls(lambda x: Pair(x.a * 2, Pair(-x.a))), (example,)), device="sim") as session:
        found = session.run({"x_a": X + 1})
    assert {name: y.tolist() for name, y in found.items()} == {"a": (X * 2 + 2).tolist(), "b_a": (-X - 1).tolist()}


def test_tensors_that_would_be_lost_are_reported():
    class Holder:
        def __init__(self):
            self.a = X

    with pytest.warns(UserWarning, match="'x_1' is a Holder, so its tensors are not fed"):
        ipu.compile(Calls(lambda x: x[0] + x[1].a), ([X, Holder()],))
    with pytest.raises(ipu.Error, match="returns no tensor"):
        ipu.compile(Calls(lambda x: Holder()), X)
    with pytest.raises(ipu.Error, match="both be named 'a_0'"):
        ipu.compile(Calls(lambda x: {"a_0": x, "a": [-x]}), X)
