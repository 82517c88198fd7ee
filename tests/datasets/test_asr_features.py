import gzip
import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from click.testing import CliRunner

soundfile = pytest.importorskip("soundfile")

from ipu.cli import main
from ipu.data import log_mel, parse_example, read_tfrecords, speech
from ipu.launch.job import Job
from support.pod import environment

IDS = [f"19-198-{number:04d}" for number in range(12)]
PCM = np.random.default_rng(0).integers(-3000, 3000, 12_000).astype(np.int16)


def audio(samples=PCM, rate=16000, format="FLAC", **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, format=format, **options)
    return buffer.getvalue()


def tar(changes=()):
    """Transcripts come last, as they do in LibriSpeech. A content of None removes a file."""
    files = {f"{uttid}.flac": audio(PCM[100 * i :]) for i, uttid in enumerate(IDS)}
    files["19-198.trans.txt"] = "".join(f"{uttid} IT'S NUMBER {i}\n" for i, uttid in enumerate(IDS)).encode()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in {**files, **dict(changes)}.items():
            if content is not None:
                member = tarfile.TarInfo(f"LibriSpeech/dev/19/198/{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(tar(), 1))
    return tmp_path


def run(options, status=0):
    result = CliRunner().invoke(main, ["data", "asr-features", "a.tar.gz", *options.split()])
    assert result.exit_code == status, result.output
    return result


def examples(path):
    return [parse_example(record) for record in read_tfrecords(path)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_records_hold_id_lower_case_text_and_flat_frames():
    run("-o out")
    assert [example["uttid"] for example in examples("out")] == [[uttid.encode()] for uttid in IDS]
    for i, example in enumerate(examples("out")):
        assert example["transcript"] == [f"it's number {i}".encode()]
        np.testing.assert_array_equal(example["frames"], log_mel(PCM[100 * i :]).ravel())


def test_flac_from_another_encoder_gives_lingvos_features(golden, folder):
    (folder / "a.tar.gz").write_bytes(tar({f"{IDS[0]}.flac": (golden / "log_mel/speech.flac").read_bytes()}))
    run("-o out")
    expected = np.load(golden / "log_mel/arrays.npz")["speech/log_mel"]
    np.testing.assert_allclose(examples("out")[0]["frames"], expected.ravel(), atol=1e-2)


def test_the_files_depend_on_the_seed_and_not_on_the_workers(folder):
    run("-o one/t --output-shards 5")
    run("-o reseeded/t --output-shards 5 --seed 1")
    for worker in range(3):
        run(f"-o three/t --output-shards 5 --shard-id {worker} --num-shards 3")
    assert contents(folder / "one") == contents(folder / "three") != contents(folder / "reseeded")
    assert sorted(example["uttid"][0].decode() for example in examples("three")) == IDS


def test_saved_transcripts_are_reused(folder):
    run("--transcripts text.json")
    (folder / "a.tar.gz").write_bytes(tar({"19-198.trans.txt": None}))
    assert "no transcripts" in run("-o out", status=1).output
    run("-o out --transcripts text.json")
    assert examples("out")[3]["transcript"] == [b"it's number 3"]
    (folder / "text.json").write_text('{"version": 2}')
    assert "version is 2" in run("-o out --transcripts text.json", status=1).output


def test_archives_as_people_pack_them(folder):
    changes = {
        "._19-198-0000.flac": b"macOS metadata",
        "extra.TRANS.TXT": "\ufeffx\tCAFÉ  NOIR \r\n\r\ny NO AUDIO\r\n".encode(),
        "x.WAV": audio(PCM / 32768, format="WAV", subtype="FLOAT"),
    }
    (folder / "a.tar.gz").write_bytes(tar(changes))
    assert json.loads(run("-o out --json").stdout.splitlines()[-1])["without_audio"] == ["y"]
    first, *_, last = examples("out")
    assert last["transcript"] == ["café noir".encode()]
    np.testing.assert_array_equal(last["frames"], first["frames"])


@pytest.mark.parametrize(
    "uttid, content, cause",
    [
        ("stranger", audio(), "no transcript"),
        (IDS[5], b"", "damaged"),
        (IDS[5], audio()[:-900], "damaged"),
        (IDS[5], audio()[:9000] + bytes(9) + audio()[9009:], "damaged"),
        (IDS[5], audio(PCM.reshape(-1, 2)), "2 channels"),
        (IDS[5], audio(rate=8000), "8000 Hz"),
    ],
    ids=["no transcript", "empty", "cut", "overwritten", "stereo", "rate"],
)
def test_a_bad_utterance_is_named(folder, uttid, content, cause):
    (folder / "a.tar.gz").write_bytes(tar({f"{uttid}.flac": content}))
    message = run("-o out/t --output-shards 2", status=1).output
    assert f"utterance {uttid}" in message and cause in message
    assert contents(folder / "out") == {}
    assert f"Skipped utterance {uttid}" in run("-o out/t --skip-bad").output
    assert len(examples("out")) == len(set(IDS) - {uttid})


def second_header(content):
    return tarfile.open(fileobj=io.BytesIO(content)).getmembers()[1].offset


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: gzip.compress(whole, 1)[:-4],
        lambda whole: gzip.compress(whole, 1)[:-8] + bytes(8),
        lambda whole: whole[: second_header(whole)],
        lambda whole: whole[: second_header(whole)] + b"?" + whole[second_header(whole) + 1 :],
        lambda whole: b"<html>Not found</html>",
    ],
)
def test_a_damaged_archive_is_never_taken_for_a_shorter_one(folder, damage):
    run("--transcripts text.json")
    (folder / "a.tar.gz").write_bytes(damage(tar()))
    assert "not a whole tar archive" in run("-o out/t --transcripts text.json", status=1).output
    assert contents(folder / "out") == {}


@pytest.mark.parametrize(
    "changes", [{f"again/{IDS[2]}.flac": audio()}, {"b.trans.txt": f"{IDS[2]} OTHER WORDS".encode()}]
)
def test_a_repeated_utterance_is_refused(folder, changes):
    (folder / "a.tar.gz").write_bytes(tar(changes))
    assert f"utterance {IDS[2]}" in run("-o out", status=1).output


def test_another_count_of_shards_replaces_the_last(folder):
    for count in (3, 1, 2):
        run(f"-o out/t --output-shards {count}")
        assert len(contents(folder / "out")) == count and len(examples("out")) == len(IDS)


def test_no_shard_has_its_name_until_the_end(folder, monkeypatch):
    def interrupt_at_the_last(uttid, *rest):
        assert list(folder.glob("out/[!.]*")) == []
        if uttid == IDS[-1]:
            raise KeyboardInterrupt
        return b"record", 1.0

    monkeypatch.setattr(speech, "utterance_record", interrupt_at_the_last)
    assert "Aborted" in run("-o out/t --output-shards 3", status=1).output
    assert contents(folder / "out") == {}


@pytest.mark.parametrize(
    "options, status, message",
    [
        ("", 2, "Give --out"),
        ("-o out --num-shards 2", 2, "Give both"),
        ("-o out --shard-id 2 --num-shards 2", 2, "Give both"),
        ("-o out --shard-id 0 --num-shards 3 --output-shards 2", 2, "3 workers"),
        ("-o out --transcripts ./out", 2, "the same file"),
        ("-o a.tar.gz", 1, "also an input"),
    ],
)
def test_options_that_would_lose_data_are_refused(options, status, message):
    assert message in run(options, status).output


@pytest.mark.slow
def test_two_mpi_instances_write_what_one_would(folder):
    pytest.importorskip("mpi4py")
    run("-o one/t --output-shards 3")
    command = [sys.executable, "-m", "ipu", "data", "asr-features", "a.tar.gz", "-o", "two/t", "--output-shards=3"]
    launched = [*Job([], 2, 2, 1).mpirun({}), *command, "--transcripts=text.json", "--json"]
    done = subprocess.run(launched, env=environment(), capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["utterances"] == len(IDS)
    assert contents(folder / "two") == contents(folder / "one")
