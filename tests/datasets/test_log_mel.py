import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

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
