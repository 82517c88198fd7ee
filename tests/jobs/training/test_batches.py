import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu import instances
from ipu.data import Sample
from ipu.jobs.training.batches import micro_batches, open_datasets, prepare
from ipu.jobs.training.config import Config, Data, Model, Optimizer, Training
from ipu.models.faster_rcnn.losses import sample

SHAPES = {"pixels": (2, 64, 96, 3), "filled": (2, 2), "boxes": (2, 4, 4), "labels": (2, 4), "box_ranks": (2, 9)}
CONFIG = Config(Data(smallest_zoom=0.5), Model((64, 96)), Optimizer(0.1), Training(9, micro_batch=2))


@given(seed=st.integers(0, 1000), height=st.integers(40, 200), width=st.integers(40, 200))
def test_a_box_stays_on_its_object(seed, height, width):
    image = np.zeros((height, width, 3), np.uint8)
    image[10:, :25] = 255
    boxes = np.float32([[0, 0, 9, 9], [-5, 10, 25, height + 7], [3, 3, 3, 9], [width, 0, width + 9, 9]])
    crowd = np.array([True, False, False, False])
    item = Sample(1, "a", boxes, np.int32([0, 6, 1, 2]), crowd, crowd, np.ones(4), image)
    feeds = prepare(item, np.random.default_rng(seed), CONFIG, SHAPES)
    rows, columns = np.nonzero(feeds["pixels"][..., 0] > 127)
    np.testing.assert_allclose(
        feeds["boxes"][0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=0.6
    )
    assert feeds["labels"].tolist() == [7, 0, 0, 0] and not feeds["boxes"][1:].any()
    assert feeds["filled"][0] == rows.max() + 1
    assert sorted(feeds["box_ranks"]) == list(range(9))


def test_micro_batches_do_not_depend_on_the_instances_or_on_a_restart(tmp_path, monkeypatch):
    dataset, _ = open_datasets(Data(shapes=(5, 1)), tmp_path)

    def take(count, position=0, index=0, of=1):
        monkeypatch.setattr(instances, "current", lambda: instances.Instances(index, of))
        feeds = itertools.islice(micro_batches(dataset, CONFIG, SHAPES, position), count)
        return [b"".join(value.tobytes() for value in batch.values()) for batch in feeds]

    whole = take(6)
    assert len(set(whole)) == 6
    assert take(2, position=8) == whole[4:]
    assert take(2, position=4, index=1, of=2) == whole[3::2]


@given(kinds=st.lists(st.sampled_from("+- "), min_size=1, max_size=12), count=st.integers(2, 10), data=st.data())
def test_sampling_takes_the_highest_ranks_of_each_kind(kinds, count, data):
    ranks = data.draw(st.permutations(range(len(kinds))))
    by_rank = sorted(range(len(kinds)), key=lambda index: -ranks[index])
    positives = [index for index in by_rank if kinds[index] == "+"][: count // 2]
    negatives = [index for index in by_rank if kinds[index] == "-"][: count - len(positives)]
    with bF.Graph() as graph:
        masks = (bF.constant(np.array([kinds]) == kind) for kind in "+-")
        samples = sample(*masks, bF.placeholder("float32", [1, len(kinds)], "ranks"), count, 0.5)
    with ipu.Session(graph, list(samples), device="sim") as session:
        indices, positive, valid = session.run({"ranks": np.float32([ranks])})
    assert (indices[positive].tolist(), indices[valid & ~positive].tolist()) == (positives, negatives)
