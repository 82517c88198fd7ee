"""One prompt on its way to a result."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Container

from ipu.jobs.generation.sampling import Sampler
from ipu.jobs.generation.text import TextStream


@dataclass
class Result:
    """What was generated for one prompt.

    Attributes:
        text: without the prompt, special tokens or a stop string.
        token_ids: the new tokens, with the end token if one came.
        finish_reason: "stop" at an end token or a stop string, "length" at `max_new_tokens` or `max_length`.
        prompt_tokens: how many tokens the prompt had.
        first_token_seconds: from when the request was submitted.
        tokens_per_second: after the first token, or None if no second one came.
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    prompt_tokens: int = 0
    first_token_seconds: float | None = field(default=None, compare=False)
    tokens_per_second: float | None = field(default=None, compare=False)


class Request:
    """Made by `Generator.request`. Once it is `done`, it has a `result` or an `error`, unless it was cancelled."""

    def __init__(self, ids: list[int], most: int, sampler: Sampler, text: TextStream, ends: Container[int]) -> None:
        self.prompt_ids, self.sampler = ids, sampler
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        self.result: Result | None = None
        self.error: BaseException | None = None
        self.done, self.submitted = False, 0.0
        self._most, self._text, self._ends, self._first = most, text, ends, 0.0
        if not most:
            self._finish("length")

    def add(self, token: int) -> str:
        """Take the next token, and give the text that it completes."""
        self._first = self._first or time.perf_counter()
        self.token_ids.append(token)
        piece = "" if token in self._ends else self._text.add(token)
        is_over = token in self._ends or self._text.stopped or len(self.token_ids) == self._most
        piece += self._text.finish() if is_over else ""
        self.pieces.append(piece)
        if is_over:
            self._finish("stop" if token in self._ends or self._text.stopped else "length")
        return piece

    def _finish(self, reason: str) -> None:
        count = len(self.token_ids)
        wait = self._first - self.submitted if count else None
        rate = (count - 1) / (time.perf_counter() - self._first) if count > 1 else None
        self.result = Result("".join(self.pieces), self.token_ids, reason, len(self.prompt_ids), wait, rate)
        self.done = True
