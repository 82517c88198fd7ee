"""Whole detectors against eager torch. benchmarks/detectors.py takes them at their published widths."""

import pytest

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

import numpy as np
from torchvision.models.detection import anchor_utils, roi_heads, ssd

import ipu
from ipu.compiler.importer.pytorch.traced_builtins import traced_builtins
from support import detectors

pytestmark = pytest.mark.slow
SIZE = (96, 128)
PICTURES = [*(detectors.photograph(name, SIZE) for name in detectors.PHOTOGRAPHS[:3]), detectors.grey(SIZE)]


def mask_rcnn():
    options = {"rpn_post_nms_top_n_test": 200, "box_detections_per_img": 10, "box_score_thresh": 0.547}
    return detectors.seeded("MaskRCNN", SIZE, 4, backbone=detectors.small_pyramid, **options)


def retinanet():
    return detectors.seeded("RetinaNet", SIZE, 4, backbone=detectors.small_pyramid)


def single_shot():
    torch.manual_seed(0)
    body = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8, bias=False), torch.nn.ReLU())
    body.out_channels = [8]
    return detectors.One(ssd.SSD(body, anchor_utils.DefaultBoxGenerator([[2]]), SIZE, 4, score_thresh=0.5)).eval()


def yolo():
    return detectors.seeded("yolo", SIZE)


def assert_detects_as_torch(module, bundle, **options):
    expected = [detectors.eager(module, picture) for picture in PICTURES]
    counts = [len(next(iter(each.values()))) for each in expected]
    assert counts[0] > counts[-1] == 0, counts
    with ipu.Session(bundle, device="sim", **options) as session:
        for found, wanted in zip(session.stream({"image": picture} for picture in PICTURES), expected):
            gaps = detectors.differences(dict(found), wanted)
            assert len(gaps) >= 3
            assert all(gap <= (0.1 if key == "boxes" else 1e-3) for key, gap in gaps.items()), gaps


@pytest.mark.parametrize("make", [retinanet, single_shot, yolo])
def test_an_exported_detector_over_four_ipus(make):
    module = make()
    model = detectors.exported(module, PICTURES[0], list(detectors.eager(module, PICTURES[0])))

    assert_detects_as_torch(module, ipu.compile(model, bounded=True), ipus=4)


def test_mask_rcnn_from_the_module_and_through_a_bundle(tmp_path):
    module = mask_rcnn()
    with pytest.warns(UserWarning, match="paste_masks"):
        ipu.compile(module, {"image": torch.tensor(PICTURES[0])}, bounded=True, ipus=4).save(tmp_path / "bundle")

    assert_detects_as_torch(module, ipu.load(tmp_path / "bundle"))


def test_a_module_imported_on_a_picture_of_nothing_still_detects():
    module = yolo()

    assert_detects_as_torch(module, ipu.compile(module, {"image": torch.tensor(PICTURES[-1])}, bounded=True))


def test_a_module_without_the_flag_is_told_of_it():
    with pytest.raises(ipu.Error, match="--bounded"):
        ipu.compile(Function(lambda x: x[x > 0]), torch.randn(9))


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 0].softmax(0),
        lambda x: x[x[:, 0] > 0].mean(0),
        lambda x: x[x[:, 0] > 0].sort(0, descending=True).values.cumsum(0),
        lambda x: torch.where(x > 0.5)[1],
        lambda x: x.masked_select(x < 0) * 2,
        lambda x: (x * 2).long().unique(),
        lambda x: x[: (x > 1).sum()],
        lambda x: torch.arange((x > 0).sum()),
        lambda x: torch.cat([x[x[:, 1] > 0], x[x[:, 1] <= 0]]),
        lambda x: (y := x[x[:, 0] > 0]) / len(y),
        lambda x: (y := x[x > 0]).topk(min(20, len(y))).values,
        lambda x: y * 2 if len(y := x[x > 0]) else x.new_zeros(0),
        lambda x: (x[x > 0] > 1).any(),
    ],
)
def test_torch_ops_on_a_selection(function):
    examples = torch.randn(5, 9, 3, generator=torch.Generator().manual_seed(0))

    with ipu.Session(ipu.compile(Function(function), {"x": examples[0]}, bounded=True), device="sim") as session:
        for x in (*examples, examples[0].abs(), -examples[0].abs()):
            (found,) = session.run({"x": x.numpy()}).values()
            assert found.shape == function(x).shape
            np.testing.assert_allclose(found, function(x), atol=1e-5)


def test_min_and_max_of_plain_numbers_stay_plain_while_tracing():
    """Python's own regular expressions compare with 2 ** 64."""
    with traced_builtins():
        found = min(2, 2**64), max(3, 4), min(torch.tensor(5), 3)

    assert found == (2, 4, 3)
    assert [type(x) for x in found] == [int, int, torch.Tensor]


def test_a_box_with_swapped_corners_overlaps_nothing_as_in_torchvision():
    module = Function(lambda x: torchvision.ops.nms(x[:, :4], x[:, 4], 0.5))
    x = torch.tensor([[0, 0, 9, 9, 0.9], [9, 0, 0, 9, 0.8], [9, 9, 0, 0, 0.7], [0, 0, 9, 8, 0.6]])

    with ipu.Session(ipu.compile(module, {"x": x}, bounded=True), device="sim") as session:
        assert [y.tolist() for y in session.run({"x": x.numpy()}).values()] == [module(x).tolist()] == [[0, 1, 2]]


def test_a_length_that_python_takes_as_a_number_is_refused_with_its_line():
    with pytest.raises(ipu.Error, match=r"test_detectors.py:\d+.*\s+Give it to torch's ops"):
        ipu.compile(Function(lambda x: (y := x[x > 0]) / float(len(y))), torch.linspace(-1, 2, 30), bounded=True)


def test_what_the_newer_exporter_gets_wrong_for_an_empty_selection_is_refused():
    module = Function(lambda x: (x[x > 0].asinh() > 1).any())  # tracing lacks asinh

    with pytest.raises(ipu.Error, match="differs from torch"):
        ipu.compile(module, torch.linspace(-1, 2, 30), bounded=True)


def test_a_branch_on_a_length_that_no_check_reached_fails_the_run():
    def function(x):
        y = x[x > 0]
        return y + 1 if y.shape[0] == 1 else y

    session = ipu.Session(ipu.compile(Function(function), torch.linspace(-1, 2, 99), bounded=True), device="sim")

    with session, pytest.raises(ipu.Error, match="Python branches on a length"):
        session.run({"x": np.eye(99, dtype=np.float32)[0]})


def test_masks_are_pasted_as_torchvision_does():
    rng = np.random.default_rng(0)
    masks, corners = rng.random((20, 1, 28, 28), np.float32), np.sort(rng.uniform(0, 60, (20, 2, 2)), 1)
    boxes = corners.reshape(20, 4).astype(np.float32)

    expected = roi_heads.paste_masks_in_image(torch.tensor(masks), torch.tensor(boxes), (60, 70))

    np.testing.assert_allclose(ipu.data.paste_masks(masks, boxes, (60, 70)), expected, atol=1e-5)
    assert ipu.data.paste_masks(masks[:0], boxes[:0], (60, 70)).shape == (0, 1, 60, 70)
