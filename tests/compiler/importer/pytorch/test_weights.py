"""Torch modules whose weights stay out of the protobuf: on the meta device, large, or in bfloat16."""

import copy

import pytest

torch = pytest.importorskip("torch")

import numpy as np
from torch import nn

import ipu
from ipu.compiler.check import check
from ipu.compiler.importer import import_torch
from ipu.compiler.importer.pytorch import parameters
from support.onnx_models import assert_same

pytestmark = pytest.mark.filterwarnings("ignore")
needs_meta = pytest.mark.skipif(torch.__version__ < "2.3", reason="meta modules need torch 2.3")
IDS = torch.arange(16).reshape(2, 8)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(100, 32), nn.Linear(32, 32), nn.Linear(32, 100, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.mix(self.table(ids)).relu())


class Mixed(nn.Module):
    """A real buffer that decides a shape, a tensor in a plain attribute, and tensors made in `forward`."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.offset = nn.Linear(8, 48), nn.Linear(24, 64), torch.rand(24)
        self.register_buffer("sizes", torch.tensor([-1, 24], device="cpu"))
        self.register_buffer("scale", torch.linspace(1, 2, 48, device="cpu"))

    def forward(self, x):
        h = self.first(x) * self.scale + torch.arange(48) + torch.ones(48, device=x.device)
        h += 1
        return self.second(h.reshape(self.sizes.tolist()) + self.offset)


class Spectrum(nn.Linear):
    """Tracing cannot export it."""

    def forward(self, x):
        return torch.fft.rfft(super().forward(x)).abs()


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16))


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, use_cache=False, **sizes)
    )


def gpt2():
    transformers = pytest.importorskip("transformers")
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=4, n_positions=16, use_cache=False)
    )


MODULES = {
    "tied": (Tied, IDS),
    "mixed": (Mixed, torch.ones(2, 8)),
    "convolutions": (convolutions, torch.ones(1, 3, 8, 8)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.ones(2, 4, 16)),
    "lstm": (lambda: nn.LSTM(8, 16), torch.ones(3, 2, 8)),
    "llama": (llama, IDS),
    "gpt2": (gpt2, IDS),
}


def trained(make):
    """No two of its weights are equal, as after training."""
    torch.manual_seed(0)
    module = make().eval()
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) / 10
    return module


def on_meta(make):
    with torch.device("meta"):
        return make()


def run(bundle, x):
    with ipu.Session(bundle, device="sim") as session:
        return dict(session.run({bundle.onnx.graph.input[0].name: x.numpy()}))


def sizes(graph):
    return sorted(value.info.size for value in graph.module.variables)


@needs_meta
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in ("llama", "gpt2"))) for name in MODULES]
)
def test_the_plan_of_a_meta_module_is_that_of_the_real_one(name):
    make, x = MODULES[name]
    real, meta = import_torch(trained(make), x), import_torch(on_meta(make), x.to("meta"))
    for ipus in ("auto", 2):
        assert ipu.compile(meta, ipus=ipus).plan == ipu.compile(real, ipus=ipus).plan
    plans = [ipu.compile(graph, ipus=2, precision="float16").plan for graph in (real, meta)]
    totals = [sum(each.memory.total for each in plan.ipus) for plan in plans]
    assert totals[1] == pytest.approx(totals[0], rel=0.01)
    assert plans[1] == plans[0] or name in ("llama", "gpt2")  # values decide which of their nodes stay in float32


@needs_meta
@pytest.mark.parametrize(("dtype", "stored"), [(torch.float16, "float16"), (torch.bfloat16, "float32")])
def test_a_tied_meta_weight_is_one_weight_and_the_module_is_not_changed(dtype, stored):
    module = on_meta(Tied).to(dtype)
    graph = import_torch(module, IDS)
    assert sizes(graph) == sorted(tensor.numel() for tensor in module.parameters())
    assert {value.info.dtype.name for value in graph.module.variables} == {stored}
    assert module.training and all(tensor.is_meta for tensor in module.parameters())


@needs_meta
def test_check_takes_example_inputs_or_shapes_even_inside_the_meta_context():
    with torch.device("meta"):
        module = Mixed()
        for given in (torch.ones(2, 8), {"x": torch.ones(2, 8)}, {"x": (2, 8)}):
            found = check(module, given)
            assert found.ok and found.outputs["output"].shape == (4, 64)


@needs_meta
def test_a_meta_module_too_large_for_one_ipu_is_split_or_refused():
    module = on_meta(lambda: nn.Sequential(*(nn.Linear(8192, 8192) for _ in range(8))))  # 256 MiB each
    assert len(ipu.compile(module, torch.ones(1, 1, 8192), ipus="auto").plan.ipus) in (3, 4)
    assert [problem.subject for problem in check(module, torch.ones(1, 1, 8192), ipus=2).problems] == ["Plan"]


@needs_meta
@pytest.mark.parametrize("make", [nn.Linear, Spectrum])
def test_saving_or_running_names_the_weight_without_values(make, tmp_path):
    bundle = ipu.compile(on_meta(lambda: make(8, 16, bias=False)), torch.ones(2, 8))
    with pytest.raises(ipu.Error, match="'weight'.*no values"):
        bundle.save(tmp_path / "bundle")
    with pytest.raises(ipu.Error, match="'weight'.*no values"):
        ipu.Session(bundle, device="sim")


@needs_meta
def test_a_branch_on_a_meta_weight_is_refused():
    class Branching(nn.Linear):
        def forward(self, x):
            return x if super().forward(x).sum() > 0 else -x

    with pytest.raises(ipu.Error, match="depends on '(weight|bias)', which is on the meta device"):
        import_torch(on_meta(lambda: Branching(2, 2)), torch.ones(2))


def test_an_old_torch_is_told_that_meta_needs_a_newer_one(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.0.1"))
    with pytest.raises(ipu.Error, match="meta device, which needs torch 2.3 or later"):
        import_torch(nn.Linear(2, 2, device="meta"), torch.ones(2))


@pytest.mark.parametrize("name", ["tied", "mixed", "convolutions", "only_dynamo_exports_it"])
def test_a_large_module_is_saved_and_run_as_it_was_when_compiled(name, monkeypatch, tmp_path):
    if "dynamo" in name:
        pytest.importorskip("torch", minversion="2.6")
    monkeypatch.setattr(parameters, "LARGE_BYTES", 0)
    make, x = MODULES.get(name, (lambda: Spectrum(64, 32), torch.ones(2, 64)))
    module = trained(make)
    expected, bundle = module(x).detach().numpy(), ipu.compile(module, x)
    for tensor in module.state_dict().values():
        tensor.zero_()
    bundle.save(tmp_path / "bundle")
    assert_same(run(ipu.load(tmp_path / "bundle"), x), {"output": expected}, atol=1e-4)


def test_a_bfloat16_module_is_computed_in_float32():
    module, x = trained(Mixed).bfloat16(), torch.randn(2, 8)
    module.offset = module.offset.bfloat16()
    module.second.register_forward_pre_hook(lambda layer, args: args[0].to(layer.weight.dtype))
    expected = copy.deepcopy(module).float()(x).detach().numpy()
    np.testing.assert_allclose(run(ipu.compile(module, x.bfloat16()), x)["output"], expected, atol=1e-4)
