"""Where the application's threads leave their spans. It takes no lock, so it is safe in a signal handler too."""

from collections import deque
from collections.abc import Callable, Iterator
from math import inf
from operator import length_hint
from typing import Any, Literal

from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan

from otel_trajeval.judge.suppression import is_judging
from otel_trajeval.traces.span import LogRecord

SPAN_BYTES = 1500
"""What the SDK's objects take, whatever they hold. So for each value."""
VALUE_BYTES = 60
MAX_ENTRIES = 200_000
WAKE_SHARE = 0.05
_FLAT = frozenset({str, bool, int, float, bytes})

Entry = tuple[Literal["start", "end", "log", "lost"], int, Any, int]
"""The kind, the trace id, what arrived, and its size."""


class Inbox:
    def __init__(self, max_bytes: int, wake: Callable[[], None]) -> None:
        self.is_open = True
        self.lost_spans = 0
        self._entries: deque[Entry] = deque()
        self._judge_spans: set[int] = set()
        self._max_bytes = max_bytes
        self._wake = wake
        self.settle(held_bytes=0)

    def span_started(self, span: ReadableSpan, parent_context: Context | None) -> None:
        context = span.context
        if not (self.is_open and context.trace_flags.sampled):
            return
        if is_judging(parent_context):
            self._judge_spans.add(context.span_id)
        elif len(self._entries) < MAX_ENTRIES:
            parent = span.parent
            self._entries.append(("start", context.trace_id, parent is None or parent.is_remote, 0))

    def span_ended(self, span: ReadableSpan) -> None:
        context = span.context
        if context.span_id in self._judge_spans:
            self._judge_spans.discard(context.span_id)
        elif self.is_open and context.trace_flags.sampled:
            self._admit("end", context.trace_id, span, _span_size(span))

    def log_emitted(self, record: LogRecord) -> None:
        if self.is_open and not is_judging():
            self._admit("log", int(record.trace_id, 16), record, SPAN_BYTES + size_of((record.body, record.attributes)))

    def drain(self) -> Iterator[Entry]:
        """What is there now. An entry leaves once it has been handled, so that a fork sees it in one place or other."""
        for _ in range(len(self._entries)):
            yield self._entries[0]
            self._entries.popleft()

    def settle(self, held_bytes: int) -> None:
        """Count the room afresh, which also mends what unlocked updates may have lost."""
        self._room = self._max_bytes - held_bytes - sum(entry[3] for entry in self._entries.copy())
        self._wake_below = self._room - self._max_bytes * WAKE_SHARE

    def trace_ids(self) -> set[int]:
        return {entry[1] for entry in self._entries.copy()}

    def _admit(self, kind: Literal["end", "log"], trace_id: int, item: object, size: int) -> None:
        has_place = len(self._entries) < MAX_ENTRIES
        if has_place and self._room > 0:
            self._entries.append((kind, trace_id, item, size))
            self._room -= size
        else:
            self.lost_spans += 1
            if has_place:
                self._entries.append(("lost", trace_id, None, 0))
        if self._room < self._wake_below:
            self._wake_below = -inf
            self._wake()


def size_of(value: object) -> int:
    """Roughly the bytes that a nested value takes."""
    if isinstance(value, str | bytes):
        return VALUE_BYTES + len(value)
    if isinstance(value, dict):
        value = list(value.values())
    return VALUE_BYTES + (sum(map(size_of, value)) if isinstance(value, list | tuple) else 0)


def _span_size(span: ReadableSpan) -> int:
    size = SPAN_BYTES + _attributes_size(span.attributes)
    # `span.events` takes a lock and copies, which costs more than all the rest, and most spans have none.
    if getattr(span, "_events", True):
        size += sum(SPAN_BYTES // 2 + _attributes_size(event.attributes) for event in span.events)
    return size


def _attributes_size(attributes: Any) -> int:
    """Flat values, which are the rule, are measured without a loop in Python."""
    if not attributes:
        return 0
    values = attributes.copy().values()
    if _FLAT.issuperset(map(type, values)):
        return VALUE_BYTES * len(values) + sum(map(length_hint, values))
    return sum(map(size_of, values))
