"""Whisper against transformers."""

import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

soundfile = pytest.importorskip("soundfile")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import ipu
from ipu.cli import main
from ipu.jobs.transcription import Segment, Transcriber, Transcript
from ipu.jobs.transcription.features import log_mel
from ipu.models.whisper.languages import language_code
from support.commands import json_in
from support.decoders import change_config, randomise, write_tokenizer

END, FIRST_TIME, WINDOW = 259, 268, 16000  # a window of the small model is a second
TOKENS = {
    "decoder_start_token_id": 260,
    "lang_to_id": {"<|en|>": 261, "<|de|>": 262},
    "task_to_id": {"translate": 263, "transcribe": 264},
    "no_timestamps_token_id": 267,
    "is_multilingual": True,
    "max_initial_timestamp_index": 5,
    "suppress_tokens": [*range(0, 259, 3), *range(260, 267)],
    "max_length": 20,
}


def noise(samples, seed=0):
    return (np.random.default_rng(seed).normal(0, 0.1, samples) * np.sin(np.arange(samples) / 700) ** 2).astype("f")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"layers": 2, "attention_heads": 3, "ffn_dim": 40}
    ends = {"pad_token_id": END, "bos_token_id": END, "eos_token_id": END, "begin_suppress_tokens": [5, END]}
    config = transformers.WhisperConfig(
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()},
        **{"vocab_size": FIRST_TIME + 51, "d_model": 24, "max_source_positions": 50, "max_target_positions": 20},
        **ends,
        decoder_start_token_id=260,
    )
    model = randomise(transformers.WhisperForConditionalGeneration(config), 0.4)
    model.model.decoder.embed_tokens.weight.data *= 6
    model.generation_config = transformers.GenerationConfig(**ends, **TOKENS)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder, model


def expected_of(model, samples, seconds, timestamps=True, task="transcribe", **options):
    extract = transformers.WhisperFeatureExtractor(chunk_length=seconds)
    padding = "longest" if len(samples) > 16000 * seconds else "max_length"
    given = extract(
        samples, sampling_rate=16000, truncation=False, padding=padding, return_attention_mask=True, return_tensors="pt"
    )
    found = model.generate(**given, return_timestamps=timestamps, return_segments=True, task=task, **options)
    return found["segments"][0]


def words(ids, end):
    return [token for token in ids if token < end]


def assert_same(transcript, segments, end):
    assert [words(x.token_ids, end) for x in transcript.segments] == [
        words(x["tokens"].tolist(), end) for x in segments
    ]
    times = [min(float(x[key]), transcript.duration) for x in segments for key in ("start", "end")]
    assert [time for x in transcript.segments for time in (x.start, x.end)] == pytest.approx(times)


@pytest.mark.parametrize("options", [{}, {"batch": 2, "ipus": 4}, {"batch": 2, "tensor_parallel": 2}], ids=str)
def test_a_seeded_model_writes_what_transformers_does(small, options, tmp_path):
    recordings = [noise(3 * WINDOW + 777), noise(WINDOW, 1), noise(2 * WINDOW, 2)]
    with Transcriber(small[0], **options) as transcriber:
        transcriber.save(tmp_path)
    with Transcriber(tmp_path) as transcriber:
        transcripts = list(transcriber.transcribe_all(recordings))
        plain = transcriber.transcribe(recordings[1], language="DE", translate=True, timestamps=False)
        assert len(transcriber.plan.ipus) == options.get("ipus", 1)
    for transcript, samples in zip(transcripts, recordings):
        assert_same(transcript, expected_of(small[1], samples, 1), END)
    assert len(transcripts[0].segments) > 3
    expected = expected_of(small[1], recordings[1], 1, False, language="de", task="translate")
    assert words(plain.token_ids, END) == words(expected[0]["tokens"].tolist(), END) != []


@pytest.mark.parametrize(
    "fields",
    [
        {"language": "german", "task": "translate"},
        {"forced_decoder_ids": [[1, 261], [2, 263]]},
        {"is_multilingual": False, "lang_to_id": None, "task_to_id": None, "forced_decoder_ids": [[1, 267]]},
    ],
    ids=["named", "forced", "English only"],
)
def test_a_model_that_was_tuned_for_one_language(small, tmp_path, fields):
    shutil.copytree(small[0], tmp_path, dirs_exist_ok=True)
    settings = {**json.loads((tmp_path / "generation_config.json").read_text()), **fields}
    (tmp_path / "generation_config.json").write_text(json.dumps({k: x for k, x in settings.items() if x is not None}))
    model, samples = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path), noise(2 * WINDOW)
    with Transcriber(tmp_path) as transcriber:
        transcript = transcriber.transcribe(samples)
        assert transcriber.transcribe(samples, language="English").language == "en"
    assert_same(transcript, expected_of(model, samples, 1, task=None), END)
    assert transcript.language == ("de" if "language" in fields else "en")


def test_languages_by_name():
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    assert {name: language_code(name.title()) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE
    assert language_code("<|haw|>") == "haw"


def test_a_thread_does_not_wait_for_itself(small):
    with Transcriber(small[0]) as transcriber:
        transcripts = transcriber.transcribe_all([noise(9), noise(9)])
        first = next(transcripts)
        with pytest.raises(ipu.Error, match="has not ended"):
            transcriber.transcribe(noise(9))
        transcripts.close()
        assert transcriber.transcribe(noise(9)) == first


@pytest.mark.slow
def test_whisper_tiny_on_more_than_a_window(golden):
    speech, _ = soundfile.read(golden / "log_mel" / "speech.flac", dtype="float32")
    samples = np.concatenate([speech, noise(28 * 16000) / 100, speech])
    with Transcriber("openai/whisper-tiny") as transcriber:
        transcript = transcriber.transcribe(samples)
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    assert_same(transcript, expected_of(model, samples, 30), 50257)
    assert (transcript.language, transcript.text.lower().count("the road")) == ("en", 2)


@pytest.mark.parametrize(("bins", "samples"), [(80, 100), (128, 200_000), (80, 16_001)])
def test_features(bins, samples):
    extract = transformers.WhisperFeatureExtractor(bins, chunk_length=1)
    padding = "longest" if samples > WINDOW else "max_length"
    expected = extract(noise(samples), sampling_rate=16000, truncation=False, padding=padding).input_features[0]
    np.testing.assert_allclose(log_mel(noise(samples), bins, 100), expected, atol=2e-4)


def test_subtitles_hold_their_text_as_text():
    segments = [Segment(0, 1.5, "", []), Segment(3599.9996, 3661.02, "a\n\nb --> <i>c", [])]
    transcript = Transcript("", "en", 4000, segments)
    assert transcript.srt() == "1\n01:00:00,000 --> 01:01:01,020\na b -- > < i>c\n\n"
    assert transcript.vtt() == "WEBVTT\n\n01:00:00.000 --> 01:01:01.020\na b --&gt; &lt;i&gt;c\n\n"


def test_bad_recordings(small, tmp_path):
    soundfile.write(tmp_path / "whole.flac", noise(40000), 16000)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "whole.flac").read_bytes()[:20000])
    (tmp_path / "empty.wav").touch()
    with Transcriber(small[0], max_hours=0.001) as transcriber:
        for silence in (np.zeros(0, np.int16), np.ones(3 * WINDOW, np.int16)):
            assert transcriber.transcribe(silence) == Transcript("", None, len(silence) / 16000, [])
        soundfile.write(tmp_path / "long.wav", noise(64000), 16000)
        for given, message in [
            (tmp_path / "cut.flac", "cut.flac: its audio is damaged"),
            (tmp_path / "empty.wav", "empty.wav: the file is empty"),
            (tmp_path / "none.wav", "none.wav: it cannot be read"),
            (tmp_path / "long.wav", "long.wav: .*over 0.001 hours"),
            (np.float32([0, np.nan]), "peak at nan"),
            (np.float32([0, 20000]), "peak at 20000"),
            (np.zeros((9, 2), np.float32), "a vector of int16 or floats"),
        ]:
            with pytest.raises(ipu.Error, match=message):
                transcriber.transcribe(given)
        with pytest.raises(ipu.Error, match="language 'xx'. It has de, en"):
            transcriber.transcribe(noise(9), language="xx")


def test_a_field_that_is_not_implemented_is_refused(small, tmp_path):
    (tmp_path / "config.json").write_bytes((small[0] / "config.json").read_bytes())
    change_config(tmp_path, scale_embedding=True)
    with pytest.raises(ipu.Error, match="scale_embedding = True"):
        Transcriber(tmp_path)


def test_the_command(small, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(main, ["transcribe", str(tmp_path / "a.wav"), "--model", *map(str, arguments)])

    soundfile.write(tmp_path / "a.wav", noise(2 * WINDOW), 16000, "FLOAT")
    found = json_in(run(small[0], "--json").output)
    expected = expected_of(small[1], noise(2 * WINDOW), 1)
    assert words(found["token_ids"], END) == words([token for x in expected for token in x["tokens"].tolist()], END)
    assert run(small[0], "--out", tmp_path / "a.srt").exit_code == 0
    segments = [Segment(**segment) for segment in found["segments"]]
    assert (tmp_path / "a.srt").read_text() == Transcript("", None, 2, segments).srt() != ""
    assert run(small[0], "--out", tmp_path / "a.wav").exit_code == 1
    assert len(soundfile.read(tmp_path / "a.wav")[0]) == 2 * WINDOW


def test_it_is_planned_and_compiled_as_other_models_are(small, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(main, [arguments[0], str(small[0]), "--ipus", "2", *arguments[1:]])

    assert "for a window" in run("plan", "--precision", "int8").output
    assert "do not apply to Whisper" in run("plan", "--max-length", "9").output
    assert run("compile", "--batch", "2", "-o", str(tmp_path / "bundle")).exit_code == 0
    with Transcriber(tmp_path / "bundle") as transcriber:
        assert (transcriber.batch, len(transcriber.plan.ipus)) == (2, 2)
        assert_same(transcriber.transcribe(noise(WINDOW)), expected_of(small[1], noise(WINDOW), 1), END)


def test_the_layers_of_a_large_whisper_are_shared_out(small, tmp_path):
    from ipu.jobs.transcription.program import compile_transcriber

    for name in ("config.json", "generation_config.json"):
        (tmp_path / name).write_bytes((small[0] / name).read_bytes())
    sizes = {"layers": 3, "attention_heads": 32, "ffn_dim": 16384}
    change_config(
        tmp_path, d_model=2048, **{f"{x}_{key}": n for x in ("encoder", "decoder") for key, n in sizes.items()}
    )
    plan = compile_transcriber(tmp_path, weights=False, ipus=8).plan
    assert plan.verdict == "fits"
    assert sum(each.memory.weights for each in plan.ipus) > 2 * plan.capacity
