import math
import re
import sys

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.builder.roi_align import pyramid_align
from ipu.jobs import Detector
from ipu.models.faster_rcnn.coco_names import COCO_NAMES
from ipu.models.faster_rcnn.losses import build_losses
from ipu.models.faster_rcnn.network import Network
from ipu.models.faster_rcnn.settings import Settings
from ipu.models.faster_rcnn.weights import detector_weights, initial_weights
from ipu.models.resnet import STAGES, resnet_logits
from ipu.weights.loading import Weights, load_weights

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
detection = torchvision.models.detection

ROI_ALIGN = sys.modules[pyramid_align.__module__]


def run(graph, fetches, feeds, **options):
    with ipu.Session(graph, fetches, device="sim", **options) as session:
        return session.run(feeds)


def arrays(model):
    return Weights({name: value.numpy() for name, value in model.state_dict().items()})


def vary_norms(model):
    """New norms do nothing, and would hide a mistake in them. The last of a block is small, to keep values near 1."""
    for name, value in model.state_dict().items():
        if re.search(r"(bn\d|downsample\.1)\.(weight|running_var)", name):
            value.uniform_(0.7, 1.3).mul_(0.3 if name.endswith("bn3.weight") else 1)
        elif re.search(r"bias|running_mean", name):
            value.normal_(0, 0.1)
    return model


def faster_rcnn(backbone, **options):
    torch.manual_seed(0)
    pyramid = detection.backbone_utils.resnet_fpn_backbone(backbone_name=backbone, weights=None, trainable_layers=3)
    for name, parameter in pyramid.body.named_parameters():
        parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    model = vary_norms(detection.FasterRCNN(pyramid, 5, **options))
    model.transform.resize = lambda image, target: (image, target)
    return model


def pictures(*sizes, canvas):
    pixels = torch.randint(256, (len(sizes), *canvas, 3), dtype=torch.uint8)
    images = [row[:height, :width].permute(2, 0, 1) / 255 for row, (height, width) in zip(pixels, sizes)]
    return images, {"pixels": pixels.numpy(), "filled": np.int32(sizes)}


@pytest.mark.parametrize("ratio, cost", [(0, 0), (2, 0), (3, math.inf)], ids=["adaptive", "gathers", "products"])
@pytest.mark.parametrize("aligned", [True, False])
def test_roi_align_and_its_gradient(ratio, cost, aligned, monkeypatch):
    monkeypatch.setattr(ROI_ALIGN, "_GATHER_COST", cost)
    monkeypatch.setattr(ROI_ALIGN, "_CHUNK_BYTES", 2**17)
    torch.manual_seed(1)
    x = torch.randn(2, 3, 20, 31, requires_grad=True)
    rois = (torch.rand(2, 90, 2, 2) * 120 - 30).sort(dim=2).values.flatten(2)
    rois[:, :30] = rois[:, :30].round()
    rois[:, -3:] = torch.tensor([[4, 4, 4, 4], [-500, -400, 600, 700], [8, 8, 8.2, 9]])
    expected = torchvision.ops.roi_align(x, list(rois), (7, 5), 0.5, ratio, aligned).unflatten(0, (2, -1))
    upstream = torch.randn_like(expected)
    expected.backward(upstream)
    with bF.Graph() as graph:
        features = bF.placeholder("float32", x.shape, "x")
        options = {"output_size": (7, 5), "spatial_scale": 0.5, "sampling_ratio": ratio, "aligned": aligned}
        y = bF.roi_align(features, bF.placeholder("float32", rois.shape, "rois"), **options)
        (dx,) = bF.gradients(bF.sum(y * upstream.numpy()), [features])
    result = run(graph, {"y": y, "dx": dx}, {"x": x.detach().numpy(), "rois": rois.numpy()})
    np.testing.assert_allclose(result.y, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(result.dx, x.grad, atol=1e-4)


@pytest.mark.parametrize(
    "block, options, train",
    [("BasicBlock", {}, ()), ("Bottleneck", {}, STAGES), ("Bottleneck", {"groups": 2, "width_per_group": 4}, ())],
)
def test_resnet(block, options, train):
    torch.manual_seed(0)
    resnet = torchvision.models.resnet
    model = vary_norms(resnet.ResNet(getattr(resnet, block), [1, 2, 1, 1], num_classes=7, **options).eval())
    x = torch.randn(2, 3, 45, 70)
    with bF.Graph() as graph:
        logits = resnet_logits(bF.placeholder("float32", x.shape, "x"), arrays(model), train=train)
    np.testing.assert_allclose(run(graph, {"y": logits}, {"x": x.numpy()}).y, model(x).detach(), atol=1e-4)
    assert graph.layers == ["stem", "layer1.0", "layer2.0", "layer2.1", "layer3.0", "layer4.0", "fc"]
    convolutions = {name for name, value in model.named_parameters() if value.ndim == 4}
    assert set(graph.model.variables) - graph.frozen == {"fc.weight", "fc.bias", *(convolutions if train else ())}


@pytest.mark.slow
def test_proposals_and_detections_from_a_torchvision_file(tmp_path):
    model = faster_rcnn("resnet50", rpn_pre_nms_top_n_test=150, rpn_post_nms_top_n_test=150).eval()
    with torch.no_grad():  # scores and boxes as varied as a trained model's
        model.roi_heads.box_predictor.cls_score.weight *= 5
        model.rpn.head.bbox_pred.weight *= 5
    stock = detection.fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=5)
    assert set(model.state_dict()) == {name for name in stock.state_dict() if "num_batches" not in name}
    # The names and the format of the published file.
    old = {re.sub(r"(_blocks\.\d|head\.conv)(\.0)+", r"\1", name): value for name, value in model.state_dict().items()}
    torch.save(old, tmp_path / "model.pth", _use_new_zipfile_serialization=False)

    images, feeds = pictures((150, 192), (128, 101), canvas=(160, 192))
    seen = []
    model.rpn.register_forward_hook(lambda module, inputs, output: seen.extend(output[0]))
    with torch.no_grad():
        expected = model(images)
    with bF.Graph() as graph:
        weights = detector_weights(load_weights(tmp_path / "model.pth"))
        network = Network(weights, Settings(proposals=150))
        proposals, found = network.detect(*(bF.placeholder(x.dtype, x.shape, name) for name, x in feeds.items()))
    result = run(graph, {"proposals": proposals.boxes, "valid": proposals.valid, **found._asdict()}, feeds)
    for row, (boxes, wanted) in enumerate(zip(seen, expected)):
        np.testing.assert_allclose(result["proposals"][row][result["valid"][row]], boxes, atol=2e-3)
        count = result["count"][row]
        assert count > 20 and len(wanted["labels"].unique()) > 1
        np.testing.assert_array_equal(result["classes"][row, :count] + 1, wanted["labels"])
        np.testing.assert_allclose(result["scores"][row, :count], wanted["scores"], atol=1e-4)
        np.testing.assert_allclose(result["boxes"][row, :count], wanted["boxes"], atol=1e-2)


@pytest.mark.slow
def test_the_detector_takes_a_torchvision_file(tmp_path):
    torch.manual_seed(0)
    pyramid = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = vary_norms(detection.FasterRCNN(pyramid, 91, min_size=64)).eval()
    model.roi_heads.box_predictor.cls_score.bias.data[[18, 90]] += 3
    torch.save(model.state_dict(), tmp_path / "model.pth")
    (image,), feeds = pictures((64, 64), canvas=(64, 64))
    with torch.no_grad():
        (expected,) = model([image])
    with Detector(tmp_path / "model.pth", size=64, device="sim") as detector:
        found = detector(feeds["pixels"][0])
    assert {detector.categories[key] for key in found.categories} == {"dog", "toothbrush"}
    np.testing.assert_array_equal(found.categories, expected["labels"])
    np.testing.assert_allclose(found.boxes, expected["boxes"], atol=1e-2)


def test_the_category_names():
    names = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    assert {number: name for number, name in enumerate(names) if number and name != "N/A"} == COCO_NAMES


def test_boxes_are_pooled_from_torchvisions_levels():
    torch.manual_seed(0)
    model = faster_rcnn("resnet18")
    maps = [torch.randn(1, 256, 512 // stride, 640 // stride) for stride in (4, 8, 16, 32)]
    boxes = torch.tensor([[8, 4, 8 + side, 4 + side] for side in (20, 111.9, 112, 223, 224, 447, 448, 500)])
    heads = model.roi_heads
    expected = heads.box_predictor(heads.box_head(heads.box_roi_pool(dict(zip("0123", maps)), [boxes], [(512, 640)])))
    feeds = {f"map{level}": x.numpy() for level, x in enumerate(maps)}
    with bF.Graph() as graph:
        inputs = [bF.placeholder("float32", x.shape, name) for name, x in feeds.items()]
        logits, _ = Network(arrays(model), Settings()).classify(inputs, bF.constant(boxes.numpy()[None]))
    np.testing.assert_allclose(run(graph, {"y": logits}, feeds).y[0], expected[0].detach(), atol=1e-5)


def follow_ranks(sampler, ranks_of, monkeypatch):
    """torchvision's sampler, with its shuffles replaced by the order of our ranks."""

    def sample(labels):
        pools = [ranks_of(row, len(x))[mask] for row, x in enumerate(labels) for mask in (x >= 1, x == 0)]
        monkeypatch.setattr(torch, "randperm", lambda count, device: pools.pop(0).argsort(descending=True))
        return sampler(labels)

    return sample


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone, proposals, anchor_samples, box_samples",
    [("resnet50", 60, 16, 12), ("resnet18", 20, 4000, 64)],
    ids=["more candidates than samples", "fewer"],
)
def test_losses_and_gradients(backbone, proposals, anchor_samples, box_samples, monkeypatch):
    counts = {"rpn_pre_nms_top_n_train": proposals, "rpn_post_nms_top_n_train": proposals}
    model = faster_rcnn(
        backbone, rpn_batch_size_per_image=anchor_samples, box_batch_size_per_image=box_samples, **counts
    )
    objects = [
        [[3, 5, 40, 38], [20, 10, 90, 60], [50, 40, 56, 44], [60, 2, 92, 34], [1, 30, 34, 62]],
        [],
        [[9, 9, 30, 50]],
    ]
    labels = [[1, 4, 2, 2, 3], [], [3]]
    images, feeds = pictures((64, 96), (50, 96), (64, 70), canvas=(64, 96))
    feeds["boxes"] = np.float32([boxes + [[0] * 4] * (6 - len(boxes)) for boxes in objects])
    feeds["labels"] = np.int32([row + [0] * (6 - len(row)) for row in labels])

    settings = Settings((64, 96), training_proposals=proposals, anchor_samples=anchor_samples, box_samples=box_samples)
    trained = {name: value for name, value in model.named_parameters() if value.requires_grad}
    with bF.Graph() as graph:
        losses = build_losses(Network(arrays(model), settings, STAGES[2:]), batch=3, max_objects=6)
        gradients = bF.gradients(losses["loss"], [bF.Tensor(name) for name in trained])
    assert set(graph.model.variables) - graph.frozen == set(trained)
    ranks = {name: torch.rand(graph.model.info[name].shape).argsort() for name in graph.model.inputs[-2:]}
    feeds.update({name: value.float().numpy() for name, value in ranks.items()})
    result = run(graph, {**losses, "gradients": gradients}, feeds)

    def box_ranks(row, count):  # torchvision has no padding between the proposals and the objects
        all_ranks, own = ranks["rpn/box_ranks"][row], len(objects[row])
        return torch.cat([all_ranks[: count - own], all_ranks[proposals : proposals + own]])

    for part, ranks_of in ((model.rpn, lambda row, _: ranks["rpn/anchor_ranks"][row]), (model.roi_heads, box_ranks)):
        part.fg_bg_sampler = follow_ranks(part.fg_bg_sampler, ranks_of, monkeypatch)
    targets = [
        {
            "boxes": torch.tensor(boxes, dtype=torch.float32).reshape(-1, 4),
            "labels": torch.tensor(row, dtype=torch.int64),
        }
        for boxes, row in zip(objects, labels)
    ]
    expected = model(images, targets)
    sum(expected.values()).backward()
    for name, value in expected.items():
        assert result[name] == pytest.approx(value.item(), rel=1e-4), name
    for (name, parameter), gradient in zip(trained.items(), result["gradients"]):
        wanted = parameter.grad.numpy()
        assert np.linalg.norm(gradient - wanted) <= 2e-3 * np.linalg.norm(wanted), name


def test_initial_weights_load_into_torchvision_and_are_drawn_as_its_own():
    start = arrays(torchvision.models.resnet18())
    weights = initial_weights(start, channels=256, hidden=1024, anchors=3, classes=4, seed=0)
    model = detection.FasterRCNN(
        detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None), 5
    )
    for name, value in model.state_dict().items():
        if value.numel() > 500 and ".body." not in name:
            assert weights[name].std() == pytest.approx(value.std().item(), rel=0.15), name
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})

    tuned = initial_weights(weights, channels=256, hidden=1024, anchors=3, classes=9, seed=1)
    assert {name.split(".")[1] for name in tuned if tuned[name] is not weights[name]} == {"box_predictor"}
