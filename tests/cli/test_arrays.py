"""Array files whose headers claim too much, and ones that are only unusual."""

import io
import tracemalloc
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ipu
from ipu.cli import main
from ipu.cli.arrays import read_array, read_arrays


def header(shape):
    buffer = io.BytesIO()
    np.lib.format.write_array_header_1_0(buffer, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def pack(path, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)), st.booleans(), st.booleans())
def test_what_numpy_saves_is_read(tmp_path_factory, array, compressed, transposed):
    path, array = tmp_path_factory.getbasetemp() / "saved.npz", array.T if transposed else array
    (np.savez_compressed if compressed else np.savez)(path, **{"batch/é.x": array})
    ((name, found),) = read_arrays(path).items()
    assert (name, found.dtype, found.shape, found.tobytes()) == ("batch/é.x", array.dtype, array.shape, array.tobytes())


@given(st.data())
def test_a_damaged_byte_gives_the_arrays_or_an_error_with_the_name(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    np.savez_compressed(path, x=np.arange(9))
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        assert read_arrays(path)["x"].tolist() == list(range(9))
    except ipu.Error as error:
        assert "damaged.npz" in str(error)


def test_what_an_archiver_adds_is_passed_over(tmp_path):
    members = {"x.npy": header((1,)) + bytes(4), "__MACOSX/": b"", "__MACOSX/._x.npy": b"\0\5"}
    assert read_arrays(pack(tmp_path / "in.npz", members)) == {"x": 0}


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
@pytest.mark.parametrize("shape", [(3,), (1 << 28,), (1 << 40, 1 << 40), (-1,), (1 << 50, 0)])
def test_a_false_claim_takes_no_memory(tmp_path, shape, compression):
    content = header(shape) + bytes(8)
    (tmp_path / "lie.npy").write_bytes(content)
    pack(tmp_path / "lie.npz", {"first.npy": header((1 << 19,)) + bytes(1 << 21), "x.npy": content}, compression)
    tracemalloc.start()
    try:
        for read, name in ((read_array, "lie.npy"), (read_arrays, "lie.npz")):
            with pytest.raises(ipu.Error, match=name):
                read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_the_limit_is_on_all_of_a_files_arrays(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "in.npz", a=np.zeros(600, "uint8"), b=np.zeros(600, "uint8"))
    monkeypatch.setenv("IPU_ARRAY_LIMIT", "1200")
    assert len(read_arrays(tmp_path / "in.npz")) == 2
    monkeypatch.setenv("IPU_ARRAY_LIMIT", "1KiB")
    with pytest.raises(ipu.Error, match="in.npz holds 1.2 KiB of arrays, and the limit is 1.0 KiB.*IPU_ARRAY_LIMIT"):
        read_arrays(tmp_path / "in.npz")


@pytest.mark.parametrize(
    "command",
    [
        "run bundle --input lie.npz -o out.npz --device sim",
        "verify bundle/model.onnx --input lie.npz",
        "compile bundle/model.onnx -o out --precision float16 --calibrate lie.npz",
        "eval waymo lie.npz lie.npz",
        "eval miou lie.npy lie.npy --num-classes 2",
    ],
)
def test_every_command_names_the_file(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    with ipu.builder.Graph() as graph:
        y = ipu.builder.relu(ipu.builder.placeholder("float32", [1], "x"))
    ipu.compile(graph, {"y": y}).save("bundle")
    pack(tmp_path / "lie.npz", dict.fromkeys(["x.npy", "ground_truth_bbox.npy"], header((1 << 38,))))
    (tmp_path / "lie.npy").write_bytes(header((1 << 38,)))
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code and "lie.np" in result.output and "1,099,511,627,776 bytes" in result.output
