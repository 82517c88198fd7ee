"""Weights: a shape, a dtype, an identity, and a way to get the bytes when they are needed."""

from __future__ import annotations

import itertools
import math
from typing import Any, Callable, Iterator, List, Sequence

import numpy as np

from ipu.errors import DataError
from ipu.ir.dtypes import FLOAT32, Info, convert, device_dtype
from ipu.ir.weight_files import WeightsFile

CHUNK = 2**24  # elements that are read at a time
Box = List[range]  # a run of indices along each axis


class Weight:
    """An array that may be in memory, in a file or nowhere. Two are the same parameter only if they are one object.

    `astype`, `reshape`, `transpose` and plain slices read nothing. `numpy.asarray` reads it whole.
    """

    in_memory = False  # whether reading costs no more than arithmetic would
    present = True  # whether it has bytes at all

    def __init__(self, info: Info) -> None:
        self.info, self.shape, self.dtype = info, info.shape, info.dtype
        self.ndim, self.size, self.nbytes = len(info.shape), info.size, info.nbytes

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.info})"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.read(), dtype) if copy else np.asarray(self.read(), dtype)

    @property
    def stored(self) -> Weight:
        """What a file holds for it."""
        return self

    def part(self, box: Box) -> np.ndarray:
        raise NotImplementedError

    def run(self, start: int, stop: int) -> np.ndarray:
        """The elements from `start` to `stop` in C order, as a vector."""
        if not self.ndim:
            return self.read().reshape(1)
        row = self.size // self.shape[0]
        rows = range(start // row, -(-stop // row))
        return self.part([rows, *map(range, self.shape[1:])]).reshape(-1)[start % row :][: stop - start]

    def read(self) -> np.ndarray:
        """All of it. The array may be the weight's own, so leave it unchanged."""
        return self.part([*map(range, self.shape)]) if self.size else np.empty(*self.info)

    def chunks(self) -> Iterator[np.ndarray]:
        """Contiguous vectors that together are the elements in C order."""
        if self.size:
            for box in _blocks(self.shape, [*map(range, self.shape)]):
                yield np.ascontiguousarray(self.part(box)).reshape(-1)

    def samples(self) -> Iterator[np.ndarray]:
        """Vectors that hold the values in any order, and in their true proportions."""
        return self.chunks()

    def astype(self, dtype: Any) -> Weight:
        return self if self.dtype == dtype else Mapped(self, np.dtype(dtype), lambda part: part.astype(dtype))

    def reshape(self, shape: Sequence[int]) -> Weight:
        return self if tuple(shape) == self.shape else Reshaped(self, tuple(shape))

    def transpose(self, order: Sequence[int] | None = None) -> Weight:
        return Arranged(self, [*map(range, self.shape)], range(self.ndim)[::-1] if order is None else order)

    def __getitem__(self, key: Any) -> Weight:
        items = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(item, slice) and item.step in (None, 1) for item in items):
            return InMemory(np.array(self.read()[key]))
        items += (slice(None),) * (self.ndim - len(items))
        box = [range(self.shape[axis])[item] for axis, item in enumerate(items)]
        return Arranged(self, box, range(self.ndim))


def _blocks(shape: Sequence[int], box: Box) -> Iterator[Box]:
    """Cut `box` into pieces, in C order, that each lie within CHUNK neighbouring elements of an array of `shape`."""
    if not shape:
        yield box
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= CHUNK)
    rows = CHUNK // math.prod(shape[axis + 1 :])
    for leading in itertools.product(*box[:axis]):
        for first in range(0, len(box[axis]), rows):
            yield [*(range(index, index + 1) for index in leading), box[axis][first : first + rows], *box[axis + 1 :]]


def _key(box: Box, origin: Box | None = None) -> tuple[Any, ...]:
    """The box as an index, into an array that begins at `origin`."""
    starts = [0] * len(box) if origin is None else [span.start for span in origin]
    return (*(slice(span.start - start, span.stop - start) for span, start in zip(box, starts)), ...)


class InMemory(Weight):
    """An array, which is not copied."""

    in_memory = True

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(Info.of(array))
        self.array = array

    def part(self, box: Box) -> np.ndarray:
        return self.array[_key(box)]

    def read(self) -> np.ndarray:
        return self.array

    def samples(self) -> Iterator[np.ndarray]:
        distinct = self.array[(*(slice(None if stride else 1) for stride in self.array.strides), ...)]
        return InMemory(distinct.transpose(np.argsort(distinct.strides)[::-1]) if self.ndim else distinct).chunks()

    def reshape(self, shape: Sequence[int]) -> Weight:
        is_view = self.array.flags.c_contiguous and tuple(shape) != self.shape
        return InMemory(self.array.reshape(shape)) if is_view else super().reshape(shape)

    def transpose(self, order: Sequence[int] | None = None) -> Weight:
        return InMemory(self.array.transpose(order))

    def __getitem__(self, key: Any) -> Weight:
        return InMemory(np.asarray(self.array[key]))


class Absent(Weight):
    """A weight with no bytes. A model of such weights can be checked and planned, but not saved or run."""

    present = False

    def __init__(self, info: Info, name: str) -> None:
        super().__init__(info)
        self.name = name

    def part(self, box: Box) -> np.ndarray:
        raise DataError(
            f"The weight {self.name!r} ({self.info}) has a shape but no values, so the model can only be checked and "
            "planned. Load its weights to save or run it."
        )

    def run(self, start: int, stop: int) -> np.ndarray:
        return self.part([])


class Flat(Weight):
    """A weight that is read by runs of neighbouring elements."""

    def part(self, box: Box) -> np.ndarray:
        sizes = [len(span) for span in box]
        first, last = (self._position([span[end] for span in box]) for end in (0, -1))
        if last - first + 1 == math.prod(sizes):
            return self.run(first, last + 1).reshape(sizes)
        result = np.empty(sizes, self.dtype)
        for piece in _blocks(self.shape, box):
            axis = next((axis for axis, span in enumerate(piece) if len(span) > 1), self.ndim - 1)
            rows = [*piece[: axis + 1], *map(range, self.shape[axis + 1 :])]
            result[_key(piece, box)] = self.part(rows)[_key(piece, rows)]
        return result

    def _position(self, index: Sequence[int]) -> int:
        return sum(at * math.prod(self.shape[axis + 1 :]) for axis, at in enumerate(index))


class InFile(Flat):
    """A range of a file, in C order and little-endian."""

    def __init__(self, file: WeightsFile, offset: int, info: Info) -> None:
        super().__init__(info)
        self.file, self.offset = file, offset

    def run(self, start: int, stop: int) -> np.ndarray:
        result = np.empty(stop - start, self.dtype)
        self.file.read_into(result.view(np.uint8).data, self.offset + start * self.dtype.itemsize)
        return result

    def reshape(self, shape: Sequence[int]) -> Weight:
        return self if tuple(shape) == self.shape else InFile(self.file, self.offset, Info(tuple(shape), self.dtype))


class Derived(Weight):
    def __init__(self, source: Weight, info: Info) -> None:
        super().__init__(info)
        self.source, self.in_memory, self.present = source, source.in_memory, source.present


class Reshaped(Derived, Flat):
    def __init__(self, source: Weight, shape: tuple[int, ...]) -> None:
        super().__init__(source, Info(shape, source.dtype))

    def run(self, start: int, stop: int) -> np.ndarray:
        return self.source.run(start, stop)

    def samples(self) -> Iterator[np.ndarray]:
        return self.source.samples()


class Mapped(Derived):
    """Another weight with a function applied to each element, such as a cast."""

    def __init__(self, source: Weight, dtype: np.dtype, function: Callable[[np.ndarray], np.ndarray]) -> None:
        super().__init__(source, Info(source.shape, dtype))
        self.function = function

    def part(self, box: Box) -> np.ndarray:
        return np.asarray(self.function(self.source.part(box)))

    def run(self, start: int, stop: int) -> np.ndarray:
        return self.function(self.source.run(start, stop))

    def samples(self) -> Iterator[np.ndarray]:
        return map(self.function, self.source.samples())


class Arranged(Derived):
    """A box of another weight, with its axes in another order."""

    def __init__(self, source: Weight, box: Box, order: Sequence[int]) -> None:
        super().__init__(source, Info(tuple(len(box[axis]) for axis in order), source.dtype))
        self.box, self.order = box, [axis % len(box) for axis in order]

    def part(self, box: Box) -> np.ndarray:
        inner = list(self.box)
        for axis, span in zip(self.order, box):
            inner[axis] = inner[axis][span.start : span.stop]
        return self.source.part(inner).transpose(self.order)

    def samples(self) -> Iterator[np.ndarray]:
        return self.source.samples() if self.size == self.source.size else self.chunks()


class Part(Arranged):
    """A span of one axis of another weight. Parts that are cut alike are the same parameter."""

    def __init__(self, source: Weight, axis: int, span: range) -> None:
        super().__init__(
            source, [span if at == axis else range(n) for at, n in enumerate(source.shape)], range(source.ndim)
        )
        self.axis, self.span = axis, span

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Part) and (self.source, self.box) == (other.source, other.box)

    def __hash__(self) -> int:
        return hash((self.source, self.span))

    @property
    def offset(self) -> int | None:
        """Where its bytes begin among its source's, if they lie together there."""
        return None if self.axis else self.span.start * (self.source.nbytes // len(self.source))

    @property
    def stored(self) -> Weight:
        if isinstance(self.source, InFile) and self.offset is not None:
            return InFile(self.source.file, self.source.offset + self.offset, self.info)
        return self


class Stacked(Weight):
    """Weights of one type along a new first axis."""

    def __init__(self, parts: Sequence[Weight]) -> None:
        super().__init__(Info((len(parts), *parts[0].shape), parts[0].dtype))
        self.parts = list(parts)
        self.in_memory, self.present = all(x.in_memory for x in parts), all(x.present for x in parts)

    def part(self, box: Box) -> np.ndarray:
        result = np.empty([*map(len, box)], self.dtype)
        for row, index in enumerate(box[0]):
            result[row] = self.parts[index].part(box[1:])
        return result

    def chunks(self) -> Iterator[np.ndarray]:
        return (chunk for part in self.parts for chunk in part.chunks())

    def samples(self) -> Iterator[np.ndarray]:
        return (sample for part in self.parts for sample in part.samples())


class PerReplica(Derived):
    """A weight that differs between replicas. It has the type of one's part, and its source has a row for each."""

    def __init__(self, source: Weight) -> None:
        super().__init__(source, Info(source.shape[1:], source.dtype))

    @property
    def stored(self) -> Weight:
        return self.source

    def part(self, box: Box) -> np.ndarray:
        raise DataError(f"A weight of {self.info} has another value on each of {len(self.source)} replicas, not one.")

    def samples(self) -> Iterator[np.ndarray]:
        return self.source.samples()

    def astype(self, dtype: Any) -> Weight:
        return self if self.dtype == dtype else PerReplica(self.source.astype(dtype))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PerReplica) and self.source == other.source

    def __hash__(self) -> int:
        return hash(self.source)


def part_of(weight: Weight, axis: int, span: range) -> Weight:
    return (
        PerReplica(Part(weight.source, axis + 1, span)) if isinstance(weight, PerReplica) else Part(weight, axis, span)
    )


def as_weight(value: Any, dtype: Any = None, what: str = "the value") -> Weight:
    """`value` in `dtype`, by default its own narrowed to 32 bits. What does not fit is refused when it is read."""
    if not isinstance(value, Weight):
        if not isinstance(value, np.ndarray) or value.size < CHUNK or 0 not in value.strides:
            return InMemory(convert(value, dtype, what))
        value = InMemory(value)  # converting a broadcast array would give it all of its bytes
    target = device_dtype(value.dtype if dtype is None else dtype)
    return value if value.dtype == target else Mapped(value, target, lambda part: convert(part, target, what))


def from_bfloat16(bits: Weight) -> Weight:
    """float32 from uint16 that holds bfloat16, which is the upper half of a float32."""
    return Mapped(bits, FLOAT32, lambda part: np.asarray(np.left_shift(part, 16, dtype=np.uint32)).view(FLOAT32))


def spill(weights: Sequence[Weight]) -> list[InFile]:
    """The same weights in a temporary file, which goes when the last of them does."""
    file = WeightsFile.temporary(chunk.view(np.uint8).data for weight in weights for chunk in weight.chunks())
    offsets = itertools.accumulate((weight.nbytes for weight in weights), initial=0)
    return [InFile(file, offset, weight.info) for weight, offset in zip(weights, offsets)]
