"""Reads and annotates spans and log records while they are protobuf, since decoding each one would be slow."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from otel_trajeval.live import Arrival
from otel_trajeval.model import PARENT_IS_REMOTE, Origin, Span
from otel_trajeval.model import span as names
from otel_trajeval.otlp import TRACES, span_from_proto, spans_to_proto, value_from_proto
from otel_trajeval.receiver.spool import TracePart


class _LazyAttributes(dict[str, Any]):
    """Decodes a value only when it is read, which content seldom is. It is a dict so that `in` is fast."""

    __slots__ = ()
    items, values = Mapping.items, Mapping.values  # type: ignore[assignment]

    def __iter__(self) -> Iterator[str]:
        # With dict's own, `dict(attributes)` would copy the values undecoded.
        return super().__iter__()

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key).value
        return value.string_value or value_from_proto(value)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (that would be this method)


def is_assembled(envelope: Any) -> bool:
    """Whether a resource's spans come from a processor, which sends each trace whole."""
    return any(pair.key == names.ASSEMBLED and pair.value.bool_value for pair in envelope.resource.attributes)


def may_hold_content(record: Any) -> bool:
    """Whether evaluation could use a log record. An application's other logs are only forwarded."""
    if len(record.trace_id) != 16 or not any(record.trace_id):
        return False
    name = record.event_name or next((p.value.string_value for p in record.attributes if p.key == "event.name"), "")
    # Claude Code's events have their prefix only in the body.
    is_claude_code = record.body.string_value.startswith("claude_code.")
    return is_claude_code or name.startswith(("gen_ai.", "trajeval.", "claude_code."))


def arrival_of(span: Any, trace_id: str, size: int, *, scope: str = "", assembled: bool = False) -> Arrival:
    parent_id = span.parent_span_id
    return Arrival.of(
        trace_id,
        span.span_id.hex(),
        parent_id.hex() if any(parent_id) else None,
        _LazyAttributes({pair.key: pair for pair in span.attributes[:]}),
        event_names=[event.name for event in span.events[:]],
        remote_parent=bool(span.flags & PARENT_IS_REMOTE),
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        size=size,
        scope=scope,
        assembled=assembled,
        events=lambda: span_from_proto(span, Origin()).events,
    )


def notes_by_part(
    stubs: Sequence[Span], annotated: Sequence[Span], batch_ids: Sequence[int]
) -> Mapping[TracePart, bytes]:
    """Return the notes for each part: a request whose spans hold only what a verdict adds to the originals."""
    added: defaultdict[TracePart, list[Span]] = defaultdict(list)
    for before, after, batch_id in zip(stubs, annotated, batch_ids, strict=True):
        if after is not before:
            attributes = {key: value for key, value in after.attributes.items() if key not in before.attributes}
            added[TracePart(batch_id, before.trace_id)].append(replace(after, attributes=attributes))
    return {part: spans_to_proto(spans).SerializeToString() for part, spans in added.items()}


def merge_notes(request: Any, notes: Iterable[bytes]) -> None:
    """Add notes to the spans of a request that is about to be sent. Every other field stays as it came."""
    # Protobuf messages that are joined end to end read as one.
    additions = {(note.trace_id, note.span_id): note for note in _spans(TRACES.request.FromString(b"".join(notes)))}
    for span in _spans(request) if additions else ():
        if note := additions.get((span.trace_id, span.span_id)):
            new = {pair.key: pair for pair in note.attributes}
            for pair in span.attributes:
                if pair.key in new:
                    pair.CopyFrom(new.pop(pair.key))
            span.attributes.extend(new.values())
            span.events.extend(note.events)


def _spans(request: Any) -> Iterable[Any]:
    return (span for _, _, spans in TRACES.walk(request) for span in spans)
