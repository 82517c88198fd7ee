"""`ipu score`."""

from __future__ import annotations

import math
import re
from typing import Any, Iterable, Iterator, TextIO

import click

from ipu.cli.options import decoder_precision_option, device_option, ipus_option, replicas_option
from ipu.cli.output import json_option, print_json, print_table, track
from ipu.errors import DataError
from ipu.jobs.scoring import DEFAULT_MODEL, LanguageModel
from ipu.runtime import Session

MAX_LINE = 10_000_000  # characters
# A batch is large enough to fill rows and pipelines, and its padded results stay small beside the weights.
_BATCH_CHARACTERS, _PADDED_CHARACTERS = 2**17, 2**23
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the range is how "surrogateescape" passes on a byte that is not UTF-8
_SHOWN = 60


@click.command("score")
@click.argument("textfile", type=click.File(encoding="utf-8-sig", errors="surrogateescape"))
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub name[@revision] or a folder.")
@click.option(
    "--max-length", type=int, help="The most tokens read at once.  [default: the model's context, up to 2048]"
)
@device_option
@ipus_option
@replicas_option
@decoder_precision_option
@json_option
def command(
    textfile: TextIO,
    model: str,
    max_length: int | None,
    device: str,
    ipus: int | str | None,
    replicas: int,
    precision: str | None,
    as_json: bool,
) -> None:
    """Score each line of TEXTFILE, which is UTF-8; - is standard input.

    A token's score is minus the natural logarithm of its probability. The end of a line counts as a token.
    With --json, each line gets one JSON object, with every token's score.
    """
    lines = _read_lines(textfile)
    bundle = LanguageModel(model, ipus=ipus, precision=precision or "float32", max_length=max_length).bundle
    with Session(bundle, device=device, replicas=replicas) as session:
        results = session.stream({"text": batch} for batch in _batches(lines))
        records = track((record for result in results for record in _records(result)), "Scoring", len(lines))
        if as_json:
            for record in records:
                print_json(record)
        else:
            _report([(record["lengths"], record["log_pplx_per_sample"]) for record in records], lines)


def _read_lines(file: TextIO) -> list[str]:
    """The whole file is checked before any of it is scored."""
    lines = []
    for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start=1):
        line = raw.rstrip("\n")
        found = _NOT_TEXT.search(line)
        if found:
            raise DataError(
                f"{file.name} is not UTF-8 text: line {number} has the byte {ord(found[0]) & 255:#04x} at column "
                f"{found.end()}. Save it as UTF-8, or convert it with iconv."
            )
        if len(line) > MAX_LINE:
            raise DataError(f"{file.name}: line {number} has over {MAX_LINE:,} characters. Split it into shorter ones.")
        lines.append(line)
    return lines


def _batches(lines: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    total = longest = 0
    for line in lines:
        size = len(line) + 1
        if batch and (total >= _BATCH_CHARACTERS or (len(batch) + 1) * max(longest, size) > _PADDED_CHARACTERS):
            yield batch
            batch, total, longest = [], 0, 0
        batch.append(line)
        total, longest = total + size, max(longest, size)
    if batch:
        yield batch


def _records(result: Any) -> Iterator[dict[str, Any]]:
    """Each text's fields, cut to its length."""
    for index, length in enumerate(result.lengths):
        yield {
            key: values[index, :length].tolist() if values.ndim == 2 else values.item(index)
            for key, values in result.items()
        }


def _report(scores: list[tuple[int, float]], lines: list[str]) -> None:
    def cells(tokens: int, total: float) -> tuple[int, str, str]:
        return tokens, f"{total:.3f}", f"{math.exp(total / tokens):.2f}"

    rows = [
        (number, *cells(*score), repr(line[:_SHOWN]) + "..." * (len(line) > _SHOWN))
        for number, (score, line) in enumerate(zip(scores, lines), start=1)
    ]
    overall = [("all", *cells(*map(sum, zip(*scores))), "")] if scores else []
    print_table(("Line", "Tokens", "Score", "Perplexity", "Text"), [*rows, *overall])
