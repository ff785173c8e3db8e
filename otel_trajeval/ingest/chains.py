"""Tool loops whose model calls are in separate traces, because no span of the application's encloses them.

There are two kinds. In a chain of responses each call names the response before it, and the provider keeps the
history. In a chat loop each call replays the history, so the last call holds the whole run.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otel_trajeval.ingest.duplicates import without_duplicates
from otel_trajeval.ingest.messages import Message
from otel_trajeval.ingest.operations import Operation, SpanReaders, read_operations
from otel_trajeval.ingest.parts import argument_key
from otel_trajeval.ingest.survey import kind_of, previous_response_id, stops_for_tool
from otel_trajeval.ingest.tree import lineage, outline
from otel_trajeval.model import LogRecord, Span, Trajectory
from otel_trajeval.util.json import digest


@dataclass(frozen=True, slots=True)
class ProviderHistory:
    """The messages that the provider held when a call was made."""

    messages: Sequence[Message] = ()
    is_whole: bool = True
    """Whether every earlier call of the chain was found, with its reply."""


class Chains:
    """An index of the model calls in some traces, by response id.

    Nothing is parsed unless a call names an earlier response, which most do not.
    """

    def __init__(self, traces: Mapping[str, Sequence[Span]], logs: Mapping[str, Sequence[LogRecord]]) -> None:
        self._calls: defaultdict[str, list[Operation]] = defaultdict(list)
        self._linked: list[Operation] = []
        if not any(names_a_response(span) for spans in traces.values() for span in spans):
            return
        for trace_id, spans in traces.items():
            for operation in without_duplicates(
                read_operations(outline(spans), SpanReaders(spans, logs.get(trace_id, ())))
            ):
                for response_id in operation.response_ids:
                    self._calls[response_id].append(operation)
                if operation.previous_response_id:
                    self._linked.append(operation)

    def joins(self) -> Iterator[tuple[str, str]]:
        """Yield the pairs of traces that belong to one run, because a call in the second continues a turn of the first.

        Where a chain forks, the earliest branch continues the run, and so do the attempts that failed.
        """
        continued: set[Operation] = set()
        for operation in sorted(self._linked, key=lambda operation: (operation.span.start_ns, operation.span.trace_id)):
            previous = self._previous(operation)
            if previous is None or not _is_same_turn(previous, operation):
                continue
            if operation.ending.error or previous not in continued:
                yield previous.span.trace_id, operation.span.trace_id
            if not operation.ending.error:
                continued.add(previous)

    def history_of(self, operation: Operation) -> ProviderHistory:
        """Collect the messages of the calls that lead up to this one, oldest first."""
        calls: dict[Operation, None] = {}
        while operation.previous_response_id and (previous := self._previous(operation)) and previous not in calls:
            calls[operation := previous] = None
        messages = [
            message
            for call in reversed(calls)
            for message in (*call.content.inputs, call.reply)
            if message and message.role != "system"
        ]
        return ProviderHistory(messages, not operation.previous_response_id and all(call.reply for call in calls))

    def _previous(self, operation: Operation) -> Operation | None:
        """Find the call whose response this one names.

        A mock or a cache may give one id many times, so the nearest earlier call is preferred, in the same trace first.
        """

        def distance(other: Operation) -> tuple[bool, bool, int]:
            gap = operation.span.start_ns - other.span.start_ns
            return other.span.trace_id != operation.span.trace_id, gap < 0, abs(gap)

        calls = self._calls.get(operation.previous_response_id or "", ())
        return min((other for other in calls if other.span is not operation.span), key=distance, default=None)


def _is_same_turn(previous: Operation, operation: Operation) -> bool:
    """Whether a call continues a tool loop, as opposed to answering a new message from the user."""
    return asks_for_tool(previous) or any(message.results for message in operation.content.inputs)


def names_a_response(span: Span) -> bool:
    """Whether a span is a model call that continues an earlier response."""
    return previous_response_id(span.attributes) is not None and kind_of(span.attributes) == "model"


def restore_history(operations: Sequence[Operation], chains: Chains) -> tuple[bool, bool]:
    """Put what came before a run into the prompt of its first call, as if the application had sent it again.

    Returns whether anything was put there, and whether a call that the run builds on is missing.
    """
    calls = [operation for operation in operations if operation.kind == "model"]
    own = {response_id for operation in calls for response_id in operation.response_ids}
    unnamed = [operation for operation in calls if not operation.response_ids and not operation.ending.error]
    first = min(
        calls, key=lambda operation: (operation.previous_response_id in own, operation.span.start_ns), default=None
    )
    restored = lost = False
    for operation in calls:
        if operation.previous_response_id is None or operation.previous_response_id in own:
            continue
        history = chains.history_of(operation)
        # Where responses were recorded without their ids, an earlier one of this run is taken to be the one named.
        lost |= not history.is_whole and (operation is first or all(other is operation for other in unnamed))
        if operation is first and history.messages:
            operation.content.inputs, restored = [*history.messages, *operation.content.inputs], True
    # Not every instrumentation records the link, but a result cannot be the start of a conversation.
    return restored, lost or (bool(calls) and all(map(_opens_with_result, calls)))


def _opens_with_result(operation: Operation) -> bool:
    return bool(next((message.results for message in operation.content.inputs if message.role != "system"), None))


class ReadRun(NamedTuple):
    """A run as it was read from its own spans, before it is compared with the other runs."""

    trajectory: Trajectory
    is_unfinished: bool
    """Whether it is a lone model call that asks for a tool, which a later call may replay."""


def without_replayed(runs: Sequence[ReadRun]) -> list[Trajectory]:
    """Drop each unfinished lone call whose tool calls are steps of another run, so that a loop is judged once.

    A call that no run replays is where its loop stopped, and is kept so that its tool calls are checked. Replays are
    counted, because two loops may make the same call.
    """
    unfinished = [run for run, is_unfinished in runs if is_unfinished]
    replayed: Counter[Hashable] = Counter()
    for run, is_unfinished in runs if unfinished else ():
        if not is_unfinished:
            replayed.update(_tool_calls(run, replayed=True))
    dropped = set()
    for run in sorted(unfinished, key=lambda run: (len(run.steps), run.start_ns, run.id), reverse=True):
        requested, history = _tool_calls(run, replayed=False), _tool_calls(run, replayed=True)
        # Where the reply was not recorded, only the calls in the prompt can be lost.
        if any(replayed[key] < count for key, count in (requested or history).items()):
            replayed.update(history)
        else:
            replayed.subtract(requested)
            dropped.add(run.id)
    return [run for run, _ in runs if run.id not in dropped]


def _tool_calls(run: Trajectory, *, replayed: bool) -> Counter[Hashable]:
    """Count the tool calls known only from a prompt's history, or else those that the run's own spans ask for."""
    return Counter(
        (step.call_id or run.task, step.name, argument_key(step.input))
        for step in run.steps
        if (requester := run.step(step.requested_by or 0)) and (requester.start_ns is None) == replayed
    )


def is_unfinished_lone_call(operations: Sequence[Operation]) -> bool:
    """Whether the spans are one model call that asks for a tool, with no span of the application's around it."""
    if len(operations) != 1:
        return False
    [call] = operations
    if call.ending.error or call.previous_response_id:
        return False
    around = [node.span for node in lineage(call.node)]
    if around[0].parent_id and not around[0].has_remote_parent:
        return False
    return all(kind_of(span.attributes) == "model" for span in around) and asks_for_tool(call)


def may_be_lone_call(span: Span) -> bool:
    """Whether a span is a model call with no parent in its own service."""
    return (span.parent_id is None or span.has_remote_parent) and kind_of(span.attributes) == "model"


def loop_keys(spans: Sequence[Span], logs: Sequence[LogRecord]) -> set[Hashable]:
    """Return the keys that a trace shares with the other traces of its chat loop, which must be read with it.

    There is one for each tool call that its model calls ask for or replay.
    """
    operations = read_operations(outline(spans), SpanReaders(spans, logs))
    messages = (
        message for operation in operations for message in (*operation.content.inputs, operation.reply) if message
    )
    calls = {(call.id, call.name, argument_key(call.arguments)) for message in messages for call in message.calls}
    return {digest(ascii(call))[:16] for call in calls}


def asks_for_tool(call: Operation) -> bool:
    """Whether a model call's reply, or its finish reason, asks the application to run a tool."""
    asks = call.reply is not None and len(call.reply.calls) > len(call.reply.results)
    return asks or stops_for_tool(call.source.attributes)
