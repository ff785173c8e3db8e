"""The `Source` protocol, the choice of a source for each location that a user gives, and the filter on runs."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Protocol, runtime_checkable

from otel_trajeval.errors import InputError
from otel_trajeval.model import Trajectory
from otel_trajeval.settings import Settings
from otel_trajeval.sources.files import LoadedRun, read_files
from otel_trajeval.sources.formats.exports import hex_id
from otel_trajeval.store import is_store, stored_runs

OnProblem = Callable[[InputError], None]
OnWarning = Callable[[str], None]


@runtime_checkable
class Source(Protocol):
    """Somewhere that runs are read from. To add one, write a class with `runs` and list it in `SOURCES`."""

    def runs(self, on_problem: OnProblem, on_warning: OnWarning) -> Iterator[LoadedRun]:
        """Yield the runs in order. A source never prints.

        Args:
            on_problem: Takes each input that cannot be read. Unless it raises, reading goes on.
            on_warning: Takes a line about each thing that was skipped and is no error.
        """


@dataclass(frozen=True, slots=True)
class Files:
    """Files, folders and standard input. They are read together, since one trace may be spread over several."""

    paths: Sequence[str]
    settings: Settings

    def runs(self, on_problem: OnProblem, on_warning: OnWarning) -> Iterator[LoadedRun]:
        return read_files(self.paths, self.settings, on_error=on_problem, on_warning=on_warning)


@dataclass(frozen=True, slots=True)
class StoredRuns:
    """The redacted runs in verdict stores, each with the verdicts that it already has."""

    paths: Sequence[str]
    settings: Settings

    def runs(self, on_problem: OnProblem, on_warning: OnWarning) -> Iterator[LoadedRun]:
        for path in map(Path, self.paths):
            try:
                for trajectory, verdicts in stored_runs(path, self.settings):
                    yield LoadedRun(trajectory, path, verdicts=verdicts)
            except InputError as error:
                on_problem(error)


OpenSource = Callable[[Sequence[str], Settings], Source]
Kinds = Mapping[OpenSource, Callable[[str], bool]]

SOURCES: Kinds = {
    StoredRuns: lambda location: os.path.exists(location) and is_store(Path(location)),  # noqa: PTH110
    Files: lambda _: True,
}
"""Each kind of source, with the test of whether a location is its own. The first that passes is used."""


def open_sources(locations: Iterable[str | os.PathLike[str]], settings: Settings, kinds: Kinds) -> list[Source]:
    """Return the sources for the locations, in order. Neighbouring locations of one kind share a source."""

    def kind_of(location: str) -> OpenSource:
        return next(kind for kind, matches in kinds.items() if matches(location))

    texts = (os.fspath(location) for location in locations)
    return [kind(list(group), settings) for kind, group in groupby(texts, kind_of)]


def is_backend(location: str) -> bool:
    """Whether a location is written as a backend's address, even if it names an unknown one."""
    return bool(re.match(r"\s*\w+\+\w+://", location))


@dataclass(frozen=True, slots=True)
class RunFilter:
    """Which runs are wanted: those that were under way at some time in a range, and that have one of some ids."""

    since_ns: int | None = None
    until_ns: int | None = None
    trace_ids: tuple[str, ...] = ()
    """As the user wrote them. With none, any id will do."""

    @property
    def has_range(self) -> bool:
        return self.since_ns is not None or self.until_ns is not None

    def overlaps(self, start_ns: int, end_ns: int) -> bool:
        return end_ns >= (self.since_ns or 0) and (self.until_ns is None or start_ns < self.until_ns)

    def ids_of(self, run: Trajectory) -> list[str]:
        """Return those of `trace_ids` that name the run or one of its traces, in hex or as a backend shows it."""
        own = {run.id, run.trace_id, *(step.trace_id for step in run.steps)} if self.trace_ids else set()
        return [
            given
            for given in self.trace_ids
            if own & {given, given.lower().removeprefix("0x").zfill(32), hex_id(given.removeprefix("tr-"), 16)}
        ]
