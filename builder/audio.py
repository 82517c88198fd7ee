"""The speech front end of `ipu.data.log_mel`, as ops that run on the device."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipu.builder.graph import name_scope, op
from ipu.builder.ops.creation import zeros
from ipu.builder.ops.elementwise import cast, log, maximum, sqrt
from ipu.builder.ops.shapes import concat, pad, reshape, split
from ipu.builder.tensor import Tensor, as_tensor
from ipu.errors import ShapeError
from ipu.ir.dtypes import FLOAT32


@op
def log_mel(samples: Any) -> Tensor:
    """float32 [..., frames, 80] from [..., samples] of 16 kHz mono audio at int16 scale.

    Spectra at this scale overflow float16. In a float16 model, samples that are not int16 need
    `keep_float32=["*log_mel"]`.
    """
    signal = as_tensor(samples)
    if signal.ndim == 0 or signal.dtype not in ("int16", "int32", "float32"):
        raise ShapeError("needs int16, int32 or float32 samples along the last axis")
    with name_scope("log_mel"):
        return _front_end(signal)


def _front_end(signal: Tensor) -> Tensor:
    from ipu.data import mel  # It imports SciPy, which building other graphs does not need.

    count = mel.frame_count(signal.shape[-1])
    if count == 0:
        return zeros([*signal.shape[:-1], 0, mel.MEL_BINS])
    frames = _frames(mel.emphasise(cast(signal, FLOAT32)), count, len(mel.window()), mel.FRAME_STEP)

    # PopART has no FFT at opset 11, so the window and the DFT are one matrix, for the bins that a filter uses.
    filters = mel.mel_filters()
    bins = np.flatnonzero(filters.any(axis=1))
    angles = np.outer(np.arange(frames.shape[-1]), bins) * (2 * np.pi / mel.FFT_SIZE)
    basis = mel.window()[:, None] * np.hstack([np.cos(angles), np.sin(angles)])
    real, imaginary = split(frames @ basis.astype(np.float32), [len(bins)] * 2, axis=-1)
    # The tiny floor keeps the square root's gradient finite in silence.
    magnitudes = sqrt(real * real + imaginary * imaginary + 1e-12)
    return log(maximum(magnitudes @ filters[bins], 1.0))


def _frames(signal: Tensor, count: int, size: int, step: int) -> Tensor:
    """[..., count, size] from slices of whole steps, which cost an IPU far less than a gather."""
    spans = -(-size // step)
    length, batch = (count + spans - 1) * step, signal.shape[:-1]
    signal = signal[..., :length]
    signal = pad(signal, [(0, 0)] * len(batch) + [(0, length - signal.shape[-1])])
    steps = reshape(signal, [*batch, count + spans - 1, step])
    return concat([steps[..., first : first + count, :] for first in range(spans)], axis=-1)[..., :size]
