import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import ipu
from ipu import builder as bF
from ipu.models.sign_detector import clip_batches, initial_weights, sign_logits, sign_loss


def test_loss_and_gradients_are_those_of_torchs_lstm_without_the_padding():
    rng, weights = np.random.default_rng(0), initial_weights(3, hidden=4)
    src, tgt = rng.random((3, 5, 3), np.float32) * 9, rng.integers(0, 2, (3, 5))
    present = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 0, 0], [0, 0, 0, 0, 0]], bool)
    with bF.Graph() as graph:
        flow = bF.MaskedTensor(bF.placeholder("float32", src.shape, "src"), present[..., None])
        loss = sign_loss(sign_logits(flow, weights), bF.constant(np.where(present, tgt, -1)))
        fetches = [loss, *bF.gradients(loss, [bF.Tensor(name) for name in weights])]
    with ipu.Session(graph, fetches, device="sim") as session:
        found = session.run({"src": np.where(present[..., None], src, np.nan)})

    theirs = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    parameters = {
        "weight_ih_l0": theirs["lstm/input"].T,
        "weight_hh_l0": theirs["lstm/recurrent"].T,
        "bias_ih_l0": theirs["lstm/bias"],
        "bias_hh_l0": torch.zeros(16),
    }
    rows = [torch.tensor(row[real]).log1p() / 3 for row, real in zip(src[:2], present)]
    states = torch.cat([torch.func.functional_call(torch.nn.LSTM(3, 4), parameters, row)[0] for row in rows])
    logits = states @ theirs["tags/weight"] + theirs["tags/bias"]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(tgt[present]))
    for ours, value in zip(found, [expected.detach(), *torch.autograd.grad(expected, list(theirs.values()))]):
        np.testing.assert_allclose(ours, value, atol=1e-6)


def test_clips_hold_each_frame_once():
    tags = np.split(np.arange(14), [9, 10])
    batches = list(clip_batches(({"src": part[:, None] * 2.0, "tgt": part} for part in tags), 2, 4))
    assert [batch.src.shape for batch in batches] == [(2, 4, 1)] * 3
    assert np.concatenate([batch.tgt[batch.present] for batch in batches]).tolist() == list(range(14))
    assert all(np.array_equal(batch.src[..., 0], batch.tgt * 2) for batch in batches)


@pytest.mark.slow
def test_the_example_learns_through_the_infeed_and_says_that_its_tags_are_synthetic():
    example = Path(__file__).parents[2] / "examples" / "sign_detector.py"
    command = [sys.executable, example, "--device", "sim"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    accuracy, baseline = map(float, re.findall(r"tags?: (\S+)", printed))
    assert "tags are synthetic" in printed
    assert baseline < 0.6 < 0.9 < accuracy
