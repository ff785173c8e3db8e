"""Finds the secrets in a text."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import re2

from otel_trajeval.privacy.patterns import Pattern
from otel_trajeval.text.placeholders import PLACEHOLDER


class Hit(NamedTuple):
    start: int
    end: int
    """Offsets in the text's UTF-8."""
    pattern: Pattern
    whole: bytes = b""
    """The secret, where the text holds only a part of it."""


class Scanner:
    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = [(pattern, re2.compile(pattern.regex.encode())) for pattern in patterns]
        self._placeholder = re2.compile(PLACEHOLDER.encode())
        options = re2.Options()
        options.max_mem = 64 << 20
        # One pass tells which patterns occur at all. In most texts none does.
        self._any = re2.Set.SearchSet(options)
        for pattern in patterns:
            self._any.Add(pattern.regex.encode())
        self._any.Compile()

    def scan(self, data: bytes) -> list[Hit]:
        """In the patterns' order. Hits may overlap."""
        present = sorted(self._any.Match(data) or ())
        return [hit for index in present for hit in _hits(*self._patterns[index], data)]

    def separate(self, hits: Iterable[Hit], data: bytes) -> list[Hit]:
        """In the text's order, with overlapping hits joined, and without those inside a placeholder."""
        taken = bytearray(len(data))
        for match in self._placeholder.finditer(data):
            taken[match.start() : match.end()] = b"\x01" * (match.end() - match.start())
        kept: list[Hit] = []
        for hit in sorted(hits, key=lambda hit: (hit.start, -hit.end)):
            if taken[hit.start] and taken[hit.end - 1]:
                continue
            if not kept or hit.start >= kept[-1].end:
                kept.append(hit)
            elif hit.end > kept[-1].end:
                kept[-1] = kept[-1]._replace(end=hit.end)
        return kept


def _hits(pattern: Pattern, regex: Any, data: bytes) -> Iterator[Hit]:
    position = 0
    while position < len(data) and (match := regex.search(data, position)):
        groups = (match.span(group) for group in range(1, regex.groups + 1))
        start, end = next((span for span in groups if span[0] >= 0), match.span())
        if pattern.accepts(data[start:end].decode(errors="replace")):
            yield Hit(start, end, pattern)
            position = end
        else:
            # What was refused may hold the start of a real one, as a year before a card number does.
            position = max(position + 1, start + 1 if end - start < 32 else end)
