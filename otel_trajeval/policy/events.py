"""The ordered log of what could be observed of a run."""

from collections.abc import Iterable
from dataclasses import replace

from otel_trajeval.model import Record, Step, Trajectory
from otel_trajeval.model.events import APPROVAL, CANCELLATION, DECISION, STATE, Event, EventType, field_of
from otel_trajeval.policy.timeline import CallEdge, Moment, calls_of, moments_of
from otel_trajeval.text.jsontext import canonical, digest

_RECORD_TYPES: dict[str, EventType] = {
    APPROVAL: "approval",
    CANCELLATION: "cancellation",
    DECISION: "policy.decision",
    STATE: "state.snapshot",
}


def events_of(trajectory: Trajectory) -> tuple[Event, ...]:
    return events_in(moments_of(trajectory, calls_of(trajectory)))


def events_in(moments: Iterable[Moment]) -> tuple[Event, ...]:
    events: list[Event] = []
    for moment in moments:
        seq = len(events) + 1
        if event := _of_record(seq, moment) if isinstance(moment, Record) else _of_step(seq, moment):
            events.append(event)
    return tuple(events)


def _of_step(seq: int, moment: CallEdge | Step) -> Event | None:
    step = moment.call.step if isinstance(moment, CallEdge) else moment
    if step.step_id < 0 or step.type not in ("llm", "tool", "retrieval"):
        return None
    event = Event(
        seq, "tool.request", "", step.start_ns, step.step_id, step.name, span_id=step.span_id, trace_id=step.trace_id
    )
    if isinstance(moment, CallEdge) and moment.edge == "begin":
        return replace(event, digest=moment.call.digest)
    return replace(
        event,
        type="model.response" if step.type == "llm" else "tool.result",
        digest=digest(step.output),
        time_ns=step.end_ns,
        status=step.status,
        duration_ns=None if step.start_ns is None or step.end_ns is None else step.end_ns - step.start_ns,
        usage=step.usage,
    )


def _of_record(seq: int, record: Record) -> Event | None:
    if record.name not in _RECORD_TYPES:
        return None
    return Event(
        seq,
        _RECORD_TYPES[record.name],
        field_of(record, "arguments_digest") or digest(field_of(record, "value") or canonical(record.attributes)),
        record.time_ns,
        name=field_of(record, "tool"),
        status=field_of(record, "result") or None,
        rule=field_of(record, "rule") or None,
        span_id=record.span_id,
        trace_id=record.trace_id,
    )
