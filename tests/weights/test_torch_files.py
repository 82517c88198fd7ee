import pytest

import ipu
from ipu.weights import load_weights
from support.arrays import assert_identical

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize("zipped", [True, False])


def save(value, path, zipped):
    torch.save(value, path, _use_new_zipfile_serialization=zipped)
    return path


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"model": state, "epoch": 3}])
def test_views_dtypes_and_parameters(tmp_path, zipped, wrap):
    base = torch.arange(24.0).reshape(4, 6)
    state = torch.nn.BatchNorm1d(2).state_dict()
    state.update(base=base, view=base.T[1::2, 2:], half=base.half(), mask=base > 3, empty=base[:0])
    state["parameter"] = torch.nn.Parameter(base.double())
    weights = load_weights(save(wrap(state), tmp_path / "w.pth", zipped))
    assert list(weights) == list(state)
    for name, value in state.items():
        assert_identical(weights[name], value.detach().numpy())


def test_bfloat16_and_its_views_become_float32(tmp_path, zipped):
    base = torch.linspace(-3e20, 7, 24).bfloat16().reshape(4, 6)
    state = {"base": base, "view": base.T[1::2, 2:], "scalar": base[1, 1].clone(), "after": torch.ones(3)}
    weights = load_weights(save(state, tmp_path / "w.pth", zipped))
    for name, value in state.items():
        assert_identical(weights[name], value.float().numpy())


@pytest.mark.parametrize(
    "value, message",
    [
        (torch.nn.Linear(2, 2), "torch.nn.modules.linear.Linear"),
        ({"w": torch.ones(2, dtype=torch.complex64)}, "ComplexFloat"),
        ({"epoch": 3}, "other than a state dict"),
    ],
)
def test_refusals(tmp_path, zipped, value, message):
    with pytest.raises(ipu.Error, match=f"w.pth.*{message}"):
        load_weights(save(value, tmp_path / "w.pth", zipped))


def test_a_file_cut_anywhere_is_refused(tmp_path, zipped):
    path = save({"w": torch.ones(300)}, tmp_path / "w.pth", zipped)
    content = path.read_bytes()
    for end in range(len(content) - 1, 0, -37):
        path.write_bytes(content[:end])
        with pytest.raises(ipu.Error, match="w.pth"):
            load_weights(path)
