"""The page's figures. They are those of `report`, `issues list` and `calibrate`, from the same functions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

from otel_trajeval.issues import Issue, Issues, StoreSnapshot, run_time_ns, version_key
from otel_trajeval.reports import proportion, summarise
from otel_trajeval.reports.calibration import calibrate
from otel_trajeval.reports.summary import FailurePattern, failures, measurements
from otel_trajeval.store import Entry, Filter, Label, WeightedVerdict, select
from otel_trajeval.store.selection import categories_of

_MAX_PERIODS = 36
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
_PERIOD_SECONDS = (
    *(1, 5, 15, _MINUTE, 5 * _MINUTE, 15 * _MINUTE, _HOUR, 3 * _HOUR, 6 * _HOUR, 12 * _HOUR),
    *(days * _DAY for days in (1, 2, 7, 28, 91, 364, 3640)),
)


def overview(issues: Issues, snapshot: StoreSnapshot, wanted: Filter) -> dict[str, Any]:
    """Sum up the runs that a filter admits. `issues` are the snapshot's under that filter."""
    summary = summarise(issues, brief=True)
    patterns = {pattern.id: pattern for pattern in summary.patterns}
    # Agreement is with what the judge said, and not with what a label made of it.
    judged = select(entries_labelled(snapshot.entries, snapshot.labels.values()), wanted)
    agreement = calibrate(judged, [label for run in judged if (label := snapshot.labels.get(run.entry.key))])
    return {
        "summary": _without(summary, "patterns", *measurements(())),
        "issues": [describe_issue(issue, patterns.get(issue.id)) for issue in issues],
        "chart": _chart(issues.runs),
        "review": {
            "waiting": sum(1 for run in issues.runs if run.verdict.review_reasons and not run.label),
            "labelled": sum(1 for run in issues.runs if run.label),
            "agreement": _without(agreement, "disagreements"),
        },
    }


def statistics(issues: Issues) -> dict[str, Any]:
    """The figures that only their own screen shows, and that the others need not wait for."""
    return measurements(issues.runs) | {"versions": _versions(issues.runs)}


def entries_labelled(entries: Iterable[Entry], labels: Iterable[Label]) -> list[Entry]:
    """The verdicts that the labels may speak of, which in a large store are few."""
    names = {label.trajectory_id for label in labels}
    return [entry for entry in entries if entry.verdict.trajectory_id in names] if names else []


def choices(issues: Issues, snapshot: StoreSnapshot | None = None) -> dict[str, list[str]]:
    """The values that each filter can take. A snapshot adds the judges whose verdicts a later one has replaced."""
    verdicts = [run.verdict for run in issues.runs]
    judged = [entry.verdict for entry in snapshot.entries] if snapshot else verdicts
    found: dict[str, set[Any]] = {
        "service": {verdict.service for verdict in verdicts},
        "agent": {verdict.agent for verdict in verdicts},
        "version": {verdict.version for verdict in verdicts},
        "category": set().union(*(categories_of(run) for run in issues.runs if run.failed or run.verdict.violations)),
        "judge": {verdict.judge.name for verdict in judged},
    }
    return {
        name: sorted(sorted(filter(None, values)), key=version_key if name == "version" else str.casefold)
        for name, values in found.items()
    }


def describe_issue(issue: Issue, pattern: FailurePattern | None) -> dict[str, Any]:
    """Describe an issue. One with no run under the filter has no pattern."""
    record, latest = issue.record, max(issue.runs, key=run_time_ns, default=None)
    return {
        **{name: getattr(issue, name) for name in ("id", "title", "state", "severity", "fix")},
        **{name: getattr(record, name) for name in ("service", "agent", "rule", "tool", "resolved_version")},
        "runs": len(issue.runs),
        "regressions": len(issue.regressions),
        "reason": record.wording.reason or None,
        "cause": issue.diagnosis(latest).explanation if latest else "",
        "last_ms": latest.verdict.start_ns // 10**6 if latest and latest.verdict.start_ns else None,
        "category": pattern and pattern.category,
        "rate": pattern.rate if pattern else 0.0,
        "trend": pattern and pattern.trend,
        "by_period": pattern.by_period if pattern else (),
    }


def _chart(runs: Sequence[WeightedVerdict]) -> dict[str, Any]:
    """Count outcomes in periods of a round length, and count the runs that have no time to be drawn at."""
    timed = [(start_ns // 10**9, run.verdict.outcome) for run in runs if (start_ns := run.verdict.start_ns)]
    periods = []
    if timed:
        first, last = min(timed, key=itemgetter(0))[0], max(timed, key=itemgetter(0))[0]
        length = next(seconds for seconds in _PERIOD_SECONDS if (last - first) // seconds < _MAX_PERIODS)
        counts = Counter([(second - second % length, outcome) for second, outcome in timed])
        for start in range(first - first % length, last + 1, length):
            periods.append(
                {
                    "since": _iso(start),
                    "until": _iso(start + length),
                    "start_ms": start * 1000,
                    "end_ms": (start + length) * 1000,
                    "fail": counts[start, "fail"],
                    "not_evaluated": counts[start, "not_evaluated"],
                    "ok": counts[start, "pass"] + counts[start, "no_findings"],
                }
            )
    return {"periods": periods, "untimed": len(runs) - len(timed)}


def _versions(runs: Sequence[WeightedVerdict]) -> list[dict[str, Any]]:
    by_version = defaultdict(list)
    for run in runs:
        if run.verdict.version:
            by_version[run.verdict.version].append(run)
    return [
        {
            "version": version,
            "runs": len(own := by_version[version]),
            "fail": sum(run.failed for run in own),
            "failure_rate": proportion(failures(own)),
        }
        for version in sorted(sorted(by_version), key=version_key)
    ]


def _iso(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _without(value: Any, *left_out: str) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.name not in left_out}
