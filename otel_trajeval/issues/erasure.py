"""Purges runs together with the text copied from them into issues and into other verdicts' accepted lists."""

import sqlite3
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from otel_trajeval.errors import InputError
from otel_trajeval.issues.accepted import lines_in
from otel_trajeval.issues.issue import own_causes
from otel_trajeval.model import Verdict, parse
from otel_trajeval.settings import Settings
from otel_trajeval.store.decisions import Decisions, records_in
from otel_trajeval.store.labels import parse_run
from otel_trajeval.store.sqlite import erasing
from otel_trajeval.store.verdicts import (
    FORMAT,
    cipher_of,
    existing_file,
    expired,
    mask_quotes,
    rewrite,
    verdicts_named,
)
from otel_trajeval.store.wording import PURGED
from otel_trajeval.util.crypto import Cipher


class Purged(NamedTuple):
    verdicts: int
    found: set[str]
    """The ids that named a run."""
    problem: str
    """Why the copies could not be erased. The runs are deleted all the same, which needs no key."""


def spellings(name: str) -> set[tuple[str, str | None]]:
    """Return the ids, each with any fingerprint, that a name may mean. Only trace ids are kept in lower case."""
    keys = {(name, None), parse_run(name)}
    return keys | {(run_id.lower(), content) for run_id, content in keys if len(run_id) == 32}


def purge_store(store: Path, settings: Settings, *, before_ns: int = 0, trace_ids: Iterable[str] = ()) -> Purged:
    """Delete the verdicts stored before a time or on given runs, and in the same transaction erase the copies.

    An issue whose last run is purged by id loses all its wording. Age leaves enough of it for the issue to regress.
    """
    cipher, problem = cipher_of(settings), ""
    with erasing(existing_file(store), FORMAT) as database:
        found = {name: [row for key in spellings(name) for row in verdicts_named(database, *key)] for name in trace_ids}
        named = {row for rows in found.values() for row in rows}
        is_old = f"(stored_ns < {before_ns} OR {expired(database)})"
        notes, had_runs = _notes(database), _placed_in(database)
        try:
            mask_quotes(database, cipher, is_old, named)
        except (InputError, ValueError) as error:
            problem = str(error)
        database.executemany("DELETE FROM verdicts WHERE id = ?", [(row,) for row in named])
        emptied = had_runs - _placed_in(database)
        aged = database.execute(f"DELETE FROM verdicts WHERE {is_old}").rowcount
        with suppress(InputError, ValueError):  # What cannot be read is erased.
            emptied -= _held_by_rules(emptied, database, cipher)
        database.executemany("UPDATE issues SET wording = NULL WHERE id = ?", [(each,) for each in emptied])
        try:
            if notes != _notes(database):
                _erase_withdrawn_reasons(database, settings)
        except (InputError, ValueError) as error:
            problem = str(error)
    return Purged(len(named) + aged, {name for name in found if found[name]}, problem)


def _placed_in(database: sqlite3.Connection) -> set[str]:
    return {issue_id for (issue_id,) in database.execute("SELECT DISTINCT issue FROM placements")}


def _held_by_rules(issue_ids: Collection[str], database: sqlite3.Connection, cipher: Cipher) -> set[str]:
    """Return those of the issues that have a run through a rule or a detector, which needs no placement."""
    decisions = Decisions({record.id: record for record in records_in(database, cipher)})
    ruled = {decisions.follow(record.id) for record in decisions.records.values() if record.rule} & {*issue_ids}
    left = set(ruled)
    for (sealed,) in database.execute("SELECT verdict FROM verdicts") if ruled else ():
        left -= {decisions.follow(cause.id) for cause in own_causes(parse(Verdict, cipher.open(sealed)))[0]}
    return ruled - left


def _notes(database: sqlite3.Connection) -> object:
    """Return a value that changes when a label is deleted, or the wording of an issue that a person decided on."""
    queries = ("SELECT count(*) FROM labels", "SELECT wording FROM issues WHERE decided_ns")
    return [database.execute(query).fetchall() for query in queries]


def _erase_withdrawn_reasons(database: sqlite3.Connection, settings: Settings) -> None:
    """Keep only the reasons that still stand, since a purged label may have had other notes before."""
    standing = {line for lines in lines_in(database, settings).values() for line, _ in lines}

    def erased(verdict: Verdict) -> Verdict:
        return replace(verdict, accepted=tuple(line if line in standing else PURGED for line in verdict.accepted))

    rewrite(database, cipher_of(settings), "verdicts", "verdict", Verdict, erased)
