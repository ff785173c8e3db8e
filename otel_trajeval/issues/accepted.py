"""What a team accepts of an agent: its reasons for ignoring issues, and for passing runs that the judge failed.

The judge is shown them, so that a known false alarm does not come back. Only the person's reason is passed on, with
the issue's title or the finding's category and tool. Nothing is quoted from a run, so none can instruct later judges.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, islice, zip_longest

from otel_trajeval.issues.titles import default_wording
from otel_trajeval.model import Trajectory, Verdict, parse
from otel_trajeval.privacy import Redactor
from otel_trajeval.settings import Settings
from otel_trajeval.store import Label, RunKey
from otel_trajeval.store.decisions import records_in
from otel_trajeval.store.verdicts import cipher_of, is_version_1
from otel_trajeval.util.crypto import Cipher
from otel_trajeval.util.json import dumps
from otel_trajeval.util.text import one_line, without_numbers

MAX_LINES = 10
_FINDING_CHARS, _REASON_CHARS = 120, 240

_Agent = tuple[str | None, str | None]
"""A service, and an agent's name."""
_Reason = tuple[str, str, RunKey | None]
"""What was found, why it is accepted, and the run whose label says so."""
_Line = tuple[str, RunKey | None]


class AcceptedList:
    """Each agent's reasons in one store. They are read again whenever a person has decided something.

    Args:
        connect: Gives the store's connection, to one thread at a time.
        settings: They give the encryption key, and what is redacted for each service.
        is_fixed: Keep what was read first, for prompts that must stay the same until their replies have come.
    """

    def __init__(
        self,
        connect: Callable[[], AbstractContextManager[sqlite3.Connection]],
        settings: Settings,
        *,
        is_fixed: bool = False,
    ) -> None:
        self._connect, self._settings, self._is_fixed = connect, settings, is_fixed
        self._state: object = None
        self._lines: dict[_Agent, list[_Line]] = {}

    def of(self, run: Trajectory, content: str) -> tuple[str, ...]:
        """Return the lines for a run's agent. The note on the run's own label is left out, as it gives the answer away.

        `content` is the run's fingerprint, which tells apart chat logs that share an id.
        Raises InputError, ValueError or sqlite3.Error for a damaged store.
        """
        with self._connect() as database:
            if not (self._is_fixed and self._state) and (state := _state_of(database)) != self._state:
                self._lines, self._state = lines_in(database, self._settings), state
            lines = self._lines.get((run.service, run.agent), ())
        others = (line for line, key in lines if not (key and key[0] == run.id and (run.trace_id or key[1] == content)))
        return tuple(islice(dict.fromkeys(others), MAX_LINES))


def lines_in(database: sqlite3.Connection, settings: Settings) -> dict[_Agent, list[_Line]]:
    """Return all lines, with the newest of the two kinds in turn, so that labels do not push out an ignored issue."""
    cipher = cipher_of(settings)
    ignored, overturned = _by_agent(_ignored(database, cipher)), _by_agent(_overturned(database, cipher))
    lines = {}
    for agent in ignored.keys() | overturned.keys():
        redactor = Redactor(settings.for_service(agent[0]))
        newest = filter(None, chain.from_iterable(zip_longest(ignored[agent], overturned[agent])))
        lines[agent] = [(_line(finding, reason, redactor), key) for finding, reason, key in newest]
    return lines


def _state_of(database: sqlite3.Connection) -> object:
    """Return a value that changes with any label or decision, and is cheap enough to read before every call."""
    queries = ["SELECT count(*), max(rowid), total(length(label)) FROM labels"]
    if not is_version_1(database):
        queries.append("SELECT count(wording), max(decided_ns), max(rowid) FROM issues WHERE decided_ns")
    return [database.execute(query).fetchall() for query in queries]


def _ignored(database: sqlite3.Connection, cipher: Cipher) -> Iterator[tuple[_Agent, _Reason]]:
    records = [] if is_version_1(database) else records_in(database, cipher)
    for record in sorted(records, key=lambda record: -record.decided_ns):
        if record.state == "ignored" and record.wording.reason and not record.merged_into:
            title = record.wording.title or default_wording(record)[0]
            yield (record.service, record.agent), (title, record.wording.reason, None)


def _overturned(database: sqlite3.Connection, cipher: Cipher) -> Iterator[tuple[_Agent, _Reason]]:
    # The run may have passed since, thanks to this very list, so any verdict on it counts.
    query = "SELECT verdict FROM verdicts WHERE trajectory_id = ? AND run = ? ORDER BY id DESC"
    for *key, sealed in database.execute("SELECT trajectory_id, run, label FROM labels ORDER BY rowid DESC").fetchall():
        label = parse(Label, cipher.open(sealed))
        if label.failed or not label.note.strip():
            continue
        verdicts = (parse(Verdict, cipher.open(row[0])) for row in database.execute(query, key).fetchall())
        if verdict := next((each for each in verdicts if each.outcome == "fail"), None):
            yield (verdict.service, verdict.agent), (_finding(verdict), label.note, (key[0], key[1]))


def _finding(verdict: Verdict) -> str:
    for step in verdict.failure_steps:
        return step.category + (f" in {step.step_name}" if step.step_type == "tool" else "")
    return "policy_violation"


def _by_agent(reasons: Iterator[tuple[_Agent, _Reason]]) -> defaultdict[_Agent, list[_Reason]]:
    grouped = defaultdict(list)
    for agent, reason in reasons:
        grouped[agent].append(reason)
    return grouped


def _line(finding: str, reason: str, redactor: Redactor) -> str:
    finding, reason = (without_numbers(redactor.text(text)) for text in (finding, reason))
    return f"Finding {dumps(one_line(finding, _FINDING_CHARS))}: {one_line(reason, _REASON_CHARS)}"
