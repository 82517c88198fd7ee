"""Run Graphcore's own PopART code, unedited, on the simulator. Each takes a checkout, which is left as it is.

ipu sim benchmarks/popart_upstream.py tutorials EXAMPLES        # graphcore/examples v3.2.0, the last to have any
ipu sim benchmarks/popart_upstream.py infer|train EXAMPLES [YAML]  # Faster R-CNN, in v3.1.0. It needs easydict.
"""

from __future__ import annotations

import contextlib
import os
import runpy
import struct
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

IMAGE, REGIONS = 128, 8


def tutorials(clone: Path) -> None:
    random, count = np.random.default_rng(0), 6400
    Path("data").mkdir()
    for part in ("train", "t10k"):
        pixels, labels = random.integers(256, size=count * 28 * 28), random.integers(10, size=count)
        Path(f"data/{part}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, count, 28, 28) + bytes([*pixels]))
        Path(f"data/{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, count) + bytes([*labels]))
    scripts = sorted(clone.glob("tutorials/**/popart_mnist*.py"))
    for script in scripts:
        sys.argv = [str(script), "--epochs", "1"]
        with mock.patch("numpy.fromstring", np.frombuffer):  # it no longer reads bytes
            runpy.run_path(str(script), run_name="__main__")
    print(f"{len(scripts)} ran")


def faster_rcnn(clone: Path, yaml: str, training: bool) -> None:
    """Two steps with random weights, on a small image with one box."""
    folder = clone / "vision/faster_rcnn/popart"
    sys.path.insert(0, str(folder))
    sys.modules.update(wandb=mock.Mock(), tensorboardX=mock.Mock())
    os.symlink(folder / "yamls", "yamls")
    from config import cfg
    from gc_session import Session
    from ipu_tensor import gcop
    from yaml_parser import change_cfg_by_yaml_file

    change_cfg_by_yaml_file(f"yamls/{yaml}")
    cfg.TRAIN.RPN_BATCHSIZE = cfg.TEST.RPN_POST_NMS_TOP_N = REGIONS
    cfg.TRAIN.RPN_PRE_NMS_TOP_N = cfg.TEST.RPN_PRE_NMS_TOP_N = 32 * REGIONS
    cfg.TRAIN.RPN_POST_NMS_TOP_N = 4 * REGIONS
    from models.get_model import make_model

    gcop.safe_mode_on()
    gcop.set_options(cfg.SESSION, training=training)
    net = make_model(
        cfg.MODEL_NAME,
        input_im_shape=[1, 3, IMAGE, IMAGE],
        input_box_num=1,
        fp16_on=cfg.FLOAT16_ON,
        classes=[1] * cfg.NUM_CLASSES,
        training=training,
    )
    net.bulid_graph()
    session = Session(net.outputs, gcop.bF.SGD(learning_rate=1e-4), net.loss) if training else Session(net.outputs)
    copies, random = session.options.accumulationFactor * session.options.replicatedGraphCount, np.random.default_rng(0)
    inputs = list(net.inputs.values())
    arrays = [random.random(x.pureShape).astype(x.dtype.replace("FLOAT", "float32").lower()) for x in inputs]
    if training:
        arrays[1][:] = [20, 20, 90, 100, 1]
    for _ in range(2):
        results = session.run({x: np.concatenate([array] * copies) for x, array in zip(inputs, arrays)})
        print({name: float(x.data.mean(dtype=float)) for name, x in results.items()})


def main(what: str, clone: str, yaml: str = "example_mixed_precision_VOC0712_16batch.yaml") -> None:
    root, sys.dont_write_bytecode = Path(clone).resolve(), True
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(scratch)
        if what in ("infer", "train"):
            faster_rcnn(root, yaml, what == "train")
        else:
            tutorials(root)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
