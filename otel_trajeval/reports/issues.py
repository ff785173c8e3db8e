"""Issues laid out for the terminal: their list, one of them, and the failures that are in none."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Any

from otel_trajeval.issues import Diagnosis, Issue, Issues, root_diagnosis, run_time_ns
from otel_trajeval.reports.layout import OFFLINE_NOTE, Section, moment
from otel_trajeval.store import WeightedVerdict
from otel_trajeval.store.selection import is_offline
from otel_trajeval.util.table import column
from otel_trajeval.util.text import counted, one_line

_SHOWN = 10
GROUP_HINT = (
    "Each has only its own explanation until `trajeval issues group STORE --judge SPEC` sorts it into an issue."
)


def newest(runs: Sequence[WeightedVerdict], count: int) -> list[WeightedVerdict]:
    times = column(runs, run_time_ns)
    return [runs[place] for place in heapq.nlargest(count, range(len(runs)), key=times.__getitem__)]


def list_sections(issues: Issues) -> Iterator[Section]:
    several = len({_agent(issue) for issue in issues}) > 1
    yield Section(
        counted(len(issues.by_id), "issue"),
        [_scope(issues)],
        header=("Id", "State", "Severity", ">Runs", "Issue"),
        rows=[
            (issue.id, issue.state, issue.severity, f"{len(issue.runs):,}", [issue.title, _agent(issue) * several])
            for issue in issues
        ],
    )
    if issues.ungrouped:
        rows = [_run_row(run, root_diagnosis(run)) for run in newest(issues.ungrouped, _SHOWN)]
        yield Section(counted(len(issues.ungrouped), "ungrouped failure"), [GROUP_HINT], ("Run", "Cause"), rows)


def issue_sections(issue: Issue) -> Iterator[Section]:
    yield Section(issue.title, list(_facts(issue)))
    shown = newest(issue.regressions or issue.runs, _SHOWN)
    title = f"The latest {len(shown)} of its runs" if len(shown) < len(issue.runs) else "Its runs"
    yield Section(title, header=("Run", "Cause"), rows=[_run_row(run, issue.diagnosis(run)) for run in shown])


def issue_details(issue: Issue) -> dict[str, Any]:
    """Return an issue as `trajeval issues show --format json` prints it."""
    record = issue.record
    return issue.to_dict() | {
        "service": record.service,
        "agent": record.agent,
        "rules": sorted(issue.rules),
        "resolved_ns": record.resolved_ns,
        "resolved_version": record.resolved_version,
        "regressed_run_ids": [run.verdict.trajectory_id for run in issue.regressions],
        "reason": record.wording.reason or None,
        "examples": [
            {"trajectory_id": run.verdict.trajectory_id, **issue.diagnosis(run)._asdict()}
            for run in newest(issue.runs, _SHOWN)
        ],
    }


def _scope(issues: Issues) -> str:
    """Say what the list rests on, since an empty one proves little of runs that were not evaluated or had no model."""
    verdicts = [run.verdict for run in issues.runs]
    unseen = sum(verdict.outcome == "not_evaluated" for verdict in verdicts)
    counts = f"Of {counted(len(verdicts), 'run')}, {sum(run.failed for run in issues.runs):,} failed"
    note = f" {OFFLINE_NOTE}" if any(map(is_offline, verdicts)) else ""
    return f"{counts}{f' and {unseen:,} could not be evaluated' if unseen else ''}.{note}"


def _facts(issue: Issue) -> Iterator[str]:
    record = issue.record
    yield f"{issue.id}: {issue.state}, {issue.severity} severity, {counted(len(issue.runs), 'run')}"
    if agent := _agent(issue):
        yield f"Agent: {agent}"
    if record.resolved_ns:
        version = f", as of version {record.resolved_version}" if record.resolved_version else ""
        back = f" It came back in {counted(len(issue.regressions), 'run')}." if issue.regressions else ""
        yield f"Resolved at {moment(record.resolved_ns)} UTC{version}.{back}"
    if record.wording.reason:
        yield f"Ignored because: {record.wording.reason}"
    if issue.fix:
        yield f"Fix: {issue.fix}"


def _agent(issue: Issue) -> str:
    return " in ".join(dict.fromkeys(filter(None, (issue.record.agent, issue.record.service))))


def _run_row(run: WeightedVerdict, found: Diagnosis) -> tuple[list[str], list[str]]:
    verdict = run.verdict
    step = f"Step {found.step_id}: " if found.step_id else ""
    return (
        [verdict.trajectory_id, f"version {verdict.version}" if verdict.version else ""],
        [step + one_line(found.explanation, 300), one_line(found.evidence, 160)],
    )
