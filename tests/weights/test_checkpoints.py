import argparse
import collections
import datetime
import enum
import json
import os
import pathlib

import numpy as np
import pytest
from safetensors.numpy import save_file

import ipu
from ipu.weights import load_weights
from support.arrays import assert_identical

torch = pytest.importorskip("torch")
STATE = {
    "body.0.weight": torch.arange(6.0).reshape(2, 3),
    "body.1.bias": torch.ones(2).bfloat16(),
    "gain": torch.ones(()),
}
OTHER = {name: value + 1 for name, value in STATE.items()}


class Mode(enum.Enum):
    FIT = 1


class Settings(dict):
    pass


class History(list):
    pass


def optimizer_state():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer = torch.optim.Adam([weight])
    weight.sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def prefixed(prefix, state=STATE):
    return {prefix + name: value for name, value in state.items()}


def lightning():
    settings = Settings(
        path=pathlib.Path("data"), mode=Mode.FIT, day=datetime.date(2020, 1, 1), kinds={1}, act=torch.relu
    )
    return {
        "state_dict": STATE,
        "optimizer_states": [optimizer_state()],
        "callbacks": {"ModelCheckpoint": {"best": torch.tensor(0.5)}, Mode: History([np.float64(1), np.ones(3)])},
        "hyper_parameters": settings,
        "counts": collections.defaultdict(list, a=[torch.float16, torch.device("cpu"), torch.Size([1])]),
        "criterion": torch.nn.Linear(2, 2),
        "phases": torch.ones(2, dtype=torch.complex64),
    }


def assert_holds(weights, state):
    assert list(weights) == list(state)
    for name, value in state.items():
        assert_identical(weights[name], value.float().numpy())


@pytest.fixture(params=[True, False], ids=["zip", "stream"])
def saved(request, tmp_path):
    def save(value):
        torch.save(value, tmp_path / "last.ckpt", _use_new_zipfile_serialization=request.param)
        return tmp_path / "last.ckpt"

    return save


@pytest.mark.parametrize(
    "make",
    [
        lambda: prefixed("module._orig_mod."),
        lambda: {"model_state_dict": prefixed("_orig_mod.module."), "optimizer_state_dict": optimizer_state()},
        lambda: {"model_ema": OTHER, "model": STATE, "args": argparse.Namespace(lr=0.1, weights=torch.ones(2))},
        lambda: {
            "ema": OTHER,
            "net": STATE,
            "opt": optimizer_state(),
            "best": torch.tensor(0.5),
            "rng": {"a": torch.ones(1)},
        },
        lambda: {"model": "resnet", "state_dict": STATE},
        lambda: {"model": {"state_dict": STATE}},
        lambda: {"ema": {"module": STATE, "updates": 3}},
        lambda: {**STATE, "epoch": 3, "args": argparse.Namespace(), "body._extra_state": {"scale": torch.ones(1)}},
        lambda: [STATE, {"epoch": 3, "best": torch.tensor(0.5)}],
        lambda: (optimizer_state(), {"model": STATE}, 3),
        lambda: {"model": collections.defaultdict(list, STATE)},
        lambda: {"net": STATE, "statistics": {"mean": torch.ones(3), "count": 3}},
        lightning,
    ],
)
def test_the_model_is_found(saved, make):
    assert_holds(load_weights(saved(make())), STATE)


def test_the_names_are_those_of_the_module_without_its_wrappers(saved):
    def network(wrap):
        torch.manual_seed(0)
        gated = torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2), "gate": torch.nn.Linear(2, 1)})
        return wrap(torch.nn.Sequential(wrap(torch.nn.Linear(3, 2)), gated))

    wrapped = network(lambda layer: torch.nn.DataParallel(torch.nn.ModuleDict({"_orig_mod": layer}))).state_dict()
    weights = load_weights(saved(wrapped))
    assert_holds(weights, network(lambda layer: layer).state_dict())
    for name, value in wrapped.items():
        np.testing.assert_array_equal(weights[name], value)


def test_a_tensor_with_attributes(saved):
    state = {"a": torch.ones(2), "b": torch.nn.Parameter(torch.zeros(2), requires_grad=False)}
    state["a"].note = state["b"].note = "kept"
    assert_holds(load_weights(saved(state)), state)


def test_names_without_dots_beside_other_entries(saved):
    state = {"w": torch.ones(2, 3), "b": torch.zeros(())}
    assert_holds(load_weights(saved({**state, "epoch": 3, "args": argparse.Namespace()})), state)


def test_a_key_chooses_from_a_list(saved):
    with pytest.raises(ipu.Error, match="several state dicts: '0', '1'"):
        load_weights(saved([STATE, OTHER]))
    assert_holds(load_weights(saved([STATE, OTHER]), key="1"), OTHER)


def test_a_key_chooses(saved):
    path = saved({"nets": {"actor": STATE, "critic": OTHER}, "ema": OTHER})
    with pytest.raises(ipu.Error, match="last.ckpt.*several state dicts: 'nets/actor', 'nets/critic'.*key="):
        load_weights(path)
    assert_holds(load_weights(path, key="nets/actor"), STATE)
    assert_holds(load_weights(path, key="ema"), OTHER)
    with pytest.raises(ipu.Error, match="no entry 'net', only 'nets', 'ema'"):
        load_weights(path, key="net")


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: {"model": torch.nn.Linear(2, 2), "loss": torch.ones(())}, "'model' refers to torch.nn.modules.linear"),
        (lambda: {"net": torch.nn.Linear(2, 2), "mean": torch.ones(3)}, "other than a state dict"),
        (lambda: [torch.ones(2), torch.ones(3)], "other than a state dict"),
        (lambda: {"optimizer": optimizer_state(), "loss": torch.ones(())}, "other than a state dict"),
        (
            lambda: {**STATE, "fc.weight": torch.eye(2).to_sparse()},
            "'fc.weight' refers to torch._utils._rebuild_sparse",
        ),
        (lambda: {**STATE, **prefixed("_orig_mod.")}, "both 'body.0.weight' and '_orig_mod.body.0.weight'"),
    ],
)
def test_refusals(saved, make, message):
    with pytest.raises(ipu.Error, match=f"last.ckpt.*{message}"):
        load_weights(saved(make()))


def test_what_lies_beside_the_weights_is_not_run(saved, tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert_holds(load_weights(saved({"model": STATE, "args": Folder()})), STATE)
    assert not (tmp_path / "made").exists()


def test_safetensors_and_shards_lose_the_prefixes_too(tmp_path):
    arrays = {name: value.float().numpy() for name, value in prefixed("module._orig_mod.").items()}
    shards = {name: f"{index}.safetensors" for index, name in enumerate(arrays)}
    for name, shard in shards.items():
        save_file({name: arrays[name]}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_holds(load_weights(tmp_path), STATE)
    assert list(load_weights(tmp_path / "0.safetensors")) == ["body.0.weight"]
