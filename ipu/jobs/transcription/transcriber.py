"""Transcriber: recordings in, transcripts out."""

from __future__ import annotations

import io
import os
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Callable, Generator, Iterable, Iterator

import numpy as np

from ipu.compiler import Plan
from ipu.data.audio import MAX_HOURS, read_recording
from ipu.errors import DataError, Error
from ipu.files import PathLike
from ipu.ir.dtypes import Info
from ipu.jobs.published import GENERATION
from ipu.jobs.transcription.listening import Asked, Listener, Need
from ipu.jobs.transcription.program import compile_transcriber
from ipu.jobs.transcription.rules import Found
from ipu.jobs.transcription.transcript import Transcript
from ipu.models.whisper.languages import language_code
from ipu.models.whisper.network import ENTRIES
from ipu.runtime import Device, Session

DEFAULT_MODEL = "openai/whisper-tiny"
_LOUDEST = 16  # times full scale


@dataclass
class _Slot:
    number: int  # of its recording
    listener: Generator[Need, Any, Transcript]
    abandoned: Callable[[int], bool]
    token: int = 0
    position: int = 0
    found: Found | None = None


class Transcriber:
    """Whisper on a device. It decodes greedily, and each window of 30 s without the text of the one before.

    Args:
        model: a name on the model hub, a folder of such files, or a folder that `save` wrote.
        batch: how many recordings it works on at once; 1 by default.
        ipus, tensor_parallel, precision, device, chip, revision: as for `ipu.Generator`.
        max_hours: a longer recording is refused.
    """

    def __init__(
        self,
        model: PathLike = DEFAULT_MODEL,
        *,
        batch: int | None = None,
        ipus: int | str | None = "auto",
        tensor_parallel: int | None = None,
        precision: str | None = None,
        device: str | Device = "auto",
        chip: str | None = None,
        revision: str | None = None,
        max_hours: float = MAX_HOURS,
    ) -> None:
        layout: Any = {"batch": batch, "tensor_parallel": tensor_parallel, "precision": precision}
        self._program = program = compile_transcriber(model, **layout, revision=revision, ipus=ipus, chip=chip)
        self._files, self._sizes, self._tokens, (self.batch, *_), self.bundle = program
        self.name, self._max_hours, self._lock = self._files.name, max_hours, threading.Lock()
        self._user: threading.Thread | None = None
        self._tokenizer = self._files.tokenizer(specials=True)
        self.session = Session(self.bundle, subgraph=ENTRIES, device=device)

    @property
    def plan(self) -> Plan:
        """The stages, with their estimated time and memory."""
        return self._program.plan

    @property
    def languages(self) -> list[str]:
        return sorted(self._tokens.languages) or ["en"]

    def save(self, folder: PathLike) -> None:
        """Write the bundle and, beside it, the tokeniser and the settings."""
        self._program.save(folder)

    def transcribe(self, audio: Any, **options: Any) -> Transcript:
        """One recording, with the options of `transcribe_all`."""
        (transcript,) = self.transcribe_all([audio], **options)
        return transcript

    def transcribe_all(
        self,
        recordings: Iterable[Any],
        *,
        language: str | None = None,
        translate: bool = False,
        timestamps: bool = True,
        abandoned: Callable[[int], bool] = lambda number: False,
    ) -> Iterator[Transcript]:
        """Yield a transcript for each, in order. Another thread's call waits until this one has ended.

        Args:
            recordings: each a path, a binary file, or an array of 16 kHz mono samples: int16, or floats from -1 to 1.
            language: a code such as "de", or an English name. By default the one that the model was tuned for, or
                else that of the first window with speech.
            translate: write English, whatever is spoken. A model that was tuned for that always does.
            timestamps: without them, a segment is a whole window, and a word may be cut where two meet.
            abandoned: whether the recording of that number is no longer wanted. It then ends, with no text.
        """
        usual, task = self._tokens.usual
        code = usual if language is None else language_code(str(language))
        if code is not None and code not in self.languages:
            raise DataError(f"{self.name} does not know the language {language!r}. It has {', '.join(self.languages)}.")
        asked = Asked(code, "translate" if translate else task, timestamps)
        if self._tokens.languages and asked.task not in self._tokens.task_to_id:
            raise DataError(f"{self._files.path(GENERATION)} has no token for {asked.task!r} in task_to_id.")
        listeners = (
            Listener(self._sizes, self._tokens, self._tokenizer.decode, asked).listen(_samples(audio, self._max_hours))
            for audio in recordings
        )
        return self._run(_Slot(number, listener, abandoned) for number, listener in enumerate(listeners))

    def _run(self, waiting: Iterator[_Slot]) -> Iterator[Transcript]:
        slots: list[_Slot | None] = [None] * self.batch
        done: dict[int, Transcript] = {}
        due = 0
        with self._turn():
            while True:
                for place in range(self.batch):
                    while slot := slots[place] or next(waiting, None):
                        slots[place] = slot
                        if (transcript := self._advance(slot, place)) is None:
                            break
                        slots[place], done[slot.number] = None, transcript
                        while due in done:
                            yield done.pop(due)
                            due += 1
                if not any(slots):
                    return
                self._decode(slots)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if self._user is threading.current_thread():  # which would wait for itself
            raise Error("An earlier transcribe_all has not ended. Read all its transcripts, or close it, first.")
        with self._lock:
            self._user = threading.current_thread()
            try:
                yield
            finally:
                self._user = None

    def _advance(self, slot: _Slot, place: int) -> Transcript | None:
        """Until it has a token to decode, or has ended."""
        if slot.abandoned(slot.number):
            return Transcript("", None, 0, [])
        try:
            need = slot.listener.send(slot.found)
            while isinstance(need, np.ndarray):
                self.session.run({"features": need, "slot": np.array(place, np.int32)}, subgraph="encode")
                slot.position, need = 0, next(slot.listener)
        except StopIteration as stop:
            return stop.value
        slot.token = need
        return None

    def _decode(self, slots: list[_Slot | None]) -> None:
        ids, positions = np.array([(slot.token, slot.position) if slot else (0, 0) for slot in slots], np.int32).T
        found = self.session.run({"ids": ids, "positions": positions}, subgraph="decode")
        for place, slot in enumerate(slots):
            if slot:
                slot.position, slot.found = slot.position + 1, Found(*(found[name][place] for name in Found._fields))
                if not np.isfinite(slot.found.total):
                    raise Error(f"The logits of {self.name} are not finite. Check its weights, or try float32.")

    def close(self) -> None:
        self.session.close()

    def __enter__(self) -> Transcriber:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _samples(audio: Any, max_hours: float) -> np.ndarray:
    is_path = isinstance(audio, (str, os.PathLike))
    try:
        if is_path:
            with open(audio, "rb") as file:
                return _checked(_read(file, max_hours))
        return _checked(_read(audio, max_hours) if hasattr(audio, "read") else np.asarray(audio))
    except (DataError, OSError) as error:
        cause = error if isinstance(error, DataError) else f"it cannot be read: {error.strerror}."
        raise DataError(f"{os.fspath(audio) if is_path else 'The recording'}: {cause}") from None


def _read(file: Any, max_hours: float) -> np.ndarray:
    file = file if file.seekable() else io.BytesIO(file.read())
    if not file.read(1):
        raise DataError("the file is empty. Give a WAV, FLAC, Ogg or MP3 file.")
    file.seek(0)
    return read_recording(file, max_hours)


def _checked(samples: np.ndarray) -> np.ndarray:
    if samples.ndim != 1 or not (samples.dtype == np.int16 or samples.dtype.kind == "f"):
        raise DataError(f"it must be a path, a binary file, or a vector of int16 or floats, not {Info.of(samples)}.")
    samples = samples / np.float32(32768) if samples.dtype == np.int16 else samples.astype(np.float32, copy=False)
    if not (peak := np.abs([samples.min(initial=0), samples.max(initial=0)]).max()) <= _LOUDEST:
        raise DataError(f"its samples peak at {peak:g}. They must be numbers from -1 to 1.")
    return samples
