import json

import numpy as np
import pytest
from huggingface_hub.errors import RevisionNotFoundError
from safetensors.numpy import save_file

import ipu
from ipu.jobs import detector, scoring
from ipu.weights import load_weights


class Missing(RevisionNotFoundError):
    def __init__(self):  # its own arguments differ between releases
        pass


@pytest.fixture
def asked(tmp_path, monkeypatch):
    """A hub whose `main` moves on after each download. A file says which commit it is from."""
    asked = []

    def download(name, filename, revision="main"):
        commits = {"main": f"c{len(asked) + 2}", "v1.0": "c1", "refs/pr/1": "c0"}
        commit = revision if revision[0] == "c" else commits.get(revision)
        if commit is None:
            raise Missing
        asked.append((filename, commit))
        path = tmp_path / "models--owner--model/snapshots" / commit / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        if filename.endswith(".json"):
            path.write_text(json.dumps({"model_type": "detr"}))
        else:
            save_file({"commit": np.int32([commit[1:]])}, path)
        return str(path)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return asked


def test_a_revision_in_the_name_or_beside_it(asked):
    assert load_weights("owner/model")["commit"] == 2
    assert load_weights("owner/model@v1.0")["commit"] == load_weights("owner/model", revision="v1.0")["commit"] == 1
    assert load_weights("owner/model@refs/pr/1")["commit"] == 0
    asked.clear()
    assert load_weights("owner/model@c1", revision="c1")["commit"] == 1 and not asked


@pytest.mark.parametrize("revision, commit", [(None, "c2"), ("v1.0", "c1")])
@pytest.mark.parametrize("job, files", [(detector.Detector, 2), (scoring.LanguageModel, 3)])
def test_all_of_a_models_files_come_from_one_commit(asked, monkeypatch, job, files, revision, commit):
    def stop(*arguments):
        raise EOFError

    monkeypatch.setattr(detector, "Detr", stop)
    monkeypatch.setattr(scoring, "open_weights", lambda source: stop(load_weights(source)))
    monkeypatch.setattr(scoring, "decoder_config", lambda *arguments: None)
    monkeypatch.setattr(scoring, "_edges", lambda *arguments: (0, 0))
    monkeypatch.setattr(scoring.Published, "tokenizer", lambda files, specials: files.path("tokenizer.json"))
    with pytest.raises(EOFError):
        job("owner/model", revision=revision)
    assert [found for _, found in asked] == [commit] * files


@pytest.mark.parametrize(
    "name, revision, message",
    [
        ("owner/model@v9", None, "owner/model has no revision 'v9'"),
        ("owner/model@", None, "no revision after its @"),
        ("owner/model@v1.0", "main", "names another"),
        (".", "main", "only a name on the model hub has revisions"),
    ],
)
def test_refusals(asked, name, revision, message):
    with pytest.raises(ipu.Error, match=message):
        load_weights(name, revision=revision)


def test_a_folder_may_have_an_at_in_its_name(tmp_path):
    (tmp_path / "run@3").mkdir()
    save_file({"w": np.ones(1)}, tmp_path / "run@3/model.safetensors")
    assert list(load_weights(tmp_path / "run@3")) == ["w"]
