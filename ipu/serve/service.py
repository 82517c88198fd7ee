"""What the parts of a server share: its settings, its metrics, and the model once it is loaded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Protocol, TypeVar

from ipu.serve.errors import Refused
from ipu.serve.metrics import Metrics

T = TypeVar("T")


class Served(Protocol):
    """A loaded model. `summary` tells the operator how it is served, and `usage` tells a client what to call."""

    summary: str
    usage: str

    def close(self) -> None: ...


@dataclass
class Service:
    """Times are in seconds, and sizes in bytes."""

    name: str
    aliases: tuple[str, ...] = ()
    key: str | None = None
    max_body: int = 64 * 2**20
    max_queue: int = 256
    min_wait: float = 0.001
    max_wait: float = 0.2
    upload_timeout: float = 30
    note: Callable[[str], None] = print
    metrics: Metrics = field(default_factory=Metrics)
    model: Served | None = None
    taken: int = 0  # requests in hand, from their first byte to their last
    last_taken: float = 0  # by time.monotonic
    failure: BaseException | None = None  # which stops the server

    @property
    def max_result(self) -> int:
        """The most that a request may grow to, as results or as decoded sound."""
        return 16 * self.max_body

    def check_name(self, name: str) -> None:
        if name != self.name and name not in self.aliases:
            message = f"There is no model {name!r} here. This server has {self.name!r}."
            raise Refused(message, 404, param="model", code="model_not_found")

    def loaded(self) -> Any:
        if self.model is None:
            raise Refused(f"The model {self.name!r} is still loading.", 503)
        return self.model

    def model_as(self, kind: type[T]) -> T:
        model = self.loaded()
        if not isinstance(model, kind):
            raise Refused(f"The model {self.name!r} does not answer here. Use {model.usage}.", param="model")
        return model
