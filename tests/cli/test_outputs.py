"""Every command owns its output: it holds a lock, replaces only its own files, and names one that it cannot write."""

import json
import os
import resource
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import ipu
from ipu import data, outputs
from ipu.cli import main
from ipu.jobs.training.shapes import write_shapes
from ipu.locks import locked
from support.detr import write_photo, write_tiny_detr

RELEASED = Path(__file__).parents[1] / "released/v1"
DETECT = "detect --model model --size 32 --device sim"
FILES = {
    "run": "run bundle --input in.npz --device sim -o wanted.npz",
    "plan": "plan bundle --picture wanted.png",
    "to-tfrecord": "data to-tfrecord coco.json -o wanted.tfrecord",
    "eval": "eval coco coco.json results.json --plot wanted.svg",
}
FOLDERS = {"compile": "compile bundle -o wanted", "detect": f"{DETECT} images --out wanted"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_tiny_detr(folder / "model")
    images = [{"id": n, "file_name": write_photo(folder / f"images/{n}.jpg", seed=n).name} for n in range(3)]
    box = {"id": 1, "image_id": 0, "category_id": 1, "bbox": [1, 1, 9, 9], "area": 81, "iscrowd": 0}
    coco = {"images": images, "annotations": [box], "categories": [{"id": 1, "name": "cat"}]}
    (folder / "coco.json").write_text(json.dumps(coco))
    (folder / "results.json").write_text(json.dumps([{**box, "score": 1}]))
    with ipu.builder.Graph() as graph:
        y = ipu.builder.placeholder("float32", [1, 1000], "x") * np.arange(1000, dtype="float32")
    ipu.compile(graph, {"y": y}).save(folder / "bundle")
    np.savez(folder / "in.npz", x=np.ones((1, 1000), "float32"))
    return folder


@pytest.fixture(autouse=True)
def here(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "here"))


def run(command, status=0):
    result = CliRunner().invoke(main, command.split(" "), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def contents(folder="."):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", [*FILES, *FOLDERS])
def test_a_second_run_or_a_full_disk_is_named_and_changes_nothing(name):
    command = {**FILES, **FOLDERS}[name]
    output = command.split()[-1]
    run(command)
    before = contents()
    with (outputs.own_file if name in FILES else outputs.own_folder)(output):
        assert "Another run is writing" in run(command, 1)
    assert contents() == before
    with room_for(1000):
        said = run(command, 1)
    assert f"Cannot write {output}" in said and "Make room" in said
    visible = {path: content for path, content in contents().items() if "/." not in path}
    assert visible == {path: content for path, content in before.items() if "/." not in path}
    assert not [*Path().rglob("*.partial"), *Path().rglob("*.lock")]


@pytest.mark.parametrize("name", FILES)
def test_a_named_file_is_replaced_and_stays_private(name):
    output = Path(FILES[name].split()[-1])
    output.write_text("old")
    output.chmod(0o600)
    run(FILES[name])
    assert output.stat().st_size > 1000 and output.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(
    ("name", "source"),
    [("run", "in.npz"), ("run", "bundle/weights.bin"), ("to-tfrecord", "coco.json"), ("eval", "results.json")],
)
def test_an_input_is_kept_under_any_name(name, source, link):
    link(source, FILES[name].split()[-1])
    assert "also an input" in run(FILES[name], 1)


def test_only_one_holds_a_lock_though_its_file_comes_and_goes():
    def add(_):
        with locked(Path("count.lock")):
            Path("count").write_text(str(int(Path("count").read_text()) + 1))

    Path("count").write_text("0")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(200)))
    assert Path("count").read_text() == "200" and not Path("count.lock").exists()


def test_a_forked_child_does_not_release_the_lock_and_a_killed_run_leaves_nothing_in_the_way():
    program = """
import os, sys
from ipu import Error, files, outputs
with outputs.own_file("wanted.npz"):
    if os.fork() == 0:
        sys.exit()
    os.wait()
    try:
        outputs.own_file("wanted.npz").__enter__()
    except Error:
        with files.atomic_path("wanted.npz") as partial:
            partial.touch()
            os._exit(9)
"""
    before = set(os.listdir())
    assert subprocess.run([sys.executable, "-c", program]).returncode == 9 and len(os.listdir()) == len(before) + 2
    run(FILES["run"])
    assert set(os.listdir()) == {*before, "wanted.npz"}


@pytest.mark.parametrize("name", ["pictures/1.jpg", "detections.json", ".progress/0.jsonl"])
def test_detect_keeps_a_file_of_the_users(name):
    own = Path("images", name)
    own.parent.mkdir(exist_ok=True)
    shutil.copy("images/2.jpg", own)
    before = contents()
    assert f"{own} was not written by ipu-deploy" in run(f"{DETECT} images --out images", 1)
    assert contents() == before


def test_detect_replaces_its_own_files_even_in_a_copy_but_not_one_that_was_edited():
    run(f"{DETECT} images --out first")
    shutil.copytree("first", "found", copy_function=shutil.copy)
    write_photo(Path("found/pictures/mine.png"))
    write_photo(Path("found/pictures/2.jpg"), seed=9)
    assert "2.jpg has been changed since" in run(f"{DETECT} images --out found", 1)
    assert "are kept, and not searched" in run(f"{DETECT} images/0.jpg --out found")
    assert sorted(os.listdir("found/pictures")) == ["0.jpg", "2.jpg", "mine.png"]
    assert {row["file_name"] for row in json.loads(Path("found/detections.json").read_text())} == {"0.jpg"}


def test_a_released_folder_is_ours_but_nothing_is_removed_on_its_looks_alone():
    shutil.copytree(RELEASED / "found", "found")
    shutil.copy(RELEASED / "detections.json", "found")
    Image.new("RGB", (8, 8)).save("found/pictures/mine.jpg", quality=90)
    write_photo(Path("found/pictures/2.png"))
    for number in (0, 2):
        write_photo(Path(f"{number}.png"), 40, 50)
    assert "2.png was not written by" in run(f"{DETECT} 2.png --out found", 1)
    for _ in range(2):
        run(f"{DETECT} 0.png --out found")
    assert sorted(os.listdir("found/pictures")) == ["0.png", "2.png", "mine.jpg"]
    with Image.open("found/pictures/0.png") as picture:
        assert picture.size == (50, 40)


@pytest.mark.parametrize("name", ["x.tfrecord", "x.tfrecord.gz", "x[1]"])
def test_another_count_of_shards_replaces_the_last(name):
    run(f"data to-tfrecord coco.json -o other/{name}2 --shards 2")
    others = shutil.copytree("other", "records") and set(os.listdir("other"))
    for count in (1, 5, 2, 1):
        run(f"data to-tfrecord coco.json -o records/{name} --shards {count}")
        written = set(os.listdir("records")) - others
        assert len(written) == count and others < set(os.listdir("records"))
        assert len(list(data.read_tfrecords([Path("records", file) for file in written]))) == 3


def test_shards_of_the_users_or_that_are_inputs_are_not_removed():
    data.write_tfrecords("theirs-00000-of-00002", [data.make_example({"a": 1})])
    run("data to-tfrecord coco.json -o ours.tfrecord")
    before = contents()
    assert "theirs-00000-of-00002 was not written by" in run("data to-tfrecord coco.json -o theirs", 1)
    assert "also an input" in run("data to-tfrecord ours.tfrecord -o ours.tfrecord --shards 2", 1)
    assert contents() == before


@pytest.mark.parametrize("code", ["\x1b[2J", "\x1b]0;title\x07", "\x9b2J", "\r", "\u202e"])
def test_control_characters_are_spelt_out(code):
    name = f"a{code}b"
    Path(f"{name}.npz").write_text("no arrays")
    Path("coco.json").write_text(Path("coco.json").read_text().replace('"cat"', json.dumps(name)))
    commands = {
        f"data to-tfrecord coco.json -o {name}": 0,
        "eval coco coco.json results.json --per-class": 0,
        f"compile bundle -o {name}/{name}": 1,
        f"run bundle --input {name}.npz -o out.npz": 1,
        f"run bundle --{name}": 2,
        name: 2,
    }
    for command, status in commands.items():
        result = CliRunner().invoke(main, command.split(" "), color=True, catch_exceptions=False)
        said = (result.stdout_bytes + (result.stderr_bytes or b"")).decode()
        shown = " ".join(name.split()) if command.startswith("eval") else name  # a class's white space is a space
        assert result.exit_code == status and code not in said and ascii(shown)[1:-1] in said, command


def test_detect_spells_out_the_names_that_it_finds():
    write_photo(Path("odd/cat\x1b[2J\n.png"))
    Path("odd/bad\x1b[2J\n.png").write_text("no picture")
    said = run(f"{DETECT} odd --out found", 1)
    assert "\x1b" not in said and r"cat\x1b[2J\n.png" in said and r"bad\x1b[2J\n.png" in said
    assert json.loads(Path("found/detections.json").read_text())[0]["file_name"] == "cat\x1b[2J\n.png"


def test_commands_that_share_a_folder_keep_each_others_files():
    write_shapes(Path("wanted/shapes.json"), 2, 0)
    for command in (FOLDERS["detect"], FOLDERS["compile"]):
        before = contents("wanted")
        run(command)
        assert before.items() <= contents("wanted").items()


def test_a_plot_never_replaces_one_of_the_datasets_pictures():
    write_photo(Path("yolo/a.png"))
    Path("yolo/a.txt").write_text("0 0.5 0.5 0.5 0.5")
    Path("none.json").write_text("[]")
    before = contents("yolo")
    for metric in ("coco", "voc"):
        assert "is also an input" in run(f"eval {metric} yolo none.json --plot yolo/a.png", 1)
    assert contents("yolo") == before


def test_annotations_of_other_photographs_leave_a_run_to_resume():
    run(FOLDERS["detect"])
    write_photo(Path("others/a.jpg"))
    before = contents("wanted")
    assert "lists none of them" in run(f"{DETECT} others --annotations coco.json --out wanted", 1)
    assert contents("wanted") == before


def test_an_album_with_only_pictures_is_told_why_it_seems_empty():
    write_photo(Path("album/pictures/a.jpg"))
    assert "album/pictures is not searched" in run(f"{DETECT} album --out album", 1)
