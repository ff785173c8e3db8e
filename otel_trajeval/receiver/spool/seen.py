"""The keys of recent spans and log records, by which a retry is known, even regrouped or after a restart."""

import sqlite3
import time
from collections.abc import Sequence

from otel_trajeval.receiver.spool.commits import Commits
from otel_trajeval.receiver.spool.reader import SpoolReader
from otel_trajeval.text.jsontext import dumps, loads

GENERATION_SECONDS = 360.0
"""A key is kept for one to two generations. A Collector retries for 300 s. Time while we are down does not count."""
GENERATION_KEYS = 1_000_000
_KEYS_AT_A_TIME = 20_000


class Seen:
    def __init__(self, reader: SpoolReader) -> None:
        self._reader = reader
        self._generation = reader.number("SELECT max(generation) FROM seen")
        self._keys = reader.number(f"SELECT count(*) FROM seen WHERE generation = {self._generation}")
        self._began = time.monotonic()

    def known(self, database: sqlite3.Connection, keys: Sequence[str]) -> dict[str, bool]:
        [found] = database.execute(
            """SELECT json_group_object(key, ours) FROM seen
            WHERE generation IN (:now, :now - 1) AND key IN (SELECT value FROM json_each(:keys))""",
            {"now": self._generation, "keys": dumps(keys)},
        ).fetchone()
        return {key: bool(ours) for key, ours in loads(found).items()}

    def add(self, database: sqlite3.Connection, keys: Sequence[str], *, ours: bool) -> None:
        query = "INSERT OR IGNORE INTO seen SELECT ?, value, ? FROM json_each(?)"
        database.execute(query, (self._generation, ours, dumps(keys)))
        self._keys += len(keys)

    def forget_old(self, commits: Commits) -> None:
        if self._keys >= GENERATION_KEYS or time.monotonic() - self._began >= GENERATION_SECONDS:
            self._generation, self._keys, self._began = self._generation + 1, 0, time.monotonic()
        old = f"SELECT generation, key FROM seen WHERE generation < {self._generation - 1} LIMIT {_KEYS_AT_A_TIME}"
        # A few at a time, so that no request waits long behind the deletion.
        while self._reader.number(f"SELECT EXISTS ({old})"):
            commits.insist(lambda database: database.execute(f"DELETE FROM seen WHERE (generation, key) IN ({old})"))
