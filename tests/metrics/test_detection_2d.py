"""COCO's and VOC's AP."""

import copy
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import ipu
from ipu.metrics import coco_ap, voc_ap
from support.eval_files import coco_dataset, coco_result, write_voc


def test_coco_equals_pycocotools_on_real_annotations(golden):
    path = golden / "coco" / "instances.json"
    rng = np.random.RandomState(0)
    results = [
        coco_result(truth["image_id"], truth["category_id"], truth["bbox"] * rng.normal(1, 0.03, 4), rng.rand())
        for truth in json.loads(path.read_text())["annotations"] * 2
    ]
    ours = coco_ap(path, results)
    truths = COCO(str(path))
    truths.dataset["info"] = {}
    theirs = COCOeval(truths, truths.loadRes(results), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert list(ours.stats.values()) == pytest.approx(theirs.stats, abs=1e-12)
    assert np.nanmean(list(ours.per_class.values())) == pytest.approx(ours.ap)
    assert ours.pr[0.5][:, 0].mean() == pytest.approx(ours.ap50)


def test_coco_takes_files_as_tools_write_them_and_leaves_them_alone(capsys):
    dataset = coco_dataset()  # no info, area or iscrowd, and every annotation has id 0
    dataset["annotations"][0]["bbox"] = [30, 10, -20, 20]
    results = [coco_result("1", 1.0), coco_result("b", 90), coco_result(1, 5)]
    before = copy.deepcopy((dataset, results))
    result = coco_ap(dataset, results)
    assert (result.ap, result.unknown_categories) == (pytest.approx(1), {5: 1})
    assert math.isnan(result.stats["ap_large"])
    assert (dataset, results) == before
    assert capsys.readouterr().out == ""


def test_coco_with_few_or_no_detections():
    assert coco_ap(coco_dataset(), []).ap == 0
    assert coco_ap(coco_dataset(), [coco_result(1, 1)]).ap == pytest.approx(0.5)
    assert coco_ap(coco_dataset(), [coco_result(1, 1)], image_ids=[1]).ap == pytest.approx(1)


@pytest.mark.parametrize(
    ("dataset", "results", "message"),
    [
        ([], [], "Annotations come first"),
        (coco_dataset(), {}, "expected a list"),
        (coco_dataset(), [coco_result(3, 1)], "such as 3, are not in the annotations"),
        (coco_dataset(), [{"image_id": 1}], "detection 0 has no 'bbox'"),
        (coco_dataset(), [coco_result(1, 1, score=math.nan)], "detection 0: score holds nan"),
        (coco_dataset(), [coco_result(1, 1, bbox=[1, 2])], "expected .left, top, width, height."),
    ],
)
def test_coco_refusals(dataset, results, message):
    with pytest.raises(ipu.Error, match=message):
        coco_ap(dataset, results)


def walked_voc_ap(objects, detections):
    """One detection at a time, with overlap counted in pixels."""

    def iou(*boxes):
        a, b = ({(x, y) for x in range(x1, x2 + 1) for y in range(y1, y2 + 1)} for x1, y1, x2, y2 in boxes)
        return len(a & b) / len(a | b)

    used, hits = set(), []
    for image, _, box in sorted(detections, key=lambda detection: -detection[1]):
        overlaps = [iou(box, other) if where == image else 0 for where, other, _ in objects]
        best = int(np.argmax(overlaps))
        if overlaps[best] < 0.5:
            hits.append(False)
        elif not objects[best][2]:
            hits.append(best not in used)
            used.add(best)
    total = sum(not difficult for *_, difficult in objects)
    points = [(sum(hits[:n]) / total, sum(hits[:n]) / n) for n in range(1, len(hits) + 1)]

    def best_from(level):
        return max((precision for recall, precision in points if recall >= level), default=0)

    area = np.mean([best_from(n / total) for n in range(1, total + 1)])
    return area, np.mean([best_from(n / 10) for n in range(11)])


images = st.sampled_from(["000012", "my photo"])
pixels = st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(3, 6), st.integers(3, 6))


@given(
    objects=st.lists(st.tuples(images, pixels, st.booleans()), max_size=8),
    detections=st.lists(st.tuples(images, st.integers(-3, 9), pixels), max_size=12),
)
def test_voc_equals_a_walk_down_the_detections(tmp_path_factory, objects, detections):
    folder = tmp_path_factory.mktemp("voc")
    objects = [*objects, ("000012", (1, 1, 4, 4), False)]
    for image in ("000012", "my photo"):
        write_voc(folder, image, [("cat", box, hard) for where, box, hard in objects if where == image])
    lines = [f"{image} {score} {' '.join(map(str, box))}\n" for image, score, box in detections]
    (folder / "comp4_det_test_cat.txt").write_text("".join(lines))
    as_coco = [
        coco_result(12 if image == "000012" else image, 1, [x1 - 1, y1 - 1, x2 - x1 + 1, y2 - y1 + 1], score)
        for image, score, (x1, y1, x2, y2) in detections
    ]
    for result in (voc_ap(folder, folder), voc_ap(folder, as_coco)):
        assert (result.ap, result.ap11) == pytest.approx(walked_voc_ap(objects, detections))


def test_voc_tells_classes_by_the_end_of_a_file_name(tmp_path):
    box = (1, 1, 9, 9)
    write_voc(tmp_path, "a", [("dog", box, False), ("hot dog", box, False), ("bird", box, True)])
    (tmp_path / "comp3_det_val_Hot_Dog.txt").write_bytes(b"\xef\xbb\xbfa\t0.5 1 1 9 9\r\n\r\n")
    (tmp_path / "cow.txt").write_text("a 0.5 1 1 9 9")
    result = voc_ap(tmp_path, tmp_path)
    np.testing.assert_equal(
        {name: c.ap for name, c in result.per_class.items()}, {"bird": np.nan, "dog": 0, "hot dog": 1}
    )
    assert (result.ap, result.left_out) == (0.5, [str(tmp_path / "cow.txt")])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"dog.txt": "b 1 1 1 9 9"}, "dog.txt, line 1: the annotations have no image 'b'"),
        ({"dog.txt": "\na,1,1,1,9,9"}, "line 2: expected an image id"),
        ({"dog.txt": "a 0,5 1 1 9 9"}, "line 1: .*'0,5'"),
        ({"dog.txt": "", "old_dog.txt": ""}, "both hold results for 'dog'"),
        ({"a.txt": "dog 1 1 1 9 9"}, "names none of the classes: dog"),
        ({}, "holds no .txt files"),
    ],
)
def test_voc_refusals(tmp_path, files, message):
    write_voc(tmp_path, "a", [("dog", (1, 1, 9, 9), False)])
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ipu.Error, match=message):
        voc_ap(tmp_path, tmp_path)
