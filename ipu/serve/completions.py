"""OpenAI's /v1/models, /v1/completions and /v1/chat/completions."""

from __future__ import annotations

import time
import uuid
from typing import Any, AsyncIterator, Iterable, Sequence

import pydantic_core
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ipu.errors import DataError
from ipu.jobs import generation
from ipu.serve.errors import Refused
from ipu.serve.gate import openai_error, refusal_for
from ipu.serve.language import News, ServedGenerator
from ipu.serve.openai_requests import Chat, Completion, Sampling
from ipu.serve.service import Service
from ipu.serve.web import json_response, parse_json, read_body, while_connected


class Completions:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "ipu-deploy"}
        self.routes = [
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/v1/completions", self.completions, methods=["POST"]),
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
        ]

    async def models(self, request: Request) -> Response:
        self._service.loaded()
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._service.check_name(request.path_params["name"])
        self._service.loaded()
        return json_response(self._card)

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, Completion)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, Chat)

    async def _answer(self, request: Request, kind: type[Sampling]) -> Response:
        service = self._service
        model = service.model_as(ServedGenerator)
        body = await read_body(request, service.max_body)
        asked, requests = await run_in_threadpool(self._read, model, kind, body)
        answer = _Answer(service.name, kind is Chat)
        if asked.stream:
            with_usage = bool(asked.stream_options and asked.stream_options.include_usage)
            return _Events(answer.chunks(model.texts(requests), with_usage), service)
        return json_response(await while_connected(request, answer.whole(model.texts(requests))))

    def _read(self, model: ServedGenerator, kind: type[Sampling], body: bytes) -> tuple[Sampling, list[Any]]:
        asked = kind.read(parse_json(body))
        self._service.check_name(asked.model)
        prompts, options, most = asked.prompts(), asked.options(), self._service.max_queue
        field = "messages" if kind is Chat else "prompt"
        if len(prompts) > most:
            raise Refused(f"A request may have {most:,} prompts, not {len(prompts):,}.", param=field)
        try:
            return asked, [model.generator.request(prompt, **options) for prompt in prompts]
        except DataError as error:
            code = "context_length_exceeded" if "max_length is" in str(error) else None
            raise Refused(str(error), param="stop" if str(error).startswith("stop") else field, code=code) from None


class _Answer:
    """The objects of one completion."""

    def __init__(self, name: str, is_chat: bool) -> None:
        self._is_chat = is_chat
        identity = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._fields = {"id": identity, "created": int(time.time()), "model": name}

    def _object(self, choices: Iterable[Any], is_chunk: bool, **more: Any) -> dict[str, Any]:
        kind = "chat.completion" + ".chunk" * is_chunk if self._is_chat else "text_completion"
        return {**self._fields, "object": kind, "choices": list(choices), **more}

    async def whole(self, texts: AsyncIterator[News]) -> dict[str, Any]:
        results = dict(sorted([(news.number, news.result) async for news in texts if news.result]))

        def content(text: str) -> dict[str, Any]:
            return {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}

        choices = (_choice(number, x.finish_reason, **content(x.text)) for number, x in results.items())
        return self._object(choices, False, usage=_usage(list(results.values())))

    async def chunks(self, texts: AsyncIterator[News], with_usage: bool) -> AsyncIterator[dict[str, Any]]:
        def chunk(number: int, reason: str | None, **delta: str) -> dict[str, Any]:
            content: Any = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
            return self._object([_choice(number, reason, **content)], True, **({"usage": None} if with_usage else {}))

        results = []
        if self._is_chat:
            yield chunk(0, None, role="assistant", content="")
        async for number, text, result in texts:
            if text:
                yield chunk(number, None, content=text)
            if result:
                results.append(result)
                yield chunk(number, result.finish_reason)
        if with_usage:
            yield self._object([], True, usage=_usage(results))


def _choice(number: int, reason: str | None, **content: Any) -> dict[str, Any]:
    return {"index": number, **content, "logprobs": None, "finish_reason": reason}


def _usage(results: Sequence[generation.Result]) -> dict[str, int]:
    prompt, completion = sum(x.prompt_tokens for x in results), sum(len(x.token_ids) for x in results)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class _Events(Response):
    """Server-sent events. Starlette's own stream may not notice that a client has left until it has more to send."""

    def __init__(self, events: AsyncIterator[Any], service: Service) -> None:
        self._events, self._service = events, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(Request(scope, receive), self._write(send))

    async def _write(self, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for event in self._events:
                await write(pydantic_core.to_json(event))
        except Exception as error:  # too late for a status, and OpenAI's clients raise it from here
            await write(pydantic_core.to_json(openai_error(refusal_for(error, self._service))))
        await write(b"[DONE]", more=False)
