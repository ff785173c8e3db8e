"""What a profile matches in some traffic, and what it may be missing."""

from collections import Counter
from dataclasses import dataclass

from otel_trajeval.mining.clusters import cluster
from otel_trajeval.mining.corpus import Corpus
from otel_trajeval.mining.drift import unlike_share
from otel_trajeval.mining.trial import EXAMPLE_CHARACTERS
from otel_trajeval.model import Status
from otel_trajeval.signals.profile import Profile
from otel_trajeval.text.safe import one_line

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
