"""`ipu data check`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

import click

from ipu.cli.options import split_option
from ipu.cli.output import json_option, print_json, print_table, track
from ipu.data.check import DECODED_ONE_IN, DECODED_WHOLE, Report, check_dataset

_MOST_CLASSES = 100


@click.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.option("--images", type=click.Path(exists=True, file_okay=False, path_type=Path), help="The pictures' folder.")
@split_option
@click.option(
    "--decode-all",
    is_flag=True,
    help=f"Decode every picture. Otherwise, of more than {DECODED_WHOLE:,}, one in {DECODED_ONE_IN} is decoded.",
)
@click.option("--strict", is_flag=True, help="Exit with status 1 for warnings too.")
@json_option
def command(path: Path, images: Path | None, split: str | None, decode_all: bool, strict: bool, as_json: bool) -> None:
    """Report what the dataset at PATH holds, and everything suspect in it.

    PATH is COCO JSON, a Pascal VOC or KITTI folder, YOLO's data.yaml or TFRecords. Every split is checked, unless one
    is chosen. The exit status is 1 if there is an error, which is whatever would stop a run.

    These are errors: labels or records that cannot be read; repeated ids; missing or stale shards; pictures that are
    missing, ambiguous, damaged or of another size than their labels; KITTI's missing or faulty calibration and scans.

    Warnings name boxes that are empty, backwards, rotated, repeated, outside the picture, in fractions or with corners
    for a size; an area far over its box's; outlines that give no mask; classes that are nameless, unused or differ only
    in spelling; pictures that are unlisted, listed twice or in two splits; label files without a picture, and the
    reverse; stale file names; shared source ids; empty shards; and splits that are read as one.
    """
    report = check_dataset(
        path, images=images, split=split, decode_all=decode_all, progress=lambda items, n: track(items, "Decoding", n)
    )
    if as_json:
        print_json({**vars(report), "classes": dict(report.classes), "findings": list(map(asdict, report.findings))})
    else:
        _print(report)
    if any(strict or finding.severity == "error" for finding in report.findings):
        raise SystemExit(1)


def _print(report: Report) -> None:
    if report.images:
        click.echo(
            f"{report.format}: {report.images:,} pictures, {report.objects:,} objects, "
            f"{len(report.classes):,} classes\n"
            f"Crowds: {report.crowds:,}. Difficult: {report.difficult:,}. Pictures without objects: "
            f"{report.images_without_objects:,}. Most objects in a picture: {report.most_objects:,}.\n"
        )
        if report.splits:
            rows = [(name, f"{held['images']:,}", f"{held['objects']:,}") for name, held in report.splits.items()]
            print_table(("Split", "Pictures", "Objects"), rows)
            click.echo()
        rest = len(report.classes) - _MOST_CLASSES
        classes = [(name, f"{count:,}") for name, count in report.classes.most_common(_MOST_CLASSES)]
        print_table(("Class", "Objects"), classes + [(f"and {rest:,} more: see --json", "")] * (rest > 0))
        click.echo()
    for finding in report.findings:
        click.echo(f"{finding.severity.capitalize()}: {finding.what}: {finding.count:,}")
        for example in finding.examples:
            click.echo(f"  {' '.join(example.splitlines())}")
    if not report.findings:
        click.echo("Nothing is suspect.")
    if report.images > DECODED_WHOLE and report.images_decoded < report.images:
        click.echo(f"{report.images_decoded:,} of the pictures were decoded. --decode-all decodes every one.")
