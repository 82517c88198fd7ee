import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file

import ipu
from ipu.models.faster_rcnn.weights import detector_weights
from ipu.models.resnet import stage_depths
from ipu.weights.hub import fetch
from ipu.weights.loading import Weights, load_weights


def test_a_folder_and_a_file_give_the_same(tmp_path):
    save_file({"w": np.float32([1, 2])}, tmp_path / "model.safetensors")
    for source in (tmp_path, str(tmp_path / "model.safetensors")):
        assert load_weights(source)["w"].tolist() == [1, 2]
    with pytest.raises(ipu.Error, match=f"no tensor 'v' in {tmp_path}"):
        load_weights(tmp_path)["v"]
    with pytest.raises(ipu.Error, match=f"layer1.0.conv1.weight' in {tmp_path}. A ResNet needs"):
        stage_depths(load_weights(tmp_path))


def test_a_file_in_the_hubs_cache_is_used_without_a_download(tmp_path, monkeypatch):
    model = tmp_path / "models--owner--model"
    for name, text in {"refs/main": "abc", "snapshots/abc/config.json": "{}"}.items():
        (model / name).parent.mkdir(parents=True)
        (model / name).write_text(text)

    def unreachable(name, filename):
        raise ConnectionError("no route\nand many more lines")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    assert fetch("owner/model", "config.json") == model / "snapshots/abc/config.json"
    with pytest.raises(ipu.Error, match=r"its other.json could not be downloaded from the model hub \(no route\)"):
        fetch("owner/model", "other.json")


@pytest.mark.parametrize(
    "name, message", [("", "has no model.safetensors"), ("a.pth", "There is no file"), ("a/b", "neither a folder nor")]
)
def test_what_is_missing_is_named(tmp_path, name, message):
    with pytest.raises(ipu.Error, match=message):
        load_weights(tmp_path / name)


@pytest.mark.parametrize("cut", [0, 5, 20, -1])
def test_a_truncated_file(tmp_path, cut):
    path = tmp_path / "w.safetensors"
    save_file({"w": np.ones(9)}, path)
    path.write_bytes(path.read_bytes()[:cut])
    with pytest.raises(ipu.Error, match="w.safetensors"):
        load_weights(path)


def test_a_pickle_runs_nothing(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "w.pth").write_bytes(pickle.dumps(Touch()))
    with pytest.raises(ipu.Error, match="io.open, and only plain tensors"):
        load_weights(tmp_path / "w.pth")
    assert not (tmp_path / "touched").exists()


def test_a_layer_that_would_be_left_out_is_refused():
    with pytest.raises(ipu.Error, match="'rpn.head.conv.1.0.weight'.*_v2"):
        detector_weights(Weights({"rpn.head.conv.1.0.weight": np.ones(1)}))
