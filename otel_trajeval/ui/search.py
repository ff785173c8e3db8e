"""Finds runs by the words in their steps and findings. A search term matches any word that contains it."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence

from otel_trajeval.model import Trajectory, Verdict
from otel_trajeval.settings import Settings
from otel_trajeval.store import Entry, WeightedVerdict, with_trajectories

# Dots and hyphens stay inside a word, so that `A-1042` and `39.5` are found as they are.
_SEPARATORS = str.maketrans(dict.fromkeys("\"'`,:;{}[]()", " "))


def terms_in(text: str) -> set[str]:
    return set(text.lower().translate(_SEPARATORS).split())


def words_of(verdict: Verdict, trajectory: Trajectory | None) -> set[str]:
    """The words by which a run is found.

    The system prompt and the tools on offer are left out, or a tool's name would find every run that could call it.
    """
    return terms_in(" ".join(filter(None, _texts(verdict, trajectory))))


def _texts(verdict: Verdict, trajectory: Trajectory | None) -> Iterator[str | None]:
    yield from (verdict.trajectory_id, verdict.trace_id, verdict.conversation_id, verdict.case_id)
    yield from (verdict.service, verdict.agent, verdict.version, verdict.reason, verdict.root_cause, verdict.fix)
    yield from (*verdict.review_reasons, *verdict.observations, *verdict.warnings)
    for blamed in verdict.failure_steps:
        yield from (blamed.category, blamed.rule, blamed.step_name, blamed.explanation, blamed.evidence)
    for violation in verdict.violations:
        yield from (violation.rule, violation.explanation)
    yield from (check.rule for check in verdict.unchecked)
    if trajectory:
        yield from (trajectory.task, trajectory.final_output, trajectory.error)
        for step in (*trajectory.earlier_steps, *trajectory.steps):
            yield from (step.name, step.alias, step.agent, step.input, step.output, step.error)


class SearchIndex:
    """The runs that hold each word. It is in memory only, so an encrypted store leaves nothing plain on disk."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._numbers: dict[tuple[object, ...], int] = {}
        self._holders: defaultdict[str, array[int]] = defaultdict(lambda: array("I"))

    def search(self, runs: Sequence[WeightedVerdict], terms: set[str]) -> list[WeightedVerdict]:
        """Return the runs that have all the terms. A run's steps are read when it is first searched."""
        with self._lock:
            self._add([run.entry for run in runs if _identity(run.entry) not in self._numbers])
            holders = {term: self._holding(term) for term in terms}
        in_all, found = set.intersection(*holders.values()), []
        for run in runs:
            number = self._numbers[_identity(run.entry)]
            # A note can change, so it is not in the index.
            note = run.label.note.lower() if run.label else ""
            if number in in_all or (note and all(number in holders[term] or term in note for term in terms)):
                found.append(run)
        return found

    def __len__(self) -> int:
        return len(self._numbers)

    def _add(self, entries: list[Entry]) -> None:
        for entry, trajectory in with_trajectories(entries, self._settings):
            number = self._numbers[_identity(entry)] = len(self._numbers)
            for word in words_of(entry.verdict, trajectory):
                self._holders[word].append(number)

    def _holding(self, term: str) -> set[int]:
        return set().union(*(numbers for word, numbers in self._holders.items() if term in word))


def _identity(entry: Entry) -> tuple[object, ...]:
    """A store that is made anew uses its row numbers again, and a row may be joined to an earlier model's answer."""
    return entry.row, entry.stored_ns, entry.verdict.judge.name, entry.verdict.judge.status
