"""The `ipu` command. Each subcommand is the `command` of a module here, imported only when it runs."""

from __future__ import annotations

import difflib
import importlib
import io
import sys
from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import click

import ipu
from ipu.terminal import printable


class _LazyGroup(click.Group):
    def __init__(self, name: str, summaries: dict[str, str], prefix: str = "", **options: Any) -> None:
        super().__init__(name, **options)
        self.summaries, self.prefix = summaries, prefix

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.summaries)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands or cmd_name not in self.summaries:
            return self.commands.get(cmd_name)
        return importlib.import_module(f"ipu.cli.{self.prefix}{cmd_name.replace('-', '_')}").command

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in self.summaries and not ctx.resilient_parsing:
            for close in difflib.get_close_matches(args[0], self.summaries, n=1):
                ctx.fail(f"No such command {args[0]!r}. Did you mean {close!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self.summaries.items()))

    def main(self, *args: Any, **options: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may not be in the terminal's encoding
        try:
            return super().main(*args, **options)
        except SystemExit as stop:
            if stop.code:  # do not wait for other instances that may be far from their next meeting
                importlib.import_module("ipu.instances").current().leave(patience=1)
            raise

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _reporting(ctx.meta.setdefault("ipu.arguments", list(args))):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        if ctx.parent:
            return super().invoke(ctx)
        from ipu.cli.output import guarding_terminal  # `ipu --help` need not wait for rich

        with _reporting(ctx.meta["ipu.arguments"]), guarding_terminal():
            return super().invoke(ctx)


@contextmanager
def _reporting(arguments: Sequence[str]) -> Iterator[None]:
    """Have click print a deliberate error. A message may have several lines, but a name that was typed has one."""

    def shown(message: str) -> str:
        for argument in (each for each in arguments if each.strip()):
            message = message.replace(argument, printable(argument))
        return printable(message, keep="\n")

    try:
        yield
    except BrokenPipeError:
        raise
    except (ipu.Error, OSError) as error:
        raise click.ClickException(shown(str(error))) from error
    except click.ClickException as error:
        vars(error).update(message=shown(error.message))
        raise


_COMMANDS = {
    "demo": "Detect objects in a few sample photographs.",
    "detect": "Detect objects in photographs, folders or TFRecords.",
    "check": "List everything that keeps a model off an IPU.",
    "plan": "Split a model over IPUs, and estimate memory and speed.",
    "tune": "Find the fastest configuration of a model for a pod.",
    "compile": "Turn a model into a bundle that PopART loads.",
    "verify": "Compare a compiled model with the original.",
    "run": "Run a bundle on the arrays in an .npz file.",
    "serve": "Serve a model over HTTP.",
    "train": "Train a detector.",
    "generate": "Continue a text, or chat, with a language model.",
    "transcribe": "Turn speech into text with Whisper.",
    "score": "Score lines of text with a language model.",
    "eval": "Compute COCO, VOC, KITTI, Waymo or mean-IoU metrics.",
    "data": "Check and prepare datasets.",
    "build-ops": "Compile the custom ops.",
    "cache": "List or clear the compiled ops and engines.",
    "sim": "Run a PopART or PopTorch script with no SDK.",
    "doctor": "Inspect and self-test this machine.",
}
_EVAL = {
    "coco": "COCO box AP.",
    "voc": "Pascal VOC AP, 11-point and area.",
    "kitti": "KITTI 3D AP, by the official protocol and by Lingvo's.",
    "waymo": "Waymo AP and APH.",
    "miou": "Mean IoU of label maps.",
}
_DATA = {
    "check": "Report what a dataset holds, and everything suspect in it.",
    "to-tfrecord": "Write a COCO, VOC, YOLO or KITTI dataset as TFRecords.",
    "kitti-db": "Build KITTI's ground-truth object database.",
    "asr-features": "Write log-mel features of a LibriSpeech-style archive.",
}

main = _LazyGroup("ipu", _COMMANDS, help=ipu.__doc__, context_settings={"help_option_names": ["-h", "--help"]})
main.add_command(_LazyGroup("eval", _EVAL, "eval_", help=_COMMANDS["eval"]))
main.add_command(_LazyGroup("data", _DATA, "data_", help=_COMMANDS["data"]))
click.version_option(ipu.__version__, prog_name="ipu-deploy")(main)
