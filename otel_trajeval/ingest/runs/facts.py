"""What a run's spans say about the run as a whole: whose it is, and what the application recorded."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from otel_trajeval.ingest.content.definitions import parse_tools
from otel_trajeval.ingest.content.values import label_of, mapping_of, structure_of, text_of
from otel_trajeval.ingest.observations.observe import Observation
from otel_trajeval.ingest.survey import conversation_of
from otel_trajeval.model import Record, ToolDefinition
from otel_trajeval.text.safe import clip, well_formed
from otel_trajeval.traces.span import Attributes, Span

_IDENTITY_KEYS = (
    "trajeval.case.id",
    "trajeval.case.version",
    "gen_ai.agent.version",
    "gen_ai.agent.id",
    "tenant.id",
    "user.id",
    "enduser.id",
)
# Message content, verdicts, and command lines, which can hold keys.
_NOT_FACTS = (
    *("gen_ai.", "llm.", "ai.", "input.", "output.", "tool.", "tool_", "retrieval.", "openinference.", "metadata"),
    *("traceloop.entity.", "gcp.vertex.", "logfire.", "pydantic_ai.", "final_result", "events", "all_messages"),
    *("crew_", "task_", "trajeval.", "telemetry.", "process.command"),
)
_LONGEST_FACT = 200
_MOST_FACTS = 64
_OFFERS_COMPARED = 16


def attributes_of(outermost: Sequence[Span], spans: Sequence[Span]) -> dict[str, str]:
    """Ids from any span, then short values from the resource and the outermost spans. The outer span wins."""
    facts: dict[str, str] = {}
    resources = [span.origin.resource for span in outermost]
    for attributes in [span.attributes for span in (*outermost, *spans)] + resources:
        for key in _IDENTITY_KEYS:
            if key in attributes and key not in facts and (text := _fact(attributes[key])):
                facts[key] = text
    for attributes in (*reversed(resources), *(span.attributes for span in outermost)):
        for key, text in _short_values(attributes):
            if len(facts) < _MOST_FACTS:
                facts.setdefault(key, text)
    return facts


def _short_values(attributes: Attributes) -> Iterator[tuple[str, str]]:
    for key, value in sorted(attributes.items(), key=lambda item: item[0]):
        is_short = not isinstance(value, str) or len(value) <= _LONGEST_FACT
        if is_short and not key.startswith(_NOT_FACTS) and (text := _fact(value)):
            yield clip(well_formed(key), _LONGEST_FACT), text


def _fact(value: Any) -> str:
    return clip(text_of(value) or "", _LONGEST_FACT) if isinstance(value, (str, int, float)) else ""


def conversation_in(spans: Iterable[Span]) -> str | None:
    """The outermost span decides, since a framework may make up an id for each run of its own."""
    for span in spans:
        if conversation := conversation_of(span.attributes):
            return conversation
    return None


def service_of(span: Span) -> str | None:
    return label_of(span.origin.resource.get("service.name"))


def version_of(span: Span, attributes: Attributes) -> str | None:
    return label_of(attributes.get("gen_ai.agent.version") or span.origin.resource.get("service.version"))


def records_in(spans: Iterable[Span]) -> tuple[Record, ...]:
    records = [
        Record(
            well_formed(event.name), mapping_of(text_of(event.attributes)), event.time_ns, span.span_id, span.trace_id
        )
        for span in spans
        for event in span.events
        if event.name.startswith("trajeval.")
    ]
    return tuple(sorted(records, key=lambda record: record.time_ns or 0))


def tools_in(observations: Sequence[Observation]) -> tuple[ToolDefinition, ...]:
    """What the models were offered comes first. Every call repeats it, so a repeat is passed over unparsed."""
    offers: list[Sequence[Any]] = []
    for seen in sorted(observations, key=lambda seen: seen.kind != "model"):
        if seen.content.tools and seen.content.tools not in offers[-_OFFERS_COMPARED:]:
            offers.append(seen.content.tools)
    values = (structure_of(item) for offer in offers for item in offer)
    return parse_tools(tool for value in values for tool in (value if isinstance(value, (list, tuple)) else [value]))
