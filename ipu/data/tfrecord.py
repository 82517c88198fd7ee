"""TFRecord files: each record is a length, its checksum, a payload and its checksum."""

from __future__ import annotations

import glob
import gzip
import itertools
import os
import re
import struct
import zlib
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Callable, Iterable, Iterator, NamedTuple, Sequence, Union, cast

import google_crc32c

from ipu.data.shards import check_shards
from ipu.errors import DataError
from ipu.files import PathLike, atomic_path, naming_failures

Sources = Union[PathLike, Sequence[PathLike]]

MAX_RECORD_BYTES = 2**31 - 1  # The largest protocol buffer.
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_CHUNK_BYTES = 1 << 24
_GZIP_WBITS = 16 + zlib.MAX_WBITS
_NAME = re.compile(r"(\.(tfrecords?|tfrec|records?)(-\d+-of-\d+)?|-\d+-of-\d+)(\.gz)?$", re.IGNORECASE)


class Place(NamedTuple):
    """Where a record starts. In a gzipped file, `offset` counts decompressed bytes."""

    path: Path
    number: int
    offset: int

    def __str__(self) -> str:
        return f"{self.path}, record {self.number} at offset {self.offset}"


def read_tfrecords(path: Sources, *, instance: int = 0, instances: int = 1) -> Iterator[bytes]:
    """Yield the records of plain or gzipped files, with their checksums verified.

    `path` is a file, a folder, a glob pattern or a list of those. Of the records of all the files, taken
    in order, this instance gets every `instances`-th, starting with number `instance`.

    A damaged record raises after the records before it, and names the file, the record and its offset, both from 0. A
    record may hold up to 2 GiB, and memory is taken only for bytes that the file really has.
    """
    check_instance(instance, instances)
    turns = itertools.cycle([turn == instance for turn in range(instances)])
    files = tfrecord_files(path)
    return (record for file in files for _, record in scan(file, turns) if record is not None)


def write_tfrecords(path: PathLike, records: Iterable[bytes]) -> None:
    """Write one file, gzipped if its name ends in .gz. It appears only once it is complete."""
    with shard_writers([Path(path)]) as (write,):
        for record in records:
            write(record)


def check_instance(instance: int, instances: int) -> None:
    if not 0 <= instance < instances:
        raise DataError(f"There is no instance {instance} among {instances}; they are counted from 0.")


def is_tfrecord(path: Path) -> bool:
    """Whether a file has a TFRecord's customary name, or else starts with a valid record header."""
    if _NAME.search(path.name):
        return True
    try:
        with _open(path) as stream:
            return _is_header(stream.read(_HEADER.size))
    except (OSError, EOFError, zlib.error):
        return False


def tfrecord_files(sources: Sources) -> list[Path]:
    """Expand folders and patterns to files, in a stable order and each once."""
    files: dict[str, Path] = {}
    paths = [Path(source) for source in ([sources] if isinstance(sources, (str, os.PathLike)) else sources)]
    for path in paths:
        if path.is_dir():
            matches = [file for file in path.glob("[!.]*") if file.is_file() and is_tfrecord(file)]
        else:
            matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path))]
        if not (matches := [match for match in matches if match.is_file()]):
            raise DataError(f"{path}: no TFRecord file is there. Give a file, a folder or a pattern.")
        for file in sorted(matches):
            files.setdefault(os.path.realpath(file), file)
    check_shards(list(files.values()), paths)
    return list(files.values())


def is_gzipped(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(_HEADER.size)
    # A plain file whose first record has 35,615 bytes also starts with gzip's magic number.
    return start.startswith(b"\x1f\x8b") and not _is_header(start)


def _open(path: Path) -> IO[bytes]:
    return cast("IO[bytes]", gzip.open(path)) if is_gzipped(path) else open(path, "rb")


def scan(path: Path, wanted: Iterator[bool] | None = None) -> Iterator[tuple[Place, bytes | None]]:
    """Yield each record with its place. `wanted` is asked once a record; those it declines are None."""
    with _open(path) as stream:
        place = Place(path, 0, 0)
        while (length := _read_length(stream, place)) is not None:
            if wanted is None or next(wanted):
                yield place, _read_payload(stream, place, length)
            else:
                _skip_payload(stream, place, length)
                yield place, None
            place = Place(path, place.number + 1, place.offset + _HEADER.size + length + _FOOTER.size)


def read_record(stream: IO[bytes], place: Place) -> bytes:
    """Read the record at the stream's position."""
    length = _read_length(stream, place)
    if length is None:
        raise DataError(f"{place}: the file has become shorter since it was opened.")
    return _read_payload(stream, place, length)


def frame(record: bytes) -> bytes:
    """A record as it is stored."""
    length_checksum = _checksum(struct.pack("<Q", len(record)))
    return b"".join([_HEADER.pack(len(record), length_checksum), record, _FOOTER.pack(_checksum(record))])


def shard_paths(path: PathLike, count: int) -> list[Path]:
    """`train.tfrecord` becomes `train.tfrecord-00000-of-00004` and so on; a final .gz stays last."""
    path = Path(path)
    if count == 1:
        return [path]
    stem, suffix = (path.stem, path.suffix) if _wants_gzip(path) else (path.name, "")
    return [path.with_name(f"{stem}-{index:05d}-of-{count:05d}{suffix}") for index in range(count)]


@contextmanager
def shard_writers(paths: Sequence[Path]) -> Iterator[list[Callable[[bytes], None]]]:
    """Yield a function a path that appends a record. No file gets its name unless the block succeeds."""
    with ExitStack() as renames:
        shards = [_Shard(renames.enter_context(atomic_path(path)), path) for path in paths]
        yield [shard.write for shard in shards]
        for shard in shards:
            shard.finish()


class _Shard:
    """Open only while it is written to: 1,024 shards are customary, and so is a limit of 1,024 open files."""

    def __init__(self, partial: Path, path: Path) -> None:
        self._partial, self._path = partial, path
        self._zipper = zlib.compressobj(wbits=_GZIP_WBITS) if _wants_gzip(path) else None

    def write(self, record: bytes) -> None:
        self._append(self._zipper.compress(frame(record)) if self._zipper else frame(record))

    def finish(self) -> None:
        self._append(self._zipper.flush() if self._zipper else b"")

    def _append(self, content: bytes) -> None:
        with naming_failures(self._path), open(self._partial, "ab") as file:
            file.write(content)


def _wants_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _checksum(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _is_header(header: bytes) -> bool:
    return len(header) == _HEADER.size and _HEADER.unpack(header)[1] == _checksum(header[:8])


@contextmanager
def _decompressing(place: Place) -> Iterator[None]:
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(f"{place}: the gzip stream is damaged ({error}). Copy the file again.") from None


def _read_length(stream: IO[bytes], place: Place) -> int | None:
    """The payload's length, or None at the end of the file."""
    with _decompressing(place):
        header = stream.read(_HEADER.size)
    if not header:
        return None
    if not _is_header(header):
        if place.number == 0:
            raise DataError(f"{place}: not a plain or gzipped TFRecord file, or its first length is damaged.")
        if len(header) < _HEADER.size:
            raise _truncated(place)
        raise DataError(f"{place}: the length fails its checksum. The file is damaged; copy it again.")
    length = _HEADER.unpack(header)[0]
    if length > MAX_RECORD_BYTES:
        raise DataError(f"{place}: its length of {length:,} bytes is over the limit of 2 GiB.")
    return length


def _read_payload(stream: IO[bytes], place: Place, length: int) -> bytes:
    # In chunks, so that memory follows the bytes that exist and not the length that is claimed.
    sizes = [min(_CHUNK_BYTES, length - start) for start in range(0, length, _CHUNK_BYTES)]
    payload = b"".join(_read_exactly(stream, place, size) for size in sizes)
    if _FOOTER.unpack(_read_exactly(stream, place, _FOOTER.size))[0] != _checksum(payload):
        raise DataError(f"{place}: the data fails its checksum. The file is damaged; copy it again.")
    return payload


def _skip_payload(stream: IO[bytes], place: Place, length: int) -> None:
    with _decompressing(place):
        stream.seek(length, os.SEEK_CUR)
    _read_exactly(stream, place, _FOOTER.size)


def _read_exactly(stream: IO[bytes], place: Place, size: int) -> bytes:
    with _decompressing(place):
        content = stream.read(size)
    if len(content) < size:
        raise _truncated(place)
    return content


def _truncated(place: Place) -> DataError:
    return DataError(f"{place}: the file ends inside this record. It is truncated; copy it again.")
