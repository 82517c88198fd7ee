"""Running a host subgraph: Python that prepares feeds, streams them through device subgraphs and joins the results."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Iterable, Iterator, Mapping

import numpy as np

from ipu.builder.graph import HostSubgraph

if TYPE_CHECKING:
    from ipu.runtime.session import Session


class HostRunner:
    """Opens a session for each device subgraph when `function` first uses it."""

    def __init__(self, function: HostSubgraph, open_session: Callable[[str], Session]) -> None:
        self._function, self._open_session = function, open_session
        self._sessions: dict[str, Session] = {}

    def __call__(self, feeds: Mapping[str, Any]) -> Any:
        return self._function(feeds, self._stream)

    def _stream(self, subgraph: str, feeds: Iterable[Any]) -> Iterator[Any]:
        if subgraph not in self._sessions:
            self._sessions[subgraph] = self._open_session(subgraph)
        return self._sessions[subgraph].stream(feeds)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: value for session in self._sessions.values() for name, value in session.weights().items()}

    def profiles(self) -> dict[str, dict[str, Any]]:
        return {name: session.profile() for name, session in self._sessions.items()}

    def close(self) -> None:
        while self._sessions:
            self._sessions.popitem()[1].close()
