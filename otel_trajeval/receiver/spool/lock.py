"""One receiver to a folder: two would each forward and judge what the other had spooled."""

import sqlite3
from pathlib import Path

from otel_trajeval.errors import ConfigError

FILE = "spool.lock"


def claim(folder: Path) -> sqlite3.Connection:
    """The claim lasts until it is closed or the process dies. SQLite's lock is used because it works everywhere."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / FILE).touch(mode=0o600)
    except OSError as error:
        raise ConfigError(f"{folder}: {error.strerror}. Give --data-dir a folder that you can write to.") from None
    lock = sqlite3.connect(folder / FILE, timeout=1, isolation_level=None, check_same_thread=False)
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        lock.close()
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise ConfigError(f"{folder}: another receiver is using it. Give each its own --data-dir.") from None
        raise ConfigError(f"{folder / FILE}: {error}. Delete the file, or choose another --data-dir.") from None
    return lock
