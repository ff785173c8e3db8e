"""Finds a run's secrets again where no pattern would: repeated without their label, or cut by a quote."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property

from otel_trajeval.privacy.patterns import Pattern
from otel_trajeval.privacy.scanner import Hit
from otel_trajeval.text.safe import ELLIPSIS

_SHORTEST = 6
"""A shorter value or fragment is more likely to be something else."""
_LONG_FRAGMENT = 12
_LONGEST_REPEATED = 512
_LONGEST_INDEXED = 8192
_PLACES_PER_PIECE = 16
_WORD_START = re.compile(rb"(?:(?<![0-9A-Za-z])|(?<=\\[nrt]))[!-~\x80-\xff]")
_VALUE = re.compile(rb"""["'](?=([^"'\n]{1,64})["'](?!:))|(?<![\w.-])(\d{3,8})\b""")
_CUT_MARKS = (ELLIPSIS.encode(), b"...")


class KnownSecrets:
    def __init__(self, secrets: Mapping[bytes, Pattern]) -> None:
        self._secrets = secrets
        self._lengths: dict[bytes, set[int]] = {}
        self._slight: dict[bytes, Pattern] = {}
        """Secrets too short or too ordinary to be hidden wherever they occur."""
        for secret, pattern in secrets.items():
            if pattern.spreads and _SHORTEST <= len(secret) <= _LONGEST_REPEATED and not _is_word(secret):
                self._lengths.setdefault(secret[:_SHORTEST], set()).add(len(secret))
            elif pattern.kind == "password" or pattern.spreads:
                self._slight[secret] = pattern

    def pattern_of(self, secret: bytes) -> Pattern | None:
        return self._secrets.get(secret)

    def repeats(self, data: bytes) -> Iterator[Hit]:
        """The values that were named as secrets somewhere in the run, as whole words."""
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
        """The short secrets, where an explanation gives one as a value: alone, in quotes or as a number."""
        if pattern := self._slight.get(data):
            yield Hit(0, len(data), pattern)
        for match in _VALUE.finditer(data) if self._slight else ():
            start, end = match.span(match.lastindex or 0)
            if pattern := self._slight.get(data[start:end]):
                yield Hit(start, end, pattern)

    def fragments(self, data: bytes) -> Iterator[Hit]:
        """Parts of secrets: any long one, and a short one that stands where the text was cut."""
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
        """Where each run of six bytes occurs in the secrets."""
        pieces: dict[bytes, list[tuple[bytes, int]]] = {}
        for secret in self._secrets:
            for offset in range(min(len(secret), _LONGEST_INDEXED) - _SHORTEST + 1):
                places = pieces.setdefault(secret[offset : offset + _SHORTEST], [])
                if len(places) < _PLACES_PER_PIECE:
                    places.append((secret, offset))
        return pieces


def _shared_length(first: bytes, second: bytes) -> int:
    differences = (place for place, (left, right) in enumerate(zip(first, second, strict=False)) if left != right)
    return next(differences, min(len(first), len(second)))


def _is_word(data: bytes) -> bool:
    """Hiding an ordinary word everywhere would tell the reader what the secret is."""
    return len(data) < 10 and data.isalpha() and data[1:].islower()
