"""Reads all that issues are computed from: verdicts, labels and decisions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from otel_trajeval.errors import InputError
from otel_trajeval.issues.issue import Issues, find_issues
from otel_trajeval.settings import Settings
from otel_trajeval.store import Entry, Filter, Label, RunKey, read_entries, select, stored_labels
from otel_trajeval.store.decisions import Decisions, read_decisions
from otel_trajeval.store.queries import entries_of_runs
from otel_trajeval.store.selection import Candidates
from otel_trajeval.store.verdicts import existing_file


@dataclass(frozen=True)
class StoreSnapshot:
    """Stores and verdict files as they were read at one time."""

    entries: Sequence[Entry]
    labels: Mapping[RunKey, Label]
    decisions: Decisions

    @cached_property
    def whole(self) -> Issues:
        """The issues among all the runs."""
        return find_issues(self._candidates.select(Filter()), self.decisions)

    def issues(self, wanted: Filter) -> Issues:
        """Return the issues among the runs that a filter admits. A filter changes counts, and never a state."""
        if wanted == Filter():
            return self.whole
        return find_issues(self._candidates.select(wanted), self.decisions, whole=self.whole)

    @cached_property
    def _candidates(self) -> Candidates:
        return Candidates(self.entries, self.labels)


def read_snapshot(paths: Sequence[Path], settings: Settings, on_error: Callable[[InputError], None]) -> StoreSnapshot:
    """Read stores, files of verdict lines and folders of either. What cannot be read goes to `on_error`."""
    failed: list[InputError] = []
    entries = list(read_entries(paths, settings, failed.append))
    for error in failed:
        on_error(error)
    # A store that could not be read has been reported once, and the others must still count.
    readable = list(dict.fromkeys(entry.source for entry in entries)) if failed else paths
    labels = stored_labels(select(entries, Filter()), readable, settings)
    return StoreSnapshot(entries, labels, read_decisions(readable, settings))


def read_issues(store: Path, settings: Settings, wanted: Filter | None = None) -> Issues:
    """Return the issues of one store. Raises InputError if it is no store, or cannot all be read."""
    existing_file(store)
    return read_snapshot([store], settings, _raise).issues(wanted or Filter())


def read_issues_of(store: Path, settings: Settings, run_ids: Iterable[str]) -> Issues:
    """Return a store's issues with only these runs in them, without reading its other runs. Raises InputError."""
    entries = list(entries_of_runs(store, settings, run_ids))
    labels = stored_labels(select(entries, Filter()), [store], settings)
    return StoreSnapshot(
        entries, labels, read_decisions([store], settings, runs={entry.key for entry in entries})
    ).whole


def _raise(error: InputError) -> None:
    raise error
