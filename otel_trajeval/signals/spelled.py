"""Numbers that a text gives without their digits: in words, with a scale, or as the time between two dates."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date

from otel_trajeval.signals.figures import figures_in
from otel_trajeval.text.similarity import words

HEAD = 4000
"""Only so much is read: a person spells out numbers, and a long result does not."""

_BELOW_TWENTY = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = (
    {word: value for names in (_BELOW_TWENTY.split(), "一二三四五六七八九") for value, word in enumerate(names, 1)}
    | {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
    | {"两": 2}
)
_SMALL_SCALES = {"dozen": 12, "hundred": 100, "十": 10, "百": 100, "千": 1000}
_LARGE_SCALES = {"thousand": 1000, "million": 10**6, "billion": 10**9, "万": 10**4, "亿": 10**8}
_NAMES = (_VALUES | _SMALL_SCALES | _LARGE_SCALES).keys()
_ENGLISH = rf"(?:{'|'.join(filter(str.isascii, _NAMES))})\b"
_CHINESE = f"[{''.join(name for name in _NAMES if not name.isascii())}零]"
_PHRASE = re.compile(rf"\b{_ENGLISH}(?:(?:[ -]| and ){_ENGLISH}){{0,11}}|{_CHINESE}{{1,16}}", re.ASCII)
_PART = re.compile("[a-z]+|[^ -~]")
_SCALED = re.compile(r"\d ?(?:[kmb]n?\b|thousand|[mb]illion|[千万亿])", re.ASCII)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]{{0,6}}"
_DATE = re.compile(
    rf"(\d{{4}})-(\d\d)-(\d\d)|(\d\d?)月(\d\d?)|\b{_MONTH}\.? (\d\d?)(?!\d)(?: ?(?:-|–|to) ?(\d\d?)\b)?"
    rf"|\b(\d\d?)(?:st|nd|rd|th)? {_MONTH}\b"
)
_ISO_MONTH = re.compile(r"-\d\d-")
_MINUTES = re.compile(r":[0-5]\d")
_CLOCK = re.compile(r"(?=\d)(?<![\d:])([01]?\d|2[0-3]):([0-5]\d)")


def spelled_numbers(text: str) -> Iterator[float]:
    """As in "forty-five", "三百五十" and "2.5k". Each word counts alone too, since "two and three" are two numbers."""
    head = text[:HEAD].lower()
    may_spell = not (head.isascii() and _NAMES.isdisjoint(words(head)))
    for phrase in _PHRASE.findall(head) if may_spell else ():
        parts = _PART.findall(phrase)
        yield _value_of(parts)
        yield from (_value_of([part]) for part in parts if part in _NAMES)
    if _SCALED.search(head):
        yield from (round(figure.value * figure.scale, 6) for figure in figures_in(head) if figure.scale > 1)


def days_in(text: str) -> Iterator[int]:
    """Each date, as a count of days. One with no year is put in an ordinary year."""
    head = text[:HEAD].lower()
    if not (_ISO_MONTH.search(head) or any(cue in head for cue in (*_MONTHS, "月"))):
        return
    for year, month, day, zh_month, zh_day, name, first, last, day_before, name_after in _DATE.findall(head):
        number = int(month or zh_month or _MONTHS.index(name or name_after) + 1)
        for given in filter(None, (day, zh_day, first, last, day_before)):
            with suppress(ValueError):
                yield date(int(year or 2001), number, int(given)).toordinal()


def minutes_in(text: str) -> Iterator[int]:
    """Each time of day, as minutes after midnight."""
    if _MINUTES.search(text, 0, HEAD):
        yield from (60 * int(hours) + int(minutes) for hours, minutes in _CLOCK.findall(text, 0, HEAD))


def _value_of(parts: list[str]) -> float:
    total = group = units = 0
    for part in parts:
        if part in _LARGE_SCALES:
            total, group, units = total + ((group + units) or 1) * _LARGE_SCALES[part], 0, 0
        elif part in _SMALL_SCALES:
            group, units = group + (units or 1) * _SMALL_SCALES[part], 0
        else:
            units += _VALUES.get(part, 0)
    return float(total + group + units)
