"""Has a model put the receiver's new failures in issues: at once when they are few, and by the hundred when many."""

import threading
import time
from collections.abc import Callable, Iterable
from itertools import islice

from otel_trajeval.issues.grouping import group_failures
from otel_trajeval.issues.issue import own_causes
from otel_trajeval.issues.snapshot import read_issues_of
from otel_trajeval.model import Verdict
from otel_trajeval.receiver import log
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.settings import Settings
from otel_trajeval.store.queries import recently_unplaced

BATCH = 100
QUIET_SECONDS, GATHER_SECONDS = 2.0, 10.0
"""A batch that is not full is sent after QUIET_SECONDS with no new failure, or after GATHER_SECONDS in all."""
SMALL_CALLS, SMALL_CALL_SECONDS = 5, 60.0
"""After SMALL_CALLS calls in a row, such a batch is sent only once in every SMALL_CALL_SECONDS."""
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5.0, 1800.0
MAX_WAITING = 50_000
MAX_ATTEMPTS = 10
CATCH_UP_SECONDS, CATCH_UP_RUNS = 86_400, 1000
"""At start-up, this many of the failures that were left ungrouped in this time are taken up."""
TICK_SECONDS = 0.5


class GroupingSchedule:
    """Holds the ids of ungrouped runs, and says when a call is worth making. The caller gives the time."""

    def __init__(self) -> None:
        self._attempts: dict[str, int] = {}
        self._first_at = self._last_at = self._not_before = self._pause = 0.0
        self._was_full = False
        self._credit_at = float("-inf")
        """When SMALL_CALLS small batches may be sent in a row again."""

    def add(self, run_id: str, now: float) -> bool:
        """Queue a run. Return False if there is no room."""
        if len(self._attempts) >= MAX_WAITING:
            return False
        self._first_at, self._last_at = self._first_at if self._attempts else now, now
        self._attempts.setdefault(run_id, 0)
        return True

    def take(self, now: float) -> dict[str, int]:
        """Remove and return the runs to group now, each with how often it has been tried."""
        is_full = len(self._attempts) >= BATCH
        if not self._attempts or now < self._not_before or not (is_full or self._may_send_few(now)):
            return {}
        self._credit_at = min(max(self._credit_at, now) + SMALL_CALL_SECONDS, now + SMALL_CALLS * SMALL_CALL_SECONDS)
        self._first_at, self._was_full = now, is_full
        return {run_id: self._attempts.pop(run_id) for run_id in list(islice(self._attempts, BATCH))}

    def finish(self, taken: dict[str, int], left: Iterable[str], now: float) -> int:
        """Queue the still ungrouped runs again, and back off if none was grouped. Return how many are given up."""
        tried = {run_id: taken[run_id] + 1 for run_id in left}
        again = {run_id: attempts for run_id, attempts in tried.items() if attempts < MAX_ATTEMPTS}
        self._attempts |= again
        has_failed = len(tried) == len(taken)
        self._pause = min(max(2 * self._pause, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS) if has_failed else 0
        self._not_before = now + self._pause
        return len(tried) - len(again)

    def _may_send_few(self, now: float) -> bool:
        quiet = now - self._last_at
        if self._was_full and quiet >= GATHER_SECONDS:
            return True  # They are the end of a burst.
        has_credit = self._credit_at - now <= (SMALL_CALLS - 1) * SMALL_CALL_SECONDS
        return has_credit and (quiet >= QUIET_SECONDS or now - self._first_at >= GATHER_SECONDS)


class BackgroundGrouper:
    """A thread that makes the calls that a `GroupingSchedule` asks for, and reads only the runs in them.

    `on_grouped` takes the ids of the runs that were put in issues. Runs from before this start are among them only with
    `reports_earlier`.
    """

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        on_grouped: Callable[[Iterable[str]], None],
        *,
        reports_earlier: bool,
    ) -> None:
        assert settings.store is not None
        self._settings, self._store, self._metrics, self._on_grouped = settings, settings.store, metrics, on_grouped
        self._schedule, self._lock = GroupingSchedule(), threading.Lock()
        self._reports_earlier = reports_earlier
        self._unreported: set[str] = set()
        self._started_ns = time.time_ns()
        self._stopping = threading.Event()

    def add(self, verdict: Verdict) -> None:
        """Note a failed run, if a model's finding is what failed it."""
        if _needs_grouping(verdict):
            with self._lock:
                has_room = self._schedule.add(verdict.trajectory_id, time.monotonic())
            if not has_room:
                log.count("a failure was left for `trajeval issues group`, since too many were waiting")

    def run(self) -> None:
        with log.catching("earlier failures could not be read"):
            since_ns = self._started_ns - CATCH_UP_SECONDS * 10**9
            found = recently_unplaced(self._store, self._settings, since_ns, self._started_ns)
            for verdict in islice(filter(_needs_grouping, found), CATCH_UP_RUNS):
                if not self._reports_earlier:
                    self._unreported.add(verdict.trajectory_id)
                self.add(verdict)
        while not self._stopping.wait(TICK_SECONDS):
            with self._lock:
                taken = self._schedule.take(time.monotonic())
            if taken:
                left = self._group(taken)
                with self._lock:
                    given_up = self._schedule.finish(taken, left, time.monotonic())
                if given_up:
                    log.count("a failure was left for `trajeval issues group`", times=given_up)

    def stop(self) -> None:
        self._stopping.set()

    def _group(self, run_ids: dict[str, int]) -> set[str]:
        """Group some runs, and return those that are still ungrouped."""
        left = set(run_ids)
        with log.catching("failures could not be grouped, and will be tried again"):
            result = group_failures(self._store, self._settings, run_ids=run_ids)
            self._metrics.grouped.inc(result.grouped)
            self._metrics.count_cost(result.calls, result.cost_usd)
            for problem in result.problems[:1]:
                log.count("failures could not be grouped, and will be tried again", cause=problem)
            ungrouped = read_issues_of(self._store, self._settings, run_ids).ungrouped if result.left else ()
            left &= {run.verdict.trajectory_id for run in ungrouped}
            self._on_grouped(run_ids.keys() - left - self._unreported)
        return left


def _needs_grouping(verdict: Verdict) -> bool:
    return verdict.outcome == "fail" and own_causes(verdict)[1]
