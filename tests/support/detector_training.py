"""A Faster R-CNN small enough to train in a second."""

import json

import numpy as np
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from ipu.cli import main

TINY = {
    "data": {"shapes": [11, 5], "smallest_zoom": 0.7},
    "model": {
        "start": "resnet.safetensors",
        "image_size": [64, 64],
        "channels": 4,
        "hidden": 8,
        "anchor_sizes": [12, 20, 28, 40, 64],
        "proposals": 40,
        "training_proposals": 8,
        "anchor_samples": 16,
        "box_samples": 8,
    },
    "optimizer": {"learning_rate": 0.01, "warmup_steps": 1},
    "training": {"steps": 3, "batch": 8, "log_every": 1},
}


def tiny_resnet(width=4):
    rng = np.random.default_rng(0)
    layers = {("conv1", "bn1"): (3, 7)}
    for block in (f"layer{stage}.0" for stage in range(1, 5)):
        layers.update({(f"{block}.conv{i}", f"{block}.bn{i}"): (width, 3) for i in (1, 2)})
        layers[f"{block}.downsample.0", f"{block}.downsample.1"] = (width, 1)
    weights = {}
    for (conv, norm), (inputs, side) in layers.items():
        weights[f"{conv}.weight"] = rng.normal(0, 0.6 / side, (width, inputs, side, side))
        for key, value in {"weight": 1, "bias": 0.1, "running_mean": 0, "running_var": 1}.items():
            weights[f"{norm}.{key}"] = np.full(width, value)
    return {name: np.float32(value) for name, value in weights.items()}


def write_config(folder, **sections):
    """The tiny config, with the keys in `sections` changed, or left out where they are None."""
    if not (folder / "resnet.safetensors").exists():
        save_file(tiny_resnet(), folder / "resnet.safetensors")
    lines = []
    for section, table in TINY.items():
        values = {**table, **sections.get(section, {})}
        lines += [f"[{section}]", *(f"{key} = {json.dumps(x)}" for key, x in values.items() if x is not None)]
    (folder / "tiny.toml").write_text("\n".join(lines))
    return folder / "tiny.toml"


def ipu(*arguments):
    return CliRunner().invoke(main, [*map(str, arguments), "--device", "sim"], catch_exceptions=False)


def last_json(result):
    assert result.exit_code == 0, result.output
    return json.loads([line for line in result.output.splitlines() if line.startswith("{")][-1])


def train(folder, *options, out="run", **sections):
    return ipu("train", write_config(folder, **sections), "--out", folder / out, "--json", *options)


def assert_same_run(folder, other, atol=0):
    """The same weights and the same optimizer state."""
    got, expected = (load_file(path / "checkpoint.safetensors") for path in (folder, other))
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=atol, atol=atol, err_msg=name)
