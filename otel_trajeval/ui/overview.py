"""The page's figures. They are those of `report`, `issues list` and `calibrate`, from the same functions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import UTC, datetime
from itertools import compress
from typing import Any

from otel_trajeval.issues import Issue, Issues, StoreSnapshot, run_time_ns, version_key
from otel_trajeval.reports import columns, proportion, summarise
from otel_trajeval.reports.calibration import calibrate
from otel_trajeval.reports.summary import FailurePattern, measurements, weights_of
from otel_trajeval.store import Entry, Filter, Label, WeightedVerdict, select
from otel_trajeval.store.selection import categories_of
from otel_trajeval.util.table import attribute, column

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
    labels, reasons = attribute(issues.runs, "label"), attribute(issues.runs, "verdict.review_reasons")
    return {
        "summary": _without(summary, "patterns", *measurements(())),
        "issues": [describe_issue(issue, patterns.get(issue.id)) for issue in issues],
        "chart": _chart(issues.runs),
        "review": {
            "waiting": list(compress(labels, reasons)).count(None),
            "labelled": sum(map(bool, labels)),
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
        "category": set().union(*column(issues.runs, categories_of)),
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
    starts = attribute(runs, "verdict.start_ns")
    timed = list(filter(None, starts))
    periods = []
    if timed:
        first, last = min(timed) // 10**9, max(timed) // 10**9
        length = next(seconds for seconds in _PERIOD_SECONDS if (last - first) // seconds < _MAX_PERIODS)
        length_ns, outcomes = length * 10**9, compress(attribute(runs, "verdict.outcome"), starts)
        counts = Counter(zip([start_ns // length_ns for start_ns in timed], outcomes, strict=True))
        for period in range(first // length, last // length + 1):
            start = period * length
            periods.append(
                {
                    "since": _iso(start),
                    "until": _iso(start + length),
                    "start_ms": start * 1000,
                    "end_ms": (start + length) * 1000,
                    "fail": counts[period, "fail"],
                    "not_evaluated": counts[period, "not_evaluated"],
                    "ok": counts[period, "pass"] + counts[period, "no_findings"],
                }
            )
    return {"periods": periods, "untimed": len(runs) - len(timed)}


def _versions(runs: Sequence[WeightedVerdict]) -> list[dict[str, Any]]:
    by_version = defaultdict(list)
    for place, version in enumerate(column(runs, columns.version)):
        by_version[version].append(place)
    failures, weights = attribute(runs, "failed"), weights_of(runs)
    figures = []
    for version in sorted(sorted(filter(None, by_version)), key=version_key):
        failed = [failures[place] for place in by_version[version]]
        rate = proportion(failed, [weights[place] for place in by_version[version]])
        figures.append({"version": version, "runs": len(failed), "fail": sum(failed), "failure_rate": rate})
    return figures


def _iso(second: int) -> str:
    return datetime.fromtimestamp(second, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _without(value: Any, *left_out: str) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in fields(value) if field.name not in left_out}
