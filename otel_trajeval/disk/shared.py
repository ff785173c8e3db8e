"""A database that the threads of a long-lived process share, and that a fork does not inherit.

SQLite's file locks stay with the parent. A child that inherits a connection, even one that it never uses, believes
that it holds them, and then loses the writes that it makes through a new one.
"""

import os
import sqlite3
import threading
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from weakref import WeakSet

from otel_trajeval.disk.database import Format, open_database
from otel_trajeval.errors import InputError

PATIENCE_SECONDS = 1.0
"""How long a fork waits for a write that is under way."""


class SharedDatabase:
    """`with` gives the connection to one thread at a time. No path means in memory."""

    def __init__(self, path: Path | None, kind: Format) -> None:
        """Raises InputError. Later failures are sqlite3.Error."""
        self._path, self._kind = path and path.absolute(), kind
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = open_database(path, kind)
        self._is_closed = False
        if path:
            _on_disk().add(self)

    def __enter__(self) -> sqlite3.Connection:
        self._lock.acquire()
        try:
            self._connection = self._connection or self._reopen()
        except BaseException:
            self._lock.release()
            raise
        return self._connection

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._disconnect()

    def hold_disconnected(self, until: ExitStack) -> None:
        if self._lock.acquire(timeout=PATIENCE_SECONDS):
            until.callback(self._lock.release)
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _reopen(self) -> sqlite3.Connection:
        if self._is_closed:
            raise sqlite3.ProgrammingError(f"the {self._kind.name} is closed")
        try:
            return open_database(self._path, self._kind)
        except InputError as error:
            raise sqlite3.OperationalError(str(error)) from None


def disconnected() -> ExitStack:
    """Close every connection to a file, and keep it closed until the result is. Each opens again when it is used."""
    held = ExitStack()
    for database in list(_on_disk()):
        database.hold_disconnected(held)
    return held


@cache
def _on_disk() -> WeakSet[SharedDatabase]:
    """Its first call starts watching for forks."""
    forking = threading.local()

    def before() -> None:
        forking.held = disconnected()

    def after() -> None:
        vars(forking).pop("held", ExitStack()).close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)
    return WeakSet()
