"""What the Python SDK's console exporters print."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from otel_trajeval.ingest.files.fields import kind_number, nanoseconds, span_id, status_of, trace_id
from otel_trajeval.text.safe import well_formed
from otel_trajeval.traces.span import Link, LogRecord, Origin, Span, SpanEvent

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def is_console_span(document: Mapping[str, Any]) -> bool:
    return isinstance(context := document.get("context"), dict) and "span_id" in context


def is_console_log(document: Mapping[str, Any]) -> bool:
    return "severity_number" in document and "span_id" in document


def console_span(span: Mapping[str, Any]) -> Span:
    status, resource = span.get("status") or {}, span.get("resource") or {}
    return Span(
        trace_id=trace_id(span["context"]["trace_id"]),
        span_id=span_id(span["context"]["span_id"]),
        parent_id=span_id(span.get("parent_id") or "") or None,
        name=well_formed(span.get("name") or ""),
        start_ns=_time(span.get("start_time")),
        end_ns=_time(span.get("end_time")),
        attributes=_attributes(span),
        events=tuple(
            SpanEvent(well_formed(event["name"]), _time(event.get("timestamp")), _attributes(event))
            for event in span.get("events") or ()
        ),
        status=status_of(status.get("status_code")),
        status_message=well_formed(status.get("description") or ""),
        origin=Origin(_attributes(resource), well_formed(resource.get("schema_url") or "")),
        kind=kind_number(span.get("kind")),
        links=tuple(
            Link(trace_id(link["context"]["trace_id"]), span_id(link["context"]["span_id"]), _attributes(link))
            for link in span.get("links") or ()
        ),
    )


def console_log(record: Mapping[str, Any]) -> LogRecord:
    attributes = _attributes(record)
    return LogRecord(
        trace_id=trace_id(record.get("trace_id") or ""),
        span_id=span_id(record["span_id"] or ""),
        event_name=well_formed(record.get("event_name") or attributes.get("event.name") or ""),
        time_ns=_time(record.get("timestamp") or record.get("observed_timestamp")),
        attributes=attributes,
        body=record.get("body"),
    )


def _attributes(holder: Mapping[str, Any]) -> dict[str, Any]:
    return {**(holder.get("attributes") or {})}


def _time(text: str | None) -> int:
    if not text:
        return 0
    moment = datetime.fromisoformat(text)
    return nanoseconds((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1))
