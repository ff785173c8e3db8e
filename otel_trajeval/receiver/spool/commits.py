"""Group commit: the changes of all the threads that are waiting share one transaction, and so one sync."""

import sqlite3
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from otel_trajeval.disk.database import open_database, transaction
from otel_trajeval.errors import TrajevalError
from otel_trajeval.receiver.complaints import complain
from otel_trajeval.receiver.spool.format import FORMAT

R = TypeVar("R")
Change = Callable[[sqlite3.Connection], R]

RETRY_SECONDS = 1.0


class SpoolError(TrajevalError):
    """The spool cannot take a change now."""


class Commits:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = open_database(path, FORMAT)
        self._database.executescript(f"PRAGMA secure_delete = FAST; PRAGMA journal_size_limit = {4 << 20}")
        self._waiting: deque[tuple[Change[Any], Future[Any]]] = deque()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self.count = 0

    def write(self, change: Change[R]) -> R:
        """Returns once the change is on disk. Raises SpoolError."""
        outcome: Future[R] = Future()
        self._waiting.append((change, outcome))
        with self._lock:
            if not outcome.done():
                self._commit([self._waiting.popleft() for _ in range(len(self._waiting))])
        return outcome.result()

    def insist(self, change: Change[R]) -> R:
        """Write, waiting out a full disk. Raises SpoolError only when the spool is closed."""
        while True:
            try:
                return self.write(change)
            except SpoolError:
                if self._closed.wait(RETRY_SECONDS):
                    raise

    def tidy(self, script: str) -> None:
        """Run statements that cannot be in a transaction, and that can wait for another time if they fail."""
        with self._lock:
            try:
                self._database.executescript(script)
            except sqlite3.Error as error:
                self._complain(error)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._database.close()

    def _commit(self, group: list[tuple[Change[Any], Future[Any]]]) -> None:
        try:
            with transaction(self._database):
                results = [change(self._database) for change, _ in group]
        except Exception as error:
            self._complain(error)
            for _, outcome in group:
                outcome.set_exception(SpoolError("the spool cannot be written"))
        else:
            self.count += 1
            for (_, outcome), result in zip(group, results, strict=True):
                outcome.set_result(result)

    def _complain(self, error: Exception) -> None:
        if not self._closed.is_set():
            complain(f"{self._path}: cannot write: {error}. Senders are told to retry. Check the disk's free space.")
