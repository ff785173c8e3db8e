"""Reads paths into runs, and says what was wrong with those that gave none."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from otel_trajeval.errors import InputError
from otel_trajeval.ingest.files.formats import read_items
from otel_trajeval.ingest.files.items import Flaw, Telemetry, Unreadable
from otel_trajeval.ingest.files.paths import STDIN, InputFile, files_in
from otel_trajeval.ingest.files.shelf import Shelf
from otel_trajeval.ingest.files.tally import Tally, what_it_held
from otel_trajeval.model import Trajectory, Verdict
from otel_trajeval.settings.reading import ReadingSettings
from otel_trajeval.text.safe import well_formed
from otel_trajeval.traces.span import Span

_CURE = "Give an OTLP, Jaeger, Tempo or console export, or a chat log"


@dataclass(frozen=True, slots=True)
class Run:
    trajectory: Trajectory
    path: Path
    """The file in which it begins."""
    spans: tuple[Span, ...] = ()
    verdicts: tuple[Verdict, ...] = ()
    """Those that a store already holds on it, oldest first."""


def read_files(
    paths: Iterable[str | Path],
    settings: ReadingSettings,
    *,
    on_error: Callable[[InputError], None],
    on_warning: Callable[[str], None],
) -> Iterator[Run]:
    """The runs in files, folders and standard input (`-`), in input order. One bad file does not stop the rest."""
    with closing(Shelf(settings)) as shelf:
        yield from _Reading(shelf, on_error, on_warning).runs(map(Path, paths))


class _Reading:
    def __init__(self, shelf: Shelf, on_error: Callable[[InputError], None], on_warning: Callable[[str], None]) -> None:
        self._shelf = shelf
        self._on_error, self._on_warning = on_error, on_warning
        self._errors = 0
        self._folder_of_stem: dict[str, Path] = {}
        # Spans are runs only once every file is read, and whatever follows them waits its turn.
        self._waiting: list[Run | Tally] = []

    def runs(self, paths: Iterable[Path]) -> Iterator[Run]:
        quiet_folders: list[tuple[Path, list[Tally]]] = []
        for path in paths:
            if path != STDIN and os.path.isdir(path):  # noqa: PTH112
                errors, tallies = self._errors, []
                for source in files_in(path, lambda error: self._unopened(InputFile(Path(error.filename)), error)):
                    tallies.append(Tally(source))
                    yield from self._read(tallies[-1])
                quiet_folders += [(path, tallies)] if errors == self._errors else []
            else:
                yield from self._read(Tally(InputFile(path)))
        for entry in self._waiting:
            yield from [entry] if isinstance(entry, Run) else self._runs_from_spans(entry)
        for path, tallies in quiet_folders:
            if not any(tally.runs for tally in tallies):
                self._fail(InputFile(path), f"no file in this folder holds an agent's run. {_CURE}")

    def _read(self, tally: Tally) -> Iterator[Run]:
        source = tally.source
        try:
            with source.open() as file:
                for item in read_items(file, self._name(source)):
                    yield from self._accept(item, tally)
        except OSError as error:
            self._unopened(source, error)
        except Unreadable as error:
            self._fail(source, str(error))
        else:
            if tally.holds_data:
                self._report_losses(tally)
            else:
                self._report_nothing_read(tally)

    def _accept(self, item: Telemetry | Trajectory | Flaw, tally: Tally) -> Iterator[Run]:
        if isinstance(item, Flaw):
            tally.add_flaw(item)
        elif isinstance(item, Telemetry):
            self._shelf.add(item)
            if not tally.trace_ids and (item.spans or item.logs):
                self._waiting.append(tally)
            tally.add_telemetry(item)
        elif tally.source.in_folder and not (item.task or item.system or item.final_output or item.trace_id):
            tally.add_flaw(Flaw("foreign", "holds tool calls with no task or answer"))
        elif tally.source.must_be_data or not tally.flaws["text"]:
            tally.runs += 1
            if self._waiting:
                self._waiting.append(Run(item, tally.source.path))
            else:
                yield Run(item, tally.source.path)

    def _name(self, source: InputFile) -> str:
        """The file's stem, with its folder where another folder has had a file of that name."""
        folder = source.path.absolute().parent
        is_first = self._folder_of_stem.setdefault(source.stem, folder) == folder
        return source.stem if is_first else f"{well_formed(folder.name)}/{source.stem}"

    def _runs_from_spans(self, tally: Tally) -> Iterator[Run]:
        for trace_id in tally.trace_ids:
            yield from (Run(run, tally.source.path, spans) for run, spans in self._shelf.take(trace_id))
        tally.runs += sum(map(self._shelf.gave_a_run, tally.trace_ids))
        if not tally.runs and not tally.flaws["broken"]:
            self._refuse(tally.source, *what_it_held(tally))

    def _report_losses(self, tally: Tally) -> None:
        first, source = tally.first_flaws, tally.source
        mistakes = [flaw for kind, flaw in first.items() if kind in ("broken", "text")]
        if tally.from_console:
            mistakes = [flaw for flaw in mistakes if flaw.kind == "broken"]
        if mistakes:
            others = sum(tally.flaws[flaw.kind] for flaw in mistakes) - 1
            more = f" Other unreadable parts: {others}." if others else ""
            self._fail(source, f"{mistakes[0].message}.{more} The rest was read")
        if "cut" in first:
            self._on_warning(f"{source}: {first['cut'].message}, so a run may lack its end. The rest was read.")
        if "foreign" in first and not tally.from_console:
            count = tally.flaws["foreign"]
            self._on_warning(f"{source}: skipped {count} of its records; the first {first['foreign'].message}.")

    def _report_nothing_read(self, tally: Tally) -> None:
        source, flaw = tally.source, next(iter(tally.first_flaws.values()), Flaw("text", "is empty, or has no spans"))
        if flaw.kind == "foreign":
            flaw = tally.first_flaws.get("broken", flaw)
        if not source.must_be_data:
            self._on_warning(f"{source}: skipped: it is not a trace or a chat log.")
        elif flaw.kind == "foreign":
            self._refuse(source, flaw.message, _CURE)
        elif flaw.kind == "cut":
            self._fail(source, f"{flaw.message}. Wait until it is written, or export it again")
        else:
            self._fail(source, flaw.message if flaw.kind == "broken" else f"{flaw.message}. {_CURE}")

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
