"""A closed session takes nothing more from the user, and a forked child leaves its parent's alone."""

import os
import subprocess
import sys

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.jobs import Detector
from support.detr import write_tiny_detr


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("begun", [False, True])
def test_a_closed_session_takes_no_feed(trains, begun):
    with bF.Graph() as graph:
        y = bF.placeholder("float32", [], "x") * bF.variable(1.0, "w")
    training = {"loss": y, "optimizer": bF.optimizers.SGD(0.1)} if trains else {}
    feeds = iter([{"x": float(number)} for number in range(9)])
    with ipu.Session(graph, y, device="sim", **training) as session:
        results = session.stream(feeds)
        assert not begun or next(results) == 0
    for call in (lambda: next(results), lambda: next(session.stream(feeds)), lambda: session.run({"x": 1})):
        with pytest.raises(ipu.Error, match="closed"):
            call()
    read_ahead = 2 * (begun and not trains)
    assert 9 - begun - read_ahead <= len(list(feeds)) <= 9 - begun


def test_closing_a_detector_ends_its_streams(tmp_path):
    photo = np.zeros((32, 32, 3), np.uint8)
    with Detector(write_tiny_detr(tmp_path), size=32, device="sim") as detector:
        results = detector.stream((number, photo) for number in range(9))
        assert next(results)[0] == 0
    with pytest.raises(ipu.Error, match="closed"):
        next(results)


FORK = """
import os, signal, sys, threading
import numpy as np
import ipu

with ipu.builder.Graph() as graph:
    x = ipu.builder.placeholder("float32", [64, 64], "x")
    y = x @ x
with ipu.Session(graph, y, device="sim") as session:
    results = session.stream({"x": np.eye(64)} for _ in range(9))
    next(results)
    busy = threading.Thread(target=lambda: [session.run({"x": np.eye(64)}) for _ in range(2000)])
    busy.start()
    if os.fork() == 0:
        signal.alarm(20)
        session.close()
        sys.exit()
    assert os.wait()[1] == 0, "the child hung or crashed"
    busy.join()
    assert [result.trace() for result in results] == [64] * 8
"""


def test_a_forked_child_closes_and_exits_while_its_parent_is_busy():
    variables = {**os.environ, "IPU_SIM_THREADS": "2"}
    done = subprocess.run([sys.executable, "-c", FORK], env=variables, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
