"""Lazy weights give what NumPy gives, in bounded pieces, and notice a file that changes under them."""

import os
import resource
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu
from ipu.ir import weights
from ipu.ir.dtypes import Info
from ipu.ir.weight_files import WeightsFile
from ipu.ir.weights import Absent, InFile, InMemory, as_weight, from_bfloat16, spill

VALUES = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.fixture
def stored(tmp_path):
    path = tmp_path / "w.bin"
    path.write_bytes(b"header" + VALUES.tobytes())
    return path, InFile(WeightsFile(path), 6, Info.of(VALUES))


@settings(max_examples=150)
@given(st.lists(st.integers(1, 5), max_size=4), st.sampled_from([1, 3, 7, 1000]), st.booleans(), st.data())
def test_any_chain_of_views_reads_as_in_numpy(shape, chunk, on_disk, data):
    array = np.arange(int(np.prod(shape)), dtype=np.int32).reshape(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "CHUNK", chunk)
        patch.setattr("ipu.ir.weight_files._CLOCK_TICK", 0)
        weight = spill([InMemory(array)])[0] if on_disk else InMemory(array)
        for step in data.draw(st.lists(st.sampled_from(["transpose", "reshape", "slice", "cast"]), max_size=5)):
            if step == "transpose":
                order = data.draw(st.permutations(range(array.ndim)))
                array, weight = array.transpose(order), weight.transpose(order)
            elif step == "reshape":
                target = data.draw(st.sampled_from([(array.size,), array.shape[::-1], (1, *array.shape)]))
                array, weight = array.reshape(target), weight.reshape(target)
            elif step == "slice" and array.ndim:
                key = tuple(data.draw(st.slices(size)) for size in array.shape)
                key = tuple(slice(item.start, item.stop) for item in key) if data.draw(st.booleans()) else key
                array, weight = array[key], weight[key]
            elif step == "cast":
                array, weight = array.astype(np.float16), weight.astype(np.float16)
        assert weight.info == Info.of(array)
        np.testing.assert_array_equal(weight, array)
        pieces = list(weight.chunks())
        assert all(piece.size <= chunk for piece in pieces)
        assert b"".join(piece.tobytes() for piece in pieces) == array.tobytes()
        assert sorted(value for piece in weight.samples() for value in piece) == sorted(array.ravel())


def test_bfloat16_is_widened_exactly():
    bits = np.array([0x3F80, 0xC049, 0x7F80, 0x0001], np.uint16)
    assert from_bfloat16(InMemory(bits)).read().tolist() == [1.0, -3.140625, np.inf, 2.0**-133]


@pytest.mark.parametrize("change", ["delete", "replace", "move", "chmod", "link"])
def test_a_file_that_keeps_its_bytes_goes_on_working(stored, change):
    path, weight = stored
    other = path.with_name("other")
    if change == "replace":
        other.write_bytes(bytes(200))
    {
        "delete": path.unlink,
        "replace": lambda: other.replace(path),
        "move": lambda: path.replace(other),
        "chmod": lambda: path.chmod(0o400),
        "link": lambda: os.link(path, other),
    }[change]()
    np.testing.assert_array_equal(weight, VALUES)
    with open(weight.file.location, "rb") as file:
        assert os.path.isabs(weight.file.location) and file.read()[6:] == VALUES.tobytes()


@pytest.mark.parametrize("change", ["cut short", "overwritten", "overwritten with its time set back"])
def test_a_file_that_is_written_to_is_named(stored, change):
    path, weight = stored
    before = path.stat()
    with path.open("r+b") as file:
        file.truncate(10) if change == "cut short" else file.write(bytes(20))
    if "time" in change:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ipu.Error, match=f"w.bin was {change[:9]}"):
        weight.read()


def test_a_file_that_is_missing_or_too_short_is_named(stored):
    path, weight = stored
    with pytest.raises(ipu.Error, match="w.bin is cut short: it has 102 bytes and needs 103"):
        InFile(weight.file, 7, weight.info).read()
    with pytest.raises(ipu.Error, match="gone.bin cannot be opened"):
        WeightsFile(path.with_name("gone.bin"))


def test_more_files_than_the_default_limit(stored):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    script = f"""
import resource
from ipu.ir.weight_files import WeightsFile
resource.setrlimit(resource.RLIMIT_NOFILE, (64, {hard}))
print(len([WeightsFile({str(stored[0])!r}) for _ in range(300)]))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "300\n"


def test_a_weight_without_bytes_has_views_but_no_values():
    weight = (
        Absent(Info((2**20, 2**20), np.dtype("float32")), "huge").transpose()[:2].astype("float16").reshape([2**21])
    )
    assert (weight.nbytes, weight.present) == (2**22, False)
    with pytest.raises(ipu.Error, match="'huge'.*has a shape but no values"):
        weight.read()


def test_a_value_that_does_not_fit_is_refused_when_it_is_read():
    weight = as_weight(InMemory(np.array([2**40])), what="the weight 'w'")
    with pytest.raises(ipu.Error, match="'w' holds 1099511627776, which does not fit int32"):
        weight.read()
