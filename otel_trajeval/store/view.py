"""A store's verdicts held in memory, for a reader that lives long and must follow what other processes write."""

import time
from contextlib import suppress
from pathlib import Path

from otel_trajeval.settings import Settings
from otel_trajeval.store.queries import Entry, entries_by_row
from otel_trajeval.store.verdicts import expired, is_store, opened, store_file

_SETTLE_NS = 2 * 10**9
"""A file's time can be this coarse, so a file that changed more recently may change again and keep its time."""
_RECHECK_NS = 30 * 10**9
"""A verdict expires without any write, so the rows are listed again after this long."""


class StoreView:
    """The verdicts of one store, each decoded once. A store that does not exist yet is empty."""

    def __init__(self, path: Path, settings: Settings) -> None:
        self._path, self._settings = path, settings
        self._held: dict[tuple[int, int], Entry] = {}
        self._files: list[tuple[int, int]] = []
        self._read_ns = 0

    def is_stale(self) -> bool:
        """Whether anything in the store may have changed since `read`. This does not open the store."""
        files = self._file_states()
        settled = all(changed_ns + _SETTLE_NS < self._read_ns for changed_ns, _ in files)
        return files != self._files or not settled or time.time_ns() - self._read_ns > _RECHECK_NS

    def read(self) -> list[Entry]:
        """Return the unexpired verdicts, oldest first. One that was read before is the same object.

        Raises:
            InputError: The store cannot be read.
        """
        files, read_ns, rows = self._file_states(), time.time_ns(), []
        if is_store(self._path):
            with opened(self._path) as database:
                # A writer makes the file first and its tables a moment later.
                if database.execute("PRAGMA user_version").fetchone()[0]:
                    rows = database.execute(
                        f"SELECT id, stored_ns FROM verdicts WHERE NOT {expired(database)}"
                    ).fetchall()
        rows.sort()
        if new := [row[0] for row in rows if row not in self._held]:
            for entry in entries_by_row(self._path, self._settings, new):
                self._held[entry.row or 0, entry.stored_ns] = entry
        self._held = {row: self._held[row] for row in rows if row in self._held}
        self._files, self._read_ns = files, read_ns
        return list(self._held.values())

    def _file_states(self) -> list[tuple[int, int]]:
        states = []
        for suffix in ("", "-wal"):
            with suppress(OSError):
                status = Path(f"{store_file(self._path)}{suffix}").stat()
                # A reader makes an empty log, which is no change.
                states += [(status.st_mtime_ns, status.st_size)] if status.st_size else []
        return states
