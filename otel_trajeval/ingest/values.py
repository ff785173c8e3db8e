"""Convert recorded values of any type and shape. None of these functions raises.

They read a value as text, a label, an object or an array. They repair JSON that was cut, escaped or written as a Python
repr. They also drop a provider's private thinking, wherever it turns up.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from otel_trajeval.util.json import dumps, loads, opens_structure, parse_or_none
from otel_trajeval.util.text import well_formed

# What instrumentations write in place of content that they were told not to record.
_WITHHELD = frozenset({"__REDACTED__", "<elided>", "<not serializable>", "[REDACTED]"})


# A closing quote is optional in these patterns, so that an open string is scanned once.
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+(")?|[{}\[\],:]', re.DOTALL)
_REPR_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|True|False|None""", re.DOTALL)
_REPR_WORDS = {"True": "true", "False": "false", "None": "null"}
_LABEL_KEY = re.compile(r'(?:id|name|type|role)": ?$', re.IGNORECASE)
_HALF_AN_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{0,3}$")
_NON_ASCII_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


PRIVATE_TYPES = ("reasoning", "thinking", "redacted_thinking", "redacted-reasoning", "thought", "compaction")
_THINKING_IN_JSON = re.compile(r'"(?:thinking"|reasoning|thought": ?true)')
_THINKING_IN_REPR = re.compile(r"'(?:thinking'|reasoning)")
# In JSON that was cut, or in the repr of a framework's objects. A closing quote is optional, so each is scanned once.
_UNPARSED_THINKING = re.compile(
    r"""["'](?:thinking|reasoning_content|reasoning["'], ?["'](?:content|text))["']: ?"""
    r"""(?:"(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?)""",
    re.DOTALL,
)


def text_of(value: Any) -> str | None:
    """Return a value as well-formed text, or as JSON if it has structure. None if it is absent or was withheld."""
    if isinstance(value, str):
        return None if value in _WITHHELD else well_formed(value)
    if value is None:
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    try:
        return dumps(value)
    except (ValueError, TypeError, RecursionError):
        return None


def label_of(value: Any) -> str | None:
    """Return a name or an id as text. None unless it is an integer or a string that is not empty."""
    return (text_of(value) or None) if isinstance(value, (str, int)) else None


def integer_of(value: Any) -> int | None:
    """Return a count or an exit code, which a converter may have written as `0.0` or `"0"`. None if it is neither."""
    with suppress(TypeError, ValueError, OverflowError):
        return int(value)
    return None


def first_of(source: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the value of the first key that has one."""
    for key in keys:
        if key in source and (value := source[key]) is not None:
            return value
    return None


def mapping_of(value: Any) -> Mapping[str, Any]:
    """Return a JSON object, given as one or as text. Anything else gives an empty one."""
    if isinstance(value, str):
        value = parse_or_none(value)
    return value if value and isinstance(value, (dict, Mapping)) else {}


def list_of(value: Any) -> list[Any]:
    """Return a JSON array, given as one or as text. Anything else gives an empty one."""
    value = structure_of(value)
    return list(value) if isinstance(value, (list, tuple)) else []


def structure_of(value: Any) -> Any:
    """Parse text as a JSON object or array, or give None. A value that is not text is unchanged."""
    return parse_or_none(value) if isinstance(value, str) else value


def objects_in(
    value: Any, skipped_keys: Callable[[Mapping[str, Any]], Collection[str]] = lambda _: ()
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each object at any depth of a value or its JSON, with the key above it.

    `skipped_keys` gives the keys of an object that are not to be looked into.
    """
    pending = [("", structure_of(value))]
    while pending:
        key, item = pending.pop()
        if isinstance(item, (dict, Mapping)):
            yield key, item
            skipped = skipped_keys(item)
            pending += [(str(name), inner) for name, inner in item.items() if name not in skipped]
        elif isinstance(item, (list, tuple)):
            pending += [(key, inner) for inner in item]


def salvage(text: str) -> Any:
    """Parse what is left of a JSON object or array whose end was cut off. Returns None if nothing is.

    A string that was cut keeps its start. A number, name or id that was cut is dropped, since its start would read as a
    different value.
    """
    closers: list[str] = []
    whole_until, expects_key = 0, False
    for token in _JSON_TOKEN.finditer(text):
        mark = text[token.start()]
        if mark == '"':
            if not token[1] and not expects_key:
                if _LABEL_KEY.search(text, max(token.start() - 20, 0), token.start()):
                    break
                return _closed(_HALF_AN_ESCAPE.sub(_unless_escaped, text[: token.end()]) + '"', closers)
            whole_until = whole_until if expects_key else token.end()
        elif mark in "{[":
            closers.append("}" if mark == "{" else "]")
            whole_until, expects_key = token.end(), mark == "{"
        elif not closers:
            return None
        elif mark in "}]":
            closers.pop()
            whole_until = token.end()
        elif mark == ",":
            whole_until, expects_key = token.start(), closers[-1] == "}"
        else:
            expects_key = False
    return _closed(text[:whole_until], closers)


def _closed(head: str, closers: list[str]) -> Any:
    return parse_or_none(head + "".join(reversed(closers)))


def _unless_escaped(match: re.Match[str]) -> str:
    before = match.string[: match.start()]
    return match[0] if (len(before) - len(before.rstrip("\\"))) % 2 else ""


def readable(text: str) -> str:
    """Replace the escapes of non-ASCII characters in JSON with the characters. Any other text is unchanged."""
    if "\\" not in text or not text.startswith(("{", "[", '"')):
        return text
    return well_formed(_NON_ASCII_ESCAPES.sub(_unescaped, text))


def _unescaped(match: re.Match[str]) -> str:
    return match[0] if match[0] == "\\\\" else str(json.loads(f'"{match[0]}"'))


def repr_as_json(text: str) -> str:
    """Convert a Python repr of plain values to JSON. Any other text is unchanged."""
    if not text.startswith(("{'", "[{'", "['")):
        return text
    try:
        converted = _REPR_TOKEN.sub(_json_token, text)
        loads(converted)
    except ValueError:
        return text
    return converted


def _json_token(match: re.Match[str]) -> str:
    if word := _REPR_WORDS.get(match[0]):
        return word
    body = match[0][1:-1]
    return dumps(body.encode("latin-1", "backslashreplace").decode("unicode_escape") if "\\" in body else body)


def is_private(block: Mapping[str, Any]) -> bool:
    """Whether a content block is a provider's private thinking."""
    kind = block.get("type") or block.get("block_type") or block.get("part_kind")
    if isinstance(kind, str):
        return kind.startswith(PRIVATE_TYPES)
    return block.get("thought") is True or "reasoningContent" in block


def without_think_tags(text: str) -> str:
    """Drop the `<think>` section with which open-weight models begin a reply. Its opening tag may be in the prompt."""
    if text[:32].lstrip().startswith("<think>"):
        return text.partition("</think>")[2].lstrip()
    thinking, closed, rest = text.partition("\n</think>")
    return rest.lstrip() if closed and "<think>" not in thinking else text


def mentions_thinking(text: str) -> bool:
    """Whether JSON or a repr has a key or a type that may mark private thinking."""
    return bool(_THINKING_IN_JSON.search(text) or _THINKING_IN_REPR.search(text))


def without_thinking(text: str) -> str:
    """Drop the private thinking from a tool's arguments or result.

    A guardrail may be given a whole conversation, and a sub-agent that runs as a tool may return one.
    """
    if not opens_structure(text) or not mentions_thinking(text):
        return text
    if (parsed := structure_of(text)) is None:
        return _UNPARSED_THINKING.sub("[thinking]", text) if text.startswith(("{", "[")) else text
    try:
        public = _public(parsed)
        return text if public == parsed else text_of(public) or ""
    except RecursionError:
        return ""


def _public(value: Any, *, is_content: bool = False) -> Any:
    if isinstance(value, list):
        return [_public(item) for item in value if not (is_content and isinstance(item, dict) and is_private(item))]
    if isinstance(value, dict):
        kept = (key for key in value if key != "reasoning_content")
        return {key: _public(value[key], is_content=key in ("content", "parts", "output")) for key in kept}
    return value
