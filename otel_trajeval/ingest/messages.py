"""Parse chat messages into one form.

The spellings of OpenAI, Anthropic, Gemini, Bedrock, Vercel, LangChain and the GenAI conventions are all accepted. An
item, a role or a key that is in none of them, and may hold an agent's work, is reported in `Message.unread`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from otel_trajeval.ingest.parts import (
    Part,
    ToolCall,
    ToolResult,
    argument_key,
    blocks_or_text,
    is_marker,
    parts_of,
    tool_call,
    tool_result,
)
from otel_trajeval.ingest.tool_blocks import ui_tool_blocks
from otel_trajeval.ingest.unread import Unread, described, looks_like_work, names_work, unknown_keys, unknown_record
from otel_trajeval.ingest.values import (
    first_of,
    is_private,
    label_of,
    list_of,
    mapping_of,
    mentions_thinking,
    structure_of,
    without_think_tags,
)

Role = Literal["system", "user", "assistant", "tool"]

_CALL_ROLES = ("tool_call", "tool_calls", "tool_use", "function_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "tool-call", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "tool-response", "ipython", "observation"), "tool"),
    **dict.fromkeys(("tool_result", "tool_response", "function_response", "function_result"), "tool"),
}
_LANGCHAIN_TYPES = ("system", "human", "ai", "tool", "function", "chat", "remove")
_CONTENT_KEYS = ("parts", "content", "blocks", "refusal")
_CALL_KEYS = ("tool_calls", "toolCalls", "invalid_tool_calls", "function_call", "functionCall")
_WORK_KEYS = frozenset({*_CALL_KEYS, "toolInvocations", "additional_kwargs"})
_KNOWN_KEYS = frozenset(
    {"role", "type", "name", "id", "tool_call_id", "finish_reason", "stop_reason", *_CONTENT_KEYS, *_WORK_KEYS}
    | {"reasoning", "reasoning_content", "reasoning_details", "thinking", "thinking_blocks"}
)
_STOPS_FOR_CALL = ("tool_calls", "tool_call", "tool_use", "function_call")
_PRIVATE_ROLES = ("thinking", "reasoning", "redacted_thinking")


class Message(NamedTuple):
    """One chat message, whichever provider wrote it."""

    role: Role
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: tuple[ToolResult, ...] = ()
    name: str | None = None
    """The speaker, where there are several."""
    position: int | None = None
    """Its position in its list, from 1."""
    lost: bool = False
    """Whether its text was cut or not captured."""
    unread: tuple[Unread, ...] = ()
    """What it holds that was not understood."""


def parse_messages(items: Iterable[Any], *, numbered: bool = False) -> list[Message]:
    """Parse message dicts, dropping private thinking and reporting what is not understood.

    A role that no provider defines is read as the speaker of an assistant message. `numbered` is for a chat log: each
    message records its position, and every item must be a whole message, since no span can make up for it.
    """
    items = list(items)
    approved = _approved_and_run(items) if len(items) > 1 else ()
    pieces: list[list[Message]] = []
    for number, item in enumerate(items, 1):
        position = number if numbered else None
        if not isinstance(item, (dict, Mapping)):
            pieces += ([message] for message in _unknown_item(item, position)) if item else ()
            continue
        if approved and _approval_id(item) in approved:
            continue
        fields = item if "role" in item else _unwrapped(item)
        for message in _messages(fields, position):
            # The Responses API lists each call of one reply as an item of its own.
            is_call = "role" not in fields and "call_id" in fields and message.calls and not message.results
            if (is_call or (numbered and _is_next_chunk(items, number))) and pieces and _ends_with_reply(pieces[-1]):
                pieces[-1].append(message)
            else:
                pieces.append([message])
    return [each[0] if len(each) == 1 else _merged(each, "".join(piece.text for piece in each)) for each in pieces]


def _is_next_chunk(items: Sequence[Any], number: int) -> bool:
    """Whether an item goes on from the one before. Gemini's chats keep each chunk of a stream as a content."""
    pair = items[number - 2 : number]
    return all(isinstance(item, dict) and item.get("role") == "model" and "parts" in item for item in pair)


def _approved_and_run(items: Sequence[Any]) -> set[str]:
    """Find the Responses API's requests for approval whose call then ran. The call's own item stands for them."""
    calls = (item for item in items if isinstance(item, dict) and item.get("type") == "mcp_call")
    return {id for call in calls if (id := label_of(call.get("approval_request_id")))}


def _approval_id(item: Mapping[str, Any]) -> str | None:
    is_approval = item.get("type") in ("mcp_approval_request", "mcp_approval_response")
    return label_of(first_of(item, ("approval_request_id", "id"))) if is_approval else None


def langchain_type(item: Mapping[str, Any]) -> str | None:
    """Return the type of a LangChain message, such as `ai`. What `dumpd` writes may have only the name of its class."""
    path = item.get("id")
    kind = path[-1] if item.get("type") == "constructor" and isinstance(path, list) and path else item.get("type")
    kind = kind.lower().removesuffix("chunk").removesuffix("message") if isinstance(kind, str) else None
    return kind if kind in _LANGCHAIN_TYPES else None


def _unwrapped(item: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a message's fields, which LangChain keeps under `data` or `kwargs`."""
    inner, kind = first_of(item, ("data", "kwargs")), langchain_type(item)
    if isinstance(inner, dict) and (kind or item.get("type") in (None, "constructor") or "role" in inner):
        return {**inner, "type": kind or langchain_type(inner) or inner.get("type")}
    return {**item, "type": kind} if kind else item


def role_of(speaker: str) -> Role | None:
    """Return the role that a provider's word for a speaker stands for, or None if no provider uses the word."""
    return _ROLES.get(speaker.lower())


def _messages(fields: Mapping[str, Any], position: int | None) -> list[Message]:
    """Parse one item. It gives no message if it is thinking, and several if it holds several turns."""
    stated = label_of(fields.get("role"))
    speaker = stated or (langchain_type(fields) if "content" in fields or "tool_calls" in fields else None) or ""
    if is_marker(fields) or is_private(fields) or (speaker in _PRIVATE_ROLES and not any(_listed_calls(fields))):
        return []
    role = role_of(speaker or label_of(fields.get("type")) or "") if speaker or _is_speech(fields) else None
    if role == "tool":
        return _tool_messages(fields, position)
    if role is None and not stated:
        return _bare_item(fields, position)
    name = label_of(fields["name"]) if "name" in fields else None
    parts = _all_parts(fields, speaker, role, position)
    if role != "assistant":
        return [_message(role or "assistant", parts, name if role else name or speaker, position)]
    parts = _without_quoted_thinking(parts)
    if len(parts) <= 1:
        return [_message(role, parts, name, position)]
    return [_message(role, turn, name, position) for turn in _turns(parts)]


def _is_speech(fields: Mapping[str, Any]) -> bool:
    """Whether an item has its speaker under `type`."""
    return fields.get("type") in ("user", "assistant", "developer", "model")


def _all_parts(fields: Mapping[str, Any], speaker: str, role: Role | None, position: int | None) -> list[Part]:
    """Parse a message's content and the calls that it lists beside that, and report whatever else may be a call."""
    content = None if speaker in _PRIVATE_ROLES else fields.get("parts") or first_of(fields, _CONTENT_KEYS[1:])
    if speaker in _CALL_ROLES and looks_like_work(content) and not isinstance(content, (list, tuple)):
        parts = list(_calls_in(content, "content"))
    else:
        parts = parts_of(content, from_model=role not in ("user", "system"))
    if not _WORK_KEYS.isdisjoint(fields):
        parts = _with_listed_calls(parts, fields)
    names = [part.name for part in parts if isinstance(part, ToolCall)]
    if not _KNOWN_KEYS.issuperset(fields):
        parts += unknown_keys(fields, _KNOWN_KEYS, names)
        if position and fields.keys().isdisjoint(_CONTENT_KEYS) and not parts:
            parts.append(Unread(described({key: key for key in fields if key != "type"}, "a message")))
    if not names and (speaker in _CALL_ROLES or (role is None and names_work(speaker))):
        parts.append(Unread(f"a message with the role {speaker!r}"))
    elif not names and position and first_of(fields, ("finish_reason", "stop_reason")) in _STOPS_FOR_CALL:
        parts.append(Unread("the call for which a reply stopped"))
    return parts


def _tool_messages(fields: Mapping[str, Any], position: int | None) -> list[Message]:
    # AutoGen lists the results of parallel calls in one message.
    if responses := list_of(fields.get("tool_responses")):
        return [_message("tool", [tool_result(mapping_of(each)) for each in responses], None, position)]
    content = first_of(fields, ("parts", "content"))
    listed = list(_listed_calls(fields))
    if isinstance(content, (list, tuple)):
        if content and all(map(is_marker, content)) and "tool_call_id" not in fields:
            return []
        parts = parts_of(content, from_model=False)
        if any(isinstance(part, (ToolCall, ToolResult)) for part in parts):
            return [_message("tool", parts + listed, None, position)]
    result = tool_result(fields if content is None else {**fields, "response": content})
    return [_message("tool", [result, *listed], None, position)]


def _message(role: Role, parts: list[Part], name: str | None, position: int | None) -> Message:
    texts: list[str] = []
    calls: list[ToolCall] = []
    results: list[ToolResult] = []
    unread: list[Unread] = []
    lost = not parts and role in ("system", "user")
    for part in parts:
        if isinstance(part, ToolCall):
            calls.append(part)
        elif isinstance(part, ToolResult):
            results.append(part)
        elif isinstance(part, Unread):
            unread.append(part)
        elif part:
            texts.append(part)
        elif part is None:
            lost = True
    if calls and role != "assistant":
        unread.append(Unread(f"a tool call in a {role} message"))
    text = without_think_tags("\n".join(texts)) if texts and role == "assistant" else "\n".join(texts)
    distinct = _distinct(calls) if len(calls) > 1 else tuple(calls)
    return Message(role, text, distinct, tuple(results), name, position, lost, tuple(unread))


def _distinct(calls: list[ToolCall]) -> tuple[ToolCall, ...]:
    """Drop repeated calls, because LangChain lists each both as a block and under `tool_calls`.

    After streaming, the block may have no arguments.
    """
    if len({call.id for call in calls}) == len(calls):
        return tuple(calls)
    whole = {(call.id, call.name): call for call in calls if call.arguments not in (None, "{}")}
    distinct: dict[object, ToolCall] = {}
    for number, listed in enumerate(calls):
        call = whole.get((listed.id, listed.name), listed) if listed.id and listed.arguments in (None, "{}") else listed
        distinct.setdefault((call.id, call.name, argument_key(call.arguments)) if call.id else number, call)
    return tuple(distinct.values())


def _bare_item(fields: Mapping[str, Any], position: int | None) -> list[Message]:
    """Parse an item with no role: Gemini's user message, or a call or result of the Responses API."""
    if "type" not in fields and "parts" in fields:
        parts = parts_of(fields["parts"], from_model=False)
        has_calls = any(isinstance(part, ToolCall) for part in parts)
        return [_message("assistant" if has_calls else "user", parts, None, position)]
    if fields.get("type") == "item_reference" and str(fields.get("id")).startswith("rs_"):  # Stored reasoning.
        return []
    work: list[Part] = [part for part in parts_of(fields) if isinstance(part, (ToolCall, ToolResult))]
    if not work:
        return _unknown_item(fields, position)
    return [_message("assistant" if isinstance(work[0], ToolCall) else "tool", work, None, position)]


def _unknown_item(item: Any, position: int | None) -> list[Message]:
    """Report an item that is no message. In a span, what is left of a cut message does not count as one."""
    is_whole = position or (isinstance(item, Mapping) and item.get("type"))
    unread = (Unread(described(item, "an item")),) if is_whole else unknown_record(item, "an item")
    return [Message("tool", position=position, unread=unread)] if unread else []


def _with_listed_calls(parts: list[Part], fields: Mapping[str, Any]) -> list[Part]:
    """Add the calls that a message keeps under keys of their own."""
    parts = [*parts, *_listed_calls(fields)]
    # LangChain and LlamaIndex keep the provider's own fields here. They mostly repeat the calls above.
    extra = mapping_of(fields.get("additional_kwargs"))
    if not any(isinstance(part, ToolCall) for part in parts):
        parts += _listed_calls(extra)
    # Hosted tools, and those of Vercel's version 4, ran before the message's text was written.
    earlier = parts_of(extra.get("tool_outputs"))
    if invocations := fields.get("toolInvocations"):
        earlier += parts_of([block for each in list_of(invocations) for block in ui_tool_blocks(mapping_of(each))])
    ids = {part.id for part in parts if isinstance(part, ToolCall) and part.id}
    parts = [part for part in earlier if getattr(part, "id", None) not in ids] + parts
    names = [part.name for part in parts if isinstance(part, ToolCall)]
    return [*parts, *unknown_keys(extra, (*_KNOWN_KEYS, "tool_outputs"), names)] if extra else parts


def _listed_calls(fields: Mapping[str, Any]) -> Iterator[Part]:
    for key in _CALL_KEYS:
        if listed := fields.get(key):
            yield from _calls_in(listed, key)


def _calls_in(value: Any, key: str) -> Iterator[Part]:
    """Parse one call or a list of them, given as structure or as JSON text."""
    if value in ("null", "None", "[]"):
        return
    parsed = structure_of(value)
    for call in parsed if isinstance(parsed, (list, tuple)) else (parsed or value,):
        if fields := mapping_of(call):
            yield tool_call(fields)
        elif call:
            yield Unread(f"a call under the key {key!r}")


def _without_quoted_thinking(parts: list[Part]) -> list[Part]:
    """Drop the thinking from a reply whose blocks an instrumentor recorded as one JSON text."""
    opened: list[Part] = []
    for part in parts:
        opened += parts_of(blocks_or_text(part)) if isinstance(part, str) and mentions_thinking(part) else (part,)
    return opened


def _turns(parts: list[Part]) -> Iterator[list[Part]]:
    """Split a reply that holds a whole run: whatever follows a result is the model's next turn."""
    start = 0
    for position in range(1, len(parts)):
        if isinstance(parts[position - 1], ToolResult) and not isinstance(parts[position], (ToolResult, Unread)):
            yield parts[start:position]
            start = position
    yield parts[start:]


def _ends_with_reply(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1].role == "assistant" and not messages[-1].results


def is_from_user(message: Message) -> bool:
    """Whether the user wrote a message. The role is not enough, because tool results often come under it too."""
    return message.role == "user" and not message.results and not message.text.startswith("Observation:")


def joined(messages: Sequence[Message]) -> Message | None:
    """Join the pieces of one reply into one message. Returns None if there are none."""
    if len(messages) <= 1:
        return messages[0] if messages else None
    return _merged(messages, "\n".join(dict.fromkeys(message.text for message in messages if message.text)))


def _merged(messages: Sequence[Message], text: str) -> Message:
    return messages[0]._replace(
        text=text,
        calls=tuple(call for message in messages for call in message.calls),
        results=tuple(result for message in messages for result in message.results),
        lost=any(message.lost for message in messages),
        unread=tuple(each for message in messages for each in message.unread),
    )
