"""Puts placeholders into a text, keeping JSON valid."""

import re
from collections.abc import Sequence

from otel_trajeval.text.jsontext import dumps, parse_or_none

Replacement = tuple[int, int, str]

_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[-+.0-9a-zA-Z]++')
_ESCAPE = re.compile(rb"\\u[0-9a-fA-F]{4}|\\.")


def splice(data: bytes, replacements: Sequence[Replacement]) -> str:
    """The replacements are in order and do not overlap."""
    plain = _join(data, replacements)
    if parse_or_none(plain) is not None or parse_or_none(data.decode()) is None:
        return plain
    return _join(data, _within_tokens(data, replacements))


def _join(data: bytes, replacements: Sequence[Replacement]) -> str:
    parts, position = [], 0
    for start, end, text in replacements:
        parts += [data[position:start], text.encode()]
        position = end
    return b"".join([*parts, data[position:]]).decode(errors="replace")


def _within_tokens(data: bytes, replacements: Sequence[Replacement]) -> list[Replacement]:
    """Rewrite each string or number that a replacement touches, and leave the punctuation between them alone."""
    rewritten, first = [], 0
    for token in _JSON_TOKEN.finditer(data):
        start, end = token.span()
        while first < len(replacements) and replacements[first][1] <= start:
            first += 1
        last = first
        while last < len(replacements) and replacements[last][0] < end:
            last += 1
        if last > first:
            inside = [(left - start, right - start, text) for left, right, text in replacements[first:last]]
            rewritten.append((start, end, _rewrite(token[0], inside)))
    return rewritten


def _rewrite(token: bytes, replacements: list[Replacement]) -> str:
    if not token.startswith(b'"'):
        return dumps(replacements[0][2])
    # An escape is replaced whole or not at all.
    escapes = {
        inner: match.span() for match in _ESCAPE.finditer(token) for inner in range(match.start() + 1, match.end())
    }
    widened = [
        (escapes.get(start, (max(start, 1),))[0], escapes.get(end, (min(end, len(token) - 1),))[-1], text)
        for start, end, text in replacements
    ]
    rewritten = _join(token, widened)
    return rewritten if parse_or_none(f"[{rewritten}]") else dumps(replacements[0][2])
