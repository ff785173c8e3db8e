"""Work out how a run ended and what its telemetry lost.

Each loss becomes a warning for the user and the judge, so that a gap in the record is not blamed on the agent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from otel_trajeval.ingest.dialects import SDK_TRUNCATED
from otel_trajeval.ingest.operations import Operation, ending_of
from otel_trajeval.ingest.tree import SpanNode
from otel_trajeval.ingest.unknown_spans import unread_content
from otel_trajeval.ingest.unread import Unread, unread_in_steps, with_unread
from otel_trajeval.model import CloseReason, Coverage, Span, Step, Trajectory, is_scrubbed, replaced

PAUSED_NOTE = "The run paused to wait for a person. That is not an error."

_REMOTENESS_IS_KNOWN = 0x100
_MOST_LISTED = 8
_CLOSED_EARLY: dict[CloseReason, str] = {
    "max_age": "it stayed open too long",
    "still_running": "it was still running at its maximum age",
    "too_large": "it grew too large",
    "memory": "memory ran short",
    "shutdown": "the evaluator shut down",
}


@dataclass(frozen=True, slots=True)
class Bounds:
    """Where a run begins and how it ends."""

    root: Span
    """The outermost span, of the latest trace if there are several."""
    orphans: int
    """How many parts of the run have a parent span that never arrived."""
    error: str | None
    paused: bool


def bounds_of(nodes: Sequence[SpanNode], operations: Sequence[Operation], agents: Sequence[Operation]) -> Bounds:
    """Find the run's root, its missing parents, and whether it crashed or paused.

    `agents` are the outer agents. Their error counts even where a web server's span above them reports success.
    """
    top_of: dict[SpanNode | None, SpanNode] = {}
    for node in nodes:
        top_of[node] = top_of.get(node.parent, node)
    tops = list({top_of[operation.node]: None for operation in operations})
    trace_id = tops[-1].span.trace_id
    in_trace = [node for node in nodes if node.span.trace_id == trace_id]
    parentless = next((node for node in in_trace if not node.span.parent_id), None)
    root = parentless or next(top for top in tops if top.span.trace_id == trace_id)
    steps = {operation.node for operation in operations if operation.kind != "agent"}
    is_entry = len(tops) == 1 and root not in steps and not root.span.flags & _REMOTENESS_IS_KNOWN
    orphans = [top for top in tops if not top.parent and top.span.parent_id and not top.span.has_remote_parent]
    last_agent = agents[-1].ending.error if agents and agents[-1].span.trace_id == trace_id else None
    return Bounds(
        root.span,
        # An older exporter does not say that a parent is in another service.
        orphans=0 if is_entry else len(orphans),
        error=last_agent or (None if root in steps and root.span.parent_id else ending_of(root.span).error),
        paused=_ends_paused(root.span, in_trace, operations),
    )


def _ends_paused(root: Span, nodes: Sequence[SpanNode], operations: Sequence[Operation]) -> bool:
    """Whether the run stopped to wait for a person, and made no model call afterwards."""
    output = root.attributes.get("output.value")
    if isinstance(output, str) and '"__interrupt__": [' in output:
        return True
    paused_at = max((node.span.end_ns for node in nodes if ending_of(node.span).paused), default=None)
    if paused_at is None:
        return False
    return not any(operation.kind == "model" and operation.span.start_ns > paused_at for operation in operations)


def with_losses(
    trajectory: Trajectory,
    operations: Sequence[Operation],
    bounds: Bounds,
    close_reason: CloseReason,
    *,
    history_lost: bool,
    unread: Sequence[Unread],
    unread_calls: Sequence[Unread],
) -> Trajectory:
    """Set a trajectory's `warnings`, `coverage` and `steps_lost`.

    A loss that was recovered from other spans is stated too, but leaves the coverage full. `unread_calls` are the
    calls that the spans only hint at, which are to be expected where no content was captured.
    """
    gaps = list(_missing_spans(bounds.orphans, close_reason))
    if history_lost:
        gaps.append("The run goes on from a response that is not in its traces, so earlier steps are missing.")
    is_headless = len(operations) == 1 and operations[0].source.dropped_attributes and not trajectory.task
    if is_headless and trajectory.tool_steps:
        gaps.append("The run is known only from a prompt that lost its start, so earlier steps are missing.")
    notes = (PAUSED_NOTE,) if bounds.paused else ()
    steps_lost = bool(gaps)
    unread = [*unread, *_unread_in(operations)]
    has_content = _has_content(trajectory)
    if not has_content:
        unread += unread_content(operations)
    coverage: Coverage
    if unread or has_content:
        unread += (*unread_calls, *unread_in_steps(trajectory.steps))
        gaps += _missing_content(trajectory, operations)
        causes, coverage = list(_limits(operations)), "partial" if gaps else "full"
    else:
        causes = [f"No message content was captured. To capture it, use {_content_setting(operations)}."]
        coverage = "structure_only"
    trajectory = replaced(trajectory, warnings=(*causes, *gaps, *notes), coverage=coverage, steps_lost=steps_lost)
    return with_unread(trajectory, unread)


def _unread_in(operations: Sequence[Operation]) -> Iterator[Unread]:
    for operation in operations:
        content = operation.content
        yield from content.unread
        for message in (*content.inputs, *content.outputs):
            yield from message.unread


def _missing_spans(orphans: int, close_reason: CloseReason) -> Iterator[str]:
    if orphans:
        yield f"The parent of {_spans(orphans)} never arrived, so the run may be incomplete."
    if close_reason in _CLOSED_EARLY and (orphans or close_reason != "shutdown"):
        yield f"The trace was closed early because {_CLOSED_EARLY[close_reason]}, so steps may be missing."


def _spans(number: int) -> str:
    return f"{number} span{'s' * (number != 1)}"


def _has_content(trajectory: Trajectory) -> bool:
    """Whether any message was captured. An error message does not count, since it is recorded with capture off."""
    said = any(step.input or (step.output and not step.error and not step.paused) for step in trajectory.steps)
    return said or bool(trajectory.task or trajectory.final_output)


def _missing_content(trajectory: Trajectory, operations: Sequence[Operation]) -> Iterator[str]:
    steps = trajectory.steps
    if not trajectory.task:
        yield "The user's request was not recorded."
    yield from unanswered_warnings(steps)
    if lost := [step for step in steps if step.input_lost and not is_scrubbed(step.input)]:
        yield f"The input of {_listed(lost)} was cut or not recorded."
    lost = [step for step in steps if step.output_lost and not is_scrubbed(step.output)]
    if lost := [step for step in lost if step.output or step.type != "tool"]:
        yield f"The output of {_listed(lost)} was cut or not recorded."
    if spans := [operation for operation in operations if SDK_TRUNCATED in operation.span.attributes]:
        yield f"The Anthropic SDK truncated the content of {_spans(len(spans))}. Raise its max_content_bytes."
    cut = [
        message
        for operation in operations
        for message in (*operation.content.system, *operation.content.inputs[:1])
        if message.lost
    ]
    if any(message.role == "system" and message.text == trajectory.system for message in cut):
        yield "The system prompt was cut."


def _listed(steps: Sequence[Step]) -> str:
    ids = ", ".join(str(step.step_id) for step in steps[:_MOST_LISTED])
    more = f" and {len(steps) - _MOST_LISTED} more" if len(steps) > _MOST_LISTED else ""
    return f"step{'s' * (len(steps) > 1)} {ids}{more}"


def _limits(operations: Sequence[Operation]) -> Iterator[str]:
    """Warn of each SDK limit that the run reached, and name the variable that raises it."""
    limit = operations[0].source.limit.length
    if limit or [operation for operation in operations if operation.source.cut]:
        at = f" at {limit} characters" if limit else ""
        yield f"Attribute values were truncated{at}. Raise or unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT."
    if spans := [operation for operation in operations if operation.source.dropped_attributes]:
        yield (
            f"Attributes were dropped from {_spans(len(spans))}, and recovered from other calls where possible. "
            "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT."
        )
    if spans := [operation for operation in operations if operation.span.dropped_events]:
        yield f"Events were dropped from {_spans(len(spans))}. Raise OTEL_SPAN_EVENT_COUNT_LIMIT."


def _content_setting(operations: Sequence[Operation]) -> str:
    """Name the setting that makes the run's instrumentation record messages."""
    # Prefer an instrumentor's model span to the Anthropic SDK's own, which does not show which setting applies.
    operation = min(
        operations, key=lambda operation: (operation.kind != "model", "http.route" in operation.span.attributes)
    )
    try:
        return str(operation.dialect.content_setting(operation.source))
    except Exception:  # A user's dialect may raise anything.
        return f"the content setting of {operation.dialect.name}"


def unanswered_warnings(steps: Sequence[Step]) -> Iterator[str]:
    """Warn of the tool calls that have no recorded result."""
    if missing := [step for step in steps if step.type == "tool" and step.output_lost and not step.output]:
        yield f"No result was recorded for {_listed(missing)}."
