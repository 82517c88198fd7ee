"""Showing names from users' files on a terminal, which would obey the control characters in them."""

from __future__ import annotations

import re

# Control characters, line separators, and the marks that reverse the direction of what follows.
_CONTROLS = re.compile("[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str, *, keep: str = "") -> str:
    """`text` with each control character, but for those in `keep`, written as Python would escape it."""
    return _CONTROLS.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)
