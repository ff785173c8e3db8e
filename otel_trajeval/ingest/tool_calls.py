"""Match each tool span to the call that a model asked for, and complete the step from both.

A tool call is recorded up to three times: in the reply that asks for it, in its own span, and in the next prompt.
"""

import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from otel_trajeval.ingest.drafts import Draft
from otel_trajeval.ingest.duplicates import is_same_tool
from otel_trajeval.ingest.operations import Operation
from otel_trajeval.ingest.parts import ToolCall, ToolResult, argument_key, opened_result
from otel_trajeval.ingest.tool_blocks import DENIED
from otel_trajeval.ingest.values import label_of, mapping_of, repr_as_json, structure_of
from otel_trajeval.model import DECISION, Denial, Span, is_scrubbed

_NOT_ALPHANUMERIC = re.compile(r"\W")
_HANDOFF_PREFIXES = ("transfer_to_", "transfer_back_to_", "handoff_to_")


@dataclass(slots=True, eq=False)
class CallIdentity:
    """What identifies a tool call, either as it was requested or as it was run."""

    name: str
    id: str | None
    arguments: str | None
    time_ns: int
    """When the model call or the tool's span began."""
    scope: object
    """The agent or tool that it happened in."""
    nesting: int
    """How many tool calls enclose it."""


def pair(runs: Sequence[CallIdentity], requests: Sequence[CallIdentity]) -> dict[CallIdentity, CallIdentity]:
    """Match each tool span in `runs` to its request, where it has one."""
    pairs: dict[CallIdentity, CallIdentity] = {}
    runs, requests = (sorted(calls, key=attrgetter("time_ns")) for calls in (runs, requests))
    for key, slack in _PASSES:
        if not runs or not requests:
            break
        found = _sweep(runs, requests, key, slack)
        taken = set(found.values())
        runs, requests = [run for run in runs if run not in found], [call for call in requests if call not in taken]
        pairs |= found
    return pairs


# The passes go from the surest evidence to the weakest. Each gives the key that must match, and how many nanoseconds
# after a tool's span its request may seem to begin.
_PASSES: tuple[tuple[Callable[[CallIdentity], Hashable], float], ...] = (
    (lambda call: call.id and (call.id, call.name, call.scope), 0),
    (lambda call: call.id, 0),
    (lambda call: call.id, math.inf),
    (lambda call: (call.scope, call.name, argument_key(call.arguments)), 0),
    (lambda call: (call.scope, call.name), 0),
    (lambda call: call.name, 0),
    (lambda call: call.name, 1),
)


def _sweep(
    runs: Sequence[CallIdentity],
    requests: Sequence[CallIdentity],
    key: Callable[[CallIdentity], Hashable],
    slack: float,
) -> dict[CallIdentity, CallIdentity]:
    """Give each run the first matching request of the latest reply before it."""
    replies: defaultdict[Hashable, list[deque[CallIdentity]]] = defaultdict(list)
    waiting = deque(requests)
    pairs = {}
    for run in runs:
        while waiting and waiting[0].time_ns - run.time_ns < slack:
            request = waiting.popleft()
            if mark := key(request):
                batches = replies[mark, request.nesting]
                if not batches or batches[-1][0].time_ns != request.time_ns:
                    batches.append(deque())
                batches[-1].append(request)
        if batches := replies[key(run), run.nesting]:
            pairs[run] = batches[-1].popleft()
            if not batches[-1]:
                batches.pop()
    return pairs


def complete_call(draft: Draft, operation: Operation) -> None:
    """Fill in a tool step from the span that ran it."""
    call, result = operation.content.call or ToolCall(operation.name), operation.content.result or ToolResult(None)
    take_span(draft, operation)
    draft.name = draft.name or operation.name
    draft.call_id = draft.call_id or call.id or result.id
    draft.recipient = operation.content.recipient
    draft.alias = next((name for name in (operation.name, operation.alias) if _is_alias(name, draft)), None)
    is_unknown = draft.input_lost and not draft.input
    if not draft.take_arguments(call) and call.arguments is not None and (is_unknown or _was_edited(draft.input, call)):
        draft.input, draft.input_lost = repr_as_json(call.arguments), call.cut
    if draft.paused and not (operation.ending.paused or result.never_ran or draft.error or result.text is None):
        # The span shows that the call ran, whatever a message says.
        draft.paused, draft.failed = False, draft.failed or bool(Denial.parse(draft.output))
    _settle_denial(draft, operation.span, result)
    if draft.paused:
        draft.pause(draft.output)
    elif result.never_ran and result.text:
        draft.pause(result.text)
    elif not draft.answered and (result.never_ran or operation.ending.paused):
        draft.pause()
    else:
        _take_result(draft, result)


def _settle_denial(draft: Draft, span: Span, result: ToolResult) -> None:
    """Let the span say whether a Guard blocked the call. Unlike a message, it shows what the tool raised."""
    denial = Denial.parse(draft.error)
    events = (event.attributes for event in span.events if event.name == DECISION)
    decisions = [each.get(f"{DECISION}.result") for each in events if each.get(f"{DECISION}.tool") == draft.name]
    if denial and denial.tool in (draft.name, draft.alias) and "allow" not in decisions:
        draft.output, draft.paused = str(denial), True
    elif decisions and all(decision == "deny" for decision in decisions) and not span.dropped_events:
        draft.output, draft.paused = draft.output or result.text or draft.error or DENIED, True
    elif draft.paused and draft.error and Denial.parse(draft.output):
        # With no content captured, a span may have only the exception's type.
        draft.paused = draft.error.rpartition(".")[2] == "PolicyDenied"


def _is_alias(name: str | None, draft: Draft) -> bool:
    return bool(name and name != draft.name and is_same_tool(name, draft.name, over_mcp=True))


def _was_edited(requested: str, ran: ToolCall) -> bool:
    """Whether a person or a hook changed the arguments before the tool ran. The step then shows those that ran."""
    if ran.cut or requested == ran.arguments or is_scrubbed(ran.arguments or ""):
        return False
    before, after = mapping_of(requested), mapping_of(ran.arguments)
    return before != after and any(
        key in after and after[key] != value and not isinstance(value, (dict, list)) for key, value in before.items()
    )


def _take_result(draft: Draft, result: ToolResult) -> None:
    """Use the span's result unless the prompt has more of it, and add the span's error to the output."""
    draft.failed = draft.failed or result.is_error
    if result.text is not None and (result.text, result.cut) != (draft.output, draft.output_lost):
        is_whole = not result.cut and not is_scrubbed(result.text)
        if is_whole or (draft.output_lost and len(result.text) > len(draft.output)):
            draft.output, draft.output_lost = result.text, result.cut
    if not draft.error:
        return
    # The model may have been told less than the span knows.
    if not draft.output:
        draft.output, draft.output_lost = draft.error, False
    elif (draft.error.partition(": ")[2] or draft.error) not in draft.output and " " in draft.error:
        draft.output = f"{draft.output}\n{draft.error}"


def take_span(draft: Draft, operation: Operation) -> None:
    """Give a step the ids, the times and the error of its own span."""
    span = operation.span
    draft.trace_id, draft.span_id = span.trace_id, span.span_id
    draft.start_ns, draft.end_ns = span.start_ns, span.end_ns
    draft.error = operation.ending.error
    draft.failed = draft.failed or draft.error is not None


def open_told_result(draft: Draft, recorded: ToolResult | None) -> None:
    """Take the result that the model was given out of its envelope.

    A result that equals what the tool's span recorded was opened already, but may still be in an MCP envelope.
    """
    if not draft.output.startswith(("{", "[")):
        return
    is_mcp = '"isError"' in draft.output
    if is_mcp or not (recorded and recorded.text == draft.output):
        is_enveloped = is_mcp or draft.output.startswith("[")
        told = opened_result(draft.output, structure_of(draft.output) if is_enveloped else None)
        draft.output, draft.failed = told.text or "", draft.failed or told.is_error


def pause_unanswered(drafts: list[Draft]) -> None:
    """Mark the last reply's unanswered calls as paused, since a graph can pause before its tools start."""
    for draft in reversed(drafts):
        if draft.type == "llm":
            break
        if draft.type == "tool" and draft.output_lost and not draft.failed:
            draft.pause()


def mark_handoffs(drafts: list[Draft]) -> None:
    """Turn each transfer that names an agent of the run into a handoff. `transfer_to_human` stays a tool call."""
    agents = {_slug(agent): agent for agent in {draft.agent: None for draft in drafts} if agent}
    for draft in drafts:
        if draft.type == "tool" and not draft.recipient and draft.name.startswith(_HANDOFF_PREFIXES):
            named = label_of(mapping_of(draft.input).get("agent_name"))
            draft.recipient = named or agents.get(_slug(draft.name.partition("_to_")[2]))
        if draft.type == "tool" and draft.recipient:
            draft.type = "handoff"


def _slug(name: str) -> str:
    return _NOT_ALPHANUMERIC.sub("_", name.lower())


def handoff_name(recipient: str) -> str:
    """Return the name of the tool by which a model asks for a handoff to this agent."""
    return _HANDOFF_PREFIXES[0] + _slug(recipient)
