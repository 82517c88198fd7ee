"""COCO AP on the validation set, through the Detector that `ipu detect` uses."""

from __future__ import annotations

from typing import Any

from ipu import instances
from ipu.compiler.compilation import prepare
from ipu.data.samples import Dataset
from ipu.jobs.detector import Detector
from ipu.metrics import coco_ap
from ipu.runtime.rewritable import RewritableSession


class Validator(Detector):
    """A Detector whose model goes on training. It is compiled once, which takes minutes on a pod."""

    _sessions: dict[tuple[int, ...], Any]

    def _open(self, canvas: tuple[int, ...]) -> RewritableSession:
        graph, found = self._model.build(canvas)
        bundle = prepare(graph, found, ipus=self._ipus, precision=self._precision, writable=True)
        session = RewritableSession(bundle, device=self._device, replicas=self._replicas)
        session.take_weights(graph)  # so that the first evaluation after resuming is like any other
        return session

    def refresh(self) -> None:
        """Take up the model's present weights. The graph is built again, since it folds norms into them."""
        for canvas, session in self._sessions.items():
            session.take_weights(self._model.build(canvas)[0])


def evaluate(detector: Detector, dataset: Dataset) -> dict[str, float]:
    """COCO's twelve figures, on instance 0. Every instance takes a share of the pictures."""
    job = instances.current()
    samples = dataset.stream(instance=job.index, instances=job.count)
    results = [
        {"image_id": image_id, "category_id": category, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for image_id, found in detector.stream((sample.image_id, sample.image) for sample in samples)
        for (x1, y1, x2, y2), score, category in zip(*(values.tolist() for values in found))
    ]
    shares = job.gather(results)
    return {} if shares is None else coco_ap(dataset.to_coco(), [row for share in shares for row in share]).stats
