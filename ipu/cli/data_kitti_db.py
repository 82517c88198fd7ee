"""ipu data kitti-db"""

from __future__ import annotations

from pathlib import Path

import click

from ipu.cli.output import json_option, note, print_json, print_table, track
from ipu.cli.owning import own_file
from ipu.data.kitti import DIFFICULTIES, UNRATED, read_frame_list
from ipu.data.kitti_db import write_kitti_database


@click.command("kitti-db")
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-o", "--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The file to write.")
@click.option(
    "--split",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Frames to use, one a line. Give the training split, or validation objects leak into training.",
)
@json_option
def command(root: Path, out: Path, split: Path | None, as_json: bool) -> None:
    """Store every labelled object under ROOT with its box, its difficulty and the points inside it.

    ROOT holds label_2, calib and velodyne. Read the result with ipu.data.KittiDatabase.
    """
    own_file(out)
    counts = write_kitti_database(
        root,
        out,
        frames=read_frame_list(split) if split else None,
        progress=lambda files: track(files, "Frames", len(files)),
    )
    levels = [*DIFFICULTIES, UNRATED]
    by_type = {kind: {level: counts[kind, level] for level in levels} for kind, _ in sorted(counts)}
    note(f"Wrote {sum(counts.values())} objects to {out}")
    if as_json:
        print_json(by_type)
    else:
        print_table(["Type", *map(str.capitalize, levels)], [[kind, *row.values()] for kind, row in by_type.items()])
