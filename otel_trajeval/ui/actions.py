"""What a person can change from the live page: labels, and all that `trajeval issues` changes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from otel_trajeval.errors import InputError, TrajevalError
from otel_trajeval.issues import IssueEditor
from otel_trajeval.model import Category, Trajectory, from_json
from otel_trajeval.reports import as_label, checked_steps
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, WeightedVerdict, replace_label, stored_labels
from otel_trajeval.ui.live_store import LiveStore
from otel_trajeval.ui.scope import describe_label
from otel_trajeval.util.json import loads
from otel_trajeval.util.text import one_line, well_formed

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
    """Carries out the page's requests. Each is one transaction, so a request that fails has changed nothing."""

    def __init__(self, store: LiveStore, settings: Settings) -> None:
        self._store, self._settings = store, settings

    def perform(self, name: str, body: bytes) -> Any:
        """Answer a POST to `api/NAME`. Raises TrajevalError with a sentence for the person."""
        if name == "label":
            return self._label(_parsed(LabelRequest, body))
        asked, scope = _parsed(IssueRequest, body), self._store.latest()
        editor = IssueEditor(self._store.path, self._settings, scope.issues)
        actions: dict[str, Callable[[], Any]] = {
            "issue/resolve": lambda: editor.resolve(asked.id, asked.version or None),
            "issue/ignore": lambda: editor.ignore(asked.id, asked.reason),
            "issue/reopen": lambda: editor.reopen(asked.id),
            "issue/rename": lambda: editor.rename(asked.id, asked.title),
            "issue/merge": lambda: editor.merge(asked.id, asked.into),
            "issue/move": lambda: {"id": editor.move(scope.find(asked.key), asked.into, out_of=asked.id or None)},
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

        keys = [entry.key for entry in (*run.superseded, run.entry)]
        replace_label(path, keys, label, self._settings, check=refuse_if_changed)
        scope = self._store.latest()
        run = scope.find(asked.key)
        return scope.details(run, self._store.trajectory(run))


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
