"""When stored content expires, and deleting it so that its bytes are gone."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from otel_trajeval.disk.database import Format, open_database, transaction
from otel_trajeval.errors import InputError

DAY_NS = 86_400 * 10**9


def oldest_kept_ns(retention_days: float) -> int:
    """Whatever was stored before this time has expired."""
    return max(time.time_ns() - int(retention_days * DAY_NS), 0)


@contextmanager
def erasing(path: Path, kind: Format) -> Iterator[sqlite3.Connection]:
    """A transaction after which no deleted byte is left in the file or its log."""
    with closing(open_database(path, kind)) as database:
        try:
            with transaction(database):
                yield database
            # secure_delete clears a deleted row, but not the copies left behind when it moved between pages.
            database.execute("VACUUM")
            is_being_read = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        except sqlite3.Error as error:
            raise InputError(f"{path}: {error}. Check the disk and who else is writing, and purge again.") from None
    if is_being_read:
        raise InputError(f"{path}: a reader keeps the deleted bytes in its log. Purge again when it has finished.")
