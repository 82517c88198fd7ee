"""The detector over HTTP gives what the Detector gives."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("tritonclient.http")

from tritonclient.utils import InferenceServerException
from urllib3 import encode_multipart_formdata

from ipu.data import read_photo
from ipu.jobs import Detector
from support.detr import write_photo, write_tiny_detr
from support.serving import serving


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    write_tiny_detr(folder / "model")
    for seed, height in enumerate((48, 40, 45)):
        write_photo(folder / f"{seed}.png", height, seed=seed)
    return folder


@pytest.fixture(scope="module")
def expected(folder):
    with Detector(folder / "model", size=64, device="sim") as detector:
        return {path.read_bytes(): detector(read_photo(path)) for path in sorted(folder.glob("*.png"))}


@pytest.fixture(scope="module")
def endpoint(folder):
    with serving("detect", "--model", folder / "model", "--size", 64, "--min-score", 0, "--replicas", 2) as endpoint:
        yield endpoint


def test_each_picture_gets_its_boxes_and_a_bad_one_harms_none(endpoint, expected):
    pictures = [*expected, next(iter(expected))[:200], b"/etc/hostname", *expected]
    with ThreadPoolExecutor(len(pictures)) as pool:
        answers = list(pool.map(lambda picture: endpoint.call("/v1/detect", picture), pictures))
    for picture, (status, answer) in zip(pictures, answers):
        if picture in expected:
            np.testing.assert_allclose([x["box"] for x in answer["detections"]], expected[picture].boxes, atol=1e-3)
            assert {x["name"] for x in answer["detections"]} <= {"cat", "dog", "bird"}
        else:
            assert status == 400 and answer["error"]["message"].startswith("The image: ")


def test_a_form_and_a_least_score(endpoint, expected):
    picture, boxes = next(iter(expected.items()))
    body, kind = encode_multipart_formdata({"file": ("a.png", picture)})
    for least, count in [(0, len(boxes.scores)), (boxes.scores[0] + 1e-3, 0)]:
        status, answer = endpoint.call(f"/v1/detect?min_score={least}", body, {"Content-Type": kind})
        assert (status, len(answer["detections"])) == (200, count)
    for query in ("min_score=2", "min_score=nan", "url=a"):
        assert endpoint.call(f"/v1/detect?{query}", picture)[1]["error"]["param"] == query.split("=")[0]
    for broken in (b"nonsense", encode_multipart_formdata({"file": "a.png"}, kind.split("=")[1])[0]):
        assert endpoint.call("/v1/detect", broken, {"Content-Type": kind})[0] == 400


def test_through_tritons_client(endpoint, expected, folder):
    picture, boxes = next(iter(expected.items()))
    forms = [(np.array([picture], object), True), (np.array([base64.b64encode(picture)], object), False)]
    for image, binary in [*forms, (read_photo(picture), True)]:
        found = endpoint.infer({"image": image}, "detect", binary)
        np.testing.assert_allclose(found["scores"], boxes.scores, atol=1e-5)
        assert found["categories"].tolist() == boxes.categories.tolist() and found["names"][0] in b"cat dog bird"
    with pytest.raises(InferenceServerException, match="No file or URL is opened"):
        endpoint.infer({"image": np.array([str(folder / "0.png")], object)}, "detect", binary=False)
