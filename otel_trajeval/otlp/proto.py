"""Spans and log records to and from OTLP's protobuf messages. A span keeps every field on the way.

A repeated field is sliced before a loop, since protobuf ends its own iteration by raising an exception, which is slow.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1 import logs_pb2
from opentelemetry.proto.trace.v1 import trace_pb2

from otel_trajeval.model import Attributes, Link, LogRecord, Origin, Span, SpanEvent, SpanStatus
from otel_trajeval.util.text import well_formed

STATUS_OF_CODE: Mapping[int, SpanStatus] = {0: "unset", 1: "ok", 2: "error"}
_CODE_OF_STATUS: Mapping[SpanStatus, Any] = {status: code for code, status in STATUS_OF_CODE.items()}
_INT64 = range(-(2**63), 2**63)


def spans_from_proto(request: ExportTraceServiceRequest) -> list[Span]:
    spans: list[Span] = []
    for resource_spans in request.resource_spans:
        for scope_spans in resource_spans.scope_spans:
            origin = origin_from_proto(resource_spans, scope_spans)
            spans += [span_from_proto(span, origin) for span in scope_spans.spans]
    return spans


def origin_from_proto(resource_spans: trace_pb2.ResourceSpans, scope_spans: trace_pb2.ScopeSpans) -> Origin:
    resource, scope = resource_spans.resource, scope_spans.scope
    return Origin(
        resource=attributes_from_proto(resource.attributes),
        resource_schema_url=resource_spans.schema_url,
        resource_dropped_attributes=resource.dropped_attributes_count,
        scope_name=scope.name,
        scope_version=scope.version,
        scope_attributes=attributes_from_proto(scope.attributes),
        scope_schema_url=scope_spans.schema_url,
        scope_dropped_attributes=scope.dropped_attributes_count,
    )


def span_from_proto(span: trace_pb2.Span, origin: Origin) -> Span:
    parent_id, status = span.parent_span_id, span.status
    return Span(
        trace_id=span.trace_id.hex(),
        span_id=span.span_id.hex(),
        # Some producers write a root's parent as zeros.
        parent_id=parent_id.hex() if any(parent_id) else None,
        name=span.name,
        start_ns=span.start_time_unix_nano,
        end_ns=span.end_time_unix_nano,
        attributes=attributes_from_proto(span.attributes),
        events=tuple(map(_event_from_proto, span.events[:])),
        status=STATUS_OF_CODE.get(status.code, "unset"),
        status_message=status.message,
        origin=origin,
        kind=span.kind,
        flags=span.flags,
        trace_state=span.trace_state,
        links=tuple(map(_link_from_proto, span.links[:])),
        dropped_attributes=span.dropped_attributes_count,
        dropped_events=span.dropped_events_count,
        dropped_links=span.dropped_links_count,
    )


def logs_from_proto(request: ExportLogsServiceRequest) -> list[LogRecord]:
    return [
        log_from_proto(record)
        for resource_logs in request.resource_logs
        for scope_logs in resource_logs.scope_logs
        for record in scope_logs.log_records
    ]


def log_from_proto(record: logs_pb2.LogRecord) -> LogRecord:
    attributes = attributes_from_proto(record.attributes)
    return LogRecord(
        trace_id=record.trace_id.hex(),
        span_id=record.span_id.hex(),
        # Before OTLP 1.5 an event's name was an attribute.
        event_name=record.event_name or str(attributes.get("event.name", "")),
        time_ns=record.time_unix_nano or record.observed_time_unix_nano,
        attributes=attributes,
        body=value_from_proto(record.body),
    )


def attributes_from_proto(pairs: Sequence[KeyValue]) -> dict[str, Any]:
    # Most values are strings, and reading one outright is twice as fast as asking for its kind first.
    return {pair.key: (value := pair.value).string_value or value_from_proto(value) for pair in pairs[:]}


def value_from_proto(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [value_from_proto(item) for item in value.array_value.values]
    if kind == "kvlist_value":
        return attributes_from_proto(value.kvlist_value.values)
    return getattr(value, kind) if kind else None


def spans_to_proto(spans: Iterable[Span]) -> ExportTraceServiceRequest:
    request = ExportTraceServiceRequest()
    # An origin cannot be hashed. Holding it here keeps its id from being reused.
    scopes: dict[int, tuple[Origin, trace_pb2.ScopeSpans]] = {}
    previous: tuple[Origin, trace_pb2.ScopeSpans] | None = None
    for span in spans:
        scope = scopes.get(id(span.origin))
        if scope is None and previous and previous[0] == span.origin:
            scope = previous
        if scope is None:
            scope = scopes[id(span.origin)] = (span.origin, _add_origin(request, span.origin))
        _write_span(scope[1].spans.add(), span)
        previous = scope
    return request


def logs_to_proto(logs: Iterable[LogRecord]) -> ExportLogsServiceRequest:
    request = ExportLogsServiceRequest()
    if records := list(logs):
        target = request.resource_logs.add().scope_logs.add().log_records
        for log in records:
            record = target.add(
                trace_id=bytes.fromhex(log.trace_id),
                span_id=bytes.fromhex(log.span_id),
                event_name=well_formed(log.event_name),
                time_unix_nano=log.time_ns,
            )
            _write_attributes(record.attributes, log.attributes)
            _write_value(record.body, log.body)
    return request


def attributes_to_proto(attributes: Attributes) -> list[KeyValue]:
    holder = AnyValue()
    _write_attributes(holder.kvlist_value.values, attributes)
    return list(holder.kvlist_value.values)


def _event_from_proto(event: trace_pb2.Span.Event) -> SpanEvent:
    attributes = attributes_from_proto(event.attributes)
    return SpanEvent(event.name, event.time_unix_nano, attributes, event.dropped_attributes_count)


def _link_from_proto(link: trace_pb2.Span.Link) -> Link:
    attributes = attributes_from_proto(link.attributes)
    ids = link.trace_id.hex(), link.span_id.hex()
    return Link(*ids, attributes, link.trace_state, link.flags, link.dropped_attributes_count)


def _add_origin(request: ExportTraceServiceRequest, origin: Origin) -> trace_pb2.ScopeSpans:
    resource_spans = request.resource_spans.add(schema_url=well_formed(origin.resource_schema_url))
    resource_spans.resource.dropped_attributes_count = origin.resource_dropped_attributes
    _write_attributes(resource_spans.resource.attributes, origin.resource)
    scope_spans = resource_spans.scope_spans.add(schema_url=well_formed(origin.scope_schema_url))
    scope_spans.scope.name = well_formed(origin.scope_name)
    scope_spans.scope.version = well_formed(origin.scope_version)
    scope_spans.scope.dropped_attributes_count = origin.scope_dropped_attributes
    _write_attributes(scope_spans.scope.attributes, origin.scope_attributes)
    return scope_spans


def _write_span(target: trace_pb2.Span, span: Span) -> None:
    target.trace_id = bytes.fromhex(span.trace_id)
    target.span_id = bytes.fromhex(span.span_id)
    target.parent_span_id = bytes.fromhex(span.parent_id or "")
    target.name = well_formed(span.name)
    target.start_time_unix_nano = span.start_ns
    target.end_time_unix_nano = span.end_ns
    target.kind = trace_pb2.Span.SpanKind.ValueType(span.kind)
    target.flags = span.flags
    target.trace_state = well_formed(span.trace_state)
    target.status.code = _CODE_OF_STATUS[span.status]
    target.status.message = well_formed(span.status_message)
    target.dropped_attributes_count = span.dropped_attributes
    target.dropped_events_count = span.dropped_events
    target.dropped_links_count = span.dropped_links
    _write_attributes(target.attributes, span.attributes)
    for event in span.events:
        written_event = target.events.add(
            name=well_formed(event.name),
            time_unix_nano=event.time_ns,
            dropped_attributes_count=event.dropped_attributes,
        )
        _write_attributes(written_event.attributes, event.attributes)
    for link in span.links:
        written_link = target.links.add(
            trace_id=bytes.fromhex(link.trace_id),
            span_id=bytes.fromhex(link.span_id),
            trace_state=well_formed(link.trace_state),
            flags=link.flags,
            dropped_attributes_count=link.dropped_attributes,
        )
        _write_attributes(written_link.attributes, link.attributes)


def _write_attributes(target: Any, attributes: Attributes) -> None:
    for key, value in attributes.items():
        _write_value(target.add(key=well_formed(str(key))).value, value)


def _write_value(target: AnyValue, value: Any) -> None:
    if isinstance(value, str):
        target.string_value = well_formed(value)
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and int(value) in _INT64:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, bytes):
        target.bytes_value = value
    elif isinstance(value, Mapping):
        target.kvlist_value.SetInParent()
        _write_attributes(target.kvlist_value.values, value)
    elif isinstance(value, list | tuple):
        target.array_value.SetInParent()
        for item in value:
            _write_value(target.array_value.values.add(), item)
    elif value is None:
        target.SetInParent()
    else:
        target.string_value = well_formed(str(value))
