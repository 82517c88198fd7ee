"""`ipu data to-tfrecord`."""

from __future__ import annotations

from pathlib import Path

import click

from ipu.cli.output import json_option, print_json, track
from ipu.cli.owning import own_file
from ipu.data.datasets import open_dataset
from ipu.data.parallel import parallel_map
from ipu.data.photos import is_photo
from ipu.data.record_dataset import sample_record
from ipu.data.shard_sets import stale_shards
from ipu.data.tfrecord import shard_paths, shard_writers


@click.command()
@click.argument("dataset_path", metavar="DATASET")
@click.option(
    "-o",
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write, such as train.tfrecord. A name that ends in .gz is gzipped.",
)
@click.option("--images", type=click.Path(exists=True, file_okay=False), help="The pictures' folder.")
@click.option("--shards", type=click.IntRange(1, 99999), default=1, help="Write OUT-00000-of-0000N and so on.")
@click.option("--categories-from", metavar="DATASET", help="Number the classes as this dataset does.")
@json_option
def command(
    dataset_path: str, out: Path, images: str | None, shards: int, categories_from: str | None, as_json: bool
) -> None:
    """Write a dataset as TFRecords in the layout of TensorFlow's Model Garden.

    DATASET is a COCO JSON file; a Pascal VOC root, folder of XML files or list of ids; or TFRecords.
    """
    if is_photo(out):
        raise click.UsageError(f"--out {out} is a picture's name. Choose one such as train.tfrecord.")
    numbering = open_dataset(categories_from) if categories_from else None
    dataset = open_dataset(dataset_path, images=images, categories=numbering.categories if numbering else None)
    paths = shard_paths(out, shards)
    inputs = dataset.files + (numbering.files if numbering else [])
    own_file(out, inputs, shards=paths)
    stale = stale_shards(out, shards, ["ipu/version"], inputs)
    count = len(dataset)
    records = parallel_map(lambda index: sample_record(dataset, index, first_in_file=index < shards), range(count))
    with shard_writers(paths) as writers:
        for index, record in enumerate(track(records, "Writing", count)):
            writers[index % shards](record)
    for path in stale:
        path.unlink()
    if as_json:
        print_json({"records": count, "files": [str(path) for path in paths], "categories": dataset.categories})
    else:
        click.echo(f"Wrote {count:,} records to {paths[0]}" + (f" ... {paths[-1].name}" if shards > 1 else ""))
