"""Records the boxes that DETR proposes for photographs, before any NMS, for benchmarks/nms.py.

python benchmarks/recorded_boxes.py boxes.npz

DETR has only 100 queries, so the boxes of all six decoder layers are taken, from many passes with dropout on. An object
then has a crowd of boxes with nearly one score, which is the hardest input for NMS that works in score order.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import skimage.data
import torch
import transformers

from ipu.files import atomic_path
from ipu.jobs.detector import DEFAULT_MODEL

BOXES = 102_000
PHOTOGRAPHS = (skimage.data.astronaut, skimage.data.coffee, lambda: skimage.data.stereo_motorcycle()[0])


@torch.inference_mode()
def record(photograph: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The score of the best class, and the corners on a canvas of 800 x 800."""
    model = transformers.DetrForObjectDetection.from_pretrained(DEFAULT_MODEL).eval()
    inputs = transformers.DetrImageProcessor(do_resize=False)(photograph, return_tensors="pt")
    decoder, layers = model.model.decoder, []
    for part in (model.model.backbone, model.model.encoder):  # They give the same for every pass.
        part.register_forward_hook(lambda module, _, output: setattr(module, "forward", lambda *_, **__: output))
    for layer in decoder.layers:
        layer.register_forward_hook(lambda _, __, output: layers.append(output[0].reshape(100, -1)))
    decoder.train()
    torch.manual_seed(0)
    while 100 * len(layers) < BOXES:
        model(**inputs)
    states = decoder.layernorm(torch.cat(layers))
    centres, sizes = (800 * model.bbox_predictor(states).sigmoid()).chunk(2, -1)
    scores = model.class_labels_classifier(states).softmax(-1)[:, :-1].amax(-1)
    return scores.numpy(), torch.cat([centres - sizes / 2, centres + sizes / 2], -1).numpy()


if __name__ == "__main__":
    all_scores, all_boxes = zip(*(record(load()) for load in PHOTOGRAPHS))
    with atomic_path(Path(sys.argv[1])) as partial, open(partial, "wb") as file:
        np.savez(file, scores=np.stack(all_scores), boxes=np.stack(all_boxes))
