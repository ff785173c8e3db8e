"""Reads paths into runs, and says what was wrong with those that gave none."""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from otel_trajeval.errors import InputError, Loss
from otel_trajeval.ingest import Unread, with_unread
from otel_trajeval.model import Span, Trajectory, Verdict
from otel_trajeval.settings import ReadingSettings
from otel_trajeval.sources.containers import read_items, read_json
from otel_trajeval.sources.formats import FORMATS, FileContext, Item
from otel_trajeval.sources.formats.coding_agents import without_side_files
from otel_trajeval.sources.framing import Document, ReadProblem, Telemetry, UnreadableFile
from otel_trajeval.sources.span_buffer import SpanBuffer
from otel_trajeval.util.text import counted, one_line, printable, well_formed

STDIN = Path("-")
_DATA_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson", ".pb", ".binpb", ".otlp", ".eval", ".traj"})
_COMPRESSED_SUFFIXES = frozenset({".gz", ".zst", ".zstd"})


@dataclass(frozen=True, slots=True)
class InputFile:
    """A file that the user named, or that was found in a folder that they named."""

    path: Path
    in_folder: bool = False

    def __str__(self) -> str:
        return "standard input" if self.path == STDIN else printable(str(self.path))

    @property
    def stem(self) -> str:
        return "stdin" if self.path == STDIN else well_formed(self._uncompressed.stem)

    @property
    def must_be_data(self) -> bool:
        """Whether it is an error if the file cannot be parsed. A folder may hold licences and notes too."""
        return not self.in_folder or self._uncompressed.suffix.lower() in _DATA_SUFFIXES

    @property
    def _uncompressed(self) -> Path:
        return self.path.with_suffix("") if self.path.suffix.lower() in _COMPRESSED_SUFFIXES else self.path

    def open(self) -> AbstractContextManager[IO[bytes]]:
        return nullcontext(sys.stdin.buffer) if self.path == STDIN else self.path.open("rb")


def files_in(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[InputFile]:
    """Yield a folder's files at any depth, in natural order, without hidden files, pipes or links to folders."""
    for parent, folders, names in os.walk(folder, onerror=on_error):
        folders[:] = _visible(folders)
        paths = [path for name in _visible(names) if os.path.isfile(path := Path(parent, name))]  # noqa: PTH113
        yield from (InputFile(path, in_folder=True) for path in without_side_files(paths))


def _visible(names: list[str]) -> list[str]:
    shown = (name for name in names if not name.startswith("."))
    return sorted(shown, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


_SPAN_NAMES_KEPT = 1000
_LOSSES = {
    "broken": Unread("a damaged record of its file"),
    "cut": Unread("the end of its file, which is cut off"),
    "text": Unread("a line of its file that is not JSON"),
    "foreign": Unread("a record of its file that is in no known format"),
}


@dataclass(slots=True)
class FileStats:
    """What a file held, for the messages about its problems."""

    source: InputFile
    runs: int = 0
    spans: int = 0
    logs: int = 0
    from_console: bool = False
    span_names: Counter[str] = field(default_factory=Counter)
    trace_ids: dict[str, None] = field(default_factory=dict)
    first_problems: dict[str, ReadProblem] = field(default_factory=dict)
    problems: Counter[str] = field(default_factory=Counter)
    spread_traces: set[str] = field(default_factory=set)
    """The traces that any of its records may hold a span of."""
    lost_kinds: dict[str, None] = field(default_factory=dict)
    """The kinds of the problems that may have cost a run its steps, and that no run has been told of."""
    skipped_steps: bool = False
    """Whether a record in no known format may have been a run, or a part of one."""

    def add_telemetry(self, telemetry: Telemetry) -> None:
        self.spans += len(telemetry.spans)
        self.logs += len(telemetry.logs)
        self.from_console |= telemetry.from_console
        self.trace_ids.update((span.trace_id, None) for span in telemetry.spans)
        self.trace_ids.update((log.trace_id, None) for log in telemetry.logs)
        if not telemetry.whole_traces:
            self.spread_traces.update(span.trace_id for span in telemetry.spans)
            self.spread_traces.update(log.trace_id for log in telemetry.logs)
        if len(self.span_names) < _SPAN_NAMES_KEPT:
            self.span_names.update(span.name for span in telemetry.spans)

    def add_problem(self, problem: ReadProblem) -> None:
        self.first_problems.setdefault(problem.kind, problem)
        self.problems[problem.kind] += 1
        if problem.may_hold_steps:
            self.lost_kinds[problem.kind] = None
            self.skipped_steps |= problem.kind == "foreign"

    def new_losses(self) -> list[Unread]:
        """Name what was lost since the last call. What an application printed among its spans is no loss."""
        kinds, self.lost_kinds = self.lost_kinds, {}
        return [_LOSSES[kind] for kind in kinds if kind in ("broken", "cut") or not self.from_console]

    @property
    def holds_data(self) -> bool:
        return bool(self.runs or self.spans or self.logs)


def _what_it_held(stats: FileStats) -> tuple[str, str]:
    if not stats.spans:
        return f"holds {counted(stats.logs, 'log record')} and no spans", "Give the file with their spans as well"
    names = ", ".join(one_line(name, 40) for name, _ in stats.span_names.most_common(3))
    held = f"{counted(stats.spans, 'span')} in {counted(len(stats.trace_ids), 'trace')} ({names})"
    return f"holds no agent steps that make a run, only {held}", "Check that the agent's framework is instrumented"


def _is_plainly_a_run(run: Trajectory) -> bool:
    return bool(run.task or run.system or run.final_output or run.trace_id or run.agent)


def known_formats() -> str:
    """Return the advice for input that is in no known format."""
    *names, last = dict.fromkeys(format.name for format in FORMATS)
    return f"Give {', '.join(names)} or {last}"


@dataclass(frozen=True, slots=True)
class LoadedRun:
    """A run as a source gives it."""

    trajectory: Trajectory
    path: Path | None = None
    """The file in which the run begins, or its store."""
    spans: tuple[Span, ...] = ()
    """The spans of all its traces, to which a sink adds the verdict."""
    verdicts: tuple[Verdict, ...] = ()
    """The verdicts that a store already holds on it, oldest first."""


def read_files(
    paths: Iterable[str | Path],
    settings: ReadingSettings,
    *,
    on_error: Callable[[InputError], None],
    on_warning: Callable[[str], None],
) -> Iterator[LoadedRun]:
    """Yield the runs in files, folders and standard input (`-`), in input order.

    Args:
        paths: What to read. One trace may be spread over several files.
        settings: How spans are grouped into runs.
        on_error: Takes each error. Unless it raises, the other files are still read.
        on_warning: Takes a line about each file or record that was skipped or cut off.
    """
    with closing(SpanBuffer(settings)) as buffer:
        yield from _FileReader(buffer, on_error, on_warning).runs(map(Path, paths))


class _FileReader:
    """One pass over a list of paths."""

    def __init__(
        self, buffer: SpanBuffer, on_error: Callable[[InputError], None], on_warning: Callable[[str], None]
    ) -> None:
        self._buffer = buffer
        self._on_error, self._on_warning = on_error, on_warning
        self._errors = 0
        self._folder_of_stem: dict[str, Path] = {}
        self._siblings_read: set[Path] = set()
        self._losses_of_trace: defaultdict[str, list[Unread]] = defaultdict(list)
        # Spans are runs only once every file is read, and whatever follows them waits its turn.
        self._waiting: list[LoadedRun | FileStats] = []

    def runs(self, paths: Iterable[Path]) -> Iterator[LoadedRun]:
        sound_folders: list[tuple[Path, list[FileStats]]] = []
        for path in paths:
            if path != STDIN and os.path.isdir(path):  # noqa: PTH112
                errors, in_folder = self._errors, []
                for source in files_in(path, lambda error: self._unopened(InputFile(Path(error.filename)), error)):
                    in_folder.append(FileStats(source))
                    yield from self._read(in_folder[-1])
                sound_folders += [(path, in_folder)] if errors == self._errors else []
            else:
                yield from self._read(FileStats(InputFile(path)))
        for entry in self._waiting:
            yield from [entry] if isinstance(entry, LoadedRun) else self._runs_from_spans(entry)
        for path, in_folder in sound_folders:
            if not any(stats.runs for stats in in_folder):
                self._fail(InputFile(path), f"no file in this folder holds an agent's run. {known_formats()}")

    def _read(self, stats: FileStats) -> Iterator[LoadedRun]:
        source = stats.source
        if self._siblings_read and source.path.absolute() in self._siblings_read:
            return
        path = None if source.path == STDIN else source.path
        context = FileContext(
            self._name(source), stats.add_problem, path, partial(self._read_sibling, stats), stats.new_losses
        )
        try:
            with source.open() as file:
                for item in read_items(file, context):
                    yield from self._accept(item, stats)
        except OSError as error:
            stats.lost_kinds["broken"] = None
            self._unopened(source, error)
        except UnreadableFile as error:
            stats.lost_kinds["broken"] = None
            self._fail(source, str(error))
        else:
            if stats.holds_data:
                self._report_losses(stats)
            else:
                self._report_nothing_read(stats)
        if losses := stats.new_losses():
            for trace_id in stats.spread_traces:
                self._losses_of_trace[trace_id] += losses
        stats.spread_traces.clear()

    def _read_sibling(self, owner: FileStats, path: Path) -> Iterator[Document]:
        """Yield the documents of a file that a format asks for. Its problems are reported under its own name."""
        self._siblings_read.add(path.absolute())
        stats = FileStats(InputFile(path))
        try:
            with path.open("rb") as file:
                yield from read_json(file, FileContext(path.stem, stats.add_problem))
        except OSError as error:
            stats.lost_kinds["broken"] = None
            self._unopened(stats.source, error)
        except UnreadableFile as error:
            stats.lost_kinds["broken"] = None
            self._fail(stats.source, str(error))
        owner.lost_kinds |= stats.lost_kinds
        self._report_losses(stats)

    def _accept(self, item: Item, stats: FileStats) -> Iterator[LoadedRun]:
        if isinstance(item, ReadProblem):
            stats.add_problem(item)
        elif isinstance(item, Telemetry):
            self._buffer.add(item)
            if not stats.trace_ids and (item.spans or item.logs):
                self._waiting.append(stats)
            stats.add_telemetry(item)
        elif stats.source.in_folder and not _is_plainly_a_run(item):
            stats.add_problem(ReadProblem("foreign", "holds tool calls with no task or answer"))
        elif stats.source.must_be_data or not stats.problems["text"]:
            stats.runs += 1
            if self._waiting:
                self._waiting.append(LoadedRun(item, stats.source.path))
            else:
                yield LoadedRun(item, stats.source.path)

    def _name(self, source: InputFile) -> str:
        """Return the file's stem, after its folder's name if another folder had a file of that name."""
        folder = source.path.absolute().parent
        is_first = self._folder_of_stem.setdefault(source.stem, folder) == folder
        return source.stem if is_first else f"{well_formed(folder.name)}/{source.stem}"

    def _runs_from_spans(self, stats: FileStats) -> Iterator[LoadedRun]:
        for trace_id in stats.trace_ids:
            for run, spans in self._buffer.take(trace_id):
                losses = (loss for span in spans for loss in self._losses_of_trace.get(span.trace_id, ()))
                yield LoadedRun(with_unread(run, losses), stats.source.path, spans)
        stats.runs += sum(map(self._buffer.gave_a_run, stats.trace_ids))
        if not stats.runs and not stats.problems["broken"]:
            self._refuse(stats.source, *_what_it_held(stats))

    def _report_losses(self, stats: FileStats) -> None:
        first, source = stats.first_problems, stats.source
        mistakes = [problem for kind, problem in first.items() if kind in ("broken", "text")]
        if stats.from_console:
            mistakes = [problem for problem in mistakes if problem.kind == "broken"]
        if mistakes:
            others = sum(stats.problems[problem.kind] for problem in mistakes) - 1
            more = f" Other unreadable parts: {others}." if others else ""
            self._fail(source, f"{mistakes[0].message}.{more} The rest was read")
        if "cut" in first:
            self._on_warning(Loss(f"{source}: {first['cut'].message}, so a run may lack its end. The rest was read."))
        if "foreign" in first and not stats.from_console:
            count = stats.problems["foreign"]
            warning = f"{source}: skipped {count} of its records; the first {first['foreign'].message}."
            self._on_warning(Loss(warning) if stats.skipped_steps else warning)

    def _report_nothing_read(self, stats: FileStats) -> None:
        source = stats.source
        problem = next(iter(stats.first_problems.values()), ReadProblem("text", "is empty, or has no spans"))
        if problem.kind == "foreign":
            problem = stats.first_problems.get("broken", problem)
        if not source.must_be_data:
            self._on_warning(f"{source}: skipped: it is not a trace or a chat log.")
        elif problem.kind == "foreign":
            self._refuse(source, problem.message, known_formats())
        elif problem.kind == "cut":
            self._fail(source, f"{problem.message}. Wait until it is written, or export it again")
        else:
            self._fail(source, problem.message if problem.kind == "broken" else f"{problem.message}. {known_formats()}")

    def _refuse(self, source: InputFile, held: str, cure: str) -> None:
        if source.in_folder:
            self._on_warning(f"{source}: skipped: it {held}.")
        else:
            self._fail(source, f"{held}. {cure}")

    def _unopened(self, source: InputFile, error: OSError) -> None:
        self._fail(source, f"{error.strerror or 'cannot be read'}. Check the path and its permissions")

    def _fail(self, source: InputFile, message: str) -> None:
        self._errors += 1
        self._on_error(InputError(f"{source}: {message}."))
