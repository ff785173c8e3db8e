"""Reads numbers from text by their value.

It reads digits, numbers in words or with a scale, and dates.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

from otel_trajeval.util.text import words

_AFTER_FIRST_DIGIT = r"(?:\d{0,2}(?:,\d{3}){1,5}(?!\d)|\d{0,17})(?:\.\d{1,18})?"
_NUMBER = rf"\d{_AFTER_FIRST_DIGIT}"
# `re` skips quickly to a pattern's first character, so the look behind comes after that.
_ANY_NUMBER = re.compile(rf"\d(?<!\d\d){_AFTER_FIRST_DIGIT}(?!\d)", re.ASCII)
_COMMA_AND_CENTS = re.compile(r",(?<=\d,)\d\d?(?!\d)", re.ASCII)
_DECIMAL_COMMA = re.compile(r"(?=\d)(?<![\d.,])(\d{1,3}(?:\.\d{3}){0,4}|\d{1,12}),(\d\d?)(?!\d)", re.ASCII)
_SCALES = {
    "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "billion": 1e9, "trillion": 1e12,
    "grand": 1e3, "千": 1e3, "万": 1e4, "亿": 1e8, "%": 0.01, "percent": 0.01,
}  # fmt: skip
_FIGURE = re.compile(
    rf"(?=[\d$€£¥￥])(?<![\w.,:/#-])(?P<currency>[$€£¥￥] ?)?(?P<number>{_NUMBER})"
    rf"(?: ?(?!grand total)(?P<scale>{'|'.join(sorted(_SCALES, key=len, reverse=True))}))?"
    r"(?P<unit> ?(?:USD|EUR|GBP|dollars|euros|美元|元))?(?![\w]|[.,:/-]\d)",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Figure:
    """A number that stands alone in prose, and is no part of a name, date, time or version."""

    text: str
    start: int
    value: float
    decimals: int
    scale: float
    """What the word after it multiplies it by."""
    is_money: bool


def numbers_in(text: str) -> list[float]:
    """Return every number that the text could be read to hold, without its sign."""
    found = [float(number.replace(",", "")) for number in _ANY_NUMBER.findall(text)]
    if _COMMA_AND_CENTS.search(text):
        found += [float(f"{whole.replace('.', '')}.{part}") for whole, part in _DECIMAL_COMMA.findall(text)]
    return found


def roundings(value: float) -> Iterator[float]:
    """Yield what a writer might round the value to. Python rounds a half to even, and people round it up."""
    for places in (0, 1, 2, 3):
        yield from (round(value, places), round(value + 1e-9, places))


def rounding_margin(decimals: int) -> float:
    """Return how far a true value may lie from one stated to so many decimals."""
    return 0.51 * 10.0**-decimals


def figures_in(text: str) -> Iterator[Figure]:
    """Yield the numbers that stand alone in a text, each with its scale and whether it is money."""
    for match in _FIGURE.finditer(text):
        number = match["number"].replace(",", "")
        scale = _SCALES.get((match["scale"] or "").lower(), 1.0)
        is_money = bool(match["currency"] or match["unit"])
        yield Figure(match[0], match.start(), float(number), len(number.partition(".")[2]), scale, is_money)


HEAD = 4000
"""How many characters are searched for spelled numbers and dates. People spell numbers out, and long results do not."""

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
_GOES_ON = rf"(?:[ -]| and ){_ENGLISH}| and a half| grand\b"
_PHRASE = re.compile(rf"(?a)\b(?:half a )?{_ENGLISH}(?:{_GOES_ON}){{0,11}}|{_CHINESE}{{1,16}}")
_PART = re.compile("[a-z]+|[^ -~]")
_SCALED = re.compile(r"\d ?(?:[kmb]n?\b|thousand|grand|[mb]illion|[千万亿])", re.ASCII)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]{{0,6}}"
_DATE = re.compile(
    rf"(\d{{4}})-(\d\d)-(\d\d)|(\d\d?)月(\d\d?)|\b{_MONTH}\.? (\d\d?)(?!\d)(?: ?(?:-|–|to) ?(\d\d?)\b)?"
    rf"|\b(\d\d?)(?:st|nd|rd|th)? {_MONTH}\b"
)
_ISO_MONTH = re.compile(r"-\d\d-")


def spelled_numbers(text: str) -> Iterator[float]:
    """Yield numbers written in words or with a scale, such as "forty-five", "三百五十" and "2.5k".

    Each word also counts alone, since "two and three" are two numbers.
    """
    head = text[:HEAD].lower()
    may_spell = not (head.isascii() and _NAMES.isdisjoint(words(head)))
    for phrase in _PHRASE.findall(head) if may_spell else ():
        parts = _PART.findall(phrase.replace("grand", "thousand"))
        yield _value_of(parts)
        yield from (_value_of([part]) for part in parts if part in _NAMES)
    if _SCALED.search(head):
        yield from (round(figure.value * figure.scale, 6) for figure in figures_in(head) if figure.scale > 1)


def days_in(text: str) -> Iterator[int]:
    """Yield each date as a count of days. A date with no year is put in a year that is not a leap year."""
    head = text[:HEAD].lower()
    if not (_ISO_MONTH.search(head) or any(cue in head for cue in (*_MONTHS, "月"))):
        return
    for year, month, day, zh_month, zh_day, name, first, last, day_before, name_after in _DATE.findall(head):
        number = int(month or zh_month or _MONTHS.index(name or name_after) + 1)
        for given in filter(None, (day, zh_day, first, last, day_before)):
            with suppress(ValueError):
                yield date(int(year or 2001), number, int(given)).toordinal()


def _value_of(parts: list[str]) -> float:
    total = group = units = 0.0
    for part in parts:
        if part in _LARGE_SCALES:
            total, group, units = total + ((group + units) or 1) * _LARGE_SCALES[part], 0, 0
        elif part in _SMALL_SCALES:
            group, units = group + (units or 1) * _SMALL_SCALES[part], 0
        else:
            units += 0.5 if part == "half" else _VALUES.get(part, 0)
    return total + group + units
