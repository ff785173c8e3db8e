"""Approvals, and the calls that may have used them, kept from one trace of a conversation to the next."""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from otel_trajeval.disk.cipher import Cipher
from otel_trajeval.disk.database import Format, open_database, transaction
from otel_trajeval.errors import InputError
from otel_trajeval.model import Record, Trajectory
from otel_trajeval.model.codec import from_json
from otel_trajeval.model.events import APPROVAL, APPROVAL_USE, attributes_for, field_of
from otel_trajeval.policy.timeline import calls_of
from otel_trajeval.settings import Settings
from otel_trajeval.store.purging import scrub
from otel_trajeval.text.jsontext import digest, dumps, loads

logger = logging.getLogger(__name__)

FILE_NAME = "conversations.sqlite3"
MAX_ENTRIES = 200_000
MAX_JOINED = 2_000
FORMAT = Format(
    "conversation log",
    b"TJCV",
    (
        (
            "CREATE TABLE entries (id INTEGER PRIMARY KEY, conversation TEXT NOT NULL, run TEXT NOT NULL,"
            " saved_at REAL NOT NULL, record BLOB NOT NULL)",
            "CREATE INDEX entries_by_conversation ON entries (conversation, run)",
            "CREATE INDEX entries_by_age ON entries (saved_at)",
        ),
    ),
)


class ConversationLog:
    """Safe across threads and processes. With no folder it is kept in memory.

    The oldest entries go first, so an approval is never kept longer than the record of its use.
    """

    def __init__(self, data_dir: Path | None, settings: Settings) -> None:
        key = settings.encryption_key
        self._cipher = Cipher(key.get_secret_value() if key else None)
        self._retention_seconds = settings.retention_days * 86_400
        self._lock = threading.Lock()
        self._connection = open_database(data_dir / FILE_NAME if data_dir else None, FORMAT)

    def join(self, trajectory: Trajectory) -> Trajectory:
        """Remember this run's approvals, and add those of the conversation's earlier runs. It can be repeated."""
        if not trajectory.conversation_id:
            return trajectory
        try:
            others = self._exchange(trajectory, digest(trajectory.conversation_id))
        except (sqlite3.Error, InputError, ValueError) as error:
            logger.warning("the conversation log could not be used (%s)", type(error).__name__)
            # An approval with no fields makes the checks that need one report that they could not be made.
            others = [Record(APPROVAL, {})]
        end = trajectory.end_ns
        present = set(map(dumps, trajectory.records))
        earlier = (record for record in others if end is None or (record.time_ns or 0) <= end)
        joined = [record for record in earlier if dumps(record) not in present]
        return replace(trajectory, records=(*joined, *trajectory.records)) if joined else trajectory

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _exchange(self, run: Trajectory, conversation: str) -> list[Record]:
        place, now = (conversation, digest(run.id)), time.time()
        own = [record for record in run.records if record.name == APPROVAL]
        with self._lock:
            # Most conversations have no approval, and cost no write.
            if not own and not self._others(*place):
                return []
            with transaction(self._connection) as database:
                database.execute("DELETE FROM entries WHERE saved_at < ?", (now - self._retention_seconds,))
                database.execute("DELETE FROM entries WHERE id <= (SELECT max(id) FROM entries) - ?", (MAX_ENTRIES,))
                others = self._others(*place)
                kept = self._read("conversation = ? AND run = ?", place)
                known = {dumps(record) for record in (*kept, *others)}
                fresh = [text for text in map(dumps, (*own, *_uses(run, [*others, *own]))) if text not in known]
                database.executemany(
                    "INSERT INTO entries (conversation, run, saved_at, record) VALUES (?, ?, ?, ?)",
                    [(*place, now, self._cipher.seal(text.encode())) for text in fresh],
                )
        return others

    def _others(self, conversation: str, run: str) -> list[Record]:
        return self._read("conversation = ? AND run != ?", (conversation, run))

    def _read(self, condition: str, place: tuple[str, str]) -> list[Record]:
        rows = self._connection.execute(
            f"SELECT record FROM entries WHERE {condition} ORDER BY id DESC LIMIT {MAX_JOINED}", place
        ).fetchall()
        return [from_json(Record, loads(self._cipher.open(sealed))) for (sealed,) in reversed(rows)]


def purge(data_dir: Path, *, before_ns: int | None = None, trace_ids: Iterable[str] = ()) -> int:
    """Delete the entries saved before a time, or by given runs. Returns how many.

    A run takes its whole conversation with it, or deleting the record of a use would make the approval good again.
    """
    if not (data_dir / FILE_NAME).exists():
        return 0
    with closing(open_database(data_dir / FILE_NAME, FORMAT)) as database:
        with transaction(database):
            database.execute("DELETE FROM entries WHERE saved_at < ?", ((before_ns or 0) / 1e9,))
            database.executemany(
                "DELETE FROM entries WHERE conversation IN (SELECT conversation FROM entries WHERE run = ?)",
                [(digest(trace_id),) for trace_id in trace_ids],
            )
        deleted = database.total_changes
        scrub(database)
    return deleted


def _uses(run: Trajectory, records: Sequence[Record]) -> Iterator[Record]:
    """Which approval a call spent is for the policy to say, so every call that matches one is kept."""
    approved = {(field_of(record, "tool"), field_of(record, "arguments_digest")) for record in records}
    for call in calls_of(run):
        if call.ran and (call.tool, call.digest) in approved:
            use = {"tool": call.tool, "arguments_digest": call.digest, "step_id": call.step.step_id}
            yield Record(
                APPROVAL_USE, attributes_for(APPROVAL_USE, use), call.latest_ns, call.step.span_id, run.trace_id
            )
