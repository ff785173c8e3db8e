"""Read each span that may be a step as an `Operation`, through the dialects that know it.

`SpanReaders` joins a span to the events and log records that hold its content. `Scopes` then says inside which agent or
tool each operation ran.
"""

import re
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, fields, replace
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

from otel_trajeval.ingest.dialects import (
    Content,
    Dialect,
    Kind,
    LengthLimit,
    Relatives,
    Repeats,
    SpanReader,
    is_pause,
    recognise,
    stated_ending,
)
from otel_trajeval.ingest.messages import Message, joined
from otel_trajeval.ingest.survey import previous_response_id, response_ids
from otel_trajeval.ingest.tree import SpanNode
from otel_trajeval.ingest.unread import Unread
from otel_trajeval.ingest.values import first_of, label_of, mapping_of, text_of
from otel_trajeval.model import Attributes, LogRecord, Span, Usage

_CONTROL_FLOW = re.compile(r"(?:[\w.]+\.)?(?:ParentCommand|GraphBubbleUp|GeneratorExit|StopAsyncIteration)\b")


_DETAILS = "gen_ai.client.inference.operation.details"


_MODEL_KEYS = ("gen_ai.response.model", "llm.model_name", "ai.response.model", "gen_ai.request.model", "ai.model.id")
_INPUT_TOKENS = (
    "gen_ai.usage.input_tokens",
    "llm.token_count.prompt",
    "gen_ai.usage.prompt_tokens",
    "ai.usage.inputTokens",
    "ai.usage.promptTokens",
)
_OUTPUT_TOKENS = (
    "gen_ai.usage.output_tokens",
    "llm.token_count.completion",
    "gen_ai.usage.completion_tokens",
    "ai.usage.outputTokens",
    "ai.usage.completionTokens",
)
_KIND_KEYS = ("openinference.span.kind", "gen_ai.operation.name", "langfuse.observation.type", "mlflow.spanType")
_EVALUATORS = ("evaluator", "evaluate", "evaluation")
_MOST_TOKENS = 10**12
_CONTENT_FIELDS = tuple(field.name for field in fields(Content))
_content_values = attrgetter(*_CONTENT_FIELDS)


class Ending(NamedTuple):
    """How a span ended: with an error, with a pause, or with neither."""

    error: str | None = None
    paused: bool = False
    """Whether the span stopped to wait for a person."""


@dataclass(slots=True, eq=False)
class Operation:
    """One model call, tool call or agent, as a span recorded it. `duplicates` merges several records of one."""

    kind: Kind
    node: SpanNode
    span: Span
    source: SpanReader
    dialect: Dialect
    content: Content
    ending: Ending
    parent: "Operation | None"
    """The nearest operation that encloses this one."""
    name: str = ""
    agent: str | None = None
    usage: Usage | None = None
    reply: Message | None = None
    response_ids: tuple[str, ...] = ()
    previous_response_id: str | None = None
    alias: str | None = None
    """The tool's name in another record of this call."""
    is_evaluator: bool = False
    """Whether it grades the run. It is read as a guardrail."""
    merged_into: "Operation | None" = None


class SpanReaders:
    """Makes the `SpanReader` for each span of a run. The readers share the run's length limit and parsed messages."""

    def __init__(self, spans: Sequence[Span], logs: Sequence[LogRecord]) -> None:
        self._limit, self._repeats, self._relatives = LengthLimit(spans), Repeats(), Relatives(spans, logs)
        self._logs: defaultdict[tuple[str, str], list[LogRecord]] = defaultdict(list)
        for record in logs:
            self._logs[record.trace_id, record.span_id].append(record)

    def of(self, span: Span) -> SpanReader:
        """Join a span to its `gen_ai.*` events and log records."""
        events = [
            LogRecord(span.trace_id, span.span_id, event.name, event.time_ns, event.attributes)
            for event in span.events
            if event.name.startswith("gen_ai.")
        ]
        if records := self._logs.get((span.trace_id, span.span_id)):
            own = {event.event_name for event in events}
            events += [record for record in _in_order(records) if record.event_name not in own - {_DETAILS}]
        # The first wins: Strands adds a cycle's tool results as further input messages.
        details = [
            part
            for event in events
            if event.event_name == _DETAILS
            for part in (event.attributes, mapping_of(event.body))
        ]
        # A copy would hold every prompt of a long run at once, where each is built only when it is read.
        layers: list[Any] = [span.attributes, *details]
        attributes = ChainMap(*layers) if details else span.attributes
        return SpanReader(span, attributes, events, self._limit, self._repeats, self._relatives)


def read_operations(nodes: Sequence[SpanNode], readers: SpanReaders) -> list[Operation]:
    """Read the spans that a dialect knows, parents before their children.

    Wrappers are skipped without being read, since they only repeat the history.
    """
    nearest: dict[SpanNode | None, Operation | None] = {}
    found = []
    for node in nodes:
        span = node.span
        parent = nearest[node] = nearest.get(node.parent)
        if not (known := recognise(span.attributes)):
            continue
        if grades := known[0][1] == "wrapper" and is_evaluator(span.attributes):
            known = [(known[0][0], "guardrail")]
        elif known[0][1] == "wrapper":
            continue
        (dialect, kind), source = known[0], readers.of(span)
        content = read_content(source, known)
        if not content.is_wrapper:
            operation = nearest[node] = Operation(kind, node, span, source, dialect, content, ending_of(span), parent)
            operation.is_evaluator = grades
            _describe(operation)
            found.append(operation)
    return found


def is_evaluator(attributes: Attributes) -> bool:
    return any(str(attributes[key]).strip('"').lower() in _EVALUATORS for key in _KIND_KEYS if key in attributes)


def _describe(operation: Operation) -> None:
    """Set the fields that all dialects record under the same attributes: the name, the agent, the usage and the ids."""
    attributes, content = operation.source.attributes, operation.content
    operation.agent = content.agent or label_of(attributes.get("gen_ai.agent.name"))
    if operation.kind == "model":
        operation.name = label_of(first_of(attributes, _MODEL_KEYS) or content.model or operation.span.name) or ""
        counts = first_of(attributes, _INPUT_TOKENS), first_of(attributes, _OUTPUT_TOKENS)
        operation.usage = _usage(counts) or (_usage(content.tokens) if content.tokens else None)
        operation.reply = joined([message for message in content.outputs if message.role != "user"])
        operation.response_ids = response_ids(attributes)
        operation.previous_response_id = previous_response_id(attributes)
    elif operation.kind == "agent":
        operation.name = operation.agent = operation.agent or (label_of(operation.span.name) or "").removeprefix(
            "invoke_agent "
        )
    else:
        operation.name = (content.call and content.call.name) or label_of(operation.span.name) or ""
        operation.kind = "handoff" if content.recipient else operation.kind


def _usage(counts: tuple[Any, Any]) -> Usage | None:
    read, written = map(_count, counts)
    return Usage(read, written) if read or written else None


def _count(value: Any) -> int:
    """Read a token count. Anything that is not a plausible count is 0."""
    if isinstance(value, (int, float)):
        return int(value) if 0 <= value < _MOST_TOKENS else 0
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < len(str(_MOST_TOKENS)) else 0


def read_content(source: SpanReader, known: Sequence[tuple[Dialect, Kind]]) -> Content:
    """Read a span with each dialect that knows it. Later dialects fill in what earlier ones left empty."""
    content, kind = Content(), known[0][1]
    for dialect, _ in known:
        try:
            fill(content, dialect.read(source, kind))
        except Exception:  # A user's dialect, or a value nested beyond reason, costs only this span's content.
            fill(content, Content(unread=[Unread(f"the content of the span {source.span.name}")]))
    return content


def fill(content: Content, other: Content) -> Content:
    """Complete one record of a call from another, in place."""
    if content.unread and other.unread:
        content.unread = [*content.unread, *other.unread]
    for name in compress(_CONTENT_FIELDS, _content_values(other)):
        if not getattr(content, name):
            setattr(content, name, getattr(other, name))
    if content.call and other.call and content.call.arguments is None and other.call.arguments is not None:
        content.call = other.call
    if content.result and other.result and content.result.text is None:
        content.result = other.result
    return content


def _in_order(records: list[LogRecord]) -> list[LogRecord]:
    """Sort log records by time and drop repeats. Records that share a time stay in the order in which they came."""
    named = [record if record.event_name else _named(record) for record in records]
    if len({record.time_ns for record in named}) < len(named):
        named = list({(r.time_ns, r.event_name, text_of((r.body, r.attributes))): r for r in named}.values())
    return sorted(named, key=lambda record: record.time_ns)


def _named(record: LogRecord) -> LogRecord:
    """Take a record's event name from its attributes, where older SDKs put it."""
    return replace(record, event_name=label_of(record.attributes.get("event.name")) or "")


def ending_of(span: Span) -> Ending:
    """Read how a span ended. An exception that only pauses, jumps or closes a stream is not an error."""
    attributes = span.attributes
    failed, stated = stated_ending(attributes)
    failed = failed or span.status == "error" or bool(attributes.get("error.type"))
    if not failed and not stated and not span.events:
        return Ending()
    message = _exception(span) or text_of(span.status_message or stated) or label_of(attributes.get("error.type")) or ""
    if is_pause(attributes, message):
        return Ending(paused=True)
    if not failed or any(_CONTROL_FLOW.match(text[:200]) for text in (message, str(attributes.get("error.type")))):
        return Ending()
    return Ending(message or "The span has status ERROR and no message.")


def _exception(span: Span) -> str:
    for event in reversed(span.events):
        if event.name == "exception":
            kind = (label_of(event.attributes.get("exception.type")) or "").rpartition(".")[2]
            message = text_of(event.attributes.get("exception.message")) or ""
            return message if message.startswith(kind) else ": ".join(filter(None, (kind, message)))
    return ""


class Place(NamedTuple):
    """Where an operation stands in its run."""

    scope: Operation | None = None
    """The nearest agent, tool, retrieval or guardrail that encloses it."""
    container: Operation | None = None
    """The nearest such operation that is itself a step."""
    agent: str | None = None
    depth: int = 0
    """How many tool calls and sub-agents enclose it."""
    nesting: int = 0
    """How many tool calls enclose it."""
    inside_agent: bool = False
    """Whether an agent that calls a model encloses it, as opposed to a workflow that only runs agents."""


class Scopes:
    """The `Place` of each operation in a run."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._callers = _model_callers(operations)
        self.has_models = bool(self._callers)
        self._occupied = {operation.parent for operation in operations}
        self._several = len({operation.name for operation in _outermost_callers(operations, self._callers)}) > 1
        self._inside: dict[Operation | None, Place] = {None: Place()}
        for operation in operations:
            if operation in self._occupied:
                self._inside[operation] = self._place_inside(operation)

    def place_of(self, operation: Operation) -> Place:
        return self._inside.get(operation.parent) or self._inside[None]

    def is_step(self, agent: Operation) -> bool:
        """Whether an agent's span becomes a step.

        A run's only agent is the run itself, so it does not. A sub-agent does, as does one of several agents, and one
        that no other span describes.
        """
        if self._is_sub_agent(agent):
            return True
        if agent not in self._occupied:
            return bool(agent.content.outputs or agent.ending.error or agent.parent)
        return self._several and agent in self._callers

    def calls_no_model(self, agent: Operation) -> bool:
        return agent not in self._callers

    def _is_sub_agent(self, agent: Operation) -> bool:
        place = self.place_of(agent)
        return place.inside_agent or place.nesting > 0

    def _place_inside(self, operation: Operation) -> Place:
        around = self.place_of(operation)
        agent = operation.agent or around.agent
        if operation.kind == "model":
            return around
        if operation.kind != "agent":
            return Place(operation, operation, agent, around.depth + 1, around.nesting + 1, around.inside_agent)
        # A tool and the agent that it runs are one level.
        deeper = self._is_sub_agent(operation) and not (around.scope and around.scope.kind != "agent")
        container = operation if self.is_step(operation) else around.container
        inside_agent = around.inside_agent or operation in self._callers
        return Place(operation, container, agent, around.depth + deeper, around.nesting, inside_agent)


def _model_callers(operations: Sequence[Operation]) -> set[Operation | None]:
    """Find the agents and tools that call a model themselves. None stands for the top of the trace."""
    callers: dict[Operation | None, Operation | None] = {}
    for operation in operations:
        if operation.kind == "model":
            callers[operation] = callers.get(operation.parent, operation.parent)
    return set(callers.values())


def _outermost_callers(operations: Sequence[Operation], callers: Set[Operation | None]) -> Iterator[Operation]:
    """Yield the agents that call a model and have only workflows above them."""
    workflows: set[Operation | None] = {None}
    for operation in operations:
        if operation.kind == "agent" and operation.parent in workflows:
            if operation in callers:
                yield operation
            else:
                workflows.add(operation)
