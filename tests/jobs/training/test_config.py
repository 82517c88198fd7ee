import dataclasses
from pathlib import Path

import pytest

import ipu
from ipu.jobs.training.config import Model, read_config

ROOT = Path(__file__).parents[3]
SMALLEST = '[data]\ntrain = "a/b.json"\n[optimizer]\nlearning_rate = 1\n[training]\nsteps = 90\n'


def read(tmp_path, text):
    (tmp_path / "run.toml").write_bytes(text.encode())
    return read_config(tmp_path / "run.toml")


def with_line(section, line):
    header = f"[{section}]\n"
    return SMALLEST.replace(header, f"{header}{line}\n") if header in SMALLEST else SMALLEST + header + line


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/train*.toml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    assert read_config(path).model.start.startswith("timm/resnet")


def test_every_key_is_explained_for_the_reference(tmp_path):
    config = read(tmp_path, SMALLEST)
    keys = [key.split(".") for key in config.flat()]
    assert [key for section, key in keys if f"    {key}: " not in getattr(config, section).__doc__] == []


def test_paths_start_from_the_files_folder(tmp_path):
    (tmp_path / "earlier").mkdir()
    config = read(tmp_path, with_line("model", 'start = "earlier"'))
    assert (config.data.train, config.model.start) == (str(tmp_path / "a/b.json"), str(tmp_path / "earlier"))


def test_the_classes_are_plain_dataclasses_whose_limits_apply_only_to_files():
    model = dataclasses.replace(Model((32, 40), hidden=5), proposals=7)
    assert dataclasses.asdict(model.settings).items() >= {"image_size": (32, 40), "proposals": 7}.items()


def test_a_file_from_windows_reads_the_same(tmp_path):
    assert read(tmp_path, "\ufeff" + with_line("optimizer", 'name = "SGD"').replace("\n", "\r\n")) == read(
        tmp_path, SMALLEST
    )


@pytest.mark.parametrize(
    "section, line, message",
    [
        (
            "optimizer",
            "warmup_step = 3",
            "optimizer.warmup_step is not a known key. Did you mean optimizer.warmup_steps",
        ),
        ("training", "Batch = 3", "Did you mean training.batch"),
        ("training", "momentum = 0.5", "Did you mean optimizer.momentum"),
        ("modle", "hidden = 3", "Did you mean model"),
        ("data", "zzz = 1", "The keys here are train, train_images"),
        ("training", "batch = 2.5", "training.batch must be a whole number, not 2.5"),
        ("training", "batch = true", "a whole number"),
        ("training", "batch = 0", "training.batch must be at least 1, not 0"),
        ("training", "micro_batch = 3", "a multiple of training.micro_batch"),
        ("optimizer", "momentum = nan", "optimizer.momentum must be finite, not nan"),
        ("optimizer", 'momentum = "0,9"', "must be a number"),
        ("optimizer", 'name = "lamb"', "optimizer.name must be one of 'sgd', 'adam' or 'egdd', not 'lamb'"),
        ("model", "image_size = [100, 128]", "value 1 of model.image_size must be a multiple of 32, not 100"),
        ("model", "image_size = 128", "model.image_size must be a list, not 128"),
        ("model", "image_size = [128]", "value 2 of model.image_size is missing"),
        ("model", "image_size = [64, 64, 3]", "model.image_size must be a list of 2 values"),
        ("model", "proposals = 20001", "model.proposals must be at most 20,000"),
        ("model", "nms_threshold = true", "model.nms_threshold must be a number"),
        ("model", "start = 50", "model.start must be text in quotes"),
        ("training", f"seed = {2**63}", "training.seed must be below"),
        ("data", "flip = 1", "data.flip must be true or false"),
        ("model", "aspect_ratios = []", "at least one"),
        ("model", 'train_stages = ["layer5"]', "one of 'stem', 'layer1'"),
        ("data", "shapes = [5, 5]", "either data.train or data.shapes"),
        ("data", "flip: no", "not TOML.*line 2"),
        ("data", "flip = " + "[" * 5000, "not TOML"),
        ("data", "#" * 70_000, "over 64 KiB"),
    ],
    ids=lambda value: value[:20],
)
def test_refusals(tmp_path, section, line, message):
    with pytest.raises(ipu.Error, match=f"(?s)run.toml.*{message}"):
        read(tmp_path, with_line(section, line))


def test_all_problems_are_listed_at_once(tmp_path):
    with pytest.raises(ipu.Error) as raised:
        read(tmp_path, "model = 3\n[training]\nstep = 1")
    assert str(raised.value).split("\n  ")[1:] == [
        "model must be a section, [model], not 3.",
        "optimizer.learning_rate is missing.",
        "training.steps is missing.",
        "training.step is not a known key. Did you mean training.steps?",
    ]
