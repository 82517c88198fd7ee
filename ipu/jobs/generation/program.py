"""A generator's compiled program: made from a model, or loaded from a folder that it was saved to."""

from __future__ import annotations

import warnings
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from ipu.compiler import Bundle, Plan, load
from ipu.compiler.compilation import prepare
from ipu.errors import DataError
from ipu.files import PathLike
from ipu.jobs.generation.sampling import require_number
from ipu.jobs.published import TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, Published, model_type
from ipu.models.transformer.config import Config, decoder_config, is_decoder
from ipu.models.transformer.generation import ENTRIES, Layout, generation_graph
from ipu.models.transformer.shares import replicas_for
from ipu.weights import open_weights

VERSION = 1
USUAL_LENGTH, USUAL_CHUNK = 2048, 64
LIMITS = {"max_length": 2**22, "batch": 1024, "chunk": 8192, "tensor_parallel": 256}
_SETTINGS = "generator.json"
_BESIDE = (TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, "special_tokens_map.json", "generation_config.json")


class Program(NamedTuple):
    files: Published
    config: Config
    layout: Layout
    bundle: Bundle

    @property
    def plan(self) -> Plan:
        return self.bundle.subgraph(ENTRIES).plan

    def save(self, folder: PathLike) -> None:
        self.bundle.subgraph(ENTRIES)  # so that it is saved with them
        self.files.save(
            self.bundle, folder, "prefill", _BESIDE, {_SETTINGS: {"version": VERSION, **self.layout._asdict()}}
        )


def is_language_model(source: PathLike) -> bool:
    return is_decoder({"model_type": model_type(source)})


def compile_generator(
    model: PathLike,
    *,
    max_length: int | None = None,
    batch: int | None = None,
    chunk: int | None = None,
    tensor_parallel: int | None = None,
    precision: str | None = None,
    revision: str | None = None,
    weights: bool = True,
    **options: Any,
) -> Program:
    """The arguments are `Generator`'s, and `options` those of `ipu.compile` that place a model, such as `ipus`.

    Without `weights` only config.json is read, and the program can be planned but not run.
    """
    files = Published(model, revision)
    config = decoder_config(files.config, str(files.config_path))
    asked = dict(zip(Layout._fields, (max_length, batch, chunk, tensor_parallel, precision)))
    asked = {name: value for name, value in asked.items() if value is not None}
    if files.is_saved:
        bundle = load(model)
        is_placed = options.get("ipus") in (None, "auto") and not any(x for key, x in options.items() if key != "ipus")
        return Program(
            files, config, _saved_layout(files, config, asked), bundle if is_placed else prepare(bundle, **options)
        )
    layout = layout_for(config, **asked)
    graph = generation_graph(config, open_weights(files.source) if weights else None, layout)
    bundle = replace(prepare(graph, **options), precision="float32" if layout.precision == "float32" else "float16")
    return Program(files, config, layout, bundle)


def layout_for(config: Config, **asked: Any) -> Layout:
    for name in LIMITS.keys() & asked.keys():
        require_number(name, asked[name], Integral, LIMITS[name], least=1)
        asked[name] = int(asked[name])
    longest = asked.setdefault("max_length", min(config.context, USUAL_LENGTH))
    asked["chunk"] = min(asked.get("chunk", USUAL_CHUNK), longest)
    asked["tensor_parallel"] = replicas_for(asked.get("tensor_parallel", 1))
    if longest > config.context:
        problem = f"max_length is {longest}, and the model was made for {config.context} positions."
        if "positions" in config.family.names:
            raise DataError(f"{problem} Lower max_length.")
        warnings.warn(f"{problem} Beyond them its text is likely to be poor.", stacklevel=4)
    return Layout(**asked)


def _saved_layout(files: Published, config: Config, asked: dict[str, Any]) -> Layout:
    saved = files.settings(_SETTINGS, VERSION, "generator")
    if set(saved) != set(Layout._fields):
        raise DataError(f"{files.path(_SETTINGS)} is damaged: it must have {', '.join(Layout._fields)}. Save it again.")
    layout = layout_for(config, **saved)
    for name, value in asked.items():
        if layout_for(config, **{**saved, name: value}) != layout:
            raise DataError(
                f"{files.name} was compiled with {name}={saved[name]!r}, not {value!r}. Leave that out, or compile "
                "the model again."
            )
    return layout
