"""`ipu run`: a bundle over the rows of an .npz file."""

from __future__ import annotations

import zipfile
from contextlib import closing
from pathlib import Path
from typing import Collection, Generator, Iterable, Iterator, Mapping

import click
import numpy as np

from ipu import compiler
from ipu.cli import model_options, options
from ipu.cli.arrays import read_arrays
from ipu.cli.output import json_option, note, print_json, print_table, track
from ipu.cli.owning import own_file
from ipu.compiler.bundle import Subgraph
from ipu.compiler.bundle.storage import files_of
from ipu.errors import DataError, ShapeError
from ipu.files import atomic_path
from ipu.ir.dtypes import Info
from ipu.nested import leaves
from ipu.runtime import Session

Arrays = Mapping[str, np.ndarray]


class Batches:
    """Cuts arrays into a model's micro-batches, and joins the results.

    An array is either rows, which fill the input's first axis, or a stack of whole micro-batches, which has one
    more axis. One of exactly its input's shape, without the others' rows, goes to every micro-batch.
    """

    def __init__(self, arrays: Arrays, inputs: Mapping[str, Info]) -> None:
        self.arrays = arrays
        stacked, rows = [], []
        for key, array in arrays.items():
            shape = inputs[key].shape
            if array.ndim and array.shape[1:] == shape:
                stacked.append(key)
            elif array.shape != shape:
                if array.ndim != len(shape) or array.shape[1:] != shape[1:] or not shape[0]:
                    fitting = f"[{', '.join(['rows', *map(str, shape[1:])])}], or " if shape else ""
                    raise ShapeError(
                        f"{key!r} has shape {list(array.shape)}; it must be {fitting}a stack of {list(shape)}"
                    )
                rows.append(key)
        if stacked and rows:
            raise ShapeError(f"{stacked[0]!r} is a stack of micro-batches and {rows[0]!r} is rows; give all in one way")
        self.size = inputs[rows[0]].shape[0] if rows else None  # rows in a micro-batch
        self.varying = stacked + [key for key in arrays if key in rows or inputs[key].shape[:1] == (self.size,)]
        self.length = len(arrays[self.varying[0]]) if self.varying else 1
        for key in self.varying:
            if len(arrays[key]) != self.length or (rows and inputs[key].shape[0] != self.size):
                raise ShapeError(
                    f"{self.varying[0]!r} has {self.length} rows for {inputs[self.varying[0]]}, but {key!r} has "
                    f"{len(arrays[key])} for {inputs[key]}"
                )

    def __len__(self) -> int:
        return -(-self.length // (self.size or 1))

    def __iter__(self) -> Iterator[Arrays]:
        """The last micro-batch is filled up by repeating the last row."""
        for index in range(len(self)):
            rows = np.arange(index * self.size, (index + 1) * self.size) if self.size else index
            yield {**self.arrays, **{key: self.arrays[key][np.minimum(rows, self.length - 1)] for key in self.varying}}

    def join(
        self, results: Iterable[Arrays], outputs: Mapping[str, Info], ragged: Collection[str] = ()
    ) -> dict[str, np.ndarray]:
        """Outputs with a first axis of rows come back as rows. Any other is stacked, one for each micro-batch.

        A `ragged` one, whose shape depends on the data, is then padded with zeros, and "KEY.shape" has the true shapes.
        """
        size, shapes = self.size, {key: [] for key in ragged}  # type: ignore[var-annotated]
        by_rows = {key for key, info in outputs.items() if size and info.shape[:1] == (size,) and key not in ragged}
        for key in outputs.keys() - by_rows if size and self.length % size else ():
            raise ShapeError(
                f"The output {key!r} ({outputs[key]}) has no axis of {size} rows, so padding could not be taken out "
                f"of it. Give a multiple of {size} rows instead of {self.length}."
            )
        stacks = {key: np.zeros((len(self), *info.shape), info.dtype) for key, info in outputs.items()}
        for index, result in enumerate(results):
            for key, stack in stacks.items():
                stack[index, ...][tuple(map(slice, result[key].shape))] = result[key]
            for key, found in shapes.items():
                found.append(result[key].shape)
        for key, found in shapes.items():
            stacks[key] = stacks[key][(slice(None), *map(slice, np.max(found, 0) if found else ()))]
            stacks.update({f"{key}.shape": np.array(found, np.int32)} if self.varying else {})
        for key in by_rows:
            stacks[key] = stacks[key].reshape(len(self) * (size or 1), *outputs[key].shape[1:])[: self.length]
        return stacks if self.varying else {key: stack[0, ...] for key, stack in stacks.items()}


def _write(path: Path, arrays: Arrays) -> None:
    """Not numpy.savez, which takes the names as keywords and so refuses "file"."""
    with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _select(arrays: Arrays, subgraph: Subgraph, path: Path | None) -> dict[str, np.ndarray]:
    """The array for each of the model's inputs, found by its feed's dotted path or by the input's own name."""
    inputs = {value.name: value.info for value in subgraph.module.graph.inputs if not value.role}
    keys = {name: key for key, name in leaves(subgraph.feeds) if key}
    found = {}
    for name in inputs:
        key = next((key for key in (keys.get(name), name) if key in arrays), None)
        if key is None:
            source = f"{path} has {', '.join(map(repr, arrays)) or 'no arrays'}" if path else "give it with --input"
            raise DataError(f"The model needs {keys.get(name, name)!r} ({inputs[name]}); {source}.")
        found[name] = arrays[key]
    unused = arrays.keys() - {*keys, *keys.values(), *inputs}
    if unused:
        note(f"Not inputs of the model, and left out: {', '.join(map(repr, sorted(unused)))}")
    return found


@click.command("run")
@click.argument("bundle", type=click.Path(path_type=Path))
@click.option(
    "--input", "source", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="An .npz file of inputs."
)
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, path_type=Path), help="An .npz to write."
)
@model_options.subgraph_option
@options.device_option
@options.ipus_option
@click.option("--replicas", type=click.IntRange(min=1), help="Copies of the model. [default: the bundle's]")
@model_options.trust_option
@json_option
def command(
    bundle: Path,
    source: Path | None,
    output: Path,
    subgraph: str | None,
    device: str,
    ipus: int | str | None,
    replicas: int | None,
    trust_ops: bool,
    as_json: bool,
) -> None:
    """Run BUNDLE on an array for each of its inputs, with any number of rows."""
    loaded = compiler.load(bundle, trust_ops=trust_ops)
    own_file(output, files_of(bundle))
    name = subgraph or loaded.main
    chosen = loaded.subgraph(name)
    info = chosen.model.info
    batches = Batches(_select(read_arrays(source) if source else {}, chosen, source), info)
    outputs = {key or tensor: info[tensor] for key, tensor in leaves(chosen.fetches) if tensor}

    padded = getattr(chosen.extents(name), "lengths", ())
    ragged = [key or tensor for key, tensor in leaves(chosen.fetches) if tensor in padded]

    def results() -> Generator[Arrays, None, None]:
        with Session(loaded, device=device, ipus=ipus, replicas=replicas, subgraph=name) as session:
            for result in track(session.stream(batches), "Running", len(batches)):
                yield dict(zip(outputs, (value for _, value in leaves(result) if value is not None)))

    with closing(results()) as running:
        arrays = batches.join(running, outputs, ragged)
    _write(output, arrays)
    if as_json:
        shapes = {key: {"dtype": array.dtype.name, "shape": array.shape} for key, array in arrays.items()}
        print_json({"output": str(output), "micro_batches": len(batches), "arrays": shapes})
    else:
        print_table(["output", "array"], [[key, Info.of(array)] for key, array in arrays.items()])
