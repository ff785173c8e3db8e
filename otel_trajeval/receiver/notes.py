"""With `annotate`, what a verdict adds to spans. It is merged into their protobuf only as they are sent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from otel_trajeval.receiver.spool import Part
from otel_trajeval.traces.envelopes import TRACES
from otel_trajeval.traces.otlp import spans_to_proto
from otel_trajeval.traces.span import Span


def notes_by_part(
    outlines: Sequence[Span], annotated: Sequence[Span], batch_ids: Sequence[int]
) -> Mapping[Part, bytes]:
    """For each part with an annotated span, a request of spans that hold only the additions."""
    added: defaultdict[Part, list[Span]] = defaultdict(list)
    for before, after, batch_id in zip(outlines, annotated, batch_ids, strict=True):
        if after is not before:
            attributes = {key: value for key, value in after.attributes.items() if key not in before.attributes}
            added[Part(batch_id, before.trace_id)].append(replace(after, attributes=attributes))
    return {part: spans_to_proto(spans).SerializeToString() for part, spans in added.items()}


def merge_notes(request: Any, notes: Iterable[bytes]) -> None:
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
