"""Which verdicts a report speaks of, and how many runs each stands for."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from otel_trajeval.model import Verdict
from otel_trajeval.store.reading import Entry, RunKey


@dataclass(frozen=True, slots=True)
class Filter:
    since_ns: int | None = None
    until_ns: int | None = None
    service: str | None = None
    agent: str | None = None
    version: str | None = None
    judge: str | None = None
    """A judge's name, or an `evaluation` fingerprint."""
    other_than: str | None = None
    """A judge to leave out, named in the same way."""
    category: str | None = None

    def admits(self, entry: Entry) -> bool:
        """All but the category, which is known only once the run's verdict has been chosen."""
        verdict = entry.verdict
        time_ns = verdict.start_ns or entry.stored_ns
        judged_by = verdict.judge.name, verdict.fingerprints.get("evaluation")
        return (
            (self.since_ns is None or time_ns >= self.since_ns)
            and (self.until_ns is None or time_ns < self.until_ns)
            and self.service in (None, verdict.service)
            and self.agent in (None, verdict.agent)
            and self.version in (None, verdict.version)
            and (self.judge is None or self.judge in judged_by)
            and (self.other_than is None or self.other_than not in judged_by)
        )


class Run(NamedTuple):
    verdict: Verdict
    weight: float
    """How many runs it stands for in a rate. 0 if it was not evaluated, or if a sample speaks for it."""
    entry: Entry

    @property
    def failed(self) -> bool:
        return self.verdict.outcome == "fail"


def select(entries: Iterable[Entry], wanted: Filter) -> list[Run]:
    """Each run once, with the newest of its verdicts that the filter admits."""
    newest: dict[RunKey, Entry] = {}
    for entry in filter(wanted.admits, entries):
        if _supersedes(entry, newest.get(key := entry.key)):
            newest[key] = entry
    runs = _weighed(list(newest.values()))
    return [run for run in runs if wanted.category is None or _has_category(run.verdict, wanted.category)]


def root_category(verdict: Verdict) -> str | None:
    if verdict.failure_steps:
        return verdict.failure_steps[0].category
    if verdict.violations:
        return "policy_violation"
    return "inconclusive" if verdict.outcome == "fail" else None


def is_sampled(runs: Iterable[Run]) -> bool:
    return any(run.weight != 1 and run.verdict.outcome != "not_evaluated" for run in runs)


def _has_category(verdict: Verdict, category: str) -> bool:
    return bool(verdict.violations) if category == "policy_violation" else root_category(verdict) == category


def _supersedes(entry: Entry, held: Entry | None) -> bool:
    if held is None:
        return True
    evaluations = {found.verdict.fingerprints.get("evaluation") for found in (entry, held)}
    if len(evaluations) == 1 and (entry.row is None) != (held.row is None):
        # One verdict, both stored and printed. The stored copy has the trajectory.
        return held.row is None
    return entry.stored_ns >= held.stored_ns


def _weighed(entries: list[Entry]) -> list[Run]:
    """Among runs that had the same chance of being judged, those that were judged stand for all.

    The weight is the inverse of the share actually drawn, which is the sample rate without the luck of the draw.
    """
    strata = [_stratum(entry.verdict) for entry in entries]
    sizes = Counter(strata)
    judged = Counter(
        stratum for stratum, entry in zip(strata, entries, strict=True) if entry.verdict.judge.status == "ok"
    )
    runs = []
    for stratum, entry in zip(strata, entries, strict=True):
        weight = float(entry.verdict.outcome != "not_evaluated")
        if stratum and judged[stratum]:
            weight = sizes[stratum] / judged[stratum] if entry.verdict.judge.status == "ok" else 0.0
        runs.append(Run(entry.verdict, weight, entry))
    return runs


def _stratum(verdict: Verdict) -> tuple[object, ...] | None:
    """None for a run that speaks for itself. A violation fails a run whether or not it was drawn."""
    if verdict.judge.sample_rate >= 1 or verdict.violations or verdict.outcome == "not_evaluated":
        return None
    return verdict.judge.sample_rate, verdict.judge.name, verdict.service, verdict.version
