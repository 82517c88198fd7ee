"""poptorch.profiling, which records nothing here, as on a pod with tracing off."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, ContextManager


class Channel:
    def __init__(self, name: str) -> None:
        self.name = name

    def instrument(self, obj: Any, *methods: str) -> Any:
        return obj

    def tracepoint(self, name: str) -> ContextManager[None]:
        return nullcontext()
