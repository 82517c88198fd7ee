"""Log-mel features, as Lingvo's speech front end computes them."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import fft, sparse

from ipu.errors import DataError

SAMPLE_RATE = 16_000
FRAME_SIZE = 401  # 25 ms, and one more sample that pre-emphasis uses up.
FRAME_STEP = 160
FFT_SIZE = 1024
MEL_BINS = 80
_BAND_HERTZ = (125.0, 7600.0)
_PREEMPHASIS = 0.97
_BLOCK_FRAMES = 128  # A block's spectra stay in the CPU's cache, and long recordings need no more memory.


def log_mel(samples: ArrayLike, *, sample_rate: int = SAMPLE_RATE) -> np.ndarray:
    """float32 [frames, 80] from 16 kHz mono samples at int16 scale: a frame of 25 ms every 10 ms.

    This is Lingvo's front end. Another rate, stereo and floats in [-1, 1] are refused. Fewer than 401 samples give no
    frames.
    """
    signal = _checked(np.asarray(samples), sample_rate)
    features = np.empty((frame_count(len(signal)), MEL_BINS), np.float32)
    for start in range(0, len(features), _BLOCK_FRAMES):
        block = signal[start * FRAME_STEP :][: (_BLOCK_FRAMES - 1) * FRAME_STEP + FRAME_SIZE]
        frames = sliding_window_view(emphasise(block.astype(np.float64)), FRAME_SIZE - 1)[::FRAME_STEP]
        magnitudes = np.abs(fft.rfft((frames * window()).astype(np.float32), FFT_SIZE))
        features[start : start + _BLOCK_FRAMES] = (_sparse_filters() @ magnitudes.T).T
    return np.log(np.maximum(features, 1, out=features), out=features)


def frame_count(samples: int) -> int:
    return max(0, 1 + (samples - FRAME_SIZE) // FRAME_STEP)


def emphasise(signal: Any) -> Any:
    """Pre-emphasis of an array or a bF tensor, which loses one sample."""
    return signal[..., 1:] - _PREEMPHASIS * signal[..., :-1]


@lru_cache(maxsize=None)
def window() -> np.ndarray:
    """The periodic Hann window."""
    return np.hanning(FRAME_SIZE)[:-1]


def mel_filters() -> np.ndarray:
    """[513, 80]: triangles that are straight, and evenly spaced, on the mel scale."""
    low, high = _mel(np.array(_BAND_HERTZ))
    corners, spacing = np.linspace(low, high, MEL_BINS + 2, retstep=True)
    bins = _mel(np.linspace(0, SAMPLE_RATE / 2, FFT_SIZE // 2 + 1))
    return np.maximum(0, 1 - np.abs(bins[:, None] - corners[1:-1]) / spacing).astype(np.float32)


@lru_cache(maxsize=None)
def _sparse_filters() -> sparse.csr_matrix:
    # A bin feeds two filters at most; and BLAS would start a thread a core in every instance.
    return sparse.csr_matrix(mel_filters().T)


def _mel(hertz: np.ndarray) -> np.ndarray:
    return 1127 * np.log1p(hertz / 700)


def _checked(signal: np.ndarray, sample_rate: int) -> np.ndarray:
    if sample_rate != SAMPLE_RATE:
        raise DataError(f"log_mel: the sample rate is {sample_rate} Hz. Resample to {SAMPLE_RATE} Hz.")
    if signal.ndim != 1 and signal.shape[1:] != (1,):
        raise DataError(f"log_mel: the samples have shape {signal.shape}; expected one channel, as [samples].")
    if signal.dtype.kind not in "if":
        raise DataError(f"log_mel: the samples have dtype {signal.dtype}; expected int16.")
    if signal.dtype != np.int16 and signal.size:
        peak = max(float(signal.max()), -float(signal.min()))
        if not peak <= 32768 or (peak <= 1 and (signal % 1).any()):
            raise DataError(
                f"log_mel: the samples peak at {peak:g}, which is not int16's scale. "
                "Read the audio as int16, or multiply values in [-1, 1] by 32768."
            )
    return signal.reshape(-1)
