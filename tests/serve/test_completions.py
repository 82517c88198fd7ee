"""A language model through OpenAI's own client. transformers says what the text must be."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

openai = pytest.importorskip("openai")
transformers = pytest.importorskip("transformers")

import ipu
from support.decoders import TEMPLATE, greedy, write_decoder
from support.serving import serving, until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions
NAME = "owner/tiny"
MESSAGES = [{"role": "system", "content": "Be"}, {"role": "user", "content": "Hé"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="module")
def reference(folder):
    """From a prompt and a limit to the text, the finish reason and the two counts of tokens."""
    model, specials = write_decoder(folder, "llama", num_hidden_layers=1), {"bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"), **specials)
    tokenizer.chat_template = TEMPLATE

    def expected(prompt, count):
        text = prompt if isinstance(prompt, str) else tokenizer.apply_chat_template(prompt, tokenize=False)
        ids = tokenizer.encode(text, add_special_tokens=False)
        new = greedy(model, ids, min(count, 64 - len(ids)))
        return tokenizer.decode(new, skip_special_tokens=True), "stop" if 258 in new else "length", len(ids), len(new)

    return expected


@pytest.fixture(scope="module")
def endpoint(folder, reference):
    with serving(folder, "--name", NAME, "--batch", 2) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def client(endpoint):
    with endpoint.openai() as client:
        yield client


def complete(client, prompt="The", **options):
    return client.completions.create(**{"model": NAME, "prompt": prompt, "temperature": 0, **options})


def chat(client, **options):
    return client.chat.completions.create(**{"model": NAME, "messages": MESSAGES, "temperature": 0, **options})


def counts(usage):
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return usage.prompt_tokens, usage.completion_tokens


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(NAME).id] == [NAME]
    with pytest.raises(openai.NotFoundError, match=NAME) as error:
        complete(client, model="gpt-4")
    assert error.value.code == "model_not_found"


@pytest.mark.parametrize(("options", "count"), [({}, 16), ({"max_tokens": 5}, 5), ({"max_tokens": 999}, 999)])
def test_a_completion(client, reference, options, count):
    answer = complete(client, **options)
    assert (answer.choices[0].text, answer.choices[0].finish_reason, *counts(answer.usage)) == reference("The", count)
    assert (answer.object, answer.model) == ("text_completion", NAME)


def test_more_prompts_than_slots_whole_and_streamed(client, reference):
    prompts = ["A", "Long ago and far away", "é", "B", "Then"]
    expected = [reference(prompt, 7) for prompt in prompts]
    answer = complete(client, prompts, max_tokens=7)
    assert [(x.index, x.text, x.finish_reason) for x in answer.choices] == [(i, *x[:2]) for i, x in enumerate(expected)]
    assert counts(answer.usage) == (sum(x[2] for x in expected), sum(x[3] for x in expected))
    choices = [chunk.choices[0] for chunk in complete(client, prompts, max_tokens=7, stream=True)]
    assert ["".join(x.text for x in choices if x.index == index) for index in range(5)] == [x[0] for x in expected]
    assert sorted(x.index for x in choices if x.finish_reason) == list(range(5))


def test_token_ids_and_no_tokens(client, reference):
    assert complete(client, [32]).choices[0].text == complete(client, [[32]]).choices[0].text == reference("A", 16)[0]
    answer = complete(client, max_tokens=0)
    assert (answer.choices[0].text, answer.choices[0].finish_reason, *counts(answer.usage)) == ("", "length", 3, 0)


def test_a_chat_whole_and_streamed(client, reference):
    expected, answer = reference(MESSAGES, 9), chat(client, max_completion_tokens=9)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, *counts(answer.usage)) == expected
    *chunks, last = chat(client, max_tokens=9, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (text, chunks[-1].choices[0].finish_reason, *counts(last.usage)) == expected
    assert chunks[0].choices[0].delta.role == choice.message.role == "assistant" and last.choices == []
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}


def test_other_spellings_of_a_conversation(client, reference):
    first = chat(client, max_tokens=2).choices[0].message
    parts = [{"type": "text", "text": "H"}, {"type": "text", "text": "é"}]
    given = [{"role": "developer", "content": "Be"}, first.model_dump(), {"role": "user", "content": parts}]
    plain = [MESSAGES[0], {"role": "assistant", "content": first.content}, MESSAGES[1]]
    assert chat(client, messages=given).choices[0].message.content == reference(plain, 64)[0]


def test_stop_and_seed(client, reference):
    text = complete(client, temperature=2, seed=0, max_tokens=40).choices[0].text
    stop = next(character for character in text[3:] if character.isascii() and character not in text[:3])
    (choice,) = complete(client, temperature=2, seed=0, max_tokens=40, stop=["never", stop]).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")
    drawn = [complete(client, temperature=openai.omit, seed=seed).choices[0].text for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    for narrow in ({"top_p": 1e-6}, {"extra_body": {"top_k": 1}}):
        assert complete(client, temperature=2, **narrow).choices[0].text == reference("The", 16)[0]


def test_values_that_ask_for_nothing_are_taken(client, reference):
    idle = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "user": "a", "reasoning_effort": None}
    assert chat(client, **idle).choices[0].message.content == reference(MESSAGES, 64)[0]


@pytest.mark.parametrize(
    ("call", "options", "param"),
    [
        (complete, {"n": 2}, "n"),
        (complete, {"logprobs": 0}, "logprobs"),
        (complete, {"echo": True}, "echo"),
        (complete, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (complete, {"extra_body": {"min_p": 0.1}}, "min_p"),
        (complete, {"temperature": 3}, "temperature"),
        (complete, {"max_tokens": -1}, "max_tokens"),
        (complete, {"stop": [7]}, "stop"),
        (complete, {"stream_options": {"include_usage": True}}, "stream_options"),
        (complete, {"prompt": []}, "prompt"),
        (complete, {"prompt": [999]}, "prompt"),
        (complete, {"prompt": [MESSAGES]}, "prompt"),
        (chat, {"logit_bias": {"5": 1}}, "logit_bias"),
        (chat, {"response_format": {"type": "json_object"}}, "response_format"),
        (chat, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        (chat, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        (chat, {"messages": []}, "messages"),
        (chat, {"messages": ["Hi"]}, "messages.0"),
        (chat, {"messages": [{"role": "tool", "content": ""}]}, "messages.0.role"),
        (chat, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
    ],
)
def test_what_is_not_honoured_is_refused(client, call, options, param):
    with pytest.raises(openai.BadRequestError) as error:
        call(client, **options)
    assert (error.value.param, error.value.type) == (param, "invalid_request_error")


def test_a_prompt_that_is_too_long_and_other_bad_requests(client, endpoint):
    with pytest.raises(openai.BadRequestError, match=r"70 tokens.*64") as error:
        complete(client, "a" * 70, stream=True)
    assert error.value.code == "context_length_exceeded"
    assert "not valid JSON" in endpoint.call("/v1/completions", b"{")[1]["error"]["message"]
    assert "/v1/chat/completions" in endpoint.call(f"/v2/models/{NAME}/infer", {})[1]["error"]


def test_a_saved_generator_keeps_its_own_settings(folder, reference, tmp_path):
    with ipu.Generator(folder, batch=3, max_length=32, device="sim") as generator:
        generator.save(tmp_path / "saved")
    with serving(tmp_path / "saved") as endpoint, endpoint.openai() as client:
        assert "3 slots of 32 tokens" in endpoint.service.model.summary
        assert complete(client, model="saved").choices[0].text == reference("The", 16)[0]


@pytest.fixture
def steps(endpoint, monkeypatch):
    """The generator takes a step for each release of this semaphore."""
    generator, allowed = endpoint.service.model.generator, threading.Semaphore(0)
    usual = generator.step
    monkeypatch.setattr(generator, "step", lambda: allowed.acquire() and usual())
    yield allowed
    monkeypatch.undo()
    allowed.release()


def test_a_request_joins_a_running_batch_and_takes_the_slot_of_one_that_left(client, endpoint, reference, steps):
    assert reference("The", 40)[3] == 40
    staying, leaving = (complete(client, max_tokens=40, stream=True) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        late = pool.submit(complete, client, "A", max_tokens=3)
        until(lambda: endpoint.metric("ipu_queue_length") == 3)
        for _ in range(4):
            steps.release()
        leaving.close()
        until(lambda: endpoint.metric("ipu_queue_length") == 2)
        for _ in range(6):
            steps.release()
        assert late.result(30).choices[0].text == reference("A", 3)[0]
    for _ in range(40):
        steps.release()
    assert "".join(chunk.choices[0].text for chunk in staying) == reference("The", 40)[0]


def test_a_failure_midway_reaches_the_client_and_the_server_goes_on(client, endpoint, reference, monkeypatch):
    def fail(*arguments, **options):
        raise RuntimeError

    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="failed with RuntimeError"):
        patch.setattr(endpoint.service.model.generator.session, "run", fail)
        list(chat(client, stream=True))
    assert complete(client).choices[0].text == reference("The", 16)[0]
