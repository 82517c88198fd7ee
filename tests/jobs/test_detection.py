"""`ipu detect` around a tiny DETR."""

import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ipu
from ipu.cli import main
from ipu.jobs import Detector
from ipu.models.architecture import fit
from ipu.models.detr import Detr
from support.detr import write_photo, write_tiny_detr


@pytest.fixture
def detect(tmp_path):
    model = write_tiny_detr(tmp_path / "model")

    def run(*arguments, out="out"):
        fixed = ["detect", "--model", model, "--size", 64, "--min-score", 0, "--out", tmp_path / out]
        result = CliRunner().invoke(main, [str(value) for value in (*fixed, *arguments)], catch_exceptions=False)
        results = tmp_path / out / "detections.json"
        result.detections = json.loads(results.read_text()) if results.exists() else None
        return result

    return run


@pytest.fixture
def photos(tmp_path):
    for index in range(7):
        write_photo(tmp_path / "photos" / f"{index}.jpg", *((48, 64), (64, 40), (50, 50))[index % 3], seed=index)
    return tmp_path / "photos"


def test_awkward_names_and_an_unreadable_file(detect, tmp_path):
    names = ["a/café [x].JPG", "b/café [x].JPG", "b/scan.tif"]
    for seed, name in enumerate(names):
        write_photo(tmp_path / "in" / name, seed=seed)
    (tmp_path / "in/broken.png").write_text("no picture")
    result = detect(tmp_path / "in")
    assert result.exit_code == 1 and "broken.png" in result.output and names[0] in result.output
    assert sorted({d["file_name"] for d in result.detections}) == names
    assert len({d["image_id"] for d in result.detections}) == 3
    for name in (*names[:2], "b/scan.tif.jpg"):
        assert Image.open(tmp_path / "out/pictures" / name).size == (64, 48)


def test_boxes_are_drawn_where_the_results_put_them(detect, tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "black.png")
    x, y, width, height = detect(tmp_path / "black.png").detections[0]["bbox"]
    assert x + width <= 400.01 and y + height <= 300.01
    assert np.asarray(Image.open(tmp_path / "out/pictures/black.png"))[int(y + height / 2), int(x)].any()


def test_exif_rotation_gives_the_upright_result(detect, tmp_path):
    upright = write_photo(tmp_path / "upright.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(upright).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "turned.png", exif=exif)
    boxes = [[d["bbox"] for d in detect(path).detections] for path in (upright, tmp_path / "turned.png")]
    assert boxes[0] == boxes[1] != []


def test_a_pipeline_with_replicas_finds_what_one_ipu_finds(detect, photos):
    alone, split = detect(photos).detections, detect(photos, "--ipus", 4, "--replicas", 2, out="split").detections
    assert [(d["file_name"], d["category_id"]) for d in alone] == [(d["file_name"], d["category_id"]) for d in split]
    np.testing.assert_allclose([d["bbox"] for d in alone], [d["bbox"] for d in split], atol=0.01)


def test_resume_does_only_the_rest(detect, photos, tmp_path, monkeypatch):
    whole = detect(photos).detections
    (journal,) = (tmp_path / "out/.progress").iterdir()
    journal.write_text("\n".join(journal.read_text().splitlines()[:5])[:-9])  # killed while writing the fourth
    fitted = []
    monkeypatch.setattr(Detr, "fit", lambda _, *sizes: fitted.append(sizes) or fit(*sizes))
    assert detect(photos, "--resume").detections == whole and len(fitted) == 4
    assert detect(photos, "--resume").detections == whole and len(fitted) == 4
    assert "size was 64" in detect(photos, "--resume", "--size", 96).output
    write_tiny_detr(tmp_path / "model", queries=5)
    assert "weights was" in detect(photos, "--resume").output
    assert "min_score was 0" in detect(photos, "--resume", "--min-score", 0.5).output  # the pictures would be stale


def test_annotations_give_their_ids_and_ap(detect, photos, tmp_path):
    best = detect(photos / "0.jpg", out="first").detections[0]
    truth = {
        "images": [{"id": 70, "file_name": "0.jpg", "width": 64, "height": 48}],
        "categories": [{"id": 9, "name": ("Cat", "Dog", "Bird")[best["category_id"]]}],
        "annotations": [{"id": 1, "image_id": 70, "category_id": 9, "bbox": best["bbox"]}],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    result = detect(photos, "--annotations", tmp_path / "truth.json")
    assert "AP 1.000" in result.output and "Passed over 6" in result.output
    assert (result.detections[0]["image_id"], result.detections[0]["category_id"]) == (70, 9)


def test_inputs_are_never_overwritten(detect, tmp_path):
    before = write_photo(tmp_path / "out/pictures/a.jpg").read_bytes()
    result = detect(tmp_path / "out/pictures")
    assert result.exit_code == 1 and "Choose another --out" in result.output
    assert (tmp_path / "out/pictures/a.jpg").read_bytes() == before


def test_another_kind_of_model_is_refused(detect, photos, tmp_path):
    (tmp_path / "model/config.json").write_text('{"model_type": "bert"}')
    assert "is not a detector" in detect(photos).output


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_a_photograph_keeps_its_proportions_on_one_of_five_canvases(height, width):
    canvas, filled = fit(height, width, 800)
    assert sorted(canvas) in ([800, 800], [800, 1088], [800, 1344])
    assert filled[0] <= canvas[0] and filled[1] <= canvas[1] and (filled[0] == canvas[0] or filled[1] == canvas[1])
    assert abs(filled[0] * width - filled[1] * height) <= max(height, width)


def test_help_imports_nothing_heavy():
    program = "import sys, ipu.cli; ipu.cli.main(['--help'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "detect" in printed and not {"onnx", "torch", "onnxruntime", "popart"} & set(printed)


def test_two_photographs_cannot_share_an_entry_of_the_annotations(detect, tmp_path):
    for folder in "ab":
        write_photo(tmp_path / "in" / folder / "0.jpg")
    truth = {"images": [{"id": 70, "file_name": "0.jpg"}], "categories": [{"id": 1, "name": "Cat"}], "annotations": []}
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    result = detect(tmp_path / "in", "--annotations", tmp_path / "truth.json")
    assert "a/0.jpg and b/0.jpg both match image 70" in result.output and result.detections is None


def test_a_converted_picture_does_not_replace_another(detect, tmp_path):
    write_photo(tmp_path / "in/scan.tif", 48, 64)
    write_photo(tmp_path / "in/scan.tif.jpg", 50, 50)
    detect(tmp_path / "in")
    assert sorted(Image.open(path).size for path in (tmp_path / "out/pictures").iterdir()) == [(50, 50), (64, 48)]


def test_a_mistyped_path_keeps_the_progress_and_the_bar_counts_everything(detect, photos, tmp_path, monkeypatch):
    (photos / "broken.jpg").write_text("no picture")
    assert "8/8" in detect(photos).output
    assert "There is no file or folder" in detect(tmp_path / "fotos").output
    monkeypatch.delattr(Detr, "detect")
    assert "8/8" in detect(photos, "--resume").output


def test_an_unwritable_folder_is_refused_before_the_model_is_read(detect, photos, tmp_path):
    (tmp_path / "model/config.json").unlink()
    assert "Cannot write" in detect(photos, out="photos/0.jpg/out").output


def test_a_name_that_the_terminal_cannot_show(detect, tmp_path):
    write_photo(tmp_path / "in/caf\udce9.jpg")  # Latin-1 bytes, as from an old archive
    assert "caf\\udce9.jpg" in detect(tmp_path / "in").output


def test_a_path_is_not_a_photograph(tmp_path):
    with Detector(write_tiny_detr(tmp_path), device="sim") as detector, pytest.raises(ipu.Error, match="read_photo"):
        detector("cat.jpg")


@pytest.mark.parametrize("typed, meant", [(["dtect"], "detect"), (["eval", "kiti"], "kitti")])
def test_a_misspelt_command_gets_a_suggestion(typed, meant):
    assert f"Did you mean '{meant}'?" in CliRunner().invoke(main, typed).output


@pytest.mark.parametrize("labelled, read", [((64, 48), (64, 48)), ((48, 64), (48, 64)), ((640, 480), (64, 48))])
def test_a_turned_photograph_is_read_as_it_was_annotated(detect, tmp_path, labelled, read):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (48, 64)).save(tmp_path / "phone.jpg", exif=exif)
    image = {"id": 1, "file_name": "phone.jpg", "width": labelled[0], "height": labelled[1]}
    (tmp_path / "truth.json").write_text(json.dumps({"images": [image], "categories": [{"id": 1, "name": "Cat"}]}))
    result = detect(tmp_path / "phone.jpg", "--annotations", tmp_path / "truth.json")
    assert Image.open(tmp_path / "out/pictures/phone.jpg").size == read
    assert ("annotated at 640x480" in result.output) == (labelled != read)
