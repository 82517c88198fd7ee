"""`ipu transcribe`."""

from __future__ import annotations

import json
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Sequence

import click

from ipu.cli.options import decoder_precision_option, device_option, ipus_option, tensor_parallel_option
from ipu.cli.output import note
from ipu.files import write_atomically
from ipu.jobs.transcription import DEFAULT_MODEL, Transcriber, Transcript
from ipu.outputs import own_file

_FORMATS = {".txt": "text", ".json": "json", ".jsonl": "json", ".srt": "srt", ".vtt": "vtt"}


@click.command("transcribe")
@click.argument("audio", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A Whisper: a hub name[@revision] or a folder.")
@click.option("--language", metavar="CODE", help="What is spoken, such as de or German. By default it is detected.")
@click.option("--translate", is_flag=True, help="Write English, whatever is spoken.")
@click.option("--timestamps/--no-timestamps", default=True, help="Without them, a segment is a whole window of 30 s.")
@click.option("--format", "form", type=click.Choice(["text", "json", "srt", "vtt"]), help="By default, that of --out.")
@click.option("--json", "as_json", is_flag=True, help="The same as --format json: a line for each recording.")
@click.option("--srt", "as_srt", is_flag=True, help="The same as --format srt.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write this file instead of printing.")
@click.option("--batch", type=int, help="Recordings at a time.  [default: 1]")
@device_option
@ipus_option
@tensor_parallel_option
@decoder_precision_option
def command(
    audio: Sequence[str], model: str, form: str | None, as_json: bool, as_srt: bool, out: Path | None, **options: Any
) -> None:
    """Write down what is said in each AUDIO: WAV, FLAC, Ogg or MP3, at any sample rate. - is standard input."""
    forms = {form, as_json and "json", as_srt and "srt"} - {None, False}
    if len(forms) > 1:
        raise click.UsageError("Give one of --format, --json and --srt.")
    form = str(forms.pop()) if forms else _FORMATS.get(out.suffix.lower() if out else "", "text")
    if form in ("srt", "vtt") and audio[1:]:
        raise click.UsageError("Subtitles are for one recording. Run the command for each, or use --json.")
    asked = {name: options.pop(name) for name in ("language", "translate", "timestamps")}
    with ExitStack() as stack:
        if out:
            stack.enter_context(own_file(out, [name for name in audio if name != "-"]))
        transcriber = stack.enter_context(Transcriber(model, **{**options, "ipus": options["ipus"] or "auto"}))
        recordings = (click.open_file("-", "rb") if name == "-" else name for name in audio)
        parts = []
        for transcript, name in zip(transcriber.transcribe_all(recordings, **asked), audio):
            if not transcript.text:
                note(f"{name}: no speech in {transcript.duration:.1f} s.")
            parts.append(_written(transcript, name, form, labelled=len(audio) > 1))
            if not out:
                click.echo(parts.pop(), nl=False)
        if out:
            write_atomically(out, "".join(parts))


def _written(transcript: Transcript, name: str, form: str, labelled: bool) -> str:
    if form == "json":
        return json.dumps({"file": name, **asdict(transcript), "token_ids": transcript.token_ids}) + "\n"
    if form == "text":
        return f"{name}: " * labelled + transcript.text + "\n"
    return transcript.srt() if form == "srt" else transcript.vtt()
