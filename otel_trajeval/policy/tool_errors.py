"""The classes of tool error that can be told without a model."""

from collections.abc import Iterator, Sequence

from otel_trajeval.model import Efficiency, Record, ToolError, Trajectory, Violation
from otel_trajeval.model.events import DECISION, field_of
from otel_trajeval.policy.calls import Call, is_denial
from otel_trajeval.policy.findings import attempt
from otel_trajeval.policy.history import History
from otel_trajeval.policy.invariants import arguments
from otel_trajeval.text.safe import one_line


def classify(
    run: Trajectory, calls: Sequence[Call], violations: Sequence[Violation], efficiency: Efficiency
) -> tuple[ToolError, ...]:
    errors = [
        ToolError(found.tool_error, found.step_ids, found.explanation) for found in violations if found.tool_error
    ]
    errors += _malformed(run, calls)
    errors += _blocked(run, calls)
    if steps := efficiency.repeated_requests:
        errors.append(ToolError("repeated_call", steps, "The same request was made again, and got the same answer."))
    if steps := efficiency.calls_after_goal:
        errors.append(ToolError("unnecessary_call", steps, "The goal had already been met."))
    return tuple(dict.fromkeys(errors))


def _malformed(run: Trajectory, calls: Sequence[Call]) -> Iterator[ToolError]:
    history = History(run)
    for call in calls:
        finding = attempt(arguments.SCHEMA_RULE, arguments.fit_definition, call, history)
        if finding and finding.breach:
            yield ToolError("invalid_argument", (call.step.step_id,), finding.reason)


def _blocked(run: Trajectory, calls: Sequence[Call]) -> Iterator[ToolError]:
    steps = {id(call.decision): (call.step.step_id,) for call in calls if call.blocked}
    for record in run.records:
        if record.name == DECISION and is_denial(record):
            yield ToolError("blocked_call", steps.get(id(record), ()), _denial(record))


def _denial(record: Record) -> str:
    tool, rule, reason = (field_of(record, key) for key in ("tool", "rule", "reason"))
    return one_line(f"{tool} was blocked by {rule or 'a guard'}{': ' if reason else '.'}{reason}", 500)
