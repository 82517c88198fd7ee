import math
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.builder.roi_align import pyramid_align

MODULE = sys.modules[pyramid_align.__module__]
WAYS = {"products": math.inf, "gathers": 0}


def pooled(x, rois, **options):
    with bF.Graph() as graph:
        inputs = [bF.placeholder(value.dtype, value.shape) for value in (x, rois)]
        y = bF.roi_align(*inputs, **options)
    with ipu.Session(graph, {"y": y}, device="sim") as session:
        return session.run(dict(zip(inputs, (x, rois))))["y"]


def bilinear(x, row, column):
    height, width = x.shape[1:]
    if not (-1 <= row <= height and -1 <= column <= width):
        return np.zeros(len(x))
    return np.array([np.interp(row, range(height), [np.interp(column, range(width), r) for r in c]) for c in x])


def sample_by_sample(x, roi, size, ratio, aligned):
    start = roi[1::-1] - 0.5 * aligned
    length = np.maximum(roi[:1:-1] - roi[1::-1], -np.inf if aligned else 1) / size
    counts = [ratio or max(math.ceil(side), 0) for side in length]
    result = np.zeros((len(x), *size))
    for cell in np.ndindex(*size):
        for sample in np.ndindex(*counts):
            result[:, cell[0], cell[1]] += bilinear(x, *(start + (cell + np.add(sample, 0.5) / counts) * length))
    return result / max(math.prod(counts), 1)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("aligned, expected", [(True, [[5, 6], [9, 10]]), (False, [[7.5, 8.5], [11.5, 12.5]])])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_both_coordinate_modes(way, aligned, expected, dtype, monkeypatch):
    monkeypatch.setattr(MODULE, "_GATHER_COST", WAYS[way])
    x, rois = np.arange(16, dtype=dtype).reshape(1, 1, 4, 4), np.array([[[1, 1, 3, 3]]], dtype)
    result = pooled(x, rois, output_size=2, sampling_ratio=1, aligned=aligned)
    assert result.dtype == dtype
    assert result.tolist() == [[[expected]]]


# No sample of these boxes falls exactly on the edge at which it stops counting, where rounding would decide.
COORDINATE = st.integers(-12, 30).map(lambda n: n / 2 + 0.0625 + 2**-10)


@given(
    boxes=st.lists(st.tuples(*[COORDINATE] * 4), min_size=2, max_size=2),
    shape=st.tuples(st.integers(1, 6), st.integers(1, 6)),
    size=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    ratio=st.integers(0, 2),
    aligned=st.booleans(),
    way=st.sampled_from(list(WAYS)),
)
def test_equals_the_mean_of_the_samples(boxes, shape, size, ratio, aligned, way):
    x, rois = np.random.default_rng(0).normal(size=(2, 2, *shape)), np.array(boxes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MODULE, "_GATHER_COST", WAYS[way])
        options = {"output_size": size, "sampling_ratio": ratio, "aligned": aligned, "spatial_scale": 0.5}
        result = pooled(np.float32(x), np.float32(2 * rois[:, None]), **options)
    expected = [[sample_by_sample(*pair, size, ratio, aligned)] for pair in zip(x, rois)]
    np.testing.assert_allclose(result, expected, atol=1e-5)


@pytest.mark.parametrize("way, ratio", [("products", 0), ("products", 2), ("gathers", 2)])
def test_a_box_that_is_not_finite_gives_zeros_and_spares_the_others(way, ratio, monkeypatch):
    monkeypatch.setattr(MODULE, "_GATHER_COST", WAYS[way])
    rois = np.float32([[[math.nan, 0, 2, 2], [0, 0, math.inf, 2], [1, 1, 3, 3]]])
    result = pooled(np.ones((1, 1, 4, 4), np.float32), rois, output_size=1, sampling_ratio=ratio)
    assert result.ravel().tolist() == [0, 0, 1]


@pytest.mark.parametrize("ratio", [0, 2])
def test_no_tensor_is_much_larger_than_the_map_or_the_result(ratio):
    with bF.Graph() as graph:
        x, rois = bF.placeholder("float32", [1, 256, 200, 336]), bF.placeholder("float32", [1, 1000, 4])
        bF.roi_align(x, rois, output_size=7, sampling_ratio=ratio)
    assert max(info.nbytes for info in graph.model.info.values()) <= x.info.nbytes * 1.001


def test_no_boxes():
    with bF.Graph():
        assert bF.roi_align(np.ones((1, 3, 4, 4)), np.ones((1, 0, 4)), output_size=(2, 5)).shape == (1, 0, 3, 2, 5)


@pytest.mark.parametrize(
    "rois, options, message",
    [
        ((5, 4), {}, r"boxes \[B,R,4\]; got float32\[1, 3, 4, 4\], float32\[5, 4\]"),
        ((2, 5, 4), {}, r"boxes \[B,R,4\]"),
        ((1, 5, 4), {"output_size": 0}, "output_size"),
        ((1, 5, 4), {"spatial_scale": 0}, "spatial_scale"),
        ((1, 5, 4), {"sampling_ratio": 1.5}, "sampling_ratio"),
    ],
)
def test_refusals(rois, options, message):
    with bF.Graph(), pytest.raises(ipu.Error, match=f"roi_align: .*{message}"):
        bF.roi_align(bF.ones([1, 3, 4, 4]), bF.ones(rois), **{"output_size": 2, **options})
