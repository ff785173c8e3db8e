"""Tell from a span's attributes whether it looks like an agent's work, without knowing its dialect.

Instrumentations differ in their prefixes far more than in their words, so keys are compared word by word, and values
by their shape. Nothing found here becomes a step. `unknown_spans` reports it where no step accounts for it.
"""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, Literal, get_args

from otel_trajeval.ingest.parts import behind_wrapper
from otel_trajeval.ingest.values import first_of, label_of, list_of, mapping_of, objects_in
from otel_trajeval.model import Attributes

Sign = Literal["tool", "model", "messages", "agent"]
"""What a span seems to record. With `messages`, only a value suggests an agent, and no key does."""
_KeyRole = Literal["plain", "other", "kind", "label", "tool_name", "tool", "model", "content"]

UNREAD = "trajeval.unread"
"""The attribute in which a file format that makes spans names a record that it did not understand."""

MESSAGE_EVENTS = frozenset(
    {f"gen_ai.{role}.message" for role in ("user", "assistant", "tool")}
    | {"gen_ai.choice", "gen_ai.content.completion", "gen_ai.client.inference.operation.details"}
)
"""The events that hold a model call's messages."""

# OpenTelemetry's own namespaces for what is not an agent, and ours.
_PLAIN = (
    *("http.", "url.", "db.", "net.", "network.", "server.", "client.", "rpc.", "messaging.", "code.", "exception."),
    *("user_agent.", "thread.", "process.", "faas.", "aws.", "cloud.", "graphql.", "cicd.", "otel.", "trajeval."),
    *("build.", "ci.", "vcs.", "test.", "host.", "container.", "k8s.", "feature_flag."),
)
_TRANSPORT_KEYS = ("http.request.method", "http.method", "db.system", "db.system.name", "rpc.system")
_MODEL_KEYS = ("gen_ai.request.model", "llm.model_name", "ai.model.id")
_ROLES = ("user", "assistant", "model", "tool")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONGEST_KEY = 200
_LONGEST_KIND = 6

_KIND_OWNERS = frozenset(
    {"span", "observation", "run", "step", "operation", "entity", "node", "event", "method", "component", "action"}
)
_KINDS: dict[str, Sign] = {
    **dict.fromkeys(("tool", "tool call", "tools call", "tool use", "tool execution", "execute tool"), "tool"),
    **dict.fromkeys(("function call", "function tool", "call tool", "run tool", "invoke tool", "mcp tool"), "tool"),
    **dict.fromkeys(("llm", "llm call", "llm request", "call llm", "generation", "chat model"), "model"),
    **dict.fromkeys(("chat completion", "model call"), "model"),
    **dict.fromkeys(("agent", "agent run", "invoke agent"), "agent"),
}
_CALLS = frozenset({"call", "calls", "use"})
_OF_A_CALL = _CALLS | {"arguments", "args", "input", "inputs", "parameters", "params", "result", "output", "response"}
_OF_AN_OFFER = frozenset({"tools", "functions", "definitions", "choice", "available", "schema", "count", "list"})
_OF_A_TOTAL = frozenset({"count", "total", "num", "max", "limit", "enabled"})
_OF_A_MODEL = frozenset({"llm", "ai", "genai", "completion", "completions"})
_CONTENT = frozenset({"prompt", "prompts", "completion", "messages", "input", "inputs", "output", "outputs"})
_OF_A_MODEL_CALL = _CONTENT | {"request", "response", "usage"}
_CALL_TYPE = re.compile(r"(?:call|tool_?use|function)s?(?![a-z])", re.IGNORECASE)
_CALL_KEYS = ("toolCallId", "tool_call_id", "toolUseId", "call_id", "toolName")
_RESULT_KEYS = ("response", "result", "structuredContent")


def words_of(text: str) -> list[str]:
    """Split a key or a name into lower-case words, however it joins them."""
    return [word.lower() for word in _WORD.findall(text[:_LONGEST_KEY])]


@lru_cache(maxsize=8192)
def _role_of(key: str) -> _KeyRole:
    """Say what an attribute is for, by the words of its key."""
    if key.startswith(_PLAIN):
        return "plain"
    ordered = words_of(key)
    words, last = set(ordered), ordered[-1] if ordered else ""
    is_owned = len(ordered) > 1 and ordered[-2] in _KIND_OWNERS
    if "tool" not in words and last in ("kind", "subtype", "op"):
        return "kind"
    if is_owned and last in ("kind", "type", "attributes", "data", "name"):
        return "label" if last == "name" else "kind"
    is_action = "action" in words and not words.isdisjoint(("agent", "input"))
    is_call = is_action or bool(words & _CALLS and words & {"tool", "function"})
    if is_call and "message" not in words and _is_total(ordered):
        return "other"
    if is_call or ("tool" in words and not words & _OF_AN_OFFER):
        if last == "tool" or (last == "name" and words.isdisjoint(("server", "agent", "parameters"))):
            return "tool_name"
        if is_call or words & _OF_A_CALL:
            return "tool"
    if words & {"embedding", "embeddings"}:
        return "plain"
    if (words & _OF_A_MODEL and words & _OF_A_MODEL_CALL and len(words) > 1) or {"prompt", "tokens"} <= words:
        return "model"
    return "content" if words & _CONTENT or last in ("arguments", "result") else "other"


def _is_total(words: list[str]) -> bool:
    """Whether a key counts or limits calls, as `tool_calls.count` and `max_tool_calls` do."""
    return not _OF_A_TOTAL.isdisjoint(words[-3:]) and _OF_A_CALL.intersection(words) <= _CALLS


def _stated_kind(value: Any) -> Sign | None:
    """Read a span's type, which may be a class's name, as `ToolInvoker` is, or a field of a JSON object."""
    words = words_of(label_of(mapping_of(value).get("type", value)) or "")
    is_tool = words == ["function"] or (len(words) <= _LONGEST_KIND and names_a_call(words))
    return "tool" if is_tool else _KINDS.get(" ".join(words))


def names_a_call(words: list[str]) -> bool:
    """Whether the words of a type or an event speak of one tool, and not of the tools on offer."""
    return "tool" in words and _OF_AN_OFFER.isdisjoint(words)


def sign_of(attributes: Attributes, *, is_wrapper: bool = False) -> Sign | None:
    """Say what a span seems to record, or return None if nothing suggests an agent.

    A framework's wrapper repeats the messages of the calls around it, so there the signs of a model call count only
    beside a model's name.
    """
    if UNREAD in attributes:
        return "tool"
    if is_wrapper and any(key in attributes for key in _MODEL_KEYS) and any(map(holds_messages, attributes.values())):
        return "model"
    found: set[Sign | None] = set()
    for key in attributes:
        role = _role_of(key)
        if role in ("tool", "tool_name"):
            # A wrapper's flattened messages have the calls of other spans.
            found.add(None if is_wrapper and "message" in key else "tool")
        elif role == "kind" and (stated := _stated_kind(attributes[key])):
            found.add(stated)
        elif role == "label":
            found.add(_KINDS.get(" ".join(words_of(label_of(attributes[key]) or ""))))
        elif is_wrapper or role == "plain":
            continue
        elif role == "model":
            found.add("model")
        elif holds_messages(attributes[key]):
            found.add("messages")
    if is_wrapper:
        return "tool" if "tool" in found else None
    if "tool" in found and "model" in found and not any(_role_of(key) == "tool_name" for key in attributes):
        return "model"
    return next((sign for sign in get_args(Sign) if sign in found), None)


def is_transport(attributes: Attributes) -> bool:
    """Whether a span says that it is an HTTP request, a database query or a remote call."""
    return any(key in attributes for key in _TRANSPORT_KEYS)


def content_keys(attributes: Attributes) -> list[str]:
    """List the attributes that seem to hold a prompt, a reply, arguments or a result."""
    return [
        key
        for key in attributes
        if _role_of(key) != "plain" and (holds_messages(attributes[key]) or _is_content(key, attributes[key]))
    ]


def _is_content(key: str, value: Any) -> bool:
    last = words_of(key)[-1:]
    is_named = bool(last) and last[0] in _CONTENT | {"arguments", "args", "result"}
    return is_named and isinstance(value, str) and (label_of(value) or "{}") not in ("{}", "[]")


def tools_named_by_keys(attributes: Attributes) -> Iterator[str]:
    """Yield the value of each attribute whose key says that it names a tool that was called."""
    for key in attributes:
        if _role_of(key) == "tool_name" and isinstance(value := attributes[key], str) and value.strip('"'):
            yield value.strip('"')


def tools_named_in(value: Any) -> Iterator[str]:
    """Yield the tool's name for each object in a JSON value that has the shape of a call. It may be empty."""
    if isinstance(value, str) and '"arg' not in value and '"input"' not in value:
        return
    for key, item in objects_in(value, _result_keys):
        name = first_of(item, ("name", "toolName", "tool_name", "tool"))
        if item.keys().isdisjoint(("arguments", "args", "input")):
            continue
        is_marked = _CALL_TYPE.search(f"{key} {label_of(item.get('type'))}") or not item.keys().isdisjoint(_CALL_KEYS)
        # A job queue's payload has a name and arguments too, but in a list.
        if is_marked or (name and isinstance(item.get("arguments"), (dict, str))):
            yield behind_wrapper(label_of(name) or "", item.get("arguments"), item)[0]


def holds_messages(value: Any) -> bool:
    """Whether a value holds a chat message or a tool call. An account's `role` alone is no message."""
    if isinstance(value, str) and '"role"' not in value and '"arg' not in value and '"input"' not in value:
        return False
    return any(map(_has_words, messages_in(value))) or next(tools_named_in(value), None) is not None


def messages_in(value: Any) -> list[Any]:
    """List the objects in a JSON value that have the shape of a chat message."""
    return [item for _, item in objects_in(value, _result_keys) if item.get("role") in _ROLES]


def _has_words(message: Mapping[str, Any]) -> bool:
    parts = map(mapping_of, list_of(message.get("parts")))
    return bool(message.get("content")) or any(first_of(part, ("content", "text")) for part in parts)


def _result_keys(item: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys that may hold what a tool returned. That is data, so no call or message is looked for in it."""
    return () if item.keys().isdisjoint(("id", "name", "type", "toolCallId")) else _RESULT_KEYS
