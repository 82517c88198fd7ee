"""Reading the .npz files that commands take."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path

import numpy as np

from ipu.errors import DataError


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise DataError(f"{path} is not an .npz file. Write one with numpy.savez(path, input_name=array).")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return {key: np.asarray(archive[key]) for key in archive.files}
    except (EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} cannot be read as arrays of numbers: {error}") from None
