"""Spans and log records as they arrive, and the attribute names that we write back.

A span keeps every OTLP field, so that one read from a file can be sent on unchanged. Ids are lower-case hex. Attribute
values are str, bool, int, float, bytes, None, and lists and dicts of those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from otel_trajeval.model.frozen import frozen

Attributes = Mapping[str, Any]
SpanStatus = Literal["unset", "ok", "error"]
CloseReason = Literal[
    "root_ended", "after_root", "idle", "max_age", "still_running", "too_large", "memory", "shutdown", "end_of_input"
]
"""Why a trace was closed for evaluation.

`after_root` is for an agent that began after the plain spans above it had closed, such as a request's background task.
A run that is `still_running` at its maximum age is only checked for violations, and is judged when it ends.
"""

PARENT_IS_REMOTE = 0x200


@dataclass(frozen=True, slots=True)
class Origin:
    """The resource and instrumentation scope, shared by the spans of a batch."""

    resource: Attributes = field(default_factory=dict)
    resource_schema_url: str = ""
    resource_dropped_attributes: int = 0
    scope_name: str = ""
    scope_version: str = ""
    scope_attributes: Attributes = field(default_factory=dict)
    scope_schema_url: str = ""
    scope_dropped_attributes: int = 0


@dataclass(frozen=True, slots=True)
class SpanEvent:
    """An event on a span."""

    name: str
    time_ns: int = 0
    attributes: Attributes = field(default_factory=dict)
    dropped_attributes: int = 0


@dataclass(frozen=True, slots=True)
class Link:
    """A link from one span to another."""

    trace_id: str
    span_id: str
    attributes: Attributes = field(default_factory=dict)
    trace_state: str = ""
    flags: int = 0
    dropped_attributes: int = 0


@frozen
class Span:
    """One span, whichever SDK, request or file it came from."""

    trace_id: str
    span_id: str
    parent_id: str | None = None
    name: str = ""
    start_ns: int = 0
    end_ns: int = 0
    attributes: Attributes = field(default_factory=dict)
    events: tuple[SpanEvent, ...] = ()
    status: SpanStatus = "unset"
    status_message: str = ""
    origin: Origin = field(default_factory=Origin)
    kind: int = 1
    """OTLP's numbering: 1 is internal, 3 is client."""
    flags: int = 0
    trace_state: str = ""
    links: tuple[Link, ...] = ()
    dropped_attributes: int = 0
    dropped_events: int = 0
    dropped_links: int = 0

    @property
    def has_remote_parent(self) -> bool:
        return self.parent_id is not None and bool(self.flags & PARENT_IS_REMOTE)


@dataclass(frozen=True, slots=True)
class LogRecord:
    """The fields of a log record that can hold a span's message content."""

    trace_id: str
    span_id: str
    event_name: str = ""
    time_ns: int = 0
    attributes: Attributes = field(default_factory=dict)
    body: Any = None


@dataclass(frozen=True, slots=True)
class Trace:
    """The spans and log records gathered for one evaluation, in no set order. They may be of several traces."""

    spans: tuple[Span, ...]
    logs: tuple[LogRecord, ...] = ()
    close_reason: CloseReason = "end_of_input"


# The names that we write into traces. People search by them, so they change only with SCHEMA.

SCHEMA = "1"
"""The version of these names. It changes if the meaning of one does."""
SERVICE = "trajeval"
"""The service of the receiver's own metrics, and of the markers that earlier releases wrote."""
SCOPE = "otel_trajeval"

# The attributes of the summary marker, or of an annotated root.
OUTCOME = "trajeval.outcome"
REASON = "trajeval.reason"
ROOT_CAUSE = "trajeval.root_cause"
CONFIDENCE = "trajeval.confidence"
SEVERITY = "trajeval.severity"
FIX = "trajeval.fix"
SCORE_PREFIX = "trajeval.score."
COST_USD = "trajeval.cost_usd"
COVERAGE = "trajeval.coverage"
JUDGE_STATUS = "trajeval.judge.status"
UNCHECKED = "trajeval.unchecked"

# The attributes of a blamed step.
FAILURE_CATEGORY = "trajeval.failure.category"
FAILURE_RANK = "trajeval.failure.rank"
FAILURE_ROLE = "trajeval.failure.role"
FAILURE_STEP_ID = "trajeval.failure.step_id"
FAILURE_STEP_NAME = "trajeval.failure.step_name"
FAILURE_EXPLANATION = "trajeval.failure.explanation"
FAILURE_EVIDENCE = "trajeval.failure.evidence"
FAILURE_VERIFIED = "trajeval.failure.verified"
FAILURE_SOURCE = "trajeval.failure.source"
FAILURE_RULE = "trajeval.failure.rule"

# The attributes of both.
SCHEMA_VERSION = "trajeval.schema.version"
JUDGE = "trajeval.judge"
AGENT_SERVICE = "trajeval.agent.service"
REVISION = "trajeval.revision"

# The attribute that only markers have.
MARKER = "trajeval.marker"

# A processor sets this on the resource of a trace that it hands to a receiver. It says that the trace is complete, and
# that the backend already has its spans.
ASSEMBLED = "trajeval.assembled"

# The GenAI conventions' event. The Python constants for these are deprecated.
EVALUATION_EVENT = "gen_ai.evaluation.result"
EVALUATION_NAME = "gen_ai.evaluation.name"
EVALUATION_VALUE = "gen_ai.evaluation.score.value"
EVALUATION_LABEL = "gen_ai.evaluation.score.label"
EVALUATION_EXPLANATION = "gen_ai.evaluation.explanation"
RESPONSE_ID = "gen_ai.response.id"
ERROR_TYPE = "error.type"
