"""Synthetic KITTI files."""

import numpy as np

SIZES = {  # height, width, length
    "Car": (1.5, 1.6, 3.9),
    "Van": (2.0, 1.9, 4.8),
    "Truck": (3.0, 2.6, 10.0),
    "Pedestrian": (1.8, 0.6, 0.9),
    "Person_sitting": (1.3, 0.6, 0.8),
    "Cyclist": (1.7, 0.6, 1.8),
}
CLAIMED_AS = {"Van": "Car", "Truck": "Car", "Person_sitting": "Pedestrian"}
# The laser's (forward, left, up) becomes the camera's (right, down, forward), with no offset.
CALIBRATION = """\
P2: 700 0 600 0 0 700 180 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0
"""


def line(kind="Car", *, truncated=0, occluded=0, bbox=(100, 100, 200, 150), at=(0, 1.5, 10), score=None):
    """A label 1.5 high, 2 wide and 4 long, with its length across the picture."""
    return _line(kind, truncated, occluded, [0, *bbox, 1.5, 2, 4, *at, 0, *([] if score is None else [score])])


def write_frames(folder, frames):
    folder.mkdir(parents=True, exist_ok=True)
    for number, lines in enumerate(frames):
        (folder / f"{number:06}.txt").write_text("".join(lines))
    return folder


def street(seed, frames, score_digits):
    """Label and result lines with crowds, duplicates, confused classes, small boxes and DontCare regions."""
    rng = np.random.RandomState(seed)  # its stream is the same in every NumPy
    labels, results = [[] for _ in range(frames)], [[] for _ in range(frames)]
    for truths, found in zip(labels, results):
        for _ in range(rng.randint(12)):
            kind = rng.choice(list(SIZES), p=[0.4, 0.1, 0.05, 0.25, 0.05, 0.15])
            values = _object(rng, kind)
            for _ in range(rng.choice([1, 1, 1, 2])):
                values = _nudged(rng, values, 0.06)
                values[1:5] = values[1:5].round()  # so that some heights are exactly 25 or 40
                truncated, occluded = rng.choice([0, 0, 0, 0, 0.15, 0.3, 0.5, 0.8]), rng.choice([0, 0, 0, 1, 2, 3])
                truths.append(_line(kind, truncated, occluded, values))
            for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
                name = CLAIMED_AS.get(kind, kind) if rng.rand() < 0.9 else "Cyclist"
                error = rng.uniform(0.01, 0.1)
                score = round(1 - 8 * error + rng.normal(0, 0.25), score_digits)
                found.append(_line(name, -1, -1, [*_nudged(rng, values, error), score]))
        for _ in range(rng.randint(4)):
            kind = rng.choice(["Car", "Pedestrian", "Cyclist"])
            values = _object(rng, kind)
            found.append(_line(kind, -1, -1, [*values, round(rng.rand(), score_digits)]))
            if rng.rand() < 0.5:
                region = _nudged(rng, values, 0.15)[1:5] + np.array([0, 0, 40, 20])
                truths.append(_line("DontCare", -1, -1, [-10, *region, -1, -1, -1, -1000, -1000, -1000, -10]))
    return labels, results


def _object(rng, kind):
    left, top, height = rng.uniform([50, 100, 18], [1000, 200, 90])
    place = rng.uniform([-20, 1, 5, -np.pi], [20, 2, 60, np.pi])
    return np.array([rng.uniform(-np.pi, np.pi), left, top, left + 60, top + height, *SIZES[kind], *place])


def _nudged(rng, values, error):
    height, width, length = values[5:8]
    scale = np.array([8, 60, 40, 60, 40, height, width, length, width, height, width, 1])
    return values + scale * rng.normal(0, error, len(values))


def _line(kind, truncated, occluded, values):
    return f"{kind} {truncated} {occluded} {' '.join(f'{value:.4f}' for value in values)}\n"
