"""Every change to the spool. Each method is one transaction, so a kill leaves all of it or none."""

import json
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from otel_trajeval.errors import InputError
from otel_trajeval.otlp import LOGS, TRACES
from otel_trajeval.receiver.spool.commits import GroupCommit, SeenKeys, SpoolError
from otel_trajeval.receiver.spool.reader import SpoolReader
from otel_trajeval.receiver.spool.schema import (
    FILE,
    FORMAT,
    BodyCodec,
    DeferReason,
    EncodedVerdict,
    IncomingRequest,
    OutboxRow,
    TracePart,
    claim,
)
from otel_trajeval.settings import Settings
from otel_trajeval.store import open_database

ROW_BYTES = 100
"""About what a row costs beside its body, so that tiny requests count against the limit too."""
DISK_RESERVE_BYTES = 64 << 20
"""How much of the disk is left free, for verdicts and for other programs."""
MAX_JUDGED, MAX_RECORDS = 500_000, 100_000
"""How many judged traces and revisable verdicts are kept. A forgotten trace's late span is a new run."""
RECORDS_AT_A_TIME = 2000
SPARE_PAGES, PAGES_AT_A_TIME = 128, 4096

_FORGET = "UPDATE judged SET judged_ns = NULL, record = NULL"
_PARTS_GIVEN = (
    "(batch_id, trace_id) IN (SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(:parts))"
)


class Spool:
    """The receiver's queue on disk, which threads can share.

    On a full disk `add`, `sent` and `defer` raise SpoolError, and the other methods wait for room.

    Raises:
        ConfigError: Another receiver has the folder.
        InputError: The spool cannot be read.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.path = folder / FILE
        self._limit = settings.max_spool_bytes
        self._codec = BodyCodec(settings)
        with ExitStack() as opened:
            opened.enter_context(closing(claim(folder)))
            self._commits = opened.enter_context(closing(GroupCommit(self.path)))
            self.reader = opened.enter_context(closing(SpoolReader(self.path, settings)))
            self.reader.check_key()
            self.close = opened.pop_all().close
        self._seen = SeenKeys(self.reader)
        self._commits_at_last_look = self._commits_when_compacted = -1

    def capacity(self) -> int:
        """Return `max_spool_bytes`, or less if the disk has less to give."""
        disk = shutil.disk_usage(self.path.parent)
        room = disk.free - min(DISK_RESERVE_BYTES, disk.total // 4)
        return self._limit if room >= self._limit else max(min(self._limit, self.reader.used_bytes() + room), 0)

    def has_room(self) -> bool:
        """Whether a request could be stored now."""
        return not self._commits.is_failing and self.reader.used_bytes() < self.capacity()

    def keep_reserve(self) -> None:
        self._commits.keep_reserve()

    def add(self, incoming: IncomingRequest) -> Mapping[str, bool]:
        """Store a request, unless some of its keys are known. Raises SpoolError when there is no room.

        Return the known keys, each with whether it is of a marker that this receiver made.
        """
        body, capacity = self._codec.pack(incoming.data), self.capacity()

        def change(database: sqlite3.Connection) -> Mapping[str, bool] | None:
            if known := self._seen.known(database, incoming.keys):
                return known
            query = "SELECT sum(bytes), sum(bytes * (signal = 'logs')) FROM usage"
            used, by_logs = database.execute(query).fetchone()
            # Logs get half, so that a backend that will not take them leaves room for spans.
            if used >= capacity or (incoming.signal is LOGS and by_logs >= capacity / 2):
                return None
            self._seen.add(database, incoming.keys, ours=False)
            _insert(database, incoming, body)
            return {}

        if (known := self._commits.write(change)) is None:
            raise SpoolError("the spool is full")
        return known

    def release(self, parts: Sequence[TracePart]) -> None:
        """Put the parts that are held in the outbox. They also stay for evaluation."""
        self._commits.write_with_retry(lambda database: _release(database, parts))

    def release_all(self) -> None:
        """Release every held part at shutdown. On a full disk that is left to the next start."""

        def change(database: sqlite3.Connection) -> None:
            _release(database, database.execute("SELECT batch_id, trace_id FROM parts WHERE held").fetchall())

        with suppress(SpoolError):
            self._commits.write(change)

    def settle(
        self,
        parts: Sequence[TracePart],
        *,
        judged: Mapping[str, bytes | None] | None = None,
        verdicts: Sequence[EncodedVerdict] = (),
    ) -> None:
        """Finish with parts, and queue their verdicts: as notes if the spans are still held, or else as markers.

        `judged` marks traces as judged, each with its record for a revision. None keeps the record that a trace has.
        """
        judged, now = judged or {}, time.time_ns()
        sealed = {record: record and self._codec.pack(record) for record in set(judged.values())}
        packed = [self._packed(encoded) for encoded in verdicts]

        def change(database: sqlite3.Connection) -> None:
            self._add_markers(database, [each for each in packed if not _release_with_notes(database, each)])
            _release(database, parts)
            database.execute(f"DELETE FROM parts WHERE {_PARTS_GIVEN}", {"parts": json.dumps(parts)})
            if judged:
                known = [
                    (each, now if record else None, sealed[record])
                    for each, record in judged.items()
                    if record is not None
                ]
                database.executemany("REPLACE INTO judged (trace_id, judged_ns, record) VALUES (?, ?, ?)", known)
                query = "INSERT OR IGNORE INTO judged (trace_id) SELECT value FROM json_each(?)"
                database.execute(query, (json.dumps(list(judged)),))
                database.execute("DELETE FROM judged WHERE id <= (SELECT max(id) FROM judged) - ?", (MAX_JUDGED,))

        self._commits.write_with_retry(change)

    def sent(
        self, rows: Iterable[OutboxRow], untaken: Iterable[tuple[IncomingRequest, DeferReason | None]] = ()
    ) -> list[int]:
        """Take rows out of the outbox, and put in it what the backend did not take of them. Return the new ids."""
        ids = json.dumps([row.id for row in rows])
        packed = [(incoming, self._codec.pack(incoming.data), why) for incoming, why in untaken]

        def change(database: sqlite3.Connection) -> list[int]:
            database.execute("DELETE FROM outbox WHERE id IN (SELECT value FROM json_each(?))", (ids,))
            return [_insert(database, incoming, body, set_aside=why or 0) for incoming, body, why in packed]

        return self._commits.write(change)

    def defer(self, rows: Iterable[OutboxRow], why: DeferReason) -> None:
        """Record why rows were not delivered. They keep their age, however often this happens."""
        query = "UPDATE outbox SET set_aside = ? WHERE id IN (SELECT value FROM json_each(?))"
        values = (why, json.dumps([row.id for row in rows]))
        self._commits.write(lambda database: database.execute(query, values))

    def drop_set_aside(self, failed_before_ns: int) -> Counter[str]:
        """Drop the refused rows, and the failed ones from before a time. Returns the items lost of each signal."""
        failed = f"set_aside = {DeferReason.FAILED:d} AND queued_ns < {failed_before_ns:d}"
        chosen = f"set_aside = {DeferReason.REFUSED:d} OR ({failed})"
        if not self.reader.number(f"SELECT 1 FROM outbox WHERE {chosen} LIMIT 1"):
            return Counter()

        def change(database: sqlite3.Connection) -> Counter[str]:
            lost = _items(database, f"id IN (SELECT batch_id FROM outbox WHERE {chosen})")
            database.execute(f"DELETE FROM outbox WHERE {chosen}")
            return lost

        return self._commits.write_with_retry(change)

    def expire(self, before_ns: int) -> Counter[str]:
        """Drop the batches received before a time. Returns how many items of each signal they held."""
        if not 0 < self.reader.number("SELECT received_ns FROM batches ORDER BY id LIMIT 1") < before_ns:
            return Counter()
        expired = f"received_ns < {before_ns:d}"

        def change(database: sqlite3.Connection) -> Counter[str]:
            lost = _items(database, expired)
            for table in ("parts", "outbox"):
                database.execute(f"DELETE FROM {table} WHERE batch_id IN (SELECT id FROM batches WHERE {expired})")
            return lost

        return self._commits.write_with_retry(change)

    def forget_records(self, before_ns: int) -> None:
        """Drop the verdicts saved before a time, and all but the newest. Their traces stay known as judged."""
        is_old = f"judged_ns < {before_ns:d} OR id <= (SELECT max(id) FROM judged) - {MAX_RECORDS}"
        oldest = f"SELECT id, judged_ns FROM judged WHERE judged_ns IS NOT NULL ORDER BY id LIMIT {RECORDS_AT_A_TIME}"
        old = f"SELECT id FROM ({oldest}) WHERE {is_old}"
        if self.reader.number(f"SELECT EXISTS ({old})"):
            self._commits.write_with_retry(lambda database: database.execute(f"{_FORGET} WHERE id IN ({old})"))

    def tidy(self) -> None:
        """Forget old keys and give free pages back. Once all is quiet, leave no deleted span in memory or on disk."""
        self._seen.forget_old(self._commits)
        commits, earlier = self._commits.count, self._commits_at_last_look
        self._commits_at_last_look = commits
        if self.reader.number("PRAGMA freelist_count") > SPARE_PAGES:
            self._commits.tidy(f"PRAGMA incremental_vacuum({PAGES_AT_A_TIME})")
        elif commits == earlier and commits != self._commits_when_compacted:
            self._commits.tidy("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
            self._commits_when_compacted = commits

    def _packed(self, encoded: EncodedVerdict) -> EncodedVerdict:
        notes = {part: self._codec.pack(notes) for part, notes in encoded.notes.items()}
        return EncodedVerdict(self._codec.pack(encoded.markers), encoded.keys, notes)

    def _add_markers(self, database: sqlite3.Connection, packed: Sequence[EncodedVerdict]) -> None:
        """Queue each verdict as a batch of its own, so that one that the backend refuses takes no other with it."""
        self._seen.add(database, [key for encoded in packed for key in encoded.keys], ours=True)
        for markers, keys, _ in packed:
            _insert(database, IncomingRequest(TRACES, markers, len(keys)), markers)


def purge(data_dir: Path, *, before_ns: int = 0, trace_ids: Iterable[str] = ()) -> int:
    """Delete the verdicts that were kept for revisions before a time, or of given traces. Returns how many."""
    if not (data_dir / FILE).exists():
        return 0
    chosen = "judged_ns < ? OR (judged_ns IS NOT NULL AND trace_id IN (SELECT value FROM json_each(?)))"
    with closing(open_database(data_dir / FILE, FORMAT)) as database:
        try:
            # The spool may be far too large to be rewritten, as the other databases are.
            database.execute("PRAGMA secure_delete = ON")
            deleted = database.execute(f"{_FORGET} WHERE {chosen}", (before_ns, json.dumps(list(trace_ids)))).rowcount
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        except sqlite3.Error as error:
            raise InputError(f"{data_dir / FILE}: {error}. Check the disk, and purge again.") from None
    return deleted


def _insert(database: sqlite3.Connection, incoming: IncomingRequest, body: bytes, *, set_aside: int = 0) -> int:
    """Store a batch with its parts. Return the id of its outbox row, or 0 if it has none yet."""
    now, size = time.time_ns(), len(body) + ROW_BYTES * (2 + len(incoming.trace_ids))
    batch_id = database.execute(
        "INSERT INTO batches (signal, received_ns, items, size, body) VALUES (?, ?, ?, ?, ?)",
        (incoming.signal.name, now, incoming.items, size, body),
    ).lastrowid
    if incoming.trace_ids:
        held = incoming.forward and incoming.hold
        query = "INSERT INTO parts SELECT ?, value, ? FROM json_each(?)"
        database.execute(query, (batch_id, held, json.dumps(incoming.trace_ids)))
    if incoming.forward and not incoming.hold:
        query = "INSERT INTO outbox (signal, queued_ns, batch_id, set_aside) VALUES (?, ?, ?, ?)"
        return database.execute(query, (incoming.signal.name, now, batch_id, set_aside)).lastrowid or 0
    return 0


def _release_with_notes(database: sqlite3.Connection, packed: EncodedVerdict) -> bool:
    if not (packed.notes and _all_held(database, list(packed.notes))):
        return False
    for part, notes in packed.notes.items():
        _release(database, [part], notes)
    return True


def _all_held(database: sqlite3.Connection, parts: Sequence[TracePart]) -> bool:
    query = f"SELECT count(*) FROM parts WHERE held AND {_PARTS_GIVEN}"
    return bool(database.execute(query, {"parts": json.dumps(parts)}).fetchone()[0] == len(parts))


def _release(database: sqlite3.Connection, parts: Sequence[TracePart], notes: bytes | None = None) -> None:
    values = {"parts": json.dumps(parts), "now": time.time_ns(), "notes": notes}
    queued = database.execute(
        f"""INSERT INTO outbox (signal, queued_ns, batch_id, trace_id, notes)
        SELECT 'traces', :now, batch_id, trace_id, :notes FROM parts WHERE held AND {_PARTS_GIVEN}""",
        values,
    )
    if queued.rowcount:
        database.execute(f"UPDATE parts SET held = 0 WHERE held AND {_PARTS_GIVEN}", values)


def _items(database: sqlite3.Connection, condition: str) -> Counter[str]:
    return Counter(dict(database.execute(f"SELECT signal, sum(items) FROM batches WHERE {condition} GROUP BY signal")))
