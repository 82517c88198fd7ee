import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.compiler import manifest
from ipu.nested import map_leaves
from support.compiling import mlp, run
from support.graphs import normal

# Written by the first release, on Python 3.11. It must open forever, so never write it again.
VERSION_1 = Path(__file__).parents[1] / "data" / "bundle_v1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "bundle")


@pytest.fixture(params=[1, 2], ids=["version 1", "version 2"])
def either(request, folder):
    if request.param == 2:
        ipu.load(folder).save(folder)
    return folder


def edit(folder, change, sign=True):
    """Change the manifest's fields in place and, with `sign`, make its checksum right again."""
    path = folder / "manifest.json"
    fields = json.loads(path.read_bytes())
    change(fields)
    unsigned = {key: value for key, value in fields.items() if key != "checksum"}
    path.write_bytes(manifest.dumps(unsigned) if sign else json.dumps(fields).encode())


@pytest.mark.parametrize("ipus", [None, 1])
def test_a_version_1_bundle_runs_and_so_does_its_copy(either, ipus):
    bundle = ipu.load(either)
    assert list(bundle.subgraphs) == ["default", "detect", "count", "empty"] and len(bundle.plan.stages) == 2
    # relu([3, 2, 1] @ w) is [2, 2, 7], and that times w is [-5, 2, 11].
    result = run(bundle, {"features": {"x": [[3, 2, 1]]}}, ipus=ipus)
    assert result.y.tolist() == [[-1.5, 4.5, 12.5]]
    assert (result.more[0].total, result.more[0].best) == (15.5, 2)
    assert run(bundle, {"x": [[3, 2, 1]]}, subgraph="detect", ipus=ipus).tolist() == [[2, 0, -1]]
    assert run(bundle, subgraph="empty", ipus=ipus) == {}
    with ipu.Session(bundle, device="sim", subgraph="count", ipus=ipus) as session:
        assert [session.run({}), session.run({})] == [{"done": None}] * 2
        assert session.weights()["calls"] == 2
    with pytest.raises(ipu.Error, match="no subgraph 'decode'. It has: 'default', 'detect'"):
        bundle.subgraph("decode")


@pytest.mark.parametrize(
    "options", [{}, {"ipus": 4, "chip": "c600"}, {"layers_per_ipu": [1, 3], "precision": "float16"}]
)
def test_what_is_loaded_is_what_was_saved(tmp_path, options):
    graph, y, _ = mlp()
    bundle = ipu.compile(graph, {"y": y}, **options)
    bundle.save(tmp_path / "a")
    loaded = ipu.load(tmp_path / "a")
    loaded.save(tmp_path / "b")
    assert loaded.onnx == bundle.onnx
    stored = onnx.load(tmp_path / "a/model.onnx").graph  # ONNX's own reader finds the weights
    assert stored.node == bundle.onnx.graph.node
    assert [x.raw_data for x in stored.initializer] == [x.raw_data for x in bundle.onnx.graph.initializer]
    assert (tmp_path / "a/manifest.json").read_bytes() == (tmp_path / "b/manifest.json").read_bytes()
    assert loaded.plan == bundle.plan
    assert ipu.compile(loaded, layers_per_ipu=[2, 2]).onnx == ipu.compile(bundle, layers_per_ipu=[2, 2]).onnx
    assert np.array_equal(run(loaded, {"x": normal(2, 8)}).y, run(bundle, {"x": normal(2, 8)}).y)


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_subgraphs_store_a_weight_once(tmp_path, precision):
    graph, y, _ = mlp(width=128)
    graph.add_subgraph("../a name/that is no path", y)
    ipu.compile(graph, y, precision=precision).save(tmp_path)
    assert (tmp_path / "weights.bin").stat().st_size == 4 * 128 * 128 * np.dtype(precision).itemsize
    first, second = (run(ipu.load(tmp_path), {"x": normal(2, 128)}, subgraph=s) for s in ("default", *graph.subgraphs))
    assert np.array_equal(first, second)


def nests(inner):
    return st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner)


@given(st.recursive(st.none() | st.text(), nests, max_leaves=8))
def test_any_nesting_survives_the_manifest(tree):
    assert repr(manifest.decode_tree(json.loads(json.dumps(manifest.encode_tree(tree))))) == repr(tree)


@pytest.mark.parametrize("name", ["manifest.json", "model.onnx", "model-1.tensors.json"])
@pytest.mark.parametrize("harm", ["missing", "cut", "flipped", "empty", "folder"])
def test_damage_is_refused_with_the_name_of_the_file(either, name, harm):
    folder = either
    content = bytearray((folder / name).read_bytes())
    (folder / name).unlink()
    if harm == "flipped":
        content[content.rindex(b"x")] ^= 1
    if harm == "folder":
        (folder / name).mkdir()
    elif harm != "missing":
        (folder / name).write_bytes({"cut": content[:-9], "flipped": content, "empty": b""}[harm])
    with pytest.raises(ipu.Error, match=name):
        ipu.load(folder)


def test_a_manifest_saved_by_an_editor_still_loads(folder):
    path = folder / "manifest.json"
    path.write_bytes(json.dumps(json.loads(path.read_bytes()), indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
    assert ipu.load(folder).plan == ipu.load(VERSION_1).plan


def test_a_newer_bundle_is_refused_as_newer(folder):
    edit(folder, lambda fields: fields.update(version=4, files=None), sign=False)
    with pytest.raises(ipu.Error, match="version 4, which is newer.*Upgrade"):
        ipu.load(folder)


@pytest.mark.parametrize("value", [None, 7, "text", [], {"a": 1}])
@pytest.mark.parametrize("key", ["subgraphs", "files", "custom_ops", "chip", "model", "tensors", "plan", "copies"])
def test_a_field_of_the_wrong_type_is_never_a_traceback(either, key, value):
    folder = either
    edit(folder, lambda fields: (fields if key in fields else fields["subgraphs"][0]).update({key: value}))
    if (key, value) == ("custom_ops", []):
        assert ipu.load(folder).plan.fits
    else:
        with pytest.raises(ipu.Error, match="bundle"):
            ipu.load(folder)


@pytest.mark.parametrize(
    "path", ["../outside.onnx", "{}/outside.onnx", "a/../../outside.onnx", "..\\outside.onnx", "link"]
)
def test_no_path_leaves_the_folder(folder, path):
    path = path.format(folder.parent)
    shutil.copy(folder / "model.onnx", folder.parent / "outside.onnx")
    (folder / "link").symlink_to(folder.parent / "outside.onnx")

    def redirect(fields):
        fields["files"][path] = fields["files"].pop("model.onnx")
        fields["subgraphs"][0]["model"] = path

    edit(folder, redirect)
    with pytest.raises(ipu.Error, match="leads outside"):
        ipu.load(folder)
    with pytest.raises(ipu.Error, match="leads outside"):
        ipu.load(VERSION_1).save(folder)
    assert (folder.parent / "outside.onnx").exists()


def test_a_weight_may_not_name_another_file(folder):
    proto = onnx.load(folder / "model.onnx")
    proto.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
    proto.graph.initializer[0].external_data.add(key="location", value="elsewhere")
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    edit(folder, lambda fields: fields["files"].update({"model.onnx": manifest.describe(proto.SerializeToString())}))
    with pytest.raises(ipu.Error, match="in another file"):
        ipu.load(folder)


def test_saving_replaces_a_bundle_and_nothing_else(folder, tmp_path):
    bundle = ipu.compile(*mlp()[:2])
    (folder / "notes.txt").write_text("mine")
    bundle.save(folder)
    assert {path.name for path in folder.iterdir()} == {
        "manifest.json",
        "model.onnx",
        "model.tensors.json",
        "model.source.onnx",
        "model.source.tensors.json",
        "weights.bin",
        "notes.txt",
    }
    for name in ("model.onnx", "manifest.json", "weights.bin"):
        mine = tmp_path / f"has {name}" / name
        mine.parent.mkdir()
        mine.write_text("{}")
        for target in (mine, mine.parent):
            with pytest.raises(ipu.Error, match=name):
                bundle.save(target)
        assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "{}"


def test_a_failed_save_leaves_the_old_bundle(folder):
    graph, y, _ = mlp()
    with pytest.raises(ipu.Error, match="strings or integers"):
        ipu.compile(graph, {("a", "tuple"): y}).save(folder)
    assert {p.name: p.read_bytes() for p in folder.iterdir()} == {p.name: p.read_bytes() for p in VERSION_1.iterdir()}


def test_feeds_must_be_placeholders():
    with bF.Graph() as graph:
        y = bF.relu(bF.placeholder("float32", [1]))
        graph.add_subgraph("wrong", y, map_leaves(bF.relu, {"a": {"b": y}}))
    with pytest.raises(ipu.Error, match="'a.b'.*not a placeholder"):
        ipu.compile(graph)
