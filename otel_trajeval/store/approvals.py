"""Approvals, and the calls that may have used them, kept from one trace of a conversation to the next."""

import logging
import math
import sqlite3
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import NamedTuple

from otel_trajeval.errors import InputError
from otel_trajeval.model import (
    APPROVAL,
    APPROVAL_USE,
    Approval,
    Record,
    Trajectory,
    attributes_for,
    field_of,
    lost_events,
    parse,
)
from otel_trajeval.policy import calls_of
from otel_trajeval.settings import Settings
from otel_trajeval.store.sqlite import Format, SharedDatabase, expire, purge_rows, transaction
from otel_trajeval.util.crypto import Cipher
from otel_trajeval.util.json import digest, dumps

logger = logging.getLogger(__name__)

FILE = "conversations.sqlite"
MAX_ENTRIES = 200_000
MAX_JOINED = 2_000
FORMAT = Format(
    "conversation log",
    b"TJcv",
    (
        (
            "CREATE TABLE entries (id INTEGER PRIMARY KEY, topic TEXT NOT NULL, run TEXT NOT NULL,"
            " stored_ns INTEGER NOT NULL, record BLOB NOT NULL)",
            "CREATE INDEX entries_by_topic ON entries (topic, run)",
            "CREATE INDEX entries_by_age ON entries (stored_ns)",
        ),
    ),
    secure_delete=True,
)
_UNKNOWN_APPROVAL = Record(APPROVAL, {})
"""An approval with no fields makes the checks that need one report that they could not be made."""


class _LoggedEvent(NamedTuple):
    id: int
    topic: str
    run: str
    record: Record


class _Settled(tuple[Record, ...]):
    """The records of a run that a scoped log has joined. The next log adds nothing to them."""


class ConversationLog:
    """The approvals of each conversation and their uses. Threads and processes can share it.

    An entry is filed under a topic: the digest of its conversation's id. Those of a signed approval are filed under
    the digest of its signature as well, so that it cannot be used again in another conversation. The oldest entries
    go first, so an approval is never kept longer than the record of its use. Of two runs that use one approval, the one
    that is evaluated second is blamed.

    It is kept in `folder`, or else in `data_dir`, or else in memory. `is_partial` says that other processes may have
    approvals that it lacks, so that no call in a conversation can be blamed for having none. A `scope` keeps
    its conversations apart from any others in the file that have the same ids.
    """

    def __init__(
        self, settings: Settings, folder: Path | None = None, *, is_partial: bool = False, scope: str = ""
    ) -> None:
        self.folder = folder or settings.data_dir
        self._is_partial, self._scope = is_partial, scope
        self._cipher = Cipher(settings.revealed_key())
        self._retention_days = settings.retention_days
        self._database = SharedDatabase(self.folder / FILE if self.folder else None, FORMAT)

    def join(self, trajectory: Trajectory) -> Trajectory:
        """Remember this run's approvals, and add those of the conversation's earlier runs. It can be repeated."""
        if isinstance(trajectory.records, _Settled):
            return replace(trajectory, records=tuple(trajectory.records))
        joined = self._joined(trajectory)
        return replace(joined, records=_Settled(joined.records)) if self._scope else joined

    def _joined(self, trajectory: Trajectory) -> Trajectory:
        # A doubt that comes of how this run was read must not be kept for the whole conversation.
        own = [record for record in approvals_in(trajectory.records) if record != _UNKNOWN_APPROVAL]
        if not (trajectory.conversation_id or any(map(_signature, own))):
            return trajectory
        try:
            others = _backdated(self._exchange(trajectory, own))
        except (sqlite3.Error, InputError, ValueError) as error:
            logger.warning("the conversation log could not be used (%s)", type(error).__name__)
            others = [_UNKNOWN_APPROVAL]
        if self._is_partial and trajectory.conversation_id:
            others.append(_UNKNOWN_APPROVAL)
        end = trajectory.end_ns
        present = set(map(_identity, (*trajectory.records, *own)))
        earlier = (record for record in others if end is None or (record.time_ns or 0) <= end)
        joined = [record for record in earlier if _identity(record) not in present]
        # A use has its approval's time, and must follow it even where the run holds that approval itself.
        records = sorted((*joined, *trajectory.records), key=lambda record: record.name == APPROVAL_USE)
        return replace(trajectory, records=tuple(records)) if joined else trajectory

    def last_entry(self) -> int:
        """Return the number of the newest entry. Entries are numbered in the order in which they are committed."""
        with self._database as database:
            return int(database.execute("SELECT max(id) FROM entries").fetchone()[0] or 0)

    def changed_after(self, entry: int, conversation_ids: Iterable[str]) -> list[str]:
        """Return those of the conversations that have a later entry than this one."""
        with self._database as database:
            topics = {topic for [topic] in database.execute("SELECT topic FROM entries WHERE id > ?", (entry,))}
        return [each for each in conversation_ids if digest(each) in topics] if topics else []

    def approvals_after(self, entry: int, conversation_id: str) -> list[Record]:
        """Return a conversation's approvals that were logged after an entry."""
        with self._database as database:
            entries = self._read(database, [digest(conversation_id)])
        return [each.record for each in entries if each.id > entry and each.record.name == APPROVAL]

    def set_blame(self, conversation_id: str, trace_id: str, blame: str | None) -> None:
        """Keep a text about a trace that waits for an approval, in place of any earlier one. None removes it."""
        key = _blame_topic(conversation_id), digest(trace_id)
        with self._database as database, transaction(database):
            expire(database, "entries", self._retention_days, MAX_ENTRIES)
            # The old entry is emptied and not deleted, since SQLite would give its number to the next.
            database.execute("UPDATE entries SET record = x'' WHERE topic = ? AND run = ?", key)
            if blame:
                row = *key, time.time_ns(), self._cipher.seal(blame.encode())
                database.execute("INSERT INTO entries (topic, run, stored_ns, record) VALUES (?, ?, ?, ?)", row)

    def blames(self, conversation_id: str, limit: int) -> list[bytes]:
        """Return the newest texts that `set_blame` has kept for a conversation."""
        query = "SELECT record FROM entries WHERE topic = ? AND length(record) ORDER BY id DESC LIMIT ?"
        with self._database as database:
            rows = database.execute(query, (_blame_topic(conversation_id), limit)).fetchall()
        return [self._cipher.open(sealed) for [sealed] in rows]

    def close(self) -> None:
        self._database.close()

    def _exchange(self, run: Trajectory, own: Sequence[Record]) -> list[Record]:
        """Write this run's approvals and uses, and read those of other runs, in one transaction."""
        name = digest(run.id)
        conversation = [digest(self._scope + run.conversation_id)] if run.conversation_id else []
        with self._database as database:
            # Most conversations have no approval, and cost no write.
            if not own and not self._read(database, conversation):
                return []
            with transaction(database):
                expire(database, "entries", self._retention_days, MAX_ENTRIES)
                entries = self._read(database, conversation)
                approvals = [*own, *(entry.record for entry in entries if entry.record.name == APPROVAL)]
                uses = list(_uses(run, approvals))
                filed = [(topic, record) for topic in conversation for record in (*own, *uses)]
                signed = list(_by_signature(own, approvals, uses))
                entries += self._read(database, {topic for topic, _ in signed})
                self._add(database, name, (*filed, *signed), known=entries)
        return _of_others(entries, run, uses)

    def _add(
        self,
        database: sqlite3.Connection,
        run: str,
        filed: Iterable[tuple[str, Record]],
        *,
        known: Iterable[_LoggedEvent],
    ) -> None:
        present = {(entry.topic, _identity(entry.record)) for entry in known}
        fresh = {(topic, _identity(record)): record for topic, record in filed}
        now = time.time_ns()
        database.executemany(
            "INSERT INTO entries (topic, run, stored_ns, record) VALUES (?, ?, ?, ?)",
            [
                (topic, run, now, self._cipher.seal(dumps(record).encode()))
                for (topic, identity), record in fresh.items()
                if (topic, identity) not in present
            ],
        )

    def _read(self, database: sqlite3.Connection, topics: Iterable[str]) -> list[_LoggedEvent]:
        query = f"SELECT id, run, record FROM entries WHERE topic = ? ORDER BY id DESC LIMIT {MAX_JOINED}"
        return [
            _LoggedEvent(number, topic, run, parse(Record, self._cipher.open(sealed)))
            for topic in topics
            for number, run, sealed in database.execute(query, (topic,)).fetchall()
        ]


def purge(data_dir: Path, *, before_ns: int = 0, trace_ids: Iterable[str] = ()) -> int:
    """Delete the entries stored before a time, or by given runs. Returns how many.

    A run takes its whole conversation with it, or deleting the record of a use would make the approval good again.
    """
    condition = "topic IN (SELECT topic FROM entries WHERE run = :run)"
    runs = map(digest, trace_ids)
    return purge_rows(data_dir / FILE, FORMAT, "entries", before_ns=before_ns, condition=condition, runs=runs)


def approvals_in(records: Sequence[Record]) -> list[Record]:
    """Return the approvals among a run's records. One with no fields stands for any that the SDK dropped."""
    given = [_fields_only(record) for record in records if record.name == APPROVAL]
    return given + [replace(each, name=APPROVAL, attributes={}) for each in records if APPROVAL in lost_events(each)]


def _blame_topic(conversation_id: str) -> str:
    return f"blamed:{digest(conversation_id)}"


def _identity(record: Record) -> str:
    """Identify a record. A use is known by its span, since its step and time may change as its trace grows."""
    if record.name == APPROVAL_USE and record.trace_id and record.span_id:
        return dumps([record.trace_id, record.span_id, _scope(record)])
    return dumps(record)


def _fields_only(approval: Record) -> Record:
    """Keep only an approval's own fields. Anything else on the event may be private, and no check reads it."""
    names = {f"{APPROVAL}.{field.name}" for field in fields(Approval)}
    return replace(approval, attributes={key: value for key, value in approval.attributes.items() if key in names})


def _scope(record: Record) -> tuple[str, str]:
    return field_of(record, "tool"), field_of(record, "arguments_digest")


def _signature(record: Record) -> str:
    return field_of(record, "signature")


def _uses(run: Trajectory, approvals: Sequence[Record]) -> Iterator[Record]:
    """Yield a use for every call that matches an approval. Which approval it spent is for the policy to say."""
    approved = set(map(_scope, approvals))
    for call in calls_of(run):
        matching = [spelling for spelling in call.digests if (call.tool, spelling) in approved]
        if call.ran and matching:
            use = {"tool": call.tool, "arguments_digest": matching[0], "step_id": call.step.step_id}
            yield Record(
                APPROVAL_USE, attributes_for(APPROVAL_USE, use), call.latest_ns, call.step.span_id, run.trace_id
            )


def _by_signature(
    own: Sequence[Record], approvals: Sequence[Record], uses: Sequence[Record]
) -> Iterator[tuple[str, Record]]:
    yield from ((digest(_signature(approval)), approval) for approval in own if _signature(approval))
    first_uses = {_scope(use): use for use in reversed(uses)}
    for approval in approvals:
        if _signature(approval) and (use := first_uses.get(_scope(approval))):
            yield digest(_signature(approval)), use


def _of_others(entries: Sequence[_LoggedEvent], run: Trajectory, uses: Sequence[Record]) -> list[Record]:
    """Return other runs' approvals, and their uses that were logged before this run's.

    An approval thus goes to the call that was logged first, and evaluating a run again gives the same answer.
    """
    in_order = sorted(entries, key=lambda entry: entry.id)
    logged = {_identity(entry.record): entry.id for entry in reversed(in_order)}
    own = {_identity(use): use for use in uses}
    last_own: dict[tuple[str, str], float] = {}
    for identity, use in own.items():
        last_own[_scope(use)] = max(last_own.get(_scope(use), 0), logged.get(identity, math.inf))
    name, traces = digest(run.id), {None, run.trace_id, *(step.trace_id for step in run.steps)}
    records = {
        _identity(entry.record): entry.record
        for entry in in_order
        # An approval from another trace is filed under the run that brought it, which may be read without it later.
        if (entry.run != name or entry.record.trace_id not in traces)
        and (entry.record.name == APPROVAL or entry.id < last_own.get(_scope(entry.record), 0))
    }
    return [record for identity, record in records.items() if identity not in own]


def _backdated(records: Sequence[Record]) -> list[Record]:
    """Move each use to the time of the last approval before it, since traces overlap and arrive in any order."""
    granted: dict[tuple[str, str], list[int]] = defaultdict(list)
    approvals = [record for record in records if record.name == APPROVAL]
    for approval in sorted(approvals, key=lambda record: record.time_ns or 0):
        granted[_scope(approval)].append(approval.time_ns or 0)
    uses = []
    for use in (record for record in records if record.name == APPROVAL_USE):
        times = granted[_scope(use)]
        before = bisect_right(times, math.inf if use.time_ns is None else use.time_ns)
        uses.append(replace(use, time_ns=times[before - 1]) if before else use)
    return [*approvals, *uses]
