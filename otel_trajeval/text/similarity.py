"""How alike two texts are, in English or Chinese."""

import re
from collections.abc import Set

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Chinese has no spaces, so each pair of neighbouring characters stands for a word.
_WORD = re.compile(rf"[^\W{_IDEOGRAPHS}]+|[{_IDEOGRAPHS}]+")
_IDEOGRAPH = re.compile(f"[{_IDEOGRAPHS}]")
_ASCII_SEPARATORS = {code: " " for code in range(128) if not (chr(code).isalnum() or chr(code) == "_")}


def words(text: str) -> list[str]:
    """The lower-case words of a text, in order."""
    if text.isascii():
        return text.lower().translate(_ASCII_SEPARATORS).split()
    found: list[str] = []
    for word in _WORD.findall(text.lower()):
        if len(word) > 2 and _IDEOGRAPH.match(word):
            found.extend(word[start : start + 2] for start in range(len(word) - 1))
        else:
            found.append(word)
    return found


def jaccard(first: Set[str], second: Set[str]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if shared else 0.0
