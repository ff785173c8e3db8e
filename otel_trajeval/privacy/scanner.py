"""Find the secrets in a text.

`Scanner` finds them by pattern. `KnownSecrets` finds a run's secrets again where no pattern would: repeated without
their label, or cut by a quote. `Originals` finds what is left of them where too little is left to be recognised.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from otel_trajeval.privacy.patterns import Pattern
from otel_trajeval.util.regex import RegexSet, compile_regex
from otel_trajeval.util.text import ELLIPSIS, PLACEHOLDER

_PLACEHOLDER = re.compile(PLACEHOLDER.encode())
_MASK = b"<"


_SHORTEST = 6
"""A shorter value or fragment is more likely to be something else."""
_LONG_FRAGMENT = 12
_LONGEST_REPEATED = 512
_LONGEST_INDEXED = 8192
_PLACES_PER_PIECE = 16
_WORD_START = re.compile(rb"(?:(?<![0-9A-Za-z])|(?<=\\[nrt]))[!-~\x80-\xff]")
_VALUE = re.compile(rb"""["'](?=([^"'\n]{1,64})["'](?!:))|(?<![\w.-])(\d{3,8})\b""")
_CUT_MARKS = (ELLIPSIS.encode(), b"...")
_LAYOUT = re.compile(rb"\s+|\\+[nrt]?")
"""What a quote may add or drop, when it is put on one line or written as JSON."""
_CONTEXT = 12
"""How many bytes it takes to tell where a quote came from."""
_COMPARED = _CONTEXT - 1
"""The first byte of a quote is not compared, as it may be the second half of an escape."""


class Hit(NamedTuple):
    """One secret in a text. `start` and `end` are offsets in the text's UTF-8."""

    start: int
    end: int
    pattern: Pattern
    whole: bytes = b""
    """The whole secret, where the text holds only a part of it, or holds it with escapes."""


class Scanner:
    """Searches texts for a list of patterns."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._patterns = [(pattern, compile_regex(pattern.regex.encode())) for pattern in patterns]
        # One pass tells which patterns occur at all. In most texts none does.
        self._any = RegexSet(pattern.regex.encode() for pattern in patterns)

    def scan(self, data: bytes) -> list[Hit]:
        """Find the secrets in a text, in the order of the patterns. Hits may overlap."""
        if not (present := self._any.found_in(data)):
            return []
        masked = _masked(data)
        patterns = (self._patterns[index] for index in present)
        hits = [hit for pattern, regex in patterns for hit in _hits(pattern, regex, masked)]
        hits = [hit for hit in hits if masked[hit.start : hit.end].strip(_MASK)]
        # In a URL, a password and the host after it look like an email address.
        ends = {hit.end for hit in hits if hit.pattern.kind == "password"}
        return [hit for hit in hits if hit.pattern.kind != "email" or data.find(b"@", hit.start, hit.end) not in ends]


def _masked(data: bytes) -> bytes:
    """Blank out the placeholders. One reads like `password:value`, and must not be hidden a second time."""
    return _PLACEHOLDER.sub(lambda match: _MASK * len(match[0]), data)


def _hits(pattern: Pattern, regex: Any, data: bytes) -> Iterator[Hit]:
    position = 0
    while position < len(data) and (match := regex.search(data, position)):
        groups = (match.span(group) for group in range(1, regex.groups + 1))
        start, end = next((span for span in groups if span[0] >= 0), match.span())
        if pattern.each:
            inside = _hits(replace(pattern, each=""), compile_regex(pattern.each.encode()), data[start:end])
            yield from (Hit(start + hit.start, start + hit.end, pattern) for hit in inside)
            position = end
        elif pattern.accepts(data[start:end].decode(errors="replace")):
            yield Hit(start, end, pattern)
            position = end
        else:
            # What was refused may hold the start of a real one, as a year before a card number does.
            position = max(position + 1, start + 1 if end - start < 32 else end)


def separate(hits: Iterable[Hit], data: bytes) -> list[Hit]:
    """Sort hits by position, join those that overlap, and drop those that are inside a placeholder."""
    masked = _masked(data)
    kept: list[Hit] = []
    for hit in sorted(hits, key=lambda hit: (hit.start, -hit.end)):
        if not masked[hit.start : hit.end].strip(_MASK):
            continue
        if not kept or hit.start >= kept[-1].end:
            kept.append(hit)
        elif hit.end > kept[-1].end:
            kept[-1] = kept[-1]._replace(end=hit.end)
    return kept


class KnownSecrets:
    """The secrets that were found anywhere in one run, indexed to be found again."""

    def __init__(self, secrets: Mapping[bytes, Pattern]) -> None:
        self._secrets = secrets
        self._lengths: dict[bytes, set[int]] = {}
        self._short: dict[bytes, Pattern] = {}
        """Secrets too short or too ordinary to be hidden wherever they occur."""
        for secret, pattern in secrets.items():
            if pattern.spreads and _SHORTEST <= len(secret) <= _LONGEST_REPEATED and not _is_word(secret):
                self._lengths.setdefault(secret[:_SHORTEST], set()).add(len(secret))
            elif pattern.kind == "password" or pattern.spreads:
                self._short[secret] = pattern

    def pattern_of(self, secret: bytes) -> Pattern | None:
        return self._secrets.get(secret)

    def repeats(self, data: bytes) -> Iterator[Hit]:
        """Find the values that were labelled as secrets somewhere in the run, where they stand as whole words."""
        # With few secrets, the usual case, most texts are ruled out at the speed of a substring search.
        if len(self._lengths) <= 32 and not any(head in data for head in self._lengths):
            return
        for word in _WORD_START.finditer(data):
            start = word.start()
            for length in self._lengths.get(data[start : start + _SHORTEST], ()):
                end = start + length
                if (pattern := self._secrets.get(data[start:end])) and not data[end : end + 1].isalnum():
                    yield Hit(start, min(end, len(data)), pattern)

    def cited(self, data: bytes) -> Iterator[Hit]:
        """Find the short secrets where an explanation gives one as a value: alone, in quotes or as a number."""
        if pattern := self._short.get(data):
            yield Hit(0, len(data), pattern)
        for match in _VALUE.finditer(data) if self._short else ():
            start, end = match.span(match.lastindex or 0)
            if pattern := self._short.get(data[start:end]):
                yield Hit(start, end, pattern)

    def fragments(self, data: bytes) -> Iterator[Hit]:
        """Find parts of secrets: any long part, and a short one that stands where the text was cut."""
        start = 0
        while self._secrets and start <= len(data) - _SHORTEST:
            hit = self._fragment_at(data, start)
            if hit:
                yield hit
            start = hit.end if hit else start + 1

    def _fragment_at(self, data: bytes, start: int) -> Hit | None:
        for secret, offset in self._pieces.get(data[start : start + _SHORTEST], ()):
            length = _shared_length(secret[offset:_LONGEST_INDEXED], data[start : start + _LONGEST_INDEXED])
            end, pattern = start + length, self._secrets[secret]
            # A fragment reaches each end of its secret, or else a cut.
            opens = offset == 0 or start == 0 or data.endswith(_CUT_MARKS, 0, start)
            closes = offset + length == len(secret) or end == len(data) or data.startswith(_CUT_MARKS, end)
            is_long = pattern.kind in ("key", "token", "card") and length >= _LONG_FRAGMENT
            if (is_long or (opens and closes)) and not _is_word(data[start:end]):
                return Hit(start, end, pattern, secret)
        return None

    @cached_property
    def _pieces(self) -> Mapping[bytes, list[tuple[bytes, int]]]:
        """An index of where each sequence of six bytes occurs in the secrets."""
        pieces: dict[bytes, list[tuple[bytes, int]]] = {}
        for secret in self._secrets:
            for offset in range(min(len(secret), _LONGEST_INDEXED) - _SHORTEST + 1):
                places = pieces.setdefault(secret[offset : offset + _SHORTEST], [])
                if len(places) < _PLACES_PER_PIECE:
                    places.append((secret, offset))
        return pieces


class Originals:
    """The texts of one run that hold secrets, in which a quote is looked up to see what it took of them."""

    def __init__(self, texts: Iterable[tuple[bytes, Sequence[Hit]]]) -> None:
        self._text = bytearray()
        self._hits: list[Hit] = []
        for data, hits in texts:
            position = 0
            for start, end, pattern, whole in hits:
                self._text += _LAYOUT.sub(b"", data[position:start])
                at, position = len(self._text), end
                self._text += _LAYOUT.sub(b"", data[start:end])
                self._hits.append(Hit(at, len(self._text), pattern, whole or data[start:end]))
            self._text += _LAYOUT.sub(b"", data[position:]) + b"\0"

    def quoted(self, data: bytes) -> Iterator[Hit]:
        """Find every part of a secret, however short, in a text that is a quote or has one before an ellipsis."""
        if not self._hits:
            return
        blanked = _LAYOUT.sub(lambda match: b" " * len(match[0]), data)
        text, places = blanked.replace(b" ", b""), [place for place, byte in enumerate(blanked) if byte != ord(" ")]
        cuts = [(mark.start() - _CONTEXT, mark.start()) for mark in re.finditer(ELLIPSIS.encode(), text)]
        # Where many secrets begin or end alike, not all are indexed, so an end of the text counts by itself.
        ends = [(0, _CONTEXT), (len(text) - _CONTEXT, len(text))]
        cuts += [(a, b) for a, b in ends if len(self._places.get(text[a + 1 : b], ())) == _PLACES_PER_PIECE]
        for start, end in [(0, len(text)), *cuts]:
            if start < 0 or (at := self._find(text[start + 1 : end])) < 0:
                continue
            shift, index = start + 1 - at, bisect_right(self._hits, at - 1, key=lambda hit: hit.end)
            while index < len(self._hits) and (hit := self._hits[index]).start + shift < end:
                if taken := places[max(hit.start + shift, start) : min(hit.end + shift, end)]:
                    yield hit._replace(start=taken[0], end=taken[-1] + 1)
                index += 1

    def _find(self, quote: bytes) -> int:
        """Return where a quote stands so that it takes part of a secret, or -1."""
        for offset in range(len(quote) - _COMPARED + 1):
            for place in self._places.get(quote[offset : offset + _COMPARED], ()):
                if place >= offset and self._text.startswith(quote, place - offset):
                    return place - offset
        return -1

    @cached_property
    def _places(self) -> Mapping[bytes, tuple[int, ...]]:
        """An index of where each sequence of bytes occurs that overlaps a secret or directly follows one."""
        text = bytes(self._text)
        places: dict[bytes, tuple[int, ...]] = {}
        for hit in self._hits:
            for place in range(max(hit.start - _COMPARED + 1, 0), hit.end + 1)[:_LONGEST_INDEXED]:
                if len(known := places.get(piece := text[place : place + _COMPARED], ())) < _PLACES_PER_PIECE:
                    places[piece] = (*known, place)
        return places


def _is_word(data: bytes) -> bool:
    """Whether a value looks like an ordinary word. Hiding such a word everywhere would show what the secret is."""
    return len(data) < 10 and data.isalpha() and data[1:].islower()


def _shared_length(first: bytes, second: bytes) -> int:
    differences = (place for place, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differences, min(len(first), len(second)))
