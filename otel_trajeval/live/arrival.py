"""What the assembler is told about a span, and what it gives back."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

from otel_trajeval.annotate import carries_verdict
from otel_trajeval.ingest import span_facts
from otel_trajeval.ingest.duplicates import content_size, loop_position
from otel_trajeval.model import Attributes, CloseReason, LogRecord, Span, SpanEvent

T = TypeVar("T")

Admission = Literal["held", "duplicate", "late"]
"""What became of a span. Only a held one comes back in a `Closed`. A late one's trace is evaluated elsewhere."""
Skip = Literal["no_agent", "has_verdict", "copy"]
Root = Literal["own", "remote"]
"""The kind of a local root: a span with no parent at all, or one whose parent is in another service."""


def outermost(*roots: Root | None) -> Root | None:
    return "own" if "own" in roots else "remote" if "remote" in roots else None


@dataclass(slots=True)
class Arrival:
    """The facts about one span on which closing depends. One is made for every span, so it is not frozen."""

    trace_id: str
    span_id: str
    size: int = 0
    has_parent: bool = True
    remote_parent: bool = False
    is_agent: bool = False
    """The span is an agent's work, or holds something that an agent's run needs, such as an approval."""
    conversation_id: str | None = None
    call_keys: Sequence[Hashable] = ()
    """What identifies the span's model call, in this trace or another."""
    start_ns: int = 0
    end_ns: int = 0
    has_verdict: bool = False
    assembled: bool = False
    """A processor gathered this trace, and sends it whole."""
    parent_id: str | None = None
    response_id: str | None = None
    previous_response_id: str | None = None
    asks_for_tool: bool = False
    scope: str = ""
    """The instrumentation that recorded the span."""
    content_size: int = 0
    """It is measured only for a model call with no parent, which may be a copy."""
    is_model_call: bool = False
    is_lone_call: bool = False
    """It is a model call with no parent in its own service, and so may be one turn of a loop with no root span."""
    replayed_call: int | None = None
    """For a lone call, a key of the tool calls in its prompt, since the user last spoke."""
    requested_calls: tuple[int, ...] = ()
    """For a lone call that asks for a tool, the keys that the next call of its loop may have."""

    @classmethod
    def of(
        cls,
        trace_id: str,
        span_id: str,
        parent_id: str | None,
        attributes: Attributes,
        *,
        event_names: Iterable[str],
        remote_parent: bool,
        start_ns: int,
        end_ns: int,
        size: int,
        scope: str = "",
        assembled: bool = False,
        events: Callable[[], Iterable[SpanEvent]] = tuple,
    ) -> "Arrival":
        """Read the facts from a span's fields, which the caller takes from an SDK span or from protobuf.

        The mapping may decode attributes lazily. Content is parsed, and `events` is called, only for a lone model call.
        """
        facts = span_facts(attributes)
        is_needed = "trajeval.case.id" in attributes or any(name.startswith("trajeval.") for name in event_names)
        is_lone = facts.is_model_call and (parent_id is None or remote_parent)
        replayed: int | None = None
        requested: tuple[int, ...] = ()
        if is_lone:
            span = Span(trace_id, span_id, None, "", start_ns, end_ns, dict(attributes), tuple(events()))
            replayed, requested = loop_position(span)
        return cls(
            trace_id,
            span_id,
            size,
            has_parent=parent_id is not None,
            remote_parent=parent_id is not None and remote_parent,
            is_agent=facts.is_agent or is_needed,
            conversation_id=facts.conversation_id,
            call_keys=facts.call_keys,
            start_ns=start_ns,
            end_ns=end_ns,
            has_verdict=carries_verdict(attributes),
            assembled=assembled,
            parent_id=parent_id,
            response_id=facts.response_id,
            previous_response_id=facts.previous_response_id,
            asks_for_tool=facts.asks_for_tool,
            scope=scope,
            content_size=content_size(attributes) if is_lone and parent_id is None else 0,
            is_model_call=facts.is_model_call,
            is_lone_call=is_lone,
            replayed_call=replayed,
            requested_calls=requested,
        )


def logged_position(record: LogRecord, start: int | None) -> tuple[int | None, tuple[int, ...]]:
    """Continue a model call's `loop_position` with its next log record."""
    span = Span(record.trace_id, record.span_id, attributes={"gen_ai.operation.name": "chat"})
    return loop_position(span, [record], start)


@dataclass(frozen=True, slots=True)
class Closed(Generic[T]):
    """One trace, or the traces of one conversation or one chain of responses."""

    trace_ids: tuple[str, ...]
    items: list[T]
    size: int
    reason: CloseReason
    skip: Skip | None
    """Why it is not to be evaluated, or None if it is."""
    root: Root | None = None
    is_late: bool = False
    """An agent's spans in one of these traces have closed before."""
    continues: tuple[str, ...] = ()
    """The closed traces that hold other calls of the same chain of responses."""
    root_ids: tuple[str, ...] = ()
    """The span ids of the local roots among these spans."""
    is_inherited: bool = False
    """It is a forked process's part of a trace, and the parent process has the rest."""
