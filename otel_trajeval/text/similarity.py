"""How alike two texts are, in English or Chinese."""

import re
from collections.abc import Iterator, Set

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
# Chinese has no spaces, so each pair of neighbouring characters stands for a word.
_WORD = re.compile(rf"[^\W{_IDEOGRAPHS}]+|[{_IDEOGRAPHS}]+")
_IDEOGRAPH = re.compile(f"[{_IDEOGRAPHS}]")
_ASCII_SEPARATORS = bytes(code if code > 127 or chr(code).isalnum() or chr(code) == "_" else 32 for code in range(256))


def words(text: str) -> list[str]:
    """The lower-case words of a text, in order."""
    # Splitting bytes is several times faster than the regex, which is left only the pieces that need it.
    pieces = text.lower().encode(errors="replace").translate(_ASCII_SEPARATORS).decode().split()
    if text.isascii():
        return pieces
    found: list[str] = []
    for piece in pieces:
        if piece.isascii():
            found.append(piece)
        else:
            found.extend(_unicode_words(piece))
    return found


def _unicode_words(text: str) -> Iterator[str]:
    for word in _WORD.findall(text):
        if len(word) > 2 and _IDEOGRAPH.match(word):
            yield from (word[start : start + 2] for start in range(len(word) - 1))
        else:
            yield word


def jaccard(first: Set[str], second: Set[str]) -> float:
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared) if shared else 0.0
