"""Opening and checking a COCO-sized dataset, against the time that pycocotools takes to load its annotations.

usage: python benchmarks/dataset_check.py [--images 120000] [--points 0] [--rounds 5]

Each run is a new process, which times the call alone. The labels are synthetic, with 7.5 boxes a picture, and every
picture is a file: a link to a 640 x 480 JPEG. `--points` gives each object a polygon; COCO's have about 24 points.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from timing import ratio, spread

PROGRAM = """
import sys, time
from pathlib import Path
{setup}
path, start = Path(sys.argv[1]), time.perf_counter()
{call}
seconds, status = time.perf_counter() - start, Path("/proc/self/status").read_text()
print(seconds, int(status.split("VmHWM:")[1].split()[0]) / 1024, count)
"""
CHECK = (
    "from ipu.data.check import check_dataset",
    "report = check_dataset(path); count = report.objects; assert 'error' not in {f.severity for f in report.findings}",
)
OPEN = "from ipu.data import open_dataset", "count = len(open_dataset(path)._table.labels)"
PEER = "from pycocotools.coco import COCO", "coco = COCO(path); count = len(coco.anns)"


def write_dataset(folder: Path, images: int, points: int, prefix: str = "") -> Path:
    """With a prefix, the labels hold another machine's paths, and every hundredth picture has the same name."""
    rng = np.random.default_rng(0)
    photo = Image.fromarray(rng.integers(0, 256, (120, 160, 3), np.uint8)).resize((640, 480))
    names = [f"{n // 100}/{n % 100}.jpg" if prefix else f"{n:012}.jpg" for n in range(images)]
    for number, name in enumerate(names):
        path = folder / "train" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if number % 1000:
            os.link(folder / "train" / names[number - number % 1000], path)
        else:
            photo.save(path, quality=90)
    count = images * 15 // 2
    boxes = rng.uniform(1, [320, 240, 320, 240], (count, 4)).round(2)
    outlines = (boxes[:, None, :2] + boxes[:, None, 2:] * rng.random((1, points, 2))).round(2).reshape(count, 1, -1)
    columns = rng.integers(images, size=count).tolist(), rng.integers(1, 81, count).tolist(), boxes.tolist()
    head = {
        "images": [dict(id=n, file_name=prefix + name, height=480, width=640) for n, name in enumerate(names)],
        "categories": [{"id": n, "name": f"class {n}"} for n in range(1, 81)],
    }
    with open(path := folder / "instances_train.json", "w") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        for n, (image, category, box) in enumerate(zip(*columns)):
            shape = {"segmentation": outlines[n].tolist()} if points else {}
            item = dict(id=n, image_id=image, category_id=category, bbox=box, area=round(box[2] * box[3], 2), iscrowd=0)
            file.write("," * (n > 0) + json.dumps({**item, **shape}))
        file.write("]}")
    return path


def run(program: tuple[str, str], path: Path) -> list[float]:
    """Seconds, peak megabytes and the number of objects."""
    source = PROGRAM.format(setup=program[0], call=program[1])
    done = subprocess.run([sys.executable, "-c", source, path], check=True, stdout=subprocess.PIPE, text=True)
    return list(map(float, done.stdout.split()[-3:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"--images": 120_000, "--points": 0, "--rounds": 5}.items():
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        whole, tenth, moved, moved_tenth = (
            write_dataset(Path(scratch, f"{share}{len(prefix)}"), options.images // share, options.points, prefix)
            for prefix in ("", "D:/clips/")
            for share in (1, 10)
        )
        runs = {
            "pycocotools": (PEER, whole),
            "open": (OPEN, whole),
            "open and check": (CHECK, whole),
            "open and check, a tenth": (CHECK, tenth),
            "another machine's paths": (CHECK, moved),
            "another machine's paths, a tenth": (CHECK, moved_tenth),
        }
        rounds = [{name: run(*job) for name, job in runs.items()} for _ in range(options.rounds)]
    assert rounds[0]["open and check"][2] == rounds[0]["pycocotools"][2]
    seconds = {name: [each[name][0] for each in rounds] for name in runs}
    for name in runs:
        peer = name[: -len(", a tenth")] if name.endswith("a tenth") else "pycocotools"
        memory = statistics.median(each[name][1] for each in rounds)
        print(f"{name}: {spread(seconds[name])} s, {memory:,.0f} MB; {ratio(seconds[name], seconds[peer])} of {peer}")


if __name__ == "__main__":
    main()
