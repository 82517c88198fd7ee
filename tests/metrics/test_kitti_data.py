import json
import pickle
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal

import ipu
from ipu.cli import main
from ipu.data import KittiDatabase, read_kitti_calibration, read_kitti_labels, read_kitti_scan, write_kitti_database
from support.kitti_files import CALIBRATION, line, write_frames

DONT_CARE = "DontCare -1 -1 -10 1 2 3 4 -1 -1 -1 -1000 -1000 -1000 -10\n"
# The default label covers x 9 to 11, y -2 to 2 and z -1.5 to 0.
SCAN = np.array([[10, 1.9, -1, 0.1], [11.1, 0, -1, 0.2], [10, 0, 0, 0.3], [10, 0, 0.1, 0.4]], "<f4")


@pytest.fixture
def root(tmp_path):
    training = tmp_path / "kitti" / "training"
    labels = [[DONT_CARE, line(), line("Forklift", occluded=3, at=(0, 1.5, 50))], [], [line("Tram", truncated=0.3)]]
    write_frames(training / "label_2", labels)
    write_frames(training / "calib", [[CALIBRATION]] * 3)
    (training / "velodyne").mkdir()
    for frame in range(3):
        SCAN.tofile(training / "velodyne" / f"{frame:06}.bin")
    return training.parent


def test_real_frames_match_lingvo(golden, tmp_path):
    folder = golden / "kitti"
    write_kitti_database(folder, tmp_path / "objects.db")
    stored = {(item.frame, item.position): item for item in KittiDatabase(tmp_path / "objects.db")}
    assert [len(item.points) for item in stored.values()] == [377, 71, 9, 18]
    with np.load(folder / "arrays.npz") as archive:
        arrays = dict(archive)
    for frame in json.loads((folder / "cases.json").read_text())["frames"]:
        name = frame["name"]
        labels = read_kitti_labels(folder / "label_2" / f"{name}.txt")
        calibration = read_kitti_calibration(folder / "calib" / f"{name}.txt")
        scan = read_kitti_scan(folder / "velodyne" / f"{name}.bin")
        assert scan.shape == (frame["points"], 4)
        for matrix in ("velo_to_camera", "camera_to_velo", "velo_to_image"):
            assert_allclose(getattr(calibration, matrix), arrays[f"{name}/{matrix}"], rtol=0, atol=1e-5)
        objects = [item for item in frame["objects"] if item["has_3d_info"]]
        for field in ("type", "truncated", "occluded", "alpha", "bbox", "dimensions", "location", "rotation_y"):
            assert getattr(labels, field).tolist() == [item[field] for item in objects]
        assert labels.dont_care.tolist() == [item["bbox"] for item in frame["objects"] if item not in objects]
        assert_allclose(labels.boxes(calibration), [item["bbox3d"] for item in objects], rtol=0, atol=1e-5)
        point, owner = arrays[f"{name}/inside"].T
        for k, item in enumerate(objects):
            assert_allclose(stored[name, k].box, item["bbox3d"], rtol=0, atol=1e-5)
            assert_array_equal(stored[name, k].points, scan[point[owner == k]])


@pytest.mark.parametrize(
    "resave",
    [str, str.upper, lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").replace(" ", "\t"), str.rstrip],
    ids=["clean", "upper case", "windows", "no last newline"],
)
def test_two_objects_and_an_ignored_region(tmp_path, resave):
    (tmp_path / "0.txt").write_bytes(resave(line() + line(score=0.5) + DONT_CARE).encode())
    (tmp_path / "calib.txt").write_bytes(resave(CALIBRATION).encode())
    labels = read_kitti_labels(tmp_path / "0.txt")
    assert (labels.type.tolist(), labels.dont_care.tolist()) == (["Car", "Car"], [[1, 2, 3, 4]])
    assert_array_equal(labels.score, [np.nan, 0.5])
    box = labels.boxes(read_kitti_calibration(tmp_path / "calib.txt"))[0]
    assert_allclose(box, [10, 0, -0.75, 4, 2, 1.5, -np.pi / 2])


def test_difficulty_at_its_limits(tmp_path):
    cases = [
        ("easy", line(truncated=0.15, bbox=(0, 0, 9, 40.5))),
        ("moderate", line(bbox=(0, 0, 9, 40))),
        ("moderate", line(occluded=1)),
        ("hard", line(occluded=2, truncated=0.5)),
        ("unrated", line(bbox=(0, 0, 9, 25))),
    ]
    expected, lines = zip(*cases)
    assert tuple(read_kitti_labels(write_frames(tmp_path, [lines]) / "000000.txt").difficulty) == expected


@pytest.mark.parametrize(
    ("read", "content", "message"),
    [
        (read_kitti_labels, "\n" + line().replace(" ", ","), "line 2: found 1 fields"),
        (read_kitti_labels, line().replace(".", ","), "line 1: .*'0,0000'"),
        (read_kitti_labels, "0 3 " + line(), "line 1: this is a tracking label"),
        (read_kitti_labels, line().rsplit(" ", 2)[0], "line 1: found 13 fields"),
        (read_kitti_calibration, "calib_time: 09-Jan-2012 13:57:47\nR: 1 0 0 0 1 0 0 0 1", "raw recordings"),
        (
            read_kitti_scan,
            np.c_[np.random.RandomState(0).rand(64, 4), np.arange(64) % 32].astype("<f4").tobytes(),
            "five",
        ),
        (read_kitti_labels, line(score=np.nan), "must be finite"),
        (read_kitti_labels, line(occluded=0.5), "occlusion"),
        (read_kitti_labels, line().encode("utf-16"), "not UTF-8"),
        (read_kitti_labels, "x" * 70_000, "longer than the limit"),
        (read_kitti_calibration, CALIBRATION.replace("R0_rect", "R"), "has no R0_rect"),
        (read_kitti_calibration, CALIBRATION * 2, "line 4: P2 is given twice"),
        (read_kitti_calibration, CALIBRATION[:-3], "has 11 numbers; expected 12"),
        (read_kitti_calibration, CALIBRATION.replace("-1", "0"), "no inverse"),
        (read_kitti_scan, bytes(20), "cut short"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_files_are_named(tmp_path, read, content, message):
    (tmp_path / "bad").write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ipu.Error, match=f"bad.*{message}"):
        read(tmp_path / "bad")


def test_the_database_holds_every_class_and_selects(root, tmp_path):
    path = tmp_path / "odd #?% name.db"
    result = CliRunner().invoke(main, ["data", "kitti-db", str(root), "-o", str(path), "--json"])
    assert json.loads(result.stdout.splitlines()[-1])["Tram"] == {"easy": 0, "moderate": 1, "hard": 0, "unrated": 0}
    database = pickle.loads(pickle.dumps(KittiDatabase(path)))
    assert [(o.frame, o.position, o.type, o.difficulty, o.points.shape) for o in database] == [
        ("000000", 0, "Car", "easy", (2, 4)),
        ("000000", 1, "Forklift", "unrated", (0, 4)),
        ("000002", 0, "Tram", "moderate", (2, 4)),
    ]
    assert_array_equal(database[-1].points, SCAN[[0, 2]])
    for selection, expected in [
        ({"min_points": 2}, ["Car", "Tram"]),
        ({"types": "tram"}, ["Tram"]),
        ({"types": ["Car", "Forklift"], "difficulties": ["unrated", "moderate"]}, ["Forklift"]),
        ({"types": []}, []),
    ]:
        assert [item.type for item in KittiDatabase(path, **selection)] == expected


def test_a_split_chooses_frames(root, tmp_path):
    (tmp_path / "train.txt").write_text("2\n000002.png\n1\n")
    arguments = [root, "-o", tmp_path / "db", "--split", tmp_path / "train.txt"]
    assert "Tram" in CliRunner().invoke(main, ["data", "kitti-db", *map(str, arguments)]).stdout
    assert [item.frame for item in KittiDatabase(tmp_path / "db")] == ["000002"]


def test_a_failed_build_keeps_the_old_database_and_the_inputs(root, tmp_path):
    path, scan = tmp_path / "out" / "db", root / "training" / "velodyne" / "000002.bin"
    write_kitti_database(root, path)
    with pytest.raises(ipu.Error, match="also an input"):
        write_kitti_database(root, scan)
    scan.write_bytes(bytes(5))
    with pytest.raises(ipu.Error, match="000002.bin has 5 bytes"):
        write_kitti_database(root, path)
    scan.unlink()
    with pytest.raises(ipu.Error, match="000002.bin is missing"):
        write_kitti_database(root, path)
    assert (len(KittiDatabase(path)), list(path.parent.iterdir())) == (3, [path])


def test_other_files_and_versions_are_refused(root, tmp_path):
    path = tmp_path / "db"
    write_kitti_database(root, path)
    with pytest.raises(ipu.Error, match="choose from easy"):
        KittiDatabase(path, difficulties=["medium"])
    for pragma, message in [("user_version", "format version 2"), ("application_id", "not a database from")]:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"PRAGMA {pragma} = 2")
        with pytest.raises(ipu.Error, match=message):
            KittiDatabase(path)
    path.write_text(CALIBRATION)
    with pytest.raises(ipu.Error, match="not a database"):
        KittiDatabase(path)
