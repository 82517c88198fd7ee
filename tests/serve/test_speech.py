"""Whisper through OpenAI's own client gives what the Transcriber gives."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

openai = pytest.importorskip("openai")
soundfile = pytest.importorskip("soundfile")

from support.serving import serving

pytestmark = pytest.mark.slow
NAME = "openai/whisper-tiny"


def recording(seconds, loudness=0.5):
    file = io.BytesIO()
    soundfile.write(file, loudness * np.sin(np.arange(8000 * seconds) * 0.7), 8000, format="FLAC")
    return "beep.flac", file.getvalue()


@pytest.fixture(scope="module")
def endpoint():
    with serving(NAME, "--batch", 2) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def create(endpoint):
    with endpoint.openai() as client:
        yield lambda **options: client.audio.transcriptions.create(**{"model": NAME, "file": recording(1), **options})


def test_each_form_and_a_bad_recording_beside_them(endpoint, create):
    expected = endpoint.service.model.transcriber.transcribe(io.BytesIO(recording(1)[1]), language="de")
    assert expected.text
    with ThreadPoolExecutor() as pool:
        idle = {"language": "de", "temperature": 0, "timestamp_granularities": ["segment"]}
        verbose, srt = (pool.submit(create, response_format=form, **idle) for form in ("verbose_json", "srt"))
        bad = pool.submit(create, file=("a.wav", b"not a sound"), language="de")
        silent = pool.submit(create, file=recording(2, loudness=0), model="whisper-1")
    found = verbose.result()
    assert (found.text, found.language, found.duration, srt.result()) == (expected.text, "de", 1, expected.srt())
    assert [(x.start, x.end, x.text) for x in found.segments] == [(x.start, x.end, x.text) for x in expected.segments]
    assert isinstance(bad.exception(), openai.BadRequestError) and "The recording" in bad.exception().message
    assert (silent.result().text, silent.result().usage.seconds) == ("", 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt": "Hello"}, "'prompt' is not supported"),
        ({"temperature": 0.5}, "'temperature' is not supported"),
        ({"stream": True}, "'stream' is not supported"),
        ({"timestamp_granularities": ["word"]}, "'timestamp_granularities' is not supported"),
        ({"include": ["logprobs"]}, "'include' is not supported"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"language": "xx"}, "does not know the language 'xx'"),
        ({"file": ("a.wav", b"")}, "empty"),
    ],
)
def test_what_is_not_honoured_is_refused(create, options, cause):
    with pytest.raises(openai.BadRequestError) as error:
        create(**options)
    assert cause in error.value.body["message"]


def test_a_file_that_is_only_named_is_not_opened(endpoint, tmp_path):
    (tmp_path / "a.flac").write_bytes(recording(1)[1])
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    status, answer = endpoint.call("/v1/audio/transcriptions", f"model=whisper-1&file={tmp_path}/a.flac", form)
    assert status == 400 and "No path or URL is opened" in answer["error"]["message"]
