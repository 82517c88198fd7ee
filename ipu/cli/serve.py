"""`ipu serve`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ipu.cli import model_options, options
from ipu.cli.output import note
from ipu.errors import Error, import_extra
from ipu.limits import parse_bytes
from ipu.runtime.open_shapes import MAX_SHAPES

KEY_VARIABLE = "IPU_API_KEY"
_MILLISECONDS = click.FloatRange(0, 60_000)


def _size(ctx: click.Context, param: click.Parameter, value: str) -> int:
    size = parse_bytes(value)
    if not size:
        raise click.BadParameter(f"{value!r} is not a size such as 64MiB")
    return size


def _key() -> str | None:
    key = os.environ.get(KEY_VARIABLE)
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise Error(f"{KEY_VARIABLE} is empty or is not plain ASCII. Set it to a key, or unset it to ask for none.")
    return key and key.strip()


@click.command("serve", context_settings={"show_default": True})
@click.argument("source")
@click.option("--name", help="What clients call the model. [default: the file's stem, the folder's or the hub's name]")
@click.option("--host", default="127.0.0.1", help="The address to listen on; 0.0.0.0 is every one.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any that is free.")
@click.option("--max-body", metavar="SIZE", default="64MiB", callback=_size, help="A larger request gets 413.")
@click.option("--max-queue", type=click.IntRange(min=1), default=256, help="Requests in hand; one more gets 429.")
@click.option(
    "--min-wait",
    metavar="MS",
    type=_MILLISECONDS,
    default=1,
    help="A batch starts after this long with no new request.",
)
@click.option("--max-wait", metavar="MS", type=_MILLISECONDS, default=200, help="The longest wait for a batch to fill.")
@click.option("--grace", metavar="S", type=click.IntRange(min=1), default=60, help="Seconds to finish after SIGTERM.")
@click.option(
    "--batch",
    type=click.IntRange(min=1),
    help="Rows of an open batch axis, or texts at a time. [default: 8, but 1 for Whisper]",
)
@click.option("--max-length", type=int, help="Tokens of prompt and answer together. [default: the context, to 2048]")
@click.option("--max-shapes", type=click.IntRange(min=1), default=MAX_SHAPES, help="Programs to keep of an ONNX file.")
@model_options.shape_option
@model_options.constant_option
@model_options.bound_option
@model_options.subgraph_option
@model_options.trust_option
@click.option("--model", metavar="NAME", help="For `detect`: the detector, as `ipu detect` takes it.")
@click.option("--classes", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="For `detect`: names.")
@click.option("--size", type=int, help="For `detect`: the short side in pixels.")
@click.option("--min-score", type=click.FloatRange(0, 1), default=0.7, help="For `detect`: the least score to send.")
@options.device_option
@options.ipus_option
@click.option("--replicas", type=click.IntRange(min=1), help="Copies of the model. [default: a bundle's, or 1]")
@options.tensor_parallel_option
@options.decoder_precision_option
@click.pass_context
def command(
    ctx: click.Context,
    source: str,
    name: str | None,
    host: str,
    port: int,
    max_body: int,
    max_queue: int,
    min_wait: float,
    max_wait: float,
    grace: int,
    **settings: Any,
) -> None:
    """Serve SOURCE over HTTP: a bundle, an ONNX file, `detect`, a language model or Whisper.

    Arrays and pictures go by the Open Inference Protocol (KServe v2), and text and speech by OpenAI's API.
    If IPU_API_KEY is set, requests must carry it as a bearer token.
    """
    for module in ("starlette", "uvicorn", "prometheus_client", "python_multipart"):
        import_extra(module, "serve")
    from ipu.serve.server import serve
    from ipu.serve.service import Service
    from ipu.serve.sources import load, names_of

    typed = [each for each in ctx.command.params if ctx.get_parameter_source(each.name) is not ParameterSource.DEFAULT]
    flags = {each.name: each.opts[0] for each in typed if each.name in settings}
    name, *aliases = [name] if name else names_of(source)
    service = Service(name, tuple(aliases), _key(), max_body, max_queue, min_wait / 1000, max_wait / 1000, note=note)
    serve(service, lambda: load(service, source, settings, flags), host, port, grace)
