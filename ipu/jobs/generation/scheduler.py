"""Requests in the slots of a batch. One joins as soon as another ends, and each has its own position."""

from __future__ import annotations

import functools
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Iterator

import numpy as np

from ipu.errors import Error
from ipu.jobs.generation.requests import Request
from ipu.models.transformer.cache import ring_length
from ipu.models.transformer.config import Config
from ipu.models.transformer.generation import PAGES, Layout
from ipu.runtime import Session


@dataclass
class _Slot:
    number: int
    request: Request | None = None
    position: int = 0  # how many tokens its cache holds
    chunks: list[int] = field(default_factory=list)  # the first of those, which came in whole chunks
    # A masked value still counts if it is NaN. So finite logits show that nothing in the slot can harm a request.
    is_finite: bool = True

    @property
    def is_free(self) -> bool:
        return self.request is None or self.request.done


class Scheduler:
    """A prompt's last token goes through `decode`, so that `prefill` needs no output layer."""

    def __init__(self, session: Session, config: Config, layout: Layout) -> None:
        self._session, self._layout, self._vocabulary = session, layout, config.vocabulary
        self._slots = [_Slot(number) for number in range(layout.batch)]
        self.waiting: deque[Request] = deque()
        # Chunks that a slot holds are those that another prompt with that start would get, to the bit, unless they
        # depend on its length or a window has moved past them.
        longest = layout.max_length
        rings = (ring_length(layer.window, longest, layout.chunk) for layer in config.layers)
        self._reuses = min(config.steady, *rings) >= longest

    @property
    def busy(self) -> bool:
        return bool(self.waiting) or not all(slot.is_free for slot in self._slots)

    def step(self) -> list[tuple[Request, str]]:
        """A chunk for each slot that is still reading its prompt, and then a token for each of the others."""
        try:
            ended = list(self._admit())
            active = [(slot, slot.request) for slot in self._slots if slot.request and not slot.request.done]
            for slot, request in active:
                if slot.position < len(request.prompt_ids) - 1:
                    self._prefill(slot, request.prompt_ids)
            return ended + self._decode(active)
        except BaseException as error:  # the device may have stopped anywhere
            for slot in self._slots:
                if slot.request and not slot.request.done:
                    slot.request.error, slot.request.done = error, True
                slot.is_finite = False
            raise

    def _admit(self) -> Iterator[tuple[Request, str]]:
        """Yields those that have their result without a token."""
        while self.waiting:
            request, free = self.waiting[0], [slot for slot in self._slots if slot.is_free]
            if not free and not request.done:
                return
            self.waiting.popleft()
            if request.done:
                yield from [(request, "")] * bool(request.result)
                continue
            slot = max(free, key=functools.partial(self._reusable, request.prompt_ids))
            slot.request, slot.position = request, self._reusable(request.prompt_ids, slot)
            del slot.chunks[slot.position :]
            if not slot.is_finite:
                self._session.run({"slot": np.array(slot.number, np.int32)}, subgraph="clear")

    def _reusable(self, prompt: list[int], slot: _Slot) -> int:
        if not (self._reuses and slot.is_finite):
            return 0
        same = [a == b for a, b in zip(prompt[:-1], slot.chunks)]
        common = [*same, False].index(False)
        return common - common % self._layout.chunk

    def _prefill(self, slot: _Slot, prompt: list[int]) -> None:
        size = self._layout.chunk
        ids = prompt[slot.position : min(slot.position + size, len(prompt) - 1)]
        padded = ids + ids[-1:] * (size - len(ids))
        feeds: Any = {"ids": padded, "slot": slot.number, "start": slot.position, "length": len(prompt)}
        self._session.run({name: np.array(x, np.int32) for name, x in feeds.items()}, subgraph="prefill")
        slot.position, slot.is_finite = slot.position + len(ids), False
        slot.chunks += ids * (len(ids) == size)

    def _decode(self, active: list[tuple[_Slot, Request]]) -> list[tuple[Request, str]]:
        """Every slot computes. One that gets no token writes where its next will go, which nothing reads till then."""
        ready = [(slot, request) for slot, request in active if slot.position >= len(request.prompt_ids) - 1]
        if not ready:
            return []
        ids, sharpness = np.zeros(len(self._slots), np.int32), np.ones(len(self._slots), np.float32)
        for slot, request in active:
            ids[slot.number] = request.token_ids[-1] if request.token_ids else request.prompt_ids[slot.position]
            sharpness[slot.number] = request.sampler.sharpness
        positions = np.array([slot.position for slot in self._slots], np.int32)
        found = self._session.run({"ids": ids, "positions": positions, "sharpness": sharpness}, subgraph="decode")
        for slot, is_finite in zip(self._slots, np.isfinite(found["total"])):
            slot.is_finite = is_finite
        return [(request, self._take(slot, request, found)) for slot, request in ready]

    def _take(self, slot: _Slot, request: Request, found: Any) -> str:
        slot.position += 1
        if not slot.is_finite:
            advice = "Check its weights." if self._layout.precision == "float32" else "Try precision='float32'."
            request.error = Error(f"The model's logits after token {slot.position:,} are not finite. {advice}")
            request.done = True
            return ""
        candidates = (found[name][slot.number] for name in ("logits", "ids", "total"))
        return request.add(request.sampler.choose(*candidates, functools.partial(self._logits, slot)))  # type: ignore[call-arg]

    def _logits(self, slot: _Slot) -> np.ndarray:
        numbers = range(slot.number * PAGES, (slot.number + 1) * PAGES)
        pages = [self._session.run({"number": np.array(number, np.int32)}, subgraph="page") for number in numbers]
        return np.concatenate(pages)[: self._vocabulary]
