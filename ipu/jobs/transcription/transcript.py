"""What was said, and when."""

from __future__ import annotations

import html
from dataclasses import dataclass


@dataclass
class Segment:
    """`start` and `end` are in seconds. `token_ids` include the timestamps."""

    start: float
    end: float
    text: str
    token_ids: list[int]


@dataclass
class Transcript:
    """`language` is a code such as "en", or None if there was no sound to tell it from."""

    text: str
    language: str | None
    duration: float
    segments: list[Segment]

    @property
    def token_ids(self) -> list[int]:
        return [token for segment in self.segments for token in segment.token_ids]

    def srt(self) -> str:
        # SubRip has no escapes, so what would open a tag or pass for a line of times is spaced out.
        cues = (
            (times, text.replace("-->", "-- >").replace("<", "< ").replace("{\\", "{ \\"))
            for times, text in self._cues(",")
        )
        return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(cues, start=1))

    def vtt(self) -> str:
        return "WEBVTT\n\n" + "".join(f"{times}\n{html.escape(text, False)}\n\n" for times, text in self._cues("."))

    def _cues(self, point: str) -> list[tuple[str, str]]:
        spoken = (segment for segment in self.segments if segment.text.strip())
        return [(f"{_clock(x.start, point)} --> {_clock(x.end, point)}", " ".join(x.text.split())) for x in spoken]


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
