import shutil

import pytest

from support.detector_training import last_json, train

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def test_tensorboard_reads_each_step_once_after_a_resume(tmp_path):
    recipe = {"optimizer": {"schedule": "constant"}}
    checkpoint = tmp_path / "run/checkpoint.safetensors"
    train(tmp_path, training={"steps": 1}, **recipe)
    shutil.copy(checkpoint, tmp_path / "early")
    train(tmp_path, **recipe)
    shutil.copy(tmp_path / "early", checkpoint)  # as if steps 2 and 3 had been logged and not saved
    result = train(tmp_path, **recipe)

    reader = events.EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    rates = reader.Scalars("train/learning_rate")
    assert [(event.step, event.value) for event in rates] == [(1, pytest.approx(0.005))] + [
        (step, pytest.approx(0.01)) for step in (2, 3)
    ]
    printed = float(result.output.split("step 3: loss ")[1].split(",")[0])
    assert reader.Scalars("train/loss")[-1].value == pytest.approx(printed, abs=1e-4)
    assert reader.Scalars("validation/ar100")[-1].value == pytest.approx(last_json(result)["ar100"])
