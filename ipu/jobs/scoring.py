"""Scoring text: a tokeniser on the host, in front of a language model in a few fixed shapes."""

from __future__ import annotations

import reprlib
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
from tokenizers import Tokenizer

from ipu import builder as bF
from ipu.builder.graph import Stream
from ipu.compiler import Bundle, compile, load
from ipu.compiler.bundle import manifest
from ipu.errors import DataError
from ipu.files import PathLike, write_atomically
from ipu.ir.weights import Weight
from ipu.jobs.packing import Window, pack, windows
from ipu.models.gpt2 import Gpt2
from ipu.nested import NestedMap
from ipu.outputs import own_folder
from ipu.weights import open_weights
from ipu.weights.hub import at_revision, fetch, pinned, read_config

__all__ = ["LanguageModel"]

DEFAULT_MODEL = "distilbert/distilgpt2"
# Rows are packed, so more lengths would save little, and each is a program to compile, hold and load.
SHORT_ROW = 256
_INPUTS = ("ids", "positions", "labels")
_ROWS = "rows_"  # and a length, to name a subgraph
_CONFIG, _TOKENIZER = "config.json", "tokenizer.json"


class LanguageModel:
    """GPT-2 with its tokeniser. `ipu.Session(model.bundle).run({"text": texts})` scores a list of strings.

    Args:
        model: a name on the model hub, a folder of such files, or a folder that `save` wrote.
        ipus, precision: as for `ipu.compile`. A saved model keeps its stages unless `ipus` is given.
        revision: a branch, tag or commit on the hub, as in "owner/model@revision".

    The result has Lingvo's fields, with a row for each text:

    - `log_pplx_per_token`: each token's score, and 0 in padding. `paddings` is 1 there.
    - `ids`: what the model read, which is end-of-text and then the tokens. `ids[t + 1]` has the score at `t`.
    - `lengths`, `log_pplx_per_sample`: how many scores the text has, and their sum.
    - `num_oovs_per_sample`: unknown tokens. GPT-2's tokeniser covers every byte, so it has none.
    - `tokens_from_labels`: the scored tokens as a string.

    To `ipu.load` and `ipu run`, a saved model offers the subgraphs `rows_256` and `rows_1024`, from int32 `ids`,
    `positions` and `labels` of shape [1, length] to `log_pplx_per_token`. Positions start again at 0 with each text.
    """

    def __init__(
        self,
        model: PathLike = DEFAULT_MODEL,
        *,
        ipus: int | str | None = None,
        precision: str = "float32",
        revision: str | None = None,
    ) -> None:
        model = at_revision(model, revision)
        self._files = {_CONFIG: fetch(model, _CONFIG)}
        config = _read_config(self._files[_CONFIG], model)
        model = pinned(model, self._files[_CONFIG])
        self._files[_TOKENIZER] = fetch(model, _TOKENIZER)
        self._tokenizer = _read_tokenizer(self._files[_TOKENIZER])
        self._end = config.get("eos_token_id", 50256)
        source: Bundle | bF.Graph
        if Path(model, manifest.NAME).exists():
            source = load(model)
            source.host_subgraphs["default"] = self._score
        else:
            source = self._build(config, open_weights(model))
        self.bundle = compile(source, ipus=ipus, precision=precision)
        if ipus == "auto":  # the shapes take turns on one device, so the largest decides
            self.bundle = compile(self.bundle, ipus=max(len(s.plan.stages) for s in self.bundle.subgraphs.values()))
        self._subgraphs = {
            subgraph.model.info[subgraph.feeds["ids"]].shape[1]: name
            for name, subgraph in self.bundle.subgraphs.items()
        }

    def save(self, folder: PathLike) -> None:
        """Write the bundle, and beside it the two files that the host needs."""
        with own_folder(folder):
            for path in (Path(folder, name) for name in self._files):
                if path.exists() and not _holds_language_model(Path(folder)):
                    raise DataError(f"{path} is not part of a bundle, and would be overwritten. Choose another folder.")
            replace(self.bundle, host_subgraphs={}).save(folder)
            for name, path in self._files.items():
                write_atomically(Path(folder, name), path.read_bytes())

    def _build(self, config: Mapping[str, Any], weights: Mapping[str, Weight]) -> bF.Graph:
        with bF.Graph() as graph:
            network = Gpt2(config, weights)
            largest = max(self._tokenizer.get_vocab_size() - 1, self._end)
            if largest >= network.vocabulary:
                raise DataError(
                    f"{self._files[_TOKENIZER]} and {_CONFIG} use ids up to {largest}, but the weights have only "
                    f"{network.vocabulary} tokens. Are they of one model?"
                )
            for length in sorted({min(SHORT_ROW, network.context), network.context}):
                name = f"{_ROWS}{length}"
                feeds = {key: bF.placeholder("int32", (1, length), f"{name}/{key}") for key in _INPUTS}
                graph.add_subgraph(name, {"log_pplx_per_token": network.losses(**feeds)}, feeds)
        graph.add_host_subgraph("default", self._score)
        return graph

    def _score(self, feeds: Mapping[str, Any], stream: Stream) -> NestedMap:
        """The default subgraph. Its fields are those of Lingvo's language models."""
        encodings = self._tokenizer.encode_batch(_texts(feeds), add_special_tokens=False)
        lengths = np.array([len(encoding) + 1 for encoding in encodings], np.int32)
        # The end token starts, ends and pads each text, so ids and labels are two views of one array.
        tokens = np.full((len(lengths), lengths.max(initial=0) + 1), self._end, np.int32)
        for row, encoding in zip(tokens, encodings):
            row[1 : len(encoding) + 1] = encoding.ids
        ids, labels = tokens[:, :-1], tokens[:, 1:]
        losses = self._losses(tokens, lengths.tolist(), stream)
        present = np.arange(ids.shape[1]) < lengths[:, None]
        unknown = self._tokenizer.token_to_id(getattr(self._tokenizer.model, "unk_token", None) or "")
        cut = [row[:length].tolist() for row, length in zip(labels, lengths)]
        return NestedMap(
            log_pplx_per_token=losses,
            paddings=(~present).astype(np.float32),
            lengths=lengths,
            log_pplx_per_sample=losses.sum(1, dtype=np.float64).astype(np.float32),
            num_oovs_per_sample=np.array([row[:-1].count(unknown) for row in cut], np.int32),
            tokens_from_labels=np.array(self._tokenizer.decode_batch(cut, skip_special_tokens=False), object),
            ids=ids,
        )

    def _losses(self, tokens: np.ndarray, lengths: Sequence[int], stream: Stream) -> np.ndarray:
        losses = np.zeros(tokens[:, 1:].shape, np.float32)
        for length, rows in pack(windows(lengths, max(self._subgraphs)), list(self._subgraphs)).items():
            results = stream(self._subgraphs[length], (_fill(row, tokens, length) for row in rows))
            for result, row in zip(results, rows):
                parts = np.split(result.log_pplx_per_token[0], np.cumsum([window.size for window in row]))
                for (text, start, scored, stop), part in zip(row, parts):
                    losses[text, scored:stop] = part[scored - start :]
        return losses


def _fill(row: Iterable[Window], tokens: np.ndarray, length: int) -> dict[str, np.ndarray]:
    """The feeds for one row. Its padding is texts of one token."""
    used = np.hstack(
        [
            (tokens[text, start:stop], np.arange(stop - start), tokens[text, start + 1 : stop + 1])
            for text, start, _, stop in row
        ]
    )
    return dict(zip(_INPUTS, np.pad(used, [(0, 0), (0, length - used.shape[1])])[:, None]))


def _texts(feeds: Mapping[str, Any]) -> list[str]:
    if set(feeds) != {"text"}:
        raise DataError(f"A language model takes one feed, 'text', and was given {list(feeds)}.")
    given = feeds["text"]
    texts = []
    for index, text in enumerate(np.atleast_1d(np.array(given, object))):
        if not isinstance(text, (str, bytes)):
            raise DataError(f"'text' must be a list of strings, but item {index} is {reprlib.repr(text)}.")
        try:
            texts.append((text if isinstance(text, bytes) else text.encode()).decode())
        except UnicodeError as error:
            raise DataError(f"Item {index} of 'text' is not valid UTF-8: {error}") from None
    return texts


def _holds_language_model(folder: Path) -> bool:
    subgraphs = manifest.read(folder).get("subgraphs", ()) if (folder / manifest.NAME).exists() else ()
    return any(record["name"].startswith(_ROWS) for record in subgraphs)


def _read_config(path: Path, model: PathLike) -> dict[str, Any]:
    config = read_config(path)
    if config.get("model_type") != "gpt2":
        raise DataError(f"{model} is not a GPT-2, the one language model that is known here. Try {DEFAULT_MODEL}.")
    for key in ("eos_token_id", "n_head", "n_layer"):
        if key in config and (type(config[key]) is not int or config[key] < 0):
            raise DataError(f"{path}: {key} must be a whole number, not {reprlib.repr(config[key])}.")
    return config


def _read_tokenizer(path: Path) -> Tokenizer:
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise DataError(f"{path} cannot be read as a tokeniser: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # "<|endoftext|>" in a user's text is thirteen characters like any others
    return tokenizer
