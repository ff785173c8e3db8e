"""What is remembered of a backend's traces, on disk so that memory stays flat. It holds only ids, hashes and times.

`--follow` keeps the file. Any other reading has a temporary one.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from otel_trajeval.errors import InputError
from otel_trajeval.sources.approvals import LoneApprovals
from otel_trajeval.store import Format, SharedDatabase, transaction
from otel_trajeval.util.json import digest

_VERSION_1 = (
    "CREATE TABLE links (key INTEGER, trace_id TEXT, PRIMARY KEY (key, trace_id)) WITHOUT ROWID",
    "CREATE INDEX links_by_trace ON links (trace_id)",
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY, content INTEGER NOT NULL, revision INTEGER NOT NULL, retry_ns INTEGER
    )""",
    "CREATE TABLE position (id INTEGER PRIMARY KEY, since_ns INTEGER NOT NULL, read_ns INTEGER NOT NULL)",
)
FORMAT = Format("follow state", b"TJfo", (_VERSION_1,))

_LINKED = """WITH RECURSIVE found(trace_id) AS (
    VALUES (?) UNION SELECT other.trace_id FROM found JOIN links USING (trace_id) JOIN links AS other USING (key)
) SELECT trace_id FROM found"""


class Judged(NamedTuple):
    """A run that has had its verdict."""

    content: int
    """The `short_hash` of what was read of it."""
    revision: int
    retry_ns: int | None = None
    """When to try again, if the judge could not be reached."""


class Position(NamedTuple):
    """The time range in which every finished run has had its verdict."""

    since_ns: int
    read_ns: int


def short_hash(value: object) -> int:
    """Hash strings, numbers and tuples of them to one of SQLite's integers, alike in every process."""
    return int(digest(ascii(value))[:15], 16)


class TraceIndex:
    """Which traces belong together, which runs were judged, and how far the backend was read. Threads may share it.

    Every method raises InputError if the file cannot be used.
    """

    def __init__(self, path: Path) -> None:
        self.approvals = LoneApprovals()
        """These name people, so they stay in memory."""
        self.path = path
        self._database = SharedDatabase(path, FORMAT)

    def link(self, keys: Mapping[str, Iterable[object]]) -> None:
        """Record each trace's keys. Traces that share one must be read together."""
        rows = [(short_hash(key), trace_id) for trace_id, own in keys.items() for key in own]
        with self._open() as database, transaction(database):
            database.executemany("INSERT OR IGNORE INTO links VALUES (?, ?)", rows)

    def linked(self, trace_id: str) -> list[str]:
        """Return a trace with all that are linked to it, directly or through others."""
        return [found for (found,) in self._rows(_LINKED, trace_id)]

    def judged(self, run_id: str) -> Judged | None:
        rows = self._rows("SELECT content, revision, retry_ns FROM runs WHERE id = ?", short_hash(run_id))
        return Judged._make(rows[0]) if rows else None

    def set_judged(self, run_id: str, judged: Judged) -> None:
        self._rows("INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?)", short_hash(run_id), *judged)

    def remember(self, key: tuple[str, ...], number: int) -> None:
        """Keep one more number about a run, in a row of its own."""
        self._rows("INSERT OR REPLACE INTO runs VALUES (?, ?, 0, NULL)", short_hash(key), number)

    def recall(self, key: tuple[str, ...]) -> int | None:
        return next(
            (number for (number,) in self._rows("SELECT content FROM runs WHERE id = ?", short_hash(key))), None
        )

    def keep_first(self, key: tuple[str, ...], number: int) -> int:
        """Return the number that is kept under a key, which is this one if there was none."""
        if (kept := self.recall(key)) is not None:
            return kept
        self.remember(key, number)
        return number

    def forget_below(self, number: int) -> None:
        """Delete the smaller numbers, from a file that keeps only times."""
        self._rows("DELETE FROM runs WHERE content < ?", number)

    def position(self) -> Position | None:
        return next(map(Position._make, self._rows("SELECT since_ns, read_ns FROM position")), None)

    def set_position(self, position: Position) -> None:
        self._rows("INSERT OR REPLACE INTO position VALUES (1, ?, ?)", *position)

    def close(self) -> None:
        self._database.close()

    def _rows(self, statement: str, *values: object) -> Sequence[sqlite3.Row]:
        with self._open() as database:
            return database.execute(statement, values).fetchall()

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database as database:
                yield database
        except sqlite3.Error as error:
            raise InputError(f"{self.path}: {error}. Check the disk, and run the command again.") from None
