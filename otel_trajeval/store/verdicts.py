"""The verdict store: its tables, and saving, finding, expiring and purging verdicts.

Beside each verdict it keeps the evidence: the redacted trajectory, compressed and sealed, under its SHA-256.
"""

import hashlib
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

import zstandard

from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.judge import restated
from otel_trajeval.model import Evaluation, ToolDefinition, Trajectory, Verdict, parse
from otel_trajeval.settings import Settings
from otel_trajeval.store.answers import has_answer
from otel_trajeval.store.sqlite import (
    Format,
    SharedDatabase,
    is_writable,
    oldest_kept_ns,
    open_database,
    reading,
    transaction,
)
from otel_trajeval.store.wording import Wording, quotes_in
from otel_trajeval.util.crypto import Cipher
from otel_trajeval.util.json import dumps
from otel_trajeval.util.text import well_formed

# On runs, the default level saves at most 4% more, takes up to twice as long, and slows further on large ones.
_COMPRESSION_LEVEL = 1


@dataclass(frozen=True, slots=True)
class StoredEvidence:
    digest: str
    content: bytes


@dataclass(frozen=True, slots=True)
class Setup:
    """An agent's system prompt and tools. Most of its runs share them, so they are stored apart, once."""

    system: str
    tools: tuple[ToolDefinition, ...]


def pack(trajectory: Trajectory, cipher: Cipher) -> tuple[StoredEvidence, StoredEvidence]:
    """Split a trajectory into the run itself and its setup, each compressed and sealed."""
    setup = Setup(trajectory.system, trajectory.tools)
    return _sealed(replace(trajectory, system="", tools=()), cipher), _sealed(setup, cipher)


class EvidenceReader:
    """Reads stored trajectories, and checks each against its digest."""

    def __init__(self, database: sqlite3.Connection, cipher: Cipher) -> None:
        self._database, self._cipher = database, cipher
        self._decompressor = zstandard.ZstdDecompressor()
        self._setup = lru_cache(maxsize=32)(lambda *evidence: parse(Setup, self._json(*evidence)))

    def trajectory(self, verdict_id: int) -> Trajectory | None:
        """The run that a verdict speaks of, or None if it has since been deleted. Raises ValueError if damaged."""
        row = self._database.execute(
            "SELECT run.digest, run.content, setup.digest, setup.content FROM verdicts"
            " JOIN evidence AS run ON run.digest = trajectory_digest"
            " JOIN evidence AS setup ON setup.digest = setup_digest WHERE id = ?",
            (verdict_id,),
        ).fetchone()
        if row is None:
            return None
        setup = self._setup(*row[2:])
        return replace(parse(Trajectory, self._json(*row[:2])), system=setup.system, tools=setup.tools)

    def _json(self, expected_digest: str, content: bytes) -> bytes:
        try:
            data = self._decompressor.decompress(self._cipher.open(content))
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
        if hashlib.sha256(data).hexdigest() != expected_digest:
            raise ValueError(f"evidence {expected_digest[:12]} does not match its digest")
        return data


def _sealed(value: object, cipher: Cipher) -> StoredEvidence:
    data = dumps(value).encode()
    return StoredEvidence(hashlib.sha256(data).hexdigest(), cipher.seal(zstandard.compress(data, _COMPRESSION_LEVEL)))


FILE = "verdicts.sqlite"

# Ids, digests and times are in the clear, so that purging needs no key. Every BLOB is sealed.
# A run is (trajectory_id, run), and has one verdict for each `evaluation` fingerprint, or two after a failed call.
_VERSION_1 = (
    """CREATE TABLE verdicts (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        trajectory_id TEXT NOT NULL,
        run TEXT NOT NULL,
        evaluation TEXT NOT NULL,
        stored_ns INTEGER NOT NULL,
        trajectory_digest TEXT NOT NULL,
        setup_digest TEXT NOT NULL,
        verdict BLOB NOT NULL
    )""",
    "CREATE INDEX verdicts_by_run ON verdicts (trajectory_id, run, evaluation)",
    "CREATE INDEX verdicts_by_age ON verdicts (stored_ns)",
    "CREATE INDEX verdicts_by_trajectory ON verdicts (trajectory_digest)",
    "CREATE INDEX verdicts_by_setup ON verdicts (setup_digest)",
    "CREATE TABLE evidence (digest TEXT PRIMARY KEY, content BLOB NOT NULL)",
    "CREATE TABLE traces (verdict_id INTEGER, trace_id TEXT, PRIMARY KEY (verdict_id, trace_id)) WITHOUT ROWID",
    "CREATE TABLE labels (trajectory_id TEXT, run TEXT, label BLOB NOT NULL, PRIMARY KEY (trajectory_id, run))",
    "CREATE TABLE properties (name TEXT PRIMARY KEY, value NOT NULL)",
    """CREATE TRIGGER leave_nothing_behind AFTER DELETE ON verdicts BEGIN
        DELETE FROM traces WHERE verdict_id = old.id;
        DELETE FROM evidence WHERE digest = old.trajectory_digest
            AND NOT EXISTS (SELECT 1 FROM verdicts WHERE trajectory_digest = old.trajectory_digest);
        DELETE FROM evidence WHERE digest = old.setup_digest
            AND NOT EXISTS (SELECT 1 FROM verdicts WHERE setup_digest = old.setup_digest);
        DELETE FROM labels WHERE trajectory_id = old.trajectory_id AND run = old.run
            AND NOT EXISTS (SELECT 1 FROM verdicts WHERE trajectory_id = old.trajectory_id AND run = old.run);
    END""",
)
# store/decisions.py reads issues and placements. An issue that nobody decided on goes with its last run.
_VERSION_2 = (
    "ALTER TABLE verdicts ADD COLUMN first_stored_ns INTEGER",
    "CREATE TABLE issues (id TEXT PRIMARY KEY, decided_ns INTEGER NOT NULL, record BLOB NOT NULL, wording BLOB)",
    """CREATE TABLE placements (
        trajectory_id TEXT, run TEXT, issue TEXT, basis TEXT NOT NULL, PRIMARY KEY (trajectory_id, run, issue)
    ) WITHOUT ROWID""",
    "CREATE INDEX placements_by_issue ON placements (issue)",
    "CREATE TABLE alerts (issue TEXT PRIMARY KEY, sent_ns INTEGER NOT NULL, resolved_ns INTEGER)",
    """CREATE TRIGGER leave_no_placement AFTER DELETE ON verdicts BEGIN
        DELETE FROM placements WHERE trajectory_id = old.trajectory_id AND run = old.run
            AND NOT EXISTS (SELECT 1 FROM verdicts WHERE trajectory_id = old.trajectory_id AND run = old.run);
    END""",
    """CREATE TRIGGER leave_no_empty_issue AFTER DELETE ON placements BEGIN
        DELETE FROM issues WHERE id = old.issue AND NOT decided_ns
            AND NOT EXISTS (SELECT 1 FROM placements WHERE issue = old.issue);
    END""",
)
FORMAT = Format("verdict store", b"TJvs", (_VERSION_1, _VERSION_2), secure_delete=True)

# Chat logs can share an id. The verdicts under a trace's id are revisions of one run, so one label keeps them all.
_LABELLED = """EXISTS (SELECT 1 FROM labels WHERE labels.trajectory_id = verdicts.trajectory_id
    AND (labels.run = verdicts.run OR EXISTS (SELECT 1 FROM traces WHERE verdict_id = verdicts.id)))"""


def is_store(path: Path) -> bool:
    """Whether the path is a store's folder, or the database in it."""
    return store_file(path).suffix == ".sqlite" and store_file(path).is_file()


def store_file(path: Path) -> Path:
    return path if path.is_file() else path / FILE


def existing_file(path: Path) -> Path:
    if not is_store(path):
        raise InputError(f"{path}: not a verdict store. Make one with `trajeval diagnose PATH... --store {path}`.")
    return store_file(path)


def require_writable(path: Path) -> None:
    """Raise InputError for a read-only store, before a model is paid for what could not be kept."""
    if not is_writable(existing_file(path).resolve()):
        raise InputError(f"{path}: the store is read-only, so the result could not be kept. Use a writable copy.")


@contextmanager
def opened(path: Path, *, read_only: bool = True) -> Iterator[sqlite3.Connection]:
    """Open a store that must exist. Any failure inside becomes an InputError that names the store."""
    file = existing_file(path)
    with reading(file, FORMAT) if read_only else closing(open_database(file, FORMAT)) as database:
        try:
            yield database
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except sqlite3.OperationalError as error:
            raise InputError(f"{path}: {error}. Check the disk and who else is writing, and try again.") from None
        except (sqlite3.Error, ValueError) as error:
            raise InputError(f"{path}: the store is damaged ({error}). Restore it from a backup.") from None


def is_version_1(database: sqlite3.Connection) -> bool:
    """Whether no writer has migrated the store yet. It then has no issues, and no `first_stored_ns`."""
    return bool(database.execute("PRAGMA user_version").fetchone()[0] < 2)


def check_key(database: sqlite3.Connection, cipher: Cipher) -> None:
    """Raise InputError for another key than the store's, since neither could then read the whole store."""
    for newest in ("verdict FROM verdicts", "record FROM issues"):
        for (sealed,) in database.execute(f"SELECT {newest} ORDER BY rowid DESC LIMIT 1").fetchall():
            cipher.open(sealed)


def cipher_of(settings: Settings) -> Cipher:
    return Cipher(settings.revealed_key())


def expired(database: sqlite3.Connection) -> str:
    """Return the SQL condition that a row of `verdicts` has expired, whether or not a writer has deleted it yet.

    A labelled run never expires, since a person's work cannot be made again. Only `purge` deletes it.
    """
    [days] = database.execute("SELECT value FROM properties WHERE name = 'retention_days'").fetchone() or [None]
    return f"(stored_ns < {oldest_kept_ns(days) if days else 0} AND NOT {_LABELLED})"


logger = logging.getLogger(__name__)

SWEEP_SECONDS = 600.0
FIRST_STORED = "coalesce(first_stored_ns, stored_ns)"
_SAME_RUN = "trajectory_id = ? AND run = ?"
_SAME_VERDICT = f"{_SAME_RUN} AND evaluation = ?"
_PLACED = "EXISTS (SELECT 1 FROM placements WHERE trajectory_id = verdicts.trajectory_id AND run = verdicts.run)"
_COMPARED_BY_AGE = 1000
"""Writers wait meanwhile, so a name that is in none of so many remaining runs counts as being in none."""
_T = TypeVar("_T")


class _StoredVerdict(NamedTuple):
    run: str
    evaluation: str
    stored_ns: int
    verdict: Verdict


class Store:
    """Writes verdicts to the folder `settings.store`. Threads may share it, and processes may share the folder.

    Raises:
        ConfigError: The store is encrypted under another key, or cannot be written.
        InputError: The file cannot be opened, or is not a verdict store.
    """

    def __init__(self, settings: Settings) -> None:
        assert settings.store is not None
        self._cipher = cipher_of(settings)
        self._closed = threading.Event()
        self._database = SharedDatabase(store_file(settings.store), FORMAT)
        try:
            with self._database as database:
                check_key(database, self._cipher)
                _set_retention(database, settings)
                _expire(database, self._cipher)
        except (InputError, sqlite3.Error) as error:
            self._database.close()
            raise ConfigError(f"{settings.store}: {error}") from None
        # A thread, so that verdicts expire on time in a receiver that gets no traffic.
        threading.Thread(target=self._sweep, name="trajeval-retention", daemon=True).start()

    def connection(self) -> SharedDatabase:
        """Return the shared connection, for what reads the store's other tables."""
        return self._database

    def has_decisions(self) -> bool:
        """Whether a person has decided on any issue."""
        with self._database as database:
            return database.execute("SELECT 1 FROM issues WHERE decided_ns").fetchone() is not None

    def save(self, evaluation: Evaluation) -> None:
        """Save a verdict. It replaces one on the same run and settings, unless that has a higher revision.

        One with a model's answer stays beside one whose call failed.
        """
        trajectory, verdict = evaluation.trajectory, evaluation.verdict
        run, setup = pack(trajectory, self._cipher)
        prints = verdict.fingerprints
        key = (well_formed(verdict.trajectory_id), prints.get("run", run.digest[:16]), prints.get("evaluation", ""))
        sealed = self._cipher.seal(dumps(verdict).encode())
        trace_ids = {trajectory.trace_id, *(step.trace_id for step in trajectory.steps)} - {None}
        with self._database as database, transaction(database):
            held = self._revisions(database, trajectory)
            higher = [found for found in held if found.verdict.revision > verdict.revision]
            if any((found.run, found.evaluation) == key[1:] for found in higher):
                return
            # A lower revision must not outlive a higher one, or readers would see it again.
            stored_ns = min([time.time_ns(), *(found.stored_ns for found in higher)])
            parts = [(part.digest, part.content) for part in (run, setup)]
            # Replaced even when present, since the copy there may date from before a key was set.
            database.executemany("INSERT OR REPLACE INTO evidence VALUES (?, ?)", parts)
            earliest = f"SELECT min({FIRST_STORED}) FROM verdicts WHERE {_SAME_RUN}"
            first_stored_ns = database.execute(earliest, key[:2]).fetchone()[0] or stored_ns
            row = (*key, stored_ns, run.digest, setup.digest, sealed, first_stored_ns)
            earlier = self._read(database, *key[:2]) if verdict.judge.failed and not has_answer(verdict) else []
            kept = dumps([found.stored_ns for found in earlier if has_answer(found.verdict)])
            added = database.execute("INSERT INTO verdicts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", row).lastrowid
            database.executemany("INSERT INTO traces VALUES (?, ?)", [(added, trace_id) for trace_id in trace_ids])
            replaced = f"{_SAME_VERDICT} AND id < ? AND stored_ns NOT IN (SELECT value FROM json_each(?))"
            database.execute(f"DELETE FROM verdicts WHERE {replaced}", (*key, added, kept))

    def revision_for(self, trajectory: Trajectory, *, run: str) -> int:
        """Return the revision that a new verdict on this run needs, for readers to prefer it to the stored ones."""
        with self._database as database:
            held = self._revisions(database, trajectory)
        highest = max((found.verdict.revision for found in held), default=1)
        latest = [found for found in held if found.verdict.revision == highest]
        if any(found.run == run for found in latest):
            return highest
        return highest + (highest > 1 or any(_completes(trajectory, found.verdict) for found in latest))

    def find(self, trajectory_id: str, *, run: str, evaluation: str) -> Verdict | None:
        """Return the verdict with these fingerprints, so that the model need not be asked again."""
        with self._database as database:
            row = database.execute(
                f"SELECT verdict FROM verdicts WHERE {_SAME_VERDICT} AND NOT {expired(database)}",
                (well_formed(trajectory_id), run, evaluation),
            ).fetchone()
        try:
            return restated(parse(Verdict, self._cipher.open(row[0]))) if row else None
        except ValueError as error:
            raise InputError(f"a stored verdict is damaged ({error}). The run will be judged again.") from None

    def verdicts_on(self, trajectory_id: str, *, run: str | None = None) -> list[Verdict]:
        """Return the unexpired verdicts under an id, oldest first. `run` tells apart chat logs that share an id."""
        with self._database as database:
            held = self._read(database, trajectory_id, run, f"NOT {expired(database)}")
        return [restated(found.verdict) for found in held]

    def set_feedback(self, trajectory_id: str, feedback: str) -> Verdict | None:
        """Keep redacted feedback with a run that was judged without it. Returns its latest verdict, which stands."""
        verdicts = self.verdicts_on(trajectory_id)
        if not (latest := max(reversed(verdicts), key=lambda verdict: verdict.revision, default=None)):
            return None
        key = well_formed(trajectory_id), latest.fingerprints["run"], latest.fingerprints["evaluation"]
        try:
            with self._database as database:
                [row] = database.execute(f"SELECT max(id) FROM verdicts WHERE {_SAME_VERDICT}", key).fetchone()
                trajectory = EvidenceReader(database, self._cipher).trajectory(row)
            if trajectory:
                self.save(Evaluation(replace(trajectory, feedback=feedback), latest))
        except (sqlite3.Error, ValueError) as error:
            raise InputError(f"the feedback on run {trajectory_id} was not stored ({error}).") from None
        return latest

    def bring_forward(self, trajectory_id: str, *, run: str, evaluation: str) -> None:
        """Mark a reused verdict as its run's latest. It expires with the verdict that was the latest."""
        key = well_formed(trajectory_id), run, evaluation
        with self._database as database:
            query = f"SELECT evaluation, max(stored_ns) FROM verdicts WHERE {_SAME_RUN}"
            newest, stored_ns = database.execute(query, key[:2]).fetchone()
            if newest not in (None, evaluation):
                update = f"UPDATE verdicts SET first_stored_ns = {FIRST_STORED}, stored_ns = ? WHERE {_SAME_VERDICT}"
                database.execute(update, (stored_ns + 1, *key))

    def close(self) -> None:
        self._closed.set()
        self._database.close()

    def _revisions(self, database: sqlite3.Connection, trajectory: Trajectory) -> list[_StoredVerdict]:
        """The stored verdicts on a traced run. A chat log is never revised, and many may share an id."""
        return [] if trajectory.trace_id is None else self._read(database, trajectory.id)

    def _read(
        self, database: sqlite3.Connection, trajectory_id: str, run: str | None = None, condition: str = "1"
    ) -> list[_StoredVerdict]:
        rows = database.execute(
            "SELECT run, evaluation, stored_ns, verdict FROM verdicts"
            f" WHERE trajectory_id = :id {'AND run = :run' if run else ''} AND {condition} ORDER BY stored_ns, id",
            {"id": well_formed(trajectory_id), "run": run},
        )
        held = []
        for *row, sealed in rows.fetchall():
            # Readers report a damaged verdict. It must not keep a good one from being saved.
            with suppress(ValueError):
                held.append(_StoredVerdict._make([*row, parse(Verdict, self._cipher.open(sealed))]))
        return held

    def _sweep(self) -> None:
        while not self._closed.wait(SWEEP_SECONDS):
            try:
                with self._database as database:
                    _expire(database, self._cipher)
            except sqlite3.Error as error:
                if not self._closed.is_set():
                    logger.warning("expired verdicts could not be deleted, and will be tried again: %s", error)


def verdicts_named(database: sqlite3.Connection, run_id: str, content: str | None = None) -> set[int]:
    """Return the rows of the verdicts on a trace or a run. `content` tells apart chat logs that share an id."""
    query = (
        "SELECT id FROM verdicts WHERE trajectory_id = :id"
        " AND (run = coalesce(:run, run) OR EXISTS (SELECT 1 FROM traces WHERE verdict_id = id))"
        " OR trajectory_id IN (SELECT trajectory_id FROM traces JOIN verdicts ON id = verdict_id WHERE trace_id = :id)"
    )
    return {row for (row,) in database.execute(query, {"id": run_id, "run": content})}


def mask_quotes(database: sqlite3.Connection, cipher: Cipher, is_old: str, named: Collection[int] = ()) -> None:
    """Mask what issues quote from the verdicts that are about to be deleted. Raises InputError or ValueError.

    Of those that meet the SQL condition `is_old`, only the placed are read, since a model wrote the issues from them.
    """
    evidence = EvidenceReader(database, cipher)

    def text_of(row: int) -> str:
        [sealed] = database.execute("SELECT verdict FROM verdicts WHERE id = ?", (row,)).fetchone()
        return dumps([replace(parse(Verdict, cipher.open(sealed)), accepted=()), evidence.trajectory(row)])

    sealed = database.execute("SELECT wording FROM issues WHERE wording IS NOT NULL").fetchall()
    aged = _rows_where(database, f"{is_old} AND {_PLACED}")
    if sealed and (named or aged):
        wordings = [parse(Wording, cipher.open(each)) for (each,) in sealed]
        staying = f"NOT {is_old} ORDER BY {_PLACED} DESC, id DESC LIMIT {-1 if named else _COMPARED_BY_AGE}"
        kept = (row for row in _rows_where(database, staying) if row not in named)
        quotes = quotes_in(wordings, named=map(text_of, named), aged=map(text_of, aged), kept=map(text_of, kept))
        rewrite(database, cipher, "issues", "wording", Wording, quotes.masked)


def rewrite(
    database: sqlite3.Connection, cipher: Cipher, table: str, column: str, kind: type[_T], change: Callable[[_T], _T]
) -> None:
    """Change each value of a sealed column. One that was not encrypted stays so."""
    for (row,) in database.execute(f"SELECT rowid FROM {table} WHERE {column} IS NOT NULL").fetchall():
        [sealed] = database.execute(f"SELECT {column} FROM {table} WHERE rowid = ?", (row,)).fetchone()
        value = parse(kind, data := cipher.open(sealed))
        if (changed := change(value)) != value:
            sealed = (Cipher(None) if sealed.endswith(data) else cipher).seal(dumps(changed).encode())
            database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (sealed, row))


def _rows_where(database: sqlite3.Connection, condition: str) -> list[int]:
    return [row for (row,) in database.execute(f"SELECT id FROM verdicts WHERE {condition}")]


def _completes(trajectory: Trajectory, earlier: Verdict) -> bool:
    """Whether the earlier verdict was on a part of this run.

    The id alone does not show it, since a program that seeds `random` gives every execution the same trace ids.
    """
    if trajectory.steps_lost or trajectory.start_ns is None or trajectory.end_ns is None or earlier.start_ns is None:
        return False
    same_version = earlier.version in (None, trajectory.version) or earlier.coverage != "full"
    return same_version and trajectory.start_ns <= earlier.start_ns <= trajectory.end_ns


def _set_retention(database: sqlite3.Connection, settings: Settings) -> None:
    """Record the retention. The default never replaces a chosen value, which could delete a year's verdicts."""
    conflict = "REPLACE" if "retention_days" in settings.model_fields_set else "IGNORE"
    database.execute(f"INSERT OR {conflict} INTO properties VALUES ('retention_days', ?)", (settings.retention_days,))


def _expire(database: sqlite3.Connection, cipher: Cipher) -> None:
    with transaction(database):
        is_old = expired(database)
        try:
            mask_quotes(database, cipher, is_old)
        except (InputError, ValueError) as error:
            logger.warning("issues may still quote runs that have expired: %s", error)
        deleted = database.execute(f"DELETE FROM verdicts WHERE {is_old}").rowcount
    if deleted:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
