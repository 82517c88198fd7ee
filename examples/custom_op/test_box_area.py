from pathlib import Path

import numpy as np

import ipu
from ipu import builder as bF


def box_area(boxes, offset=0.0):
    inputs = [boxes.getIpuIndex()]
    (areas,) = bF.get_builder().customOp("BoxArea", 1, "com.example", inputs, {"offset": float(offset)})
    return bF.TTensor(areas)


def test_box_area(monkeypatch):
    monkeypatch.setenv("IPU_CHECK_OPS", "1")
    ipu.custom_ops.load(Path(__file__).parent)
    with bF.Graph() as graph:
        areas = box_area(bF.placeholder("float16", shape=[3, 4], name="boxes"), offset=1)
    boxes = np.array([[0, 0, 9, 4], [0, 0, 399, 399], [5, 5, 0, 0]], np.float16)
    with ipu.Session(graph, {"areas": areas}) as session:
        assert session.run({"boxes": boxes}).areas.tolist() == [50, 160_000, 0]
