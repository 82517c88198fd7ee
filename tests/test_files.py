"""Outputs that cannot be written."""

import os

import pytest

import ipu
from ipu.files import write_atomically


@pytest.mark.parametrize(
    "name, reason",
    [("folder", "it is a folder"), ("pipe", "or a device"), ("file/out", "file is a file"), ("x" * 300, "too long")],
)
def test_the_error_names_the_output_and_nothing_is_replaced(tmp_path, name, reason):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ipu.Error, match=f"Cannot write .*{name}: .*{reason}"):
        write_atomically(tmp_path / name, "new")
    assert sorted(os.listdir(tmp_path)) == ["file", "folder", "pipe"] and (tmp_path / "pipe").is_fifo()


def test_a_read_only_file_is_kept(tmp_path, monkeypatch):
    (tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # permissions do not stop root
    with pytest.raises(ipu.Error, match="read-only"):
        write_atomically(tmp_path / "file", "new")
    assert (tmp_path / "file").read_text() == "old"
