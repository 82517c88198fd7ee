"""bF.roi_align and Faster R-CNN on the simulator, each against torchvision on the same cores.

python benchmarks/faster_rcnn.py
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
import torchvision
from timing import in_turns, ratio, spread

import ipu
from ipu import builder as bF
from ipu.models.faster_rcnn.losses import build_losses
from ipu.models.faster_rcnn.network import Network
from ipu.models.faster_rcnn.settings import Settings
from ipu.models.faster_rcnn.weights import initial_weights
from ipu.models.resnet import STAGES
from ipu.weights import load_weights

SIDE, CLASSES, RATE = 512, 90, 1e-5
rng = np.random.default_rng(0)


def compare(title: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int = 5) -> None:
    runs = {"ours": ours, "theirs": theirs}
    in_turns(runs, 1)  # to warm up
    own, peers = in_turns(runs, rounds).values()
    print(f"{title}: {spread(own)} s, torchvision {spread(peers)} s, ratio {ratio(own, peers)}", flush=True)


def random_boxes(count: int, side: float) -> np.ndarray:
    return np.sort(rng.uniform(0, side, (count, 2, 2)), axis=1).reshape(count, 4).astype(np.float32)


def roi_align(side: int, samples: int) -> None:
    x, rois = rng.random((1, 256, side, side), np.float32), random_boxes(1000, side)
    with bF.Graph() as graph:
        inputs = bF.placeholder("float32", x.shape, "x"), bF.placeholder("float32", [1, 1000, 4], "rois")
        y = bF.roi_align(*inputs, output_size=7, sampling_ratio=samples)
    with ipu.Session(graph, y, device="sim") as session:
        compare(
            f"roi_align, 1,000 boxes on 256 x {side} x {side}, sampling_ratio={samples}",
            lambda: session.run({"x": x, "rois": rng.permutation(rois)[None]}),
            lambda: torchvision.ops.roi_align(torch.from_numpy(x), [torch.from_numpy(rois)], 7, 1.0, samples, True),
        )


def detector() -> None:
    start = load_weights("timm/resnet50.a1_in1k")
    weights = initial_weights(start, channels=256, hidden=1024, anchors=3, classes=CLASSES, seed=0)
    pyramid = torchvision.models.detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    model = torchvision.models.detection.FasterRCNN(pyramid, CLASSES + 1, min_size=SIDE)
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    settings, boxes = Settings((SIDE, SIDE)), random_boxes(8, SIDE)

    def picture() -> dict[str, np.ndarray]:
        return {"pixels": rng.integers(0, 256, (1, SIDE, SIDE, 3), np.uint8), "filled": np.int32([[SIDE, SIDE]])}

    with bF.Graph() as graph:
        inputs = [bF.placeholder(value.dtype, value.shape, name) for name, value in picture().items()]
        _, found = Network(weights, settings).detect(*inputs)
    with ipu.Session(graph, found.boxes, device="sim") as session, torch.no_grad():
        title = f"ResNet-50 detection, {SIDE} x {SIDE}"
        compare(title, lambda: session.run(picture()), lambda: model.eval()([torch.rand(3, SIDE, SIDE)]))

    with bF.Graph() as graph:
        loss = build_losses(Network(weights, settings, STAGES[2:]), 1, len(boxes))["loss"]
    feeds = {name: rng.permutation(graph.model.info[name].size)[None].astype("f") for name in graph.model.inputs[-2:]}
    feeds.update(boxes=boxes[None], labels=np.ones((1, len(boxes)), np.int32))
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], RATE, 0.9)

    def torch_step() -> None:
        target = {"boxes": torch.from_numpy(boxes), "labels": torch.ones(len(boxes), dtype=torch.int64)}
        optimizer.zero_grad()
        sum(model.train()([torch.rand(3, SIDE, SIDE)], [target]).values()).backward()
        optimizer.step()

    with ipu.Session(graph, loss, loss=loss, optimizer=bF.optimizers.SGD(RATE, 0.9), device="sim") as session:
        compare(f"ResNet-50 training step, {SIDE} x {SIDE}", lambda: session.run({**picture(), **feeds}), torch_step)


if __name__ == "__main__":
    roi_align(200, 2)
    roi_align(50, 0)
    detector()
