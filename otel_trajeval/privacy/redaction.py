"""Replaces secrets and personal data with placeholders that are the same for equal values."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import TypeVar

from otel_trajeval.disk.cipher import derive_key
from otel_trajeval.model import Step, Trajectory
from otel_trajeval.privacy.known import KnownSecrets
from otel_trajeval.privacy.patterns import PATTERNS, Pattern, digits_of
from otel_trajeval.privacy.scanner import Hit, Scanner, separate
from otel_trajeval.privacy.splice import splice
from otel_trajeval.privacy.strings import map_strings
from otel_trajeval.settings.privacy import PrivacySettings
from otel_trajeval.text.jsontext import parse_or_none
from otel_trajeval.text.placeholders import placeholder
from otel_trajeval.text.safe import well_formed

T = TypeVar("T")


class Redactor:
    """Holds no state between runs, and can be shared by threads."""

    def __init__(self, settings: PrivacySettings) -> None:
        own = [Pattern(name, regex, spreads=True) for name, regex in settings.redact_patterns.items()]
        self._patterns = own + [pattern for pattern in PATTERNS if pattern.kind in settings.redact]
        key = settings.revealed_key()
        self._key = derive_key(key, "placeholders") if key else b""

    def redact(self, trajectory: Trajectory) -> "Redaction":
        return Redaction(trajectory, self)

    def text(self, text: str) -> str:
        return Redaction(Trajectory(""), self).apply(text)

    @cached_property
    def scanner(self) -> Scanner:
        return Scanner(self._patterns)

    def placeholder(self, kind: str, value: str) -> str:
        digest = hashlib.blake2b(_one_spelling(kind, value).encode(), key=self._key)
        return placeholder(kind, digest.hexdigest())


class Redaction:
    """A redacted trajectory, and the means to scrub whatever was derived from the true one. It holds true values."""

    def __init__(self, trajectory: Trajectory, redactor: Redactor) -> None:
        self._redactor = redactor
        self._placeholders: dict[str, str] = {}
        # A first pass learns every secret, since a password may be used before it is named.
        self._hits: dict[str, list[Hit]] = {}
        self._secrets: dict[bytes, Pattern] = {}
        as_read = map_strings(trajectory, self._learn)
        self._known = KnownSecrets(self._secrets)
        self._scrubbed: dict[str, str] = {}
        if trajectory.redactions is not None:
            self.trajectory = trajectory
        elif self._secrets:
            self.trajectory = self._redacted(trajectory)
        else:
            self.trajectory = dataclasses.replace(as_read, redactions={})

    def apply(self, value: T) -> T:
        """Scrub every string in a value, also where a quote cut a secret or lost the words that gave it away."""
        return map_strings(value, self._scrub_quote)

    def _redacted(self, true: Trajectory) -> Trajectory:
        redacted = map_strings(true, self._scrub_original)
        return dataclasses.replace(
            redacted,
            steps=tuple(map(self._with_safe_quotes, true.steps, redacted.steps)),
            earlier_steps=tuple(map(self._with_safe_quotes, true.earlier_steps, redacted.earlier_steps)),
            redactions=dict(Counter(self._placeholders.values())),
        )

    def _with_safe_quotes(self, true: Step, redacted: Step) -> Step:
        """A rule's quote was cut from the true text, perhaps through a secret."""
        if not true.matches or (true.output, true.error) == (redacted.output, redacted.error):
            return redacted
        return dataclasses.replace(redacted, matches=self.apply(true.matches))

    def _learn(self, text: str) -> str:
        if text not in self._hits:
            data = _utf8(text)
            self._hits[text] = self._redactor.scanner.scan(data)
            for hit in self._hits[text]:
                secret = data[hit.start : hit.end]
                self._secrets.setdefault(secret, hit.pattern)
                self._secrets.setdefault(_unescaped(secret), hit.pattern)
        return text

    def _scrub_original(self, text: str) -> str:
        if text not in self._scrubbed:
            data = _utf8(text)
            self._scrubbed[text] = self._replace(text, data, [*self._hits[text], *self._known.repeats(data)])
        return self._scrubbed[text]

    def _scrub_quote(self, text: str) -> str:
        data = _utf8(text)
        known = self._known
        hits = [*self._redactor.scanner.scan(data), *known.repeats(data), *known.cited(data), *known.fragments(data)]
        return self._replace(text, data, hits)

    def _replace(self, text: str, data: bytes, hits: list[Hit]) -> str:
        if not hits:
            return text
        return splice(data, list(self._replacements(data, hits)))

    def _replacements(self, data: bytes, hits: list[Hit]) -> Iterator[tuple[int, int, str]]:
        for hit in separate(hits, data):
            secret = hit.whole or data[hit.start : hit.end]
            # One value has one placeholder, whichever pattern met it here.
            kind = (self._known.pattern_of(secret) or hit.pattern).kind
            stand_in = self._redactor.placeholder(kind, secret.decode(errors="replace"))
            self._placeholders[stand_in] = kind
            yield hit.start, hit.end, stand_in


def _one_spelling(kind: str, value: str) -> str:
    if kind == "card":
        return digits_of(value)
    if kind == "phone":
        # The same number is written with its country code and without.
        return digits_of(value)[-10:]
    return value.lower().replace("%40", "@") if kind == "email" else value


def _unescaped(secret: bytes) -> bytes:
    """A secret that was found in JSON text, as it is spelt anywhere else."""
    parsed = parse_or_none(f'["{secret.decode(errors="replace")}"]') if b"\\" in secret else None
    return _utf8(parsed[0]) if parsed else secret


def _utf8(text: str) -> bytes:
    return well_formed(text).encode()
