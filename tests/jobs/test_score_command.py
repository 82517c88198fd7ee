import json

import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from ipu.cli import main, score
from support.gpt2 import write_tiny_gpt2

LINES = ["one", "", " two\tthree ", "a\x0cb\u2028c\x85", "[red]é"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = write_tiny_gpt2(tmp_path_factory.mktemp("gpt2"), context=16)

    def run(content, *options, path=folder / "lines.txt"):
        (folder / "lines.txt").write_bytes(content)
        arguments = ["score", str(path), "--model", str(folder), "--device", "sim", *options]
        return CliRunner().invoke(main, arguments, input=content)

    return run


def records(result):
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


def texts(result):
    return [record["tokens_from_labels"][: -len("<|endoftext|>")] for record in records(result)]


@pytest.mark.parametrize(
    ("start", "between", "end"), [("", "\n", "\n"), ("", "\n", ""), ("\ufeff", "\r\n", "\r\n"), ("", "\r", "\r")]
)
def test_a_file_as_people_save_it(run, start, between, end):
    content = (start + between.join(LINES) + end).encode()
    assert texts(run(content, "--json")) == texts(run(content, "--json", path="-")) == LINES


@pytest.mark.parametrize(("content", "count"), [(b"", 0), (b"\xef\xbb\xbf", 0), (b"\n", 1), (b"a\n\n\n", 3)])
def test_empty_lines_count(run, content, count):
    assert len(records(run(content, "--json"))) == count
    assert run(content).exit_code == 0


def test_records_keep_their_order_and_length_across_batches_and_windows(run, monkeypatch):
    monkeypatch.setattr(score, "_BATCH_CHARACTERS", 40)
    lines = [str(index) * size for index, size in enumerate([3, 200, 0, 15, 16, 17, 1])]
    result = run("\n".join(lines).encode(), "--json")
    assert texts(result) == lines
    for line, record in zip(lines, records(result)):
        assert len(record["ids"]) == len(record["log_pplx_per_token"]) == record["lengths"] == len(line) + 1
        assert record["paddings"] == [0] * record["lengths"]
        assert record["log_pplx_per_sample"] == pytest.approx(sum(record["log_pplx_per_token"]))
        assert record["num_oovs_per_sample"] == 0


def test_one_long_line_does_not_pad_many_short_ones():
    assert [len(batch) for batch in score._batches([""] * 5000 + ["x" * 10**6] + [""] * 5000)] == [5000, 1, 5000]


def test_the_table_has_each_line_and_a_blind_guess_has_the_perplexity_of_its_choices(tmp_path):
    weights = load_file(write_tiny_gpt2(tmp_path, context=16) / "model.safetensors")
    weights["transformer.wte.weight"] *= 0  # all 257 tokens are then as likely, and each costs ln 257 = 5.549076
    save_file(weights, str(tmp_path / "model.safetensors"))
    arguments = ["score", "-", "--model", str(tmp_path), "--device", "sim"]
    table = CliRunner().invoke(main, arguments, input="\n".join(LINES).encode()).stdout
    rows = {words[0]: words[1:4] for words in map(str.split, table.splitlines()) if words}
    assert rows["1"] == ["4", "22.196", "257.00"]
    assert rows["all"] == ["35", "194.218", "257.00"]  # 30 bytes and 5 ends
    assert all(repr(line) in table for line in LINES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("fine\ncafé".encode("cp1252"), "line 2 has the byte 0xe9 at column 4"),
        ("text".encode("utf-16"), "line 1 has the byte 0xff"),
        ("text".encode("utf-16-le"), "line 1 has the byte 0x00"),
        (b"\n" + b"x" * (score.MAX_LINE + 1), "line 2 has over 10,000,000 characters"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "long"],
)
def test_what_is_not_lines_of_text_is_refused_before_any_score(run, content, message):
    result = run(content, "--json")
    assert result.exit_code == 1
    assert "lines.txt" in result.output and message in result.output and "{" not in result.output
