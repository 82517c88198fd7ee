"""Reading a recording of any rate and number of channels as 16 kHz mono."""

from __future__ import annotations

import io
import math
from contextlib import contextmanager, suppress
from typing import IO, Any, Iterable, Iterator

import numpy as np

from ipu.data.mel import SAMPLE_RATE
from ipu.errors import DataError, import_extra

MAX_HOURS, MAX_RATE, MIN_RATE = 24, 768_000, 1000
_BLOCK = 2**21  # samples, over all channels
_UNKNOWN = 2**63 - 1  # the number of samples, to libsndfile, of a file that was written to a pipe
_UNRECOGNISED = 1  # its code for an error
_OLD_TAG = 128  # bytes, of ID3 version 1
_HEADER = 2**12  # bytes that a file without samples may have


class _NotAudio(DataError):
    pass


class _Tail:
    """A file from `start` on."""

    def __init__(self, file: IO[bytes], start: int) -> None:
        self._file, self._start, self.read = file, start, file.read
        file.seek(start)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        self._file.seek(offset + self._start * (whence == io.SEEK_SET), whence)

    def tell(self) -> int:
        return self._file.tell() - self._start


@contextmanager
def opened(file: IO[bytes] | _Tail) -> Iterator[Any]:
    """A soundfile.SoundFile. What goes wrong with it is a DataError that goes on from the recording's name."""
    soundfile = import_extra("soundfile", "audio")

    class Onward(soundfile.SoundFile):  # type: ignore[name-defined]
        def seekable(self) -> bool:
            return False  # or it would seek after each read, at which Opus loses samples

    try:
        with Onward(file) as sound:
            yield sound
    except soundfile.SoundFileError as error:
        if getattr(error, "code", None) == _UNRECOGNISED:
            raise _NotAudio(
                "its audio is damaged, or in a format that is not read, such as M4A or WebM. Convert it to WAV, FLAC, "
                "Ogg or MP3, for example with ffmpeg."
            ) from None
        raise DataError(f"its audio is damaged: {getattr(error, 'error_string', error)}") from None


def read_recording(file: IO[bytes], max_hours: float = MAX_HOURS) -> np.ndarray:
    """float32 from -1 to 1. The channels are averaged."""
    blocks, count = [np.zeros(0, np.float32)], 0
    for block in _blocks(file, max_hours):
        blocks.append(block)
        if (count := count + len(block)) > max_hours * 3600 * SAMPLE_RATE + 1:
            raise DataError(f"it lasts over {max_hours:g} hours. Split it.")
    if not count and (size := file.seek(0, io.SEEK_END)) > _HEADER:
        raise DataError(f"its header gives no samples, though it has {size:,} bytes. Re-encode it.")
    return np.concatenate(blocks)


def _blocks(file: IO[bytes], max_hours: float) -> Iterator[np.ndarray]:
    """libsndfile stops where an MP3's first frame says, which is early in joined files and at some variable rates."""
    with opened(file) as sound:
        yield from _part(sound, max_hours)
        goes_on = sound.format == "MP3"
    start = file.tell()
    with suppress(_NotAudio):  # such as a tag
        while goes_on:
            start += _OLD_TAG * (file.read(3) == b"TAG")
            if file.seek(0, io.SEEK_END) - start <= _HEADER:
                return
            with opened(_Tail(file, start)) as sound:
                yield from _part(sound, max_hours)
            goes_on, start = file.tell() > start, file.tell()


def _part(sound: Any, max_hours: float) -> Iterator[np.ndarray]:
    if not MIN_RATE <= sound.samplerate <= MAX_RATE:
        raise DataError(f"its sample rate is {sound.samplerate:,} Hz, outside {MIN_RATE:,} to {MAX_RATE:,}.")
    # An MP3's header may only estimate the length. An Ogg without one is a chain, of which the first would be read.
    is_exact = sound.format != "MP3" and (sound.format, sound.frames) != ("FLAC", _UNKNOWN)
    if is_exact and sound.frames > max_hours * 3600 * sound.samplerate:
        raise DataError(f"its header gives no length, or over {max_hours:g} hours. Split or re-encode it.")
    return _resampled(_mono(sound, is_exact), sound.samplerate)


def _mono(sound: Any, is_exact: bool) -> Iterator[np.ndarray]:
    count, most = 0, _BLOCK // sound.channels
    while len(block := sound.read(min(most, sound.frames - count), "float32", always_2d=True)):
        count += len(block)
        yield block.mean(1)
    if count < sound.frames and is_exact:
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
