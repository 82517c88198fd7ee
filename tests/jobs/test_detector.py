import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from ipu.jobs import Detector
from support.detector_training import last_json, train
from support.detr import write_tiny_detr
from support.weight_files import INDEX, shard_as_bfloat16


def trained(folder):
    last_json(train(folder, training={"steps": 1}))
    return folder / "run"


@pytest.mark.parametrize("write, name", [(write_tiny_detr, ""), (trained, ""), (trained, INDEX)])
def test_bfloat16_shards_find_what_one_file_of_their_values_finds(tmp_path, write, name):
    whole, sharded = write(tmp_path), tmp_path / "sharded"
    with safe_open(whole / "model.safetensors", "numpy") as file:
        metadata = file.metadata()
    save_file(shard_as_bfloat16(whole / "model.safetensors", sharded, metadata), whole / "model.safetensors", metadata)
    for config in whole.glob("config.json"):
        shutil.copy(config, sharded)
    photo = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    with Detector(whole, size=64, device="sim") as first, Detector(sharded / name, size=64, device="sim") as second:
        assert first.categories == second.categories
        for expected, found in zip(first(photo), second(photo)):
            assert len(found) and found.tolist() == expected.tolist()


def test_detr_does_not_wait_for_pydantic(tmp_path):
    code = "import sys, ipu.cli.detect; ipu.jobs.Detector(sys.argv[1], device='sim'); print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, write_tiny_detr(tmp_path)], text=True) == "False\n"
