import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
import ipu.instances
from ipu.metrics import MeanIoU, mean_iou

elements = st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 2, 3, 255])), max_size=20)


def counted(pairs):
    counts = MeanIoU(6, ignore_label=255)
    counts.update(*np.array(pairs, np.uint8).reshape(-1, 2).T)
    return counts


@given(elements, elements)
def test_merged_counts_give_the_iou_of_sets(first, second):
    kept = [pair for pair in first + second if pair[1] != 255]
    sets = [[{i for i, pair in enumerate(kept) if pair[side] == k} for side in (0, 1)] for k in range(6)]
    expected = [len(a & b) / len(a | b) if a | b else np.nan for a, b in sets]
    merged = counted(first).merge(counted(second))
    np.testing.assert_allclose(merged.iou, expected)
    np.testing.assert_allclose(merged.mean, np.nanmean(expected) if kept else np.nan)
    np.testing.assert_allclose(merged.pr[:, 1], [len(a & b) / len(b) if b else np.nan for a, b in sets])


def test_summing_across_instances_leaves_the_own_counts_alone():
    own = counted([(0, 0), (0, 1)])
    total = own.across(SimpleNamespace(allreduce_sum=lambda array: 3 * array))
    assert (total.correct[0], total.wrong[1], own.correct[0]) == (3, 3, 1)
    assert own.across(ipu.instances.current()).mean == own.mean == 0.25


def test_counts_carry_on_past_32_bits():
    mean, wrong, correct = mean_iou([0, 0], [0, 1], 2, in_corrects=[[2**31, 1], [2**31, 0]], in_mean_iou=[[1], 2])
    assert (wrong.tolist(), correct.tolist(), mean) == ([1, 1], [2**32 + 1, 1], pytest.approx(3.75))


def test_a_prediction_at_an_ignored_label_may_be_anything():
    assert mean_iou([1, 255], [1, 255], 2, ignore_label=255).mean == 1


@pytest.mark.parametrize(
    ("predictions", "labels", "message"),
    [
        ([0, 3], [0, 0], "predictions hold the id 3, outside 0 to 2"),
        ([0, 0], [0, -1], "labels hold the id -1.*ignore label"),
        ([0, 0.5], [0, 0], "the id 0.5"),
        ([0, np.nan], [0, 0], "the id nan"),
        ([[0, 1]], [[0], [1]], r"shape \(1, 2\) and labels \(2, 1\)"),
    ],
)
def test_a_refused_update_counts_nothing(predictions, labels, message):
    counts = MeanIoU(3)
    with pytest.raises(ipu.Error, match=message):
        counts.update(predictions, labels)
    assert math.isnan(counts.mean)


def test_other_refusals():
    with pytest.raises(ipu.Error, match="cannot merge 3 classes"):
        MeanIoU(2).merge(MeanIoU(3))
    with pytest.raises(ipu.Error, match=r"in_wrongs\[0\] has shape"):
        mean_iou([0], [0], 2, in_wrongs=[1, 1])
    with pytest.raises(ipu.Error, match="not negative"):
        mean_iou([0], [0], 2, in_wrongs=[[-1, -1]])
    with pytest.raises(ipu.Error, match="num_classes is 0"):
        MeanIoU(0)
