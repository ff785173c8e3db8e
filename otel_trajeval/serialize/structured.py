"""JSON in its shorter spelling, TOON or minified, divided on the boundaries of its records."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import toons

from otel_trajeval.serialize.markup import without_blobs
from otel_trajeval.serialize.notation import NEWLINE, indented, inert
from otel_trajeval.serialize.units import LONG, Opening, Record, split_prose
from otel_trajeval.text.jsontext import dumps

_OPENING = re.compile(r'[{\[]\s*["{\[\d-]')
_LINE_OPENING = re.compile(r'\n[{\[]\s*["{\[]')
_MAX_ATTEMPTS = 20
_MAX_DEPTH = 8
_TOO_DEEP_FOR_TOON = 32


def find_json(text: str) -> Iterator[tuple[int, int, Any]]:
    """The start, end and value of each JSON document that opens a line, if parsing keeps all its values."""
    starts = [0] if _OPENING.match(text) else []
    starts += [match.start() + 1 for match in _LINE_OPENING.finditer(text)]
    end = 0
    for start in starts[:_MAX_ATTEMPTS]:
        if start >= end:
            try:
                value, end = _DECODER.raw_decode(text, start)
            except (ValueError, ArithmeticError, RecursionError):
                continue
            yield start, end, value


def _exact_float(literal: str) -> float:
    number = float(literal)
    if not literal[-1].isdigit() or (repr(number) != literal and Decimal(repr(number)) != Decimal(literal)):
        raise ValueError("a float cannot hold this number")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        raise ValueError("a key is repeated")
    return value


_DECODER = json.JSONDecoder(parse_float=_exact_float, parse_constant=_exact_float, object_pairs_hook=_unique)


def json_units(value: Any, *, records: bool) -> list[str]:
    """With `records`, entries stay whole. Without, the document is read as prose that happens to have keys."""
    minified = _minified(value)
    # TOON indents every level, so it is never the shorter for a deep document.
    is_deep = minified.count("{") + minified.count("[") > _TOO_DEEP_FOR_TOON and _is_deep(value, _TOO_DEEP_FOR_TOON)
    toon = None if is_deep else _toon(value, shorter_than=len(minified))
    if not records:
        return split_prose(toon or minified)
    return list(_toon_units(toon.split(NEWLINE), 0) if toon else _minified_units("", value, "", 0))


def _is_deep(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return False
    return True


def _minified(value: Any) -> str:
    return without_blobs(inert(dumps(value)))


def _toon(value: Any, *, shorter_than: int) -> str | None:
    try:
        spelled = toons.dumps(value)
        shown = indented(without_blobs(inert(spelled)))
        if len(shown) < shorter_than and toons.loads(spelled) == value:
            return shown
    except (ValueError, OverflowError, RecursionError):
        pass
    return None


def _minified_units(before: str, value: Any, after: str, depth: int) -> Iterator[str]:
    text = before + _minified(value) + after
    if len(text) <= LONG:
        yield Record(text, depth)
    elif not value or not isinstance(value, dict | list) or depth == _MAX_DEPTH:
        yield from split_prose(text)
    else:
        keyed = isinstance(value, dict)
        opening, closing = "{}" if keyed else "[]"
        yield Opening(before + opening, depth)
        for number, item in enumerate(value, 1):
            ending = closing + after if number == len(value) else ","
            key = f"{_minified(item)}:" if keyed else ""
            yield from _minified_units(key, value[item] if keyed else item, ending, depth + 1)


def _toon_units(lines: list[str], depth: int) -> Iterator[str]:
    for entry in _entries(lines):
        text = NEWLINE.join(entry) + NEWLINE
        if len(text) <= LONG:
            yield Record(text, depth)
        elif len(entry) == 1 or depth == _MAX_DEPTH:
            yield from split_prose(text)
        else:
            yield Opening(entry[0] + NEWLINE, depth)
            yield from _toon_units(entry[1:], depth + 1)


def _entries(lines: list[str]) -> list[list[str]]:
    """Each outermost line, with those indented under it."""
    deeper = " " * (len(lines[0]) - len(lines[0].lstrip(" ")) + 1)
    entries: list[list[str]] = []
    for line in lines:
        if line.startswith(deeper):
            entries[-1].append(line)
        else:
            entries.append([line])
    return entries
