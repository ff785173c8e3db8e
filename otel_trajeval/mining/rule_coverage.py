"""What a profile matches in some traffic, and how far that traffic has drifted from what it was mined on."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from textwrap import wrap

from otel_trajeval.mining.admission import EXAMPLE_CHARACTERS
from otel_trajeval.mining.clusters import (
    Cluster,
    Corpus,
    NearestIndex,
    Tokens,
    as_tokens,
    cluster,
    sample_of,
    tokens_of,
)
from otel_trajeval.model import Status
from otel_trajeval.reports import Section
from otel_trajeval.signals import MinedOn, Profile
from otel_trajeval.util.text import one_line

MAX_REMEMBERED = 1000
_DIGITS = 4


def remember(corpus: Corpus, clusters: Sequence[Cluster]) -> MinedOn:
    """Record the largest clusters as hashes of their tokens. Outputs seen once predict the share of new kinds."""
    kept = clusters[:MAX_REMEMBERED]
    recurring = sum(found.support for found in kept if found.support > 1)
    return MinedOn(
        runs=corpus.runs,
        outputs=corpus.size,
        expected_unlike=round(1 - recurring / corpus.size, 3),
        clusters=tuple("".join(_hashed(found.tokens)) for found in kept),
    )


def unlike_share(corpus: Corpus, mined_on: MinedOn) -> float:
    """The share of the outputs that belong to no remembered cluster."""
    known = [
        as_tokens(hashes[start : start + _DIGITS] for start in range(0, len(hashes), _DIGITS))
        for hashes in mined_on.clusters
    ]
    index = NearestIndex(known)
    for tokens in known:
        index.add(tokens)
    outputs = corpus.outputs.items()
    return (
        sum(n for output, n in outputs if index.find(_hashed(tokens_of(sample_of(output.text)))) is None) / corpus.size
    )


def _hashed(tokens: Tokens) -> Tokens:
    """Hash each token. Mined profiles store the result, as docs/formats.md describes, so it must not change."""
    return as_tokens(f"{zlib.crc32(token.encode(errors='replace')):08x}"[:_DIGITS] for token in tokens)


MAX_UNMATCHED = 10


@dataclass(frozen=True, slots=True)
class RuleUse:
    id: str
    status: Status
    matches: int
    example: str | None


@dataclass(frozen=True, slots=True)
class Unmatched:
    support: int
    example: str


@dataclass(frozen=True, slots=True)
class Coverage:
    """The result of `trajeval rules check`. `--format json` prints it as it is."""

    runs: int
    outputs: int
    matched: int
    rules: tuple[RuleUse, ...]
    unmatched: tuple[Unmatched, ...]
    """The largest suspicious clusters that no rule matches."""
    unlike_share: float | None
    """None, as is `expected_unlike`, for a profile that was not mined."""
    expected_unlike: float | None


def coverage(corpus: Corpus, profile: Profile) -> Coverage:
    counts: Counter[str] = Counter()
    examples: dict[str, str] = {}
    rest = {}
    for output, count in corpus.outputs.items():
        matches = profile.match(output.text, output.type, output.name)
        for match in matches:
            counts[match.rule] += count
            examples.setdefault(match.rule, one_line(match.quote, EXAMPLE_CHARACTERS))
        if not matches:
            rest[output] = count
    uses = (RuleUse(rule.id, rule.status, counts[rule.id], examples.get(rule.id)) for rule in profile.rules)
    unmatched = [
        Unmatched(found.support, one_line(found.alarming_line, EXAMPLE_CHARACTERS))
        for found in cluster(Corpus(rest, corpus.runs))
        if found.alarming_line
    ]
    mined_on = profile.mined_on
    return Coverage(
        runs=corpus.runs,
        outputs=corpus.size,
        matched=corpus.size - sum(rest.values()),
        rules=tuple(sorted(uses, key=lambda use: -use.matches)),
        unmatched=tuple(unmatched[:MAX_UNMATCHED]),
        unlike_share=unlike_share(corpus, mined_on) if mined_on and mined_on.clusters else None,
        expected_unlike=mined_on.expected_unlike if mined_on else None,
    )


def coverage_sections(found: Coverage) -> Iterator[Section]:
    """Lay out the result of `trajeval rules check`."""
    idle = [use.id for use in found.rules if not use.matches]
    yield Section(
        f"Rules match {found.matched:,} of {found.outputs:,} outputs ({found.matched / found.outputs:.1%})",
        [_drift(found)],
        header=("Rule", "Status", ">Matches", "Example"),
        rows=[(use.id, use.status, f"{use.matches:,}", use.example or "") for use in found.rules if use.matches],
    )
    yield Section("Matching nothing", wrap(", ".join(idle), 100))
    yield Section(
        "Suspicious, and matched by no rule",
        header=(">Outputs", "Example"),
        rows=[(f"{each.support:,}", each.example) for each in found.unmatched],
    )


def _drift(found: Coverage) -> str:
    if found.unlike_share is None:
        return "This profile has no record of the traffic that it was mined on, so drift is unknown."
    return (
        f"{found.unlike_share:.1%} of the outputs are unlike those that it was mined on. "
        f"Fresh traffic of the same kind would give about {found.expected_unlike:.0%}; well above that, mine again."
    )
