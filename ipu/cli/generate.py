"""`ipu generate`."""

from __future__ import annotations

import sys
from dataclasses import asdict
from typing import Any, Iterator, Sequence

import click

from ipu.cli.options import decoder_precision_option, device_option, ipus_option, tensor_parallel_option
from ipu.cli.output import note, print_json
from ipu.compiler.bundle import manifest
from ipu.errors import DataError
from ipu.jobs.generation import Generator, Result
from ipu.jobs.generation.sampling import Sampler

_MOST_SLOTS = 8


@click.command("generate")
@click.argument("model")
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@click.option("--max-new-tokens", type=click.IntRange(min=0), default=256, show_default=True, help="For each answer.")
@click.option("--temperature", type=float, default=0.0, help="0, the default, takes the likeliest token each time.")
@click.option("--top-k", type=int, default=0, help="Draw only among this many of the likeliest tokens.")
@click.option("--top-p", type=float, default=1.0, help="Draw only among the likeliest whose probabilities sum to this.")
@click.option("--seed", type=int, help="Makes the draws repeatable.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End at this text. It may be given several times.")
@click.option("--chat", is_flag=True, help="Take each PROMPT as a user's message, for the model's chat template.")
@click.option("--system", metavar="TEXT", help="The system message. It implies --chat.")
@click.option("--max-length", type=int, help="Tokens of prompt and answer together.  [default: the context, to 2048]")
@click.option("--batch", type=int, help=f"Prompts at a time.  [default: all, up to {_MOST_SLOTS}]")
@click.option("--chunk", type=int, help="Tokens of a prompt that go in at a time.  [default: 64]")
@device_option
@ipus_option
@tensor_parallel_option
@decoder_precision_option
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each prompt.")
def command(model: str, prompts: Sequence[str], chat: bool, system: str | None, as_json: bool, **options: Any) -> None:
    """Continue each PROMPT with MODEL: a hub name[@revision], a folder, or a bundle from `ipu compile`.

    A PROMPT of - is all of standard input. With none, this is a chat, with a message on each line: /reset forgets
    the conversation, and /exit or Ctrl-D ends it. A model with no chat template continues each line instead.
    """
    drawing = {name: options.pop(name) for name in ("temperature", "top_k", "top_p", "seed")}
    Sampler(**drawing)  # which refuses a bad value before the model is loaded
    sampling = {**drawing, "max_new_tokens": options.pop("max_new_tokens"), "stop": options.pop("stop")}
    opening = [] if system is None else [{"role": "system", "content": system}]
    texts = [_stdin().read() if prompt == "-" else prompt for prompt in prompts]
    if options["batch"] is None and texts[1:] and not manifest.is_bundle(model):
        options["batch"] = min(len(texts), _MOST_SLOTS)
    with Generator(model, **{**options, "ipus": options["ipus"] or "auto"}) as generator:
        chats = chat or bool(opening) or (not texts and generator.chats)
        if not texts:
            _converse(generator, opening if chats else None, sampling, as_json)
            return
        given = [[*opening, {"role": "user", "content": text}] if chats else text for text in texts]
        if len(texts) == 1:
            _answer(generator, texts[0], given[0], sampling, as_json)
            return
        for text, result in zip(texts, generator.generate(given, **sampling)):
            _finish(text, result, as_json, _shown(result.text))


def _stdin() -> Any:
    return click.open_file("-", encoding="utf-8-sig", errors="surrogateescape")


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in _stdin())
        return
    note("/reset forgets the conversation, Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\n")


def _converse(generator: Generator, opening: list[Any] | None, sampling: dict[str, Any], as_json: bool) -> None:
    """`opening` is None for a model that does not chat."""
    history = list(opening or ())
    if opening is None:
        note(f"{generator.name} has no chat template, so it continues each line by itself.")
    for line in filter(str.strip, _lines()):
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip() == "/reset":
            history = list(opening or ())
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            result = _answer(generator, line, line if opening is None else messages, sampling, as_json)
            history = [*messages, {"role": "assistant", "content": result.text}]
        except (DataError, KeyboardInterrupt) as error:
            if not sys.stdin.isatty():
                raise
            note(f"{error} /reset starts anew." if isinstance(error, DataError) else " Stopped, and forgotten.")


def _answer(generator: Generator, text: str, prompt: Any, sampling: dict[str, Any], as_json: bool) -> Result:
    piece: Any = None
    for piece in generator.stream([prompt], **sampling):
        if not as_json:
            click.echo(_shown(piece), nl=False)
    _finish(text, piece.result, as_json, "")
    return piece.result


def _shown(text: str) -> str:
    return text.replace("\t", "    ")  # every other control character is escaped


def _finish(prompt: str, result: Result, as_json: bool, rest: str) -> None:
    if as_json:
        print_json({"prompt": prompt, **asdict(result)})
        return
    click.echo(rest)
    figures = [f"{result.prompt_tokens} tokens in, {len(result.token_ids)} out"]
    if result.first_token_seconds is not None:
        figures.append(f"first token after {result.first_token_seconds:.2f} s")
    if result.tokens_per_second is not None:
        figures.append(f"{result.tokens_per_second:.1f} tokens a second")
    note(f"[{', '.join(figures)}; finish reason: {result.finish_reason}]")
