"""`ipu detect`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any, Iterable, Mapping

import click

from ipu import instances
from ipu.cli.options import device_option, ipus_option, precision_option, replicas_option, split_option
from ipu.cli.output import json_option, note, print_json, print_table, track
from ipu.cli.owning import own_folder
from ipu.data import find_photos, open_dataset
from ipu.data.classes import is_nameless
from ipu.data.photos import Photos
from ipu.data.yolo_layout import read_class_names
from ipu.errors import Error
from ipu.files import refuse_overwrite
from ipu.jobs.detection import PICTURES, RESULTS, DetectionJob, GroundTruth, Outcome
from ipu.jobs.detector import DEFAULT_MODEL, Detector

_MOST_ROWS = 50  # with more photographs, the table is by category instead


@click.command("detect")
@click.argument("images", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder for results.")
@click.option("--annotations", type=click.Path(path_type=Path), help="A dataset: use its ids, and report AP.")
@split_option
@click.option(
    "--model",
    default=DEFAULT_MODEL,
    show_default=True,
    help="A hub name[@revision], a folder, a training run, an ONNX file or a bundle.",
)
@click.option(
    "--classes",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Names for an ONNX file's or a bundle's labels: one on each line, or a data.yaml.",
)
@click.option("--size", type=int, help="The short side in pixels (DETR: 800). Smaller is faster and misses more.")
@click.option(
    "--min-score", type=click.FloatRange(0, 1), default=0.7, show_default=True, help="To be drawn and counted."
)
@click.option("--resume", is_flag=True, help="Keep what an earlier run into this folder finished.")
@device_option
@ipus_option
@replicas_option
@precision_option
@json_option
def command(
    images: tuple[Path, ...],
    out: Path,
    annotations: Path | None,
    split: str | None,
    model: str,
    classes: Path | None,
    size: int | None,
    min_score: float,
    resume: bool,
    device: str,
    ipus: int | str | None,
    replicas: int,
    precision: str,
    as_json: bool,
) -> None:
    """Detect objects in IMAGES: files, folders or TFRecords.

    Writes OUT/detections.json (COCO results, every score) and OUT/pictures. A file that cannot be read is
    named and skipped, and the exit status is then 1.
    """
    photos = find_photos(images, exclude=[out / PICTURES])
    if not any(path.exists() for path in photos.files.values()):  # a slip must not wipe what --resume needs
        raise Error(f"There is no file or folder {', '.join(map(str, images))}.")
    pictures = (out / PICTURES).resolve()
    for path in photos.files.values():
        if pictures in path.resolve().parents:
            raise Error(f"{path} is inside {out / PICTURES}, where it could be overwritten. Choose another --out.")
    refuse_overwrite(out / RESULTS, [*photos.files.values(), *filter(None, [annotations, classes])])
    truth = _ground_truth(annotations, split, photos)
    own_folder(out, [PICTURES])
    job = instances.current()
    local = job.replicas(replicas).local
    names = read_class_names(classes) if classes else None
    with Detector(
        model, size=size, device=device, ipus=ipus, replicas=local, precision=precision, classes=names
    ) as detector:
        settings = dict(
            model=model,
            weights=_written(Path(model)),
            size=detector.size,
            precision=precision,
            min_score=min_score,
            annotated=bool(truth),
            **({"classes": list(names.values())} if names else {}),
        )
        if all(is_nameless(*item) for item in detector.categories.items()) and job.index == 0:
            note(f"{model} does not name its classes, so they go by their numbers. --classes names them.")
        for doubt in truth.doubts(detector.categories) if truth and job.index == 0 else ():
            note(doubt)
        work = DetectionJob(detector, photos, out, settings, min_score, truth)
        outcome = work.run(resume, note, lambda items, total: items if job.index else track(items, "Detecting", total))
    if outcome is None:
        return
    if outcome.unlisted:
        note(f"Passed over {outcome.unlisted} of the photographs, which {annotations} does not list.")
    if not outcome.results:
        raise Error("No photograph could be used, so nothing was written.")
    detections = work.write_results(outcome)
    stats = None
    if truth:
        from ipu.metrics import coco_ap

        stats = coco_ap(truth.coco, detections, image_ids=[result["image_id"] for result in outcome.results]).stats
        if len(outcome.results) < len(truth.table.pictures):
            note(f"AP covers {len(outcome.results):,} of the {len(truth.table.pictures):,} annotated pictures.")
    _report(outcome, detector.categories, min_score, stats, as_json)
    note(f"Wrote {out / RESULTS} and the pictures in {out / PICTURES}.")
    if outcome.failures:
        raise Error(f"{len(outcome.failures)} of the photographs could not be read; each is named above.")


def _ground_truth(annotations: Path | None, split: str | None, photos: Photos) -> GroundTruth | None:
    if annotations is None:
        if split:
            raise click.UsageError("--split chooses a part of --annotations, which is not given.")
        return None
    dataset = open_dataset(annotations, split=split)
    if dataset._split and not split and instances.current().index == 0:
        note(f"Using the split {dataset._split} of {annotations}. --split chooses another.")
    truth = GroundTruth(dataset)
    truth.pair(photos)  # so that a doubt shows before the model is compiled
    if photos.total is not None and all(truth.image_id(photo) is None for photo in photos):
        raise Error(f"No photograph could be used, as {annotations} lists none of them. Nothing was changed.")
    return truth


def _written(model: Path) -> int | None:
    """When a model on disk last changed, so that --resume never mixes the results of two trainings."""
    files = (
        [model]
        if model.is_file()
        else [*model.glob("**/*.safetensors"), *model.glob("manifest.json")]
        if model.is_dir()
        else []
    )
    return max((path.stat().st_mtime_ns for path in files), default=None)


def _report(outcome: Outcome, names: Mapping[int, str], min_score: float, stats: Any, as_json: bool) -> None:
    counts = {
        result["name"]: Counter(names[category] for _, score, category in result["found"] if score >= min_score)
        for result in outcome.results
    }
    if as_json:
        print_json({"found": counts, "unreadable": outcome.failures, **(stats or {})})
        return
    if len(counts) <= _MOST_ROWS:
        rows: Iterable[Any] = ((name, _in_words(found)) for name, found in counts.items())
        print_table(("Photograph", f"Found, with a score of {min_score:g} or more"), rows)
    else:
        totals = Counter(name for found in counts.values() for name in found.elements())
        print_table(("Category", f"Found in {len(counts)} photographs"), totals.most_common())
    if stats:
        click.echo(f"AP {stats['ap']:.3f}  AP50 {stats['ap50']:.3f}  AP75 {stats['ap75']:.3f}")


def _in_words(found: Counter[str]) -> str:
    return ", ".join(f"{name} ({count})" if count > 1 else name for name, count in found.most_common()) or "nothing"
