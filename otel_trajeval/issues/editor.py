"""The operations that change a store's issues. Each is one transaction, so two writers lose nothing."""

import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from otel_trajeval.errors import InputError
from otel_trajeval.issues.issue import (
    Issue,
    Issues,
    causes_of,
    find_issues,
    finding_digest,
    first_runs,
    first_stored_ns,
    issue_id_for,
    released_ns,
    rule_record,
)
from otel_trajeval.issues.snapshot import read_issues
from otel_trajeval.issues.versions import is_at_least, version_key
from otel_trajeval.model import Severity
from otel_trajeval.settings import Settings
from otel_trajeval.store import RunKey, WeightedVerdict
from otel_trajeval.store.decisions import (
    MOVED_IN,
    MOVED_OUT,
    Decisions,
    DecisionWriter,
    IssueRecord,
    deciding,
    read_decisions,
)
from otel_trajeval.store.wording import Wording
from otel_trajeval.util.text import one_line

MAX_TITLE = 200
MAX_TEXT = 2000
_REGRESSIONS_KEPT = 20


@dataclass(frozen=True, slots=True)
class NewIssue:
    """An issue that a model proposes."""

    title: str
    fix: str = ""
    severity: Severity | None = None


def assign(
    store: Path,
    settings: Settings,
    groups: Iterable[tuple[Issue | NewIssue, Sequence[WeightedVerdict]]],
    *,
    known: Collection[str] | None = None,
) -> dict[RunKey, str]:
    """Save a model's grouping: for each group, an issue or a new one, and its runs. Returns each run's issue.

    A run is left as it is if it was deleted or placed meanwhile, or if the issue is another agent's. The runs of two
    agents under one new issue make two issues.

    `known` are the ids of the records that were read before the model was asked. If another grouping has since made an
    issue for the same agent, no new issue is made, since it may be a duplicate. Its runs stay ungrouped.
    """
    placed: dict[RunKey, str] = {}
    lapsed, moved = [], []
    with deciding(store, settings) as writer:
        unseen = [] if known is None else [record for record in writer.records.values() if record.id not in known]
        outdated = {(record.service, record.agent) for record in unseen if record.source == "judge"}
        for target, runs in groups:
            for run in runs:
                key, finding = run.entry.key, finding_digest(run.verdict)
                earlier = writer.placements(key)
                record = _record_for(target, run, writer)
                if record is None or not writer.has_run(key) or {MOVED_IN, finding} & set(earlier.values()):
                    continue
                if record.id not in writer.records:
                    if isinstance(target, NewIssue) and (record.service, record.agent) in outdated:
                        continue
                    writer.save(record)
                writer.place(key, record.id, finding)
                placed[key] = record.id
                moved.append(run)
                lapsed += [(key, old) for old, basis in earlier.items() if basis != MOVED_OUT and old != record.id]
        # Last, since an issue that is emptied here would be gone before a later run could be put in it.
        for key, old in lapsed:
            writer.unplace(key, old)
    record_regressions(store, settings, moved)
    return placed


def issues_now(store: Path, settings: Settings, runs: Sequence[WeightedVerdict]) -> Issues:
    """Return the issues of runs that were read earlier, under the decisions that have been made since."""
    keys = {key for run in runs for key in run.revision_keys}
    return find_issues(runs, read_decisions([store], settings, runs=keys))


def record_regressions(store: Path, settings: Settings, runs: Sequence[WeightedVerdict]) -> None:
    """Note which of these runs make an issue regress, so that it does not look mended when they have expired."""
    resolved = [issue for issue in issues_now(store, settings, runs) if issue.record.state == "resolved"]
    seen = set(map(first_stored_ns, runs))
    if not any(issue.regressions or seen.intersection(issue.record.regressed_by) for issue in resolved):
        return
    with deciding(store, settings) as writer:
        for issue in resolved:
            record = writer.records.get(issue.id)
            if record and record.resolved_ns == issue.record.resolved_ns:
                times = sorted({*record.regressed_by} - seen | {*map(first_stored_ns, issue.regressions)})
                writer.save(replace(record, regressed_by=tuple(times[-_REGRESSIONS_KEPT:])))


def _record_for(target: Issue | NewIssue, run: WeightedVerdict, writer: DecisionWriter) -> IssueRecord | None:
    owner = run.verdict.service, run.verdict.agent
    if isinstance(target, Issue):
        record = _stored(target.record, writer)
        return record if record and (record.service, record.agent) == owner else None
    wording = Wording(one_line(target.title, MAX_TITLE), one_line(target.fix, MAX_TEXT))
    new_id = issue_id_for(*owner, "judge", wording.title.casefold().rstrip("."))
    return writer.records.get(writer.follow(new_id)) or IssueRecord(
        new_id, *owner, severity=target.severity, wording=wording
    )


class IssueEditor:
    """A person's decisions on a store's issues. Every method raises InputError, and changes nothing, if it is refused.

    Args:
        store: The store.
        settings: They give the encryption key.
        issues: The issues of all its runs, if they were already read. They may be out of date.
    """

    def __init__(self, store: Path, settings: Settings, issues: Issues | None = None) -> None:
        self._store, self._settings = store, settings
        self.issues = issues or read_issues(store, settings)

    def resolve(self, issue_id: str, version: str | None = None) -> None:
        """Mark an issue as mended from now on, or in a version and those after it."""
        issue = self.issues.get(issue_id)
        version = None if version is None else _checked("version", version, MAX_TITLE)
        fixed_ns, earlier = self._history_of(version, issue.record) if version else (None, ())
        with self._changing(issue) as (writer, record):
            record = replace(_reopened(record), state="resolved", resolved_ns=time.time_ns())
            writer.save(replace(record, resolved_version=version, earlier_versions=earlier, released_ns=fixed_ns))

    def ignore(self, issue_id: str, reason: str) -> None:
        """Mark an issue as accepted. Its runs still count in rates and gates."""
        reason = _checked("reason", reason, MAX_TEXT)
        with self._changing(self.issues.get(issue_id)) as (writer, record):
            writer.save(replace(_reopened(record), state="ignored", wording=replace(record.wording, reason=reason)))

    def reopen(self, issue_id: str) -> None:
        with self._changing(self.issues.get(issue_id)) as (writer, record):
            writer.save(_reopened(record))

    def rename(self, issue_id: str, title: str) -> None:
        title = _checked("title", title, MAX_TITLE)
        with self._changing(self.issues.get(issue_id)) as (writer, record):
            writer.save(replace(record, wording=replace(record.wording, title=title, is_persons_title=True)))

    def propose(self, issue_id: str, proposal: str) -> None:
        """Keep the rule that was proposed for an issue, so that accepting it needs no model."""
        with self._changing(self.issues.get(issue_id)) as (writer, record):
            writer.save(replace(record, wording=replace(record.wording, proposal=proposal)))

    def merge(self, issue_id: str, into: str) -> None:
        """Give an issue's runs, past and future, to another, whose title and state stay. The old id refers to it."""
        issue, target = self.issues.get(issue_id), self.issues.get(into)
        _check_owner(issue.id, issue.record.service, issue.record.agent, target)
        with self._changing(target) as (writer, kept):
            merged = _current(issue.record, writer)
            if merged.id == kept.id:
                raise InputError(f"{issue_id} and {into} are the same issue. Name two different ones.")
            titles = (*kept.wording.merged_titles, merged.wording.title, *merged.wording.merged_titles)
            writer.save(replace(kept, wording=replace(kept.wording, merged_titles=tuple(filter(None, titles)))))
            writer.save(replace(merged, merged_into=kept.id, wording=Wording()))
            writer.transfer(merged.id, kept.id)

    def attach_rule(self, issue_id: str, rule: str) -> None:
        """Count the violations of a policy rule as runs of this issue, so that breaking it makes the issue regress."""
        with self._changing(self.issues.get(issue_id)) as (writer, kept):
            attached = rule_record(kept.service, kept.agent, rule)
            if attached.id != kept.id:
                writer.save(kept)
                writer.save(replace(attached, merged_into=kept.id, decided_ns=kept.decided_ns))
                writer.transfer(attached.id, kept.id)

    def move(self, run: WeightedVerdict, to: str | NewIssue, *, out_of: str | None = None) -> str:
        """Put a failed run in an issue, and return that issue's id.

        It leaves the issue `out_of`, or else that of its root cause, and stays in those of the other rules it broke.
        """
        key, name = run.entry.key, f"run {one_line(run.verdict.trajectory_id, 64)}"
        if not run.failed:
            raise InputError(f"{name} did not fail, so it is in no issue. Label it `fail` first.")
        if isinstance(to, str):
            _check_owner(name, run.verdict.service, run.verdict.agent, self.issues.get(to))
        else:
            _checked("title", to.title, MAX_TITLE)
        with deciding(self._store, self._settings) as writer:
            if not writer.has_run(key):
                raise InputError(f"{name} is no longer in the store.")
            target = (
                _current(self.issues.get(to).record, writer) if isinstance(to, str) else _record_for(to, run, writer)
            )
            assert target
            if isinstance(to, NewIssue) and target.id not in writer.records:
                target = replace(target, wording=replace(target.wording, is_persons_title=True))
            now = Decisions(writer.records, {each: writer.placements(each) for each in run.revision_keys})
            causes, is_ungrouped = causes_of(run, now)
            held = [now.follow(cause.id) for cause in causes]
            left = now.follow(out_of) if out_of else None if is_ungrouped else held[0]
            if out_of and left not in held:
                raise InputError(f"{name} is not in the issue {one_line(out_of, 40)}.")
            writer.save(replace(target, decided_ns=time.time_ns()))
            for cause in causes:
                if now.follow(cause.id) == left:
                    writer.place(key, cause.id, MOVED_OUT)
            writer.place(key, target.id, MOVED_IN)
        record_regressions(self._store, self._settings, [run])
        return target.id

    @contextmanager
    def _changing(self, issue: Issue) -> Iterator[tuple[DecisionWriter, IssueRecord]]:
        with deciding(self._store, self._settings) as writer:
            yield writer, replace(_current(issue.record, writer), severity=issue.severity)
        record_regressions(self._store, self._settings, [run for run in self.issues.runs if run.failed])

    def _history_of(self, version: str, record: IssueRecord) -> tuple[int | None, tuple[str, ...]]:
        """Return when a version first ran, and the agent's versions that ran before it where names do not say so."""
        starts = first_runs(self.issues.runs, record.service, record.agent)
        fixed_ns = released_ns(version, starts)
        lower = [name for name in starts if is_at_least(name, version) is False]
        if fixed_ns is None and lower and "." not in version and all("." in name for name in lower):
            raise InputError(
                f"no run has version {version}, and this agent's are written like {max(lower, key=version_key)}. "
                "Nothing could regress until it came. Write it in the same way, with its dots."
            )
        unordered = [name for name in starts if is_at_least(name, version) is None]
        return fixed_ns, tuple(name for name in unordered if fixed_ns is None or starts[name] <= fixed_ns)


def _stored(record: IssueRecord, writer: DecisionWriter) -> IssueRecord | None:
    """Return an issue's record as it is now, since another writer may have changed, merged or purged it."""
    return writer.records.get(writer.follow(record.id), None if record.source == "judge" else record)


def _current(record: IssueRecord, writer: DecisionWriter) -> IssueRecord:
    if stored := _stored(record, writer):
        return replace(stored, decided_ns=time.time_ns())
    raise InputError(f"the issue {record.id} has been deleted with its runs.")


def _reopened(record: IssueRecord) -> IssueRecord:
    wording = replace(record.wording, reason="")
    return replace(
        record,
        state="open",
        resolved_ns=None,
        resolved_version=None,
        earlier_versions=(),
        released_ns=None,
        regressed_by=(),
        wording=wording,
    )


def _check_owner(name: str, service: str | None, agent: str | None, issue: Issue) -> None:
    if (service, agent) != (issue.record.service, issue.record.agent):
        raise InputError(f"{name} and {issue.id} are of different agents, and an issue belongs to one.")


def _checked(what: str, text: str, limit: int) -> str:
    text = " ".join(text.split())
    if not 0 < len(text) <= limit:
        raise InputError(f"the {what} has {len(text):,} characters. Give from 1 to {limit:,}.")
    return text
