"""Logs and stack traces without their repetition. The lines that stay are as they were."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from otel_trajeval.serialize.notation import left_out

ALARMS = (
    *("error", "exception", "fail", "fatal", "panic", "denied", "warn", "timeout", "timed out", "not found"),
    *("错误", "失败", "异常"),
)

_LOG_WORD = re.compile(r"DEBUG|INFO|WARN|ERROR|TRACE|:\d\d:")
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


def fold_frames(text: str) -> str:
    """Deep stack traces keep their outermost and innermost frames."""
    if ' File "' not in text and "\tat " not in text and "  at " not in text:
        return text
    return _FRAMES.sub(_outer_frames, _UNDERLINE.sub("", text))


def _outer_frames(stack: re.Match[str]) -> str:
    starts = [frame.start() for frame in _FRAME.finditer(stack[0])]
    hidden = left_out(len(starts) - 2 * _FRAMES_AT_EACH_END, "frame")
    return f"{stack[0][: starts[_FRAMES_AT_EACH_END]]}\n{hidden}{stack[0][starts[-_FRAMES_AT_EACH_END] :]}"


def fold_log(text: str, wanted: Sequence[str]) -> str:
    """In a log, a run of lines that differ only in digits keeps its ends, its odd lines and any wanted line."""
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
    # The first search is the quicker, and rules out most texts.
    return all(len(sign.findall(text, 0, _LOG_SAMPLE)) >= _MIN_LOG_LINES // 3 for sign in (_LOG_WORD, _LOG_LINE))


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
    for column in zip(*map(str.split, run), strict=False):
        values = set(column)
        if 1 < len(values) <= min(_MIN_RUN, len(run) // 3):
            yield from map(column.index, values)
        elif len(values) > 1:
            # The lines differ only in digits, so the longest value is the greatest.
            usual = sorted(map(len, column))[len(column) * 9 // 10]
            if len(longest := max(column, key=len)) > usual:
                yield column.index(longest)


def excerpt(text: str, limit: int, wanted: Sequence[str]) -> list[str]:
    """Stretches of a text too large to weigh unit by unit: its ends, and the places of alarms and wanted words."""
    spans = [(0, limit // 4), (len(text) - limit // 4, len(text))]
    lowered = text.lower()
    if len(lowered) != len(text):
        lowered = text
    for word in (*wanted, *ALARMS):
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


def _places(text: str, word: str) -> Iterable[int]:
    """Where a word is, spread over the text, so that a flood of one error does not hide a later one."""
    place = text.find(word)
    while place >= 0:
        yield place
        place = text.find(word, place + len(text) // _FINDS_PER_WORD + 1)


def _around(text: str, place: int) -> tuple[int, int]:
    start, end = max(place - _REACH, 0), place + _REACH
    return max(text.rfind("\n", start, place) + 1, start), max(text.rfind("\n", place, end), place + _REACH // 2)
