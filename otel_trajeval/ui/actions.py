"""What a person can change from the live page: labels, and all that `trajeval issues` changes."""

import io
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from zipfile import ZIP_DEFLATED, ZipFile

from otel_trajeval.errors import InputError, TrajevalError
from otel_trajeval.issues import Issue, IssueEditor, Issues, NewIssue
from otel_trajeval.issues.alerts import Alerts
from otel_trajeval.issues.cases import DEFAULT_FOLDER, case_files
from otel_trajeval.issues.grouping import group_failures
from otel_trajeval.issues.rules import accept_rule, propose_rule
from otel_trajeval.model import Category, Trajectory, from_json
from otel_trajeval.reports import as_label, checked_steps
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, WeightedVerdict, is_store, replace_label, stored_labels
from otel_trajeval.ui.live_store import LiveStore
from otel_trajeval.ui.scope import describe_label
from otel_trajeval.util.background import close_all
from otel_trajeval.util.json import loads
from otel_trajeval.util.log import RateLimitedLog
from otel_trajeval.util.text import counted, one_line, well_formed

T = TypeVar("T")


class LabelConflict(TrajevalError):
    """A run or its label changed after the person read it. `found` is the label now, with its tag."""

    def __init__(self, found: dict[str, Any]) -> None:
        super().__init__(
            "Your label was not saved, since someone else labelled this run or it was revised. "
            "Read what changed, and save again if yours should stand."
        )
        self.found = found


@dataclass(frozen=True, slots=True)
class LabelRequest:
    key: str
    tag: str
    failed: bool | None = None
    """None takes the label away."""
    agree: bool = False
    step_ids: tuple[int, ...] = ()
    category: Category | None = None
    note: str = ""


@dataclass(frozen=True, slots=True)
class IssueRequest:
    """The fields of any action on an issue. Each action reads its own, and refuses those that are blank."""

    id: str = ""
    version: str | None = None
    reason: str = ""
    title: str = ""
    into: str = ""
    key: str = ""
    proposal: str = ""


class Actions:
    """Carries out the page's requests, through the same functions as the commands. Threads may share it."""

    def __init__(self, store: LiveStore, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._asking, self._accepting = threading.Lock(), threading.Lock()
        self._alerts: Alerts | None = None

    def close(self) -> None:
        """Give the alerts that are waiting a last chance to be sent."""
        close_all([self._alerts] if self._alerts else [], time.monotonic() + self._settings.shutdown_seconds)

    def perform(self, name: str, body: bytes) -> Any:
        """Answer a POST to `api/NAME`. Raises TrajevalError with a sentence for the person."""
        if name == "label":
            return self._label(_parsed(LabelRequest, body))
        asked, scope = _parsed(IssueRequest, body), self._store.latest()
        editor = IssueEditor(self._store.path, self._settings, scope.issues)
        target = NewIssue(asked.title) if asked.title else asked.into
        actions: dict[str, Callable[[], Any]] = {
            "issue/resolve": lambda: editor.resolve(asked.id, asked.version or None),
            "issue/ignore": lambda: editor.ignore(asked.id, asked.reason),
            "issue/reopen": lambda: editor.reopen(asked.id),
            "issue/rename": lambda: editor.rename(asked.id, asked.title),
            "issue/merge": lambda: editor.merge(asked.id, asked.into),
            "issue/move": lambda: {"id": editor.move(scope.find(asked.key), target, out_of=asked.id or None)},
            "issue/cases": lambda: self._cases(scope.issues, asked.id),
            "issue/rule": lambda: self._rule(scope.issues.get(asked.id)),
            "issue/accept": lambda: self._accept(asked.proposal),
            "group": self._group,
        }
        if name not in actions:
            raise InputError(f"The page has no action {one_line(name, 40)}. Reload it.")
        answer = actions[name]()
        self._store.latest()
        return answer or {}

    def _label(self, asked: LabelRequest) -> dict[str, Any]:
        path, run = self._store.path, self._store.latest().find(asked.key)
        label = _label_for(asked, run, self._store.trajectory(run))

        def refuse_if_changed() -> None:
            self._store.trajectory(run)
            found = describe_label(run, stored_labels([run], [path], self._settings).get(run.entry.key))
            # The same label again is a repeat of a save whose answer was lost.
            if found["label_tag"] != asked.tag and found["label"] != label:
                raise LabelConflict(found)

        keys = run.revision_keys
        replace_label(path, keys, label, self._settings, check=refuse_if_changed)
        scope = self._store.latest()
        run = scope.find(asked.key)
        return scope.details(run, self._store.trajectory(run))

    def _cases(self, issues: Issues, issue_id: str) -> bytes:
        """Zip the files that `issues cases` would write. Nothing is written on the server."""
        archive = io.BytesIO()
        with ZipFile(archive, "w", ZIP_DEFLATED) as zipped:
            for name, text in case_files(issues.get(issue_id), issues, self._settings).texts.items():
                zipped.writestr(f"{DEFAULT_FOLDER}/{name}", text)
        return archive.getvalue()

    def _group(self) -> dict[str, str]:
        with self._alone_with_the_model():
            # Not before the first grouping, since alerts write to the store, and a page may only be reading it.
            if self._settings.alert_webhook and not self._alerts and is_store(self._store.path):
                alerts = Alerts(self._settings, RateLimitedLog(__name__, prefix="trajeval: "))
                alerts.check()
                alerts.start()
                self._alerts = alerts
            done = group_failures(self._store.path, self._settings)
        if self._alerts:
            self._alerts.add(done.run_ids)
        message = f"Grouped {counted(done.grouped, 'failure')}, and made {counted(len(done.created), 'issue')}."
        if done.left:
            causes = "".join(f" {problem.rstrip('.')}." for problem in dict.fromkeys(done.problems))
            raise InputError(f"{message} {counted(done.left, 'failure')} could not be grouped.{causes}")
        return {"message": message}

    def _rule(self, issue: Issue) -> dict[str, str | None]:
        with self._alone_with_the_model():
            offer = propose_rule(self._store.path, self._settings, issue.id)
        report, proposal = offer.report(), None
        if offer.diff and self._has_policy(issue):
            proposal = f"{issue.id} {offer.code}"
        elif offer.diff:
            report += "\nThe page was started with no --policy, so it cannot add this rule to one.\n"
        return {"report": report, "diff": offer.diff or None, "proposal": proposal}

    def _accept(self, proposal: str) -> dict[str, str]:
        issue_id, _, code = proposal.partition(" ")
        if not self._has_policy(self._store.latest().issues.get(issue_id)):
            raise InputError("The page changes only the file that --policy names. Start it with that option.")
        with self._accepting:
            file, names = accept_rule(self._store.path, self._settings, issue_id, code)
        return {"message": f"Added {', '.join(names)} to {file}. A receiver reads it when it next starts."}

    def _has_policy(self, issue: Issue) -> bool:
        return self._settings.for_service(issue.record.service).policy is not None

    @contextmanager
    def _alone_with_the_model(self) -> Iterator[None]:
        """Refuse a second request for the model while one is under way, so that two clicks do not pay twice."""
        if not self._asking.acquire(blocking=False):
            raise InputError("The model is still working on an earlier request. Try again when it has finished.")
        try:
            yield
        finally:
            self._asking.release()


def _label_for(asked: LabelRequest, run: WeightedVerdict, trajectory: Trajectory) -> Label | None:
    note = well_formed(asked.note).strip()
    if asked.agree:
        if (judged := as_label(run.entry.verdict)) is None:
            raise InputError("The judge gave no answer on this run, so there is none to agree with. Mark pass or fail.")
        return replace(judged, note=note)
    if asked.failed is None:
        return None
    name, content = run.entry.key
    if not asked.failed:
        return Label(name, False, note=note, run=content)
    try:
        steps = checked_steps(tuple(dict.fromkeys(asked.step_ids)), trajectory)
    except ValueError as error:
        raise InputError(f"The label was not saved: {error}") from None
    return Label(name, True, steps, asked.category, note, content)


def _parsed(kind: type[T], body: bytes) -> T:
    try:
        fields = from_json(dict, loads(body))
        return from_json(kind, {name: value for name, value in fields.items() if value is not None})
    except ValueError as error:
        raise InputError(f"The request was not understood: {one_line(str(error), 200)}") from None
