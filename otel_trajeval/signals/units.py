"""What a measure would have been in another unit."""

import re
from functools import cache

# Each unit's spellings, and its size beside the others of its kind.
_KINDS: tuple[dict[str, float], ...] = (
    {
        "ms|milliseconds?|毫秒": 0.001, "secs?|seconds?|秒": 1, "mins?|minutes?|分钟": 60, "hrs?|hours?|小时": 3600,
        "days?|天": 86_400, "weeks?": 604_800,
    },
    {"months?|个月": 1, "years?": 12},
    {
        "mm|millimet(?:er|re)s?": 0.001, "cm|centimet(?:er|re)s?|厘米": 0.01, "met(?:er|re)s?|米": 1,
        "km|kilomet(?:er|re)s?|kph|公里": 1000, "inch(?:es)?|英寸": 0.0254, "ft|feet|foot|英尺": 0.3048,
        "yards?": 0.9144, "mi|miles?|mph|英里": 1609.344,
    },
    {"g|grams?|克": 1, "kg|kilograms?|公斤": 1000, "oz|ounces?": 28.349523, "lbs?|pounds?|磅": 453.59237},
    {"ml|millilit(?:er|re)s?": 1, "lit(?:er|re)s?|升": 1000, "cups?": 236.588, "gal|gallons?": 3785.411784},
    {"bytes?": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12},
    {"bytes?": 1, "ki?b": 2**10, "mi?b": 2**20, "gi?b": 2**30, "ti?b": 2**40},
)  # fmt: skip
_FAHRENHEIT = "° ?F|℉|degrees F(?:ahrenheit)?"
_CELSIUS = "° ?C|℃|degrees C(?:elsius)?"
_ANY_UNIT = "|".join([_FAHRENHEIT, _CELSIUS, *(spellings for kind in _KINDS for spellings in kind)])


def in_other_units(low: float, high: float, following: str) -> list[tuple[float, float]]:
    """The range from `low` to `high` in each unit akin to the one that opens `following`, if one does."""

    def is_named(spellings: str) -> bool:
        return bool(_unit_pattern(spellings).match(following))

    if not is_named(_ANY_UNIT):
        return []
    if is_named(_FAHRENHEIT):
        return [_unsigned((low - 32) / 1.8, (high - 32) / 1.8)]
    if is_named(_CELSIUS):
        return [_unsigned(32 + sign * low * 1.8, 32 + sign * high * 1.8) for sign in (1, -1)]
    return [
        (low * size / other, high * size / other)
        for kind in _KINDS
        for spellings, size in kind.items()
        if is_named(spellings)
        for other in kind.values()
        if other != size
    ]


@cache
def _unit_pattern(spellings: str) -> re.Pattern[str]:
    return re.compile(rf"[ -]?(?:{spellings})(?![a-z])", re.ASCII | re.IGNORECASE)


def _unsigned(one: float, other: float) -> tuple[float, float]:
    return min(abs(one), abs(other)), max(abs(one), abs(other))
