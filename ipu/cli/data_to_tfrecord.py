"""`ipu data to-tfrecord`."""

from __future__ import annotations

from pathlib import Path

import click

from ipu.cli.options import split_option
from ipu.cli.output import json_option, note, print_json, track
from ipu.cli.owning import own_file
from ipu.data.datasets import open_dataset, read_dataset
from ipu.data.findings import Findings, Request
from ipu.data.parallel import parallel_map
from ipu.data.photos import is_photo
from ipu.data.record_writer import file_header, sample_record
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
@click.option("--images", type=click.Path(exists=True, file_okay=False, path_type=Path), help="The pictures' folder.")
@click.option("--shards", type=click.IntRange(1, 99999), default=1, help="Write OUT-00000-of-0000N and so on.")
@click.option("--categories-from", metavar="DATASET", help="Number the classes as this dataset does.")
@split_option
@click.option("--masks/--no-masks", default=None, help="Write each object's mask. Default: if there are outlines.")
@json_option
def command(
    dataset_path: str,
    out: Path,
    images: Path | None,
    shards: int,
    categories_from: str | None,
    split: str | None,
    masks: bool | None,
    as_json: bool,
) -> None:
    """Write a dataset as TFRecords in the layout of TensorFlow's Model Garden.

    DATASET is a COCO JSON file; a Pascal VOC root, folder of XML files or list of ids; YOLO's data.yaml;
    a KITTI folder; or TFRecords.
    """
    if is_photo(out):
        raise click.UsageError(f"--out {out} is a picture's name. Choose one such as train.tfrecord.")
    numbering = open_dataset(categories_from) if categories_from else None
    categories = numbering.categories if numbering else None
    dataset = read_dataset(dataset_path, Request(images, categories, split, outlines=masks is not False))
    if masks and not dataset._has_outlines():
        raise click.UsageError(f"{dataset_path} has no outlines to draw masks from. Leave out --masks.")
    with_masks = masks is not False and dataset._has_outlines()
    paths = shard_paths(out, shards)
    inputs = dataset.files + (numbering.files if numbering else [])
    own_file(out, inputs, shards=paths)
    stale = stale_shards(out, shards, ["ipu/version"], inputs)
    count = len(dataset)
    header, boxed = file_header(dataset), Findings()
    records = parallel_map(
        lambda at: sample_record(dataset, at, header if at < shards else {}, with_masks), range(count)
    )
    with shard_writers(paths) as writers:
        for index, (record, reasons) in enumerate(track(records, "Writing", count)):
            writers[index % shards](record)
            for reason in reasons:
                boxed.warn("objects have their filled box for a mask", reason)
    for path in stale:
        path.unlink()
    for finding in boxed.listed():
        note(f"Warning: {finding.count:,} {finding.what}, such as {finding.examples[0]} --no-masks writes none.")
    if as_json:
        files = [str(path) for path in paths]
        print_json({"records": count, "files": files, "categories": dataset.categories, "masks": with_masks})
    else:
        kind = "records" + " with masks" * with_masks + (f" of the split {dataset._split}" if dataset._split else "")
        click.echo(f"Wrote {count:,} {kind} to {paths[0]}" + (f" ... {paths[-1].name}" if shards > 1 else ""))
