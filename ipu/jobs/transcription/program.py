"""A transcriber's compiled program: made from a model, or loaded from a folder that it was saved to."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from ipu.compiler import Bundle, Plan, load
from ipu.compiler.compilation import prepare
from ipu.errors import DataError
from ipu.files import PathLike
from ipu.jobs.generation.program import LIMITS, placed
from ipu.jobs.generation.sampling import require_number
from ipu.jobs.published import GENERATION, TOKENIZER, Published, model_type
from ipu.models.transformer.parameters import PRECISIONS
from ipu.models.transformer.shares import replicas_for
from ipu.models.whisper.config import Sizes, Tokens, whisper_sizes, whisper_tokens
from ipu.models.whisper.network import ENTRIES, whisper_graph
from ipu.weights import open_weights

VERSION = 1
_SETTINGS, _FEATURES = "transcriber.json", "preprocessor_config.json"
_USUAL_FEATURES = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160, "dither": 0}


class Layout(NamedTuple):
    batch: int = 1
    tensor_parallel: int = 1
    precision: str = "float32"


class Program(NamedTuple):
    files: Published
    sizes: Sizes
    tokens: Tokens
    layout: Layout
    bundle: Bundle

    @property
    def plan(self) -> Plan:
        return self.bundle.subgraph(ENTRIES).plan

    def advice(self, plan: Plan) -> str:
        return "Try more ipus, a higher tensor_parallel, a smaller precision or a lower batch."

    def save(self, folder: PathLike) -> None:
        self.bundle.subgraph(ENTRIES)  # so that it is saved with them
        own = {_SETTINGS: {"version": VERSION, **self.layout._asdict()}}
        self.files.save(self.bundle, folder, "encode", (TOKENIZER, GENERATION, _FEATURES), own)


def is_speech_model(source: PathLike) -> bool:
    return model_type(source) == "whisper"


def compile_transcriber(
    model: PathLike, *, revision: str | None = None, weights: bool = True, **options: Any
) -> Program:
    """As `compile_generator`. `options` are the fields of a Layout, and those of `ipu.compile` that place a model."""
    files = Published(model, revision)
    sizes = whisper_sizes(files.config, str(files.config_path))
    older = {key: value for key, value in files.config.items() if key.endswith(("_token_id", "_tokens"))}
    given = {**older, **files.generation_settings(applied=("suppress_tokens", "begin_suppress_tokens"))}
    tokens = whisper_tokens(given, sizes, str(files.path(GENERATION)))
    for key, usual in _USUAL_FEATURES.items():
        if (value := files.table(_FEATURES).get(key, usual)) != usual:
            raise DataError(f"{files.path(_FEATURES)} has {key} = {value!r}, and only {usual} is implemented.")
    layout = _layout(files, {name: options.pop(name, None) for name in Layout._fields})
    if files.is_saved:
        return Program(files, sizes, tokens, layout, placed(load(model), options))
    graph = whisper_graph(sizes, tokens, open_weights(files.source) if weights else None, *layout)
    floats = PRECISIONS[layout.precision].name
    return Program(files, sizes, tokens, layout, replace(prepare(graph, **options), precision=floats))


def _layout(files: Published, given: dict[str, Any]) -> Layout:
    saved = files.settings(_SETTINGS, VERSION, "transcriber") if files.is_saved else Layout()._asdict()
    settings: Any = {name: saved.get(name) if value is None else value for name, value in given.items()}
    for name in ("batch", "tensor_parallel"):
        require_number(name, settings[name], Integral, LIMITS[name], least=1)
    layout = Layout(int(settings["batch"]), replicas_for(int(settings["tensor_parallel"])), settings["precision"])
    if files.is_saved and layout._asdict() != saved:
        raise DataError(f"{files.name} was compiled with {saved}. Leave those out, or compile the model again.")
    return layout
