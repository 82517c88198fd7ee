import gzip
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu.data import make_example, parse_example, read_tfrecords, write_tfrecords
from ipu.data.tfrecord import shard_paths, shard_writers
from ipu.errors import DataError


def masked_crc(content):
    """CRC-32C bit by bit, masked as TensorFlow does."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + masked_crc(struct.pack("<Q", length))


def framed(*records):
    return b"".join(header(len(record)) + record + masked_crc(record) for record in records)


@given(st.lists(st.binary(max_size=40), max_size=6), st.sampled_from(["a.tfrecord", "a.tfrecord.gz"]))
def test_what_is_written_is_the_format_and_reads_back(tmp_path_factory, records, name):
    path = tmp_path_factory.mktemp("records") / name
    write_tfrecords(path, records)
    assert (gzip.decompress if name.endswith(".gz") else bytes)(path.read_bytes()) == framed(*records)
    assert list(read_tfrecords(path)) == records


def test_a_header_has_the_checksum_that_tensorflow_gave_it(tmp_path):
    write_tfrecords(tmp_path / "a", [bytes(3997)])  # as long as the first record of golden/tfrecord/edge.tfrecord
    assert (tmp_path / "a").read_bytes()[:12].hex() == "9d0f000000000000f375a3d8"


def test_gzip_is_told_by_content_not_by_name(tmp_path):
    (tmp_path / "zipped").write_bytes(gzip.compress(framed(b"a", b"bc")))
    write_tfrecords(tmp_path / "plain", [bytes(0x8B1F)])
    assert (tmp_path / "plain").read_bytes()[:2] == b"\x1f\x8b"
    assert list(read_tfrecords(tmp_path)) == [bytes(0x8B1F), b"a", b"bc"]


def test_a_cut_file_keeps_earlier_records_and_names_the_place(tmp_path):
    (tmp_path / "cut.tfrecord").write_bytes(framed(b"a", b"bc")[:-3])
    records = read_tfrecords(tmp_path / "cut.tfrecord")
    assert next(records) == b"a"
    with pytest.raises(DataError, match="cut.tfrecord, record 1 at offset 17.*truncated"):
        next(records)


def test_every_flipped_byte_and_every_cut_is_noticed(tmp_path):
    whole = framed(b"a", b"bc")
    for at in range(len(whole)):
        flipped = whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]
        for content in [flipped] if at in (0, 17) else [flipped, whole[:at]]:
            (tmp_path / "x").write_bytes(content)
            with pytest.raises(DataError, match="record 0 at offset 0" if at < 17 else "record 1 at offset 17"):
                list(read_tfrecords(tmp_path / "x"))


def test_every_cut_of_a_gzipped_file_is_noticed(tmp_path):
    whole = gzip.compress(framed(b"a", b"bc"))
    for at in range(1, len(whole)):
        (tmp_path / "x.gz").write_bytes(whole[:at])
        with pytest.raises(DataError, match="x.gz, record"):
            list(read_tfrecords(tmp_path / "x.gz"))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [2**31 - 1, 2**63])
def test_a_false_length_with_a_true_checksum_allocates_little(tmp_path, pack, length):
    (tmp_path / "x").write_bytes(pack(header(length) + b"abc"))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="record 0 at offset 0"):
            list(read_tfrecords(tmp_path / "x"))
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.integers(1, 5), st.sampled_from(["t", "t.gz"]))
def test_instances_take_turns_across_uneven_shards(tmp_path_factory, sizes, instances, name):
    folder, records = tmp_path_factory.mktemp("shards"), []
    for path, size in zip(shard_paths(folder / name, len(sizes)), sizes):
        records += (new := [f"{path.name} {i}".encode() for i in range(size)])
        write_tfrecords(path, new)
    for instance in range(instances):
        share = read_tfrecords(folder / "t*", instance=instance, instances=instances)
        assert list(share) == records[instance::instances]


def test_a_name_with_brackets_is_a_file_before_it_is_a_pattern(tmp_path):
    write_tfrecords(tmp_path / "a[1]", [b"x"])
    assert list(read_tfrecords([tmp_path / "a[1]", str(tmp_path / "a*")])) == [b"x"]


def test_mistakes_raise_at_the_call(tmp_path):
    for count in (2, 3):
        write_tfrecords(shard_paths(tmp_path / "train", count)[0], [])
    with pytest.raises(DataError, match="val-.*no TFRecord file"):
        read_tfrecords(tmp_path / "val-*")
    with pytest.raises(DataError, match="different sets of shards"):
        read_tfrecords(tmp_path / "train-*")
    with pytest.raises(DataError, match="no instance 2 among 2"):
        read_tfrecords(tmp_path / "train-*2", instance=2, instances=2)


def test_an_interrupted_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), shard_writers(shard_paths(tmp_path / "t", 2)) as writers:
        writers[0](b"a")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


@given(
    st.lists(st.binary(max_size=9)),
    st.lists(st.floats(width=32, allow_nan=False)),
    st.lists(st.integers(-(2**63), 2**63 - 1)),
)
def test_examples_round_trip(strings, floats, integers):
    features = {"s": strings, "f": np.array(floats, np.float32), "i": np.array(integers, np.int64)}
    parsed = parse_example(make_example(features))
    assert (parsed["s"], parsed["f"].tolist(), parsed["i"].tolist()) == (strings, floats, integers)
    assert (parsed["f"].dtype, parsed["i"].dtype) == (np.float32, np.int64)


@pytest.mark.parametrize(
    "value, feature",
    [("é", "0a040a02c3a9"), (1.5, "12060a040000c03f"), (300, "1a040a02ac02"), ([[True], [False]], "1a040a020100")],
)
def test_examples_have_the_wire_format_of_example_proto(value, feature):
    size = len(feature) // 2
    assert make_example({"k": value}).hex() == f"0a{size + 7:02x}0a{size + 5:02x}0a016b12{size:02x}{feature}"


def test_what_is_no_example_is_refused():
    with pytest.raises(DataError, match="not a tf.Example"):
        parse_example(b"\xff\xff")
    with pytest.raises(DataError, match="'k' has dtype object"):
        make_example({"k": None})
