import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.data import log_mel
from ipu.data.mel import mel_filters
from ipu.errors import DataError

NOISE = np.random.default_rng(0).integers(-3000, 3000, 50_000).astype(np.int16)


def test_features_match_lingvo(golden):
    arrays = np.load(golden / "log_mel/arrays.npz")
    np.testing.assert_allclose(mel_filters(), arrays["mel_matrix"], atol=1e-4)
    for case in json.loads((golden / "log_mel/cases.json").read_text())["cases"]:
        features, expected = log_mel(arrays[f"{case}/pcm"]), arrays[f"{case}/log_mel"][0, :, :, 0]
        assert (features.shape, features.dtype) == (expected.shape, np.float32)
        np.testing.assert_allclose(features, expected, atol=1e-2, err_msg=case)


@given(st.integers(0, 309))
def test_a_frame_depends_on_its_own_401_samples(frame):
    np.testing.assert_allclose(log_mel(NOISE[160 * frame :][:401]), log_mel(NOISE)[frame : frame + 1], atol=1e-4)


def test_silence_is_zero_and_nothing_has_no_frames():
    np.testing.assert_array_equal(log_mel(np.zeros(561, np.int16)), np.zeros((2, 80)))
    assert log_mel([]).shape == (0, 80)


@pytest.mark.parametrize("samples", [NOISE.astype(np.float32), NOISE.tolist(), NOISE[:, None]])
def test_other_spellings_of_the_same_samples(samples):
    np.testing.assert_array_equal(log_mel(samples), log_mel(NOISE))


@pytest.mark.parametrize(
    "samples, rate, message",
    [
        (NOISE, 8000, "8000 Hz"),
        (NOISE.reshape(-1, 2), 16000, "one channel"),
        (NOISE / 32768, 16000, "multiply .* by 32768"),
        (NOISE.astype(np.int32) << 16, 16000, "not int16's scale"),
        (NOISE * np.nan, 16000, "peak at nan"),
        (NOISE.astype(np.uint8), 16000, "dtype uint8"),
    ],
)
def test_audio_of_another_kind_is_refused(samples, rate, message):
    with pytest.raises(DataError, match=message):
        log_mel(samples, sample_rate=rate)


def on_the_device(samples):
    with bF.Graph() as graph:
        features = bF.log_mel(bF.placeholder(samples.dtype, samples.shape, "samples"))
    with ipu.Session(graph, {"features": features}, device="sim") as session:
        return session.run({"samples": samples}).features


def test_the_device_matches_lingvo(golden):
    arrays = np.load(golden / "log_mel/arrays.npz")
    for case in json.loads((golden / "log_mel/cases.json").read_text())["cases"]:
        if (expected := arrays[f"{case}/log_mel"][0, :, :, 0]).size:
            np.testing.assert_allclose(on_the_device(arrays[f"{case}/pcm"]), expected, atol=1e-2, err_msg=case)


@pytest.mark.parametrize("length, dtype", [(401, "int32"), (481, "float32"), (560, "int16"), (1000, "int16")])
def test_the_device_matches_the_host_on_a_batch(length, dtype):
    batch = NOISE[: 3 * length].reshape(3, length).astype(dtype)
    np.testing.assert_allclose(on_the_device(batch), [log_mel(row) for row in batch], atol=1e-3)


def test_the_device_gives_no_frames_for_a_short_clip_and_refuses_float16():
    with bF.Graph():
        assert bF.log_mel(bF.placeholder("int16", [2, 400])).shape == (2, 0, 80)
        with pytest.raises(ipu.Error, match="log_mel.*float32 samples"):
            bF.log_mel(bF.placeholder("float16", [2, 800]))


def test_the_front_end_stays_float32_in_a_float16_model():
    with bF.Graph() as graph:
        features = bF.log_mel(bF.placeholder("int16", [2000], "samples"))
    bundle = ipu.compile(graph, {"features": features}, precision="float16")
    with ipu.Session(bundle, device="sim") as session:
        np.testing.assert_allclose(session.run({"samples": NOISE[:2000]}).features, log_mel(NOISE[:2000]), atol=1e-3)
