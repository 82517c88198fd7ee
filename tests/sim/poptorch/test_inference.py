import copy
from typing import NamedTuple

import pytest

torch = pytest.importorskip("torch")
from torch import nn
from torch.testing import assert_close

import ipu
from ipu.ir.graph import IPU_NUMBER, PIPELINE_STAGE
from ipu.sim import popart, poptorch
from ipu.sim.popart.loading import read_model


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def layers(count=4):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(count)))


def split(*ipus):
    model = layers(len(ipus))
    for layer, ipu_id in zip(model, ipus):
        poptorch.BeginBlock(layer, ipu_id=ipu_id)
    return model


@pytest.fixture
def sessions(monkeypatch):
    """The arguments of each PopART session that is made."""
    made, real = [], popart.InferenceSession
    monkeypatch.setattr(popart, "InferenceSession", lambda **given: made.append(given) or real(**given))
    return made


def places(session, op):
    nodes = read_model(session["fnModel"]).graph.nodes
    return [(node.attrs[PIPELINE_STAGE], node.attrs[IPU_NUMBER]) for node in nodes if node.op == op]


def test_a_convolutional_network_gives_torchs_result():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten()
    )
    model(torch.randn(8, 3, 8, 8))  # so that the statistics are not the initial ones
    x = torch.randn(12, 3, 8, 8)
    options = poptorch.Options().deviceIterations(3).replicationFactor(2)
    assert_close(poptorch.inferenceModel(model.eval(), options)(x), model(x))


def test_a_transformer_layer_and_an_lstm_give_torchs_results():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(9, 8, padding_idx=0), nn.LSTM(8, 4, batch_first=True)
            self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
            self.register_buffer("positions", torch.arange(5))

        def forward(self, ids):
            return self.lstm(self.layer(self.embed(ids) + self.embed(self.positions)))

    model, ids = Model().eval(), torch.randint(9, (2, 5))
    assert_close(poptorch.inferenceModel(model)(ids), model(ids))


def test_nested_inputs_and_outputs_keep_their_structure_and_64_bits_become_32():
    class Pair(NamedTuple):
        total: object
        same: object

    def function(parts, ids, scale=1, unused=None):
        return {"pair": Pair(parts["a"] - parts["b"][0] * scale, ids), "best": [parts["a"].argmax(1), None]}

    wrapped = poptorch.inferenceModel(Calls(function))
    a, b, ids = torch.randn(2, 3).double(), torch.randn(2, 3).double(), torch.tensor([7, 8])
    first = wrapped({"a": a, "b": (b,)}, ids, 2, a)
    again = wrapped(unused=a, scale=2, ids=ids, parts={"b": (b,), "a": a})
    for result in (first, again):
        assert_close(result["pair"].total, (a - 2 * b).float())
        assert_close(result["pair"].same, ids.int())
        assert_close(result["best"], [a.argmax(1).int(), None])
    with pytest.raises(poptorch.Error, match="does not fit int32"):
        wrapped({"a": a, "b": (b,)}, ids * 2**40, 2, a)


def test_half_models_compute_in_half():
    wrapped = poptorch.inferenceModel(Calls(lambda x: x * x))
    with pytest.warns(UserWarning, match="float16 overflowed in Mul"):
        assert_close(wrapped(torch.tensor([3, 300]).half()), torch.tensor([9, float("inf")]).half())


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ((), [0, 1, 2, 3, 4, 5, 6, 7]),
        ((poptorch.OutputMode.Final,), [6, 7]),
        ((poptorch.OutputMode.Sum,), [12, 16]),
        ((poptorch.OutputMode.EveryN, 2), [2, 3, 6, 7]),
    ],
)
def test_output_modes_over_four_iterations_of_two_replicas(mode, expected):
    options = poptorch.Options().deviceIterations(4).replicationFactor(2)
    wrapped = poptorch.inferenceModel(Calls(lambda x: (x + 0, x.sum())), options.outputMode(*mode) if mode else options)
    rows, scalars = wrapped(torch.arange(8.0)[:, None])
    assert rows.tolist() == [[value] for value in expected]
    assert scalars.tolist() == expected


def test_the_batch_must_divide_among_iterations_and_replicas():
    wrapped = poptorch.inferenceModel(layers(1), poptorch.Options().deviceIterations(3).replicationFactor(2))
    with pytest.raises(AssertionError, match="8 rows.*3 x 2 x 1 = 6"):
        wrapped(torch.ones(8, 3))


@pytest.mark.parametrize("later", [(torch.ones(3), 2), (torch.ones(2).half(), 2), (torch.ones(2), 3), (torch.ones(2),)])
def test_later_inputs_must_be_like_the_first(later):
    wrapped = poptorch.inferenceModel(Calls(lambda x, factor=1: x * factor))
    wrapped(torch.ones(2), 2)
    with pytest.raises(poptorch.Error, match="mismatch for (x|factor)"):
        wrapped(*later)


def test_a_default_tensor_is_an_input():
    one = torch.ones(1)
    wrapped = poptorch.inferenceModel(Calls(lambda x, factor=one: x * factor))
    assert (wrapped(one * 2).item(), wrapped(one * 2, factor=one * 3).item()) == (2, 6)


def test_begin_block_hooks_in_place_and_lasts_until_the_next(sessions):
    model, x = layers(), torch.randn(4, 3)
    assert poptorch.BeginBlock(model[2], "second half", ipu_id=1) is model[2]
    assert list(model.state_dict()) == list(layers().state_dict())
    assert_close(poptorch.inferenceModel(model, poptorch.Options().deviceIterations(2))(x), model(x))
    assert places(sessions[0], "Tanh") == [(0, 0), (0, 0), (1, 1), (1, 1)]
    assert (sessions[0]["userOptions"].enablePipelining, sessions[0]["deviceInfo"].numIpus) == (True, 2)
    with pytest.raises(poptorch.Error, match="already been assigned"):
        poptorch.BeginBlock(model[2], ipu_id=0)
    poptorch.removeBlocks(model)
    assert_close(poptorch.inferenceModel(copy.deepcopy(model))(x), model(x))


def test_blocks_as_context_managers_and_decorators(sessions):
    @poptorch.BlockFunction("last", ipu_id=0)
    def last(x):
        return x.tanh()

    def function(x):
        with poptorch.Block("first", ipu_id=0):
            x = x.tanh()
        with poptorch.Block("middle", ipu_id=1):
            x = poptorch.recomputationCheckpoint(x.tanh())
        return last(x)

    options, x = poptorch.Options().deviceIterations(3), torch.randn(3, 2)
    options.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement))
    assert_close(poptorch.inferenceModel(Calls(function), options)(x), function(x))
    assert places(sessions[0], "Tanh") == [(0, 0), (1, 1), (2, 0)]


def test_a_strategy_can_group_and_place_named_blocks(sessions):
    model = layers(3)
    for layer, name in zip(model, "abc"):
        poptorch.BeginBlock(layer, name)
    strategy = poptorch.PipelinedExecution(["a", "b"], poptorch.Stage("c"))
    options = poptorch.Options().deviceIterations(2).setExecutionStrategy(strategy)
    poptorch.inferenceModel(model, options).compile(torch.ones(2, 3))
    assert places(sessions[0], "Tanh") == [(0, 0), (0, 0), (1, 1)]
    with pytest.raises(AssertionError, match="'a' needs an ipu_id"):
        poptorch.inferenceModel(model).compile(torch.ones(2, 3))


def test_an_op_after_a_block_has_ended_is_refused():
    def function(x):
        with poptorch.Block(ipu_id=0):
            x = x.tanh()
        return x.sin()

    with pytest.raises(poptorch.Error, match="No active Block for Sin"):
        poptorch.inferenceModel(Calls(function))(torch.ones(2))


def test_n_stages_need_n_iterations_unless_sharded():
    model, x = split(0, 1, 2, 3), torch.randn(3, 3)
    with pytest.raises(poptorch.Error, match=r"deviceIterations must be greater .*\(4\).* It is 3"):
        poptorch.inferenceModel(model, poptorch.Options().deviceIterations(3))(x)
    sharded = poptorch.Options().setExecutionStrategy(poptorch.ShardedExecution())
    assert_close(poptorch.inferenceModel(model, sharded)(x), model(x))


def test_inference_has_no_accumulation():
    options = poptorch.Options()
    options.Training.gradientAccumulation(2)
    with pytest.raises(poptorch.Error, match="gradientAccumulation to 1"):
        poptorch.inferenceModel(layers(), options)


def test_ipus_come_in_powers_of_two_up_to_64(monkeypatch):
    model, x = split(0, 1, 2), torch.randn(3, 3)

    def options():
        return poptorch.Options().deviceIterations(3)

    with pytest.raises(poptorch.Error, match="use of 3 IPUs.*minimum of 4"):
        poptorch.inferenceModel(model, options())(x)
    with pytest.raises(poptorch.Error, match="Too many IPUs.*128.*more than 64"):
        poptorch.inferenceModel(layers(1), poptorch.Options().replicationFactor(128))(torch.ones(128, 3))
    assert_close(poptorch.inferenceModel(model, options().autoRoundNumIPUs())(x), model(x))
    assert_close(poptorch.inferenceModel(model, options().useIpuModel(True))(x), model(x))
    monkeypatch.setenv("POPTORCH_IPU_MODEL", "1")
    assert_close(poptorch.inferenceModel(model, options())(x), model(x))
    assert poptorch.ipuHardwareIsAvailable(64) and not poptorch.ipuHardwareIsAvailable(128)


def test_an_offline_target_compiles_but_does_not_run():
    wrapped = poptorch.inferenceModel(split(0, 1, 2), poptorch.Options().deviceIterations(3).useOfflineIpuTarget())
    wrapped.compile(torch.ones(3, 3))
    assert wrapped.isCompiled() and not wrapped.isAttachedToDevice()
    with pytest.raises(AssertionError, match="offline"):
        wrapped(torch.ones(1, 3))


def test_host_weights_reach_the_device_only_when_copied():
    model, x = layers(1), torch.randn(2, 3)
    wrapped = poptorch.inferenceModel(model)
    before = wrapped(x)
    model[0][0].bias.data += 1
    assert_close(wrapped(x), before)
    wrapped.copyWeightsToDevice()
    assert_close(wrapped(x), model(x))
    wrapped.load_state_dict(layers(1).state_dict())
    assert_close(wrapped(x), before)
    wrapped.destroy()
    assert_close(wrapped(x[:1]), before[:1])


def test_a_buffer_changed_in_place_keeps_its_value_between_calls():
    class Counter(nn.Module):
        def __init__(self, in_place):
            super().__init__()
            self.in_place = in_place
            self.register_buffer("calls", torch.zeros(1, dtype=torch.int32))

        def forward(self, x):
            self.calls = self.calls.add_(1) if self.in_place else self.calls + 1
            return x * self.calls

    wrapped = poptorch.inferenceModel(Counter(True), poptorch.Options().deviceIterations(2))
    assert [wrapped(torch.ones(2)).tolist() for _ in range(2)] == [[1, 2], [3, 4]]
    wrapped.copyWeightsToHost()
    assert wrapped.calls.item() == 4
    with pytest.raises(poptorch.Error, match="Buffer calls is reassigned"):
        poptorch.inferenceModel(Counter(False))(torch.ones(2))


def test_a_seed_repeats_random_numbers():
    def draw(seed):
        return poptorch.inferenceModel(Calls(lambda x: torch.randn_like(x)), poptorch.Options().randomSeed(seed))(
            torch.ones(9)
        )

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))


def test_custom_op_gives_zeros_on_the_cpu_and_the_op_in_a_wrapped_model():
    def function(x):
        return poptorch.custom_op([x], "Scale", "ai.graphcore", 1, example_outputs=[x], attributes={"scale": 3.0})

    x = torch.ones(2)
    assert_close(function(x), [x * 0])
    assert_close(poptorch.inferenceModel(Calls(function))(x), [x * 3])
    with pytest.warns(UserWarning, match="torch cannot compute ai.graphcore.Scale"):
        bundle = ipu.compile(Calls(function), x)
    with ipu.Session(bundle, device="sim") as session:
        assert session.run({"x": x.numpy()})["output_0"].tolist() == [3, 3]
    unknown = Calls(lambda x: poptorch.custom_op([x], "Cube", "com.acme", 1, [x]))
    with pytest.raises(poptorch.Error, match="com.acme.Cube"):
        poptorch.inferenceModel(unknown)(x)


@pytest.mark.parametrize("value", [None, {}, "é", [1, 2.0], ["a", "é"], torch.ones(1)])
def test_custom_op_refuses_other_attributes(value):
    with pytest.raises(ValueError, match="'size'"):
        poptorch.custom_op([torch.ones(1)], "Op", "test", 1, [torch.ones(1)], {"size": value})


def test_options_freeze_once_used_and_clones_do_not():
    options = poptorch.Options()
    poptorch.inferenceModel(layers(1), options)
    for change in (options.deviceIterations, options.Training.gradientAccumulation, options.enableExecutableCaching):
        with pytest.raises(AttributeError, match="frozen"):
            change(2)
    assert (options.clone().deviceIterations(2).device_iterations, options.device_iterations) == (2, 1)


def test_options_that_only_tune_are_accepted(sessions, tmp_path, monkeypatch):
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", '{"deviceIterations": 2, "outputMode": "OutputMode.Final"}')
    options = poptorch.Options().setAvailableMemoryProportion({"IPU0": 0.2}).enableExecutableCaching(tmp_path)
    options.Precision.setPartialsType(torch.half)
    options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False))
    options._Popart.set("autoRecomputation", 1)
    model, x = layers(1), torch.randn(2, 3)
    assert_close(poptorch.inferenceModel(model, options)(x), model(x[1:]))
    given = sessions[0]["userOptions"]
    assert (given.partialsTypeMatMuls, given.autoRecomputation) == ("half", popart.RecomputationType.Standard)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("poptorch.CPU", lambda options: poptorch.CPU),
        ("Options.inputReplicaGrouping", lambda options: options.inputReplicaGrouping),
        ("cycleCount", lambda options: poptorch.inferenceModel(layers(1)).cycleCount),
        ("enableNonStableSoftmax", lambda options: options._Popart.set("enableNonStableSoftmax", True)),
        ("Options.input_cgt", lambda options: options.set(input_cgt=1)),
        ("Unknown pattern TidyGather", lambda options: options._Popart.setPatterns({"TidyGather": True})),
        ("poptorch_core._validateOptions", lambda options: poptorch.poptorch_core._validateOptions),
    ],
)
def test_what_is_lacking_or_would_change_results_names_itself(name, use):
    options = poptorch.Options()
    with pytest.raises(ipu.Error, match=name):
        use(options)
        poptorch.inferenceModel(layers(1), options)(torch.ones(1, 3))


def test_a_model_that_cannot_be_compiled_is_left_as_it_was():
    model = nn.Sequential(nn.Linear(3, 3), Calls(lambda x: x.nonzero()))
    weight = model[0].weight
    with pytest.raises(poptorch.Error, match="nonzero"):
        poptorch.inferenceModel(model)(torch.ones(1, 3))
    assert model[0].weight is weight and not poptorch.isRunningOnIpu()


@pytest.mark.parametrize(("drop_last", "sizes"), [(True, [48, 48]), (False, [48, 48, 4])])
def test_a_data_loader_gives_the_combined_batch(drop_last, sizes):
    options = poptorch.Options().deviceIterations(3).replicationFactor(2)
    options.Training.gradientAccumulation(4)
    data = list(range(100))
    plain = poptorch.DataLoader(options, data, batch_size=2, drop_last=drop_last, mode=poptorch.DataLoaderMode.Async)
    pairs = torch.utils.data.BatchSampler(data, 2, drop_last=False)
    for loader in (plain, poptorch.DataLoader(options, data, batch_sampler=pairs, drop_last=drop_last)):
        assert (loader.combinedBatchSize, len(loader)) == (48, len(sizes))
        assert [len(batch) for batch in loader] == sizes
        assert torch.cat(list(loader)).tolist() == data[: sum(sizes)]
    assert len(poptorch.DataLoader(options, data)) == 100 // 24
