"""Correct the times of spans whose clock contradicts the order that the run itself proves.

The messages and the tree of spans give constraints, such as that a tool began after the reply that asked for it. All
the spans of one clock are then moved together, so that their order among themselves is kept. A clock that contradicts
nothing is left alone.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import pairwise

from otel_trajeval.ingest.messages import Message
from otel_trajeval.ingest.operations import Operation
from otel_trajeval.ingest.parts import ToolCall, argument_key
from otel_trajeval.ingest.tree import SpanNode
from otel_trajeval.model import APPROVAL, Span, frozen

_SERVER, _CLIENT, _PRODUCER, _CONSUMER = 2, 3, 4, 5


_MOST_CLOCKS = 48
# Node starts its spans on whole milliseconds.
_ROUNDING_NS = 1_000_000

Clocks = Mapping[SpanNode, Hashable]
"""The clock that timed each span."""


@dataclass(frozen=True, slots=True)
class Correction:
    """A run's spans with their times corrected."""

    spans: Sequence[Span]
    margins: Mapping[str, int]
    """For each span id, how much earlier than its corrected time the span may have been."""


def corrected(nodes: Sequence[SpanNode], operations: Sequence[Operation]) -> Correction | None:
    """Correct the times of a run's spans. Returns None if the clocks agree with the run."""
    hosts = _hosts(nodes)
    proofs = list(message_order(operations))
    if len(set(hosts.values())) == 1 and not any(_is_broken(proof, hosts) for proof in proofs):
        return _moved(nodes, proofs, {}, {})
    proofs += tree_order(nodes, operations)
    if not (broken := [proof for proof in proofs if _is_broken(proof, hosts)]):
        return _moved(nodes, proofs, {}, {})
    proofs.sort(key=lambda proof: (proof.evidence, proof.room_ns))
    best: tuple[int, Clocks, _ClockOffsets] | None = None
    for clocks in _possible_clocks(nodes, operations, hosts, broken):
        if len(set(clocks.values())) <= _MOST_CLOCKS:
            offsets = _ClockOffsets(_clocks_by_trust(nodes, operations, clocks, broken))
            unmet = sum(
                not offsets.require(proof, clocks) and proof.evidence is OrderEvidence.CAUSE for proof in proofs
            )
            best = (unmet, clocks, offsets) if best is None or unmet < best[0] else best
            if not unmet:
                break
    if best is None:
        return None
    _, clocks, offsets = best
    shifts, margins = offsets.choose()
    return _moved(
        nodes,
        proofs,
        {node: shifts[clocks[node]] for node in nodes},
        {node.span.span_id: margin for node in nodes if (margin := margins.get(clocks[node]))},
    )


def _hosts(nodes: Sequence[SpanNode]) -> Clocks:
    """Give each span the clock of its host. Spans with equal resources are taken to share one."""
    resources = {id(node.span.origin): node.span.origin.resource for node in nodes}
    first = next(iter(resources.values()))
    names = {key: "" if each == first else repr(sorted(each.items())) for key, each in resources.items()}
    return {node: names[id(node.span.origin)] for node in nodes}


class OrderEvidence(IntEnum):
    """The reasons to believe that one moment came before another, from the surest to the weakest."""

    CAUSE = 0
    """One call began because of another."""
    RESULT = 1
    """A call had ended when its result was in a prompt, though its span may have been closed later."""
    REPLY = 2
    """A reply had ended when its tools began, unless they were run while it was streamed."""
    PARENT = 3
    """A span lies within its parent."""


@frozen
class Precedence:
    """A constraint that a moment of one span came no later than a moment of another, each by its own clock."""

    evidence: OrderEvidence
    first: SpanNode
    first_ns: int
    second: SpanNode
    second_ns: int

    @property
    def room_ns(self) -> int:
        """The time between the two moments. It is negative where the clocks contradict the constraint."""
        return self.second_ns - self.first_ns


def _is_broken(proof: Precedence, hosts: Clocks) -> bool:
    """Whether the times contradict a constraint. On one host, only a cause that follows its effect counts."""
    if hosts[proof.first] != hosts[proof.second]:
        return proof.room_ns < 0
    return proof.evidence is OrderEvidence.CAUSE and proof.room_ns < -_ROUNDING_NS


def _moved(
    nodes: Sequence[SpanNode],
    proofs: Sequence[Precedence],
    shifts: Mapping[SpanNode, int],
    margins: Mapping[str, int],
) -> Correction | None:
    """Shift the spans, and make each call end no later than the prompt that holds its result."""
    ends: dict[SpanNode, int] = {}
    for proof in proofs:
        if proof.evidence is OrderEvidence.RESULT:
            limit = proof.second_ns + shifts.get(proof.second, 0)
            if proof.first_ns + shifts.get(proof.first, 0) > limit + _ROUNDING_NS:
                ends[proof.first] = min(limit, ends.get(proof.first, limit))
    if not ends and not any(shifts.values()):
        return None
    return Correction([_shifted(node.span, shifts.get(node, 0), ends.get(node)) for node in nodes], margins)


def _shifted(span: Span, by_ns: int, end_ns: int | None) -> Span:
    return replace(
        span,
        start_ns=span.start_ns + by_ns,
        end_ns=span.end_ns + by_ns if end_ns is None else max(end_ns, span.start_ns + by_ns),
        events=tuple(replace(event, time_ns=event.time_ns and event.time_ns + by_ns) for event in span.events),
    )


class _ClockOffsets:
    """A system of difference constraints on what is to be added to each clock."""

    def __init__(self, clocks: Sequence[Hashable]) -> None:
        self._most: dict[Hashable, dict[Hashable, float]] = {
            first: {second: 0 if first == second else math.inf for second in clocks} for first in clocks
        }
        """`_most[a][b]` is the most by which the offset of `a` may exceed that of `b`."""

    def require(self, proof: Precedence, clocks: Clocks) -> bool:
        """Add a constraint. Returns False, and changes nothing, if it contradicts those that were added before."""
        first, second, most = clocks[proof.first], clocks[proof.second], self._most
        if first == second:
            return proof.room_ns >= -_ROUNDING_NS
        if proof.room_ns + most[second][first] < 0:
            return False
        if proof.room_ns < most[first][second]:
            for row in most.values():
                for other, onward in most[second].items():
                    row[other] = min(row[other], row[first] + proof.room_ns + onward)
        return True

    def choose(self) -> tuple[dict[Hashable, int], dict[Hashable, int]]:
        """Return an offset for each clock, and how much lower it could be. Clocks share an offset where they can."""
        offsets: dict[Hashable, int] = {}
        for clock in self._most:
            low, high = self._range(clock, offsets)
            choices = (0, *offsets.values(), high, low)
            offsets[clock] = int(next(each for each in choices if low <= each <= high and math.isfinite(each)))
        believed = {clock: 0 for clock, offset in offsets.items() if not offset}
        room: dict[int, float] = {}
        for clock, offset in offsets.items():
            room[offset] = min(room.get(offset, math.inf), offset - self._range(clock, believed)[0])
        return offsets, {clock: int(room[offset]) for clock, offset in offsets.items() if room[offset] < math.inf}

    def _range(self, clock: Hashable, fixed: Mapping[Hashable, int]) -> tuple[float, float]:
        return (
            max((offset - self._most[other][clock] for other, offset in fixed.items()), default=-math.inf),
            min((offset + self._most[clock][other] for other, offset in fixed.items()), default=math.inf),
        )


def _possible_clocks(
    nodes: Sequence[SpanNode], operations: Sequence[Operation], hosts: Clocks, broken: Sequence[Precedence]
) -> Iterator[Clocks]:
    """Yield ever finer guesses at which spans share a clock, because two hosts may have the same resource.

    The guesses are one clock for each host, then for each kind of call, for each tool, and for each disputed call.
    """
    yield hosts
    calls = [operation for operation in operations if operation.kind in ("model", "tool")]
    suspects = {node for proof in broken for node in (proof.first, proof.second)}
    divisions: list[Clocks] = [
        {operation.node: operation.kind for operation in calls},
        {operation.node: (operation.kind, operation.name) for operation in calls},
        {operation.node: operation for operation in calls if operation.node in suspects},
    ]
    for division in divisions:
        parts: dict[SpanNode | None, Hashable] = {}
        for node in nodes:
            parts[node] = division.get(node, parts.get(node.parent))
        yield {node: (hosts[node], parts[node]) for node in nodes}


def _clocks_by_trust(
    nodes: Sequence[SpanNode], operations: Sequence[Operation], clocks: Clocks, broken: Sequence[Precedence]
) -> list[Hashable]:
    """Sort the clocks, the most trusted first. The first is never moved.

    It is the clock of an approval, whose expiry is a time on that clock, or else the root's.
    """
    approving = (node for node in nodes if any(event.name == APPROVAL for event in node.span.events))
    reference = clocks[next(approving, nodes[0])]
    disputes = Counter(clocks[node] for proof in broken for node in (proof.first, proof.second))
    of_tools = {clocks[operation.node] for operation in operations if operation.kind == "tool"}
    return sorted(
        dict.fromkeys(clocks.values()), key=lambda each: (each != reference, disputes[each], each in of_tools)
    )


def message_order(operations: Sequence[Operation]) -> Iterator[Precedence]:
    """Yield the constraints that follow from which reply asked for each tool, and which prompt held its result."""
    models = [operation for operation in operations if operation.kind == "model"]
    tools = [operation for operation in operations if operation.kind == "tool"]
    replies = _Replies(models)
    ran: defaultdict[Operation | None, list[tuple[str | None, Operation]]] = defaultdict(list)
    for model, call_id, tool in _requests(models, tools):
        ran[model].append((call_id, tool))
        if model:
            yield from _before(model, tool, OrderEvidence.REPLY)
    unrequested = dict(ran[None])
    for model in models:
        previous, answered = replies.continued_by(model)
        if previous:
            yield from _before(previous, model, OrderEvidence.RESULT)
        for call_id, tool in ran[previous] if previous and answered else ():
            if call_id in answered or call_id is None or None in answered:
                yield from _before(tool, model, OrderEvidence.RESULT)
        for call_id in sorted(filter(None, answered & unrequested.keys())) if unrequested else ():
            yield from _before(unrequested[call_id], model, OrderEvidence.RESULT)


class _Replies:
    """An index of model calls by their replies."""

    def __init__(self, models: Sequence[Operation]) -> None:
        self._calls: defaultdict[Hashable, list[Operation]] = defaultdict(list)
        for operation in models:
            keys: list[Hashable] = [*operation.response_ids]
            if operation.reply:
                keys.append((len(operation.content.inputs), _reply_key(operation.reply)))
                keys += [("call", call.id) for call in operation.reply.calls if call.id]
            for key in keys:
                self._calls[key].append(operation)

    def continued_by(self, operation: Operation) -> tuple[Operation | None, set[str | None]]:
        """Find the call whose reply is the last one in this call's prompt, if only one can be meant.

        Also returns the ids of the tool results that follow that reply.
        """
        prompt = operation.content.inputs
        end = len(prompt)
        while end and prompt[end - 1].role != "assistant":
            end -= 1
        start = end
        while start and prompt[start - 1].role == "assistant":
            start -= 1
        answered = {result.id or None for message in prompt[start:] for result in message.results}
        found = self._calls.get(operation.previous_response_id, [])
        if not found and start and end:
            said = next((message for message in prompt[start:end] if message.calls), prompt[end - 1])
            alike = self._calls.get((start, _reply_key(said)), ())
            found = [other for other in alike if other.content.inputs == prompt[:start]]
        if not found and (call_id := min(filter(None, answered), default=None)):
            # The history was trimmed. An id that a call was itself shown belongs to some earlier turn.
            found = [other for other in self._calls.get(("call", call_id), ()) if not _was_shown(other, call_id)]
        return found[0] if len(found) == 1 and found[0] is not operation else None, answered


def _reply_key(reply: Message) -> str:
    return reply.calls[0].name if reply.calls else reply.text.strip()


def _was_shown(operation: Operation, call_id: str) -> bool:
    return any(result.id == call_id for message in operation.content.inputs for result in message.results)


def _requests(
    models: Sequence[Operation], tools: Sequence[Operation]
) -> Iterator[tuple[Operation | None, str | None, Operation]]:
    """Yield the requesting model call, the call id and the operation of each tool, where the match is certain."""
    asked = [(operation, call) for operation in models if operation.reply for call in operation.reply.calls]
    asked_ids = {call.id for _, call in asked}
    runs: defaultdict[Hashable, list[Operation]] = defaultdict(list)
    known_ids = set()
    for operation in tools:
        call, result = operation.content.call or ToolCall(operation.name), operation.content.result
        call_id = call.id or (result and result.id) or None
        if call_id and call_id in asked_ids:
            known_ids.add(call_id)
            runs[call_id, call.name].append(operation)
        elif call_id and None not in asked_ids:
            yield None, call_id, operation
        else:
            runs[_signature(call)].append(operation)
    requests: defaultdict[Hashable, list[tuple[Operation, ToolCall]]] = defaultdict(list)
    for operation, call in asked if runs else ():
        requests[(call.id, call.name) if call.id in known_ids else _signature(call)].append((operation, call))
    for key, spans in runs.items():
        # Equal calls pair up in order, if each has a span and they are all of one growing conversation.
        calls = sorted(requests[key], key=lambda request: len(request[0].content.inputs))
        if len(calls) == len(spans) and all(_extends(a, b) for (a, _), (b, _) in pairwise(calls)):
            for (model, call), tool in zip(
                calls, sorted(spans, key=lambda operation: operation.span.start_ns), strict=True
            ):
                yield model, call.id or None, tool


def _signature(call: ToolCall) -> Hashable:
    return None, call.name, argument_key(call.arguments)


def _extends(first: Operation, second: Operation) -> bool:
    """Whether the second call's prompt starts with the whole of the first's."""
    ours, theirs = first.content.inputs, second.content.inputs
    return first is second or (0 < len(ours) < len(theirs) and theirs[: len(ours)] == ours)


def _before(first: Operation, second: Operation, ended: OrderEvidence) -> tuple[Precedence, Precedence]:
    return (
        Precedence(OrderEvidence.CAUSE, first.node, first.span.start_ns + 1, second.node, second.span.start_ns),
        Precedence(ended, first.node, first.span.end_ns, second.node, second.span.start_ns),
    )


def tree_order(nodes: Sequence[SpanNode], operations: Sequence[Operation]) -> Iterator[Precedence]:
    """Yield the constraints that follow from the tree of spans.

    A child begins after its parent. It must also end first, but only where the parent is known to wait for it.
    """
    kinds = {operation.node: operation.kind for operation in operations}
    for child in nodes:
        if (parent := child.parent) is None:
            continue
        inner, outer = child.span, parent.span
        yield Precedence(OrderEvidence.PARENT, parent, outer.start_ns, child, inner.start_ns)
        is_request = inner.kind == _SERVER or outer.kind == _CLIENT or kinds.get(parent) == "tool"
        is_queued = inner.kind == _CONSUMER or outer.kind == _PRODUCER
        fits = inner.end_ns - inner.start_ns <= outer.end_ns - outer.start_ns
        if (is_request or kinds.get(child) in ("model", "agent")) and fits and not is_queued:
            yield Precedence(OrderEvidence.PARENT, child, inner.end_ns, parent, outer.end_ns)
