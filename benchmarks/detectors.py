"""Whole detectors, imported with bounded shapes, against eager torch on photographs.

usage: detectors.py values [NAME...]    the largest differences, alone and over 4 IPUs; exits with 1 past the tolerance
       detectors.py time [HEIGHT WIDTH]    an imported Faster R-CNN's time over torch's

The weights are seeded. Each model is exported on one photograph, and runs on four and on a grey picture.
"""

import sys
from pathlib import Path

from timing import in_turns, ratio, spread

import ipu

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import detectors

SIZE = (256, 320)
TOLERANCES = {"boxes": 0.1, "scores": 1e-3, "labels": 0, "masks": 1e-3}
MODELS = ("fasterrcnn_resnet50_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn", "ssd300_vgg16", "yolo")


def values(*names):
    print("| Model | IPUs | Detections | Boxes, in pixels | Scores | Masks |\n" + "|---" * 6 + "|")
    pictures = [*(detectors.photograph(name, SIZE) for name in detectors.PHOTOGRAPHS), detectors.grey(SIZE)]
    failed = False
    for name in names or MODELS:
        module = detectors.seeded(name, SIZE)
        expected = [detectors.eager(module, picture) for picture in pictures]
        counts = ", ".join(str(len(next(iter(each.values())))) for each in expected)
        bundle = ipu.compile(detectors.exported(module, pictures[0], list(expected[0])), bounded=True)
        for ipus in (None, 4):
            with ipu.Session(bundle, ipus=ipus, device="sim") as session:
                found = session.stream({"image": picture} for picture in pictures)
                gaps = [detectors.differences(dict(ours), theirs) for ours, theirs in zip(found, expected)]
            worst = {key: max(each[key] for each in gaps) for key in gaps[0]}
            cells = (f"{worst[key]:.0e}" if key in worst else "" for key in ("boxes", "scores", "masks"))
            print(f"| {name} | {ipus or 1} | {counts} | {' | '.join(cells)} |", flush=True)
            failed |= not all(gap <= TOLERANCES[key] for key, gap in worst.items())
    return failed


def time(*size):
    size = tuple(map(int, size)) or (800, 1088)
    module, picture = detectors.seeded(MODELS[0], size), detectors.photograph("astronaut", size)
    model = detectors.exported(module, picture, ["boxes", "labels", "scores"])
    with ipu.Session(ipu.compile(model, bounded=True), device="sim") as session:
        runs = {"ours": lambda: session.run({"image": picture}), "torch": lambda: detectors.eager(module, picture)}
        in_turns(runs, 1)
        times = in_turns(runs, 5)
    print(*(f"{name} {spread(each)} s," for name, each in times.items()), "ratio", ratio(*times.values()))


if __name__ == "__main__":
    sys.exit({"values": values, "time": time}[sys.argv[1]](*sys.argv[2:]))
