import struct

import numpy as np
import pytest

pytest.importorskip("pose_format")

import ipu
from ipu.data import read_pose


def pose_file(fps=29.97):
    """Format 0.2: two frames of one person with one point, which the second frame lacks."""

    def text(value):
        return struct.pack("<H", len(value)) + value

    header = struct.pack("<f4H", 0.2, 64, 48, 0, 1) + text(b"body") + text(b"XYC") + struct.pack("<3H", 1, 0, 0)
    return header + text(b"nose") + struct.pack("<fIH6f", fps, 2, 1, 1, 2, 3, 4, 0.5, 0)


@pytest.mark.parametrize("stem", ["openpose", "hand", "holistic"])
def test_each_format_reads_as_recorded(golden, stem):
    pose, recorded = read_pose(golden / "pose" / f"{stem}.pose"), np.load(golden / "pose" / f"{stem}.npz")
    for ours, key in zip((*pose, pose.mask), ("data", "confidence", "fps", "valid")):
        np.testing.assert_array_equal(ours, recorded[key])


def test_a_file_written_byte_by_byte(tmp_path):
    (tmp_path / "a.pose").write_bytes(pose_file())
    pose = read_pose(tmp_path / "a.pose")
    assert pose.data.tolist() == [[[[1, 2]]], [[[3, 4]]]]
    assert pose.mask.ravel().tolist() == [True, True, False, False]
    assert pose.fps == pytest.approx(29.97)


@pytest.mark.parametrize("content", [b"", b"not a pose at all", pose_file()[:20], pose_file()[:-3], pose_file(fps=0)])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "bad.pose").write_bytes(content)
    with pytest.raises(ipu.Error, match="bad.pose"):
        read_pose(tmp_path / "bad.pose")
