"""Files that are damaged, incomplete or not ONNX, and weights kept beside a model."""

import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu
from ipu.compiler.importer import import_onnx, walk
from support.onnx_models import assert_same, parse, run_imported

W = np.arange(600, dtype=np.float32).reshape(2, 300)
X = {"x": np.float32([[1, 2]])}


def linear():
    return parse("g (float[1,2] x) => (y) { y = MatMul(x, w) }", w=W)


@pytest.fixture
def saved(tmp_path):
    """A model whose weight is in `weights.bin`."""
    path = tmp_path / "model" / "model.onnx"
    path.parent.mkdir()
    onnx.save(linear(), path, save_as_external_data=True, location="weights.bin")
    return path


def point_at(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_external_weights_are_read(saved):
    assert_same(run_imported(saved, X), {"y": X["x"] @ W})


def test_a_model_and_its_weights_may_both_be_links_into_one_folder(saved, tmp_path):
    for name in ("model.onnx", "weights.bin"):  # as in Hugging Face's cache
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(saved.with_name(name))
    assert_same(run_imported(tmp_path / "snapshot/model.onnx", X), {"y": X["x"] @ W})


def test_missing_or_short_external_weights(saved):
    weights = saved.with_name("weights.bin")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ipu.Error, match="'w' in 'weights.bin', which is cut short: it has 2,399 bytes and needs 2,400"):
        import_onnx(saved)
    weights.unlink()
    with pytest.raises(ipu.Error, match="'weights.bin', which is missing"):
        import_onnx(saved)
    with pytest.raises(ipu.Error, match="Pass the model's path"):
        import_onnx(onnx.load(saved, load_external_data=False))


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_weights_outside_the_models_folder(saved, tmp_path, how):
    outside = saved.with_name("weights.bin").rename(tmp_path / "outside.bin")
    if how == "link":
        saved.with_name("weights.bin").symlink_to(outside)
    else:
        point_at(saved, location="../outside.bin" if how == "relative" else str(outside))
    with pytest.raises(ipu.Error, match="outside the model's folder"):
        import_onnx(saved)


@pytest.mark.parametrize(("entries", "message"), [({"offset": "-8"}, "cannot be read"), ({"length": "8"}, "damaged")])
def test_external_weights_with_a_wrong_place(saved, entries, message):
    point_at(saved, **entries)
    with pytest.raises(ipu.Error, match=message):
        import_onnx(saved)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no outputs"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04\x00\x00\x08\x08", "PyTorch checkpoint"),
    ],
)
def test_files_that_are_not_onnx(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ipu.Error, match=f"m.onnx.*{message}"):
        import_onnx(tmp_path / "m.onnx")


def test_a_missing_file_or_a_folder(tmp_path):
    for path, message in ((tmp_path / "none.onnx", "is missing"), (tmp_path, "is a folder")):
        with pytest.raises(ipu.Error, match=message):
            import_onnx(path)


def test_a_file_cut_short_anywhere(tmp_path):
    content, path = linear().SerializeToString(), tmp_path / "m.onnx"
    for length in (*range(60), *range(len(content) - 60, len(content))):
        path.write_bytes(content[:length])
        with pytest.raises(ipu.Error, match="cut short"):
            import_onnx(path)


@settings(max_examples=400)
@given(st.data())
def test_a_damaged_byte_gives_a_graph_or_our_error(tmp_path_factory, data):
    text = """g (float[1,1,4,4] x) => (y) { s = Shape(x) t = Mul(s, one) r = Reshape(x, t)
        p = MaxPool<kernel_shape=[2,2], auto_pad="VALID">(r) y = Softmax<axis=2>(p) }"""
    content = bytearray(parse(text, one=np.int64(1)).SerializeToString())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "damaged.onnx"
    path.write_bytes(content)
    try:
        graph = import_onnx(path)
    except ipu.Error as error:
        assert "damaged.onnx" in str(error)
    else:
        assert graph.subgraphs["default"][0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, b) b = Relu(a) y = Neg(b)", "cycle, through the nodes '[ab]', '[ab]'\\."),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "'ghost' is used, but no node"),
        ("y = Relu(x) y = Neg(x)", "two nodes write the tensor 'y'"),
    ],
)
def test_graphs_that_cannot_be_ordered(body, message):
    with pytest.raises(ipu.Error, match=message):
        import_onnx(parse(f"g (float[2] x) => (y) {{ {body} }}"))


@pytest.mark.parametrize("opset", [6, 1000])
def test_opsets_out_of_range(opset):
    with pytest.raises(ipu.Error, match=f"uses opset {opset}, and opsets 7 to"):
        import_onnx(parse("g (float[2] x) => (y) { y = Add(x, x) }", opset))


@pytest.mark.parametrize(
    "body",
    [
        "c = ConstantOfShape(shape)",
        "c = Expand(column, shape)",
        "c = Add(column, row)",
        "c = Tile(column, shape)",
        "c = Range(zero, many, one)",
        "c = MatMul(column, row)",
    ],
)
def test_a_constant_that_would_fold_to_too_much_is_refused_before_it_is_made(body):
    column = np.ones((10**5, 1), np.float32)
    numbers = {"zero": np.float32(0), "one": np.float32(1), "many": np.float32(1e12)}
    text = f"g (float x) => (y) {{ {body} y = Add(x, c) }}"
    model = parse(text, shape=np.int64([10**5] * 2), column=column, row=column.T, **numbers)
    tracemalloc.start()
    try:
        with pytest.raises(ipu.Error, match="at 'c': it would fold to .* the limit is 1,024 MiB"):
            import_onnx(model)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_many_folds_count_together(monkeypatch):
    monkeypatch.setattr(walk, "MAX_FOLDED_BYTES", 2**20)
    chain = " ".join(f"c{index + 1} = Neg(c{index})" for index in range(20))
    model = parse(f"g (int32 x) => (y) {{ {chain} y = Add(x, c20) }}", c0=np.zeros(2**15, np.int32))
    with pytest.raises(ipu.Error, match="constants fold to more than 1 MiB"):
        import_onnx(model)
