import numpy as np
import pytest

from ipu.jobs import Detector
from ipu.jobs.training.config import read_config
from ipu.jobs.training.run import Run
from ipu.runtime.executable import Executable
from support.detector_training import write_config


@pytest.mark.parametrize(("precision", "ipus", "tolerance"), [("float32", None, 1e-4), ("float16", 2, 1e-2)])
def test_validation_compiles_once_and_sees_the_weights_of_each_step(tmp_path, monkeypatch, precision, ipus, tolerance):
    started, start = [], Executable.start
    monkeypatch.setattr(Executable, "start", lambda self: started.append(self) or start(self))
    training = {"steps": 2, "batch": 3, "evaluate_every": 1, "precision": precision}
    sections = {"data": {"shapes": [3, 1]}, "optimizer": {"learning_rate": 0.05}, "training": training}
    config = read_config(write_config(tmp_path, **sections))
    photo = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    with Run(config, tmp_path / "run", print, device="sim", ipus=ipus) as run:
        first, last = (run._validator(photo).scores[:5] for _ in run.steps())
    assert len(started) == 2
    with Detector(tmp_path / "run", device="sim", precision=precision) as fresh:
        expected = fresh(photo).scores[:5]
    assert len(expected) == 5
    np.testing.assert_allclose(last, expected, rtol=tolerance)
    assert not np.allclose(first, expected, rtol=tolerance)
