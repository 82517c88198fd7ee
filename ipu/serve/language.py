"""A language model's requests, which join its running batch."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import AsyncIterator, NamedTuple, Sequence

from ipu.jobs.generation import Generator, Request, Result
from ipu.serve.service import Service
from ipu.serve.worker import Job, Worker


class News(NamedTuple):
    number: int  # of the prompt
    text: str
    result: Result | None  # with its last text


class _Texts(Job):
    """The prompts of one request. Once it has ended, in whatever way, their slots are free."""

    def __init__(self, requests: Sequence[Request], generator: Generator) -> None:
        super().__init__()
        self.numbers = {request: number for number, request in enumerate(requests)}
        self.news: asyncio.Queue[News | None] = asyncio.Queue()
        self.is_submitted, self.unfinished = False, len(requests)
        self._loop, self._generator = asyncio.get_running_loop(), generator
        self.future.add_done_callback(self._end)

    def tell(self, news: News | None) -> None:
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self.news.put_nowait, news)

    def _end(self, future: object) -> None:
        for request in self.numbers:
            self._generator.cancel(request)
        self.tell(None)


class ServedGenerator(Worker[_Texts]):
    def __init__(self, service: Service, generator: Generator) -> None:
        self.generator = generator
        self.usage = "/v1/chat/completions" if generator.chats else "/v1/completions"
        self.summary = f"The model has {generator.batch} slots of {generator.max_length:,} tokens."
        self._owners: dict[Request, _Texts] = {}
        super().__init__(service)

    async def texts(self, requests: Sequence[Request]) -> AsyncIterator[News]:
        """The text as it comes. Closing the iterator, or cancelling whoever waits on it, ends the requests."""
        job = _Texts(requests, self.generator)
        outcome = self.submit(job)
        try:
            while (news := await job.news.get()) is not None:
                yield news
            await outcome
        finally:
            outcome.cancel()

    def turn(self) -> None:
        for job in (job for job in self.pending() if not job.is_submitted):
            job.is_submitted = True
            self._owners.update(dict.fromkeys(job.numbers, job))
            for request in job.numbers:
                self.generator.submit(request)
        try:
            with self.metrics.steps.time():
                pieces = self.generator.step()
        except Exception:
            pieces = [(request, "") for request in self._owners if request.error]
            if not pieces:
                raise
        for request, text in pieces:
            self._hand_over(request, text)
        self._owners = {request: job for request, job in self._owners.items() if not job.future.done()}

    def _hand_over(self, request: Request, text: str) -> None:
        job = self._owners.get(request)
        if job is None:
            return
        if request.error:
            job.fail(request.error)
            return
        if len(request.token_ids) == 1:
            self.started([job])
        if text or request.result:
            job.tell(News(job.numbers[request], text, request.result))
        if request.result:
            self.metrics.tokens.labels("prompt").inc(len(request.prompt_ids))
            self.metrics.tokens.labels("completion").inc(len(request.token_ids))
            job.unfinished -= 1
            if not job.unfinished:
                job.finish(None)

    def close(self) -> None:
        super().close()
        self.generator.close()
