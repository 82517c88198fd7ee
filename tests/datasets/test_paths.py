"""Pairing another machine's paths with files."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu.data import open_dataset, paths
from ipu.errors import DataError
from support.detection_files import coco_document, encoded, pixels, put


@given(st.sets(st.lists(st.sampled_from("abc"), max_size=3).map(tuple), min_size=1), st.data())
def test_a_moved_tree_pairs_each_file_with_itself_and_a_lost_one_with_nothing(folders, data):
    names = ["/".join([*folder, "0.jpg"]) for folder in sorted(folders)]
    kept = data.draw(st.sets(st.sampled_from(names)))
    wanted = [["D:\\Old\\set\\" + name.replace("/", "\\").upper()] for name in names]
    found = paths.pair(wanted, [f"/new/set/{name}" for name in sorted(kept)], {})
    assert found == [[f"/new/set/{name}"] * (name in kept) for name in names]


@pytest.mark.parametrize(
    "spelling, file",
    [
        ("/data/local-files/?d=pets%5Cmy%20cat.jpg", "/here/pets/my cat.jpg"),
        ("https://bucket.example/a.jpg?Signature=x/y", "/here/a.jpg"),
        ("cafe\u0301.jpg", "/here/caf\u00e9.jpg"),
        ("/old/A.jpg", "/here/A.jpg"),
        ("100%25.jpg", "/here/100%25.jpg"),
    ],
)
def test_spellings(spelling, file):
    files = [
        "/here/a.jpg",
        "/here/A.jpg",
        "/here/caf\u00e9.jpg",
        "/here/pets/my cat.jpg",
        "/here/my cat.jpg",
        "/here/100%25.jpg",
    ]
    assert paths.pair([[spelling]], files, {}) == [[file]]


@pytest.mark.parametrize("folder", ["/new/{}", "/new/other{}"], ids=["found", "ambiguous"])
def test_the_work_is_linear_when_every_file_has_one_name(monkeypatch, folder):
    calls, folded = [], paths.folded
    monkeypatch.setattr(paths, "folded", lambda text: calls.append(1) or folded(text))

    def work(count):
        calls.clear()
        paths.pair([[f"/old/{n}/0.jpg"] for n in range(count)], [f"{folder.format(n)}/0.jpg" for n in range(count)], {})
        return len(calls)

    assert 0 < work(1000) <= 10.5 * work(100)


def test_a_picture_of_another_split_does_not_stand_in(tmp_path):
    for name in ("val/0.png", "train/1.png"):
        put(tmp_path / name, encoded(pixels()))
    dataset = open_dataset(put(tmp_path / "annotations/instances_val.json", json.dumps(coco_document())))
    with pytest.raises(DataError, match="'1.png' is not under .*val"):
        dataset[1]
