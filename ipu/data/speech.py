"""LibriSpeech-style archives: audio files named by utterance, beside `*.trans.txt` files of `ID TEXT` lines."""

from __future__ import annotations

import hashlib
import io
import json
import lzma
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import IO, Callable, Iterator, Mapping

import numpy as np

from ipu.data.audio import opened
from ipu.data.example import make_example
from ipu.data.mel import SAMPLE_RATE, log_mel
from ipu.errors import DataError
from ipu.files import write_atomically

TRANSCRIPTS_VERSION = 1
MAX_MEMBER_BYTES = 1 << 30
MAX_HOURS = 4
_AUDIO_SUFFIXES = (".flac", ".wav")


def read_transcripts(archive: Path) -> dict[str, str]:
    """The first pass: lower-case text by utterance id. An utterance with no text is left out."""
    transcripts: dict[str, str] = {}
    for name, content in _members(archive, lambda name: name.name.lower().endswith(".trans.txt")):
        try:
            lines = content.decode("utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise DataError(f"{archive}: {name} is not UTF-8 text ({error}). Save it as UTF-8.") from None
        for uttid, *words in filter(None, map(str.split, lines)):
            text = " ".join(words).lower()
            if text and transcripts.setdefault(uttid, text) != text:
                raise DataError(f"{archive}: {name} gives utterance {uttid} a second, different transcript.")
    if not transcripts:
        raise DataError(f"{archive}: no transcripts. Expected files named *.trans.txt, with `ID TEXT` lines.")
    return transcripts


def save_transcripts(path: Path, transcripts: Mapping[str, str]) -> None:
    document = {"version": TRANSCRIPTS_VERSION, "transcripts": transcripts}
    write_atomically(path, json.dumps(document, ensure_ascii=False, indent=0))


def load_transcripts(path: Path) -> dict[str, str]:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] == TRANSCRIPTS_VERSION:
            return {uttid: text.lower() for uttid, text in document["transcripts"].items()}
        reason = f"its version is {document['version']}, not {TRANSCRIPTS_VERSION}"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        reason = f"{type(error).__name__}: {error}"
    raise DataError(f"{path}: not transcripts that this command saved ({reason}). Name a new file to save them.")


def read_audio(archive: Path, wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    """The second pass: the id and the file's bytes of each utterance that is `wanted`."""
    seen = set()
    for name, content in _members(archive, lambda name: name.suffix.lower() in _AUDIO_SUFFIXES and wanted(name.stem)):
        if name.stem in seen:
            raise DataError(f"{archive}: utterance {name.stem} occurs a second time, as {name}. Remove one.")
        seen.add(name.stem)
        yield name.stem, content


def output_shard(uttid: str, seed: int, shards: int) -> int:
    """Depends on nothing else, so workers agree without talking and any number of them writes the same files."""
    digest = hashlib.sha256(f"{seed}:{uttid}".encode(errors="surrogateescape")).digest()
    return int.from_bytes(digest[:8], "little") % shards


def utterance_record(uttid: str, audio: bytes, transcripts: Mapping[str, str]) -> tuple[bytes, float]:
    """An utterance's tf.Example, and its length in seconds."""
    try:
        if uttid not in transcripts:
            raise DataError("it has no transcript. Add a line for it to a *.trans.txt file.")
        samples = _decode(audio)
        frames = log_mel(samples)
    except DataError as error:
        raise DataError(f"utterance {uttid}: {error}") from None
    features = {"uttid": uttid, "transcript": transcripts[uttid], "frames": frames}
    return make_example(features), len(samples) / SAMPLE_RATE


def _decode(audio: bytes) -> np.ndarray:
    with opened(io.BytesIO(audio)) as sound:
        if sound.channels != 1:
            raise DataError(f"it has {sound.channels} channels. Mix it down to mono.")
        if sound.samplerate != SAMPLE_RATE:
            raise DataError(f"its sample rate is {sound.samplerate} Hz. Resample it to {SAMPLE_RATE} Hz.")
        if sound.frames > MAX_HOURS * 3600 * SAMPLE_RATE:
            raise DataError(f"its header gives no length, or over {MAX_HOURS} hours. Split or re-encode it.")
        # Asked for int16, libsndfile would round a float file's samples to -1, 0 and 1.
        samples, promised = sound.read(sound.frames, "float32"), sound.frames
    if len(samples) != promised:
        raise DataError(f"its audio is damaged: it ends after {len(samples)} of {promised} samples.")
    return (samples * 32768).round().clip(-32768, 32767).astype(np.int16)


def _members(archive: Path, wanted: Callable[[PurePosixPath], bool]) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Stream the wanted files of a tar archive, compressed or not."""
    try:
        with tarfile.open(archive) as tar:
            while member := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]  # It would keep every header.
                name = PurePosixPath(member.name)
                if member.isdir() or name.name.startswith(".") or not wanted(name):
                    continue
                if not member.isfile():
                    raise DataError(f"{archive}: {name} is a link. Pack it with tar -h --hard-dereference.")
                if member.size > MAX_MEMBER_BYTES:
                    raise DataError(f"{archive}: {name} has {member.size:,} bytes; the limit is 1 GiB.")
                yield name, tar.extractfile(member).read()  # type: ignore[union-attr]
            _check_end(tar.fileobj)  # type: ignore[arg-type]
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise DataError(f"{archive}: not a whole tar archive ({reason}). Download or pack it again.") from None


def _check_end(stream: IO[bytes]) -> None:
    """tarfile takes a damaged header for the end, and stops short of gzip's checksum."""
    padding = 0
    while chunk := stream.read(1 << 20):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("a file's header is damaged")
        padding += len(chunk)
    if not padding:
        raise tarfile.ReadError("its end is missing")
