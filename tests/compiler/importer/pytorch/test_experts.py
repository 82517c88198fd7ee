"""Mixtures of experts, as people write them. Each runs on tokens that go to other experts than the example's."""

import pytest

torch = pytest.importorskip("torch", minversion="2.6")

import numpy as np
from torch import nn

import ipu
from support.torch_modules import Calls, normal, run_imported

pytestmark = pytest.mark.filterwarnings("ignore", "error:.*not fully checked")


def by_index(x, experts, weights, chosen, y):
    masks = nn.functional.one_hot(chosen, len(experts)).permute(2, 1, 0)
    for expert, mask in zip(experts, masks):
        slot, token = torch.where(mask)
        y.index_add_(0, token, expert(x[None, token].reshape(-1, 6)) * weights[token, slot, None])


def by_mask(x, experts, weights, chosen, y):
    for number, expert in enumerate(experts):
        mask = chosen == number
        rows = mask.any(-1)
        if rows.any():
            y[rows] += expert(x[rows]) * weights[mask].unsqueeze(-1)


def skipping_by_size(x, experts, weights, chosen, y):
    for number, expert in enumerate(experts):
        token, slot = (chosen == number).nonzero(as_tuple=True)
        if token.numel() == 0:
            continue
        y[token] += expert(x[token]) * weights[token, slot][:, None]


def over_those_hit(x, experts, weights, chosen, y):
    masks = nn.functional.one_hot(chosen, len(experts)).permute(2, 1, 0)
    for (number,) in (masks.sum((1, 2)) > 0).nonzero():
        slot, token = torch.where(masks[number])
        y.index_add_(0, token, experts[number](x[token]) * weights[token, slot, None])


def by_copy(x, experts, weights, chosen, y):
    for number, expert in enumerate(experts[:2]):
        token = (chosen[:, 0] == number).nonzero().squeeze(1)
        if token.numel() > 0:
            y.index_copy_(0, token, expert(x.index_select(0, token)))


class Mixture(nn.Module):
    def __init__(self, dispatch):
        super().__init__()
        self.dispatch, self.gate = dispatch, nn.Linear(6, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(6, 5), nn.GELU(), nn.Linear(5, 6)) for _ in range(4))

    def forward(self, x):
        y = torch.zeros_like(x)
        self.dispatch(x, self.experts, *self.gate(x).softmax(-1).topk(2), y)
        return y


@pytest.mark.parametrize("dispatch", [by_index, by_mask, skipping_by_size, over_those_hit, by_copy])
def test_routing_follows_the_data(dispatch):
    torch.manual_seed(0)
    module, inputs = Mixture(dispatch), [normal(7, 6) * 3, torch.ones(7, 6)]
    for x, y in zip(inputs, run_imported(module, torch.zeros(7, 6), *inputs)):
        np.testing.assert_allclose(y, module(x).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "function", [lambda x: x[x > 0].exp().sum(), lambda x: x[x[:, 0] > 0].sum(0) / x[x[:, 0] > 0].shape[0]]
)
def test_padding_is_left_out_of_a_sum_and_a_count(function):
    x = normal(7, 3)
    np.testing.assert_allclose(*run_imported(Calls(function), -x, x), function(x), rtol=1e-5)


def test_padding_is_left_out_of_other_reductions_and_a_scatter():
    def function(x):
        rows, places = x[x[:, 0] > 0], (x[:, 0] > 0).nonzero().expand(-1, 3)
        parts = [x[x > 0].mean(), x[x < 0].max(), rows.mean(0), rows.amax(0), rows.amin(0), rows.prod(0)]
        parts += [rows.long().amin(), x.scatter(0, places, x.gather(0, places) * 2)]
        return torch.cat([part.flatten() for part in parts])

    x = normal(7, 3) * 3
    x[0] = torch.tensor([-20, 20, -20])  # the row that pads
    np.testing.assert_allclose(*run_imported(Calls(function), -x, x), function(x), rtol=1e-5)


@pytest.mark.parametrize(
    "mix", [lambda rows: rows.softmax(0), lambda rows: rows.flip(0), lambda rows: rows - rows.std(0)]
)
def test_an_op_that_would_mix_rows_with_padding_is_refused(mix):
    def function(x):
        y, mask = x.clone(), x[:, 0] > 0
        y[mask] = mix(x[mask])
        return y

    with pytest.raises(ipu.Error, match="depends on the data"):
        ipu.compile(Calls(function), normal(7, 3).abs(), check=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"), [("mixtral", {}), ("mixtral", {"experts_implementation": "eager"}), ("mamba", {})]
)
def test_language_models(kind, options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 50,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "intermediate_size": 24,
        "initializer_range": 0.3,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, num_attention_heads=2, num_key_value_heads=1)
    module, (example, ids) = (
        transformers.AutoModelForCausalLM.from_config(config, **options).eval(),
        torch.randint(50, (2, 1, 4)),
    )
    with ipu.Session(ipu.compile(module, {"input_ids": example}), device="sim") as session:
        np.testing.assert_allclose(session.run({"input_ids": ids}).logits, module(ids).logits.detach(), atol=1e-3)
