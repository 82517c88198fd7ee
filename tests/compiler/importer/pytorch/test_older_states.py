"""States under the names and layouts of torch's tracing exporter, which is also what makes them here."""

import pytest

torch = pytest.importorskip("torch", minversion="2.6")

import copy
import io

import numpy as np
import onnx
from torch import nn

import ipu
from ipu import builder as bF
from ipu.compiler.importer import import_torch
from support.torch_modules import Calls, normal

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[1, 2, 3]])


class Whole(Calls):
    def forward(self, x):
        return self.function(self, x)


def exported(module, x):
    file, outer = io.BytesIO(), Whole(lambda m, x: m.model(x), model=copy.deepcopy(module))
    torch.onnx.export(outer.eval(), (x,), file, opset_version=17, dynamo=False)
    tensors = onnx.load_from_string(file.getvalue()).graph.initializer
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in tensors}


def moved(module):
    """As if trained, with parameters that start equal still equal."""
    module = copy.deepcopy(module)
    for parameter in module.parameters():
        parameter.data += normal(*parameter.shape) / 4
    return module


def loaded(module, x, weights):
    """The weights and slots of a session that has loaded these, each with its negative for a momentum."""
    state = {"version": np.array(1), "step": np.array(3)}
    for name, array in weights.items():
        state.update({f"weights/{name}": array, f"optimizer/{name}/momentum": -array})
    graph = import_torch(module, x, check=False)
    with graph:
        loss = bF.mean(graph.subgraphs["default"][0]["output"])
    with ipu.Session(graph, loss, loss=loss, optimizer=bF.optimizers.SGD(0.1, 0.9), device="sim") as session:
        session.load_state(state)
        return session.weights(), session.optimizer_state()


def recurrent():
    layers = {"a": nn.LSTM(4, 4, bidirectional=True), "b": nn.GRU(8, 4, 2), "c": nn.RNN(4, 5)}
    return Whole(lambda m, x: m.c(m.b(m.a(x)[0])[0])[0], **layers), normal(2, 1, 4)


def norms():
    layers = nn.GroupNorm(2, 10), nn.Conv1d(10, 10, 1), nn.PReLU(10), nn.GroupNorm(5, 10), nn.Linear(3, 9)
    return nn.Sequential(*layers), normal(2, 10, 3)


def attention():
    return Whole(lambda m, x: m.a(x, x * 2, x * 3)[0], a=nn.MultiheadAttention(10, 2, bias=False)), normal(2, 3, 10)


@pytest.mark.parametrize("make", [recurrent, norms, attention])
def test_weights_and_slots_get_their_layout_back(make):
    module, x = make()
    trained = moved(module)
    weights, slots = loaded(module, x, exported(trained, x))
    for name, expected in trained.state_dict().items():
        np.testing.assert_array_equal(weights[name], expected, name)
        np.testing.assert_array_equal(slots[name].momentum, -expected, name)


def test_rows_at_constant_positions():
    tables = {"words": nn.Embedding(5, 10), "places": nn.Embedding(6, 10)}
    module = Whole(lambda m, x: m.words(x) + m.places(torch.arange(1, 4)), **tables)
    trained, expected = moved(module), module.places.weight.detach().clone()
    expected[1:4] = trained.places.weight.detach()[1:4]
    for key in ("onnx::Add_12", "/model/places/Gather_output_0"):
        saved = {"model.words.weight": trained.words.weight.detach().numpy(), key: expected[1:4].numpy()}
        np.testing.assert_array_equal(loaded(module, IDS, saved)[0]["places.weight"], expected)


@pytest.mark.parametrize("training", [False, True])
def test_a_folded_batch_norm_computes_the_same(training):
    layers = [nn.Conv1d(2, 10, 2), nn.BatchNorm1d(10, eps=0.1), nn.Conv1d(10, 10, 1, bias=False)]
    module, x = nn.Sequential(*layers, nn.BatchNorm1d(10, affine=False)).train(training), normal(2, 2, 4)
    module[1].weight.data[:3] = 0
    for norm in module[1::2]:
        norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)
    trained = moved(module).eval()
    trained[3].running_mean += 1
    with pytest.warns(UserWarning, match="'0.weight', '2.weight'.*Training will go on differently"):
        weights, slots = loaded(module, x, exported(trained, x))
    ipu.torch.load_weights(module, weights)
    torch.testing.assert_close(module.eval()(x), trained(x))
    assert not slots["0.weight"].momentum.any()


def test_a_tied_weight_that_was_trained_as_two_loads_once_it_is_untied():
    module = nn.Sequential(nn.Embedding(5, 10), nn.Linear(10, 5, bias=False))
    module[1].weight = module[0].weight
    saved = exported(moved(module), IDS)
    (head,) = (name for name in saved if name.startswith("onnx::"))
    (table,) = saved.keys() - {head}
    np.testing.assert_array_equal(loaded(module, IDS, saved)[0]["0.weight"], saved[table])
    saved[head] = saved[head] + 1
    with pytest.raises(ipu.Error, match="copies of the values of '0.weight'.*now differ.*clone"):
        loaded(module, IDS, saved)
    module[1].weight = nn.Parameter(module[0].weight.detach().clone())
    weights, _ = loaded(module, IDS, saved)
    np.testing.assert_array_equal(weights["0.weight"], saved[table])
    np.testing.assert_array_equal(weights["1.weight"], saved[head].T)


def test_a_function_of_a_parameter_is_not_taken_for_it():
    module, x = Whole(lambda m, x: x * m.w.view(1, 10).sqrt(), w=nn.Parameter(torch.full([10], 2.0))), normal(2, 10)
    with pytest.raises(ipu.Error, match="cannot be matched.*nothing for 'w'"):
        loaded(module, x, exported(module, x))
