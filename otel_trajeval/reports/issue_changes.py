"""Which issues are new in a candidate, gone from it, or back after they were resolved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from otel_trajeval.issues import Decisions, Issue, Issues, find_issues
from otel_trajeval.reports.gate import Pairing
from otel_trajeval.reports.summary import shared_by_all
from otel_trajeval.store import WeightedVerdict
from otel_trajeval.store.selection import is_offline

IssueChange = Literal["new", "gone", "back"]


@dataclass(frozen=True, slots=True)
class PatternChange:
    """How often each side had one issue."""

    id: str
    name: str
    change: IssueChange | None
    """None if both sides have it, or if the side without it could not have shown it."""
    evidence: str | None
    explanation: str
    base: int
    candidate: int
    difference: float
    """The change in its share of the evaluated runs."""


def issue_changes(pairing: Pairing, decisions: Decisions) -> tuple[tuple[PatternChange, ...], list[str]]:
    """Return the issues of both sides, the greatest rise first, and warnings about what could not be told."""
    base, candidate = find_issues(pairing.base, decisions), find_issues(pairing.candidate, decisions)
    totals = [sum(run.weight for run in side.runs) or 1.0 for side in (base, candidate)]
    changes = []
    for issue in find_issues([*pairing.base, *pairing.candidate], decisions):
        if issue.runs:
            before, after = (side.by_id[issue.id].runs if issue.id in side.by_id else () for side in (base, candidate))
            changes.append(
                PatternChange(
                    id=issue.id,
                    name=issue.title,
                    change=_change(issue, before, after, base, candidate),
                    evidence=shared_by_all(issue, "evidence"),
                    explanation=shared_by_all(issue, "explanation") or issue.title,
                    base=len(before),
                    candidate=len(after),
                    difference=_weight(after) / totals[1] - _weight(before) / totals[0],
                )
            )
    changes.sort(key=lambda found: -found.difference)
    return tuple(changes), list(_warnings(changes, base, candidate))


def _weight(runs: Sequence[WeightedVerdict]) -> float:
    return sum(run.weight for run in runs)


def _change(
    issue: Issue, before: Sequence[WeightedVerdict], after: Sequence[WeightedVerdict], base: Issues, candidate: Issues
) -> IssueChange | None:
    if not after:
        return "gone" if _would_show(issue, candidate) else None
    if issue.record.state == "resolved" and (not before or candidate.by_id[issue.id].regressions):
        return "back"
    # The gate counts a violation as new even if the base was not checked for it.
    return "new" if not before and (issue.record.source == "policy" or _would_show(issue, base)) else None


def _would_show(issue: Issue, side: Issues) -> bool:
    """Whether the side was examined in the way that finds this issue, so that its absence means something."""
    verdicts = [run.verdict for run in side.runs if run.weight]
    if any(gap.rule in issue.rules for run in side.runs for gap in run.verdict.unchecked):
        return False
    if issue.record.source == "offline":
        # Where a model answers, its findings take the place of the detectors'.
        return any(map(is_offline, verdicts))
    if issue.record.source == "judge":
        return not side.ungrouped and any(not is_offline(each) and each.judge.status == "ok" for each in verdicts)
    return any(each.policy_rules is None or issue.record.rule in each.policy_rules for each in verdicts)


def _warnings(changes: Sequence[PatternChange], base: Issues, candidate: Issues) -> Iterator[str]:
    if base.ungrouped or candidate.ungrouped:
        yield (
            f"Ungrouped failures, {len(base.ungrouped):,} in the base and {len(candidate.ungrouped):,} in the "
            "candidate, may hold more issues. Run `trajeval issues group`."
        )
    records = base.decisions.records
    named_by_model = {found.change for found in changes if found.id in records and records[found.id].source == "judge"}
    sources = [{run.entry.source for run in side.runs} for side in (base, candidate)]
    if {"new", "gone"} <= named_by_model and sources[0] != sources[1]:
        yield (
            "A model's issues in two stores match by their first title, so a new one may be a gone one in other "
            "words. To be sure, keep both versions in one store."
        )
