"""A model's files as transformers lays them out: on the hub, in a folder, or beside a bundle that a job saved."""

from __future__ import annotations

import json
import os
import reprlib
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Container, Mapping, Sequence

from tokenizers import Tokenizer

from ipu.compiler import Bundle
from ipu.compiler.bundle import manifest
from ipu.errors import DataError
from ipu.files import PathLike, write_atomically
from ipu.outputs import own_folder
from ipu.weights.hub import at_revision, fetch, fetch_if_any, pinned, read_config

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
TOKENIZER_CONFIG, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
GENERATION, SPECIAL_TOKENS = "generation_config.json", "special_tokens_map.json"
# What transformers applies even to greedy decoding, each with the value at which it changes nothing.
_STEERING: dict[str, Any] = {
    **dict.fromkeys(("repetition_penalty", "num_beams", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
}


class Published:
    """`model` is a hub name, a folder, or the path of a config, whose folder has the rest."""

    def __init__(self, model: PathLike, revision: str | None = None) -> None:
        self.name, model = os.fspath(model), at_revision(model, revision)
        is_file = os.path.isfile(model)
        self.config_path = Path(model) if is_file else fetch(model, CONFIG)
        self.source = self.config_path.parent if is_file else pinned(model, self.config_path)
        self.config = read_config(self.config_path)
        self.is_saved = not is_file and manifest.is_bundle(model)
        self._found: dict[str, Path | None] = {CONFIG: self.config_path}

    def has(self, name: str) -> bool:
        if name not in self._found:
            self._found[name] = fetch_if_any(self.source, name)
        return self._found[name] is not None

    def path(self, name: str) -> Path:
        path = self._found[name] = self._found.get(name) or fetch(self.source, name)
        return path

    def table(self, name: str) -> dict[str, Any]:
        """The fields of a JSON file, or none without it."""
        return read_config(self.path(name)) if self.has(name) else {}

    def generation_settings(self, applied: Container[str] = ()) -> dict[str, Any]:
        """The publisher's advice on decoding. What is not `applied`, and would change the tokens, gets a warning."""
        settings = self.table(GENERATION)
        unused = [
            f"{field} = {reprlib.repr(settings[field])}"
            for field, neutral in _STEERING.items()
            if field not in applied and settings.get(field) not in (None, [], neutral)
        ]
        if unused:
            warnings.warn(
                f"{self.name}: {GENERATION} has {', '.join(unused)}, which is not applied, so the tokens may differ "
                "from those of transformers.",
                stacklevel=2,
            )
        return settings

    def text(self, name: str) -> str:
        try:
            return self.path(name).read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise DataError(f"{self.path(name)} is not UTF-8 text ({error}). Save it as UTF-8.") from None

    def tokenizer(self, *, specials: bool) -> Tokenizer:
        """With `specials`, "<|endoftext|>" in a text is that token. Without, it is thirteen characters."""
        text = self.text(TOKENIZER)
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise DataError(f"{self.path(TOKENIZER)} cannot be read as a tokeniser: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = not specials
        return tokenizer

    def settings(self, name: str, version: int, job: str) -> dict[str, Any]:
        """What `save` wrote beside a bundle under `name`."""
        if not self.has(name):
            raise DataError(f"{self.name} is a bundle, but not a {job}'s: it has no {name}. Give the model itself.")
        settings = self.table(name)
        if settings.pop("version", None) != version:
            raise DataError(
                f"{self.path(name)} is not of version {version}, which this release reads. Upgrade ipu-deploy."
            )
        return settings

    def save(
        self, bundle: Bundle, folder: PathLike, entry: str, names: Sequence[str], own: Mapping[str, Any] = {}
    ) -> None:
        """Write a bundle and, beside it, the files that the host needs.

        Args:
            entry: how the name of a subgraph starts in such a bundle. Only the files of one are replaced.
            names: those of the model's files to copy, if it has them.
            own: more files, each a table for JSON.
        """
        contents = {name: self.path(name).read_bytes() if self.has(name) else None for name in (CONFIG, *names)}
        contents.update((name, json.dumps(table, indent=1).encode()) for name, table in own.items())
        with own_folder(folder, again=True):
            saved = manifest.read(Path(folder)).get("subgraphs", ()) if manifest.is_bundle(folder) else ()
            if not any(record["name"].startswith(entry) for record in saved):
                for path in (path for name in contents if (path := Path(folder, name)).exists()):
                    raise DataError(f"{path} is not part of a bundle, and would be overwritten. Choose another folder.")
            replace(bundle, host_subgraphs={}).save(folder)
            for name, content in contents.items():
                if content is None:
                    Path(folder, name).unlink(missing_ok=True)  # an earlier model's
                else:
                    write_atomically(Path(folder, name), content)


def model_type(source: PathLike) -> Any:
    """That in the config of a hub name, a folder or a JSON file. None for anything else, without an error."""
    path = Path(source)
    if path.is_dir():
        path /= CONFIG
    elif not path.exists() and path.suffix.lower() not in _FILES and len(path.parts) <= 2 and not path.is_absolute():
        try:
            path = fetch(source, CONFIG)
        except DataError:
            return None
    return read_config(path).get("model_type") if path.is_file() and path.suffix.lower() == ".json" else None


_FILES = (".onnx", ".json", ".toml", ".pt2", ".py", ".safetensors", ".pth", ".pt")
