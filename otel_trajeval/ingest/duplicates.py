"""Finds the calls that were recorded twice, as happens when two instrumentations trace one library.

Within a trace, `without_duplicates` merges the records of one call, and keeps distinct calls apart even where they
nest. Across traces, `CallRecord.is_copy_of` finds a record that lost its parent and became a trace of its own.
"""

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from otel_trajeval.ingest.messages import Message, is_from_user
from otel_trajeval.ingest.operations import Operation, SpanReaders, fill, read_operations
from otel_trajeval.ingest.parts import ToolCall, argument_key
from otel_trajeval.ingest.survey import kind_of, span_facts
from otel_trajeval.ingest.tree import outline
from otel_trajeval.model import Attributes, LogRecord, Span, Usage, is_scrubbed

_RECENT = 16
"""How many earlier calls with the same mark a call is compared with."""
_NEIGHBOURS = 8
"""How many records with the same key, on either side in time, a possible copy is compared with."""
_CLOCK_SLACK_NS = 1_000_000
"""Node starts its spans on whole milliseconds."""
_SERVER_PREFIX = re.compile(r"(?:__|[./:])$")
_LAST_WORD = re.compile(r"[^\W_]*$")


def without_duplicates(operations: Sequence[Operation]) -> list[Operation]:
    """Merge the operations that record one call. Parents come before their children, here and in the result."""
    inner: defaultdict[Operation, list[Operation]] = defaultdict(list)
    for seen in operations:
        if seen.parent and seen.parent.kind == seen.kind:
            inner[seen.parent].append(seen)
    for outer in reversed(operations):
        if outer in inner:
            _merge_nested(outer, inner[outer])
    kept = _unmerged(operations) if inner else list(operations)
    calls = [seen for seen in kept if seen.kind in ("model", "tool")]
    if not _may_hold_twins(calls):
        return kept
    _merge_side_by_side(calls, {seen.parent for seen in kept})
    return _unmerged(kept)


def _unmerged(operations: Sequence[Operation]) -> list[Operation]:
    """Drop the merged operations, and move their children under the ones that absorbed them."""
    for seen in operations:
        while seen.merged_into and seen.merged_into.merged_into:
            seen.merged_into = seen.merged_into.merged_into
        if seen.parent:
            seen.parent = seen.parent.merged_into or seen.parent
    return [seen for seen in operations if not seen.merged_into]


def overlap(first: "Span | CallRecord", second: "Span | CallRecord", *, slack_ns: int = _CLOCK_SLACK_NS) -> bool:
    return first.start_ns < second.end_ns + slack_ns and second.start_ns < first.end_ns + slack_ns


def _merge_nested(outer: Operation, inner: list[Operation]) -> None:
    if outer.kind == "agent":
        # One run under two spans. An agent that calls itself again does so through a tool.
        for seen in inner:
            if seen.name == outer.name:
                _absorb(outer, seen)
        return
    if outer.kind == "model" and len(inner) > 1:
        if _may_hold_twins(inner):
            _merge_side_by_side(inner, set())
        inner = [seen for seen in inner if not seen.merged_into]
        if len(inner) > 1 and outer.usage == total_usage(inner):
            outer.usage = None
    if same := next((seen for seen in reversed(inner) if _may_be_same(outer, seen)), None):
        _absorb(outer, same, prefer_other=len(inner) > 1 and outer.kind == "model")


def total_usage(operations: Sequence[Operation]) -> Usage:
    counts = [seen.usage for seen in operations if seen.usage]
    return Usage(sum(usage.input_tokens for usage in counts), sum(usage.output_tokens for usage in counts))


def _merge_side_by_side(operations: list[Operation], parents: Set[Operation | None]) -> None:
    """Merge records of one call that are not nested. Instrumentations that share no context only overlap in time."""
    producers = {seen: {_producer(seen)} for seen in operations}
    recent: defaultdict[Hashable, deque[Operation]] = defaultdict(lambda: deque(maxlen=_RECENT))
    for seen in sorted(operations, key=lambda seen: seen.span.start_ns):
        marks = list(_marks(seen))
        candidates = (other for mark in marks for other in reversed(recent[mark]))
        others = (other for other in candidates if _producer(seen) not in producers[other] or _repeats(other, seen))
        if twin := next((other for other in others if _are_twins(other, seen, parents)), None):
            producers[twin].add(_producer(seen))
            _absorb(twin, seen)
        else:
            for mark in marks:
                recent[mark].append(seen)


def _may_hold_twins(operations: Sequence[Operation]) -> bool:
    ids = [response_id for seen in operations for response_id in seen.response_ids]
    producers = {(seen.kind, _producer(seen)) for seen in operations}
    return len(set(ids)) < len(ids) or len(producers) > len({kind for kind, _ in producers})


def _repeats(first: Operation, second: Operation) -> bool:
    """Whether two spans have the same reply id, time and prompt. Spans from one producer need this firmer evidence."""
    if set(first.response_ids).isdisjoint(second.response_ids) or not overlap(first.span, second.span, slack_ns=0):
        return False
    ours, theirs = ([m.text for m in seen.content.inputs if m.role != "system"] for seen in (first, second))
    return ours == theirs or not ours or not theirs


def _producer(seen: Operation) -> tuple[str, str, bool]:
    """Identify the instrumentation. For exports that keep no scope, an SDK's own span is told by its HTTP route."""
    return seen.span.origin.scope_name, seen.dialect.name, "http.route" in seen.span.attributes


def _marks(seen: Operation) -> Iterator[Hashable]:
    """Yield the values that two records of one call would have in common."""
    if seen.kind == "tool":
        yield "tool", _LAST_WORD.findall(seen.name[-64:])[0]
        return
    yield from seen.response_ids
    if seen.reply and _has_content(seen.reply):
        yield seen.reply.text.strip(), tuple(call.id for call in seen.reply.calls)
        yield seen.reply.text.strip(), tuple(call.name for call in seen.reply.calls)
    if seen.usage:
        yield seen.usage
    if seen.ending.error:
        yield "failed", seen.span.parent_id


def _are_twins(first: Operation, second: Operation, parents: Set[Operation | None]) -> bool:
    # A model span may hang elsewhere than its twin, since instrumentors need not share a context.
    # One with spans below it could then be made its own ancestor.
    are_leaves = first not in parents and second not in parents
    may_merge = first.parent is second.parent or (first.kind == "model" and are_leaves)
    return may_merge and overlap(first.span, second.span) and _may_be_same(first, second) and _ask_alike(first, second)


def _ask_alike(first: Operation, second: Operation) -> bool:
    """Whether two replies can be asking for the same calls. Parallel branches may ask one tool for different things."""
    if not (first.reply and second.reply) or not set(first.response_ids).isdisjoint(second.response_ids):
        return True
    return all(map(may_be_same_call, first.reply.calls, second.reply.calls))


def may_be_same_call(first: ToolCall, second: ToolCall) -> bool:
    """Whether two records share an id, or else agree in the name and in whatever arguments both have whole."""
    if first.id and first.id == second.id:
        return True
    are_known = all(
        call.arguments not in (None, "", "{}") and not call.cut and not is_scrubbed(call.arguments or "")
        for call in (first, second)
    )
    return first.name == second.name and (
        not are_known or argument_key(first.arguments) == argument_key(second.arguments)
    )


def is_same_tool(first: str, second: str, *, over_mcp: bool = False) -> bool:
    """Whether two names are equal, but for a server's prefix such as that of `mcp__shop__refund`.

    In `shop_refund` the first word may be part of the tool's own name, so it counts as a prefix only `over_mcp`.
    """
    short, long = sorted((first, second), key=len)
    if not short or not long.endswith(short):
        return first == second
    prefix = long.removesuffix(short)
    return not prefix or bool(_SERVER_PREFIX.search(prefix[-2:])) or (over_mcp and prefix.endswith(("_", "-")))


def is_over_mcp(operation: Operation) -> bool:
    return "mcp.method.name" in operation.span.attributes or operation.span.name.startswith("tools/call")


def _may_be_same(first: Operation, second: Operation) -> bool:
    """Whether the two agree in everything that both recorded."""
    if first.kind != "model":
        return _same_tool_call(first, second)
    if first.response_ids and second.response_ids and set(first.response_ids).isdisjoint(second.response_ids):
        return False
    if first.usage and second.usage and first.usage.output_tokens != second.usage.output_tokens:
        return False
    if first.reply and second.reply and _has_content(first.reply) and _has_content(second.reply):
        return _replies_agree(first.reply, second.reply)
    if second.ending.error and not first.ending.error:
        return not (first.reply or first.usage)
    return bool(first.usage and second.usage) or _prompts_agree(first, second)


def _same_tool_call(first: Operation, second: Operation) -> bool:
    ours, theirs = first.content.call, second.content.call
    over_mcp = is_over_mcp(first) or is_over_mcp(second)
    named_alike = is_same_tool(first.name, second.name, over_mcp=over_mcp)
    if not ours or not theirs:
        return named_alike
    if ours.id and ours.id == theirs.id:
        return True
    # An MCP span may have the id of its own request, where the framework's has the model's.
    if ours.id and theirs.id and is_over_mcp(first) == is_over_mcp(second):
        return False
    if any(arguments is None or is_scrubbed(arguments) for arguments in (ours.arguments, theirs.arguments)):
        return named_alike
    # LlamaIndex nests `_retrieve` in `retrieve`, so a retrieval is known by its query.
    named_alike = named_alike or first.kind == "retrieval"
    return named_alike and argument_key(ours.arguments) == argument_key(theirs.arguments)


def _has_content(message: Message) -> bool:
    return bool(message.text or message.calls)


def _replies_agree(first: Message, second: Message) -> bool:
    if first.calls and second.calls:
        return first.calls[0].name == second.calls[0].name
    ours, theirs = first.text.strip(), second.text.strip()
    # A framework may parse tool calls out of the text, or trim it.
    return bool(ours and theirs and (ours in theirs or theirs in ours)) or first.lost or second.lost


def _prompts_agree(first: Operation, second: Operation) -> bool:
    ours, theirs = (
        next((m.text for m in reversed(seen.content.inputs) if m.role == "user" and m.text and not m.lost), "")
        for seen in (first, second)
    )
    return ours in theirs or theirs in ours


def _absorb(kept: Operation, other: Operation, *, prefer_other: bool = False) -> None:
    """Merge `other` into `kept`. The step takes the span with more content, or else the outer or earlier one."""
    other.merged_into = kept
    if kept.kind == "model" and (prefer_other or _richness(other) > _richness(kept)):
        for name in ("node", "span", "source", "dialect", "content", "name", "reply"):
            ours = getattr(kept, name)
            setattr(kept, name, getattr(other, name))
            setattr(other, name, ours)
    fill(kept.content, other.content)
    kept.reply = _completed(kept.reply, other.reply) if kept.reply and other.reply else kept.reply or other.reply
    if kept.kind == "tool":
        kept.alias = other.alias or (other.name if other.name != kept.name else kept.alias)
    kept.usage = kept.usage or other.usage
    kept.agent = kept.agent or other.agent
    kept.response_ids = kept.response_ids or other.response_ids
    kept.previous_response_id = kept.previous_response_id or other.previous_response_id
    if kept.kind != "agent" and not kept.ending.error and not kept.ending.paused:
        kept.ending = other.ending


def _completed(reply: Message, other: Message) -> Message:
    """Give a reply's calls the ids and the arguments that only another record of it has."""
    if [call.name for call in reply.calls] != [call.name for call in other.calls]:
        return reply
    calls = (
        (theirs if ours.arguments in (None, "{}") and theirs.arguments else ours)._replace(id=ours.id or theirs.id)
        for ours, theirs in zip(reply.calls, other.calls, strict=True)
    )
    return reply._replace(calls=tuple(calls))


def _richness(seen: Operation) -> tuple[bool, bool, bool]:
    has_prompt = any(message.text for message in seen.content.inputs)
    is_whole = not seen.source.cut and not seen.source.dropped_attributes
    return bool(seen.reply and _has_content(seen.reply)), has_prompt, has_prompt and is_whole


class CallRecord(NamedTuple):
    """One span's record of a model call, to be compared with those in other traces that share a call key."""

    trace_id: str
    start_ns: int
    end_ns: int
    is_lone: bool
    """Its trace holds nothing but this call."""
    scope: str
    content_size: int

    def is_copy_of(self, other: "CallRecord") -> bool:
        """Whether this record's trace can be ignored, since `other` records the same call at least as well.

        A record inside a run is better than a lone one. Of two lone ones, the one with more content is better. Two
        lone calls from one instrumentation are a question asked twice, and so are two calls at different times.
        """
        if not self.is_lone or self.trace_id == other.trace_id or not overlap(self, other):
            return False
        if not other.is_lone:
            return True
        # The console exporter names no scope.
        is_asked_twice = bool(self.scope) and self.scope == other.scope
        return not is_asked_twice and (self.content_size, self.trace_id) < (other.content_size, other.trace_id)


def content_size(attributes: Attributes) -> int:
    return sum(len(value) for value in attributes.values() if isinstance(value, str))


def loop_position(
    span: Span, logs: Sequence[LogRecord] = (), start: int | None = None
) -> tuple[int | None, tuple[int, ...]]:
    """Key the tool calls since the user's last message: in a model span's prompt, and with those of its reply.

    In a chat loop with no root span, the first key of each call is among the others of the call before it. It is not
    where the history was trimmed or the user spoke, and the earlier call must then be checked by itself.
    `start` is the first key so far, where the prompt comes in pieces.
    """

    def extended(key: int | None, messages: Sequence[Message]) -> int | None:
        for message in messages:
            key = None if is_from_user(message) else key
            for call in message.calls:
                key = hash((key, call.id, call.name, argument_key(call.arguments)))
        return key

    def of_last_call(messages: Sequence[Message]) -> int | None:
        last = [message._replace(calls=message.calls[-1:]) for message in messages if message.calls][-1:]
        return extended(0, last)  # not None, or a prompt that was trimmed to this call would match

    for seen in read_operations(outline([span]), SpanReaders([span], logs)):
        prompt, reply = seen.content.inputs, seen.reply
        replayed = extended(start, prompt)
        asks = reply and len(reply.calls) > len(reply.results)
        requested = {extended(replayed, [reply]), of_last_call([reply])} if reply and asks else set()
        # The SDK drops a long prompt's first messages, and the run then says that it lost them.
        is_headless = replayed is not None and seen.source.dropped_attributes
        return of_last_call(prompt) if is_headless else replayed, tuple(filter(None, requested))
    return start, ()


def copied_traces(traces: Mapping[str, Sequence[Span]]) -> set[str]:
    """Find the ids of the traces that are only a copy of a call in another."""
    lone = {trace_id for trace_id, spans in traces.items() if _is_lone_call(spans)}
    if not lone or len(traces) == 1:
        return set()
    by_key: defaultdict[str, list[CallRecord]] = defaultdict(list)
    for trace_id, spans in traces.items():
        for span in spans:
            for key in span_facts(span.attributes).call_keys:
                scope, size = span.origin.scope_name, content_size(span.attributes)
                by_key[key].append(CallRecord(trace_id, span.start_ns, span.end_ns, trace_id in lone, scope, size))
    copies: set[str] = set()
    for records in by_key.values():
        records.sort(key=lambda record: (record.start_ns, record))
        for position, record in enumerate(records):
            neighbours = records[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS]
            if any(record.is_copy_of(other) and other.trace_id not in copies for other in neighbours):
                copies.add(record.trace_id)
    return copies


def _is_lone_call(spans: Sequence[Span]) -> bool:
    ids = {span.span_id for span in spans}
    tops = {span.span_id: span for span in spans if span.parent_id not in ids}
    return len(tops) == 1 and all(kind_of(top.attributes) == "model" for top in tops.values())
