"""Reading a recording of any rate and number of channels as 16 kHz mono."""

from __future__ import annotations

import math
from contextlib import contextmanager
from typing import IO, Any, Iterable, Iterator

import numpy as np

from ipu.data.mel import SAMPLE_RATE
from ipu.errors import DataError, import_extra

MAX_HOURS, MAX_RATE, MIN_RATE = 24, 768_000, 1000
_BLOCK = 2**21  # samples, over all channels


@contextmanager
def opened(file: IO[bytes]) -> Iterator[Any]:
    """A soundfile.SoundFile. What goes wrong with it is a DataError that goes on from the recording's name."""
    soundfile = import_extra("soundfile", "audio")
    try:
        with soundfile.SoundFile(file) as sound:
            yield sound
    except soundfile.SoundFileError as error:
        raise DataError(f"its audio is damaged: {getattr(error, 'error_string', error)}") from None


def read_recording(file: IO[bytes], max_hours: float = MAX_HOURS) -> np.ndarray:
    """float32 from -1 to 1. The channels are averaged."""
    with opened(file) as sound:
        if not MIN_RATE <= sound.samplerate <= MAX_RATE:
            raise DataError(f"its sample rate is {sound.samplerate:,} Hz, outside {MIN_RATE:,} to {MAX_RATE:,}.")
        if sound.frames > max_hours * 3600 * sound.samplerate:
            raise DataError(f"its header gives no length, or over {max_hours:g} hours. Split or re-encode it.")
        return np.concatenate([np.zeros(0, np.float32), *_resampled(_mono(sound), sound.samplerate)])


def _mono(sound: Any) -> Iterator[np.ndarray]:
    count = 0
    while len(block := sound.read(_BLOCK // sound.channels, "float32", always_2d=True)):
        count += len(block)
        yield block.mean(1)
    if count < sound.frames and sound.format != "MP3":  # whose header may only estimate it
        raise DataError(f"its audio is damaged: it ends after {count} of {sound.frames} samples.")


def _resampled(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    """The same as resampling all at once, since each part is cut at a whole period and has the filter's reach."""
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    from scipy.signal import resample_poly

    up, down = (each // math.gcd(rate, SAMPLE_RATE) for each in (SAMPLE_RATE, rate))
    reach = down * math.ceil(10 * max(up, down) / (up * down) + 1)
    held = np.zeros(reach, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        if (ready := (len(held) - 2 * reach) // down * down) > 0:
            yield resample_poly(held, up, down)[reach * up // down :][: ready * up // down].astype(np.float32)
            held = held[ready:]
    yield resample_poly(held, up, down)[reach * up // down :].astype(np.float32)
