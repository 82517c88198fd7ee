"""A generator's compiled program: made from a model, or loaded from a folder that it was saved to."""

from __future__ import annotations

import functools
import warnings
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple

from ipu.compiler import Bundle, Plan, PlanError, load
from ipu.compiler.compilation import prepare
from ipu.compiler.planning.memory import VERDICTS
from ipu.compiler.planning.plan import OverflowEstimate, size
from ipu.errors import DataError
from ipu.files import PathLike
from ipu.ir.record import changing
from ipu.jobs.generation.sampling import require_number
from ipu.jobs.published import GENERATION, SPECIAL_TOKENS, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, Published, model_type
from ipu.models.transformer.config import Config, decoder_config, is_decoder
from ipu.models.transformer.generation import ENTRIES, Layout, generation_graph
from ipu.models.transformer.parameters import PRECISIONS
from ipu.models.transformer.shares import replicas_for
from ipu.weights import open_weights

VERSION = 1
USUAL_LENGTH, USUAL_CHUNK = 2048, 64
LIMITS = {"max_length": 2**22, "batch": 1024, "chunk": 8192, "tensor_parallel": 256}
_BYTES = {"float32": 4, "float16": 2, "int8": 1}  # of a weight
_SETTINGS = "generator.json"
_BESIDE = (TOKENIZER, TOKENIZER_CONFIG, TEMPLATE, SPECIAL_TOKENS, GENERATION)


class Program(NamedTuple):
    files: Published
    config: Config
    layout: Layout
    bundle: Bundle

    @property
    def plan(self) -> Plan:
        return self.bundle.subgraph(ENTRIES).plan

    def advice(self, plan: Plan) -> str:
        """What would make it fit. A number of IPUs is planned before it is suggested."""
        first, layout = self.bundle.subgraph(ENTRIES[0]), self.layout
        changed = set().union(*map(changing, first.source.entries.values()))
        cache, both = (sum(x.weight.stored.nbytes for x in some) for some in (changed, first.source.variables))
        remedies, target = [], first.target
        if target.layers_per_ipu or (target.ipus != "auto" and len(plan.ipus) < target.conditions.most_ipus):
            with warnings.catch_warnings(), suppress(PlanError):
                warnings.simplefilter("ignore", OverflowEstimate)
                better = prepare(self.bundle, ipus="auto").subgraph(ENTRIES).plan
                count, outcome = len(better.ipus), "fits" if better.verdict == "fits" else "is tight"
                remedies += [f"ipus={count} (--ipus {count}), which {outcome}"] * (
                    VERDICTS.index(better.verdict) < VERDICTS.index(plan.verdict)
                )
        remedies += smaller(layout, both - cache, len(plan.ipus) * layout.tensor_parallel * plan.capacity)
        tuning = " `ipu tune --pod N` tries tensor parallelism too." * bool(remedies)
        advice = "; or ".join(remedies) or "a smaller model"
        return f"The weights take {size(both - cache)} and the cache {size(cache)}. Try {advice}.{tuning}"

    def save(self, folder: PathLike) -> None:
        self.files.save(
            self.bundle, folder, "prefill", _BESIDE, {_SETTINGS: {"version": VERSION, **self.layout._asdict()}}
        )


def smaller(layout: Layout, weights: float, room: float) -> list[str]:
    """The settings that take less memory, of those that leave the weights within `room` bytes."""
    own = _BYTES[layout.precision]
    found = [f"--precision {name}" for name, each in _BYTES.items() if each < own and weights * each / own < room]
    return found + [f"a lower --max-length{' or --batch' * (layout.batch > 1)}"] * (weights < room)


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
        layout, bundle = _saved_layout(files, config, asked), placed(load(model), options)
    else:
        layout = layout_for(config, **asked)
        graph = generation_graph(config, open_weights(files.source) if weights else None, layout)
        bundle = replace(prepare(graph, **options), precision=PRECISIONS[layout.precision].name)
    program = Program(files, config, layout, bundle)
    try:
        program.plan  # noqa: B018  (the bundle keeps the program of all entry points)
    except PlanError as error:
        if error.plan is None:
            raise
        raise PlanError(error.reason, error.plan, functools.partial(program.advice, error.plan)) from None
    return program


def placed(saved: Bundle, options: dict[str, Any]) -> Bundle:
    """A saved bundle keeps its stages, unless the options ask for others."""
    keeps = options.get("ipus") in (None, "auto") and not any(x for key, x in options.items() if key != "ipus")
    return saved if keeps else prepare(saved, **options)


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
