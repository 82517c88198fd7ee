"""Whisper's log-mel features, which differ at every step from those of `ipu.data.log_mel`."""

from __future__ import annotations

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, sparse

from ipu.data.mel import SAMPLE_RATE

FRAME, HOP = 400, 160
_BLOCK = 1000  # frames
_KNEE, _LOG_STEP = 15, np.log(6.4) / 27  # Slaney's mel scale is straight up to 15, which is 1 kHz


def log_mel(samples: np.ndarray, bins: int, least_frames: int) -> np.ndarray:
    """[bins, frames]. Silence is added to a recording of fewer frames."""
    padded = np.pad(np.pad(samples, (0, max(least_frames * HOP - len(samples), 0))), FRAME // 2, "reflect")
    frames = sliding_window_view(padded, FRAME)[::HOP][:-1]
    window, features = np.hanning(FRAME + 1)[:-1].astype(np.float32), np.empty((bins, len(frames)), np.float32)
    for start in range(0, len(frames), _BLOCK):
        power = np.abs(fft.rfft(frames[start : start + _BLOCK] * window)) ** 2
        features[:, start : start + _BLOCK] = np.log10(np.maximum(_filters(bins) @ power.T, 1e-10))
    np.maximum(features, features.max() - 8, out=features)
    features /= 4
    features += 1
    return features


@functools.lru_cache(maxsize=None)
def _filters(bins: int) -> sparse.csr_matrix:
    """Triangles of equal area that are straight in hertz."""
    mels = np.linspace(0, _KNEE + np.log(SAMPLE_RATE / 2000) / _LOG_STEP, bins + 2)
    corners = 1000 * np.where(mels < _KNEE, mels / _KNEE, np.exp((mels - _KNEE) * _LOG_STEP))
    hertz, edges = fft.rfftfreq(FRAME, 1 / SAMPLE_RATE), sliding_window_view(corners, 3)
    rows = [np.interp(hertz, edge, [0, 2 / (edge[2] - edge[0]), 0]) for edge in edges]
    return sparse.csr_matrix(np.array(rows, np.float32))
