"""A run that is still being gathered, and the rules for when it closes."""

from dataclasses import dataclass, field
from math import inf
from typing import Generic

from otel_trajeval.settings.assembly import AssemblySettings
from otel_trajeval.traces.arrival import Arrival, Skip, T
from otel_trajeval.traces.span import CloseReason

SETTLE_SECONDS = 1.0
"""The wait for what is known to be on its way: the outer record of a lone call, or the rest of an assembled trace."""


@dataclass(slots=True)
class OpenTrace:
    span_hashes: set[int] = field(default_factory=set)
    has_root: bool = False


@dataclass(slots=True, eq=False)
class OpenRun(Generic[T]):
    opened_at: float
    touched_at: float
    traces: dict[str, OpenTrace]
    items: list[T] = field(default_factory=list)
    size: int = 0
    running_spans: int = 0
    rootless_traces: int = 1
    root_at: float | None = None
    """When a span with no parent at all arrived."""
    conversation_id: str | None = None
    is_lone_call: bool = False
    is_copy: bool = False
    has_agent: bool = False
    has_verdict: bool = False
    assembled: bool = False
    scheduled_at: float = inf

    def note(self, span: Arrival, now: float) -> None:
        trace = self.traces[span.trace_id]
        trace.span_hashes.add(hash(span.span_id))
        self.has_agent |= span.is_agent
        self.has_verdict |= span.has_verdict
        self.assembled |= span.assembled
        if not span.has_parent:
            self.root_at = now
            self.is_lone_call = bool(span.call_keys)
        if (span.remote_parent or not span.has_parent) and not trace.has_root:
            trace.has_root = True
            self.rootless_traces -= 1

    def absorb(self, other: "OpenRun[T]") -> None:
        self.traces |= other.traces
        self.items += other.items
        self.size += other.size
        self.running_spans += other.running_spans
        self.rootless_traces += other.rootless_traces
        self.touched_at = max(self.touched_at, other.touched_at)
        self.has_agent |= other.has_agent
        self.has_verdict |= other.has_verdict

    @property
    def is_whole(self) -> bool:
        return not self.rootless_traces and not self.running_spans

    @property
    def skip(self) -> Skip | None:
        if self.has_verdict:
            return "has_verdict"
        if self.is_copy and self.is_lone_call and self.conversation_id is None:
            return "copy"
        return None if self.has_agent else "no_agent"

    def may_close_sooner(self, *, live: bool) -> bool:
        """Than is scheduled. While a root is awaited, each span only puts the end off."""
        return self.scheduled_at == inf or not self.rootless_traces or (live and not self.running_spans)

    def deadline(self, settings: AssemblySettings, *, live: bool) -> tuple[float, CloseReason]:
        at = self._natural_end(settings, live)
        oldest = self.opened_at + settings.max_age_seconds
        if self.is_whole:
            return min(at, oldest), "root_ended"
        return (at, "idle") if at <= oldest else (oldest, "max_age")

    def _natural_end(self, settings: AssemblySettings, live: bool) -> float:
        if self.conversation_id is not None:
            quiet = settings.conversation_idle_seconds
            return self.touched_at + (quiet if self.is_whole else max(quiet, settings.idle_seconds))
        if self.is_whole and live:
            return self.touched_at + (SETTLE_SECONDS if self.is_lone_call else 0)
        if self.root_at is not None and not live:
            grace = settings.root_grace_seconds
            return self.root_at + (min(SETTLE_SECONDS, grace) if self.assembled else grace)
        if self.is_whole:
            return self.touched_at + settings.remote_root_seconds
        if live and not self.running_spans:
            # Work that outlived its root: nothing is running, and no root will come to say that it is over.
            return self.touched_at + min(settings.root_grace_seconds, settings.idle_seconds)
        return self.touched_at + settings.idle_seconds
