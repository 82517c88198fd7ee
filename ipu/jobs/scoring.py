"""Scoring text: a tokeniser on the host, in front of a language model in a few fixed shapes."""

from __future__ import annotations

import reprlib
from dataclasses import replace
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.graph import Stream
from ipu.compiler import compile, load
from ipu.errors import DataError
from ipu.files import PathLike
from ipu.jobs.packing import Window, pack, windows
from ipu.jobs.published import CONFIG, TOKENIZER, Published
from ipu.models.gpt2 import with_sizes
from ipu.models.transformer.config import Config, decoder_config
from ipu.models.transformer.decoder import SHARD_ROWS, Decoder
from ipu.models.transformer.parameters import PRECISIONS
from ipu.nested import NestedMap
from ipu.weights import open_weights

__all__ = ["LanguageModel"]

DEFAULT_MODEL = "distilbert/distilgpt2"
# Rows are packed, so more lengths would save little, and each is a program to compile, hold and load.
SHORT_ROW, LONG_ROW = 256, 2048
_INPUTS = ("ids", "positions", "labels")
_ROWS = "rows_"  # and a length, to name a subgraph


class LanguageModel:
    """A decoder with its tokeniser. `ipu.Session(model.bundle).run({"text": texts})` scores a list of strings.

    Args:
        model: a name on the model hub, a folder of such files, or a folder that `save` wrote.
        ipus: as for `ipu.compile`. A saved model keeps its stages unless this is given.
        precision: "float32", "float16", or "int8" for 8-bit weights in float16 arithmetic.
        max_length: the most tokens that are read at once. By default the model's context, up to 2,048.
        revision: a branch, tag or commit on the hub, as in "owner/model@revision".

    The result has Lingvo's fields, with a row for each text:

    - `log_pplx_per_token`: each token's score, and 0 in padding. `paddings` is 1 there.
    - `ids`: what the model read, which is end-of-text and then the tokens. `ids[t + 1]` has the score at `t`.
    - `lengths`, `log_pplx_per_sample`: how many scores the text has, and their sum.
    - `num_oovs_per_sample`: unknown tokens. GPT-2's tokeniser covers every byte, so it has none.
    - `tokens_from_labels`: the scored tokens as a string.

    To `ipu.load` and `ipu run`, a saved model offers the subgraphs `rows_256` and `rows_LONGEST`, from int32 `ids`,
    `positions` and `labels` of shape [1, length] to `log_pplx_per_token`. Positions start again at 0 with each text.
    """

    def __init__(
        self,
        model: PathLike = DEFAULT_MODEL,
        *,
        ipus: int | str | None = None,
        precision: str = "float32",
        max_length: int | None = None,
        revision: str | None = None,
    ) -> None:
        self._files = files = Published(model, revision)
        config = decoder_config(files.config, str(files.config_path))
        self._tokenizer = files.tokenizer(specials=False)
        self._start, self._end = _edges(config, files)
        if files.is_saved:
            saved = load(model)
            if max_length or precision == "int8" or not all(name.startswith(_ROWS) for name in saved.subgraphs):
                raise DataError(f"{model} is a bundle, and was not saved to score in this way. Give the model itself.")
            saved.host_subgraphs["default"] = self._score
            self.bundle = compile(saved, ipus=ipus, precision=precision)
        else:
            bundle = compile(self._build(config, precision, max_length), ipus=ipus)
            self.bundle = replace(bundle, precision=PRECISIONS[precision].name)
        if ipus == "auto":  # the shapes take turns on one device, so the largest decides
            self.bundle = compile(self.bundle, ipus=max(len(s.plan.stages) for s in self.bundle.subgraphs.values()))
        self._subgraphs = {
            subgraph.model.info[subgraph.feeds["ids"]].shape[1]: name
            for name, subgraph in self.bundle.subgraphs.items()
        }

    def save(self, folder: PathLike) -> None:
        """Write the bundle, and beside it the two files that the host needs."""
        self._files.save(self.bundle, folder, _ROWS, [TOKENIZER])

    def _build(self, config: Config, precision: str, max_length: int | None) -> bF.Graph:
        files, weights = self._files, open_weights(self._files.source)
        if files.config["model_type"] == "gpt2":
            config = decoder_config(with_sizes(files.config, weights), str(files.config_path))
        most = int(min(config.context, config.steady))
        if max_length is not None and not (isinstance(max_length, int) and 2 <= max_length <= most):
            raise DataError(f"max_length must be from 2 to {most}, the context of {files.name}, not {max_length!r}.")
        # An added token is in no text, and some tokenisers have more of them than their model does.
        largest = max(self._tokenizer.get_vocab_size(with_added_tokens=False) - 1, self._start, self._end)
        if largest >= config.vocabulary:
            raise DataError(
                f"{files.path(TOKENIZER)} and {CONFIG} use ids up to {largest}, but the weights have only "
                f"{config.vocabulary} tokens. Are they of one model?"
            )
        with bF.Graph() as graph:
            network, longest = Decoder(config, weights, precision, shard=SHARD_ROWS), max_length or min(most, LONG_ROW)
            for length in sorted({min(SHORT_ROW, longest), longest}):
                name = f"{_ROWS}{length}"
                feeds = {key: bF.placeholder("int32", (1, length), f"{name}/{key}") for key in _INPUTS}
                graph.add_subgraph(name, {"log_pplx_per_token": network.losses(**feeds)}, feeds)
        graph.add_host_subgraph("default", self._score)
        return graph

    def _score(self, feeds: Mapping[str, Any], stream: Stream) -> NestedMap:
        """The default subgraph. Its fields are those of Lingvo's language models."""
        encodings = self._tokenizer.encode_batch(_texts(feeds), add_special_tokens=False)
        lengths = np.array([len(encoding) + 1 for encoding in encodings], np.int32)
        # The end token ends and pads each text, so ids and labels are two views of one array.
        tokens = np.full((len(lengths), lengths.max(initial=0) + 1), self._end, np.int32)
        tokens[:, 0] = self._start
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


def _edges(config: Config, files: Published) -> tuple[int, int]:
    """The tokens before and after each text. GPT-2 and Qwen have one for both."""
    if not config.end_tokens:
        raise DataError(f"{files.config_path} has no eos_token_id, which is scored at the end of each text. Add it.")
    end = config.end_tokens[0]
    return end if config.start_token is None or files.config["model_type"] == "gpt2" else config.start_token, end
