"""Detecting objects in many photographs: sharing them between instances, drawing, resuming and merging."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipu import instances
from ipu.data.ids import distinct_ids
from ipu.data.photos import Photo, Photos, is_photo
from ipu.errors import DataError
from ipu.files import check_writable
from ipu.jobs import older_outputs
from ipu.jobs.detector import Detector
from ipu.jobs.drawing import draw_boxes, encoded
from ipu.jobs.ground_truth import GroundTruth
from ipu.jobs.journal import Journal
from ipu.ledger import Ledger

PICTURES, RESULTS, PROGRESS = "pictures", "detections.json", ".progress"


@dataclass
class Outcome:
    """`results` has each finished photograph's name, id and (box, score, category) rows, in the listing's order."""

    results: list[dict[str, Any]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    unlisted: int = 0  # photographs passed over because the annotations do not have them

    @property
    def count(self) -> int:
        return len(self.results) + len(self.failures) + self.unlisted


@dataclass
class DetectionJob:
    detector: Detector
    photos: Photos
    out: Path
    settings: Mapping[str, Any]  # whatever changes the results, to be checked on resuming
    min_score: float
    truth: GroundTruth | None = None

    def run(self, resume: bool, report: Callable[[str], None], track: Callable[..., Iterable[Any]]) -> Outcome | None:
        """Do this instance's share. Instance 0 gets everyone's, and the others None."""
        job, journal = instances.current(), Journal(self.out / PROGRESS, self.settings)
        done = journal.read() if resume else {}
        if job.index == 0:
            self._prepare_folder(journal, done, resume, report)
        job.barrier()
        ledger = self._ledger(instance=job.index)
        outcome = Outcome()

        def pending() -> Iterator[tuple[Any, np.ndarray]]:
            for position, photo, image_id in self._identified():
                if position % job.count != job.index:
                    continue
                entry = {"position": position, "name": photo.name, "image_id": image_id}
                if photo.key in done and image_id is not None and self._picture_path(photo).exists():
                    outcome.results.append({**entry, "found": done[photo.key]})
                    continue
                try:
                    pixels = self.truth.read(photo, image_id, report) if self.truth else photo.read()
                except DataError as error:
                    outcome.failures.append(str(error))
                    report(f"Skipped {error}")
                    continue
                if image_id is None:
                    outcome.unlisted += 1
                else:
                    yield (entry, photo, pixels), pixels

        def settled() -> Iterator[int]:
            """Do the work, and count off each photograph, also those that were skipped or done before."""
            counted = 0
            for (entry, photo, pixels), found in self.detector.stream(pending()):
                rows = list(zip(found.boxes.tolist(), found.scores.tolist(), found.categories.tolist()))
                self._draw(photo, pixels, rows, ledger)
                journal.add(job.index, photo.key, rows)
                outcome.results.append({**entry, "found": rows})
                before, counted = counted, outcome.count
                yield from range(before, counted)
            yield from range(counted, outcome.count)

        total = self.photos.total and len(range(job.index, self.photos.total, job.count))
        for _ in track(settled(), total):
            pass
        shares = job.gather(vars(outcome))
        return None if shares is None else _merge(shares)

    def _ledger(self, *older: Iterable[Path], instance: int = 0) -> Ledger:
        return Ledger(self.out, *older, part="detect", instance=instance)

    def _prepare_folder(
        self, journal: Journal, done: Mapping[str, Any], resume: bool, report: Callable[[str], None]
    ) -> None:
        """Before anything is changed, refuse a run that would come to a file of the user's."""
        results, pictures = self.out / RESULTS, self.out / PICTURES
        older = (results, pictures, bool(journal.files()))
        ledger = self._ledger(older_outputs.of_detection(*older), older_outputs.like_pictures(*older))
        ledger.check(results)
        check_writable(results)
        if others := [path for path in pictures.rglob("*") if not (path.is_dir() or ledger.is_ours(path))]:
            for _, photo, image_id in self._identified():
                if image_id is not None and photo.key not in done:
                    ledger.check(self._picture_path(photo))
            if photos := sorted(filter(is_photo, others)):
                report(f"Your own pictures in {pictures}, such as {photos[0].name}, are kept, and not searched.")
        if not resume:
            journal.clear()
            ledger.start_again()

    def _identified(self) -> Iterator[tuple[int, Photo, Any]]:
        """Each photograph with its position and image id. Two with one id in the annotations would falsify AP."""
        claimed: dict[Any, str] = {}
        if self.truth:
            self.truth.pair(self.photos)
        for position, photo in enumerate(self.photos):
            if not self.truth:
                counted = position if photo._place else position + 1  # a Dataset counts records from 0
                yield position, photo, counted if photo.image_id is None else photo.image_id
                continue
            image_id = self.truth.image_id(photo)
            if image_id is not None and claimed.setdefault(image_id, photo.name) != photo.name:
                raise DataError(
                    f"{claimed[image_id]} and {photo.name} both match image {image_id} of the annotations. "
                    "Give only the one that they describe."
                    + (
                        " If records share an image/source_id, give the records as the annotations too."
                        * bool(photo._place)
                    )
                )
            yield position, photo, image_id

    def _picture_path(self, photo: Photo) -> Path:
        name = photo.name
        if Path(name).suffix.lower() not in (".jpg", ".jpeg", ".png"):
            name += ".jpg"
            while name in self.photos.files:
                name += ".jpg"
        return self.out / PICTURES / name

    def _draw(self, photo: Photo, pixels: np.ndarray, rows: Sequence[Any], ledger: Ledger) -> None:
        picture = draw_boxes(pixels, [row for row in rows if row[1] >= self.min_score], self.detector.categories)
        path = self._picture_path(photo)
        ledger.write(path, encoded(picture, path.suffix))

    def write_results(self, outcome: Outcome) -> list[dict[str, Any]]:
        """Write, and return, COCO results with every score. The pictures that an earlier run left are removed."""
        names = self.detector.categories
        ids = self.truth.category_ids(names) if self.truth else {own: own for own in names}
        image_ids = distinct_ids(*([result[key] for result in outcome.results] for key in ("image_id", "position")))
        detections = [
            {
                "image_id": image_id,
                "file_name": result["name"],
                "category_id": ids[category],
                "bbox": [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 6),
            }
            for image_id, result in zip(image_ids, outcome.results)
            for (x1, y1, x2, y2), score, category in result["found"]
            if category in ids
        ]
        ledger = self._ledger()
        ledger.write(self.out / RESULTS, json.dumps(detections).encode())
        ledger.remove_earlier()
        return detections


def _merge(shares: Sequence[Mapping[str, Any]]) -> Outcome:
    return Outcome(
        sorted((result for share in shares for result in share["results"]), key=lambda result: result["position"]),
        sorted(failure for share in shares for failure in share["failures"]),
        sum(share["unlisted"] for share in shares),
    )
