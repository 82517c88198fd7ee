import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu.data import open_dataset, parallel_map
from ipu.errors import DataError
from support.detection_files import write_coco

SIZE = 7


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return open_dataset(write_coco(tmp_path_factory.mktemp("coco"), SIZE))


def draw(sample, rng):
    return sample.image_id, rng.random()


def test_each_epoch_is_a_new_permutation_that_the_seed_fixes(dataset):
    ids = [sample.image_id for sample in dataset.stream(seed=1, epochs=2)]
    assert sorted(ids[:SIZE]) == sorted(ids[SIZE:]) == [sample.image_id for sample in dataset]
    assert ids[:SIZE] != ids[SIZE:]
    assert ids != [sample.image_id for sample in dataset.stream(seed=2, epochs=2)]


def test_the_order_that_checkpoints_rely_on_does_not_change(dataset):
    assert [sample.image_id for sample in dataset.stream(seed=1)] == [15, 10, 11, 14, 12, 16, 13]


@given(st.integers(0, 3 * SIZE), st.integers(1, 4), st.integers(1, 3))
def test_any_instances_resume_the_same_sequence(dataset, start, instances, workers):
    whole = list(dataset.stream(draw, seed=5, epochs=3, workers=1))
    assert len({number for _, number in whole}) == 3 * SIZE
    for instance in range(instances):
        share = dataset.stream(
            draw, seed=5, epochs=3, start=start, instance=instance, instances=instances, workers=workers
        )
        assert list(share) == whole[start + instance :: instances]


def test_resuming_far_into_an_endless_stream_replays_nothing(dataset):
    ids = [sample.image_id for sample in itertools.islice(dataset.stream(epochs=None, start=SIZE * 10**12 + 5), 3)]
    assert ids == [15, 16, 10]


def test_augmenting_in_place_does_not_reach_the_next_epoch(dataset):
    def flip(sample, rng):
        sample.boxes[:] += 1
        sample.image[:] = 0
        return sample.boxes

    boxes = list(dataset.stream(flip, epochs=2))
    np.testing.assert_array_equal([boxes[0], boxes[SIZE]], [[[3, 4, 13, 9]]] * 2)


@pytest.mark.parametrize("options", [{"seed": -1}, {"start": -1}, {"instance": 1}, {"workers": 0}])
def test_bad_options_are_named(dataset, options):
    with pytest.raises(DataError, match=next(iter(options))):
        next(dataset.stream(**options))


def test_workers_really_overlap():
    both = threading.Barrier(2, timeout=30)
    assert sorted(parallel_map(lambda _: both.wait(), range(2), workers=2)) == [0, 1]


def test_reading_stays_a_bounded_way_ahead_and_closing_ends_the_threads():
    before, source = set(threading.enumerate()), itertools.count()
    results = parallel_map(abs, source, workers=2)
    assert next(results) == 0
    results.close()
    assert next(source) <= 8
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("function, items", [(lambda x: 6 // x, [2, 1, 0, 1]), (abs, (6 // x for x in [2, 1, 0]))])
def test_an_error_comes_after_the_results_before_it(function, items):
    results = parallel_map(function, items, workers=2)
    assert [next(results), next(results)] == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)
