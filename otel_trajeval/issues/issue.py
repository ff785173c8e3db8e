"""Issues, and the one function that finds them among runs. It reads no clock or store, and takes linear time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from otel_trajeval.errors import InputError
from otel_trajeval.issues.titles import default_wording
from otel_trajeval.issues.versions import is_at_least
from otel_trajeval.model import FailureStep, Severity, Verdict
from otel_trajeval.store import Entry, RunKey, WeightedVerdict
from otel_trajeval.store.decisions import MOVED_IN, MOVED_OUT, Decisions, IssueRecord
from otel_trajeval.util.json import digest, fingerprint
from otel_trajeval.util.table import attribute, column, where
from otel_trajeval.util.text import one_line

State = Literal["open", "resolved", "regressed", "ignored"]
SEVERITIES: tuple[Severity, ...] = ("high", "medium", "low")
_FirstRuns = Callable[[str | None, str | None], Mapping[str, int]]
_STATES: tuple[State, ...] = ("regressed", "open", "resolved", "ignored")


class Diagnosis(NamedTuple):
    """What one run's own verdict says of one cause."""

    step_id: int | None
    category: str
    explanation: str
    evidence: str
    tool: str | None = None
    """For a step that is not a tool call, the agent that took it."""


@dataclass(frozen=True, slots=True, eq=False)
class Issue:
    """The failed runs of one agent that one change would mend."""

    id: str
    title: str
    state: State
    severity: Severity
    fix: str
    runs: Sequence[WeightedVerdict]
    regressions: Sequence[WeightedVerdict]
    """Those of its runs that came after it was resolved."""
    record: IssueRecord
    """Its agent and its rule, and what was decided on it."""
    rules: frozenset[str] = frozenset()
    """The policy rules and detectors whose findings it holds: its own, and those of issues merged into it."""

    @property
    def weight(self) -> float:
        """How many runs it stands for in a rate."""
        return sum(run.weight for run in self.runs)

    def diagnosis(self, run: WeightedVerdict) -> Diagnosis:
        """Return what a run shows of this issue. Where the run has several causes, that may not be its root cause."""
        for violation in run.verdict.violations:
            if violation.rule in self.rules:
                step_id = next(iter(violation.step_ids), None)
                tool = next((_actor(step) for step in run.verdict.failure_steps if step.step_id == step_id), None)
                return Diagnosis(step_id, "policy_violation", violation.explanation, violation.evidence, tool)
        for step in run.verdict.failure_steps:
            if step.rule in self.rules:
                return Diagnosis(step.step_id, step.category, step.explanation, step.evidence, _actor(step))
        return root_diagnosis(run)

    def to_dict(self) -> dict[str, Any]:
        """Return the issue as `trajeval issues list --format json` prints it."""
        return {
            **{name: getattr(self, name) for name in ("id", "title", "state", "severity", "fix")},
            "runs": len(self.runs),
            "run_ids": [run.verdict.trajectory_id for run in self.runs],
        }


class _Membership(NamedTuple):
    """The issues that one run is in."""

    key: RunKey
    causes: Sequence[IssueRecord]
    """Its issues before merges."""
    issue_ids: Sequence[str]
    is_ungrouped: bool


_IN_NO_ISSUE = _Membership(("", None), (), (), is_ungrouped=False)
"""For the runs that did not fail, since a column is read from every run."""


@dataclass(frozen=True, slots=True)
class Issues:
    """The issues among some runs. It iterates from the most pressing: by state, then severity, then count."""

    by_id: Mapping[str, Issue]
    ungrouped: Sequence[WeightedVerdict]
    """The runs whose failure, found by a model or a person, is in no issue yet."""
    of_run: Mapping[RunKey, Sequence[str]]
    """The ids of each failed run's issues, by its `entry.key`. That of its root cause comes first."""
    runs: Sequence[WeightedVerdict]
    """All the runs, failed or not."""
    decisions: Decisions = field(repr=False)
    classify: Callable[[WeightedVerdict], _Membership] = field(repr=False, compare=False)
    """Finds a run's issues. The issues under a filter use the same function, and so the same column of the runs."""

    def __iter__(self) -> Iterator[Issue]:
        return iter(self.by_id.values())

    def get(self, issue_id: str) -> Issue:
        """Return the issue that an id leads to, through any merges. Raises InputError if there is none."""
        if issue := self.by_id.get(self.decisions.follow(issue_id.strip().lower())):
            return issue
        raise InputError(f"there is no issue {one_line(issue_id, 40)}. `trajeval issues list` gives their ids.")


def find_issues(runs: Sequence[WeightedVerdict], decisions: Decisions, *, whole: Issues | None = None) -> Issues:
    """Sort failed runs into issues. An issue that has a record is listed even if none of these runs is in it.

    Args:
        runs: The runs, as `select` gives them, with their labels.
        decisions: What the stores hold of issues.
        whole: The issues of all runs under the same decisions, if `runs` are only some. An issue keeps its state.
    """
    records = dict(decisions.records)
    members: dict[str, list[WeightedVerdict]] = {key: [] for key in records if decisions.follow(key) == key}
    classify = whole.classify if whole else partial(_membership, decisions)
    failed = where(runs, attribute(runs, "failed"))
    found = column(failed, classify)
    for run, (_, causes, ids, _) in zip(failed, found, strict=True):
        for cause in causes:
            records.setdefault(cause.id, cause)
        for issue_id in ids:
            members.setdefault(issue_id, []).append(run)
    of_run = {each.key: each.issue_ids for each in found}
    ungrouped = where(failed, [each.is_ungrouped for each in found])
    rules = defaultdict(set)
    for record in records.values():
        if record.rule:
            rules[decisions.follow(record.id)].add(record.rule)
    # `regressed_by` counts only for deleted runs, so that a label or a move can undo a stored run's regression.
    deleted = {stored_ns for record in records.values() for stored_ns in record.regressed_by}
    if deleted:
        deleted.difference_update(map(first_stored_ns, runs))
    starts = cache(partial(first_runs, whole.runs if whole else runs))
    issues = [
        _issue(records[key], held, frozenset(rules[key]), deleted, whole, starts) for key, held in members.items()
    ]
    issues.sort(key=lambda it: (_STATES.index(it.state), SEVERITIES.index(it.severity), -it.weight, it.title, it.id))
    return Issues({issue.id: issue for issue in issues}, ungrouped, of_run, runs, decisions, classify)


def _membership(decisions: Decisions, run: WeightedVerdict) -> _Membership:
    if not run.failed:
        return _IN_NO_ISSUE
    causes, is_ungrouped = causes_of(run, decisions)
    ids = dict.fromkeys(decisions.follow(cause.id) for cause in causes)
    return _Membership(run.entry.key, tuple(causes), list(ids), is_ungrouped)


def causes_of(run: WeightedVerdict, decisions: Decisions) -> tuple[list[IssueRecord], bool]:
    """Return a failed run's issues before merges, and whether it has a finding that is still to be grouped."""
    verdict = run.verdict
    service, agent = verdict.service, verdict.agent
    causes = [rule_record(service, agent, violation.rule) for violation in verdict.violations]
    # A detector's later findings are mostly symptoms of its first.
    for step in verdict.failure_steps:
        if step.source == "offline":
            causes.append(_detector_record(service, agent, step.rule, _actor(step)))
            break
    needs_grouping = not causes or _is_free_form(verdict)
    placed = decisions.placements.get(run.entry.key) if decisions.placements else None
    if run.superseded:
        placed = placements_of(run, decisions)
    if not placed:
        return causes, needs_grouping
    # A model's placement lapses when the run is judged again and another step or category is blamed.
    finding = finding_digest(verdict) if needs_grouping else None
    held = [
        decisions.records[issue_id]
        for issue_id, basis in placed.items()
        if basis != MOVED_OUT and (basis in (MOVED_IN, finding) or not finding) and issue_id in decisions.records
    ]
    return held + [cause for cause in causes if placed.get(cause.id) != MOVED_OUT], needs_grouping and not held


def own_causes(verdict: Verdict) -> tuple[list[IssueRecord], bool]:
    """Return what `causes_of` would for a run on which nothing has been decided."""
    return causes_of(WeightedVerdict(verdict, 1.0, Entry(verdict, 0, Path())), Decisions())


def placements_of(run: WeightedVerdict, decisions: Decisions) -> dict[str, str]:
    """Return a run's placements on all its revisions. Where they differ, the later revision wins."""
    keys = run.revision_keys
    return {issue_id: basis for key in keys for issue_id, basis in decisions.placements.get(key, {}).items()}


def root_diagnosis(run: WeightedVerdict) -> Diagnosis:
    """Return what a failed run's verdict says of its root cause."""
    verdict = run.verdict
    category, explanation = run.category or "inconclusive", verdict.root_cause or verdict.reason
    for root in verdict.failure_steps:
        return Diagnosis(root.step_id, category, explanation, root.evidence, _actor(root))
    return Diagnosis(None, category, explanation, "")


def finding_digest(verdict: Verdict) -> str:
    """Name the step and the category of a root cause. It survives rewording, and late spans that renumber steps."""
    root = next(iter(verdict.failure_steps), None)
    return digest(f"{root.span_id or root.step_id} {root.category}" if root else "")[:16]


def issue_id_for(*identity: str | None) -> str:
    """Derive an id from what the issue is, so that it is the same in every store."""
    return f"i-{fingerprint(identity)[:8]}"


@lru_cache(maxsize=4096)
def rule_record(service: str | None, agent: str | None, rule: str) -> IssueRecord:
    """Return the issue of an agent's breaking a policy rule."""
    return IssueRecord(issue_id_for(service, agent, "policy", rule), service, agent, "policy", rule, severity="high")


def run_time_ns(run: WeightedVerdict) -> int:
    """Return when a run began, or if that is unknown or in the future, when it was first stored."""
    stored_ns = first_stored_ns(run)
    return min(run.verdict.start_ns or stored_ns, stored_ns)


def first_runs(runs: Sequence[WeightedVerdict], service: str | None, agent: str | None) -> dict[str, int]:
    """Return when each of an agent's versions first ran."""
    starts: dict[str, int] = {}
    for owner, version, time_ns in column(runs, _version_and_time):
        if version and owner == (service, agent):
            starts[version] = min(time_ns, starts.get(version, time_ns))
    return starts


def released_ns(version: str, starts: Mapping[str, int]) -> int | None:
    """Return when a version, or one that is later by its name, first ran."""
    return min((time_ns for name, time_ns in starts.items() if is_at_least(name, version)), default=None)


def _version_and_time(run: WeightedVerdict) -> tuple[tuple[str | None, str | None], str | None, int]:
    return (run.verdict.service, run.verdict.agent), run.verdict.version, run_time_ns(run)


def _regresses(record: IssueRecord, run: WeightedVerdict, starts: _FirstRuns) -> bool:
    """Whether a run of this issue shows that the fix did not hold."""
    if record.resolved_ns is None:
        return False
    if record.resolved_version and (version := run.verdict.version):
        if (is_later := is_at_least(version, record.resolved_version)) is not None:
            return is_later
        if version in record.earlier_versions:
            return False
        if first_stored_ns(run) <= record.resolved_ns or run_time_ns(run) > record.resolved_ns:
            # Its version is new, or was known then and was not among the earlier ones.
            return True
        known = starts(record.service, record.agent)
        fixed_ns = record.released_ns or released_ns(record.resolved_version, known)
        return fixed_ns is not None and known.get(version, run_time_ns(run)) > fixed_ns
    return run_time_ns(run) > record.resolved_ns


def first_stored_ns(run: WeightedVerdict) -> int:
    """Return when a run was first stored. Neither a revision nor judging it again changes that."""
    entry = run.superseded[0] if run.superseded else run.entry
    return entry.first_stored_ns or entry.stored_ns


@lru_cache(maxsize=4096)
def _detector_record(service: str | None, agent: str | None, rule: str | None, tool: str | None) -> IssueRecord:
    return IssueRecord(issue_id_for(service, agent, "offline", rule, tool), service, agent, "offline", rule, tool)


def _actor(step: FailureStep) -> str | None:
    # A model step is named after the model, which says nothing of the fault.
    return step.agent if step.step_type in ("llm", "user") else step.step_name


def _is_free_form(verdict: Verdict) -> bool:
    """Whether a model or a person gave the root cause, at a step that broke no rule."""
    root = next(iter(verdict.failure_steps), None)
    if root is None or root.source in ("policy", "offline"):
        return False
    return not any(root.step_id in violation.step_ids[:1] for violation in verdict.violations)


def _issue(
    record: IssueRecord,
    runs: list[WeightedVerdict],
    rules: frozenset[str],
    deleted: set[int],
    whole: Issues | None,
    starts: _FirstRuns,
) -> Issue:
    regressions = [run for run in runs if _regresses(record, run, starts)] if record.state == "resolved" else []
    state: State = "regressed" if regressions or deleted.intersection(record.regressed_by) else record.state
    if whole and record.id in whole.by_id:
        state = whole.by_id[record.id].state
    # A model's severity and fix speak of the root cause, and not of the other rules that its run broke.
    advised = [
        run.verdict
        for run in runs
        if (run.verdict.severity or run.verdict.fix)
        and (record.source == "judge" or any(step.rule in rules for step in run.verdict.failure_steps[:1]))
    ]
    # An issue is as severe as the worst of its runs.
    given = {verdict.severity for verdict in advised}
    if record.source == "policy":
        given.add("high")
    severity = next((each for each in SEVERITIES if each in given), record.severity or "medium")
    latest = max((each for each in advised if each.fix), key=lambda each: each.start_ns or 0, default=None)
    title, fix = default_wording(record)
    title, fix = record.wording.title or title, record.wording.fix or (latest and latest.fix) or fix
    return Issue(record.id, title, state, severity, fix, runs, regressions, record, rules)
