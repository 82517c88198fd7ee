"""The detector: a picture in, and its boxes out."""

from __future__ import annotations

import base64
import binascii
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ipu.data.pixels import read_photo
from ipu.errors import DataError
from ipu.jobs.detector import Boxes, Detector
from ipu.runtime.open_shapes import Port
from ipu.serve.errors import Refused
from ipu.serve.service import Service
from ipu.serve.tensors import DTYPES, TensorModel, check_tensors
from ipu.serve.web import json_response, read_body, read_form, while_connected
from ipu.serve.worker import Job, Worker

_USUAL_PHOTO = (480, 640, 3)  # its canvas is compiled before the server is ready
_ENCODED, _PIXELS = Port(DTYPES["BYTES"], [1]), Port(DTYPES["UINT8"], ["height", "width", 3])


class _Picture(Job):
    def __init__(self, content: bytes | np.ndarray) -> None:
        super().__init__()
        self.content = content


class ServedDetector(Worker[_Picture], TensorModel):
    """Pictures wait as they came, which is far smaller than decoded. All that wait go through one stream."""

    platform, usage = "popart", "/v1/detect"

    def __init__(self, service: Service, detector: Detector, min_score: float) -> None:
        detector(np.zeros(_USUAL_PHOTO, np.uint8))
        self._detector, self.min_score = detector, min_score
        self.summary = f"The detector gives the boxes with a score of {min_score:g} or more."
        self.inputs = {"image": _ENCODED}
        self.outputs = {
            "boxes": Port(DTYPES["FP32"], ["found", 4]),
            "scores": Port(DTYPES["FP32"], ["found"]),
            "categories": Port(DTYPES["INT32"], ["found"]),
            "names": Port(DTYPES["BYTES"], ["found"]),
        }
        super().__init__(service)

    async def detect(self, picture: bytes | np.ndarray, min_score: float) -> dict[str, np.ndarray]:
        found: Boxes = await self.submit(_Picture(picture))
        boxes, scores, categories = (column[found.scores >= min_score] for column in found)
        names = np.array([self._detector.categories.get(key, str(key)) for key in categories.tolist()], object)
        return {"boxes": boxes, "scores": scores, "categories": categories, "names": names}

    async def infer(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        has_pixels = "image" in arrays and arrays["image"].dtype == np.uint8
        check_tensors(arrays, {"image": _PIXELS if has_pixels else _ENCODED})
        if not arrays["image"].size:
            raise Refused("The input 'image' has no pixels.")
        picture = arrays["image"] if has_pixels else arrays["image"][0]
        if isinstance(picture, str):
            try:
                picture = base64.b64decode("".join(picture.split()), validate=True)
            except (binascii.Error, ValueError):
                raise Refused("In JSON, 'image' is a picture's bytes in base64. No file or URL is opened.") from None
        return await self.detect(picture, self.min_score)

    def turn(self) -> None:
        jobs = self.pending()
        self.started(jobs)
        self.isolating(jobs, self._stream)

    def _stream(self, jobs: Sequence[_Picture]) -> None:
        for job, found in self._detector.stream(_decoded(jobs)):
            self.metrics.rows.inc()
            job.finish(found)

    def close(self) -> None:
        super().close()
        self._detector.close()


def _decoded(jobs: Sequence[_Picture]) -> Iterator[tuple[_Picture, np.ndarray]]:
    for job in (job for job in jobs if not job.future.done()):
        try:
            yield job, read_photo(job.content, name="The image") if isinstance(job.content, bytes) else job.content
        except DataError as error:
            job.fail(error)


class DetectionRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.routes = [Route("/v1/detect", self.detect, methods=["POST"])]

    async def detect(self, request: Request) -> Response:
        """The body is the picture, or a form whose one field is the picture's file."""
        model = self._service.model_as(ServedDetector)
        min_score = _min_score(request.query_params, model.min_score)
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            files = [value for _, value in await read_form(request)]
            if len(files) != 1 or not isinstance(files[0], bytes):
                raise Refused("The form must have one field, with the picture's file. No path or URL is opened.")
            picture = files[0]
        else:
            picture = await read_body(request, self._service.max_body)
        found = await while_connected(request, model.detect(picture, min_score))
        rows = zip(*(column.tolist() for column in found.values()))
        return json_response({"detections": [dict(zip(("box", "score", "category", "name"), row)) for row in rows]})


def _min_score(query: Mapping[str, Any], default: float) -> float:
    for name in set(query) - {"min_score"}:
        raise Refused(f"{name!r} is not supported.", param=name, code="unsupported_parameter")
    try:
        if 0 <= (score := float(query.get("min_score", default))) <= 1:
            return score
    except ValueError:
        pass
    raise Refused("min_score must be a number from 0 to 1.", param="min_score")
