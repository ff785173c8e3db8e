"""Takes what the inbox holds to the assembler."""

from collections.abc import Iterable

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import format_span_id, format_trace_id

from otel_trajeval.ingest.survey import survey
from otel_trajeval.sdk.inbox import Entry
from otel_trajeval.sdk.outbox import Item
from otel_trajeval.sdk.pacing import Pacer
from otel_trajeval.sdk.trouble import Trouble
from otel_trajeval.traces.annotator import carries_verdict
from otel_trajeval.traces.arrival import Arrival
from otel_trajeval.traces.assembler import Assembler


def gather(entries: Iterable[Entry], assembler: Assembler[Item], trouble: Trouble) -> list[Item]:
    """Returns the spans that the assembler did not take."""
    left: list[Item] = []
    pacer = Pacer()
    for entry in entries:
        pacer.pause()
        is_held = False
        with trouble.contained("a span could not be read"):
            is_held = _add(entry, assembler)
        if not is_held:
            left.append((entry[2], entry[3]))
    return left


def _add(entry: Entry, assembler: Assembler[Item]) -> bool:
    kind, number, item, size = entry
    trace_id = format_trace_id(number)
    if kind == "end":
        return assembler.add(_arrival(trace_id, item, size), (item, size)) == "held"
    if kind == "start":
        assembler.start(trace_id, local_root=item)
    elif kind == "log":
        assembler.add_log(trace_id, (item, size), size=size)
    else:
        # What follows a gap would read as a run whose values came from nowhere.
        assembler.close(trace_id, "memory")
        assembler.remember(trace_id)
    return True


def _arrival(trace_id: str, span: ReadableSpan, size: int) -> Arrival:
    attributes = dict(span.attributes or {})
    facts = survey(attributes)
    return Arrival(
        trace_id,
        format_span_id(span.context.span_id),
        size,
        has_parent=span.parent is not None,
        remote_parent=bool(span.parent and span.parent.is_remote),
        is_agent=facts.is_agent,
        conversation_id=facts.conversation_id,
        call_keys=facts.call_keys,
        start_ns=span.start_time or 0,
        end_ns=span.end_time or 0,
        has_verdict=carries_verdict(attributes),
    )
