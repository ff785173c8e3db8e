"""The runs that one of the commands' filters admits, as the page lists, narrows and opens them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from otel_trajeval.errors import InputError
from otel_trajeval.issues import Issues
from otel_trajeval.judge import broken_rules
from otel_trajeval.model import Trajectory
from otel_trajeval.settings import Settings, trace_link
from otel_trajeval.store import Label, WeightedVerdict
from otel_trajeval.ui.steps import describe_trajectory, first_difference
from otel_trajeval.util.json import fingerprint
from otel_trajeval.util.text import one_line

UNGROUPED = "ungrouped"
_LINE_CHARS = 300


class DeadLink(InputError):
    """A link names no run or issue, or several runs."""


class Scope:
    """The runs under one filter, with their issues. It never changes, so what it works out is kept."""

    def __init__(self, issues: Issues, settings: Settings) -> None:
        self.issues, self._settings = issues, settings
        self.facets: Mapping[str, Callable[[WeightedVerdict], Collection[str | None]]] = {
            "outcome": lambda run: (run.verdict.outcome,),
            "issue": self._issue_ids,
            "rule": lambda run: [violation.rule for violation in run.verdict.violations],
            "unchecked": lambda run: [check.rule for check in run.verdict.unchecked],
            "case": lambda run: (run.verdict.case_id,),
            "time": lambda run: ("known" if run.verdict.start_ns else "none",),
            "review": review_states,
        }
        """For each way to narrow the list, the values that a run has. The export tags its rows with the same."""

    @cached_property
    def runs(self) -> list[WeightedVerdict]:
        """Newest first, and then those with no time."""
        return sorted(self.issues.runs, key=lambda run: run.verdict.start_ns or 0, reverse=True)

    def narrowed(self, query: Mapping[str, str]) -> list[WeightedVerdict]:
        """Return the runs that have the value that the query gives for each facet."""
        runs = self.runs
        for name, values_of in self.facets.items():
            if value := query.get(name):
                value = self.issues.decisions.follow(value) if name == "issue" else value
                runs = [run for run in runs if value in values_of(run)]
        return runs

    def find(self, key: str) -> WeightedVerdict:
        """Return the run that a key or a bare id names. A key outlasts revisions. Raises DeadLink."""
        name = key.rpartition("@")[0]
        runs = [run for run in self._by_id.get(name, ()) if key in keys_of(run)] or self._by_id.get(key, [])
        if len(runs) > 1:
            raise DeadLink(f"{len(runs):,} runs have the id {one_line(key, 80)}. Search for it, and choose one.")
        if not runs:
            raise DeadLink(f"There is no run {one_line(key, 80)}. It may have expired, or have been purged.")
        return runs[0]

    def passing(self, run: WeightedVerdict) -> WeightedVerdict | None:
        """Return another run of the same case that passed, or failing that, in which nothing was found.

        As in `compare`, runs that name no case pair by their id.
        """
        alike = self._by_case[_case(run)] if run.verdict.case_id else self._by_id[run.verdict.trajectory_id]
        others = [other for other in alike if other is not run and _case(other) == _case(run) and _is_clean(other)]
        return next((other for other in others if other.verdict.outcome == "pass"), others[0] if others else None)

    def row(self, run: WeightedVerdict, trajectory: Trajectory | None) -> dict[str, Any]:
        """Describe a run for a list."""
        verdict = run.verdict
        return {
            "key": keys_of(run)[0],
            "id": verdict.trajectory_id,
            "time_ms": verdict.start_ns // 10**6 if verdict.start_ns else None,
            "outcome": verdict.outcome,
            "task": one_line(trajectory.task, _LINE_CHARS) if trajectory else "",
            "reason": one_line(verdict.reason, _LINE_CHARS),
            "service": verdict.service,
            "agent": verdict.agent,
            "version": verdict.version,
            "case": verdict.case_id,
            "category": run.category,
            "severity": verdict.severity,
            "issues": self.issues.of_run.get(run.entry.key, ()),
            "rules": sorted(broken_rules(verdict)),
            "review": verdict.review_reasons,
            "label": run.label and ("fail" if run.label.failed else "pass"),
            "corrected": run.corrected,
        }

    def details(self, run: WeightedVerdict, trajectory: Trajectory | None) -> dict[str, Any]:
        """Describe a run whole. The verdict is the judge's own, so that a reader sees what a label corrected."""
        row, verdict, passing = self.row(run, trajectory), run.entry.verdict, self.passing(run)
        issues = map(self.issues.get, row["issues"])
        return {
            "row": row,
            "verdict": verdict,
            "trajectory": trajectory and describe_trajectory(trajectory, verdict),
            "issues": [{"id": issue.id, "title": issue.title, "state": issue.state} for issue in issues],
            **describe_label(run, run.label),
            "trace_url": trace_link(self._settings.trace_url, verdict.trace_id),
            "passing": passing and keys_of(passing)[0],
            "omitted": None,
        }

    def _issue_ids(self, run: WeightedVerdict) -> Collection[str]:
        if not run.failed:
            return ()
        return (*self.issues.of_run[run.entry.key], *[UNGROUPED] * (id(run) in self._ungrouped))

    @cached_property
    def _ungrouped(self) -> set[int]:
        return set(map(id, self.issues.ungrouped))

    @cached_property
    def _by_id(self) -> dict[str, list[WeightedVerdict]]:
        by_id = defaultdict(list)
        for run in self.issues.runs:
            by_id[run.verdict.trajectory_id].append(run)
        return by_id

    @cached_property
    def _by_case(self) -> dict[object, list[WeightedVerdict]]:
        by_case = defaultdict(list)
        for run in self.runs:
            if run.verdict.case_id:
                by_case[_case(run)].append(run)
        return by_case


def keys_of(run: WeightedVerdict) -> list[str]:
    """A run's names in links, the latest revision's first. Chat logs may share an id, so a key names content too."""
    return [f"{name}@{content or ''}" for name, content in (entry.key for entry in (run.entry, *run.superseded))]


def review_states(run: WeightedVerdict) -> tuple[str, ...]:
    marked = bool(run.verdict.review_reasons)
    if run.label is None:
        return ("unlabelled", "marked", "waiting") if marked else ("unlabelled",)
    return ("labelled", *["marked"] * marked, *["corrected"] * run.corrected)


def describe_label(run: WeightedVerdict, label: Label | None) -> dict[str, Any]:
    """A label with its tag, which changes with it and with the run's steps. A save must give the tag that it saw."""
    return {"label": label, "label_tag": fingerprint([run.entry.key, label])}


def comparison(trajectory: Trajectory, passing: WeightedVerdict, other: Trajectory) -> dict[str, Any]:
    step, other_step = first_difference(trajectory, other)
    return {"key": keys_of(passing)[0], "step": step, "other_step": other_step}


def _case(run: WeightedVerdict) -> object:
    return run.verdict.service, run.verdict.agent, run.verdict.case_id


def _is_clean(run: WeightedVerdict) -> bool:
    return run.verdict.outcome in ("pass", "no_findings") and not run.verdict.violations
