"""Tells JSON documents apart by their keys, and reads each."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_trajeval.ingest.chat_logs.reader import continues, is_exchange, is_message, read_chat_log
from otel_trajeval.ingest.files.console import console_log, console_span, is_console_log, is_console_span
from otel_trajeval.ingest.files.documents import Document
from otel_trajeval.ingest.files.items import MAX_DEPTH, TOO_DEEP, Flaw, Telemetry
from otel_trajeval.ingest.files.jaeger import is_jaeger_trace, jaeger_spans
from otel_trajeval.model import Trajectory
from otel_trajeval.model.codec import from_json
from otel_trajeval.text.safe import one_line
from otel_trajeval.traces.otlp import logs_from_proto, spans_from_proto
from otel_trajeval.traces.otlp_json import request_from_json

Item = Telemetry | Trajectory | Flaw

_SPAN_KEYS = frozenset({"resourceSpans", "resource_spans", "batches"})
_LOG_KEYS = frozenset({"resourceLogs", "resource_logs"})
# Tempo's API, Jaeger's v3 API and Jaeger's download.
_WRAPPERS = ("trace", "result", "data")


def read_documents(documents: Iterable[Document | Flaw], name: str) -> Iterator[Item]:
    """A chat log takes the file's name, and where the file holds several, its number among them."""
    held: Trajectory | None = None
    held_is_exchange, count = False, 0
    for document in _records(documents):
        item = document if isinstance(document, Flaw) else _read(document, name)
        if not isinstance(item, Trajectory) or isinstance(document, Flaw):
            yield item
            continue
        if held and not (held_is_exchange and continues(item, held)):
            count += 1
            yield replace(held, id=f"{name}:{count}") if held.id == name else held
        held, held_is_exchange = item, is_exchange(document.value)
    if held:
        yield replace(held, id=f"{name}:{count + 1}") if held.id == name and count else held


def _records(documents: Iterable[Document | Flaw]) -> Iterator[Document | Flaw]:
    """One document for each request, trace or run: lists are opened, and messages on lines of their own are joined."""
    messages: list[Document] = []
    for document in documents:
        if isinstance(document, Flaw):
            yield document
        elif is_message(document.value):
            messages.append(document)
        else:
            yield from (Document(value, document.line) for value in _unwrapped(document.value))
    if messages:
        yield Document([message.value for message in messages], messages[0].line)


def _unwrapped(value: Any) -> list[Any]:
    if isinstance(value, dict) and (key := next((key for key in _WRAPPERS if key in value), None)):
        inner = value[key]
        first = inner[0] if isinstance(inner, list) and inner else inner
        if isinstance(first, dict) and (_is_otlp(first) or is_jaeger_trace(first) or is_message(first)):
            value = inner
    return value if isinstance(value, list) and value and not any(map(is_message, value)) else [value]


def _is_otlp(value: Mapping[str, Any]) -> bool:
    return not (_SPAN_KEYS.isdisjoint(value) and _LOG_KEYS.isdisjoint(value))


def _read(document: Document, name: str) -> Item:
    value, place = document.value, f"at line {document.line}"
    fields = value if isinstance(value, dict) else {}
    if _is_otlp(fields):
        return _read_otlp(fields, place)
    if _is_too_deep(value):
        return Flaw("broken", f"the JSON {place} {TOO_DEEP}")
    if is_jaeger_trace(fields) or is_console_span(fields) or is_console_log(fields):
        return _read_spans(fields, place)
    if "steps" in fields and "final_output" in fields:
        return _read_trajectory(fields, place)
    runs = read_chat_log([value], id=name)
    return runs[0] if runs else _describe(value, place)


def _read_otlp(fields: Mapping[str, Any], place: str) -> Item:
    try:
        spans = spans_from_proto(request_from_json(fields, ExportTraceServiceRequest))
        logs = logs_from_proto(request_from_json(fields, ExportLogsServiceRequest))
    except ValueError as error:
        return Flaw("broken", f"the JSON {place} is not valid OTLP: {error}. Export it again")
    return _identified(Telemetry(spans, logs), place)


def _read_spans(fields: Mapping[str, Any], place: str) -> Item:
    source = "Jaeger trace" if is_jaeger_trace(fields) else "console exporter's record"
    try:
        if is_jaeger_trace(fields):
            return _identified(Telemetry(list(jaeger_spans(fields))), place)
        if is_console_span(fields):
            return _identified(Telemetry([console_span(fields)], from_console=True), place)
        return Telemetry(logs=[console_log(fields)], from_console=True)
    except KeyError as error:
        return Flaw("broken", f"the {source} {place} lacks {error}. Export it again")
    except (AttributeError, OverflowError, TypeError, ValueError):
        return Flaw("broken", f"the {source} {place} has an id, time or tag of the wrong form. Export it again")


def _identified(telemetry: Telemetry, place: str) -> Item:
    if all(span.trace_id and span.span_id for span in telemetry.spans):
        return telemetry
    return Flaw("broken", f"a span {place} has no trace id or span id. Export it again")


def _read_trajectory(fields: Mapping[str, Any], place: str) -> Item:
    try:
        run = from_json(Trajectory, fields)
    except ValueError as error:
        return Flaw("broken", f"the trajectory {place} cannot be read ({error}). Write it again with trajeval inspect")
    if [step.step_id for step in run.steps] != list(range(1, len(run.steps) + 1)):
        return Flaw("broken", f"the steps of the trajectory {place} are not numbered from 1. Number them in order")
    return run


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, (dict, list))]
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return False
    return True


def _describe(value: Any, place: str) -> Flaw:
    if not isinstance(value, dict) or not value:
        return Flaw("foreign", "holds JSON with no spans or messages")
    if "trajectory_id" in value and "outcome" in value:
        return Flaw("foreign", "holds verdicts, as trajeval diagnose prints them, and not the runs that they judge")
    if "resourceMetrics" in value or "resource_metrics" in value:
        return Flaw("foreign", "holds OTLP metrics")
    if "traj" in value or "messages" in value:
        return Flaw("foreign", f"holds a chat log {place} with no message from a user or a model")
    return Flaw("foreign", f"holds JSON with the keys {one_line(', '.join(list(value)[:6]), 100)}")
