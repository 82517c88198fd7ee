"""From a string, token ids or chat messages to the tokens that the model reads."""

from __future__ import annotations

import re
import reprlib
import uuid
from functools import cached_property
from numbers import Integral
from typing import Any, Container, Mapping

import numpy as np
from tokenizers import Tokenizer

from ipu.errors import DataError, PromptTooLong
from ipu.jobs.generation.chat import ChatTemplate, checked_messages
from ipu.jobs.published import GENERATION, SPECIAL_TOKENS, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, Published
from ipu.models.transformer.config import Config
from ipu.nested import map_leaves

_LONGEST_TOKEN = 256  # characters; so a text with more for each place of the cache is refused untokenised


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, (list, tuple)) and any(isinstance(item, Mapping) for item in prompt)


def each_prompt(prompts: Any) -> list[Any]:
    """A list of prompts, from one or from several."""
    if isinstance(prompts, (str, bytes, Mapping)) or not np.iterable(prompts):
        return [prompts]
    items = list(prompts)
    return [items] if is_chat(items) or (items and isinstance(items[0], Integral)) else items


class Prompts:
    """Without a tokeniser, only token ids can be given, and the text is empty."""

    def __init__(self, files: Published, config: Config, max_length: int) -> None:
        self._files, self._config, self._max_length = files, config, max_length
        self._tokenizer = files.tokenizer(specials=True) if files.has(TOKENIZER) else None
        self.has_tokenizer = self._tokenizer is not None
        self._settings = files.table(TOKENIZER_CONFIG)
        self._tokens = {
            key: token
            for key, value in {**files.table(SPECIAL_TOKENS), **self._settings}.items()
            if key.endswith("_token")
            and isinstance(token := value.get("content") if isinstance(value, dict) else value, str)
        }
        given = files.generation_settings().get("eos_token_id")
        ends = config.end_tokens if given is None else given if isinstance(given, list) else [given]
        if not all(type(token) is int for token in ends):
            raise DataError(f"{files.name}: eos_token_id in {GENERATION} must be whole numbers, not {given!r}.")
        self._ends = list(ends)

    def end_tokens(self, chat: bool, stops: Container[str]) -> frozenset[int]:
        """A template ends a turn with the tokeniser's end token, which some configs do not list.

        A special token has no text, so one that a stop string spells is an end token too.
        """
        own = self._tokenizer.token_to_id(self._tokens.get("eos_token", "")) if chat and self._tokenizer else None
        spelt = (token for text, token in self._special_ids.items() if text in stops)
        return frozenset([*self._ends, *spelt, *([] if own is None else [own])])

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids) if self._tokenizer else ""

    def encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            ids = self._needed().encode(self._checked(prompt)).ids
        elif is_chat(prompt):
            ids = self._chat(checked_messages(prompt))
        elif isinstance(prompt, (list, tuple, range)) or getattr(prompt, "ndim", 0) == 1:
            ids = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
        else:
            raise DataError(
                f"A prompt is a string, a list of token ids or a list of messages, not {reprlib.repr(prompt)}."
            )
        if len(ids) > self._max_length:
            raise self._too_long(f"{len(ids)} tokens")
        start = self._config.start_token
        ids = ids or (self._ends[:1] if start is None else [start])
        if not ids:
            raise DataError(f"The prompt is empty, and {self._files.name} has no start token. Give it some text.")
        for token in ids:
            if (
                isinstance(token, bool)
                or not isinstance(token, Integral)
                or not 0 <= int(token) < self._config.vocabulary
            ):
                raise DataError(
                    f"The prompt has the token {reprlib.repr(token)}, and those of {self._files.name} are whole "
                    f"numbers from 0 to {self._config.vocabulary - 1}."
                )
        return list(map(int, ids))

    def _too_long(self, size: str) -> DataError:
        return PromptTooLong(
            f"The prompt has {size}, and max_length is {self._max_length} tokens. Shorten it, or raise max_length."
        )

    def _checked(self, text: str) -> str:
        if len(text) > _LONGEST_TOKEN * max(self._max_length, 4096):
            raise self._too_long(f"{len(text)} characters")
        try:
            text.encode()
        except UnicodeError as error:
            raise DataError(f"The prompt is not valid Unicode: {error}") from None
        return text

    def _needed(self) -> Tokenizer:
        if self._tokenizer is None:
            raise DataError(f"{self._files.name} has no {TOKENIZER}, so its prompts must be lists of token ids.")
        return self._tokenizer

    @property
    def has_template(self) -> bool:
        return self._files.has(TEMPLATE) or bool(self._settings.get("chat_template"))

    @cached_property
    def _template(self) -> ChatTemplate:
        if self._files.has(TEMPLATE):
            return ChatTemplate(self._files.text(TEMPLATE), self._tokens, f"{self._files.name}/{TEMPLATE}")
        text = self._settings.get("chat_template")
        if isinstance(text, list):
            text = next((x.get("template") for x in text if isinstance(x, dict) and x.get("name") == "default"), None)
        if not text or not isinstance(text, str):
            raise DataError(
                f"{self._files.name} has no chat template. Give it a string to continue, or use a chat model."
            )
        return ChatTemplate(text, self._tokens, f"{self._files.name}/{TOKENIZER_CONFIG}")

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder() if self._tokenizer else {}
        return {token.content: number for number, token in added.items() if token.special}

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        tokens = sorted(self._special_ids, key=len, reverse=True)
        return re.compile("({})".format("|".join(map(re.escape, tokens)) or "(?!)"))

    @cached_property
    def _literal(self) -> Tokenizer:
        return self._files.tokenizer(specials=False)

    def _chat(self, messages: list[dict[str, Any]]) -> list[int]:
        """A special token that is spelt out in a message stays text, so that it cannot end a turn or begin one."""
        mark, tokenizer = uuid.uuid4().hex, self._needed()

        def marked(value: Any) -> Any:
            return self._specials.sub(lambda x: x[0][0] + mark + x[0][1:], value) if isinstance(value, str) else value

        text = self._checked(self._template.render(map_leaves(marked, messages)))
        if mark not in text:
            return tokenizer.encode(text, add_special_tokens=False).ids
        ids = []
        for index, part in enumerate(self._specials.split(text)):
            ids += (
                (tokenizer if index % 2 else self._literal).encode(part.replace(mark, ""), add_special_tokens=False).ids
            )
        return ids
