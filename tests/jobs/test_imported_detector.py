"""`ipu detect` with an ONNX file or a bundle. The model finds each red pixel, so the right boxes are known."""

import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from PIL import Image

import ipu
from ipu.cli import main
from ipu.jobs import Detector
from support.commands import json_in
from support.onnx_models import parse

PICTURES = {
    "float[3, 32, 64]": "red = Gather(image, zero)",
    "float[batch, 3, height, width]": "one_ = Gather(image, zero) red = Gather(one_, zero)",
    "uint8[1, 32, 64, 3]": "f = Cast<to=1>(image) s = Div(f, full) o = Gather(s, zero) red = Gather<axis=2>(o, zero)",
}
OUTPUTS = {
    "apart": (
        "float[n, 4] a, int64[n] b, float[n] c",
        "a = Identity(box) b = Cast <to = 7> (label) c = Identity(score)",
    ),
    "batched": (
        "float[1, n] det_classes, float[1, n] det_scores, float[1, n, 4] det_boxes",
        "det_classes = Unsqueeze(label, first) det_scores = Unsqueeze(score, first) det_boxes = Unsqueeze(box, first)",
    ),
    "six": ("float[n, 6] rows", "rows = Concat <axis = 1> (box, scores, labels)"),
    "seven": (
        "float[n, 7] rows",
        "images = Sub(labels, labels) rows = Concat <axis = 1> (images, box, labels, scores)",
    ),
    "raw": ("float[n, 5] rows", "rows = Concat <axis = 1> (box, scores)"),
    "fractional": ("float[n, 6] rows", "rows = Concat <axis = 1> (box, scores, scores)"),
}


def model(folder, picture="float[3, 32, 64]", outputs="apart", **metadata):
    """A box of 4 x 2 from each pixel that is over half red. Its score is how red, and its class 1."""
    text = f"""g ({picture} image) => ({OUTPUTS[outputs][0]}) {{
        {PICTURES[picture]}
        mask = Greater(red, half)
        found = NonZero(mask)
        places = Transpose(found)
        score = GatherND(red, places)
        corners = Gather <axis = 1> (places, twice)
        starts = Cast <to = 1> (corners)
        box = Add(starts, sides)
        label = Ceil(score)
        scores = Unsqueeze(score, second)
        labels = Unsqueeze(label, second)
        {OUTPUTS[outputs][1]}
    }}"""
    floats = {"half": np.float32(0.5), "full": np.float32(255), "sides": np.float32([0, 0, 4, 2])}
    proto = parse(text, zero=0, first=[0], second=[1], twice=[1, 0, 1, 0], **floats)
    onnx.helper.set_model_props(proto, metadata)
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def photo(*dots):
    pixels = np.zeros((32, 64, 3), np.uint8)
    for x, y, red in dots:
        pixels[y, x, 0] = red
    return pixels


def detect(folder, *words):
    (folder / "photos").mkdir(exist_ok=True)
    Image.fromarray(photo((10, 20, 255))).save(folder / "photos/a.png")
    Image.fromarray(photo()).save(folder / "photos/b.png")
    return CliRunner().invoke(
        main, ["detect", *map(str, [folder / "photos", "--out", folder / "out", "--json", *words])]
    )


@pytest.mark.parametrize(
    ("picture", "outputs"),
    [*((x, "apart") for x in PICTURES), *(("float[3, 32, 64]", x) for x in ("batched", "six", "seven"))],
)
def test_each_form_of_input_and_output(tmp_path, picture, outputs):
    with Detector(model(tmp_path, picture, outputs), size=64, device="sim") as detector:
        two, one, none = map(detector, (photo((10, 20, 153), (40, 5, 204)), photo((10, 20, 153)), photo()))

    np.testing.assert_allclose(two.boxes, [[40, 5, 44, 7], [10, 20, 14, 22]])
    np.testing.assert_allclose(two.scores, [0.8, 0.6])
    assert (two.categories.tolist(), one.boxes.tolist(), none.boxes.shape) == ([1, 1], [[10, 20, 14, 22]], (0, 4))


def test_boxes_are_in_the_photographs_pixels(tmp_path):
    pixels = np.zeros((64, 80, 3), np.uint8)  # scaled by half, it fills 32 x 40 of the model's 32 x 64
    pixels[40:42, 20:22, 0] = 255

    with Detector(model(tmp_path), device="sim") as detector:
        np.testing.assert_allclose(detector(pixels).boxes, [[20, 40, 28, 44]])


def test_the_command_takes_names_from_the_file(tmp_path):
    result = detect(tmp_path, "--model", model(tmp_path, names="{0: 'no', 1: 'red dot'}"))

    assert json_in(result.stdout)["found"] == {"a.png": {"red dot": 1}, "b.png": {}}
    assert [row["bbox"] for row in json.loads((tmp_path / "out/detections.json").read_text())] == [[10, 20, 4, 2]]


@pytest.mark.parametrize(("file", "text"), [("names.txt", "\ufeffno\r\ndot\r\n"), ("data.yaml", "names: [no, dot]")])
def test_the_command_takes_a_bundle_and_names(tmp_path, file, text):
    ipu.compile(model(tmp_path), bounded=True).save(tmp_path / "bundle")
    (tmp_path / file).write_bytes(text.encode())

    result = detect(tmp_path, "--model", tmp_path / "bundle", "--classes", tmp_path / file, "--ipus", 2)

    assert json_in(result.stdout)["found"] == {"a.png": {"dot": 1}, "b.png": {}}


@pytest.mark.parametrize(
    ("made", "words", "message"),
    [
        ({"outputs": "raw"}, [], "which are not detections"),
        ({"names": "['only']"}, [], "class 1, which has no name"),
        ({}, ["--size", 128], "takes 32 x 64 pixels"),
    ],
)
def test_a_model_that_does_not_suit_says_why(tmp_path, made, words, message):
    result = detect(tmp_path, "--model", model(tmp_path, **made), *words)

    assert result.exit_code == 1
    assert message in " ".join(result.output.split())


def test_rows_in_another_order_are_not_taken_for_detections(tmp_path):
    detector = Detector(model(tmp_path, outputs="fractional"), device="sim")

    with detector, pytest.raises(ipu.Error, match="a class that is not whole"):
        detector(photo((1, 1, 200)))
