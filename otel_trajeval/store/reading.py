"""Verdicts from any mix of stores and JSON lines, and their runs from stores."""

import io
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple, cast

from otel_trajeval.errors import InputError
from otel_trajeval.model import Trajectory, Verdict
from otel_trajeval.model.codec import parse
from otel_trajeval.settings import Settings
from otel_trajeval.store.evidence import EvidenceReader
from otel_trajeval.store.schema import FILE, cipher_of, is_store, oldest_kept, opened

OnError = Callable[[InputError], None]
RunKey = tuple[str, str | None]
_MAX_BAD_LINES = 5
_CURE = "Give a store, or the output of `trajeval diagnose --format json`."


class Entry(NamedTuple):
    verdict: Verdict
    stored_ns: int
    """For a JSON line, when its file was written."""
    source: Path
    row: int | None = None
    """Its id in the store. A JSON line has none, and no trajectory."""

    @property
    def key(self) -> RunKey:
        return self.verdict.trajectory_id, self.verdict.fingerprints.get("run")


def sources_at(path: Path) -> list[Path]:
    """A folder that is not itself a store stands for the stores and .jsonl files in it."""
    if is_store(path) or not path.is_dir():
        return [path]
    return sorted([*(file.parent for file in path.glob(f"*/{FILE}")), *path.glob("*.jsonl")])


def read_entries(paths: Iterable[Path], settings: Settings, on_error: OnError) -> Iterator[Entry]:
    """Every verdict that can be read. `-` is standard input."""
    for path in paths:
        if not (sources := sources_at(path)):
            on_error(InputError(f"{path}: this folder holds no verdicts. {_CURE}"))
        for source in sources:
            try:
                yield from _from_store(source, settings) if is_store(source) else _from_lines(source, on_error)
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


def stored_runs(path: Path, settings: Settings) -> Iterator[tuple[Trajectory, tuple[Verdict, ...]]]:
    """Each run once, in the order first stored, with its verdicts from the oldest.

    No read stays open, so the caller may write to the same store.
    """
    cipher = cipher_of(settings)
    with opened(path) as database:
        evidence, oldest = EvidenceReader(database, cipher), oldest_kept(database)
        keys = "SELECT trajectory_id, run FROM verdicts WHERE stored_ns >= ? GROUP BY 1, 2 ORDER BY min(id)"
        query = "SELECT id, verdict FROM verdicts WHERE trajectory_id = ? AND run = ? AND stored_ns >= ? ORDER BY id"
        for key in database.execute(keys, (oldest,)).fetchall():
            rows = database.execute(query, (*key, oldest)).fetchall()
            if rows and (trajectory := evidence.trajectory(rows[-1][0])):
                yield trajectory, tuple(parse(Verdict, cipher.open(sealed)) for _, sealed in rows)


def _from_store(path: Path, settings: Settings) -> Iterator[Entry]:
    cipher = cipher_of(settings)
    with opened(path) as database:
        # One statement reads one snapshot, whatever a receiver writes meanwhile.
        # The + keeps SQLite from using the index on age, after which it would have to sort.
        query = "SELECT id, stored_ns, verdict FROM verdicts WHERE +stored_ns >= ? ORDER BY id"
        for row, stored_ns, sealed in database.execute(query, (oldest_kept(database),)):
            yield Entry(parse(Verdict, cipher.open(sealed)), stored_ns, path, row)


def _from_lines(path: Path, on_error: OnError) -> Iterator[Entry]:
    piped = str(path) == "-"
    bad_lines = 0
    try:
        with nullcontext(sys.stdin.buffer) if piped else path.open("rb") as file:
            written_ns = time.time_ns() if piped else path.stat().st_mtime_ns
            for number, line in enumerate(_decoded(cast(io.BufferedReader, file)), 1):
                if line.isspace():
                    continue
                try:
                    yield Entry(_verdict_on(line), written_ns, path)
                except ValueError as error:
                    problem = f"{path}:{number}: not a verdict ({error})"
                    if (bad_lines := bad_lines + 1) == _MAX_BAD_LINES:
                        raise InputError(f"{problem}, so the rest is not read. {_CURE}") from None
                    on_error(InputError(f"{problem}. {_CURE}"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text. {_CURE}") from None


def _verdict_on(line: str) -> Verdict:
    """Any program may have written the line, so the numbers that reports compute with are checked."""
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
    return verdict


def _decoded(file: io.BufferedReader) -> io.TextIOWrapper:
    """Windows PowerShell's `>` writes UTF-16."""
    return io.TextIOWrapper(file, "utf-16" if file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
