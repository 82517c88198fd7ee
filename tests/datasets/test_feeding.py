import threading
from contextlib import suppress

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.data import batched, open_dataset, pad_sample
from ipu.errors import DataError
from ipu.infeed import InfeedClosed, InfeedQueue
from support.detection_files import pixels, put, write_coco


def test_a_sample_is_scaled_into_the_corner_of_its_canvas(tmp_path):
    sample = open_dataset(write_coco(tmp_path))[0]
    sample.image[:] = 9
    row = pad_sample(sample, (60, 60), 2)
    assert (row.image[:40] == 9).all() and (row.image[40:] == 0).all()
    assert (row.boxes.tolist(), row.labels.tolist()) == ([[4, 6, 24, 16], [0, 0, 0, 0]], [1, -1])
    np.testing.assert_array_equal(row.boxes[:1] / row.scale, sample.boxes)
    with pytest.raises(DataError, match="0.png has 1 objects"):
        pad_sample(sample, (60, 60), 0)


def test_the_last_batch_marks_its_filling():
    batches = list(batched(({"x": np.array(i)} for i in range(3)), 2))
    assert [(batch.x.tolist(), batch.valid.tolist()) for batch in batches] == [([0, 1], [1, 1]), ([2, 2], [1, 0])]


def sums_on_two_replicas(dataset):
    with bF.Graph() as graph:
        queue = InfeedQueue(number_of_tuple_elements=2)
        queue.set_number_of_shards(2)
        inputs = [bF.placeholder("float32", [2, 20, 30, 3], "image"), bF.placeholder("bool", [2], "valid")]
        enqueue = queue.split_inputs_and_generate_enqueue_ops(inputs)
        image, valid = queue.generate_dequeue_op()
        fetches = {"total": bF.sum(image), "valid": valid[0]}

    def produce():
        rows = dataset.stream(lambda sample, rng: pad_sample(sample, (20, 30), 4), seed=0)
        with suppress(DataError), queue:
            for batch in batched(rows, 2):
                session.run(enqueue, feed_dict={"image": batch.image, "valid": batch.valid})

    with ipu.Session(graph, fetches, replicas=2) as session:
        threading.Thread(target=produce).start()
        sums = []
        with suppress(InfeedClosed):
            while result := session.run():
                sums.extend(result.total[result.valid])
        return sums


def test_every_sample_reaches_a_replica_once(tmp_path):
    sums = sums_on_two_replicas(open_dataset(write_coco(tmp_path, 5)))
    assert sorted(sums) == sorted(pixels(seed).sum() for seed in range(5))


def test_a_damaged_picture_reaches_the_consumer_as_an_error(tmp_path):
    dataset = open_dataset(write_coco(tmp_path, 5))
    put(tmp_path / "images/3.png", b"damaged")
    with pytest.raises(DataError, match="3.png"):
        sums_on_two_replicas(dataset)
