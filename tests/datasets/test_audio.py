"""Recordings as encoders write them."""

import io

import numpy as np
import pytest
from scipy.signal import resample_poly

soundfile = pytest.importorskip("soundfile")

from ipu.data import audio
from ipu.errors import DataError

NOISE = np.random.default_rng(0).normal(0, 0.1, 48000).astype(np.float32)


def encoded(samples, rate, kind, subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def read(content, **options):
    return audio.read_recording(io.BytesIO(content), **options)


@pytest.mark.parametrize(
    "form", [(44100, "WAV"), (8000, "FLAC"), (48000, "WAV"), (16000, "FLAC"), (48000, "OGG", "OPUS")], ids=str
)
def test_any_rate_is_resampled_as_if_at_once(form, monkeypatch):
    monkeypatch.setattr(audio, "_BLOCK", 3000)
    content = encoded(np.stack([NOISE, NOISE[::-1]], 1)[:42345], *form)
    expected = resample_poly(soundfile.read(io.BytesIO(content))[0].mean(1), 16000, form[0])
    np.testing.assert_allclose(read(content), expected, atol=1e-6)


@pytest.mark.parametrize("tag", [b"", b"TAG" + bytes(125)], ids=["bare", "tagged"])
def test_joined_mp3_files_are_read_to_the_end(tag):
    parts = [encoded(NOISE, rate, "MP3") for rate in (16000, 44100, 16000)]
    joined = tag.join(parts) + b"APETAGEX" + bytes(9000)
    np.testing.assert_array_equal(read(joined), np.concatenate(list(map(read, parts))))
    with pytest.raises(DataError, match="over 0.001 hours"):
        read(joined, max_hours=0.001)


def test_an_mp3_of_variable_rate_without_its_length():
    content = encoded(np.concatenate([NOISE[:8000], np.zeros(20 * 16000), NOISE]), 16000, "MP3")
    content = content[content.index(content[:2], content.index(b"LAME")) :]  # from the second frame on
    assert soundfile.info(io.BytesIO(content)).duration < 20
    assert len(read(content)) / 16000 == pytest.approx(23.5, abs=0.5)


def test_headers_that_were_never_finished():
    flac, wave = (bytearray(encoded(NOISE, 16000, kind)) for kind in ("FLAC", "WAV"))
    flac[22:26] = wave[40:44] = bytes(4)
    np.testing.assert_allclose(read(flac), NOISE, atol=1e-4)
    with pytest.raises(DataError, match="gives no samples, though it has 96,044 bytes"):
        read(wave)
    assert not len(read(encoded(NOISE[:0], 16000, "WAV")))


def test_another_format_is_not_just_called_damaged():
    with pytest.raises(DataError, match="M4A.*Convert it"):
        read(b"\0\0\0\x1cftypM4A " + bytes(999))
