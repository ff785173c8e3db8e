"""Find the agent's work that is in a run's spans and in none of its steps.

It may be in a span that no dialect knows, in a span whose attributes were evicted, or in attributes that the span's
dialect did not read. A span that only repeats a call that was read, as a second instrumentation's does, is no loss.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from itertools import pairwise

from otel_trajeval.ingest.agent_signs import (
    MESSAGE_EVENTS,
    UNREAD,
    Sign,
    content_keys,
    holds_messages,
    is_transport,
    messages_in,
    names_a_call,
    sign_of,
    tools_named_by_keys,
    tools_named_in,
    words_of,
)
from otel_trajeval.ingest.drafts import Draft
from otel_trajeval.ingest.duplicates import is_same_tool
from otel_trajeval.ingest.messages import parse_messages
from otel_trajeval.ingest.operations import Operation, SpanReaders
from otel_trajeval.ingest.parts import argument_key
from otel_trajeval.ingest.stray_calls import KnownCalls
from otel_trajeval.ingest.survey import finish_reason, kind_of, stops_for_tool
from otel_trajeval.ingest.tree import SpanNode
from otel_trajeval.ingest.unread import Unread
from otel_trajeval.ingest.values import label_of, structure_of, text_of
from otel_trajeval.model import Span

_MOST_KEYS = 3
# Where an agent or a chain says what it did.
_REPORTED = (
    *("output.value", "gen_ai.output.messages", "gen_ai.completion", "traceloop.entity.output"),
    *("langfuse.observation.output", "mlflow.spanOutputs"),
)
_OF_A_REPLY = re.compile(r'"(?:assistant|arguments|args|input)"')
_is_prompt_key = lru_cache(maxsize=1024)(re.compile(r"input|prompt|request|definitions|schema|tools").search)
_is_reply_key = lru_cache(maxsize=1024)(re.compile(r"output|completion|response").search)
_TOOL_SPAN_NAME = re.compile(r"^(?:execute_tool|tools/call|running tool\b)|^tool[.:]|\.tool(?:_?[cC]all)?$")
# A framework may give these names to a wrapper, so they count only on a span of no dialect.
_BARE_TOOL_NAME = re.compile(r"(?:(?:tool|function).?(?:call|use)|(?:call|run|invoke|execute).?tool)(?![a-z_])")
_NAME_IN_JSON = re.compile(r'"name": ?"([^"\\]{1,200})"')
_MARKS_OF_ARGUMENTS = ('"arg', 'input"', '"param', '_args"', '"tool_kwargs"')
# These models cannot ask for a tool.
_NOT_CHAT = frozenset({"moderation", "moderations", "embed", "embedding", "embeddings", "rerank", "transcription"})
# The words of a span name that says only that some tool ran.
_GENERIC = frozenset(
    {"tool", "tools", "call", "use", "run", "running", "execute", "execution", "function", "ai", "mcp"}
)


def unread_spans(
    nodes: Sequence[SpanNode], operations: Sequence[Operation], readers: SpanReaders, steps: Sequence[Draft]
) -> Iterator[Unread]:
    """Report the spans that look like an agent's work, and that no operation accounts for.

    `operations` must include those that were merged into others.
    """
    called = _called(steps)
    read = {operation.node for operation in operations}
    shown, known = cache(lambda: _shown(steps)), cache(lambda: KnownCalls(steps))
    related: Mapping[SpanNode, Sequence[Operation]] | None = None
    for node in nodes:
        span = node.span
        if span.events and any(not _is_among(name, called) for name in _tools_in_events(span)):
            yield Unread(f"an event of the span '{span.name}'")
        if keys := [key for key in _REPORTED if key in span.attributes and _reports_other_calls(span, key, known())]:
            yield Unread(f"{_listed(keys)} in the span '{span.name}'")
        if UNREAD in span.attributes:
            yield Unread(label_of(span.attributes[UNREAD]) or f"the span '{span.name}'")
        elif node not in read and ((sign := _sign(span, readers)) or _was_evicted(span)):
            related = _related(nodes, operations) if related is None else related
            is_copy = sign == "messages" and _copies_history(span, shown())
            if not is_copy and not _is_repeat(node, sign, related.get(node, ()), called):
                yield Unread(_described(span))


def _reports_other_calls(span: Span, key: str, known: KnownCalls) -> bool:
    """Whether an agent's or a chain's output has a call that is no step, as that of a graph in another service does.

    Calls before the user's last message are examples or earlier turns. The marks spare parsing most outputs.
    """
    value = span.attributes[key]
    if not isinstance(value, str) or kind_of(span.attributes) not in ("agent", "wrapper"):
        return False
    return any(map(value.__contains__, _MARKS_OF_ARGUMENTS)) and known.misses(structure_of(value), last_turn=True)


def _sign(span: Span, readers: SpanReaders) -> Sign | None:
    kind = kind_of(span.attributes)
    # A dialect that takes a span for a call and then finds a wrapper in it has understood it.
    if kind not in (None, "wrapper"):
        return None
    if sign := sign_of(span.attributes, is_wrapper=kind is not None):
        return None if sign == "model" and not _NOT_CHAT.isdisjoint(words_of(span.name)) else sign
    if _TOOL_SPAN_NAME.search(span.name) or (kind is None and _BARE_TOOL_NAME.match(span.name.lower())):
        return "tool"
    has_messages = kind is None and any(event.event_name in MESSAGE_EVENTS for event in readers.of(span).events)
    return "model" if has_messages else None


def _was_evicted(span: Span) -> bool:
    """Whether the attributes that said what a span is may be among those that it lost."""
    return span.dropped_attributes > 0 and kind_of(span.attributes) is None and not is_transport(span.attributes)


def _related(nodes: Sequence[SpanNode], operations: Sequence[Operation]) -> Mapping[SpanNode, Sequence[Operation]]:
    """Map each span that is no operation to the nearest operation above it and the nearest ones below it."""
    own = {operation.node: operation for operation in operations}
    above: dict[SpanNode | None, Operation | None] = {}
    related: defaultdict[SpanNode, list[Operation]] = defaultdict(list)
    for node in reversed(nodes):
        if node.parent:
            # A few of each kind are enough to tell, and keep this linear.
            below = [own[node]] if node in own else list({each.kind: each for each in related[node]}.values())
            related[node.parent] += below
    for node in nodes:
        above[node] = own.get(node) or above.get(node.parent)
        if (outer := above.get(node.parent)) and outer.kind != "agent":
            related[node].append(outer)
    return related


def _is_repeat(node: SpanNode, sign: Sign | None, related: Sequence[Operation], called: set[str]) -> bool:
    """Whether a span only wraps, or is a part of, a call that was read."""
    attributes = node.span.attributes
    named = set(tools_named_by_keys(attributes))
    if sign == "tool":
        tools = {each.name for each in related if each.kind in ("tool", "handoff", "retrieval")}
        has_model = any(each.kind == "model" for each in related)
        if tools and all(_is_among(name, tools) for name in named):
            return bool(named) or not _is_named_otherwise(node.span, related, tools)
        # A model's span names the calls of its messages.
        if not (has_model and named and all("message" in key for key in attributes if attributes[key] in list(named))):
            return False
    elif not any(each.kind == "model" or each.span.start_ns >= node.span.start_ns for each in related):
        return False
    named.update(name for key in attributes for name in tools_named_in(attributes[key]))
    return all(_is_among(name, called) for name in named)


def _is_named_otherwise(span: Span, related: Sequence[Operation], tools: set[str]) -> bool:
    """Whether an unknown tool span inside a tool has a name of its own, as a call that the outer tool made has."""
    words = set(words_of(span.name))
    is_inside = all(each.span.start_ns <= span.start_ns and span.end_ns <= each.span.end_ns for each in related)
    is_alike = words <= _GENERIC or any(words.issuperset(words_of(name)) for name in tools)
    return is_inside and not is_alike and kind_of(span.attributes) is None


def _shown(steps: Sequence[Draft]) -> set[object]:
    calls = {(step.name, argument_key(step.input)) for step in steps if step.type != "llm"}
    return {"", *calls, *(step.output for step in steps)}


def _copies_history(span: Span, shown: set[object]) -> bool:
    """Whether a span's messages hold only what the steps show, as when the application builds a prompt or saves one."""
    values = [span.attributes[key] for key in span.attributes if holds_messages(span.attributes[key])]
    for value in values:
        messages = parse_messages(messages_in(value))
        calls = [(call.name, argument_key(call.arguments)) for message in messages for call in message.calls]
        is_read = not any(message.unread for message in messages) and len(list(tools_named_in(value))) <= len(calls)
        if not (messages and is_read and shown.issuperset([*calls, *(message.text for message in messages)])):
            return False
    return bool(values)


def _described(span: Span) -> str:
    if span.dropped_attributes:
        return f"the span '{span.name}', which lost {span.dropped_attributes} attributes to the SDK's limit"
    return f"the span '{span.name}'" + (f" (with {_listed(span.attributes)})" if span.attributes else "")


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(sorted(keys)[:_MOST_KEYS])


def _tools_in_events(span: Span) -> Iterator[str]:
    for event in span.events:
        if not event.name.startswith("trajeval."):
            yield from tools_named_by_keys(event.attributes)
            if names_a_call(words_of(event.name)) and (name := label_of(event.attributes.get("name"))):
                yield name


def _called(steps: Sequence[Draft]) -> set[str]:
    return {name for step in steps if step.type != "llm" for name in (step.name, step.alias) if name}


def _is_among(name: str, names: set[str]) -> bool:
    return name in names or any(is_same_tool(name, other, over_mcp=True) for other in names)


def unread_calls(
    operations: Sequence[Operation], replies: Mapping[Operation, Draft], steps: Sequence[Draft]
) -> Iterator[Unread]:
    """Report the calls that a span of a known dialect shows, and that its dialect did not find.

    `steps` holds the earlier turns' steps, and then the run's own, before the answer tools are folded away.
    """
    called = _called(steps)
    followed = {step for step, after in pairwise(steps) if after.type not in ("llm", "user")}
    named_by_span = {(step.span_id, step.name) for step in steps if step.type == "tool"}
    last = next(reversed([*replies.values()]), None)
    for operation in operations:
        span, reply = operation.span, replies.get(operation)
        if operation.kind == "tool":
            if (span.span_id, operation.name) in named_by_span and _lacks_name(operation):
                yield Unread(f"the name of the tool in the span '{span.name}'")
        elif reply and reply.requests:
            if keys := _keys_with_further_calls(operation, called):
                yield Unread(f"{_listed(keys)} in the span '{span.name}'")
        elif reply or (operation.kind == "agent" and not replies):
            if keys := {*_keys_with_other_calls(operation, called), *_keys_with_unread_messages(operation, reply)}:
                yield Unread(f"{_listed(keys)} in the span '{span.name}'")
            elif (
                reply
                and reply not in followed
                and not reply.failed
                and _may_have_asked(operation, reply, reply is last)
            ):
                yield Unread(f"the reply in the span '{span.name}'")


def _lacks_name(operation: Operation) -> bool:
    """Whether a tool was named after its span for want of an attribute, and that is not the tool's name."""
    name, attributes = operation.name, operation.source.attributes
    if any(attributes[key] == name for key in attributes if "operation" not in key):
        return False
    named = set(tools_named_by_keys(attributes))
    words = set(words_of(name))
    return not _is_among(name, named) if named else words <= _GENERIC and not words.isdisjoint(("tool", "tools"))


def _keys_with_further_calls(operation: Operation, called: set[str]) -> set[str]:
    """Find the attributes in which a reply has a call beside those that were read. The pattern spares parsing most."""
    attributes = operation.source.attributes
    texts = [value for key in filter(_is_reply_key, attributes) if isinstance(value := attributes[key], str)]
    if all(map(called.issuperset, map(_NAME_IN_JSON.findall, texts))):
        return set()
    # A tool that dispatches to others has a name and arguments among its own arguments.
    calls = (call for message in operation.content.outputs for call in message.calls)
    passed = {name for call in calls for name in tools_named_in(call.arguments)}
    return set(filter(_is_reply_key, _keys_with_other_calls(operation, called | passed)))


def _keys_with_other_calls(operation: Operation, called: set[str]) -> list[str]:
    """List the attributes that name a call which is no step. Words and results that were read may look like one."""
    attributes, content = operation.source.attributes, operation.content
    messages = (*content.system, *content.inputs, *content.outputs)
    said = [message.text for message in messages] + [each.text for message in messages for each in message.results]
    # A prompt that was read may have calls that are no steps, such as examples or another agent's.
    called = called | {call.name for message in content.inputs for call in message.calls}
    found = []
    for key in attributes:
        value, is_prompt = attributes[key], content.inputs and _is_prompt_key(key)
        names = (*tools_named_by_keys({key: value}), *(() if is_prompt else tools_named_in(value)))
        if names and not all(_is_among(name, called) for name in names) and value not in said:
            found.append(key)
    return found


def _keys_with_unread_messages(operation: Operation, reply: Draft | None) -> Iterator[str]:
    """Yield the attributes that seem to hold a model call's prompt or reply, where that was not found."""
    if reply is None:
        return
    attributes = operation.source.attributes
    if operation.reply is None and reply.output_lost:
        yield from filter(_is_reply_key, content_keys(attributes))
        others = (key for key in attributes if not _is_prompt_key(key))
        yield from (
            key
            for key in others
            if structure_of(attributes[key]) and _OF_A_REPLY.search(text_of(attributes[key]) or "")
        )
    if not operation.content.inputs:
        keys = (key for key in attributes if holds_messages(attributes[key]))
        yield from (key for key in keys if '"user"' in (text_of(attributes[key]) or ""))


def _may_have_asked(operation: Operation, reply: Draft, is_last: bool) -> bool:
    """Whether a reply may have asked for a call, though none was read.

    Its finish reason decides. Without one, it may have if it was not recorded, if it is the last and its end was cut,
    or if it is empty and the run went on.
    """
    if operation.reply and operation.reply.unread:
        return False
    attributes = operation.source.attributes
    if finish_reason(attributes):
        return stops_for_tool(attributes)
    is_lost = operation.reply is None or (is_last and operation.source.cut)
    return (reply.output_lost and is_lost) or not (reply.output or is_last)


def unread_content(operations: Sequence[Operation]) -> Iterator[Unread]:
    """Report the attributes that seem to hold content, for a run in which none was read."""
    # Where messages were read and are all empty, they were recorded without their content.
    has_messages = any(operation.content.inputs or operation.content.outputs for operation in operations)
    for operation in operations:
        if (operation.kind == "tool" or not has_messages) and (keys := content_keys(operation.source.attributes)):
            yield Unread(f"{_listed(keys)} in the span '{operation.span.name}'", operation.kind != "tool")
