"""Answers the live page's questions from a store that other processes keep changing."""

import secrets
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from otel_trajeval.errors import InputError
from otel_trajeval.issues import Decisions, StoreSnapshot, read_decisions
from otel_trajeval.issues.ticket import ticket
from otel_trajeval.model import CATEGORIES, Trajectory
from otel_trajeval.reports.filters import parse_filter
from otel_trajeval.settings import Settings
from otel_trajeval.store import (
    Filter,
    StoreView,
    WeightedVerdict,
    is_store,
    read_labels,
    select,
    sources_at,
    stored_labels,
    with_trajectories,
)
from otel_trajeval.ui.overview import choices, describe_issue, entries_labelled, overview, statistics
from otel_trajeval.ui.scope import DeadLink, Scope, comparison
from otel_trajeval.ui.search import SearchIndex, terms_in
from otel_trajeval.util.text import one_line

MAX_ROWS = 200
MAX_SEARCH_CHARS = 500
_SLOW_SECONDS = 0.5
Query = Mapping[str, str]


class _StoreState:
    """The store as it was at one time, with the answers under the latest few filters."""

    def __init__(self, snapshot: StoreSnapshot, settings: Settings) -> None:
        self._snapshot, self._settings = snapshot, settings
        self.stamp = secrets.token_hex(8)
        self.whole = Scope(snapshot.whole, settings)
        self.scope = lru_cache(8)(self._scope)
        self.overview = lru_cache(32)(self._overview)
        self.statistics = lru_cache(32)(lambda wanted: statistics(self.scope(wanted).issues))

    def filter_in(self, query: Query) -> Filter:
        """Return a query's filter, with each time moved on to the next run's.

        That admits the same runs, and an age such as 7d then finds the answers that were kept a moment ago.
        """
        wanted = parse_filter(dict(query))
        since_ns, until_ns = (
            at if at is None else self._times[bisect_left(self._times, at)] for at in (wanted.since_ns, wanted.until_ns)
        )
        return replace(wanted, since_ns=since_ns, until_ns=until_ns)

    @cached_property
    def _times(self) -> list[int]:
        return sorted([2**64, *(entry.verdict.start_ns or entry.stored_ns for entry in self._snapshot.entries)])

    def _scope(self, wanted: Filter) -> Scope:
        return self.whole if wanted == Filter() else Scope(self._snapshot.issues(wanted), self._settings)

    def _overview(self, wanted: Filter) -> dict[str, Any]:
        return overview(self.scope(wanted).issues, self._snapshot, wanted) | {"choices": self._choices}

    @cached_property
    def _choices(self) -> dict[str, list[str]]:
        return choices(self.whole.issues, self._snapshot)


class LiveStore:
    """The page's view of `settings.store`. Threads may share it. Raises InputError if the store cannot be read."""

    def __init__(self, settings: Settings, otlp: str | None = None) -> None:
        assert settings.store is not None
        self.path, self._settings, self._otlp = settings.store, settings, otlp
        if not is_store(self.path) and self.path.exists() and (self.path.is_file() or sources_at(self.path)):
            raise InputError(
                f"{self.path}: not a verdict store, and the live page needs one. Name the folder that --store made, "
                "or read these verdicts with `trajeval report --html`."
            )
        self._view = StoreView(self.path, settings)
        self._index = SearchIndex(settings)
        self._lock = threading.Lock()
        self._content: tuple[object, ...] = ()
        self._rest_until = 0.0
        self._read()

    def answer(self, name: str, query: Query) -> Any:
        """Answer a GET of `api/NAME`. Raises TrajevalError with a sentence for the reader."""
        answers: dict[str, Callable[[_StoreState, Query], Any]] = {
            "state": self._state,
            "overview": lambda held, query: held.overview(held.filter_in(query)),
            "statistics": lambda held, query: held.statistics(held.filter_in(query)),
            "issue": self._issue,
            "runs": self._runs,
            "run": self._run,
            "compare": self._compare,
        }
        if name not in answers:
            raise InputError(f"The page has no {one_line(name, 40)}. Reload it.")
        return answers[name](self._current(), query)

    def latest(self) -> Scope:
        """Return all the runs as they are now, for a change to start from or to show."""
        with self._lock:
            self._read()
            return self._latest.whole

    def trajectory(self, run: WeightedVerdict) -> Trajectory:
        [(_, trajectory)] = with_trajectories([run.entry], self._settings)
        if trajectory is None:
            raise DeadLink("This run has just been purged, or judged again. Reload the page.")
        return trajectory

    def _current(self) -> _StoreState:
        with self._lock:
            if time.monotonic() >= self._rest_until and self._view.is_stale():
                self._read()
            return self._latest

    def _read(self) -> None:
        began, settings = time.monotonic(), self._settings
        entries = self._view.read()
        labels = read_labels(self.path, settings) if entries else []
        decisions = read_decisions([self.path], settings) if is_store(self.path) else Decisions()
        if self._content == (entries, labels, decisions):
            return
        labelled = select(entries_labelled(entries, labels), Filter())
        snapshot = StoreSnapshot(entries, stored_labels(labelled, [self.path] if labels else [], settings), decisions)
        self._latest, self._content = _StoreState(snapshot, settings), (entries, labels, decisions)
        if len(self._index) > 2 * len(entries):
            self._index = SearchIndex(settings)
        # A large store that is written without pause would otherwise leave no time to answer.
        took = time.monotonic() - began
        self._rest_until = time.monotonic() + min(4 * took, 10) if took > _SLOW_SECONDS else 0.0

    def _state(self, held: _StoreState, _: Query) -> dict[str, Any]:
        settings = self._settings
        return {
            "stamp": held.stamp,
            "live": True,
            "store": str(self.path),
            "runs": len(held.whole.issues.runs),
            "otlp": self._otlp,
            "model": settings.judge if settings.uses_model else None,
            "policy": settings.policy and str(settings.policy),
            "categories": CATEGORIES,
            "notice": None,
        }

    def _issue(self, held: _StoreState, query: Query) -> dict[str, Any]:
        try:
            issue = held.whole.issues.get(query.get("id", ""))
        except InputError as error:
            raise DeadLink(str(error)) from None
        wanted = held.filter_in(query)
        listed = {described["id"]: described for described in held.overview(wanted)["issues"]}
        described = listed.get(issue.id) or describe_issue(replace(issue, runs=(), regressions=()), None)
        return {**described, "markdown": ticket(issue, self._settings)}

    def _runs(self, held: _StoreState, query: Query) -> dict[str, Any]:
        scope = held.scope(held.filter_in(query))
        runs = self._searched(scope.narrowed(query), query.get("q", ""))
        offset = _number(query, "offset", 0)
        shown = runs[offset : offset + min(_number(query, "limit", 50), MAX_ROWS)]
        trajectories = with_trajectories([run.entry for run in shown], self._settings)
        return {
            "total": len(runs),
            "offset": offset,
            "runs": [scope.row(run, trajectory) for run, (_, trajectory) in zip(shown, trajectories, strict=True)],
        }

    def _searched(self, runs: list[WeightedVerdict], text: str) -> list[WeightedVerdict]:
        if len(text) > MAX_SEARCH_CHARS:
            raise InputError(f"A search can have at most {MAX_SEARCH_CHARS} characters. Shorten it.")
        if not (terms := terms_in(text)):
            return runs
        # The words of an id such as log:3 are in many runs, so the run that has it comes first.
        run_id = text.strip()
        return sorted(self._index.search(runs, terms), key=lambda run: run.verdict.trajectory_id != run_id)

    def _run(self, held: _StoreState, query: Query) -> dict[str, Any]:
        scope = held.scope(Filter(judge=query.get("judge")))
        run = scope.find(query.get("key", ""))
        return scope.details(run, self.trajectory(run))

    def _compare(self, held: _StoreState, query: Query) -> dict[str, Any]:
        scope = held.scope(Filter(judge=query.get("judge")))
        run = scope.find(query.get("key", ""))
        if (passing := scope.passing(run)) is None:
            raise DeadLink("No other run of this case passed. The attribute trajeval.case.id names a run's case.")
        return comparison(self.trajectory(run), passing, self.trajectory(passing))


def _number(query: Query, name: str, default: int) -> int:
    text = query.get(name, str(default))
    if not (text.isdecimal() and len(text) < 10):
        raise InputError(f"{name} is {one_line(text, 20)}. Give a whole number from 0.")
    return int(text)
