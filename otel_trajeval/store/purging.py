"""Deleting verdicts so that their bytes are gone."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path

from otel_trajeval.disk.database import transaction
from otel_trajeval.errors import InputError
from otel_trajeval.store.schema import oldest_kept, opened


def purge(path: Path, *, before_ns: int | None = None, trace_ids: Iterable[str] = ()) -> int:
    """Delete the verdicts stored before a time or on given traces, with their evidence and labels. Returns how many.

    A run with no trace is named by its own id.
    """
    with opened(path, read_only=False) as database:
        with transaction(database):
            cutoff = max(before_ns or 0, oldest_kept(database))
            deleted = database.execute("DELETE FROM verdicts WHERE stored_ns < ?", (cutoff,)).rowcount
            deleted += database.executemany(
                "DELETE FROM verdicts WHERE trajectory_id = :id"
                " OR id IN (SELECT verdict_id FROM traces WHERE trace_id = :id)",
                [{"id": trace_id} for trace_id in trace_ids],
            ).rowcount
        scrub(database)
    return deleted


def scrub(database: sqlite3.Connection) -> None:
    """Leave no deleted byte in the file or its log."""
    # secure_delete clears a deleted row, but not the copies left behind when it moved between pages.
    database.execute("VACUUM")
    if database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise InputError("a reader keeps the deleted bytes in the database's log. Purge again when it has finished.")
