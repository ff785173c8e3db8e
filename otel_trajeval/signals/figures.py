"""Numbers in text, read by value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_DIGIT = re.compile("[0-9]")
_AFTER_FIRST_DIGIT = r"(?:\d{0,2}(?:,\d{3}){1,5}(?!\d)|\d{0,17})(?:\.\d{1,18})?"
_NUMBER = rf"\d{_AFTER_FIRST_DIGIT}"
# `re` skips quickly to a pattern's first character, so the look behind comes after that.
_ANY_NUMBER = re.compile(rf"\d(?<!\d\d){_AFTER_FIRST_DIGIT}(?!\d)", re.ASCII)
_COMMA_AND_CENTS = re.compile(r",(?<=\d,)\d\d?(?!\d)", re.ASCII)
_DECIMAL_COMMA = re.compile(r"(?=\d)(?<![\d.,])(\d{1,3}(?:\.\d{3}){0,4}|\d{1,12}),(\d\d?)(?!\d)", re.ASCII)
_SCALES = {
    "k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "b": 1e9, "bn": 1e9, "billion": 1e9, "trillion": 1e12,
    "千": 1e3, "万": 1e4, "亿": 1e8, "%": 0.01, "percent": 0.01,
}  # fmt: skip
_FIGURE = re.compile(
    rf"(?=[\d$€£¥￥])(?<![\w.,:/#-])(?P<currency>[$€£¥￥] ?)?(?P<number>{_NUMBER})"
    rf"(?: ?(?P<scale>{'|'.join(sorted(_SCALES, key=len, reverse=True))}))?"
    r"(?P<unit> ?(?:USD|EUR|GBP|dollars|euros|美元|元))?(?![\w]|[.,:/-]\d)",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Figure:
    """A number that stands alone in prose: no part of a name, date, time or version."""

    text: str
    start: int
    value: float
    decimals: int
    scale: float
    """What the word after it multiplies it by."""
    is_money: bool


def has_digit(text: str) -> bool:
    return _DIGIT.search(text) is not None


def numbers_in(text: str) -> list[float]:
    """Every number that the text could be read to hold, without its sign."""
    found = [float(number.replace(",", "")) for number in _ANY_NUMBER.findall(text)]
    if _COMMA_AND_CENTS.search(text):
        found += [float(f"{whole.replace('.', '')}.{part}") for whole, part in _DECIMAL_COMMA.findall(text)]
    return found


def roundings(value: float) -> Iterator[float]:
    """What a writer might shorten the value to. Python rounds a half to even, and people round it up."""
    for places in (0, 1, 2, 3):
        yield from (round(value, places), round(value + 1e-9, places))


def rounding_margin(decimals: int) -> float:
    """How far a true value may lie from one stated to so many decimals."""
    return 0.51 * 10.0**-decimals


def figures_in(text: str) -> Iterator[Figure]:
    for match in _FIGURE.finditer(text):
        number = match["number"].replace(",", "")
        scale = _SCALES.get((match["scale"] or "").lower(), 1.0)
        is_money = bool(match["currency"] or match["unit"])
        yield Figure(match[0], match.start(), float(number), len(number.partition(".")[2]), scale, is_money)
