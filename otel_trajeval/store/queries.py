"""Reads verdicts from any mix of stores and JSON Lines files, and their trajectories from stores."""

import io
import json
import sqlite3
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, cast

from otel_trajeval.errors import InputError
from otel_trajeval.judge import restated
from otel_trajeval.model import Trajectory, Verdict, parse
from otel_trajeval.model.verdict import FindingSource
from otel_trajeval.settings import Settings
from otel_trajeval.store.verdicts import (
    FILE,
    FIRST_STORED,
    EvidenceReader,
    cipher_of,
    expired,
    is_store,
    is_version_1,
    opened,
)
from otel_trajeval.util.crypto import Cipher
from otel_trajeval.util.text import well_formed

OnError = Callable[[InputError], None]
RunKey = tuple[str, str | None]
_MAX_BAD_LINES = 5
_HINT = "Give a store, or the output of `trajeval diagnose --format json`."


class Entry(NamedTuple):
    """A verdict, and where it was read from."""

    verdict: Verdict
    stored_ns: int
    """For a JSON line, when its file was written."""
    source: Path
    row: int | None = None
    """Its id in the store. A JSON line has none, and no trajectory."""
    first_stored_ns: int | None = None
    """When the store first got this run. Unlike `stored_ns`, it stays when the run is judged again."""

    @property
    def key(self) -> RunKey:
        return self.verdict.trajectory_id, self.verdict.fingerprints.get("run")


def sources_at(path: Path) -> list[Path]:
    """List the sources at a path. A folder that is not a store stands for the stores and .jsonl files in it."""
    if is_store(path) or not path.is_dir():
        return [path]
    return sorted([*(file.parent for file in path.glob(f"*/{FILE}")), *path.glob("*.jsonl")])


def stores_among(paths: Iterable[Path]) -> list[Path]:
    """List the stores at these paths, leaving out files of verdict lines."""
    return [source for path in paths for source in sources_at(path) if is_store(source)]


def read_entries(paths: Iterable[Path], settings: Settings, on_error: OnError) -> Iterator[Entry]:
    """Every verdict that can be read. `-` is standard input."""
    for path in paths:
        if not (sources := sources_at(path)):
            on_error(InputError(f"{path}: this folder holds no verdicts. {_HINT}"))
        for source in sources:
            try:
                yield from stored_entries(source, settings) if is_store(source) else _from_lines(source, on_error)
            except InputError as error:
                on_error(error)


def with_trajectories(entries: Iterable[Entry], settings: Settings) -> Iterator[tuple[Entry, Trajectory | None]]:
    """Each entry with its run, where a store still has it. Entries come back grouped by source."""
    cipher = cipher_of(settings)
    by_store = defaultdict(list)
    for entry in entries:
        if entry.row is None:
            yield entry, None
        else:
            by_store[entry.source].append((entry, entry.row))
    for source, stored in by_store.items():
        with opened(source) as database:
            evidence = EvidenceReader(database, cipher)
            for entry, row in stored:
                yield entry, evidence.trajectory(row)


def by_run(entries: Iterable[Entry]) -> list[list[Entry]]:
    """The entries of each run, in the order first seen. Within a run they go from the lowest revision to the highest.

    Runs that share an id are told apart by their content, unless one is revised: a revision's content differs too.
    """
    entries = list(entries)
    revised = {entry.verdict.trajectory_id for entry in entries if entry.verdict.revision > 1}
    runs: dict[RunKey, list[Entry]] = defaultdict(list)
    for entry in entries:
        name = entry.verdict.trajectory_id
        runs[(name, None) if name in revised else entry.key].append(entry)
    for name in revised:
        runs[name, None].sort(key=lambda entry: entry.verdict.revision)
    return list(runs.values())


def highest_revision(entries: Sequence[Entry]) -> list[Entry]:
    """Of one run's entries, as `by_run` gives them, those that no revision has superseded."""
    return [entry for entry in entries if entry.verdict.revision == entries[-1].verdict.revision]


def stored_runs(path: Path, settings: Settings) -> Iterator[tuple[Trajectory, tuple[Verdict, ...]]]:
    """Each run once, in the order first stored, with the verdicts of its highest revision from the oldest.

    No read stays open, so the caller may write to the same store.
    """
    cipher = cipher_of(settings)
    with opened(path) as database:
        evidence, kept = EvidenceReader(database, cipher), f"NOT {expired(database)}"
        query = f"{_all_entries(database)} WHERE trajectory_id = ? AND {kept} ORDER BY id"
        names = f"SELECT trajectory_id FROM verdicts WHERE {kept} GROUP BY 1 ORDER BY min(id)"
        for (name,) in database.execute(names).fetchall():
            rows = database.execute(query, (name,)).fetchall()
            for latest in map(highest_revision, by_run(_entries(rows, path, cipher))):
                latest.sort(key=lambda entry: entry.stored_ns)
                if trajectory := evidence.trajectory(cast(int, latest[-1].row)):
                    yield trajectory, tuple(entry.verdict for entry in latest if entry.key == latest[-1].key)


def stored_entries(path: Path, settings: Settings, *, labelled: bool = False, after: int = 0) -> Iterator[Entry]:
    """A store's verdicts whose `row` is above `after`, or only those on a run whose id has a label."""
    cipher = cipher_of(settings)
    with opened(path) as database:
        only = " AND trajectory_id IN (SELECT trajectory_id FROM labels)" if labelled else ""
        # One statement reads one snapshot, whatever a receiver writes meanwhile.
        rows = database.execute(
            f"{_all_entries(database)} WHERE id > ? AND NOT {expired(database)}{only} ORDER BY id", (after,)
        )
        yield from _entries(rows, path, cipher)


def entries_by_row(path: Path, settings: Settings, rows: Sequence[int]) -> Iterator[Entry]:
    """The verdicts with these ids that are still in the store."""
    with opened(path) as database:
        found = database.execute(
            f"{_all_entries(database)} WHERE id IN (SELECT value FROM json_each(?))", (json.dumps(rows),)
        )
        yield from _entries(found, path, cipher_of(settings))


def entries_of_runs(path: Path, settings: Settings, run_ids: Iterable[str]) -> Iterator[Entry]:
    """Every verdict under these ids."""
    with opened(path) as database:
        named = f"trajectory_id IN (SELECT value FROM json_each(?)) AND NOT {expired(database)}"
        query = f"{_all_entries(database)} INDEXED BY verdicts_by_run WHERE {named} ORDER BY id"
        yield from _entries(
            database.execute(query, (json.dumps([*map(well_formed, run_ids)]),)), path, cipher_of(settings)
        )


def recently_unplaced(path: Path, settings: Settings, since_ns: int, until_ns: int) -> Iterator[Verdict]:
    """The verdicts stored in a period that hold a model's finding and are in no issue, the newest first."""
    placed = "SELECT 1 FROM placements WHERE trajectory_id = verdicts.trajectory_id AND run = verdicts.run"
    query = f"SELECT verdict FROM verdicts WHERE stored_ns BETWEEN ? AND ? AND NOT EXISTS ({placed})"
    with opened(path) as database:
        rows = database.execute(f"{query} ORDER BY stored_ns DESC", (since_ns, until_ns))
        yield from verdicts_found_by("judge", (sealed for (sealed,) in rows), cipher_of(settings))


def verdicts_found_by(source: FindingSource, stored: Iterable[bytes], cipher: Cipher) -> Iterator[Verdict]:
    """Parse only the verdicts that hold a finding from this source, since most of a store passes."""
    sign = f'"source":"{source}"'.encode()
    for sealed in stored:
        with suppress(ValueError):  # Readers report a damaged verdict.
            if sign in (data := cipher.open(sealed)):
                yield restated(parse(Verdict, data))


def _all_entries(database: sqlite3.Connection) -> str:
    return f"SELECT id, stored_ns, {'stored_ns' if is_version_1(database) else FIRST_STORED}, verdict FROM verdicts"


def _entries(rows: Iterable[tuple[int, int, int, bytes]], path: Path, cipher: Cipher) -> Iterator[Entry]:
    for row, stored_ns, first_stored_ns, sealed in rows:
        yield Entry(restated(parse(Verdict, cipher.open(sealed))), stored_ns, path, row, first_stored_ns)


def _from_lines(path: Path, on_error: OnError) -> Iterator[Entry]:
    piped = str(path) == "-"
    bad_lines = 0
    try:
        with nullcontext(sys.stdin.buffer) if piped else path.open("rb") as file:
            written_ns = time.time_ns() if piped else path.stat().st_mtime_ns
            encoding = json.detect_encoding(cast(io.BufferedReader, file).peek(4)[:4])
            for number, line in enumerate(io.TextIOWrapper(file, encoding), 1):
                if line.isspace():
                    continue
                try:
                    yield Entry(_verdict_on(line), written_ns, path)
                except ValueError as error:
                    problem = f"{path}:{number}: not a verdict ({error})"
                    if (bad_lines := bad_lines + 1) == _MAX_BAD_LINES:
                        raise InputError(f"{problem}, so the rest is not read. {_HINT}") from None
                    on_error(InputError(f"{problem}. {_HINT}"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text. {_HINT}") from None


def _verdict_on(line: str) -> Verdict:
    """Parse a verdict line. Any program may have written it, so the numbers that reports use are checked."""
    verdict = parse(Verdict, line)
    used, judge = verdict.efficiency, verdict.judge
    if not all(0 <= (share or 0) <= 1 for share in (judge.sample_rate, *verdict.scores.values())):
        raise ValueError("a score or the sample rate is not between 0 and 1")
    sizes = (
        *(verdict.start_ns, used.latency_seconds, used.cost_usd, used.tool_calls, used.retries, used.model_turns),
        *(used.input_tokens, used.output_tokens, judge.cost_usd, judge.calls, judge.input_tokens, judge.output_tokens),
    )
    if not all(0 <= (size or 0) < 2**63 for size in sizes):
        raise ValueError("a time, a count or a cost is out of range")
    return restated(verdict)
