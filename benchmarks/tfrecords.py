"""Reading and decoding TFRecords, beside tf.data on the same cores.

    python benchmarks/tfrecords.py TENSORFLOW_PYTHON [--dataset PATH] [--records N]

TENSORFLOW_PYTHON is the python of an environment with tensorflow-cpu. The script first checks that
TensorFlow reads what `ipu data to-tfrecord` writes, plain and gzipped, and gets the same values.
The readers take turns, each in a process of its own, and the median round counts.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE
from typing import Any, Iterator

from timing import ratio, spread

ROUNDS = 7
SIDES = ("ymin", "xmin", "ymax", "xmax")
COMPARED = ("image", "groundtruth_boxes", "groundtruth_classes", "groundtruth_area", "groundtruth_is_crowd")


def ipu_samples(path: str, exact: bool) -> Iterator[dict[str, Any]]:
    from ipu.data import TfExampleDecoder, parallel_map, read_tfrecords

    return parallel_map(TfExampleDecoder().decode, read_tfrecords(path))


def tensorflow_samples(path: str, exact: bool) -> Iterator[dict[str, Any]]:
    """The same fields through tf.data. Timed runs use its default DCT, the fast and approximate one."""
    import tensorflow as tf

    lists = {f"bbox/{side}": tf.float32 for side in SIDES}
    lists.update({"class/label": tf.int64, "area": tf.float32, "is_crowd": tf.int64})
    scalars = {"encoded": tf.string, "source_id": tf.string, "height": tf.int64, "width": tf.int64}
    schema = {f"image/{key}": tf.io.FixedLenFeature((), dtype) for key, dtype in scalars.items()}
    schema.update({f"image/object/{key}": tf.io.VarLenFeature(dtype) for key, dtype in lists.items()})

    def decode(record: Any) -> dict[str, Any]:
        parsed = tf.io.parse_single_example(record, schema)
        objects = {key: parsed[f"image/object/{key}"].values for key in lists}
        return {
            **{key: parsed[f"image/{key}"] for key in ("source_id", "height", "width")},
            "image": tf.io.decode_jpeg(parsed["image/encoded"], 3, dct_method="INTEGER_ACCURATE" if exact else ""),
            "groundtruth_boxes": tf.stack([objects[f"bbox/{side}"] for side in SIDES], axis=1),
            "groundtruth_classes": objects["class/label"],
            "groundtruth_area": objects["area"],
            "groundtruth_is_crowd": tf.cast(objects["is_crowd"], tf.bool),
        }

    records = tf.data.TFRecordDataset(path, "GZIP" if path.endswith(".gz") else "")
    return records.map(decode, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE).as_numpy_iterator()


def serve(reader: str) -> None:
    """The child process: answer each line of standard input with a line of JSON."""
    read = {"ipu": ipu_samples, "tensorflow": tensorflow_samples}[reader]
    for task, path in map(json.loads, sys.stdin):
        samples = read(path, task == "digest")
        start = time.perf_counter()
        if task == "digest":
            answer = [hashlib.sha256(item[key].tobytes()).hexdigest() for item in samples for key in COMPARED]
        else:
            deque(samples, maxlen=0)
            peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
            answer = [time.perf_counter() - start, int(peak) / 1000]
        print(json.dumps(answer), flush=True)


def start(python: str, reader: str) -> subprocess.Popen[str]:
    quiet = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "2"}
    return subprocess.Popen([python, __file__, "--serve", reader], stdin=PIPE, stdout=PIPE, text=True, env=quiet)


def ask(child: subprocess.Popen[str], task: str, path: Path) -> list[Any]:
    print(json.dumps([task, str(path)]), file=child.stdin, flush=True)
    return json.loads(child.stdout.readline() or sys.exit(f"{child.args[-1]} failed"))


def main() -> None:
    from ipu.data import read_tfrecords, write_tfrecords

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tensorflow_python")
    parser.add_argument("--dataset", default=str(Path(__file__).parents[2] / "shared/golden/coco/instances.json"))
    parser.add_argument("--records", type=int, default=640)
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ours = stack.enter_context(start(sys.executable, "ipu"))
        theirs = stack.enter_context(start(options.tensorflow_python, "tensorflow"))
        for path in (folder / "a.tfrecord.gz", folder / "a.tfrecord"):
            command = [sys.executable, "-m", "ipu", "data", "to-tfrecord", options.dataset, "-o", str(path)]
            subprocess.run(command, check=True, capture_output=True)
            digests = ask(ours, "digest", path)
            if not digests or digests != ask(theirs, "digest", path):
                sys.exit(f"TensorFlow decodes our {path.name} to other values.")
            print(f"TensorFlow reads our {path.name}: {len(digests) // len(COMPARED)} records, identical values.")

        write_tfrecords(folder / "b", itertools.islice(itertools.cycle(read_tfrecords(path)), options.records))
        write_tfrecords(folder / "c", (record for _ in range(10) for record in read_tfrecords(folder / "b")))
        rounds = [[ask(child, "time", folder / "b") for child in (ours, theirs)] for _ in range(ROUNDS)]
        tenfold_seconds, tenfold_megabytes = ask(ours, "time", folder / "c")

    seconds = [[result[0] for result in results] for results in zip(*rounds)]
    for reader, taken, (_, megabytes) in zip(("ipu", "tensorflow"), seconds, rounds[-1]):
        print(f"{reader}: {spread([options.records / each for each in taken], 0)} records/s, {megabytes:.0f} MB")
    print(f"speed ratio: {ratio(seconds[1], seconds[0])} (target: at least 1)")
    growth = tenfold_seconds / statistics.median(seconds[0])
    print(f"ten times the records: {growth:.1f} times the time (target: at most 12), {tenfold_megabytes:.0f} MB")


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
