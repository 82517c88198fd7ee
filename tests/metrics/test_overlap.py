import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ipu
from ipu.metrics import overlap, pairwise_iou3d

# Whole numbers and eighths of a turn make shared edges and corners common.
positions = st.integers(-3, 3) | st.floats(-3, 3, width=32)
sizes = st.integers(1, 4) | st.floats(0.125, 6, width=32)
headings = st.integers(-8, 8).map(lambda eighths: eighths * np.pi / 4) | st.floats(-7, 7, width=32)
boxes = st.tuples(positions, positions, st.floats(-1, 1, width=32), sizes, sizes, sizes, headings)


def corners(box):
    centre, turn = complex(*box[:2]), np.exp(1j * box[6])
    return [centre + turn * complex(x * box[3], y * box[4]) / 2 for x, y in [(1, 1), (-1, 1), (-1, -1), (1, -1)]]


def edges(polygon):
    return zip(polygon, polygon[1:] + polygon[:1])


def clipped_iou(a, b):
    """By Sutherland and Hodgman's polygon clipping."""
    polygon = corners(a)
    for start, end in edges(corners(b)):
        kept = []
        for p, q in edges(polygon):
            p_left, q_left = (((point - start) / (end - start)).imag for point in (p, q))
            kept += [p] * int(p_left >= 0)
            if (p_left >= 0) != (q_left >= 0):
                kept.append(p + (q - p) * p_left / (p_left - q_left))
        polygon = kept
    area = sum((p.conjugate() * q).imag for p, q in edges(polygon)) / 2
    shared = area * max(0, min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2))
    return shared / (np.prod(a[3:6]) + np.prod(b[3:6]) - shared)


@settings(max_examples=100)
@given(st.lists(boxes, min_size=1, max_size=6), st.lists(boxes, min_size=1, max_size=6))
def test_iou_equals_polygon_clipping(a, b):
    assert_allclose(pairwise_iou3d(a, a + b), [[clipped_iou(p, q) for q in a + b] for p in a], atol=1e-6)


@pytest.mark.parametrize("batch", [7, 1 << 15])
def test_the_sweep_finds_each_overlapping_pair_of_a_group_once(monkeypatch, batch):
    monkeypatch.setattr(overlap, "_BATCH", batch)
    rng = np.random.RandomState(0)
    low = rng.randint(-20, 20, (2, 300, 2))
    a, b = np.concatenate([low, low + rng.choice([0, 1, 3, 40], low.shape)], axis=-1).astype(float)
    a_group, b_group = rng.choice([0, 1, 300, 70_000], (2, 300))
    touching = (np.maximum(a[:, None, :2], b[:, :2]) < np.minimum(a[:, None, 2:], b[:, 2:])).all(axis=-1)
    pairs = overlap.aligned_pairs(a, a_group, b, b_group)
    expected = np.argwhere(touching & (a_group[:, None] == b_group))
    assert sorted(map(list, zip(pairs.truth, pairs.prediction))) == expected.tolist()


def test_no_boxes():
    assert pairwise_iou3d([], np.ones((2, 7))).shape == (0, 2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.ones((2, 4)), r"b has shape \[2, 4\]; expected \[N, 7\]"),
        ([[1] * 7, [np.nan] * 7], r"b\[1\] is .*finite"),
        ([["wide"] * 7], "not an array of numbers"),
    ],
)
def test_refusals(bad, message):
    with pytest.raises(ipu.Error, match=message):
        pairwise_iou3d(np.ones((1, 7)), bad)
