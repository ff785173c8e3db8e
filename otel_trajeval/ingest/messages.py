"""Chat messages in one form, from OpenAI, Anthropic, Gemini, Bedrock, Vercel, LangChain or the GenAI conventions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from otel_trajeval.ingest.envelopes import blocks_or_text, mentions_thinking
from otel_trajeval.ingest.parts import Part, ToolCall, ToolResult, is_private, parts_of, tool_call, tool_result
from otel_trajeval.ingest.payloads import first_of, label_of, list_of, mapping_of

Role = Literal["system", "user", "assistant", "tool"]

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "tool-call", "aimessagechunk"), "assistant"),
    **dict.fromkeys(("tool", "function", "tool-response", "ipython"), "tool"),
}
_PRIVATE_ROLES = ("thinking", "reasoning", "redacted_thinking")


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: tuple[ToolResult, ...] = ()
    name: str | None = None
    """The speaker, where there are several."""
    recipient: str | None = None
    index: int | None = None
    """The position in its list, from 1."""
    lost: bool = False
    """Its text was cut or not captured."""


def parse_messages(items: Iterable[Any], *, start: int | None = 1) -> list[Message]:
    """Read message dicts, skipping what is not one and dropping private thinking.

    A role that no provider defines names the speaker of an assistant message. With no `start`, none has an index.
    """
    messages: list[Message] = []
    for position, item in enumerate(items):
        if not isinstance(item, dict | Mapping):
            continue
        index = None if start is None else start + position
        fields = _unwrapped(item)
        for message in _messages(fields, index):
            # The Responses API lists each call of one reply as an item of its own.
            if "role" not in fields and "call_id" in fields and message.calls and _ends_with_reply(messages):
                messages[-1] = replace(messages[-1], calls=messages[-1].calls + message.calls)
            else:
                messages.append(message)
    return messages


def joined(messages: Sequence[Message]) -> Message | None:
    """One reply that came in several pieces."""
    if len(messages) <= 1:
        return messages[0] if messages else None
    return replace(
        messages[0],
        text="\n".join(dict.fromkeys(message.text for message in messages if message.text)),
        calls=tuple(call for message in messages for call in message.calls),
        results=tuple(result for message in messages for result in message.results),
        lost=any(message.lost for message in messages),
    )


def _ends_with_reply(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].role == "assistant" and not messages[-1].results


def _unwrapped(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """LangChain keeps a message's fields under `data` or `kwargs`."""
    if "role" in item or not isinstance(inner := first_of(item, "data", "kwargs"), dict):
        return item
    return {"type": item.get("type"), **inner}


def _messages(fields: Mapping[str, Any], index: int | None) -> Iterator[Message]:
    speaker = label_of(first_of(fields, "role", "type")) or ""
    if speaker in _PRIVATE_ROLES or is_private(fields):
        return
    role, name = _ROLES.get(speaker.lower()), label_of(fields.get("name"))
    if role is None and not fields.get("role"):
        yield from _bare_item(fields, index)
    elif role == "tool":
        yield _tool_message(fields, index)
    else:
        parts = [*parts_of(first_of(fields, "parts", "content", "blocks", "refusal")), *_listed_calls(fields)]
        for turn in _turns(_without_quoted_thinking(parts)) if role == "assistant" else (parts,):
            yield _message(role or "assistant", turn, name if role else name or speaker, index)


def _bare_item(fields: Mapping[str, Any], index: int | None) -> Iterator[Message]:
    if "type" not in fields and "parts" in fields:
        yield _message("user", list(parts_of(fields["parts"])), None, index)
        return
    for part in parts_of(fields):
        if isinstance(part, ToolCall | ToolResult):
            yield _message("assistant" if isinstance(part, ToolCall) else "tool", [part], None, index)


def _tool_message(fields: Mapping[str, Any], index: int | None) -> Message:
    content = first_of(fields, "parts", "content")
    parts = list(parts_of(content)) if isinstance(content, list | tuple) else []
    if not any(isinstance(part, ToolCall | ToolResult) for part in parts):
        parts = [tool_result({**fields, "response": content})]
    return _message("tool", parts, None, index)


def _listed_calls(fields: Mapping[str, Any]) -> Iterator[ToolCall]:
    for key in ("tool_calls", "toolCalls", "invalid_tool_calls"):
        if listed := fields.get(key):
            yield from (tool_call(call) for call in map(mapping_of, list_of(listed)) if call)
    if legacy := fields.get("function_call"):
        yield tool_call(mapping_of(legacy))


def _without_quoted_thinking(parts: list[Part]) -> list[Part]:
    """Some instrumentors record a reply's blocks, thinking and all, as one JSON text."""
    opened: list[Part] = []
    for part in parts:
        opened += parts_of(blocks_or_text(part)) if isinstance(part, str) and mentions_thinking(part) else (part,)
    return opened


def _turns(parts: list[Part]) -> Iterator[list[Part]]:
    """Split a reply that holds a whole run: whatever follows a result is the model's next turn."""
    start = 0
    for position in range(1, len(parts)):
        if isinstance(parts[position - 1], ToolResult) and not isinstance(parts[position], ToolResult):
            yield parts[start:position]
            start = position
    yield parts[start:]


def _message(role: Role, parts: list[Part], name: str | None, index: int | None) -> Message:
    texts: list[str] = []
    calls: dict[object, ToolCall] = {}
    results: list[ToolResult] = []
    lost = False
    for position, part in enumerate(parts):
        if isinstance(part, ToolCall):
            # LangChain lists a call both as a block and under `tool_calls`.
            calls.setdefault((part.id, part.name, _squeezed(part.arguments)) if part.id else position, part)
        elif isinstance(part, ToolResult):
            results.append(part)
        elif part:
            texts.append(part)
        elif part is None:
            lost = True
    text = spoken("\n".join(texts)) if role == "assistant" else "\n".join(texts)
    lost = lost or (not parts and role in ("system", "user"))
    return Message(role, text, tuple(calls.values()), tuple(results), name, index=index, lost=lost)


def _squeezed(arguments: str | None) -> str | None:
    return arguments and arguments.replace(" ", "")


def spoken(text: str) -> str:
    """Open-weight reasoning models begin the reply with their thinking. Its opening tag may be in the prompt."""
    if text[:32].lstrip().startswith("<think>"):
        return text.partition("</think>")[2].lstrip()
    thinking, closed, rest = text.partition("\n</think>")
    return rest.lstrip() if closed and "<think>" not in thinking else text
