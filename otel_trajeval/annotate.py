"""Writes a verdict into its trace: as new marker spans, or on copies of the original spans.

Both deliveries write the same attributes and events, which docs/attributes.md lists.
Markers have no `gen_ai.*` span attribute, because Jaeger would open them on its GenAI tab, which hides the rest.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from otel_trajeval.model import (
    Attributes,
    Category,
    Evaluation,
    FailureStep,
    Origin,
    Outcome,
    Span,
    SpanEvent,
    Trajectory,
    Verdict,
)
from otel_trajeval.model import span as names
from otel_trajeval.util.text import clip_bytes, printable

MAX_VALUE_BYTES = 2048
"""Tempo cuts longer values."""
LATE_SECONDS = 90
"""Tempo's two minutes, less some time for a marker to get there."""
REPLAY_SECONDS = 24 * 3600
"""Longer than a verdict waits for any judge."""

# The span attributes by which Langfuse, Phoenix, Arize, LangSmith and Braintrust file a span.
_FILING_ATTRIBUTES = (
    "langfuse.environment",
    "deployment.environment.name",
    "deployment.environment",
    "openinference.project.name",
    "arize.project.name",
    "arize.space_id",
    "langsmith.trace.session_name",
    "langsmith.trace.session_id",
    "braintrust.parent",
)
# A command line may hold a secret, and nothing is filed by it.
_NOT_INHERITED = frozenset({names.ASSEMBLED, "process.command_args", "process.command_line"})
_NOT_IDENTIFYING = frozenset({names.COST_USD, names.MARKER, *_FILING_ATTRIBUTES})
_SAMPLED_WITH_LOCAL_PARENT = 0x101

# Jaeger shows about 20 characters of a nested span's name.
_SUMMARIES: dict[Outcome, str] = {
    "fail": "verdict: fail",
    "pass": "verdict: pass",
    "no_findings": "verdict: no findings",
    "not_evaluated": "not evaluated",
}
_TITLES: dict[Category, str] = {
    "plan_adherence": "strayed off plan",
    "invented_information": "invented info",
    "invalid_invocation": "invalid call",
    "misread_output": "misread output",
    "intent_misalignment": "misread intent",
    "underspecified_intent": "unclear request",
    "unsupported_intent": "unsupported ask",
    "guardrail": "guardrail block",
    "system_failure": "system failure",
    "inconclusive": "inconclusive",
    "policy_violation": "policy violation",
}


class WrittenSpans(NamedTuple):
    """A trace's spans after its verdicts have been written into it."""

    originals: list[Span]
    """The spans that were given, in order. Each is the same object, unless it was annotated."""
    markers: list[Span]
    """The new spans."""


def write_verdicts(
    evaluations: Iterable[Evaluation],
    spans: Sequence[Span],
    delivery: Literal["markers", "annotate"],
    *,
    already_sent: bool = False,
) -> WrittenSpans:
    """Write verdicts into the trace that `spans` make up, in the way that `delivery` asks for.

    A backend cannot change a span that it has stored. So if the spans are `already_sent`, as they are for a revision
    or after a hold has timed out, the verdicts become markers whatever `delivery` says.
    """
    written = WrittenSpans(list(spans), [])
    for found in evaluations:
        if delivery == "annotate" and not already_sent:
            written.originals[:] = annotate(found.trajectory, found.verdict, written.originals)
        else:
            written.markers.extend(markers(found.trajectory, found.verdict, spans))
    return written


def carries_verdict(attributes: Attributes) -> bool:
    """Whether a span has a verdict on it already, so that its trace must not be evaluated again."""
    return names.OUTCOME in attributes or names.FAILURE_CATEGORY in attributes


def is_marker(span: Span) -> bool:
    """Whether trajeval added the span. Markers that earlier releases stored are known by their service."""
    return names.MARKER in span.attributes or span.origin.resource.get("service.name") == names.SERVICE


def parent_attributes(attributes: Attributes) -> Attributes:
    """Pick the few attributes of a span that are needed to put a marker under it."""
    return {name: attributes[name] for name in (names.RESPONSE_ID, *_FILING_ATTRIBUTES) if name in attributes}


def markers(trajectory: Trajectory, verdict: Verdict, spans: Sequence[Span]) -> Iterator[Span]:
    """Make a summary marker under the root, and one under each blamed step. A run without spans gets none."""
    return (_marker(placement, verdict) for placement in _placements(trajectory, verdict, spans))


def stamp_late(spans: Iterable[Span], *, beside_trace: bool, now_ns: int | None = None) -> list[Span]:
    """Move each summary marker to the present if its run is long over, so that Tempo's search can find it.

    Tempo takes a block to begin at most two minutes before its spans arrived, so a search may never reach older spans.
    One span of the present is enough for it to find the markers that came with that span. Since this lengthens the
    trace, the other markers keep their times, and the id stays so that a repeat is still known as one.

    `beside_trace` says that we send the trace's own spans too. An old one is then a replay, which is left as it is.
    `now_ns` stands for the present, so that a repeat can be given the time that it had before.
    """
    now = now_ns or time.time_ns()

    def stamped(marker: Span) -> Span:
        age = (now - marker.end_ns) / 1e9
        if names.OUTCOME not in marker.attributes or age < LATE_SECONDS or (beside_trace and age > REPLAY_SECONDS):
            return marker
        events = tuple(replace(event, time_ns=now) for event in marker.events)
        return replace(marker, start_ns=now, end_ns=now, events=events)

    return [stamped(marker) for marker in spans]


def with_revision(marker: Span, run_id: str, revision: int) -> Span:
    """Return the marker that the same verdict would have as another revision."""
    attributes = {**marker.attributes, names.REVISION: revision}
    span_id = _marker_id(run_id, (marker.trace_id, marker.parent_id or ""), attributes)
    return replace(marker, span_id=span_id, attributes=attributes)


def annotate(trajectory: Trajectory, verdict: Verdict, spans: Sequence[Span]) -> list[Span]:
    """Return all the spans, in order, with the verdict on copies of the root and the blamed ones. No status changes."""
    notes: dict[tuple[str, str], list[Note]] = {}
    for placement in _placements(trajectory, verdict, spans):
        notes.setdefault(_key(placement.target), []).append(placement.note)
    return [_annotated(span, notes[_key(span)]) if _key(span) in notes else span for span in spans]


@dataclass(frozen=True, slots=True)
class Note:
    """The attributes and events that state a verdict's summary, or one of its blamed steps."""

    attributes: Attributes
    results: tuple[Attributes, ...]
    """The attributes of each evaluation event."""

    def events(self, time_ns: int, response_id: object = None) -> tuple[SpanEvent, ...]:
        about = _values({names.RESPONSE_ID: response_id if isinstance(response_id, str) else None})
        return tuple(SpanEvent(names.EVALUATION_EVENT, time_ns, {**result, **about}) for result in self.results)


@dataclass(frozen=True, slots=True)
class _Placement:
    """A note, and the span that it is about."""

    target: Span
    note: Note
    name: str
    error: str | None
    """The status message, where the note reports a failure."""


def _placements(trajectory: Trajectory, verdict: Verdict, spans: Sequence[Span]) -> Iterator[_Placement]:
    if not spans:
        return
    if trajectory.service and not verdict.service:
        verdict = replace(verdict, service=trajectory.service)
    by_id = {_key(span): span for span in spans}
    # In a run of several traces, the summary goes to the run's own trace and each finding to that of its step.
    trace_id = trajectory.trace_id or spans[0].trace_id
    root = by_id.get((trace_id, trajectory.root_span_id or "")) or _outermost(spans, trace_id)
    error = (verdict.root_cause or verdict.reason) if verdict.outcome == "fail" else None
    yield _Placement(root, summary_note(verdict), _SUMMARIES[verdict.outcome], error)
    for rank, failure in enumerate(verdict.failure_steps, 1):
        target = by_id.get(_step_key(trajectory, failure, trace_id), root)
        name = f"{rank}. {_TITLES[failure.category]}"
        yield _Placement(target, failure_note(verdict, failure, rank), name, failure.explanation)


def _key(span: Span) -> tuple[str, str]:
    return span.trace_id, span.span_id


def _step_key(trajectory: Trajectory, failure: FailureStep, trace_id: str) -> tuple[str, str]:
    step = trajectory.step(failure.step_id) or failure
    return step.trace_id or trace_id, step.span_id or ""


def _outermost(spans: Sequence[Span], trace_id: str) -> Span:
    return min(spans, key=lambda span: (span.trace_id != trace_id, span.start_ns, -span.end_ns, span.span_id))


def _marker(placement: _Placement, verdict: Verdict) -> Span:
    """Make the marker span for one note.

    It takes its parent's times: with the judge's, it would stretch the trace and be flagged as clock skew.

    It has no `gen_ai.*` attribute, which would open it on a tab of Jaeger's that hides the rest.

    It takes its parent's resource too, because Phoenix files a trace by the first span to arrive and MLflow tags it by
    the last. A failure has the status ERROR, which backends and tail samplers go by. A marker is an internal span, so
    the error rates of the service's entry spans do not change.
    """
    target = placement.target
    attributes = {name: target.attributes[name] for name in _FILING_ATTRIBUTES if name in target.attributes}
    attributes |= {**placement.note.attributes, names.MARKER: True}
    resource = {name: value for name, value in target.origin.resource.items() if name not in _NOT_INHERITED}
    return Span(
        trace_id=target.trace_id,
        span_id=_marker_id(verdict.trajectory_id, _key(target), attributes),
        parent_id=target.span_id,
        name=placement.name,
        start_ns=target.start_ns,
        end_ns=target.end_ns,
        attributes=attributes,
        events=placement.note.events(target.end_ns, target.attributes.get(names.RESPONSE_ID)),
        status="unset" if placement.error is None else "error",
        status_message=attribute_text(placement.error or ""),
        origin=Origin(resource, target.origin.resource_schema_url, scope_name=names.SCOPE),
        flags=_SAMPLED_WITH_LOCAL_PARENT,
    )


def _marker_id(run_id: str, parent: tuple[str, str], attributes: Attributes) -> str:
    """Derive the span id from the finding, so that a retry repeats it. The cost is left out, as a retry may be free."""
    facts = sorted(item for item in attributes.items() if item[0] not in _NOT_IDENTIFYING)
    identity = ascii((run_id, parent, facts))
    return blake2b(identity.encode(), digest_size=8).hexdigest()


def _annotated(span: Span, notes: Sequence[Note]) -> Span:
    attributes = dict(span.attributes)
    # Of several findings on one span, the attributes tell of the highest ranked alone. Each has its event.
    summaries = [note for note in notes if names.OUTCOME in note.attributes]
    failures = [note for note in notes if names.FAILURE_RANK in note.attributes]
    for note in summaries + failures[:1]:
        attributes |= note.attributes
    response_id = span.attributes.get(names.RESPONSE_ID)
    events = tuple(event for note in notes for event in note.events(span.end_ns, response_id))
    return replace(span, attributes=attributes, events=span.events + events)


def summary_note(verdict: Verdict) -> Note:
    facts = {
        names.OUTCOME: verdict.outcome,
        names.REASON: verdict.reason,
        names.ROOT_CAUSE: verdict.root_cause,
        names.CONFIDENCE: verdict.confidence,
        names.SEVERITY: verdict.severity,
        names.FIX: verdict.fix,
        **{names.SCORE_PREFIX + dimension: score for dimension, score in verdict.scores.items()},
        names.COST_USD: verdict.judge.cost_usd,
        names.COVERAGE: verdict.coverage,
        names.JUDGE_STATUS: verdict.judge.status,
        names.UNCHECKED: ", ".join(dict.fromkeys(check.rule for check in verdict.unchecked)),
    }
    return Note(_values(facts | _common(verdict)), tuple(map(_values, _summary_results(verdict))))


def failure_note(verdict: Verdict, failure: FailureStep, rank: int) -> Note:
    facts = {
        names.FAILURE_CATEGORY: failure.category,
        names.FAILURE_RANK: rank,
        names.FAILURE_ROLE: failure.role,
        names.FAILURE_STEP_ID: failure.step_id,
        names.FAILURE_STEP_NAME: failure.step_name,
        names.FAILURE_EXPLANATION: failure.explanation,
        names.FAILURE_EVIDENCE: failure.evidence,
        names.FAILURE_VERIFIED: failure.verified,
        names.FAILURE_SOURCE: failure.source,
        names.FAILURE_RULE: failure.rule,
    }
    # The event repeats the facts, since a span has room for one finding's attributes and may carry several.
    result = {
        names.EVALUATION_NAME: "trajeval.failure",
        names.EVALUATION_LABEL: failure.category,
        names.EVALUATION_EXPLANATION: failure.explanation,
        **{name: fact for name, fact in facts.items() if name != names.FAILURE_EXPLANATION},
    }
    return Note(_values(facts | _common(verdict)), (_values(result),))


def attribute_text(text: str) -> str:
    if len(text) <= MAX_VALUE_BYTES and text.isascii() and text.isprintable():
        return text
    return clip_bytes(printable(text[: MAX_VALUE_BYTES + 1]), MAX_VALUE_BYTES)


def _summary_results(verdict: Verdict) -> Iterator[dict[str, Any]]:
    yield {
        names.EVALUATION_NAME: names.OUTCOME,
        names.EVALUATION_LABEL: verdict.outcome,
        names.EVALUATION_EXPLANATION: verdict.root_cause or verdict.reason,
        names.ERROR_TYPE: verdict.judge.status if verdict.judge.failed else None,
    }
    for dimension, score in verdict.scores.items():
        if score is not None:
            yield {names.EVALUATION_NAME: names.SCORE_PREFIX + dimension, names.EVALUATION_VALUE: score}


def _common(verdict: Verdict) -> dict[str, Any]:
    return {
        names.SCHEMA_VERSION: names.SCHEMA,
        names.JUDGE: verdict.judge.name,
        names.AGENT_SERVICE: verdict.service,
        names.REVISION: verdict.revision,
    }


def _values(facts: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: attribute_text(fact) if isinstance(fact, str) else fact
        for name, fact in facts.items()
        if fact is not None and fact != ""
    }
