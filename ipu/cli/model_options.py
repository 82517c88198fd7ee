"""Options of the commands that take a model: check, plan, compile and verify."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Any, Callable, Mapping

import click

from ipu.cli.arrays import read_arrays
from ipu.compiler.samples import NamedFeeds

_SUFFIXES = (".onnx", ".json", ".pt2", ".py", ".safetensors", ".pth", ".pt")


def _numbers(text: str) -> tuple[int, ...] | None:
    """Reads 1,3,224,224 and also 1x3x224x224 and [1, 3, 224, 224]."""
    parts = re.split(r"\s*[,xX]\s*|\s+", text.strip(" []()"))
    return tuple(map(int, parts)) if all(part.isdecimal() for part in parts) else None


def _shapes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, tuple[int, ...]] | None:
    shapes: dict[str, tuple[int, ...]] = {}
    for value in values:
        name, _, dims = value.rpartition("=")
        shape = _numbers(dims) if dims.strip(" []()") else ()
        if not name or shape is None:
            raise click.BadParameter(f"{value!r} is not of the form name=1,3,224,224")
        if shapes.setdefault(name, shape) != shape:
            raise click.BadParameter(f"{name!r} is given two shapes")
    return shapes or None


def _layers(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, ...] | None:
    counts = None if value is None else _numbers(value)
    if value is not None and counts is None:
        raise click.BadParameter(f"{value!r} is not of the form 0,4,4,4")
    return counts


def _samples(ctx: click.Context, param: click.Parameter, paths: tuple[Path, ...]) -> list[NamedFeeds] | None:
    return [NamedFeeds(str(path), read_arrays(path)) for path in paths] or None


def _constants(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, Any] | None:
    constants: dict[str, Any] = {}
    for value in values:
        name, equals, text = (part.strip() for part in value.partition("="))
        if not (name and equals and text):
            raise click.BadParameter(f"{value!r} is not of the form sr=16000")
        try:
            constant = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
        except (ValueError, SyntaxError):
            constant = text
        if constants.setdefault(name, constant) != constant:
            raise click.BadParameter(f"{name!r} is given two values")
    return constants or None


def _bounds(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, int] | None:
    bounds: dict[str, int] = {}
    for value in values:
        name, _, text = (part.strip() for part in value.rpartition("="))
        if not (name and text.isdecimal() and int(text)):
            raise click.BadParameter(f"{value!r} is not of the form NonZero_3=500")
        if bounds.setdefault(name, int(text)) != int(text):
            raise click.BadParameter(f"{name!r} is given two bounds")
    return bounds or None


def model_path(model: Path) -> Path:
    """The file or folder that MODEL names, without a factory's name."""
    return Path(re.sub(r"(?<=\.py):\w*$", "", str(model)))


def input_files(settings: Mapping[str, Any]) -> list[Path]:
    """The files that MODEL, --calibrate and --ops name."""
    samples = (Path(feeds.name) for feeds in settings["calibration"] or ())
    sources = (file for folder in settings["ops"] for file in folder.iterdir())
    return [model_path(settings["model"]), *samples, *sources]


def is_hub_name(model: Path) -> bool:
    """Whether it is no file, and is not meant as one either."""
    is_name = re.fullmatch(r"([\w.-]+/)?[\w.-]+(@[\w./-]+)?", str(model)) and not str(model).startswith(".")
    return bool(is_name) and model.suffix.lower() not in _SUFFIXES and not Path(model.parts[0]).exists()


def _model(ctx: click.Context, param: click.Parameter, model: Path) -> Path:
    takes_language_models = any(other.name == "max_length" for other in ctx.command.params)
    if not (takes_language_models and is_hub_name(model)):
        click.Path(exists=True).convert(str(model_path(model)), param, ctx)
    return model


constant_option = click.option(
    "--constant",
    "constants",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_constants,
    help="Fix the value of an input, which is then not fed; repeat it for each.",
)
bound_option = click.option(
    "--bound",
    "bounds",
    metavar="NAME=N",
    multiple=True,
    callback=_bounds,
    help="The most items of a node or tensor whose shape depends on the data. It implies --bounded.",
)


def model_argument(function: Callable[..., None]) -> Callable[..., None]:
    """MODEL, with the options of its import."""
    function = click.option(
        "--check/--no-check",
        default=True,
        help="Compare the import of a torch module with the module. [default: check]",
    )(function)
    function = bound_option(constant_option(function))
    function = click.option("--bounded", is_flag=True, help="Accept shapes that depend on the data.")(function)
    return click.argument("model", type=click.Path(path_type=Path), callback=_model)(function)


shape_option = click.option(
    "--shape",
    "shapes",
    metavar="NAME=1,3,224,224",
    multiple=True,
    callback=_shapes,
    help="Fix the shape of an input; repeat it for each.",
)
chip_option = click.option(
    "--chip",
    type=click.Choice(["gc200", "bow", "c600"], case_sensitive=False),
    help="The IPU to plan for. [default: bow]",
)
layers_option = click.option(
    "--layers-per-ipu", metavar="0,4,4,4", callback=_layers, help="Split by hand: how many layers each IPU takes."
)
keep_option = click.option(
    "--keep-float32", metavar="NODE", multiple=True, help="A node, scope or * pattern that float16 must leave alone."
)
calibrate_option = click.option(
    "--calibrate",
    "calibration",
    metavar="IN.npz",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    callback=_samples,
    help="One micro-batch on which float16's ranges and errors are measured; repeat it for more.",
)
tolerance_option = click.option(
    "--tolerance",
    type=click.FloatRange(min=0),
    help="The error that --calibrate allows, as a share of an output's largest value. [default: 2e-2]",
)
trust_option = click.option("--trust-ops", is_flag=True, help="Compile and run the C++ of ops that a bundle carries.")
ops_option = click.option(
    "--ops",
    metavar="DIR",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder with the C++ of custom ops that the model uses.",
)
subgraph_option = click.option("--subgraph", metavar="NAME", help="Which of a bundle's subgraphs. [default: default]")
