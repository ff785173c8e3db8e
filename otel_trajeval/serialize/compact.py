"""Shorten one text, and split it into the units that are later kept or cut whole.

JSON takes the shorter of its TOON and minified spellings. HTML, tables, logs, stack traces and blobs lose their padding
and repetition. What stays keeps its value, and what goes leaves a mark.
"""

import html
import json
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import groupby
from typing import Any

import toons

from otel_trajeval.serialize.notation import (
    CUT,
    LONG,
    NEWLINE,
    Heading,
    ListEntry,
    indented,
    inert,
    left_out,
    mark,
    split_prose,
)
from otel_trajeval.util.json import dumps

ERROR_WORDS = (
    *("error", "exception", "fail", "fatal", "panic", "denied", "warn", "timeout", "timed out", "not found"),
    *("错误", "失败", "异常"),
)

_LOG_LINE = re.compile(r"^.{0,40}?\b(?:DEBUG|INFO|WARN|WARNING|ERROR|TRACE|\d\d:\d\d:\d\d)\b", re.MULTILINE)
_FRAMES = re.compile(r'(?:\n +File "[^\n]*(?:\n {4,}(?!File ")[^\n]*){0,2}|\n[ \t]+at [^\n]*[\d)]){9,}')
_FRAME = re.compile(r'\n[ \t]+(?=File "|at )')
_UNDERLINE = re.compile(r"\n +[~^]{4,}(?=\n)")
_FRAMES_AT_EACH_END = 3
_MIN_LOG_LINES = 30
_LOG_SAMPLE = 4000
_MIN_RUN = 6
_NUMERALS = b"0123456789"
_REACH = 300
_FINDS_PER_WORD = 8


_BLOB_CHARACTERS = 160
_ALPHABET = (string.ascii_letters + string.digits + "+/").encode()
_ALPHABET_TO_A = bytes.maketrans(_ALPHABET, b"a" * len(_ALPHABET))
_BLOB = re.compile(rf"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{{{_BLOB_CHARACTERS},}}={{0,2}}")
_HTML = re.compile(r"\s*<(?:!doctype html|html|head|body|div|table|ul|p)[\s>]", re.IGNORECASE)
_SHORT_PAGE = 4000
_UNSEEN = re.compile(r"<(script|style|svg)\b.*?(?:</\1>|\Z)|<!--.*?(?:-->|\Z)", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(r"<[/!]?([A-Za-z][A-Za-z0-9]*+)([^<>]*+)>")
_TAG_VALUE = re.compile(r'\b(?:href|alt|value)="([^"]+)"')
_INLINE_TAGS = {"a", "b", "i", "u", "em", "strong", "span", "code", "small"}
_TABLE_ROW = re.compile(r"^\|.*\|$", re.MULTILINE)
_BLANK_LINES = re.compile(r"\n(?:[ \t]*\n)+")


_OPENING = re.compile(r'[{\[]\s*["{\[\d-]')
_LINE_OPENING = re.compile(r'\n[{\[]\s*["{\[]')
_MAX_ATTEMPTS = 20
_MAX_DEPTH = 8
_TOO_DEEP_FOR_TOON = 32


# JSON and HTML shrink a great deal, so they are read whole up to this many times the limit.
_PARSED_TIMES = 8


@dataclass(frozen=True, slots=True)
class Compacted:
    """A text after compaction, as units."""

    units: list[str]
    json_share: float = 0.0
    """The fraction of the text that was JSON."""


def compact(text: str, *, records: bool, limit: int, wanted: Sequence[str], enabled: bool = True) -> Compacted:
    """Shorten a text and split it into units.

    Args:
        text: The text as it was recorded.
        records: Whether the entries of its JSON must stay whole.
        limit: The length above which only excerpts are read.
        wanted: Strings whose surroundings must be kept.
        enabled: Whether to shorten the text, or only to split it.
    """
    text = text.strip()
    if enabled and is_binary(text):
        return Compacted([blob(len(text))])
    if len(text) > limit * (_PARSED_TIMES if enabled and text[:1] in "{[<" else 1):
        text = f"\n{CUT}\n".join(map(inert, excerpt(text, limit, wanted)))
        return Compacted(_prose_units(text, wanted) if enabled else split_prose(indented(text)))
    if not enabled:
        return Compacted(split_prose(indented(inert(text))))
    units: list[str] = []
    position = json_length = 0
    # The markup may be the work itself, so a model's own page and any short one keep it.
    reduced = page_text if records and len(text) > _SHORT_PAGE else str
    for start, end, value in find_json(text):
        units += _prose_units(reduced(inert(text[position:start])), wanted)
        units += json_units(value, records=records)
        position, json_length = end, json_length + end - start
    units += _prose_units(reduced(inert(text[position:])), wanted)
    if units and units[-1].endswith(NEWLINE):
        last, trimmed = units[-1], units[-1].removesuffix(NEWLINE)
        units[-1] = ListEntry(trimmed, last.depth) if isinstance(last, ListEntry) else trimmed
    return Compacted(units, json_length / max(len(text), 1))


def _prose_units(text: str, wanted: Sequence[str]) -> list[str]:
    return split_prose(indented(tighten(fold_log(fold_frames(without_blobs(text)), wanted)))) if text else []


def excerpt(text: str, limit: int, wanted: Sequence[str]) -> list[str]:
    """Take stretches from a text that is too large to read whole: its ends, and around error words and wanted ones."""
    spans = [(0, limit // 4), (len(text) - limit // 4, len(text))]
    lowered = text.lower()
    if len(lowered) != len(text):
        lowered = text
    for word in (*wanted, *ERROR_WORDS):
        spans.extend(_around(text, place) for place in _places(lowered, word.lower()))
    stretches: list[str] = []
    reached = 0
    for start, end in sorted(spans):
        if start > reached or not stretches:
            stretches.append(text[start:end])
        else:
            stretches[-1] += text[reached:end]
        reached = max(reached, end)
    return stretches


def _around(text: str, place: int) -> tuple[int, int]:
    start, end = max(place - _REACH, 0), place + _REACH
    return max(text.rfind("\n", start, place) + 1, start), max(text.rfind("\n", place, end), place + _REACH // 2)


def _places(text: str, word: str) -> Iterable[int]:
    """Yield places of a word that are spread over the text, so that a flood of one error does not hide a later one."""
    place = text.find(word)
    while place >= 0:
        yield place
        place = text.find(word, place + len(text) // _FINDS_PER_WORD + 1)


def find_json(text: str) -> Iterator[tuple[int, int, Any]]:
    """Yield the start, end and value of each JSON document that opens a line, if parsing keeps all its values."""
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
    """Write JSON in its shorter spelling, as units. With `records` each entry is a unit, and without it is prose."""
    minified = _minified(value)
    # TOON indents every level, so it is never the shorter for a deep document.
    is_deep = minified.count("{") + minified.count("[") > _TOO_DEEP_FOR_TOON and _is_deep(value, _TOO_DEEP_FOR_TOON)
    toon = None if is_deep else _toon(value, shorter_than=len(minified))
    if not records:
        return split_prose(toon or minified)
    return list(_toon_units(toon.split(NEWLINE), 0) if toon else _minified_units("", value, "", 0))


def _minified(value: Any) -> str:
    return without_blobs(inert(dumps(value)))


def _is_deep(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        items = (item for parent in level for item in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return False
    return True


def _toon(value: Any, *, shorter_than: int) -> str | None:
    """Write a value as TOON. Returns None unless that is shorter and reads back as the same value."""
    try:
        spelled = toons.dumps(value)
        shown = indented(without_blobs(inert(spelled)))
        if len(shown) < shorter_than and toons.loads(spelled) == value:
            return shown
    except (ValueError, OverflowError, RecursionError):
        pass
    return None


def _toon_units(lines: list[str], depth: int) -> Iterator[str]:
    for entry in _entries(lines):
        text = NEWLINE.join(entry) + NEWLINE
        if len(text) <= LONG:
            yield ListEntry(text, depth)
        elif len(entry) == 1 or depth == _MAX_DEPTH:
            yield from split_prose(text)
        else:
            yield Heading(entry[0] + NEWLINE, depth)
            yield from _toon_units(entry[1:], depth + 1)


def _entries(lines: list[str]) -> list[list[str]]:
    """Group each outermost line with those that are indented under it."""
    deeper = " " * (len(lines[0]) - len(lines[0].lstrip(" ")) + 1)
    entries: list[list[str]] = []
    for line in lines:
        if line.startswith(deeper):
            entries[-1].append(line)
        else:
            entries.append([line])
    return entries


def _minified_units(before: str, value: Any, after: str, depth: int) -> Iterator[str]:
    text = before + _minified(value) + after
    if len(text) <= LONG:
        yield ListEntry(text, depth)
    elif not value or not isinstance(value, dict | list) or depth == _MAX_DEPTH:
        yield from split_prose(text)
    else:
        keyed = isinstance(value, dict)
        opening, closing = "{}" if keyed else "[]"
        yield Heading(before + opening, depth)
        for number, item in enumerate(value, 1):
            ending = closing + after if number == len(value) else ","
            key = f"{_minified(item)}:" if keyed else ""
            yield from _minified_units(key, value[item] if keyed else item, ending, depth + 1)


def page_text(text: str) -> str:
    """Reduce an HTML page to its visible text and its links. Any other text is unchanged."""
    if not _HTML.match(text):
        return text
    seen = inert(html.unescape(_TAG.sub(_tag_text, _UNSEEN.sub("", text))))
    lines = (" ".join(line.split()) for line in seen.split("\n"))
    return mark("… HTML tags and scripts") + "\n".join(filter(None, lines))


def _tag_text(tag: re.Match[str]) -> str:
    name = tag[1].lower()
    values = "".join(f"({value}) " for value in _TAG_VALUE.findall(tag[2]))
    if name in ("td", "th"):
        return "|" if tag[0][1] == "/" else ""
    return values if name in _INLINE_TAGS else f"\n{values}"


def without_blobs(text: str) -> str:
    """Replace long stretches of Base64 with a mark that gives their length."""
    if len(text) < _BLOB_CHARACTERS or b"a" * _BLOB_CHARACTERS not in text.encode().translate(_ALPHABET_TO_A):
        return text
    # Base64 uses most of its alphabet. A long number, a path or a gene sequence does not.
    return _BLOB.sub(lambda run: blob(len(run[0])) if _is_encoded(run[0]) else run[0], text)


def _is_encoded(run: str) -> bool:
    return len(set(run)) > 45 or (len(run) > 1000 and len(set(run)) >= 16)


def is_binary(text: str) -> bool:
    sample = text[:2000]
    return len(sample) >= _BLOB_CHARACTERS and sample.count("\0") + sample.count("\ufffd") > len(sample) // 10


def blob(length: int) -> str:
    return mark(f"binary, {length} characters")


def fold_frames(text: str) -> str:
    """Cut the middle frames out of deep stack traces."""
    if ' File "' not in text and "\tat " not in text and "  at " not in text:
        return text
    return _FRAMES.sub(_outer_frames, _UNDERLINE.sub("", text))


def _outer_frames(stack: re.Match[str]) -> str:
    starts = [frame.start() for frame in _FRAME.finditer(stack[0])]
    hidden = left_out(len(starts) - 2 * _FRAMES_AT_EACH_END, "frame")
    return f"{stack[0][: starts[_FRAMES_AT_EACH_END]]}\n{hidden}{stack[0][starts[-_FRAMES_AT_EACH_END] :]}"


def fold_log(text: str, wanted: Sequence[str]) -> str:
    """Fold each stretch of log lines that differ only in digits, keeping its ends, its outliers and any wanted line."""
    if not _is_log(text):
        return text
    kept: list[str] = []
    for _, group in groupby(text.split("\n"), key=lambda line: line.encode().translate(None, _NUMERALS)):
        run = list(group)
        kept.extend(run if len(run) < _MIN_RUN else _fold_run(run, wanted))
    return "\n".join(kept)


def _is_log(text: str) -> bool:
    if text.count("\n") < _MIN_LOG_LINES:
        return False
    return len(_LOG_LINE.findall(text, 0, _LOG_SAMPLE)) >= _MIN_LOG_LINES // 3


def _fold_run(run: list[str], wanted: Sequence[str]) -> Iterable[str]:
    # A number that few lines of the run differ by, such as one status 500 among 200s, is what a reader looks for.
    shown = {0, len(run) - 1, *_odd_lines(run)}
    shown.update(index for index, line in enumerate(run) if any(quote in line for quote in wanted))
    previous = -1
    for index in sorted(shown):
        if index > previous + 1:
            yield left_out(index - previous - 1, "similar line")
        yield run[index]
        previous = index


def _odd_lines(run: list[str]) -> Iterable[int]:
    """Yield the positions of the lines that have a rare value in some column."""
    for column in zip(*map(str.split, run), strict=False):
        values = set(column)
        if 1 < len(values) <= min(_MIN_RUN, len(run) // 3):
            yield from map(column.index, values)
        elif len(values) > 1:
            # The lines differ only in digits, so the longest value is the greatest.
            usual = sorted(map(len, column))[len(column) * 9 // 10]
            if len(longest := max(column, key=len)) > usual:
                yield column.index(longest)


def tighten(text: str) -> str:
    """Drop blank lines, and the padding and rules of tables."""
    if "|\n|" in text:
        text = _TABLE_ROW.sub(_tight_row, text)
    return _BLANK_LINES.sub("\n", text)


def _tight_row(row: re.Match[str]) -> str:
    is_rule = "---" in row[0] and not row[0].strip("|: -")
    return "" if is_rule else "|".join(cell.strip() for cell in row[0].split("|"))
