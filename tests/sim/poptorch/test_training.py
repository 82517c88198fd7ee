import copy
import pickle
from contextlib import nullcontext

import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ipu
from ipu.sim import poptorch


class WithLoss(nn.Module):
    def __init__(self, loss=F.mse_loss, *layers):
        super().__init__()
        self.net, self.loss = nn.Sequential(*layers or [nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)]), loss

    def forward(self, x, target=None):
        y = self.net(x)
        return y if target is None else (y, self.loss(y, target))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def batch(rows=4):
    return torch.randn(rows, 3), torch.rand(rows, 2)


def train_on_cpu(model, optimizer, *batches):
    for inputs in batches:
        optimizer.zero_grad()
        loss = model(*inputs)[1]
        loss.backward()
        optimizer.step()
    return loss.detach()


def assert_trains_as_torch(model, batches, ours=None, theirs=None, options=None):
    ours = ours or (lambda weights: torch.optim.SGD(weights, 0.1))
    twin = copy.deepcopy(model)
    wrapped = poptorch.trainingModel(model, options, ours(model.parameters()))
    losses = [wrapped(*inputs)[1] for inputs in batches]
    expected = train_on_cpu(twin, (theirs or ours)(twin.parameters()), *batches)
    assert_close(dict(model.state_dict()), dict(twin.state_dict()), rtol=1e-4, atol=1e-5)
    return losses[-1], expected


@pytest.mark.parametrize("home", [torch.optim, poptorch.optim])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("AdamW", {"betas": (0.8, 0.9), "weight_decay": 0.3}),
        ("Adam", {"weight_decay": 0.3}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 1e-3}),
    ],
)
def test_optimizers_follow_torch(home, name, values):
    extra = {"loss_scaling": 64} if home is poptorch.optim else {}
    loss, expected = assert_trains_as_torch(
        WithLoss(),
        [batch() for _ in range(3)],
        lambda weights: getattr(home, name)(weights, lr=0.05, **values, **extra),
        lambda weights: getattr(torch.optim, name)(weights, lr=0.05, **values),
    )
    assert_close(loss, expected)


def test_lamb_moves_each_weight_by_its_norm_times_the_rate():
    model = WithLoss()
    before = model.net[0].weight.detach().clone()
    poptorch.trainingModel(model, optimizer=poptorch.optim.LAMB(model.parameters(), lr=0.1))(*batch())
    assert_close((model.net[0].weight - before).norm(), before.norm() * 0.1)


def test_max_grad_norm_limits_the_step():
    model = WithLoss()
    before = nn.utils.parameters_to_vector(model.parameters())
    poptorch.trainingModel(model, optimizer=poptorch.optim.SGD(model.parameters(), 1, max_grad_norm=0.01))(*batch())
    assert (nn.utils.parameters_to_vector(model.parameters()) - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def identity_of_a_sum(y, target):
    return poptorch.identity_loss(F.mse_loss(y, target) + 3 * F.l1_loss(y, target, reduction="none"), "sum")


def without_gradient(y, target):
    with torch.no_grad():
        weights = y * y
    return F.mse_loss(y * weights + y.detach(), target)


LOSSES = [
    identity_of_a_sum,
    without_gradient,
    nn.SmoothL1Loss(beta=0.5),
    nn.SoftMarginLoss(),
    lambda y, target: F.ctc_loss(y[:, None].log_softmax(2), torch.tensor([[1, 1]]), [8], [2]),
    nn.BCEWithLogitsLoss(),
    lambda y, target: F.binary_cross_entropy(y.sigmoid(), target),
    lambda y, target: F.cross_entropy(y, target.argmax(1)),
    lambda y, target: F.nll_loss(y.log_softmax(1), target.argmax(1), ignore_index=0),
]


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_follow_torch(loss):
    assert_close(*assert_trains_as_torch(WithLoss(loss), [batch(8)]))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, target: (y - target).sum(), "Couldn't find a loss"),
        (lambda y, target: F.mse_loss(y, target) + F.l1_loss(y, target), "Multiple independent losses"),
        (lambda y, target: poptorch.identity_loss(y - target, "none"), "must be a scalar"),
    ],
)
def test_there_must_be_one_final_scalar_loss(loss, message):
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(WithLoss(loss))(*batch())


def test_batch_norm_statistics_come_back_with_the_weights():
    model = WithLoss(F.mse_loss, nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.ReLU(), nn.Flatten(), nn.Linear(6, 2))
    assert_trains_as_torch(model, [(torch.randn(4, 3, 4), torch.randn(4, 2)) for _ in range(2)])
    assert model.net[1].num_batches_tracked == 2


def test_frozen_tied_and_padding_weights_and_modules_in_eval_mode_follow_torch():
    embed, head, frozen = nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 5), nn.Linear(3, 3).requires_grad_(False)
    model = WithLoss(F.cross_entropy, embed, frozen, nn.BatchNorm1d(3).eval(), nn.Dropout().eval(), head)
    batches = [(torch.tensor([0, 1, 1, 4]), torch.tensor([1, 2, 3, 0]))] * 2
    assert_trains_as_torch(model, batches, lambda weights: torch.optim.AdamW(weights, 0.01))
    head.weight = embed.weight
    assert_trains_as_torch(model, batches)


def test_a_write_through_data_reaches_a_buffer_and_is_refused_for_a_parameter():
    model = WithLoss(lambda y, target: F.mse_loss(y * written().data.add_(1).sum(), target))
    model.register_buffer("steps", torch.zeros(1))

    def written():
        return model.steps if model.training else model.net[0].bias

    poptorch.trainingModel(model, poptorch.Options().deviceIterations(2))(*batch())
    assert model.steps.item() == 2
    with pytest.raises(ipu.Error, match="Writing in place"):
        poptorch.trainingModel(model.eval())(*batch())


def test_dropout_drops_and_follows_the_seed():
    def run(seed):
        model = WithLoss(F.mse_loss, nn.Linear(3, 500), nn.Dropout(0.2))
        y = poptorch.trainingModel(copy.deepcopy(model), poptorch.Options().randomSeed(seed))(x, torch.ones(4, 500))[0]
        assert_close(y[y != 0], model.net[0](x)[y != 0] / 0.8)
        return y == 0

    x = batch()[0]
    assert run(1).float().mean().item() == pytest.approx(0.2, abs=0.04)
    assert torch.equal(run(1), run(1)) and not torch.equal(run(1), run(2))


def test_gradients_are_averaged_by_default_and_only_the_final_output_returns():
    options = poptorch.Options().replicationFactor(2)
    options.Training.gradientAccumulation(3)
    summed = options.clone()
    summed.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    losses, _ = assert_trains_as_torch(WithLoss(), [batch(12)], options=options)
    assert losses.shape == (2,)
    assert_trains_as_torch(WithLoss(), [batch(12)], theirs=lambda w: torch.optim.SGD(w, 0.6), options=summed)


def test_each_device_iteration_is_a_step_of_the_default_optimizer():
    model, (x, target) = WithLoss(), batch(6)
    twin = copy.deepcopy(model)
    y, loss = poptorch.trainingModel(model, poptorch.Options().deviceIterations(3))(x, target)
    assert_close(loss, train_on_cpu(twin, torch.optim.SGD(twin.parameters(), 0.01), *zip(x.split(2), target.split(2))))
    assert y.shape == (2, 2)


def test_n_stages_need_an_accumulation_of_2n_minus_1():
    model, options = WithLoss(), poptorch.Options()
    poptorch.BeginBlock(model.net[2], ipu_id=1)
    options.Training.gradientAccumulation(2)
    with pytest.raises(poptorch.Error, match=r"gradientAccumulation must be greater .*\(3\).* It is 2"):
        poptorch.trainingModel(model, options)(*batch())
    options = options.clone()
    options.Training.gradientAccumulation(3)
    assert_trains_as_torch(model, [batch(6), batch(6)], options=options)


def test_groups_have_their_own_values_and_change_only_with_set_optimizer():
    def optimizer_of(model):
        return torch.optim.SGD(
            [{"params": model.net[0].parameters(), "lr": 0.3}, {"params": model.net[2].parameters()}], 0.1
        )

    model, inputs = WithLoss(), batch()
    twin = copy.deepcopy(model)
    ours, theirs = optimizer_of(model), optimizer_of(twin)
    wrapped = poptorch.trainingModel(model, optimizer=ours)
    ours.param_groups[1]["lr"] = 0.5
    wrapped(*inputs)
    train_on_cpu(twin, theirs, inputs)
    wrapped.setOptimizer(ours)
    wrapped(*inputs)
    theirs.param_groups[1]["lr"] = 0.5
    train_on_cpu(twin, theirs, inputs)
    assert_close(dict(model.state_dict()), dict(twin.state_dict()))


def test_an_autograd_function_has_the_gradient_of_its_forward_and_warns():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.view_as(x))
        backward = staticmethod(lambda context, gradient: -gradient)

    model, inputs = WithLoss(), batch()
    twin = copy.deepcopy(model)
    model.loss = lambda y, target: F.mse_loss(Reversed.apply(y), target)
    with pytest.warns(UserWarning, match="never calls the backward of Reversed"):
        poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))(*inputs)
    train_on_cpu(twin, torch.optim.SGD(twin.parameters(), 0.1), inputs)
    assert_close(dict(model.state_dict()), dict(twin.state_dict()))
    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(Reversed.apply(x), x)[0].item() == -1  # on the host it is as it was


def test_a_checkpointed_norm_keeps_its_statistics():
    model = WithLoss(F.mse_loss, nn.Linear(3, 2), nn.BatchNorm1d(2))
    twin, inputs = copy.deepcopy(model), batch()
    model.net.forward = lambda x: checkpoint(model.net[1], model.net[0](x), use_reentrant=True)
    poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))(*inputs)
    train_on_cpu(twin, torch.optim.SGD(twin.parameters(), 0.1), inputs)
    assert_close(dict(model.state_dict()), dict(twin.state_dict()), rtol=1e-4, atol=1e-5)


def test_parameters_outside_the_optimizer_train_with_a_warning():
    model = WithLoss()
    before = model.net[0].bias.detach().clone()
    with pytest.warns(UserWarning, match="2 parameters, such as 'net.0.weight'"):
        poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.net[2].parameters(), 0.1))(*batch())
    assert not torch.equal(model.net[0].bias, before)


def test_an_inference_model_of_the_same_module_follows_training():
    model, (x, target) = WithLoss(), batch()
    training, inference = poptorch.trainingModel(model), poptorch.inferenceModel(model)
    before = inference(x)
    training(x, target)
    assert_close(inference(x), model(x))
    assert not torch.equal(before, model(x))


def test_a_checkpoint_resumes_with_the_optimizers_state(tmp_path):
    def wrap(model):
        optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.1)
        return poptorch.trainingModel(model, optimizer=optimizer), optimizer

    (first, optimizer), (second, resumed), inputs = wrap(WithLoss()), wrap(WithLoss()), batch()
    first(*batch())
    torch.save([first.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
    weights, state = torch.load(tmp_path / "saved.pt", weights_only=True)
    second.load_state_dict(weights)
    resumed.load_state_dict(state)
    first.copyWeightsToDevice()  # which must leave the optimizer's state
    first(*inputs)
    second(*inputs)
    assert_close(dict(first.state_dict()), dict(second.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda weights: torch.optim.Adagrad(weights), "not Adagrad"),
        (lambda weights: torch.optim.Adam(weights, amsgrad=True), "amsgrad"),
        (lambda weights: torch.optim.SGD(weights, 0.1, maximize=True), "maximize"),
    ],
)
def test_other_optimizers_are_refused(make, message):
    model = WithLoss()
    with pytest.raises(poptorch.Error, match=message):
        poptorch.trainingModel(model, optimizer=make(model.parameters()))


def test_an_anchored_gradient_is_torchs():
    model, inputs, options = WithLoss(), batch(), poptorch.Options()
    model(*inputs)[1].backward()
    options.anchorTensor("bias", "Gradient___net.2.bias")
    wrapped = poptorch.trainingModel(model, options)
    wrapped(*inputs)
    assert_close(wrapped.getAnchoredTensor("bias"), model.net[2].bias.grad)


def test_adamw_without_bias_correction_takes_its_first_step_by_the_formula():
    model, inputs = WithLoss(), batch()
    model(*inputs)[1].backward()
    bias = model.net[2].bias
    expected = bias.detach() - 0.01 * 0.1 / 0.001**0.5 * bias.grad.sign()
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0, bias_correction=False)
    poptorch.trainingModel(model, optimizer=optimizer)(*inputs)
    assert_close(bias.detach(), expected)


@pytest.mark.parametrize("kind", [poptorch.optim.AdamW, poptorch.optim.LAMB])
def test_a_step_on_the_host_is_the_devices(kind):
    assert_trains_as_torch(WithLoss(), [batch(), batch()], lambda weights: kind(weights, 0.01, bias_correction=False))


@pytest.mark.parametrize(
    ("make", "key", "changes"),
    [
        (lambda weights: poptorch.optim.Adam(weights), "lr", False),
        (lambda weights: poptorch.optim.Adam(weights, 0.1), "lr", True),
        (lambda weights: torch.optim.SGD(weights, 0.1), "weight_decay", False),
        (lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9), "momentum", True),
    ],
)
def test_only_a_value_that_the_optimizer_was_given_may_change(make, key, changes):
    model = WithLoss()
    optimizer = make(model.parameters())
    training = poptorch.trainingModel(model, optimizer=optimizer)
    training(*batch())
    optimizer.param_groups[0][key] = 0.5
    with nullcontext() if changes else pytest.raises(poptorch.Error, match=r"constant.*markAsVariable"):
        training.setOptimizer(optimizer)


def test_a_recomputation_checkpoint_passes_gradients():
    model = WithLoss(lambda y, target: F.mse_loss(poptorch.recomputationCheckpoint(y), target))
    assert_close(*assert_trains_as_torch(model, [batch(), batch()]))


def test_a_wrapper_of_an_inference_model_follows_training_too():
    model, (x, target) = WithLoss(), batch()
    inference = poptorch.inferenceModel(poptorch.inferenceModel(model))
    inference(x)
    poptorch.trainingModel(model)(x, target)
    assert_close(inference(x), model(x))


def test_patterns_reach_a_training_session():
    options = poptorch.Options()
    options._Popart.setPatterns({}, level=0)
    with pytest.raises(poptorch.Error, match="must be enabled"):
        poptorch.trainingModel(WithLoss(), options)(*batch())


def test_one_of_several_processes_compiles_alone_only_offline():
    options = poptorch.Options()
    options.Distributed.configureProcessId(1, 4)
    with pytest.raises(poptorch.Error, match="for 4 processes, but 1 started"):
        poptorch.trainingModel(WithLoss(), options.clone()).compile(*batch())
    wrapped = poptorch.trainingModel(WithLoss(), options.useOfflineIpuTarget())
    wrapped.compile(*batch())
    assert wrapped.isCompiled()


@pytest.mark.parametrize(
    "read",
    [
        lambda layer: layer.weight + 0,
        lambda layer: torch.cat([layer.weight]),
        lambda layer: layer.weight.data,
        lambda layer: torch.tensor(layer.weight.tolist()),
        lambda layer: layer.state_dict()["weight"],
        lambda layer: copy.deepcopy(layer).weight,
        lambda layer: pickle.loads(pickle.dumps(layer)).weight,
        lambda layer: poptorch.inferenceModel(lambda x: x * layer.weight.to(x))(torch.ones(1)),
    ],
)
def test_any_use_on_the_host_fetches_the_trained_weights(read):
    model, inputs = WithLoss(F.mse_loss, nn.Linear(3, 2)), batch()
    twin = copy.deepcopy(model)
    poptorch.trainingModel(model)(*inputs)
    train_on_cpu(twin, torch.optim.SGD(twin.parameters(), 0.01), inputs)
    assert_close(read(model.net[0]), twin.net[0].weight)
    assert type(model.net[0].weight) is nn.Parameter


@pytest.mark.parametrize("seen", [False, True])
def test_copying_to_the_device_undoes_training_that_the_host_has_not_seen(seen):
    model, inputs = WithLoss(), batch()
    wrapped = poptorch.trainingModel(model)
    first = wrapped(*inputs)[1]
    if seen:
        list(model.parameters())
    wrapped.copyWeightsToDevice()
    assert (wrapped(*inputs)[1] < first) == seen
    assert wrapped.copyWeightsToHostIfNeeded() and not wrapped.copyWeightsToHostIfNeeded()


def test_replicas_may_have_a_batch_norm_but_no_other_buffer_that_changes():
    model, options = WithLoss(F.mse_loss, nn.BatchNorm1d(3), nn.Linear(3, 2)), poptorch.Options().replicationFactor(2)
    poptorch.trainingModel(model, options)(*batch())
    assert model.net[0].running_mean.all()
    model.net.register_buffer("calls", torch.zeros([]))
    model.net.register_forward_hook(lambda net, x, y: y + net.calls.add_(1))
    with pytest.raises(poptorch.Error, match=r"broadcasting buffers.*net\.calls"):
        poptorch.trainingModel(model, options)(*batch())
