import json
import tracemalloc

import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from ipu.errors import DataError
from ipu.weights import load_weights, open_weights
from support.weight_files import INDEX, write_raw

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64".split()
SHARDS = {"a.safetensors": {"x": np.float32([1, 2]), "z": np.int64([5])}, "b.safetensors": {"y": np.float16([[3]])}}
WEIGHT_MAP = {"x": "a.safetensors", "y": "b.safetensors", "z": "a.safetensors"}
VALUES = {"x": [1, 2], "y": [[3]], "z": [5]}


def entry(start, stop, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def write_shards(folder, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    for name, tensors in SHARDS.items():
        save_file(tensors, folder / name)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": {**WEIGHT_MAP, **changes}}))
    return folder


def values(source):
    return {name: array.tolist() for name, array in load_weights(source).items()}


def test_every_dtype_and_rank_reads_as_the_library_reads_it(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "w.safetensors"
    shapes = [(), (3,), (0, 2), (2, 3, 5)]
    save_file({f"{t} é{s}": np.array(rng.integers(0, 99, s), t) for t in DTYPES for s in shapes}, path, {"a": "b"})
    expected, lazy, arrays = load_file(path), open_weights(path), load_weights(path)
    assert lazy.keys() == arrays.keys() == expected.keys()
    for name, array in expected.items():
        for found in (lazy[name], arrays[name]):
            assert (found.shape, found.dtype, np.asarray(found).tolist()) == (array.shape, array.dtype, array.tolist())
        assert type(arrays[name]) is np.ndarray and arrays[name].flags.writeable


def test_opening_reads_no_tensor(tmp_path):
    path = write_raw(tmp_path / "w.safetensors", {"w": entry(0, 2**31, (2**20, 2**10), "BF16")})
    with path.open("r+b") as file:  # a hole, which takes no room on the disk
        file.seek(2**31 - 2, 2)
        file.write(b"\xc0\x3f")
    tracemalloc.start()
    try:
        corner = open_weights(path)["w"][-1:, -2:].read()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert corner.tolist() == [[0, 1.5]] and peak < 2**20


@pytest.mark.parametrize(
    "header, size, message",
    [
        ({"a": entry(0, 8)}, 7, "cut short"),
        ({"a": entry(0, 8)}, 9, "its last tensor ends at"),
        ({"a": entry(0, 8), "b": entry(4, 12)}, 12, "'b' overlaps"),
        ({"a": entry(0, 8), "b": entry(0, 8)}, 8, "'b' overlaps"),
        ({"a": entry(4, 12)}, 12, "'a' follows a gap"),
        ({"a": entry(0, 12)}, 12, r"F32\[2\], needs 8 bytes and has 12"),
        ({"a": entry(8, 0)}, 8, "needs 8 bytes and has -8"),
        ({"a": entry(0, 8, dtype="F33")}, 8, "'a' as 'F33', which is not one of .*BF16.*Save the model in"),
        ({"a": entry(0, 8, dtype=["F32"])}, 8, "needs a dtype, a shape and two offsets"),
        ({"a": entry(0, 8, (-1, -2))}, 8, "needs a dtype"),
        ({"a": entry(0, 8, (2.0,))}, 8, "needs a dtype"),
        ({"a": entry(0, 4, (True,))}, 4, "needs a dtype"),
        ({"a": entry(0, 0, (2**63, 2**63, 0))}, 0, "no array can have"),
        ({"a": {"dtype": "F32", "shape": [2]}}, 8, "needs a dtype"),
        ({"a": 3}, 0, "needs a dtype"),
        ({"__metadata__": {"a": 1}}, 0, "not a table of strings"),
        ('{"a": ', 0, "not valid JSON"),
        ('{"a": ' + "[" * 100_000, 0, "not valid JSON"),
        ("[]", 0, "not a safetensors file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_the_library_refuses_is_refused_with_its_cause(tmp_path, header, size, message):
    path = write_raw(tmp_path / "w.safetensors", header, bytes(size))
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(DataError, match=f"w.safetensors.*{message}"):
        open_weights(path)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ((10**8 + 1).to_bytes(8, "little") + b"{}", "the limit is 100,000,000"),
    ],
)
def test_a_file_with_no_header_to_read(tmp_path, content, message):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(DataError, match=f"model.safetensors.*{message}"):
        open_weights(tmp_path)


def test_a_tensor_that_is_described_in_two_ways_is_refused(tmp_path):
    header = f'{{"a": {json.dumps(entry(0, 8))}, "a": {json.dumps(entry(0, 8, dtype="I32"))}}}'
    with pytest.raises(DataError, match="'a' has two different entries"):
        open_weights(write_raw(tmp_path / "w.safetensors", header, bytes(8)))


def test_a_header_with_any_bit_flipped_is_refused_or_read_as_the_library_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr("ipu.ir.weight_files._CLOCK_TICK", 0)
    path = tmp_path / "w.safetensors"
    save_file(SHARDS["a.safetensors"], path)
    content, read = path.read_bytes(), 0
    for bit in range(8 * (len(content) - 16)):
        path.write_bytes((int.from_bytes(content, "little") ^ 1 << bit).to_bytes(len(content), "little"))
        try:
            found = values(path)
        except DataError as error:
            assert str(path) in str(error)
        else:
            assert found == {name: array.tolist() for name, array in load_file(path).items()}
            read += 1
    assert read  # those in a tensor's name


@pytest.mark.parametrize("name", ["", INDEX])
def test_shards_from_their_folder_or_their_index(tmp_path, name):
    assert values(write_shards(tmp_path) / name) == VALUES


def test_the_index_decides_between_two_shards_that_hold_a_name(tmp_path):
    save_file({"x": np.float32([9]), **SHARDS["b.safetensors"]}, write_shards(tmp_path) / "b.safetensors")
    assert values(tmp_path) == VALUES


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"y": "c.safetensors"}, "index.json lists the shard 'c.safetensors', which is missing"),
        ({"y": "\0"}, "which is missing"),
        ({"y": "a.safetensors"}, "a.safetensors has no tensor 'y'"),
        ({"y": "../model/b.safetensors"}, "leads out of its folder"),
        ({"y": "/b.safetensors"}, "leads out of its folder"),
        ({"y": 2}, "index.json is not an index of shards"),
    ],
)
def test_an_index_that_is_wrong(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        open_weights(write_shards(tmp_path / "model", **changes))


@pytest.mark.parametrize("name, message", [(INDEX, "cannot be read as an index"), ("b.safetensors", "is damaged.*cut")])
def test_an_index_or_a_shard_that_is_cut_short(tmp_path, name, message):
    path = write_shards(tmp_path) / name
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(DataError, match=f"{name} {message}"):
        open_weights(tmp_path)


def test_shards_come_from_the_hub_once_and_at_the_commit_of_their_index(tmp_path, monkeypatch):
    from huggingface_hub.errors import EntryNotFoundError

    remote, model, asked = write_shards(tmp_path / "remote"), tmp_path / "models--owner--model", []
    for folder in ("refs", "snapshots/abc"):
        (model / folder).mkdir(parents=True)
    (model / "refs/main").write_text("abc")

    def download(name, filename, revision=None):
        asked.append((filename, revision))
        if not (remote / filename).exists():
            raise EntryNotFoundError("404")
        (model / "snapshots/abc" / filename).symlink_to(remote / filename)
        return str(model / "snapshots/abc" / filename)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert values("owner/model") == values("owner/model") == VALUES
    assert asked == [("model.safetensors", None), (INDEX, None), ("a.safetensors", "abc"), ("b.safetensors", "abc")]
