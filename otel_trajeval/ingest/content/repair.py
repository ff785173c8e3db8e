"""JSON that came cut, with its non-ASCII text escaped, or as a Python repr."""

import json
import re
from typing import Any

from otel_trajeval.text.jsontext import dumps, loads, parse_or_none
from otel_trajeval.text.safe import well_formed

# A closing quote is optional in these patterns, so that an open string is scanned once.
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+(")?|[{}\[\],:]', re.DOTALL)
_REPR_TOKEN = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?|True|False|None""", re.DOTALL)
_REPR_WORDS = {"True": "true", "False": "false", "None": "null"}
_LABEL_KEY = re.compile(r'(?:id|name|type|role)": ?$', re.IGNORECASE)
_HALF_AN_ESCAPE = re.compile(r"\\u[0-9a-fA-F]{0,3}$")
_NON_ASCII_ESCAPES = re.compile(r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+")


def salvage(text: str) -> Any:
    """What is left of a JSON object or array whose tail was cut off, or None.

    Text that was cut keeps its head. A number, name or id that was cut is dropped, since its head is another.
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


def _unless_escaped(match: re.Match[str]) -> str:
    before = match.string[: match.start()]
    return match[0] if (len(before) - len(before.rstrip("\\"))) % 2 else ""


def _closed(head: str, closers: list[str]) -> Any:
    return parse_or_none(head + "".join(reversed(closers)))


def readable(text: str) -> str:
    """JSON with its non-ASCII text spelled out. Any other text is left alone."""
    if "\\" not in text or "\\u" not in text or not text.startswith(("{", "[", '"')):
        return text
    return well_formed(_NON_ASCII_ESCAPES.sub(_unescaped, text))


def _unescaped(match: re.Match[str]) -> str:
    return match[0] if match[0] == "\\\\" else str(json.loads(f'"{match[0]}"'))


def repr_as_json(text: str) -> str:
    """The JSON for a Python repr of plain values. Any other text is left alone."""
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
