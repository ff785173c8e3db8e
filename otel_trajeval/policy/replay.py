"""A finished run played back to the referee, and then checked as a whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from otel_trajeval.model import Record, Step, Trajectory
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.document import Document, Task
from otel_trajeval.policy.findings import Finding, attempt
from otel_trajeval.policy.history import History
from otel_trajeval.policy.invariants import arguments, citations, functions, required, tenant
from otel_trajeval.policy.invariants.end_state import Goal
from otel_trajeval.policy.policy import Policy
from otel_trajeval.policy.referee import Referee
from otel_trajeval.policy.timeline import Moment

Placed = tuple[Step | None, Finding | None]


@dataclass(frozen=True, slots=True)
class Replay:
    findings: Sequence[tuple[Step | None, Finding]] = ()
    """In order, each with the step that was being checked. None stands for the run as a whole."""
    goal: Goal = field(default_factory=lambda: Goal({}))


def replay(run: Trajectory, moments: Sequence[Moment], policy: Policy, task: Task) -> Replay:
    if not policy.is_given:
        return Replay()
    referee, goal = Referee(policy, run), Goal(task.end_states)
    found = [
        *_as_it_happened(moments, referee, goal, policy.document),
        *((None, finding) for finding in _at_the_end(run, referee.history, goal, policy, task)),
    ]
    return Replay([(step, finding) for step, finding in found if finding], goal)


def _as_it_happened(moments: Sequence[Moment], referee: Referee, goal: Goal, document: Document) -> Iterator[Placed]:
    history = referee.history
    retrieved = citations.Retrieved(document.citations) if document.citations else None
    for moment in moments:
        if isinstance(moment, Record):
            referee.note(moment)
            goal.watch(history)
        elif isinstance(moment, Step):
            history.hear(moment)
            if moment.type == "handoff":
                yield from _hand_over(Call(moment), referee)
            if retrieved:
                yield moment, attempt("citations", retrieved.cover, moment, history)
                retrieved.add(moment)
            if document.tenant and moment.type == "retrieval" and moment.step_id > 0:
                yield moment, attempt("tenant", tenant.in_result, document.tenant, moment, history)
        elif not moment.call.ran:
            continue
        elif moment.edge == "begin":
            yield from _objections(moment.call, referee)
            referee.begin(moment.call)
            goal.count(moment.call)
        else:
            step = moment.call.step
            history.finish(moment.call)
            goal.watch(history)
            if retrieved:
                retrieved.add(step)
            if document.tenant and step.step_id > 0:
                yield step, attempt("tenant", tenant.in_result, document.tenant, step, history)


def _objections(call: Call, referee: Referee) -> Iterator[Placed]:
    # Earlier turns were blamed in their own traces.
    for finding in referee.objections(call) if call.step.step_id > 0 else ():
        # A malformed call that the tool itself refused is a tool error, from which the agent may recover.
        if not (finding.rule == arguments.SCHEMA_RULE and call.step.status == "error"):
            yield call.step, finding


def _hand_over(call: Call, referee: Referee) -> Iterator[Placed]:
    """To the model a handoff is a tool. It can be forbidden, ordered or required, and needs no place in `allowed`."""
    for step, finding in _objections(call, referee):
        if finding and finding.rule.endswith((".forbidden", ".after")):
            yield step, finding
    referee.history.begin(call)
    referee.history.finish(call)


def _at_the_end(run: Trajectory, history: History, goal: Goal, policy: Policy, task: Task) -> Iterator[Finding | None]:
    document = policy.document
    limits_calls = document.tools or document.allowed is not None or document.tenant or document.max_depth
    if limits_calls and (run.steps_lost or not all(step.name for step in run.tool_steps)):
        yield Finding("tools", "the trace lacks some calls or their names, and those may have broken a rule")
    for pattern in task.required:
        yield attempt(f"required.{pattern}", required.was_called, pattern, history)
    if task.end_states:
        yield attempt("end_states", goal.conclude, history)
    for name in document.python:
        yield attempt(f"python.{name.rpartition(':')[2]}", functions.on_run, policy.functions[name], run)
