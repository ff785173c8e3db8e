"""What all the SQLite files share: opening and migrating, sharing between threads, expiry and erasure.

Each file carries its kind and format version, and only its owner can read it.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from weakref import WeakSet

from otel_trajeval.errors import InputError

BUSY_SECONDS = 30.0

# Two ways to read where SQLite cannot create its -wal and -shm files. Neither takes a lock. In exclusive locking mode
# the log's index is built in memory. `immutable` would ignore a log, so it is only for a file that has none.
_NO_LOG = "mode=ro&immutable=1"
_LOG_WITHOUT_INDEX = f"mode=ro&vfs={'win32' if os.name == 'nt' else 'unix'}-none"


@dataclass(frozen=True)
class Format:
    """A kind of database. Its version is the number of its migrations, so a released migration is never edited."""

    name: str
    tag: bytes
    """Four bytes, kept as SQLite's application id."""
    migrations: tuple[tuple[str, ...], ...]
    """The statements that lead from each version to the next, starting from an empty file."""
    secure_delete: bool = False
    """Whether a deleted row is overwritten."""

    @property
    def application_id(self) -> int:
        return int.from_bytes(self.tag, "big")


def open_database(path: Path | None, kind: Format, *, read_only: bool = False) -> sqlite3.Connection:
    """Open a database, creating or upgrading it unless `read_only`. No path means in memory.

    The connection is in autocommit mode, and may be used from any thread under the caller's lock.
    """
    connection = None
    try:
        if path and not read_only:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Only if absent: closing any descriptor of an open database drops this process's locks on it.
            if not path.exists():
                os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
        access = _read_access(path) if path and read_only else "mode=rw"
        target = f"{path.absolute().as_uri()}?{access}" if path else ":memory:"
        connection = sqlite3.connect(
            target, uri=True, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        if access == _LOG_WITHOUT_INDEX:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        version = _version(connection, path, kind)
        if kind.secure_delete:
            connection.execute("PRAGMA secure_delete = ON")
        if not read_only:
            _prepare_for_writing(connection, new=version == 0)
            if version < len(kind.migrations):
                _migrate(connection, path, kind)
        return connection
    except (OSError, sqlite3.Error, InputError) as error:
        if connection:
            connection.close()
        if isinstance(error, InputError):
            raise
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{path}: cannot open the {kind.name}: {cause}. Check the path and its owner.") from None


@contextmanager
def reading(path: Path, kind: Format) -> Iterator[sqlite3.Connection]:
    """A connection that only reads. It works on a read-only mount, and writes nothing there.

    Raises InputError if it had to read without a lock and a writer changed the file meanwhile.
    """
    before = _last_change(path) if _read_access(path) in (_NO_LOG, _LOG_WITHOUT_INDEX) else None
    try:
        with closing(open_database(path, kind, read_only=True)) as connection:
            yield connection
    finally:
        if before and before != _last_change(path):
            raise InputError(f"{path}: a writer changed the {kind.name} while it was being read. Try again.")


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """Take the write lock at once, so that what is read inside still holds at commit."""
    connection.execute("BEGIN IMMEDIATE")
    try:
        yield connection
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def is_writable(path: Path) -> bool:
    """Whether a database and its folder are meant to be written. The mode counts too, as root can write anywhere."""
    return all(os.access(part, os.W_OK) and part.stat().st_mode & 0o222 for part in (path, path.parent))


def _read_access(path: Path) -> str:
    """The URI parameters with which to read all of a database, creating no file where it is not meant to be written."""
    path = path.resolve()
    if not path.exists() or is_writable(path):
        return "mode=ro"
    log = Path(f"{path}-wal")
    if log.exists() and Path(f"{path}-shm").exists():
        return "mode=ro&readonly_shm=1"
    return _LOG_WITHOUT_INDEX if log.exists() and log.stat().st_size else _NO_LOG


def _last_change(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


def _version(connection: sqlite3.Connection, path: Path | None, kind: Format) -> int:
    application_id, version, tables = connection.execute(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application_id != kind.application_id:
        raise InputError(f"{path}: this SQLite file is not a trajeval {kind.name}. Choose another path.")
    if version > len(kind.migrations):
        raise InputError(
            f"{path}: this {kind.name} has format version {version}, and this release reads up to "
            f"{len(kind.migrations)}. Upgrade otel-trajeval."
        )
    return int(version)


def _prepare_for_writing(connection: sqlite3.Connection, *, new: bool) -> None:
    # SQLite does not wait for a lock while changing the journal mode, and two processes may start together.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            if new:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    connection.execute("PRAGMA synchronous = FULL")


def _migrate(connection: sqlite3.Connection, path: Path | None, kind: Format) -> None:
    with transaction(connection):
        for migration in kind.migrations[_version(connection, path, kind) :]:
            for statement in migration:
                connection.execute(statement)
        connection.execute(f"PRAGMA application_id = {kind.application_id}")
        connection.execute(f"PRAGMA user_version = {len(kind.migrations)}")


FORK_WAIT_SECONDS = 1.0
"""How long a fork waits for a write that is under way."""


class SharedDatabase:
    """A database that threads share. `with` gives the connection to one at a time.

    It is disconnected around a fork. SQLite's file locks stay with the parent, so a child that inherited a connection
    would believe that it held them, and would lose the writes that it made through a new one.
    """

    def __init__(self, path: Path | None, kind: Format) -> None:
        """Open the file, or memory if there is no path. Raises InputError. Later failures are sqlite3.Error."""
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
        """Close the connection, and keep other threads from opening it again until `until` is closed."""
        if self._lock.acquire(timeout=FORK_WAIT_SECONDS):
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
    """Return the shared databases that are files. The first call registers the fork hooks."""
    forking = threading.local()

    def before() -> None:
        forking.held = disconnected()

    def after() -> None:
        vars(forking).pop("held", ExitStack()).close()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)
    return WeakSet()


DAY_NS = 86_400 * 10**9


def oldest_kept_ns(retention_days: float) -> int:
    """Return the time before which stored content has expired."""
    return max(time.time_ns() - int(retention_days * DAY_NS), 0)


def expire(database: sqlite3.Connection, table: str, retention_days: float, max_rows: int) -> None:
    """Delete the rows of `table` whose `stored_ns` is past the retention, and all but the newest `max_rows`."""
    database.execute(f"DELETE FROM {table} WHERE stored_ns < ?", (oldest_kept_ns(retention_days),))
    database.execute(f"DELETE FROM {table} WHERE rowid <= (SELECT max(rowid) FROM {table}) - ?", (max_rows,))


def purge_rows(path: Path, kind: Format, table: str, *, before_ns: int, condition: str, runs: Iterable[str]) -> int:
    """Erase the rows stored before a time, and those that meet `condition` for a `:run`. Return how many."""
    if not path.exists():
        return 0
    with erasing(path, kind) as database:
        old = database.execute(f"DELETE FROM {table} WHERE stored_ns < ?", (before_ns,))
        named = database.executemany(f"DELETE FROM {table} WHERE {condition}", [{"run": run} for run in runs])
        return old.rowcount + named.rowcount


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


def state_dir() -> Path:
    """Return the folder for state when the user names none."""
    # The XDG specification has a relative path ignored. It would give each working directory a spend cap of its own.
    named = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (named if named.is_absolute() else Path.home() / ".local" / "state") / "trajeval"
