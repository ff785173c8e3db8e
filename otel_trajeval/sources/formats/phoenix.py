"""Phoenix's spans: from its REST API, in both of its shapes, and as the rows of its client's data frame."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from otel_trajeval.ingest.values import first_of, list_of, mapping_of, text_of
from otel_trajeval.model import Span
from otel_trajeval.sources.formats.base import FileFormat, has_keys, span_id, span_reader, status_of, time_of, trace_id
from otel_trajeval.sources.formats.exports import bare_otlp_span, events_from, flattened, present
from otel_trajeval.util.text import well_formed

_KIND = "openinference.span.kind"
# What Phoenix adds to a span in the GenAI conventions, each with the attributes that it is made from.
_CONVERTED = {
    "llm.input_messages": ("gen_ai.input.messages", "gen_ai.system_instructions"),
    "llm.output_messages": ("gen_ai.output.messages",),
    "llm.tools": ("gen_ai.tool.definitions",),
    "input.value": ("gen_ai.input.messages", "gen_ai.retrieval.query.text"),
    "output.value": ("gen_ai.output.messages", "gen_ai.tool.call.result"),
    "tool.parameters": ("gen_ai.tool.call.arguments",),
}
_CONVERTED_KINDS = ("LLM", "TOOL", "AGENT")
_SDK_LIMIT = 128
"""How many attributes, and how many events, the OpenTelemetry SDK keeps on a span by default."""


def _is_otlp(value: Any) -> bool:
    return has_keys(value, "span_id", "start_time_unix_nano") and not isinstance(value.get("attributes"), dict)


def _matches(value: Any) -> bool:
    has_ids = has_keys(value, "context") or has_keys(value, "context.trace_id") or has_keys(value, "trace_id")
    return _is_otlp(value) or (has_ids and has_keys(value, "span_kind", "start_time"))


def phoenix_spans(record: Mapping[str, Any]) -> Iterator[Span]:
    """Yield the span in one of Phoenix's records, with the attributes that its instrumentor wrote."""
    span = bare_otlp_span(record) if _is_otlp(record) else _span(record)
    attributes = _as_sent(_with_metadata_joined(span.attributes))
    # Phoenix keeps no count of what the SDK dropped, so a span that is exactly full is taken to have overflowed.
    yield replace(
        span,
        attributes=attributes,
        dropped_attributes=int(len(attributes) == _SDK_LIMIT),
        dropped_events=int(len(span.events) == _SDK_LIMIT),
    )


PHOENIX = FileFormat("Phoenix's spans", _matches, span_reader("Phoenix span", phoenix_spans), wrapped=True)


def _span(record: Mapping[str, Any]) -> Span:
    columns = {key.removeprefix("attributes."): value for key, value in record.items() if key.startswith("attributes.")}
    attributes = dict(flattened({**mapping_of(record.get("attributes")), **columns}))
    # Phoenix says UNKNOWN of a span that had no kind, which may be in another dialect.
    if record["span_kind"] not in (None, "UNKNOWN"):
        attributes.setdefault(_KIND, record["span_kind"])
    start = time_of(record["start_time"])
    return Span(
        trace_id=trace_id(_id(record, "trace_id")),
        span_id=span_id(_id(record, "span_id")),
        parent_id=span_id(text_of(present(record.get("parent_id"))) or "") or None,
        name=well_formed(record.get("name") or ""),
        start_ns=start,
        end_ns=time_of(record.get("end_time")) or start,
        attributes=attributes,
        events=events_from(list_of(record.get("events"))),
        status=status_of(record.get("status_code")),
        status_message=text_of(present(record.get("status_message"))) or "",
    )


def _id(record: Mapping[str, Any], key: str) -> Any:
    return mapping_of(record.get("context")).get(key) or first_of(record, (f"context.{key}", key)) or ""


def _as_sent(attributes: dict[str, Any]) -> dict[str, Any]:
    """Take away Phoenix's own reading of a span in the GenAI conventions, which would be read in place of the span.

    Content that Phoenix cannot have made shows that the instrumentor itself wrote OpenInference's attributes.
    """
    present = [name for name in _CONVERTED if any(key.startswith(name) for key in attributes)]
    is_converted = all(not attributes.keys().isdisjoint(_CONVERTED[name]) for name in present)
    if is_converted and "gen_ai.operation.name" in attributes and attributes.get(_KIND) in _CONVERTED_KINDS:
        added: tuple[str, ...] = (_KIND, *present)
    else:
        # The copy holds only one tool result of several.
        added = ("llm.input_messages.",) if "gen_ai.input.messages" in attributes else ()
    return {key: value for key, value in attributes.items() if not key.startswith(added)}


def _with_metadata_joined(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Make `metadata` one JSON text again, as the REST API spreads it over keys."""
    spread = {key.removeprefix("metadata."): value for key, value in attributes.items() if key.startswith("metadata.")}
    others = {key: value for key, value in attributes.items() if not key.startswith("metadata.")}
    return {"metadata": text_of(spread), **others} if spread else others
