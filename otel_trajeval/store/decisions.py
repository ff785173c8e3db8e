"""What was decided about issues: their records, and which run a model or a person put in which.

Counts, severity and `regressed` are not stored as such. `issues.find_issues` computes them from these and the verdicts.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import attrgetter, or_
from pathlib import Path
from typing import Literal

from otel_trajeval.model import Severity, parse
from otel_trajeval.settings import Settings
from otel_trajeval.store.queries import RunKey, stores_among
from otel_trajeval.store.sqlite import transaction
from otel_trajeval.store.verdicts import check_key, cipher_of, is_version_1, opened
from otel_trajeval.store.wording import Wording
from otel_trajeval.util.crypto import Cipher
from otel_trajeval.util.json import dumps

MOVED_IN, MOVED_OUT = "in", "out"
"""Why a run is in an issue or not, when a person moved it. For a model's grouping it is the finding's digest."""


@dataclass(frozen=True, slots=True)
class IssueRecord:
    """What is stored of an issue. One that comes from a rule has no record until a person decides on it."""

    id: str
    service: str | None = None
    agent: str | None = None
    source: Literal["policy", "offline", "judge"] = "judge"
    rule: str | None = None
    tool: str | None = None
    """For a detector's finding on a step that is not a tool call, the agent that took it."""
    severity: Severity | None = None
    """The severity to show when none of its runs has one."""
    state: Literal["open", "resolved", "ignored"] = "open"
    resolved_ns: int | None = None
    resolved_version: str | None = None
    """The first version that has the fix."""
    earlier_versions: tuple[str, ...] = ()
    """The versions that were seen before that one. It is the only order that git hashes have."""
    released_ns: int | None = None
    """When that version first ran, if it had by the time the issue was resolved."""
    regressed_by: tuple[int, ...] = ()
    """When the latest runs that made it regress were first stored. That keeps it regressed once they are deleted."""
    merged_into: str | None = None
    decided_ns: int = 0
    """When a person last changed it, or 0 if none has."""
    wording: Wording = field(default_factory=Wording)


@dataclass(frozen=True, slots=True)
class Decisions:
    """All that one or more stores hold of issues."""

    records: Mapping[str, IssueRecord] = field(default_factory=dict)
    placements: Mapping[RunKey, Mapping[str, str]] = field(default_factory=dict)
    """For each run, by issue id: `MOVED_IN`, `MOVED_OUT`, or the digest of the finding that a model grouped."""

    def __or__(self, other: "Decisions") -> "Decisions":
        """Join two stores' decisions. Where both have a record of one issue, the one decided later counts."""
        records = sorted([*self.records.values(), *other.records.values()], key=attrgetter("decided_ns"))
        placements = {key: {**self.placements.get(key, {}), **placed} for key, placed in other.placements.items()}
        return Decisions({record.id: record for record in records}, {**self.placements, **placements})

    def follow(self, issue_id: str) -> str:
        """Return the id that an id leads to after merges."""
        # Two stores may have merged the same issues in opposite directions.
        seen: set[str] = set()
        while (record := self.records.get(issue_id)) and record.merged_into:
            if issue_id in seen:
                return min(seen)
            seen.add(issue_id)
            issue_id = record.merged_into
        return issue_id


def read_decisions(paths: Iterable[Path], settings: Settings, *, runs: Collection[RunKey] | None = None) -> Decisions:
    """Read the decisions of the stores among the paths.

    With `runs`, only their placements are read, so the cost does not grow with the store.
    """
    each = [_read(store, cipher_of(settings), runs) for store in stores_among(paths)]
    return reduce(or_, each) if each else Decisions()


def _read(store: Path, cipher: Cipher, runs: Collection[RunKey] | None) -> Decisions:
    placements: dict[RunKey, dict[str, str]] = defaultdict(dict)
    with opened(store) as database:
        # One snapshot for both tables, whatever is written meanwhile.
        database.execute("BEGIN")
        if is_version_1(database):
            return Decisions()
        query = "SELECT * FROM placements" + ("" if runs is None else " WHERE trajectory_id = ? AND run = ?")
        for key in [()] if runs is None else runs:
            for trajectory_id, run, issue_id, basis in database.execute(query, key):
                placements[trajectory_id, run][issue_id] = basis
        return Decisions({record.id: record for record in records_in(database, cipher)}, dict(placements))


class DecisionWriter:
    """Changes a store's decisions inside one transaction. No other writer can change `records` meanwhile."""

    def __init__(self, database: sqlite3.Connection, cipher: Cipher) -> None:
        check_key(database, cipher)
        self._database, self._cipher = database, cipher
        self.records = {record.id: record for record in records_in(database, cipher)}
        self.follow = Decisions(self.records).follow

    def save(self, record: IssueRecord) -> None:
        sealed = (
            self._cipher.seal(dumps(part).encode()) for part in (replace(record, wording=Wording()), record.wording)
        )
        self._database.execute("REPLACE INTO issues VALUES (?, ?, ?, ?)", (record.id, record.decided_ns, *sealed))
        self.records[record.id] = record

    def has_run(self, key: RunKey) -> bool:
        query = "SELECT 1 FROM verdicts WHERE trajectory_id = ? AND run = ?"
        return self._database.execute(query, key).fetchone() is not None

    def placements(self, key: RunKey) -> dict[str, str]:
        query = "SELECT issue, basis FROM placements WHERE trajectory_id = ? AND run = ?"
        return dict(self._database.execute(query, key))

    def place(self, key: RunKey, issue_id: str, basis: str) -> None:
        self._database.execute("REPLACE INTO placements VALUES (?, ?, ?, ?)", (*key, issue_id, basis))

    def unplace(self, key: RunKey, issue_id: str) -> None:
        """Delete a placement. If it was the last of an issue that nobody decided on, the issue goes too."""
        query = "DELETE FROM placements WHERE trajectory_id = ? AND run = ? AND issue = ?"
        self._database.execute(query, (*key, issue_id))

    def transfer(self, issue_id: str, to: str) -> None:
        """Give one issue's placed runs to another."""
        query = "UPDATE OR REPLACE placements SET issue = ? WHERE issue = ? AND basis != ?"
        self._database.execute(query, (to, issue_id, MOVED_OUT))


@contextmanager
def deciding(store: Path, settings: Settings) -> Iterator[DecisionWriter]:
    """Open a transaction on a store's decisions. If anything is raised inside, nothing is saved."""
    with opened(store, read_only=False) as database, transaction(database):
        yield DecisionWriter(database, cipher_of(settings))


def records_in(database: sqlite3.Connection, cipher: Cipher) -> Iterator[IssueRecord]:
    for record, wording in database.execute("SELECT record, wording FROM issues").fetchall():
        words = parse(Wording, cipher.open(wording)) if wording else Wording()
        yield replace(parse(IssueRecord, cipher.open(record)), wording=words)
