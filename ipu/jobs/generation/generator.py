"""Generator: prompts in, text out."""

from __future__ import annotations

import reprlib
import threading
import time
from numbers import Integral
from typing import Any, Iterator, Sequence

from ipu.compiler import Plan
from ipu.errors import BadStop, DataError, Error
from ipu.files import PathLike
from ipu.jobs.generation.program import compile_generator
from ipu.jobs.generation.prompts import Prompts, each_prompt, is_chat
from ipu.jobs.generation.requests import Request, Result
from ipu.jobs.generation.sampling import Sampler, require_number
from ipu.jobs.generation.scheduler import Scheduler
from ipu.jobs.generation.text import TextStream
from ipu.models.transformer.generation import ENTRIES
from ipu.runtime import Device, Session

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


class Piece(str):
    """Some new text. `number` is its prompt's place in the list, and a prompt's last piece has the `result`."""

    number: int
    result: Result | None


class Generator:
    """A language model on a device, with room for `batch` texts at a time. Several threads may share it.

    Args:
        model: a name on the model hub, a folder of such files, or a folder that `save` wrote, which has its own
            value for each setting that is left out.
        max_length: the most tokens of a prompt and its continuation together. By default the model's context, up
            to 2,048.
        batch: how many texts it works on at once; 1 by default. Further prompts wait for a slot.
        ipus: split the layers over this many IPUs, or "auto" for the fewest that fit.
        tensor_parallel: split each layer over this many replicas, each with `ipus` IPUs; 1 by default. It is
            rounded up to a power of two.
        precision: "float32" (the default), "float16", or "int8" for 8-bit weights in float16 arithmetic.
        device: as for `Session`.
        chunk: how many tokens of a prompt go in at a time; 64 by default.
        chip: "gc200", "bow" (the default) or "c600".
        revision: a branch, tag or commit on the hub.
    """

    def __init__(
        self,
        model: PathLike,
        *,
        max_length: int | None = None,
        batch: int | None = None,
        ipus: int | str | None = "auto",
        tensor_parallel: int | None = None,
        precision: str | None = None,
        device: str | Device = "auto",
        chunk: int | None = None,
        chip: str | None = None,
        revision: str | None = None,
    ) -> None:
        layout: Any = {"max_length": max_length, "batch": batch, "chunk": chunk, "tensor_parallel": tensor_parallel}
        self._program = program = compile_generator(
            model, **layout, precision=precision, revision=revision, ipus=ipus, chip=chip
        )
        self.name, self.bundle = program.files.name, program.bundle
        self.max_length, self.batch = program.layout.max_length, program.layout.batch
        self._prompts = Prompts(program.files, program.config, self.max_length)
        self.session = Session(program.bundle, subgraph=ENTRIES, device=device)
        self._scheduler = Scheduler(self.session, program.config, program.layout)
        self._lock, self._closed = threading.RLock(), False

    @property
    def plan(self) -> Plan:
        """The stages, with their estimated time and memory."""
        return self._program.plan

    @property
    def chats(self) -> bool:
        """Whether the model has a chat template."""
        return self._prompts.has_template

    def save(self, folder: PathLike) -> None:
        """Write the bundle and, beside it, the tokeniser and the settings."""
        self._program.save(folder)

    def generate(
        self,
        prompts: Any,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
    ) -> list[Result]:
        """One result for each prompt. All are checked before any is begun.

        Args:
            prompts: a list of prompts, or one. A string is continued as it stands, and so is a list of token ids.
                A list of messages, each with a "role" and a "content", goes through the model's chat template.
            max_new_tokens: by default, as many as `max_length` leaves room for.
            temperature: 0 takes the likeliest token each time.
            top_k: draw only among that many of the likeliest; 0 is all.
            top_p: and only among the fewest of those whose probabilities sum to this.
            stop: strings that end the text, and are left out of it. One may spell a special token.
            seed: makes the draws repeatable. Each prompt starts from it, whatever else is in the batch.
        """
        options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "stop": stop, "seed": seed}
        pieces = self.stream(prompts, max_new_tokens=max_new_tokens, **options)
        results = {piece.number: piece.result for piece in pieces if piece.result}
        return [results[number] for number in sorted(results)]

    def stream(self, prompts: Any, **options: Any) -> Iterator[Piece]:
        """As `generate`, but yields the text as it comes, in whole characters. Closing it frees its slots."""
        requests, several = [], each_prompt(prompts)
        for number, prompt in enumerate(several):
            try:
                requests.append(self.request(prompt, **options))
            except DataError as error:
                raise DataError(f"prompts[{number}]: {error}") if several[1:] else error from None
        return self._pieces(requests)

    def _pieces(self, requests: list[Request]) -> Iterator[Piece]:
        fresh = enumerate(requests)
        running: dict[Request, list[int]] = {}  # each, to its number and how many of its pieces have been yielded
        try:
            while True:
                while len(running) < self.batch and (item := next(fresh, None)):
                    running[item[1]] = [item[0], 0]
                    self.submit(item[1])
                if not running:
                    return
                with self._lock:  # another thread may be the one that steps
                    self.step()
                    pieces = [self._news(request, running) for request in list(running)]
                yield from (piece for piece in pieces if piece or piece.result)
        finally:
            for request in running:
                self.cancel(request)

    def _news(self, request: Request, running: dict[Request, list[int]]) -> Piece:
        if request.error:
            raise request.error
        piece = Piece("".join(request.pieces[running[request][1] :]))
        piece.number, piece.result, running[request][1] = running[request][0], request.result, len(request.pieces)
        if request.done:
            del running[request]
        return piece

    def request(
        self,
        prompt: Any,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        stop: str | Sequence[str] | None = (),
        seed: int | None = None,
    ) -> Request:
        """Check and tokenise one prompt. With `submit`, `step` and `cancel`, this is for a server's own loop."""
        most = self.max_length if max_new_tokens is None else max_new_tokens
        require_number("max_new_tokens", most, Integral)
        sampler, stops, chat = Sampler(temperature, top_k, top_p, seed), _stops(stop), is_chat(prompt)
        if stops and not self._prompts.has_tokenizer:
            raise BadStop(f"{self.name} has no tokeniser, so it cannot stop at a string.")
        ids = self._prompts.encode(prompt)
        text = TextStream(self._prompts.decode, () if chat else ids, stops)
        return Request(ids, min(most, self.max_length - len(ids)), sampler, text, self._prompts.end_tokens(chat, stops))

    def submit(self, request: Request) -> None:
        if request.submitted:
            raise Error("This request has been submitted already. Make another with Generator.request.")
        request.submitted = time.perf_counter()
        self._scheduler.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """Its slot is free from the next step on."""
        request.done = True

    @property
    def busy(self) -> bool:
        return self._scheduler.busy

    def step(self) -> list[tuple[Request, str]]:
        """Fill the free slots and run the device. Gives each request that got a token or ended, with its new text."""
        with self._lock:
            if self._closed:
                raise Error("The generator is closed")
            return self._scheduler.step()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self.session.close()

    def __enter__(self) -> Generator:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _stops(stop: Any) -> list[str]:
    stops = [] if stop is None else list(stop) if isinstance(stop, (list, tuple, set, frozenset)) else [stop]
    if len(stops) > MAX_STOPS or not all(isinstance(each, str) and 0 < len(each) <= MAX_STOP_LENGTH for each in stops):
        raise BadStop(
            f"stop must be up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH:,} characters, not {reprlib.repr(stop)}."
        )
    return stops
