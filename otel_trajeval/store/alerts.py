"""What a webhook was last told of each issue. It is in the store, so a restart or another process repeats nothing."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from otel_trajeval.model import Verdict
from otel_trajeval.settings import Settings
from otel_trajeval.store.queries import verdicts_found_by
from otel_trajeval.store.sqlite import SharedDatabase, transaction
from otel_trajeval.store.verdicts import FORMAT, cipher_of, store_file

_PAGE = 200


class LastAlert(NamedTuple):
    sent_ns: int
    resolved_ns: int | None
    """The resolution that was reported not to have held, if any was."""


class AlertLog:
    """The first to open it on a store notes what the store held, since no alert is due for that.

    Raises:
        InputError: The store cannot be opened. Later failures are sqlite3.Error.
    """

    def __init__(self, store: Path, settings: Settings) -> None:
        self._cipher = cipher_of(settings)
        self._database = SharedDatabase(store_file(store), FORMAT)
        with self._database as database, transaction(database):
            first = "INSERT OR IGNORE INTO properties SELECT 'alerts_unread_rows', coalesce(max(id), 0) FROM verdicts"
            self.is_first = bool(database.execute(first).rowcount)
            if self.is_first:
                database.execute("INSERT OR IGNORE INTO alerts SELECT id, 0, NULL FROM issues")

    @contextmanager
    def changing(self) -> Iterator["AlertRows"]:
        """Open a transaction, so that of two processes only one finds an alert due."""
        with self._database as database, transaction(database):
            yield AlertRows(database)

    @contextmanager
    def delaying_forks(self) -> Iterator[None]:
        """Make a fork wait while the store is read through another connection, which a child must not inherit."""
        with self._database:
            yield

    def earlier_findings(self) -> Iterator[Verdict]:
        """Yield the verdicts with a detector's finding from before alerts were on, until `note_earlier` is called."""
        with self._database as database:
            [last] = database.execute("SELECT value FROM properties WHERE name = 'alerts_unread_rows'").fetchone()
        query = f"SELECT id, verdict FROM verdicts WHERE id <= ? ORDER BY id DESC LIMIT {_PAGE}"
        while last > 0:
            with self._database as database:
                rows = database.execute(query, (last,)).fetchall()
            last = rows[-1][0] - 1 if rows else 0
            yield from verdicts_found_by("offline", (sealed for _, sealed in rows), self._cipher)

    def note_earlier(self, issue_ids: Iterable[str]) -> None:
        with self._database as database, transaction(database):
            database.executemany("INSERT OR IGNORE INTO alerts VALUES (?, 0, NULL)", [(name,) for name in issue_ids])
            database.execute("UPDATE properties SET value = 0 WHERE name = 'alerts_unread_rows'")

    def close(self) -> None:
        self._database.close()


class AlertRows:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def get(self, issue_id: str) -> LastAlert | None:
        row = self._database.execute("SELECT sent_ns, resolved_ns FROM alerts WHERE issue = ?", (issue_id,)).fetchone()
        return LastAlert(*row) if row else None

    def set(self, issue_id: str, last: LastAlert | None) -> None:
        if last:
            self._database.execute("REPLACE INTO alerts VALUES (?, ?, ?)", (issue_id, *last))
        else:
            self._database.execute("DELETE FROM alerts WHERE issue = ?", (issue_id,))
