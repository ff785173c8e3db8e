"""MLflow's traces, in versions 2 and 3 of its schema. Assessments are never read."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from otel_trajeval.ingest.agent_signs import UNREAD
from otel_trajeval.ingest.dialects.registry import recognise
from otel_trajeval.ingest.values import first_of, label_of, mapping_of, text_of
from otel_trajeval.model import Origin, Span
from otel_trajeval.sources.formats.base import FileFormat, has_keys, span_id, span_reader, status_of, time_of, trace_id
from otel_trajeval.sources.formats.exports import bare_otlp_span, events_from
from otel_trajeval.util.json import loads
from otel_trajeval.util.text import well_formed

_TRACE_PREFIX = re.compile(r"^(?:trace:/[^/]*/)?(?:tr-)?")
_OWN = "mlflow."
_RESOURCE = ("service.", "deployment.")
_IDS = {"mlflow.trace.session": "session.id", "mlflow.trace.user": "user.id"}


def _is_trace(value: Any) -> bool:
    """Whether it is what `Trace.to_json` writes, what the REST API returns, or a row of `search_traces`."""
    if has_keys(value, "info", "data"):
        return has_keys(value["data"], "spans")
    return has_keys(value, "spans") and not value.keys().isdisjoint(
        ("trace_info", "trace_metadata", "request_metadata")
    )


def _is_span(value: Any) -> bool:
    # The console exporter prints the same attributes, beside a resource.
    return (
        has_keys(value, "attributes")
        and has_keys(value["attributes"], "mlflow.traceRequestId")
        and (value.keys().isdisjoint(("resource", "span_kind")))
    )


def hex_trace_id(own_id: str) -> str:
    return trace_id(_TRACE_PREFIX.sub("", own_id))


def mlflow_spans(trace: Mapping[str, Any]) -> Iterator[Span]:
    """Yield the spans of one of MLflow's traces. Those of its own SDK keep their attributes as JSON text."""
    info = mapping_of(first_of(trace, ("info", "trace_info"))) or trace
    metadata = mapping_of(first_of(info, ("trace_metadata", "request_metadata")))
    of_root = {ours: label for theirs, ours in _IDS.items() if (label := label_of(metadata.get(theirs)))}
    if first_of(info, ("state", "status")) == "IN_PROGRESS":
        of_root[UNREAD] = "the rest of a trace that was exported while it ran"
    # MLflow keeps the resource of spans that came as OTLP among the trace's tags.
    origin = Origin({key: tag for key, tag in mapping_of(info.get("tags")).items() if key.startswith(_RESOURCE)})
    spans = list(map(_span, trace.get("data", trace)["spans"]))
    if len(spans) < mapping_of(metadata.get("mlflow.trace.sizeStats")).get("num_spans", 0):
        of_root[UNREAD] = "spans that MLflow counted but does not have"
    for span in spans:
        yield replace(span, attributes={**span.attributes, **({} if span.parent_id else of_root)}, origin=origin)


def _as_sent(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Undo what MLflow's server does to a span that another library sent it as OTLP.

    It writes each value as JSON, and adds its own reading of the span at the end. Its SDK puts its own first.
    """
    if next(iter(attributes), _OWN).startswith(_OWN):
        return dict(attributes)
    sent = {key: _scalar(value) for key, value in attributes.items() if not key.startswith(_OWN)}
    return sent if recognise(sent) else {**attributes, **sent}


def _scalar(value: Any) -> Any:
    """Decode a text, a number or a truth value. A structure stays JSON, which is how most were sent."""
    if isinstance(value, str) and not value.startswith(("{", "[", "null")):
        with suppress(ValueError):
            return loads(value)
    return value


def _span(record: Mapping[str, Any]) -> Span:
    if isinstance(record.get("attributes"), list):
        return bare_otlp_span(record)
    ids, status = record.get("context") or record, mapping_of(record.get("status"))
    start = time_of(first_of(record, ("start_time_unix_nano", "start_time")))
    return Span(
        trace_id=hex_trace_id(ids["trace_id"]),
        span_id=span_id(ids["span_id"]),
        parent_id=span_id(first_of(record, ("parent_span_id", "parent_id")) or "") or None,
        name=well_formed(record.get("name") or ""),
        start_ns=start,
        end_ns=time_of(first_of(record, ("end_time_unix_nano", "end_time"))) or start,
        attributes=_as_sent({**(record.get("attributes") or {})}),
        events=events_from(record.get("events")),
        status=status_of(str(status.get("code") or record.get("status_code")).removeprefix("STATUS_CODE_")),
        status_message=text_of(status.get("message") or record.get("status_message")) or "",
    )


MLFLOW = FileFormat(
    "MLflow's traces", _is_trace, span_reader("MLflow trace", mlflow_spans, whole_traces=True), wrapped=True
)
MLFLOW_SPAN = FileFormat(MLFLOW.name, _is_span, span_reader("MLflow span", lambda span: [_span(span)]), wrapped=True)
