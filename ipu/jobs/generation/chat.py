"""A model's chat template, which is a stranger's program, rendered in Jinja's sandbox."""

from __future__ import annotations

import json
import reprlib
from datetime import datetime
from typing import Any, Mapping, Sequence

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ipu.errors import DataError

MAX_CHARACTERS = 2**25
_ASKED = {"add_generation_prompt": True, "tools": None, "documents": None}


class _Generation(Extension):
    """{% generation %} marks the assistant's part for training, and adds nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True)).set_lineno(line)


def _refuse(message: str) -> None:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own would escape it for HTML


class ChatTemplate:
    """It has the functions and settings that transformers gives a template."""

    def __init__(self, text: str, tokens: Mapping[str, str], source: str) -> None:
        extensions: Any = ["jinja2.ext.loopcontrols", _Generation]
        sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(tokens, raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        self._source = source
        try:
            self._template = sandbox.from_string(text)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise DataError(f"The chat template in {source} cannot be read: {error}") from None

    def render(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """Up to where the assistant's answer starts."""
        parts, size = [], 0
        try:
            for part in self._template.generate(messages=messages, **_ASKED):
                parts.append(part)
                size += len(part)
                if size > MAX_CHARACTERS:
                    _refuse(f"it gives over {MAX_CHARACTERS:,} characters")
        except Exception as error:  # a template can raise whatever Python does
            raise DataError(f"The chat template in {self._source} fails on these messages: {error}") from None
        return "".join(parts)


def checked_messages(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Each with its content as one string."""
    found = []
    for index, message in enumerate(messages):
        fields = dict(message) if isinstance(message, Mapping) else {}
        content = fields.get("content")
        if isinstance(content, list) and all(
            isinstance(x, Mapping) and isinstance(x.get("text"), str) for x in content
        ):
            content = "".join(part["text"] for part in content)
        if not (isinstance(fields.get("role"), str) and isinstance(content, str)):
            raise DataError(f"Message {index} must have a 'role' and a 'content' of text, not {reprlib.repr(message)}.")
        found.append({**fields, "content": content})
    return found
