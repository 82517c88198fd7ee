"""`ipu data asr-features` on one core, against real time, and its memory as the archive grows tenfold.

    python benchmarks/speech.py [--minutes N]

The whole command is timed: start-up, both passes over the .tar.gz, FLAC, features and writing.
"""

from __future__ import annotations

import argparse
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

RATE = 16_000
UTTERANCE_SECONDS = 12  # LibriSpeech's average.


def write_archive(path: Path, utterances: int) -> None:
    """Noise in bursts, which FLAC shrinks to about 60%, as it does read speech."""
    seconds = np.arange(UTTERANCE_SECONDS * RATE) / RATE
    samples = np.random.default_rng(0).normal(size=len(seconds)) * (10 + 600 * np.sin(9 * seconds) ** 4)
    flac = io.BytesIO()
    soundfile.write(flac, samples.astype(np.int16), RATE, format="FLAC")
    ids = [f"1-1-{number:06d}" for number in range(utterances)]
    files = {f"{uttid}.flac": flac.getvalue() for uttid in ids}
    files["1-1.trans.txt"] = "".join(f"{uttid} {'A FEW WORDS ' * 15}\n" for uttid in ids).encode()
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def run(archive: Path, out: Path) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    # The child reports its own peak, since getrusage's would include this process's memory.
    script = "from ipu.cli import main; main(standalone_mode=False); print(open('/proc/self/status').read())"
    command = [sys.executable, "-c", script, "data", "asr-features", str(archive), "-o", str(out)]
    start = time.perf_counter()
    done = subprocess.run([*command, "--output-shards", "8"], check=True, capture_output=True, text=True)
    return time.perf_counter() - start, int(done.stdout.partition("VmHWM:")[2].split()[0]) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--minutes", type=int, default=20, help="of audio in the smaller archive")
    minutes = parser.parse_args().minutes
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    for length in (minutes, 10 * minutes):
        with tempfile.TemporaryDirectory() as folder:
            write_archive(Path(folder, "a.tar.gz"), length * 60 // UTTERANCE_SECONDS)
            seconds, megabytes = run(Path(folder, "a.tar.gz"), Path(folder, "out"))
        print(
            f"{length} minutes of audio: {seconds:.1f} s, {length * 60 / seconds:.0f} times real time "
            f"(target: at least 300), {megabytes:.0f} MB"
        )


if __name__ == "__main__":
    main()
