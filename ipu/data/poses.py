"""Body keypoints over time, and their preparation for a sign-activity detector."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ipu.errors import DataError, import_extra
from ipu.files import PathLike
from ipu.nested import NestedMap


class Pose(NamedTuple):
    """A point is present where its confidence is above zero. Elsewhere its coordinates mean nothing, and may be NaN."""

    data: np.ndarray  # [frames, people, points, axes]
    confidence: np.ndarray  # [frames, people, points]
    fps: float

    @property
    def mask(self) -> np.ndarray:
        """True for each coordinate in `data` that is present."""
        return np.broadcast_to(self.confidence[..., None] > 0, self.data.shape)

    def select(self, frames: Any, *, min_fps: float = 1) -> Pose:
        """The frames with these indices, at the rate that makes them last as long as before, or else `min_fps`."""
        data = self.data[frames]
        return Pose(data, self.confidence[frames], max(min_fps, self.fps * len(data) / max(len(self.data), 1)))


def read_pose(path: PathLike) -> Pose:
    """Read a .pose file of format 0.0, 0.1 or 0.2."""
    library, content = import_extra("pose_format", "pose"), Path(path).read_bytes()
    try:
        body = library.Pose.read(content).body
    except Exception as error:  # the library checks nothing, so damage fails wherever it is first felt
        raise DataError(f"{path} is not a .pose file, or is cut short ({error}).") from error
    if not 0 < body.fps < math.inf:
        raise DataError(f"{path} gives its frame rate as {body.fps}, so motion has no speed. Write it with its rate.")
    data, confidence = (np.array(np.ma.getdata(part), np.float32) for part in (body.data, body.confidence))
    return Pose(data, confidence, float(body.fps))


def optical_flow(pose: Pose) -> np.ndarray:
    """[frames - 1, people, points]: each point's speed, in units a second; 0 if either frame lacks the point."""
    present = pose.confidence > 0
    moves = np.diff(np.where(present[..., None], pose.data, 0), axis=0)
    return np.where(present[1:] & present[:-1], np.linalg.norm(moves, axis=-1) * pose.fps, 0).astype(np.float32)


def frame_dropout(frames: int, std: float, *, seed: Any = None) -> np.ndarray:
    """The sorted indices of the frames to keep: never fewer than two, since one has no motion.

    The fraction dropped is the size of a normal draw with deviation `std`, and every frame is as likely to go.
    `seed` is a number, or a NumPy Generator to draw from.
    """
    if not 0 <= std < math.inf:
        raise DataError(f"frame_dropout: the deviation must be finite and 0 or more, not {std}.")
    rng = np.random.default_rng(seed)
    kept = max(frames - int(abs(rng.normal(0, std)) * frames), min(frames, 2))
    return np.sort(rng.choice(frames, kept, replace=False))


def prepare_pose(pose: Pose, tags: Any, *, dropout_std: float = 0, seed: Any = None, min_fps: float = 1) -> NestedMap:
    """The first person's flow, `src` [frames - 1, points], and the tag of the frame that each move ends in, `tgt`."""
    tags = np.asarray(tags)
    frames, people = pose.data.shape[:2]
    if frames < 2 or not people:
        raise DataError(f"prepare_pose: motion needs 2 frames of a person; the pose has {frames} of {people} people.")
    if tags.shape != (frames,):
        raise DataError(
            f"prepare_pose: the pose has {frames} frames, so it needs as many tags, not {list(tags.shape)}."
        )
    kept = frame_dropout(frames, dropout_std, seed=seed)
    src = optical_flow(pose.select(kept, min_fps=min_fps))[:, 0]
    if not np.isfinite(src).all():
        move, point = np.argwhere(~np.isfinite(src))[0]
        raise DataError(
            f"prepare_pose: point {point} is present but not finite in frame {kept[move]} or {kept[move + 1]}. "
            "Give a missing point a confidence of 0."
        )
    return NestedMap(src=src, tgt=tags[kept[1:]])
