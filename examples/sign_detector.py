"""Train a sign-activity detector on poses, through the infeed.

    python examples/sign_detector.py [FILE.pose ...] [--steps 150]

THE TAGS ARE SYNTHETIC. Nobody labelled these poses: random stretches of each are held still and tagged "not signing",
and the rest is tagged "signing". Without files, the poses are random walks too. So the accuracy shows that training
works, and says nothing about real signing. For that, give `prepare_pose` a corpus's own tags.
"""

from __future__ import annotations

import argparse
import itertools
import threading
from typing import Iterator, Sequence

import numpy as np

import ipu
from ipu import builder as bF
from ipu import infeed
from ipu.data import Pose, prepare_pose, read_pose
from ipu.models.sign_detector import clip_batches, initial_weights, sign_logits, sign_loss

BATCH, FRAMES = 8, 32


def random_walk(rng: np.random.Generator) -> Pose:
    shape = (rng.integers(40, 120), 1, 21)
    return Pose(rng.normal(0, 2, (*shape, 2)).cumsum(0), (rng.random(shape) > 0.1).astype(np.float32), 25)


def with_pauses(pose: Pose, rng: np.random.Generator) -> tuple[Pose, np.ndarray]:
    """The pose with pauses put in, and a tag for each frame. All of it trembles, as a pose estimator's output does."""
    tags = (rng.integers(2) + np.cumsum(rng.random(len(pose.data)) < 0.06)) % 2
    frames = np.minimum(np.cumsum(tags), len(tags) - 1)
    data = pose.data[frames]
    usual_move = prepare_pose(pose, tags).src.mean() / pose.fps
    return Pose(data + rng.normal(0, usual_move / 8, data.shape), pose.confidence[frames], pose.fps), tags


def batches(poses: Sequence[Pose], seed: int, dropout_std: float) -> Iterator[ipu.NestedMap]:
    rng = np.random.default_rng(seed)
    tagged = (with_pauses(pose, rng) for pose in itertools.cycle(poses))
    return clip_batches((prepare_pose(*pair, dropout_std=dropout_std, seed=rng) for pair in tagged), BATCH, FRAMES)


def placeholders(points: int) -> ipu.NestedMap:
    shapes = {"src": [FRAMES, points], "tgt": [FRAMES], "present": [FRAMES]}
    return infeed.make_placeholders(shapes, {"src": "float32", "tgt": "int32", "present": "bool"}, BATCH)


def train(poses: Sequence[Pose], steps: int, device: str) -> dict[str, np.ndarray]:
    points = poses[0].data.shape[2]
    with bF.Graph() as graph:
        host = placeholders(points)
        queue = infeed.InfeedQueue(number_of_tuple_elements=3)
        enqueue = queue.generate_enqueue_ops([[host.src, host.tgt, host.present]])
        src, tgt, present = queue.generate_dequeue_op()
        loss = sign_loss(sign_logits(bF.MaskedTensor(src, present[..., None]), initial_weights(points)), tgt)

    optimizer = bF.optimizers.Adam(bF.optimizers.cosine(0.02, steps))
    with ipu.Session(graph, loss, loss=loss, optimizer=optimizer, device=device) as session:

        def produce() -> None:
            with queue:
                for batch in itertools.islice(batches(poses, seed=1, dropout_std=0.3), steps):
                    session.run(enqueue, feed_dict=batch)

        threading.Thread(target=produce).start()
        for step in range(steps):
            value = session.run()
            if step % 25 == 0:
                print(f"step {step}: loss {value:.3f}")
        return session.weights()


def evaluate(poses: Sequence[Pose], weights: dict[str, np.ndarray], device: str) -> None:
    with bF.Graph() as graph:
        batch = placeholders(poses[0].data.shape[2])
        logits = sign_logits(bF.MaskedTensor(batch.src, batch.present[..., None]), weights)
        counts = [(hit & batch.present).sum() for hit in (logits.tensor.argmax(-1) == batch.tgt, batch.tgt == 1, True)]
    with ipu.Session(graph, counts, device=device) as session:
        right, signing, total = np.sum(list(session.stream(itertools.islice(batches(poses, 2, 0), 20))), axis=0)
    print(f"Accuracy on new synthetic tags: {right / total:.3f}")
    print(f"Always giving the commoner tag: {max(signing, total - signing) / total:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help=".pose files with the same points")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print("The tags are synthetic: they mark pauses that this script put in, not real signing.")
    walks = [random_walk(np.random.default_rng(seed)) for seed in range(16)]
    sources = [read_pose(path) for path in options.files] or walks
    if len({pose.data.shape[2] for pose in sources}) > 1:
        parser.error(f"the files have different numbers of points: {[pose.data.shape[2] for pose in sources]}")
    evaluate(sources, train(sources, options.steps, options.device), options.device)
