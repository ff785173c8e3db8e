"""Purges runs together with the text copied from them into issues and into other verdicts' accepted lists."""

import re
import sqlite3
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from otel_trajeval.errors import InputError
from otel_trajeval.issues.accepted import lines_in
from otel_trajeval.model import Verdict, parse
from otel_trajeval.settings import Settings
from otel_trajeval.store.decisions import Wording
from otel_trajeval.store.sqlite import erasing
from otel_trajeval.store.verdicts import (
    FORMAT,
    EvidenceReader,
    cipher_of,
    delete_verdicts,
    existing_file,
    verdicts_named,
)
from otel_trajeval.util.crypto import Cipher
from otel_trajeval.util.json import dumps

PURGED = "[purged]"
_WORD = re.compile(r"[^\W_]+")
_JSON_ESCAPE = re.compile(r"\\.")
_T = TypeVar("_T")


class Purged(NamedTuple):
    verdicts: int
    problem: str = ""
    """Why the copies could not be erased. The runs are deleted all the same, which needs no key."""


def purge_store(store: Path, settings: Settings, *, before_ns: int = 0, trace_ids: Iterable[str] = ()) -> Purged:
    """Delete the verdicts stored before a time or on given traces, and in the same transaction erase the copies."""
    cipher = cipher_of(settings)
    with erasing(existing_file(store), FORMAT) as database:
        rows, deleted = verdicts_named(database, trace_ids), None
        try:
            quoted = _quoted_only_from(rows, database, cipher)
            notes = _notes(database)
            deleted = delete_verdicts(database, before_ns, rows)
            if quoted:
                _rewrite(database, cipher, "issues", "wording", Wording, lambda wording: _without(quoted, wording))
            if notes != _notes(database):
                _erase_withdrawn_reasons(database, settings)
        except (InputError, ValueError) as error:
            deleted = delete_verdicts(database, before_ns, rows) if deleted is None else deleted
            return Purged(deleted, str(error) if deleted else "")
        return Purged(deleted)


def _notes(database: sqlite3.Connection) -> object:
    """Return a value that changes when a label is deleted, or the wording of an issue that a person decided on."""
    queries = ("SELECT count(*) FROM labels", "SELECT wording FROM issues WHERE decided_ns")
    return [database.execute(query).fetchall() for query in queries]


def _quoted_only_from(rows: set[int], database: sqlite3.Connection, cipher: Cipher) -> set[str]:
    """Return the words of the issues that these verdicts or their runs have, and no others do."""
    evidence = EvidenceReader(database, cipher)

    def words_of(row: int) -> set[str]:
        [sealed] = database.execute("SELECT verdict FROM verdicts WHERE id = ?", (row,)).fetchone()
        return _words(dumps([replace(parse(Verdict, cipher.open(sealed)), accepted=()), evidence.trajectory(row)]))

    wordings = database.execute("SELECT wording FROM issues WHERE wording IS NOT NULL").fetchall() if rows else []
    written = {word for (sealed,) in wordings for word in _words(cipher.open(sealed).decode())}
    quoted = {word for row in rows for word in words_of(row) & written} if written else set()
    for (row,) in database.execute("SELECT id FROM verdicts").fetchall():
        if quoted and row not in rows:
            quoted -= words_of(row)
    return quoted


def _words(json: str) -> set[str]:
    return set(_WORD.findall(_JSON_ESCAPE.sub(" ", json).lower()))


def _without(quoted: set[str], wording: Wording) -> Wording:
    def masked(text: str) -> str:
        return _WORD.sub(lambda word: PURGED if word[0].lower() in quoted else word[0], text)

    proposal = wording.proposal if masked(wording.proposal) == wording.proposal else ""
    titles = tuple(map(masked, wording.merged_titles))
    return Wording(masked(wording.title), masked(wording.fix), masked(wording.reason), titles, proposal)


def _erase_withdrawn_reasons(database: sqlite3.Connection, settings: Settings) -> None:
    """Keep only the reasons that still stand, since a purged label may have had other notes before."""
    standing = {line for lines in lines_in(database, settings).values() for line, _ in lines}

    def erased(verdict: Verdict) -> Verdict:
        return replace(verdict, accepted=tuple(line if line in standing else PURGED for line in verdict.accepted))

    _rewrite(database, cipher_of(settings), "verdicts", "verdict", Verdict, erased)


def _rewrite(
    database: sqlite3.Connection, cipher: Cipher, table: str, column: str, kind: type[_T], change: Callable[[_T], _T]
) -> None:
    """Change each value of a sealed column. One that was not encrypted stays so."""
    for (row,) in database.execute(f"SELECT rowid FROM {table} WHERE {column} IS NOT NULL").fetchall():
        [sealed] = database.execute(f"SELECT {column} FROM {table} WHERE rowid = ?", (row,)).fetchone()
        value = parse(kind, data := cipher.open(sealed))
        if (changed := change(value)) != value:
            sealed = (Cipher(None) if sealed.endswith(data) else cipher).seal(dumps(changed).encode())
            database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (sealed, row))
