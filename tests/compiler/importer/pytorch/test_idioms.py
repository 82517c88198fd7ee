"""Ordinary torch code that needs more than a rule for one op, and what is said of it."""

import pytest

torch = pytest.importorskip("torch", minversion="2.6")

import warnings

import numpy as np
from torch import nn

import ipu
from ipu import builder as bF
from ipu.compiler.importer import import_torch
from support.torch_modules import Applied, Calls, assert_as_in_torch, normal, run_imported

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*not fully checked")
LIMITS = torch.iinfo(torch.int64)


def test_fake_quantization():
    def function(x):
        scales, zeros = torch.tensor([0.1, 0.25, 0.5]), torch.tensor([0, 3, -2], dtype=torch.int32)
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, scales[1], zeros[1], -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -4, 3),
            torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.25, 1, -4, 3),
        )

    assert_as_in_torch(Applied(function, [([normal(9, 3)], {})]), gradients=True)


def test_covariance():
    def function(x):
        counts, shares = torch.tensor([1, 2, 0, 3, 1]), torch.linspace(0.2, 1, 5)
        weighted = torch.cov(x, correction=2, fweights=counts, aweights=shares)
        return x.cov(), x[0].cov(correction=0), weighted, torch.corrcoef(x)

    assert_as_in_torch(Applied(function, [([normal(3, 5)], {})]), gradients=True)


def binarized(x):
    y = x * 3
    y.data = y.data.sign()
    return y * x


def test_an_assignment_to_data_keeps_the_gradient():
    module, x = nn.Sequential(nn.Linear(5, 3), Calls(binarized)), normal(4, 5)
    graph = import_torch(module, x)
    with graph:
        loss = bF.sum(graph.subgraphs["default"][0]["output"])
    module(x).sum().backward()
    with ipu.Session(graph, loss, loss=loss, optimizer=bF.optimizers.SGD(1), device="sim") as session:
        session.run({"input": x})
        expected = module[0].weight.detach() - module[0].weight.grad
        np.testing.assert_allclose(session.weights()["0.weight"], expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_nan_ranks_above_inf(dtype):
    def function(x):
        return x.sort(), x.topk(2), x.topk(4, largest=False), x.median(1), x.nanmedian(1), x.kthvalue(4)

    row = torch.tensor([np.nan, np.inf, torch.finfo(dtype).max, -np.inf, 1], dtype=dtype)
    assert_as_in_torch(Applied(function, [([torch.stack([row, row.flip(0)])], {})]))


def test_the_limits_of_int64_as_fillers():
    def function(x):
        high, low = x.masked_fill(x < 0, LIMITS.max), torch.where(x < 0, x, LIMITS.min)
        return torch.stack([high.min(1).values + 1, high.argmin(1), (high == LIMITS.max).sum(1), low.amax(1)])

    x = torch.tensor([[4, -1, 2], [-3, 5, -2]])
    np.testing.assert_array_equal(*run_imported(Calls(function), x, x, check=False), function(x))
    (y,) = run_imported(Calls(lambda x: x.masked_fill(x < 0, LIMITS.max).amin(1)), -x.abs(), -x.abs())
    assert y.tolist() == [2**31 - 1] * 2
    with pytest.raises(ipu.Error, match="(?s)test_idioms.py.*integers have 32 bits"):
        ipu.compile(Calls(lambda x: x.masked_fill(x < 0, LIMITS.max) % 1000), x)


def test_one_hot_needs_its_number_of_classes():
    with pytest.raises(ipu.Error, match="(?s)one_hot at .*Give `num_classes`"):
        ipu.compile(Calls(lambda x: nn.functional.one_hot(x) * 2), torch.tensor([0, 2, 1]), check=False)
    module, x = Calls(lambda x: x * nn.functional.one_hot(torch.arange(3))), normal(3, 3)
    np.testing.assert_array_equal(*run_imported(module, x, x), module(x))


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x) if self.training else x


@pytest.mark.parametrize(
    ("layer", "count"), [(nn.Sequential(nn.Dropout(), nn.Dropout1d(), nn.AlphaDropout()), 0), (Noisy(), 1)]
)
def test_a_doubt_about_training_mode_waits_for_a_session_that_trains(layer, count):
    graph = import_torch(nn.Sequential(nn.Linear(3, 3), layer), normal(2, 3))
    with graph:
        loss = bF.mean(graph.subgraphs["default"][0]["output"])
    ipu.compile(graph, loss)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        with ipu.Session(graph, loss, loss=loss, optimizer=bF.optimizers.SGD(0.1), device="sim") as session:
            session.run({"input": normal(2, 3)})
    doubts = [str(x.message) for x in said if "not fully checked" in str(x.message)]
    assert (
        doubts == ["The import of Sequential in training mode is not fully checked: it draws random numbers."] * count
    )
