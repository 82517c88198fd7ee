import gc
import itertools
import signal
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu.infeed import InfeedClosed, prefetch


@given(st.lists(st.none() | st.integers()), st.integers(1, 4))
def test_order_is_kept(items, depth):
    assert list(prefetch(items, depth)) == items


def test_runs_ahead_by_the_depth_and_no_further():
    made, full = [], threading.Event()

    def produce():
        for number in itertools.count():
            made.append(number)
            if number == 3:
                full.set()
            yield number

    with prefetch(produce(), depth=3):
        assert full.wait(30)
    assert made == [0, 1, 2, 3]


@pytest.mark.parametrize("error", [KeyError("bad"), KeyboardInterrupt(), InfeedClosed("another queue")])
def test_the_producers_exception_comes_after_its_items(error):
    def produce():
        yield 1
        raise error

    items = prefetch(produce())
    assert next(items) == 1
    with pytest.raises(type(error)) as raised:
        next(items)
    assert raised.value is error and list(items) == []


@pytest.mark.parametrize("closed", [True, False])
def test_closing_or_dropping_it_cleans_the_producer_up(closed):
    cleaned = threading.Event()

    def produce():
        try:
            yield from itertools.count()
        finally:
            cleaned.set()

    items = prefetch(produce())
    next(items)
    if closed:
        items.close()
        assert list(items) == []
    del items
    gc.collect()
    assert cleaned.wait(30)


def test_ctrl_c_ends_a_program_whose_producer_is_stuck():
    program = """
import signal, time, ipu.infeed
signal.signal(signal.SIGINT, signal.default_int_handler)
with ipu.infeed.prefetch(map(time.sleep, [0, 600])) as items:
    for _ in items:
        print(flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=60)[1]


def test_a_depth_of_zero_is_refused():
    with pytest.raises(ipu.Error, match="at least 1"):
        prefetch([], 0)
