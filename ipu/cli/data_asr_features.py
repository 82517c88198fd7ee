"""`ipu data asr-features`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from ipu import instances
from ipu.cli.output import json_option, note, print_json, track
from ipu.cli.owning import own_file
from ipu.data import speech
from ipu.data.shard_sets import stale_shards
from ipu.data.tfrecord import shard_paths, shard_writers
from ipu.errors import DataError, import_extra

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("archive", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("-o", "--out", type=_FILE, help="The file to write, such as train.tfrecord; .gz is gzipped.")
@click.option(
    "--output-shards",
    type=click.IntRange(1, 99999),
    help="Write OUT-00000-of-0000N and so on.  [default: one for each worker]",
)
@click.option("--seed", default=0, show_default=True, help="Chooses each utterance's output shard.")
@click.option(
    "--transcripts",
    "saved",
    type=_FILE,
    help="Read the transcripts from this JSON file, or save them there if it is new. Without --out, stop there.",
)
@click.option("--shard-id", type=click.IntRange(min=0), help="This run's number among --num-shards, from 0.")
@click.option("--num-shards", type=click.IntRange(min=1), help="How many separate runs divide the work.")
@click.option("--skip-bad", is_flag=True, help="Name and leave out an unusable utterance, instead of stopping.")
@json_option
def command(
    archive: Path,
    out: Path | None,
    output_shards: int | None,
    seed: int,
    saved: Path | None,
    shard_id: int | None,
    num_shards: int | None,
    skip_bad: bool,
    as_json: bool,
) -> None:
    """Write log-mel features of a LibriSpeech-style .tar.gz as TFRecords, unpacking nothing to disk.

    Each tf.Example has uttid, transcript (lower case) and frames (80 values a frame, flattened).

    The archive is read twice: for the ID TEXT lines of its *.trans.txt files, and for the FLAC or WAV files named by
    those ids. Memory holds the transcripts and one utterance, which may last 4 hours and take 1 GiB. A missing
    transcript, damaged audio, stereo or a rate other than 16 kHz stops the run and names the utterance.

    MPI instances divide the work as --shard-id does. Each worker writes whole output shards, so any number of workers
    give the same files for the same --output-shards.
    """
    if out is None:
        if saved is None:
            raise click.UsageError("Give --out, or --transcripts to save only the transcripts.")
        count = len(_transcripts(archive, saved))
        print_json({"transcripts": count}) if as_json else click.echo(f"{count:,} transcripts are in {saved}")
        return
    import_extra("soundfile", "audio")
    worker, workers = _worker(shard_id, num_shards)
    paths = shard_paths(out, output_shards or workers)
    if len(paths) < workers:
        raise click.UsageError(f"{workers} workers need at least as many --output-shards, not {len(paths)}.")
    if saved and saved.resolve() in [path.resolve() for path in paths]:
        raise click.UsageError("--transcripts and --out name the same file.")
    job, stale = instances.current(), []
    if job.index == 0:  # for all of this run's instances
        ours = [path for number, path in enumerate(paths) if number % workers - worker in range(job.count)]
        own_file(out, shards=ours, share=shard_id or 0)
        stale = stale_shards(out, len(paths), ["uttid", "transcript", "frames"], [archive])
    job.barrier()
    mine = range(worker, len(paths), workers)
    report = _write(archive, _transcripts(archive, saved), paths, mine, seed, skip_bad)
    if reports := job.gather(report):
        for path in stale:
            path.unlink(missing_ok=True)
        _print(reports, as_json)


def _worker(shard_id: int | None, num_shards: int | None) -> tuple[int, int]:
    """This process's number among all that share the work: separate runs, each of some instances."""
    if (shard_id is None and (num_shards or 1) > 1) or (shard_id or 0) >= (num_shards or 1):
        raise click.UsageError("Give both --shard-id and --num-shards, with an id from 0 to that number less 1.")
    group = instances.current()
    return (shard_id or 0) * group.count + group.index, (num_shards or 1) * group.count


def _transcripts(archive: Path, saved: Path | None) -> dict[str, str]:
    if saved and saved.exists():
        note(f"Reusing the transcripts in {saved}")
        return speech.load_transcripts(saved)
    note(f"Reading the transcripts in {archive}")
    transcripts = speech.read_transcripts(archive)
    if saved:
        speech.save_transcripts(saved, transcripts)
    return transcripts


def _write(
    archive: Path, transcripts: dict[str, str], paths: list[Path], mine: range, seed: int, skip_bad: bool
) -> dict[str, Any]:
    """Write the output shards numbered `mine`."""

    def shard(uttid: str) -> int:
        return speech.output_shard(uttid, seed, len(paths))

    unheard = {uttid for uttid in transcripts if shard(uttid) in mine}
    expected, written, seconds, skipped = len(unheard), 0, 0.0, []
    with shard_writers([paths[number] for number in mine]) as writers:
        for uttid, audio in track(speech.read_audio(archive, lambda uttid: shard(uttid) in mine), "Audio", expected):
            unheard.discard(uttid)
            try:
                record, duration = speech.utterance_record(uttid, audio, transcripts)
            except DataError as error:
                if not skip_bad:
                    raise DataError(f"{archive}: {error} (--skip-bad leaves such utterances out.)") from None
                note(f"Skipped {error}")
                skipped.append(uttid)
                continue
            writers[mine.index(shard(uttid))](record)
            written, seconds = written + 1, seconds + duration
        if expected and not written and not skipped:
            raise DataError(f"{archive}: no FLAC or WAV file is named after a transcript, such as {min(unheard)}.")
    files = [str(paths[number]) for number in mine]
    return dict(utterances=written, seconds=seconds, files=files, skipped=skipped, without_audio=sorted(unheard))


def _print(reports: list[dict[str, Any]], as_json: bool) -> None:
    total = {key: sum((report[key] for report in reports[1:]), first) for key, first in reports[0].items()}
    if unheard := total["without_audio"]:
        note(f"Transcripts without audio: {len(unheard):,}, such as {unheard[0]}.")
    if as_json:
        print_json(total)
    else:
        click.echo(
            f"Wrote {total['utterances']:,} utterances ({total['seconds'] / 3600:.2f} hours) "
            f"to {len(total['files'])} file(s), and skipped {len(total['skipped']):,}."
        )
