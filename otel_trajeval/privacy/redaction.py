"""Replace secrets and personal data with placeholders that are numbered within a run.

Every string of a value is visited, except in a few named fields, so a field that is added later is redacted too.
"""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, cached_property, lru_cache, partial
from typing import Any, TypeVar

from otel_trajeval.model import (
    Record,
    Step,
    Trajectory,
    Usage,
    arguments_digest,
    content_fingerprint,
    field_of,
    replaced,
)
from otel_trajeval.privacy.nested_json import find_at_every_level, splice
from otel_trajeval.privacy.patterns import PATTERNS, Pattern, digits_of
from otel_trajeval.privacy.scanner import Hit, KnownSecrets, Originals, Scanner, separate
from otel_trajeval.settings import PrivacySettings
from otel_trajeval.util.json import dumps, fingerprint, parse_or_none
from otel_trajeval.util.text import ELLIPSIS, placeholder, placeholders_in, well_formed, without_numbers

T = TypeVar("T")
Change = Callable[[str], str]

_MAX_DEPTH = 100
_SMALLEST_SECRET, _LARGEST_SECRET = 100, 10**40
# Fields that hold any JSON value.
_CONTENT_FIELDS = frozenset({"expected", "actual"})
# Fields that hold our own vocabulary, or an id that has to match the trace.
_KEPT_FIELDS = frozenset(
    {"type", "status", "effect", "coverage", "category", "categories", "outcome", "source", "rule", "redactions"}
    | {"role", "confidence", "severity", "span_id", "trace_id", "root_span_id"}
)
# The types of fields that hold our own counts, times and flags.
_MEASURE_TYPES = (bool, int, int | None, float, float | None, Usage, Usage | None)
# Every call of `evaluate()` makes a redactor, and compiling its patterns would take a quarter of the call.
_scanner_for = lru_cache(maxsize=8)(Scanner)


class Redactor:
    """Redacts runs with the configured patterns. It keeps no state between runs, and threads may share it."""

    def __init__(self, settings: PrivacySettings) -> None:
        own = [Pattern(name, regex, spreads=True) for name, regex in settings.redact_patterns.items()]
        self._patterns = (*own, *(pattern for pattern in PATTERNS if pattern.kind in settings.redact))

    def redact(self, trajectory: Trajectory) -> "Redaction":
        """Find the secrets in a run, and replace them."""
        return Redaction(trajectory, self._scanner)

    def text(self, text: str, *, about: tuple[Step, ...] = ()) -> str:
        """Redact a message that is written apart from its run, and may quote the steps in `about`.

        Its placeholders have no number, as in `[email]`, because the run gives each number to a value of its own.
        """
        return Redaction(Trajectory("", about), self._scanner, numbered=False).apply(text)

    @cached_property
    def _scanner(self) -> Scanner:
        return _scanner_for(self._patterns)


class Redaction:
    """A redacted `trajectory`, and the means to redact whatever was derived from the original.

    It holds the true values, so it must not be stored or sent.
    """

    def __init__(self, trajectory: Trajectory, scanner: Scanner, *, numbered: bool = True) -> None:
        self._scanner = scanner
        self._is_numbered = numbered
        # A first pass learns every secret, since a password may be used before it is named.
        self._hits: dict[str, list[Hit]] = {}
        self._secrets: dict[bytes, Pattern] = {}
        as_read = map_strings(trajectory, self._learn)
        self._known = KnownSecrets(self._secrets)
        self._repeats: dict[str, list[Hit]] = {}
        self._scrubbed: dict[str, str] = {}
        if self._secrets:
            self.trajectory = self._redacted(trajectory)
        else:
            self.trajectory = replaced(as_read, redactions=trajectory.redactions or {})

    def apply(self, value: T) -> T:
        """Redact every string in a value, even where a quote cut a secret or lost the label that identified it."""
        return map_strings(value, partial(self._scrub_quote, self._originals))

    @cached_property
    def _numbering(self) -> "_Numbering":
        phones = (secret.decode(errors="replace") for secret, found in self._secrets.items() if found.kind == "phone")
        return _Numbering(texts=self._hits, phones=phones)

    @cached_property
    def _originals(self) -> Originals:
        return self._originals_of(self._hits if self._secrets else ())

    def _originals_of(self, texts: Iterable[str | None]) -> Originals:
        found = ((_utf8(text), hits) for text in texts if text and (hits := self._hits_in(text)))
        return Originals((data, separate(hits, data)) for data, hits in found)

    def _redacted(self, true: Trajectory) -> Trajectory:
        # These are numbered first, so that they read alike in all of an agent's runs and keep their fingerprints.
        map_strings(Trajectory("", system=true.system, tools=true.tools), self._scrub_original)
        redacted = map_strings(true, self._scrub_original)
        return dataclasses.replace(
            _with_distinct_ids(true, redacted),
            steps=tuple(map(self._with_safe_quotes, true.steps, redacted.steps)),
            earlier_steps=tuple(map(self._with_safe_quotes, true.earlier_steps, redacted.earlier_steps)),
            records=tuple(self._with_safe_digests(true, redacted)),
            redactions=dict(Counter(true.redactions) + self._numbering.counts()),
        )

    def _with_safe_quotes(self, true: Step, redacted: Step) -> Step:
        """Redact the quotes of a step's rule matches, which were cut from the true text, perhaps through a secret."""
        if not true.matches or (true.output, true.error) == (redacted.output, redacted.error):
            return redacted
        scrub = partial(self._scrub_quote, self._originals_of((true.output, true.error)))
        return dataclasses.replace(redacted, matches=map_strings(true.matches, scrub))

    def _with_safe_digests(self, true: Trajectory, redacted: Trajectory) -> Iterator[Record]:
        """Hide the digests of redacted arguments, from which a reader could find a secret by trying values."""
        steps = list(zip(true.earlier_steps + true.steps, redacted.earlier_steps + redacted.steps, strict=True))
        tools = {new.name for old, new in steps if new.type == "tool" and new.input != old.input}
        shown = (new.input for old, new in steps if new.name in tools and new.input == old.input)
        harmless = {"", *(arguments_digest(parse_or_none(arguments)) for arguments in shown)}
        for record in redacted.records:
            digest = field_of(record, "arguments_digest")
            if field_of(record, "tool") in tools and digest not in harmless:
                hidden = {f"{record.name}.arguments_digest": self._numbering.placeholder("digest", digest)}
                yield dataclasses.replace(record, attributes={**record.attributes, **hidden})
            else:
                yield record

    def _learn(self, text: str) -> str:
        """Record the secrets in a text, and return the text unchanged."""
        if text not in self._hits:
            data = _utf8(text)
            self._hits[text] = find_at_every_level(data, self._scanner.scan)
            for hit in self._hits[text]:
                self._secrets.setdefault(data[hit.start : hit.end], hit.pattern)
                if hit.whole:
                    self._secrets.setdefault(hit.whole, hit.pattern)
        return text

    def _hits_in(self, text: str) -> list[Hit]:
        """Return the secrets in a text of the run, with those that are named only in another."""
        if text not in self._repeats:
            self._repeats[text] = find_at_every_level(_utf8(text), self._known.repeats)
        return [*self._hits[text], *self._repeats[text]]

    def _scrub_original(self, text: str) -> str:
        if text not in self._scrubbed:
            self._scrubbed[text] = self._replace(text, _utf8(text), self._hits_in(text))
        return self._scrubbed[text]

    def _scrub_quote(self, originals: Originals, text: str) -> str:
        data, known = _utf8(text), self._known
        hits = find_at_every_level(data, lambda level: [*self._scanner.scan(level), *known.repeats(level)])
        return self._replace(text, data, [*originals.quoted(data), *hits, *known.cited(data), *known.fragments(data)])

    def _replace(self, text: str, data: bytes, hits: list[Hit]) -> str:
        if not hits:
            return text
        return splice(data, [(hit.start, hit.end, self._placeholder(hit, data)) for hit in separate(hits, data)])

    def _placeholder(self, hit: Hit, data: bytes) -> str:
        secret = hit.whole or data[hit.start : hit.end]
        # One value has one placeholder, whichever pattern met it here.
        kind = (self._known.pattern_of(secret) or hit.pattern).kind
        return self._numbering.placeholder(kind, secret.decode(errors="replace")) if self._is_numbered else f"[{kind}]"


def _with_distinct_ids(true: Trajectory, redacted: Trajectory) -> Trajectory:
    """Add a suffix to each id that held a secret, because placeholders repeat from run to run.

    A run's suffix is made from the redacted run. A case's is made from the task alone, so that the case still pairs
    with its run in another version.
    """
    run_id, case_id = redacted.id, redacted.case_id
    if run_id != true.id:
        run_id = f"{without_numbers(run_id)}-{fingerprint([content_fingerprint(redacted), redacted.start_ns])}"
    if case_id and case_id != true.case_id:
        case_id = f"{without_numbers(case_id)}-{fingerprint(without_numbers(redacted.task))}"
    return dataclasses.replace(redacted, id=run_id, case_id=case_id)


def _utf8(text: str) -> bytes:
    return well_formed(text).encode()


class _Numbering:
    """Numbers the values of each kind in the order in which they are met, so a number says nothing of its value."""

    def __init__(self, texts: Iterable[str], phones: Iterable[str]) -> None:
        """Placeholders that are in `texts` already stand for other values, so their numbers are skipped."""
        self._taken = {found for text in texts for found in placeholders_in(text)}
        self._last: Counter[str] = Counter()
        self._given: dict[tuple[str, str], str] = {}
        self._with_country_code: defaultdict[str, set[str]] = defaultdict(set)
        for phone in (_phone_spelling(phone) for phone in phones if phone.startswith("+")):
            for code_length in range(4):
                self._with_country_code[phone[1 + code_length :]].add(phone)

    def placeholder(self, kind: str, value: str) -> str:
        key = kind, self._one_spelling(kind, value)
        while key not in self._given:
            self._last[kind] += 1
            if (candidate := placeholder(kind, self._last[kind])) not in self._taken:
                self._given[key] = candidate
        return self._given[key]

    def counts(self) -> Counter[str]:
        return Counter(kind for kind, _ in self._given)

    def _one_spelling(self, kind: str, value: str) -> str:
        """Normalise a value, so that different spellings of it get the same number."""
        if kind == "card":
            return digits_of(value) or value
        if kind == "phone":
            # A number without a country code is the one with a code that ends in it, if the run has just one such.
            phone = _phone_spelling(value)
            longer = self._with_country_code.get(phone, ())
            return next(iter(longer)) if len(longer) == 1 else phone or value
        return value.lower().replace("%40", "@") if kind == "email" else value


def _phone_spelling(phone: str) -> str:
    """Reduce a phone number to its digits, without the 0 or the North American 1 that a national call starts with."""
    digits = digits_of(phone.replace("(0)", ""))
    return f"+{digits}" if phone.startswith("+") else re.sub(r"^0+|^1(?=\d{10}$)", "", digits)


def map_strings(value: T, change: Change) -> T:
    """Return a copy of a value with `change` applied to every string, and to every integer that could be a secret."""
    result: T = _map(value, change, 0)
    return result


def _map(value: Any, change: Change, depth: int, *, is_ours: bool = False) -> Any:
    """Map one value. `is_ours` says that its numbers are our own times, counts or step ids, and not the run's."""
    if isinstance(value, str):
        return change(value) if value else value
    if isinstance(value, int):
        is_kept = is_ours or not _SMALLEST_SECRET <= value < _LARGEST_SECRET
        return value if is_kept or (text := change(str(value))) == str(value) else text
    if depth > _MAX_DEPTH:
        return ELLIPSIS
    if isinstance(value, (tuple, list)):
        items = [_map(item, change, depth + 1, is_ours=is_ours) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if hasattr(type(value), "__dataclass_fields__"):
        return _map_fields(value, change, depth + 1)
    if isinstance(value, (dict, Mapping)):
        return {_map(key, change, depth): _map_entry(key, item, change, depth + 1) for key, item in value.items()}
    return change(value.decode(errors="replace")) if isinstance(value, bytes) else value


def _map_fields(value: Any, change: Change, depth: int) -> Any:
    kind: type = type(value)
    changed = {}
    for name in _redacted_fields(kind):
        if old := getattr(value, name):
            new = change(old) if type(old) is str else _map(old, change, depth, is_ours=name not in _CONTENT_FIELDS)
            if new is not old and new != old:
                changed[name] = new
    return dataclasses.replace(value, **changed) if changed else value


@cache
def _redacted_fields(kind: type) -> tuple[str, ...]:
    """Name the fields of a dataclass that may hold a secret."""
    fields = dataclasses.fields(kind)
    return tuple(field.name for field in fields if field.name not in _KEPT_FIELDS and field.type not in _MEASURE_TYPES)


def _map_entry(key: Any, value: Any, change: Change, depth: int) -> Any:
    """Map a value together with its key, because a key such as `password` may be all that marks it as a secret."""
    if isinstance(key, str) and isinstance(value, (str, int)) and not isinstance(value, bool):
        written = dumps({key: value})
        changed = change(written)
        entry = {key: value} if changed == written else parse_or_none(changed)
        if isinstance(entry, dict) and not (isinstance(value, str) and parse_or_none(value)):
            return next(iter(entry.values()))
    return _map(value, change, depth)
