import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from ipu.cli import main
from ipu.metrics import read_waymo_objects
from support.eval_files import coco_dataset, coco_result, write_voc
from support.kitti_files import line, write_frames

DATA = Path(__file__).parents[1] / "data"
ODD_NAME = r"_$\odd$ [red]"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("instances.json").write_text(json.dumps(coco_dataset()), encoding="utf-8-sig")
    Path("results.json").write_text(json.dumps([coco_result(1, 1), coco_result(1, 2)]))

    write_voc(tmp_path, "a", [("dog", (1, 1, 9, 9), False), (ODD_NAME, (1, 1, 9, 9), False)])
    Path("dog.txt").write_text("a 0.5 1 1 9 9\n")

    write_frames(Path("kitti/label_2"), [[line()]] * 42)
    write_frames(Path("run/data"), [[line(score=1, at=(1, 1.5, 10))]] * 41)  # a 3D IoU of 0.6

    shutil.copy(DATA / "waymo_ground_truth.bin", "gt.bin")
    shutil.copy(DATA / "waymo_predictions.bin", "pd.bin")
    np.savez("both.npz", **read_waymo_objects("gt.bin", "pd.bin"))

    Path("maps/city").mkdir(parents=True)
    Path("guesses").mkdir()
    palette = Image.fromarray(np.array([[0, 1], [1, 255]], np.uint8))
    palette.putpalette(list(range(255, -1, -1)) * 3)
    palette.save("maps/city/a_ids.png")
    palette.convert("RGB").save("maps/city/a_colour.png")
    np.save("guesses/a.npy", [[0, 0], [1, 2]])


MIOU = "miou maps guesses --num-classes 3 --ignore-label 255 --label-suffix _ids"


def run(arguments, exit_code=0):
    result = CliRunner().invoke(main, ["eval", *arguments.split()], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def figures(arguments):
    return json.loads(run(f"{arguments} --json").splitlines()[-1])


@pytest.mark.parametrize(
    ("arguments", "row", "drawn"),
    [
        ("coco instances.json results.json --per-class", "toothbrush 0.00", "IoU 0.75"),
        ("voc . dog.txt", f"{ODD_NAME} 1 0.00 0.00", ODD_NAME),
        ("kitti kitti run", "Car 0.7 2D 100.00 100.00 100.00", "Car, 3D (official protocol)"),
        ("waymo gt.bin pd.bin", "OBJECT_TYPE_TYPE_SIGN_LEVEL_1 NaN NaN", "Pedestrian, APH"),
        (MIOU, "1 50.00 100.00 50.00", "class 1"),
    ],
    ids=["coco", "voc", "kitti", "waymo", "miou"],
)
def test_table_and_curves(arguments, row, drawn):
    assert row in " ".join(run(f"{arguments} --plot pr.svg").split())
    assert drawn in Path("pr.svg").read_text()


def test_coco():
    assert figures("coco instances.json results.json")["ap"] == pytest.approx(0.5)
    assert figures("coco instances.json results.json --detected-only")["ap"] == pytest.approx(1)
    assert "1 detections are left out" in run("coco instances.json results.json")


def test_voc():
    assert figures("voc . dog.txt")["per_class"]["dog"] == {"ap": 1, "ap11": 1, "objects": 1}


def test_kitti_says_which_protocol_is_which():
    output = run("kitti kitti run")
    assert output.index("1 labelled frames have no result") < output.index("Official") < output.index("Lingvo's")
    assert figures("kitti kitti run")["official"]["Car"]["3d"]["hard"] == 0
    loose = figures("kitti kitti run --iou car=0.5")
    assert loose["official"]["Car"]["3d"]["hard"] == loose["lingvo"]["Car"]["hard"] == 1
    assert loose["official"]["Cyclist"]["3d"]["hard"] is None
    Path("val.txt").write_text("000040\n000041\n")
    assert figures("kitti kitti run --split val.txt")["frames"] == 2


def test_waymo_from_objects_arrays_and_a_config():
    report = figures("waymo gt.bin pd.bin")
    assert report["VELOCITY_TYPE_PEDESTRIAN_SLOW_LEVEL_2"] == pytest.approx({"ap": 1, "aph": 0}, abs=1e-6)
    assert figures("waymo both.npz both.npz") == report
    assert list(figures("waymo gt.bin pd.bin --breakdown one_shard")) == ["ONE_SHARD_LEVEL_1", "ONE_SHARD_LEVEL_2"]
    Path("config.json").write_text('{"breakdown_generator_ids": ["ONE_SHARD"], "difficulties": [{}]}')
    assert figures("waymo gt.bin pd.bin --config config.json")["ONE_SHARD_LEVEL_2"]["ap"] == pytest.approx(2 / 3)


def test_miou():
    assert figures(MIOU) == {"mean_iou": 0.5, "iou": [0.5, 0.5, None], "correct": [1, 1, 0], "wrong": [1, 1, 0]}


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("coco results.json instances.json", 1, "expected a list"),
        ("coco results.json dog.txt", 1, "dog.txt is not valid JSON"),
        ("coco instances.json results.json --plot pr.jpeg", 1, "must end in .png"),
        ("kitti kitti run --iou 0.5", 2, "Car=0.5"),
        ("waymo gt.bin both.npz", 2, "two Objects files or two .npz"),
        ("waymo odd.npz both.npz", 1, "lacks ground_truth_bbox"),
        ("waymo both.npz text.npz", 1, "text.npz cannot be read"),
        ("miou maps guesses --num-classes 3", 1, "--label-suffix"),
        ("miou maps guesses --num-classes 3 --label-suffix _ids", 1, "a_ids.png: mean IoU: labels hold the id 255"),
        ("miou maps guesses --num-classes 3 --label-suffix _colour", 1, "holds RGB colours"),
        ("miou dog.txt guesses/a.npy --num-classes 3", 1, "dog.txt cannot be read"),
        (f"{MIOU} --plot maps/city/a_ids.png", 1, "also an input"),
    ],
)
def test_refusals(arguments, exit_code, message):
    np.savez("odd.npz", boxes=[1])
    Path("text.npz").write_text("1 2 3")
    assert message in run(arguments, exit_code)
