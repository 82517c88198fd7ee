"""Going through one recording, a window at a time. It yields its needs, so that several can share a device."""

from __future__ import annotations

from typing import Any, Callable, Generator, NamedTuple, Union

import numpy as np

from ipu.data.mel import SAMPLE_RATE
from ipu.jobs.transcription.features import HOP, log_mel
from ipu.jobs.transcription.rules import Found, next_token
from ipu.jobs.transcription.transcript import Segment, Transcript
from ipu.models.whisper.config import Sizes, Tokens

Need = Union[np.ndarray, int]  # features to encode, or the next token to decode, for which it is sent a Found
_TICK = 2  # frames to a timestamp
_SILENT = 2e-4  # of full scale: the last few bits of 16
_NO_SPEECH, _UNSURE = 0.6, -1.0  # OpenAI's thresholds, for the probability of that token and the mean log probability


class Asked(NamedTuple):
    language: str | None
    task: str
    timestamps: bool


class Listener:
    def __init__(self, sizes: Sizes, tokens: Tokens, decode: Callable[[list[int]], str], asked: Asked) -> None:
        self._sizes, self._tokens, self._decode, self._asked = sizes, tokens, decode, asked
        self._language = asked.language if tokens.languages else "en"

    def listen(self, samples: np.ndarray) -> Generator[Need, Any, Transcript]:
        size, duration = 2 * self._sizes.max_source_positions, len(samples) / SAMPLE_RATE
        features, frames = log_mel(samples, self._sizes.num_mel_bins, size), len(samples) // HOP
        segments, start = [], 0
        while start < frames:
            length, written = min(size, frames - start), []
            if np.abs(samples[start * HOP : (start + length) * HOP]).max() >= _SILENT:
                window = features[:, start : start + size]
                yield np.pad(window, [(0, 0), (0, size - window.shape[1])])
                written = yield from self._write()
            parts, used = self._cut(written, length)
            for first, last, ids in parts:
                begin, end = (min((start + frame) * HOP / SAMPLE_RATE, duration) for frame in (first, last))
                segments.append(Segment(begin, end, self._text(ids), ids))
            start += used
        return Transcript(
            self._text([x for each in segments for x in each.token_ids]), self._language, duration, segments
        )

    def _text(self, ids: list[int]) -> str:
        return self._decode([token for token in ids if token < self._tokens.eos_token_id]).strip()

    def _write(self) -> Generator[Need, Found, list[int]]:
        """The tokens for a window, without the end token. None if it holds no speech."""
        tokens, asked = self._tokens, self._asked
        found = yield tokens.decoder_start_token_id
        seems_empty, languages = found.chance(tokens.no_speech, tokens) > _NO_SPEECH, tokens.languages
        language = self._language or max(
            languages, key=lambda code: found.others[languages[code] - tokens.eos_token_id]
        )
        prompt = [languages[language], tokens.task_to_id[asked.task]] if languages else []
        prompt += [tokens.no_timestamps_token_id] * (not asked.timestamps)
        for token in prompt:
            found = yield token
        written: list[int] = []
        score, room = 0.0, self._sizes.max_target_positions - len(prompt) - 1
        while True:
            token, chance = next_token(found, written, tokens, asked.timestamps)
            score += chance
            written += [token] * (token != tokens.eos_token_id)
            if token == tokens.eos_token_id or len(written) >= room:
                break
            found = yield token
        if seems_empty and score / (len(written) + 1) < _UNSURE:
            return []
        self._language = language
        return written

    def _cut(self, written: list[int], length: int) -> tuple[list[tuple[int, int, list[int]]], int]:
        """Each segment's first and last frame and its tokens, and how many frames they settle.

        Two times in a row part segments. Text after the last such pair may be cut off by the window's end, so it is
        heard again, unless a time closes it.
        """
        times = [_TICK * (token - self._tokens.first_timestamp) for token in written]  # below 0 for other tokens
        cuts = [place for place in range(1, len(times)) if min(times[place - 1 : place + 1]) >= 0]
        if not cuts:
            return [(0, max(*times, 0) or length, written)] if written else [], length
        is_closed = times[-2] < 0 <= times[-1]
        ends = [*cuts, len(written)] if is_closed else cuts
        parts = [(max(times[a], 0), times[b - 1], written[a:b]) for a, b in zip([0, *ends], ends)]
        return parts, length if is_closed else parts[-1][1] or length
