"""With `annotate`, the time limits on holding spans back from the backend."""

from collections import deque
from collections.abc import Iterable

from otel_trajeval.receiver.spool import Part
from otel_trajeval.settings.assembly import AssemblySettings


class Holds:
    """An open trace with an agent is held until it closes. Releasing a part that has gone already does no harm."""

    def __init__(self, settings: AssemblySettings) -> None:
        self._settings = settings
        self._agents: set[str] = set()
        self._undecided: deque[tuple[float, Part]] = deque()
        self._closed: deque[tuple[float, list[Part]]] = deque()

    def arrived(self, part: Part, now: float, *, has_agent: bool) -> None:
        if has_agent:
            self._agents.add(part.trace_id)
        elif part.trace_id not in self._agents:
            # An agent's spans may be in another service's next batch, which is what the grace allows for.
            self._undecided.append((now + self._settings.root_grace_seconds, part))

    def awaits_verdict(self, parts: list[Part], now: float) -> None:
        self._closed.append((now + self._settings.max_hold_seconds, parts))

    def forget(self, trace_ids: Iterable[str]) -> None:
        self._agents.difference_update(trace_ids)

    def due(self, now: float) -> list[Part]:
        parts = []
        while self._undecided and self._undecided[0][0] <= now:
            _, part = self._undecided.popleft()
            if part.trace_id not in self._agents:
                parts.append(part)
        while self._closed and self._closed[0][0] <= now:
            self.forget(part.trace_id for part in self._closed[0][1])
            parts += self._closed.popleft()[1]
        return parts
