"""Torch modules, against torch's own results."""

import pytest

torch = pytest.importorskip("torch")

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import ipu
from ipu.compiler.importer import import_torch
from support.onnx_models import assert_same, one_node, run_imported

pytestmark = pytest.mark.filterwarnings("ignore")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def run(module, example, feeds):
    with ipu.Session(ipu.compile(module, example), device="sim") as session:
        return dict(session.run({name: np.asarray(value) for name, value in feeds.items()}))


def written_into(x):
    y = x.clone()
    y[:, 1::2, -1] = x[:, :2, 0] * 2
    return y


CASES = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(4, 4, 3, padding=2, dilation=2, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.Hardswish(),
        nn.ConvTranspose2d(4, 8, 3, 2, dilation=2),
        nn.PReLU(8),
        nn.PixelShuffle(2),
        nn.AdaptiveAvgPool2d(1),
    ),
    "transformer": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    ),
    "bicubic": lambda: nn.Upsample(scale_factor=1.5, mode="bicubic"),
    "nearest": lambda: nn.Upsample(size=(13, 5)),
    "grid_sample": lambda: lambda x: F.grid_sample(x, x[:, :, :, :2], padding_mode="reflection", align_corners=False),
    "causal_attention": lambda: lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "masked_attention": lambda: lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :6] >= x[..., :1]),
    "biased_attention": lambda: lambda x: F.scaled_dot_product_attention(x, x, x, x[..., :6]),
    "pools_of_one_sample": lambda: lambda x: F.adaptive_avg_pool2d(x[0], 1) + F.max_pool2d(x[0], 2),
    "written_into": lambda: written_into,
    "rolled": lambda: lambda x: x.roll(2, -1).flip(1).tril().cumsum(2).repeat_interleave(2, 1),
    "sorted": lambda: lambda x: x.gather(-1, x.argsort(-1)).var(1),
    "only_dynamo_exports_it": lambda: lambda x: torch.fft.rfft(x).abs(),
}


@pytest.mark.parametrize("name", CASES)
def test_modules_match_torch_on_other_input_than_the_example(name):
    if "dynamo" in name:
        pytest.importorskip("torch", minversion="2.6")
    torch.manual_seed(0)
    module, x = Calls(CASES[name]()).eval(), normal(2, 4, 6, 8)
    assert_same(run(module, torch.zeros_like(x), {"x": x}), {"output": module(x).detach().numpy()}, atol=1e-4)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_stacked_bidirectional_layers(layer):
    module, x = layer(3, 4, num_layers=2, bidirectional=True, batch_first=True), normal(2, 5, 3)
    result = run(module, (x,), {"input": x})
    y, state = module(x)
    last = {"output_1_0": state[0], "output_1_1": state[1]} if layer is nn.LSTM else {"output_1": state}
    assert_same(result, {name: value.detach().numpy() for name, value in {"output_0": y, **last}.items()})


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop, self.norm = nn.Dropout(0.5), nn.BatchNorm1d(3).eval()

    def forward(self, a, pair, unused=None, *, scale=1.0, **more):
        return {"sum": self.norm(self.drop(a)) * scale + pair[0] - pair[1], "nothing": None, "a": more["b"] * 2}


def test_arguments_and_results_keep_their_names_and_the_module_its_mode():
    module, x = Named(), normal(2, 3)
    example = {"b": x, "pair": (x, x), "a": x, "scale": 3.0, "unused": x}
    feeds = {"a": x, "pair_0": x * 5, "pair_1": x * 2, "unused": x, "b": -x}
    result = run(module, example, feeds)
    assert module.training and module.drop.training and not module.norm.training
    assert_same(result, {"sum": x.numpy() * 6, "output_a": x.numpy() * -2})


def test_a_traced_module():
    module, x = nn.Linear(3, 2), normal(2, 3)
    graph = import_torch(torch.jit.trace(module, x), x)
    with ipu.Session(graph, device="sim") as session:
        (name,) = graph.model.inputs
        assert_same(dict(session.run({name: x.numpy()})), {"output": module(x).detach().numpy()})


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (nn.Linear(3, 2), None, "needs example inputs"),
        (nn.Linear(3, 2), (normal(3), normal(3)), "do not fit Linear.forward"),
        (nn.Linear(3, 2), normal(4), "Linear fails on the example inputs"),
        (Calls(lambda x: x[x > 0]), normal(4), "NonZero"),
    ],
)
def test_refusals(module, example, message):
    with pytest.raises(ipu.Error, match=message):
        import_torch(module, example)


@given(st.integers(5, 9), st.integers(2, 4), st.integers(1, 4), st.integers(0, 1), st.booleans())
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(size, kernel, stride, pad, counted):
    x = normal(1, 2, size)
    attrs = {"kernel_shape": [kernel], "strides": [stride], "pads": [pad, pad], "ceil_mode": 1}
    for op, extra, expected in (
        ("MaxPool", {}, F.max_pool1d(x, kernel, stride, pad, ceil_mode=True)),
        ("AveragePool", {"count_include_pad": int(counted)}, F.avg_pool1d(x, kernel, stride, pad, True, counted)),
    ):
        feeds = {"x": x.numpy()}
        assert_same(run_imported(one_node(op, feeds, **attrs, **extra), feeds), {"y0": expected.numpy()})


@pytest.mark.slow
def test_a_llama_exported_at_opset_23_with_open_shapes():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=99, num_hidden_layers=1, use_cache=False, initializer_range=0.2, **sizes
    )
    module = transformers.LlamaForCausalLM(config).eval()
    example = {"input_ids": torch.arange(16).reshape(2, 8), "attention_mask": torch.ones(2, 8, dtype=torch.int64)}
    open_shapes = {name: dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for name in example}
    options = {"opset_version": 23, "output_names": ["logits"], "dynamic_shapes": open_shapes, "verbose": False}
    model = torch.onnx.export(module, (), kwargs=example, **options).model_proto
    assert {"Attention", "RMSNormalization", "RotaryEmbedding"} <= {node.op_type for node in model.graph.node}

    feeds = {"input_ids": np.arange(15).reshape(3, 5), "attention_mask": np.tri(3, 5, 2, np.int64)}
    expected = module(**{name: torch.from_numpy(array) for name, array in feeds.items()}).logits
    result = run_imported(model, feeds, shapes=dict.fromkeys(feeds, (3, 5)))
    assert_same(result, {"logits": expected.detach().numpy()}, atol=1e-4)


def test_shapes_can_stand_for_example_inputs():
    module, x = nn.Linear(4, 2), normal(3, 4)
    with ipu.Session(ipu.compile(module, shapes={"input": (3, 4)}), device="sim") as session:
        np.testing.assert_allclose(session.run({"input": x.numpy()}).output, module(x).detach(), atol=1e-5)
    with pytest.raises(ipu.Error, match=r"Linear.forward\(input\)"):
        ipu.compile(module, shapes={"x": (3, 4)})
    with pytest.raises(ipu.Error, match="not both"):
        ipu.compile(module, x, shapes={"input": (1, 4)})
