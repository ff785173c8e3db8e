"""Evidence units: the sentences, lines and records that are kept or cut whole. Joined, they give the text back."""

import re
from typing import Self

SHORT = 40
LONG = 320

# Inert content holds no NUL, so one can stand wherever a unit may end.
_BREAK = "\0"
_ENDINGS = [(end, end + _BREAK) for end in ("\n ", ". ", "? ", "! ", "。", "！", "？", "；", '":"')]
_STARTS = [("](http", f"]{_BREAK}(http"), ('","', f'"{_BREAK},"')]
_STRETCH = re.compile(rf".{{1,{LONG // 2}}}(?:[ ,，]|\Z)|[^⟦]{{1,{LONG // 2}}}|⟦[^⟧]*⟧?", re.DOTALL)
_MARK = re.compile("(⟦[^⟧]*⟧)")
_AFTER_LIST_NUMBER = re.compile(rf"({_BREAK} {{0,8}}\d{{1,2}}\. ){_BREAK}")
_TOO_SHORT_TO_STAND = 8


class Structured(str):
    """A unit of structured data, which knows how deep in it it lies."""

    depth: int

    def __new__(cls, text: str, depth: int) -> Self:
        unit = super().__new__(cls, text)
        unit.depth = depth
        return unit


class Record(Structured):
    """One entry. A cut says how many of them it took."""


class Opening(Structured):
    """The key or the table header that the deeper units after it need, to be understood."""


def split_prose(text: str) -> list[str]:
    """Sentences and lines. Scraps, such as a menu's entries, are joined, and very long ones are divided."""
    for old, new in (*_ENDINGS, *_STARTS):
        if old in text:
            text = text.replace(old, new)
    text = _AFTER_LIST_NUMBER.sub(r"\1", text)
    units: list[str] = []
    scraps = ""
    for piece in text.split(_BREAK):
        if len(piece) < SHORT:
            scraps += piece
            if len(scraps) >= 2 * SHORT:
                units.append(scraps)
                scraps = ""
            continue
        if len(scraps) > _TOO_SHORT_TO_STAND:
            units.append(scraps)
        else:
            piece = scraps + piece
        scraps = ""
        if len(piece) > LONG:
            units.extend(_divide(piece))
        else:
            units.append(piece)
    return [*units, scraps] if scraps else units


def _divide(piece: str) -> list[str]:
    return [unit for part in _MARK.split(piece) for unit in _STRETCH.findall(part)]


def head(text: str, limit: int) -> str:
    """The start of a text, ending neither inside one of our marks nor, if it can be helped, inside a value."""
    if len(text) <= limit:
        return text
    start = text[: max(limit, 0)]
    if start.rfind("⟦") > start.rfind("⟧"):
        return start[: start.rfind("⟦")]
    boundary = max(start.rfind(" "), start.rfind(",")) + 1
    start = start[:boundary] if boundary > max(len(start) - 24, 0) else start
    return start.removesuffix("\n")


def tail(text: str, limit: int) -> str:
    """The end of a text, not starting inside one of our marks."""
    end = text[max(len(text) - limit, 0) :] if limit > 0 else ""
    closing = end.find("⟧")
    return end[closing + 1 :] if closing >= 0 and "⟦" not in end[:closing] else end
