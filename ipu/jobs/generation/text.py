"""From tokens to text as they come: whole characters only, and nothing of a stop string."""

from __future__ import annotations

from typing import Callable, Sequence

_BROKEN = "\ufffd"  # what a tokeniser decodes a part of a character to
_CONTEXT = 8  # tokens


class TextStream:
    """A token's text depends on those before it, so each is decoded behind the last that gave any.

    Args:
        before: the tokens that the text continues.
    """

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        self._context, self._pending, self._held = list(before[-_CONTEXT:]), [], ""  # type: ignore[var-annotated]
        while self._context and _BROKEN in decode(self._context):
            del self._context[0]
        self.stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self._pending.append(token)
        text = self._new_text()
        if not text:
            return ""
        if text.endswith(_BROKEN):  # its whole characters may end the text already
            is_end = any(stop in self._held + text.rstrip(_BROKEN) for stop in self._stops)
            return self._release(text) if is_end else ""
        self._context, self._pending = self._pending, []
        return self._release(text)

    def finish(self) -> str:
        """All that was held back."""
        return "" if self.stopped else self._release(self._new_text()) + self._held

    def _new_text(self) -> str:
        known, whole = self._decode(self._context), self._decode(self._context + self._pending)
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._pending)

    def _release(self, text: str) -> str:
        text = self._held + text
        found = [place for place in map(text.find, self._stops) if place >= 0]
        self.stopped = bool(found)
        if found:
            self._held = ""
            return text[: min(found)]
        places = range(max(len(text) - max(map(len, self._stops), default=0), 0), len(text))
        end = next((at for at in places if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        self._held = text[end:]
        return text[:end]
