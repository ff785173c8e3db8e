"""Read the spans of one run as a `Trajectory`.

`read_run` calls each stage in turn. The rest of this module reads what the spans say about the run as a whole: whose it
is, which tools it was offered, and what the application recorded.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from otel_trajeval.ingest.agent_signs import holds_messages
from otel_trajeval.ingest.answer import final_output, fold_answers, nest_sub_agents, without_evaluators
from otel_trajeval.ingest.chains import Chains, ReadRun, is_unfinished_lone_call, restore_history
from otel_trajeval.ingest.coverage import bounds_of, with_losses
from otel_trajeval.ingest.dialects import CONTENT_KEYS
from otel_trajeval.ingest.drafts import numbered
from otel_trajeval.ingest.duplicates import total_usage, without_duplicates
from otel_trajeval.ingest.history import stated_requests, take_system_prompt
from otel_trajeval.ingest.operations import Operation, Scopes, SpanReaders, read_operations
from otel_trajeval.ingest.order import corrected
from otel_trajeval.ingest.sequence import sequence_steps
from otel_trajeval.ingest.survey import AGENT_KINDS, conversation_of, kind_of, seems_like_agent
from otel_trajeval.ingest.text_actions import with_text_actions
from otel_trajeval.ingest.tool_calls import mark_handoffs, pause_unanswered
from otel_trajeval.ingest.tool_definitions import parse_tools
from otel_trajeval.ingest.tree import SpanNode, lineage, outline
from otel_trajeval.ingest.unknown_spans import unread_calls, unread_spans
from otel_trajeval.ingest.unread import with_unread
from otel_trajeval.ingest.values import label_of, mapping_of, structure_of, text_of
from otel_trajeval.model import (
    APPROVAL,
    CANCELLATION,
    DECISION,
    LOST,
    STATE,
    Attributes,
    CloseReason,
    LogRecord,
    Record,
    Span,
    SpanEvent,
    ToolDefinition,
    Trajectory,
    arguments_digest,
    attributes_for,
)
from otel_trajeval.util.text import clip, well_formed

_IDENTITY_KEYS = (
    "trajeval.case.id",
    "trajeval.case.version",
    "gen_ai.agent.version",
    "gen_ai.agent.id",
    "tenant.id",
    "user.id",
    "enduser.id",
)
# These attributes are never copied to a trajectory: message content, verdicts, and command lines, which can hold keys.
_NEVER_COPIED = (
    *("gen_ai.", "llm.", "ai.", "input.", "output.", "tool.", "tool_", "retrieval.", "openinference.", "metadata"),
    *("traceloop.entity.", "gcp.vertex.", "logfire.", "pydantic_ai.", "final_result", "events", "all_messages"),
    *("crew_", "task_", "trajeval.", "telemetry.", "process.command"),
    *("mlflow.", "lk.pii.", "lk.chat_ctx", "lk.response.", "lk.user_", "lk.instructions", "langfuse.trace.input"),
    *("langfuse.trace.output", "user_prompt", "new_context", "response.", "full_command", "system_prompt"),
)
_LONGEST_VALUE = 200
_MOST_ATTRIBUTES = 64
_OFFERS_COMPARED = 16
_OWN_EVENTS = (APPROVAL, CANCELLATION, DECISION, STATE)
_USUAL_EVENT_LIMIT = 128
_DIGEST_LENGTH = len(arguments_digest({}))


def read_run(
    nodes: Sequence[SpanNode], logs: Sequence[LogRecord], close_reason: CloseReason, chains: Chains
) -> ReadRun | None:
    """Read the spans of one run. Returns None if nothing among them looks like an agent's work."""
    readers = SpanReaders([node.span for node in nodes], logs)
    records = read_operations(nodes, readers)
    operations = without_duplicates(records)
    correction = corrected(nodes, operations) if operations else None
    if correction:
        nodes = outline(correction.spans)
        records = read_operations(nodes, readers)
        operations = without_duplicates(records)
    operations = without_evaluators(operations)
    nest_sub_agents(operations)
    spans = [node.span for node in nodes]
    main = next((operation for operation in operations if operation.kind in AGENT_KINDS), None)
    if main is None:
        return _unread_run(nodes, records, readers)
    scopes = Scopes(operations)
    outer_agents = [
        operation for operation in operations if operation.kind == "agent" and not scopes.place_of(operation).scope
    ]
    bounds = bounds_of(nodes, operations, outer_agents)
    restored, history_lost = restore_history(operations, chains)
    _read_text_actions(operations)
    is_whole = restored or (not bounds.orphans and any(operation.kind != "model" for operation in operations))
    sequence = sequence_steps(operations, scopes, stated_requests(operations, readers), is_whole=is_whole)

    drafts, answer = fold_answers(sequence.steps)
    last = max(operations, key=lambda operation: operation.span.end_ns)
    answer = answer or final_output(drafts, outer_agents, last.node, readers)
    mark_handoffs(drafts)
    if bounds.paused:
        pause_unanswered(drafts)
    system = take_system_prompt(sequence.replies)
    outermost = [node.span for node in lineage(main.node)]
    attributes = attributes_of(outermost, spans)
    trajectory = Trajectory(
        id=bounds.root.trace_id,
        steps=numbered(drafts),
        conversation_id=conversation_in([*outermost, *spans]),
        task=sequence.task,
        system=system,
        final_output="" if bounds.error or bounds.paused else answer,
        earlier_steps=numbered(sequence.earlier, -len(sequence.earlier)),
        tools=tools_in(operations),
        records=records_in(spans),
        clock_margins=correction.margins if correction else {},
        usage=total_usage(operations),
        error=bounds.error,
        service=service_of(main.span),
        agent=next((draft.agent for draft in drafts if draft.agent), main.agent),
        version=version_of(main.span, attributes),
        case_id=attributes.get("trajeval.case.id"),
        attributes=attributes,
        trace_id=bounds.root.trace_id,
        root_span_id=bounds.root.span_id,
        start_ns=min(span.start_ns for span in spans),
        end_ns=max(span.end_ns for span in spans),
        expected=_stated("trajeval.expected", [*outermost, *spans]),
        feedback=_stated("trajeval.feedback", [*outermost, *spans]),
    )
    steps = [*sequence.earlier, *sequence.steps]
    trajectory = with_losses(
        trajectory,
        operations,
        bounds,
        close_reason,
        history_lost=history_lost,
        unread=list(unread_spans(nodes, records, readers, steps)),
        unread_calls=list(unread_calls(operations, sequence.replies, steps)),
    )
    return ReadRun(trajectory, is_unfinished_lone_call(operations))


def _unread_run(nodes: Sequence[SpanNode], records: Sequence[Operation], readers: SpanReaders) -> ReadRun | None:
    """Make a run with no steps of spans that look like an agent's work, though no dialect knows any of them."""
    spans = [node.span for node in nodes]
    main = next((span for span in spans if seems_like_agent(span.attributes, kind_of(span.attributes))), None)
    unread = list(unread_spans(nodes, records, readers, ())) if main else []
    if main is None or not unread:
        return None
    root, attributes = spans[0], attributes_of(spans[:1], spans)
    run = Trajectory(
        id=root.trace_id,
        conversation_id=conversation_in(spans),
        records=records_in(spans),
        service=service_of(main),
        version=version_of(main, attributes),
        case_id=attributes.get("trajeval.case.id"),
        attributes=attributes,
        trace_id=root.trace_id,
        root_span_id=root.span_id,
        start_ns=min(span.start_ns for span in spans),
        end_ns=max(span.end_ns for span in spans),
    )
    return ReadRun(with_unread(run, unread), is_unfinished=False)


def _read_text_actions(operations: Sequence[Operation]) -> None:
    """Find the actions that a model wrote as text, in the prompts that give their output, unless tools have spans."""
    if any(operation.kind == "tool" for operation in operations):
        return
    for content in (operation.content for operation in operations if operation.kind == "model"):
        content.inputs = with_text_actions(content.inputs, "\n".join(message.text for message in content.system))


def _stated(key: str, spans: Sequence[Span]) -> str:
    """Join what the spans say under one of the application's own attributes. A repeated value counts once."""
    values = (text_of(span.attributes[key]) for span in spans if key in span.attributes)
    return "\n".join(dict.fromkeys(filter(None, values)))


def attributes_of(outermost: Sequence[Span], spans: Sequence[Span]) -> dict[str, str]:
    """Collect the run's ids from any span, and short values from the resource and the outermost spans.

    Where two spans give the same key, the outer one wins. No value is cut, since redaction would not recognise what is
    left of a secret.
    """
    facts: dict[str, str] = {}
    resources = [span.origin.resource for span in outermost]
    for attributes in [span.attributes for span in (*outermost, *spans)] + resources:
        for key in _IDENTITY_KEYS:
            if key in attributes and key not in facts and (text := _scalar_text(attributes[key])):
                facts[key] = text
    for attributes in (*reversed(resources), *(span.attributes for span in outermost)):
        for key, text in _short_values(attributes):
            if len(facts) < _MOST_ATTRIBUTES:
                facts.setdefault(key, text)
    return facts


def _scalar_text(value: Any) -> str:
    return (text_of(value) or "") if isinstance(value, (str, int, float)) else ""


def _short_values(attributes: Attributes) -> Iterator[tuple[str, str]]:
    # A span that was not understood may keep its messages under any key.
    for key, value in sorted(attributes.items(), key=lambda item: item[0]):
        is_short = not isinstance(value, str) or len(value) <= _LONGEST_VALUE
        is_copied = is_short and not key.startswith(_NEVER_COPIED) and key not in CONTENT_KEYS
        if is_copied and not holds_messages(value) and (text := _scalar_text(value)):
            yield clip(well_formed(key), _LONGEST_VALUE), text


def conversation_in(spans: Iterable[Span]) -> str | None:
    """Return the first conversation id in the spans, which must come outermost first.

    The outermost span decides because a framework may make up an id for each run of its own.
    """
    for span in spans:
        if conversation := conversation_of(span.attributes):
            return conversation
    return None


def service_of(span: Span) -> str | None:
    return label_of(span.origin.resource.get("service.name"))


def version_of(span: Span, attributes: Attributes) -> str | None:
    return label_of(attributes.get("gen_ai.agent.version") or span.origin.resource.get("service.version"))


def tools_in(operations: Sequence[Operation]) -> tuple[ToolDefinition, ...]:
    """Collect the run's tool definitions, preferring those that the models were offered.

    Every model call repeats them, so a repeat is skipped before it is parsed.
    """
    offers: list[Sequence[Any]] = []
    for operation in sorted(operations, key=lambda operation: operation.kind != "model"):
        if operation.content.tools and operation.content.tools not in offers[-_OFFERS_COMPARED:]:
            offers.append(operation.content.tools)
    values = (structure_of(item) for offer in offers for item in offer)
    return parse_tools(tool for value in values for tool in (value if isinstance(value, (list, tuple)) else [value]))


def records_in(spans: Sequence[Span]) -> tuple[Record, ...]:
    """Collect the application's own `trajeval.*` events in order of time, with a `LOST` record for each gap."""
    records = [
        Record(
            well_formed(event.name), mapping_of(text_of(event.attributes)), event.time_ns, span.span_id, span.trace_id
        )
        for span in spans
        for event in span.events
        if event.name.startswith("trajeval.")
    ]
    for span in spans:
        if (span.events or span.dropped_events) and (lost := " ".join(sorted(_lost_events(span, spans)))):
            fields = attributes_for(LOST, {"events": lost})
            records.append(Record(LOST, fields, span.start_ns - 1, span.span_id, span.trace_id))
    return tuple(sorted(records, key=lambda record: record.time_ns or 0))


def _lost_events(span: Span, spans: Sequence[Span]) -> set[str]:
    """Name the kinds of the application's own events that the SDK's limits may have dropped or cut on a span."""
    own = [event for event in span.events if event.name in _OWN_EVENTS]
    # The console exporter keeps no count of what was dropped, so a span at the usual limit is taken to be over it.
    if span.dropped_events or len(span.events) == _USUAL_EVENT_LIMIT:
        # A streamed reply can fill its span with chunks, which should not put every write of every run in doubt.
        return {APPROVAL} if kind_of(span.attributes) == "model" and not own else set(_OWN_EVENTS)
    return {event.name for event in own if event.name != CANCELLATION and _is_damaged(event, spans)}


def _is_damaged(event: SpanEvent, spans: Sequence[Span]) -> bool:
    """Whether an event lost attributes, or may have had a value cut by the SDK's length limit."""
    if event.name == STATE:
        return event.dropped_attributes > 0
    scope = event.attributes.get(f"{event.name}.arguments_digest")
    if event.dropped_attributes or (isinstance(scope, str) and len(scope) < _DIGEST_LENGTH):
        return True
    # The length limit leaves no mark. A name can have been cut only if no value in the run is longer.
    names = [event.attributes.get(f"{event.name}.{key}") for key in ("tool", "approver", "id")]
    longest = max((len(name) for name in names if isinstance(name, str)), default=0)
    values = (value for span in spans for value in span.attributes.values())
    return longest >= _DIGEST_LENGTH and not any(isinstance(value, str) and len(value) > longest for value in values)
