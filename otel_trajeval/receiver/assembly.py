"""Follows the spool to find the runs that have closed, and keeps the spool within its limits.

A restart needs no recovery step: it follows the spool from the beginning, where only unfinished traces are left.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from otel_trajeval.errors import describe
from otel_trajeval.live import Admission, Assembler, BlamedTrace, Closed, Revisions
from otel_trajeval.otlp import LOGS, TRACES, log_from_proto
from otel_trajeval.receiver import log
from otel_trajeval.receiver.approvals import ApprovalTracker
from otel_trajeval.receiver.backlog import Backlog, Job
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.receiver.raw_spans import arrival_of, is_assembled, may_hold_content
from otel_trajeval.receiver.spool import EVALUATED_ELSEWHERE, Spool, SpooledBatch, TracePart, WaitingBatch
from otel_trajeval.revision import Earlier
from otel_trajeval.settings import AssemblySettings, Settings
from otel_trajeval.store import oldest_kept_ns


class Holds:
    """The time limits on holding spans back from the backend, under `annotate`.

    An open trace with an agent is held until it closes. Releasing a part that has gone already does no harm.
    """

    def __init__(self, settings: AssemblySettings) -> None:
        self._settings = settings
        self._agents: set[str] = set()
        self._undecided: deque[tuple[float, TracePart]] = deque()
        self._closed: deque[tuple[float, list[TracePart]]] = deque()

    def arrived(self, part: TracePart, now: float, *, has_agent: bool) -> None:
        if has_agent:
            self._agents.add(part.trace_id)
        elif part.trace_id not in self._agents:
            # An agent's spans may be in another service's next batch, which is what the grace allows for.
            self._undecided.append((now + self._settings.root_grace_seconds, part))

    def awaits_verdict(self, parts: list[TracePart], now: float) -> None:
        self._closed.append((now + self._settings.max_hold_seconds, parts))

    def forget(self, trace_ids: Iterable[str]) -> None:
        self._agents.difference_update(trace_ids)

    def due(self, now: float) -> list[TracePart]:
        """Take the parts whose time is up."""
        parts = []
        while self._undecided and self._undecided[0][0] <= now:
            _, part = self._undecided.popleft()
            if part.trace_id not in self._agents:
                parts.append(part)
        while self._closed and self._closed[0][0] <= now:
            self.forget(part.trace_id for part in self._closed[0][1])
            parts += self._closed.popleft()[1]
        return parts


TICK_SECONDS = 0.1
BATCHES_AT_A_TIME = 64
_HAS_VERDICT = (
    "some traces come with a verdict, so this receiver's policy and judge are not applied to them. To evaluate them "
    "here, give the application's TrajectoryProcessor receiver= with this address."
)


class SpoolAssembler:
    """A thread that feeds new batches to the assembler, and makes a job of each run that closes."""

    def __init__(
        self,
        settings: Settings,
        spool: Spool,
        backlog: Backlog,
        revisions: Revisions,
        approvals: ApprovalTracker,
        metrics: Metrics,
    ) -> None:
        self._revisions, self._approvals = revisions, approvals
        self._spool, self._backlog, self._metrics = spool, backlog, metrics
        self._now = time.monotonic()
        """The time up to which the spool has been read. A trace must not look idle because reading is behind."""
        self._assembler: Assembler[TracePart] = Assembler(
            settings, clock=lambda: self._now, by_conversation=settings.group_by == "conversation"
        )
        self._holds = Holds(settings)
        self._annotates = settings.delivery == "annotate"
        self._last_batch = 0
        self._finished: list[TracePart] = []
        self._held: Counter[TracePart] = Counter()
        """How many of each part's items are in the assembler. A run can close in the middle of a part."""
        self._to_close: deque[str] = deque()
        self._draining = threading.Event()
        metrics.open_traces.set_function(lambda: self._assembler.open_traces)
        metrics.queue_age.labels("assembly").set_function(lambda: time.monotonic() - self._now)

    def run(self) -> None:
        last = False
        while not last:
            last = self._draining.wait(TICK_SECONDS)
            while self._read_batches():
                self._queue_closed()
            if last:
                # A trace with no root may go on after a restart, and would be judged unfairly now.
                self._assembler.close_whole()
            self._queue_closed()

    def drain(self) -> None:
        self._draining.set()

    def close_early(self, trace_ids: Iterable[str]) -> None:
        """Close traces at the next tick, to make room. Any thread may call this."""
        self._to_close.extend(trace_ids)

    def _read_batches(self) -> bool:
        """Assemble the next batches, and return whether there may be more."""
        now, now_ns = time.monotonic(), time.time_ns()
        batches = self._spool.reader.waiting(self._last_batch, BATCHES_AT_A_TIME)
        for waiting in batches:
            # The clock never goes back before this start, since senders could not reach a receiver that was down.
            self._now = min(max(self._now, now - (now_ns - waiting.received_ns) / 1e9), now)
            self._last_batch = waiting.batch_id
            self._take(waiting)
        if len(batches) < BATCHES_AT_A_TIME:
            self._now = now
        return len(batches) == BATCHES_AT_A_TIME

    def _take(self, waiting: WaitingBatch) -> None:
        parts = {trace_id: TracePart(waiting.batch_id, trace_id) for trace_id in waiting.trace_ids}
        self._recall(waiting.judged)
        kept: dict[str, bool] = {}
        try:
            for trace_id, admission, is_agent in self._feed(self._spool.reader.batch(waiting.batch_id), parts):
                if admission == "held":
                    kept[trace_id] = is_agent or kept.get(trace_id, False)
                    self._held[parts[trace_id]] += 1
        except Exception as error:
            log.warn(f"a request could not be assembled, and is only forwarded: {describe(error)}.")
        for trace_id, part in parts.items():
            if trace_id not in kept:
                self._finished.append(part)
            elif waiting.held:
                self._holds.arrived(part, self._now, has_agent=kept[trace_id] and self._annotates)

    def _recall(self, trace_ids: Sequence[str]) -> None:
        """Read back from the spool what is known of traces that have had a verdict."""
        for trace_id, record in self._spool.reader.records(trace_ids).items():
            if record == EVALUATED_ELSEWHERE:
                self._assembler.remember(trace_id)
            else:
                self._assembler.recall(trace_id, self._revisions.restore(trace_id, record))

    def _feed(self, batch: SpooledBatch, parts: dict[str, TracePart]) -> Iterable[tuple[str, Admission, bool]]:
        """Add a batch's items. Yield each one's trace id, its admission, and whether it is an agent's."""
        if batch.signal is LOGS:
            for _, _, records in LOGS.walk(batch.parse()):
                for record in filter(may_hold_content, records):
                    if part := parts.get(record.trace_id.hex()):
                        size = self._size_of(record, part.trace_id)
                        decode = partial(log_from_proto, record)
                        yield (
                            part.trace_id,
                            self._assembler.add_log(part.trace_id, part, size=size, record=decode),
                            False,
                        )
            return
        for resource, scope, spans in TRACES.walk(batch.parse()):
            assembled = is_assembled(resource)
            for span in spans:
                if part := parts.get(span.trace_id.hex()):
                    size = self._size_of(span, part.trace_id)
                    arrival = arrival_of(span, part.trace_id, size, scope=scope.scope.name, assembled=assembled)
                    if (admission := self._assembler.add(arrival, part)) == "held":
                        self._approvals.note(span, arrival, part)
                    yield part.trace_id, admission, arrival.is_agent

    def _size_of(self, item: Any, trace_id: str) -> int:
        """Return an item's size, less any history that its run has shown before."""
        replays = self._assembler.replays_of(trace_id)
        return replays.new_bytes(item.SerializeToString()) if replays else int(item.ByteSize())

    def _queue_closed(self) -> None:
        """Queue the closed runs that need a verdict, finish with the others, and release overdue holds."""
        self._approvals.log_arrived()
        while self._to_close:
            self._assembler.close(self._to_close.popleft(), "memory")
        judged: dict[str, bytes | None] = {}
        for closed in self._assembler.take_closed():
            parts, shared = self._parts_of(closed)
            self._metrics.closed.labels(closed.reason).inc(len(closed.trace_ids))
            self._metrics.late.inc(len(closed.items) * closed.is_late)
            if closed.skip:
                self._metrics.skipped.labels(closed.skip).inc(len(closed.trace_ids))
                if closed.skip == "has_verdict" and not closed.is_late:
                    log.warn_once(_HAS_VERDICT)
                self._holds.forget(closed.trace_ids)
                self._finished += (part for part in parts if part not in shared)
                judged |= dict.fromkeys(closed.trace_ids if closed.skip != "no_agent" else (), EVALUATED_ELSEWHERE)
                continue
            conversation = self._approvals.conversation_of(closed.trace_ids)
            self._revisions.begin(closed, partial(self._add_job, closed, conversation, shared))
            if self._annotates:
                self._holds.awaits_verdict(parts, self._now)
        while self._approvals.to_check_again:
            blame, conversation = self._approvals.to_check_again.popleft()
            self._recall(blame.trace_ids)
            closed = blame.reopened()
            self._revisions.begin(closed, partial(self._add_job, closed, conversation, set(), blame=blame))
        finished, self._finished = self._finished, []
        if finished:
            self._spool.settle(finished, judged=judged)
            self._approvals.forget(finished)
        if overdue := self._holds.due(self._now):
            self._spool.release(overdue)

    def _parts_of(self, closed: Closed[TracePart]) -> tuple[list[TracePart], set[TracePart]]:
        """Return a closed run's parts, and those of them that the assembler still has items of."""
        counts = Counter(closed.items)
        for part, count in counts.items():
            if (left := self._held.pop(part, 0) - count) > 0:
                self._held[part] = left
        return list(counts), {part for part in counts if part in self._held}

    def _add_job(
        self,
        closed: Closed[TracePart],
        conversation: str | None,
        shared: set[TracePart],
        earlier: Earlier | None,
        blame: BlamedTrace | None = None,
    ) -> None:
        """Queue a job. For a revision this may be called by the thread that saves the earlier verdict."""
        job = Job(closed.trace_ids, list(dict.fromkeys(closed.items)), closed.size, closed.reason, time.monotonic())
        job.earlier, job.conversation_id, job.shared_parts = earlier, conversation, shared
        job.earlier_traces = self._approvals.earlier_traces(closed.trace_ids)
        job.blame, job.last_entry = blame, self._approvals.last_entry
        self._backlog.add(job)


LIMITS_TICK_SECONDS = 1.0
# These are shares of the spool's capacity, taken by batches that are kept only for evaluation.
PRESSURE_ABOVE, PRESSURE_DOWN_TO = 0.5, 0.3
ABANDON_ABOVE, ABANDON_DOWN_TO = 0.8, 0.6
RECORD_SECONDS = 86_400.0
"""How long a verdict is kept on disk, for spans that come late and after a restart."""
OUTAGE_SECONDS = 3600.0
"""A request on which the backend has failed for longer than this is taken to be at fault, and may make room."""


class SpoolLimits:
    """A thread that keeps the spool within its limits of size and age. It gives up evaluation before any span."""

    def __init__(
        self, settings: Settings, spool: Spool, assembler: SpoolAssembler, backlog: Backlog, metrics: Metrics
    ) -> None:
        self._spool, self._assembler, self._backlog, self._metrics = spool, assembler, backlog, metrics
        self._retention_days = settings.retention_days
        self._stopping = threading.Event()
        spool.keep_reserve()
        metrics.spool_bytes.set_function(spool.reader.used_bytes)

    def run(self) -> None:
        while not self._stopping.wait(LIMITS_TICK_SECONDS):
            self._spool.keep_reserve()
            self._count_lost(self._spool.expire(oldest_kept_ns(self._retention_days)), "expired")
            self._spool.forget_records(max(oldest_kept_ns(self._retention_days), _ago(RECORD_SECONDS)))
            used, capacity = self._spool.reader.used_bytes(), self._spool.capacity()
            # With no capacity at all, another program has the disk, and giving things up would make no room.
            if capacity and used > capacity * PRESSURE_ABOVE:
                self._count_lost(self._spool.drop_set_aside(_ago(OUTAGE_SECONDS)), "refused")
            is_filling = capacity and used > capacity * PRESSURE_DOWN_TO
            self._relieve(self._spool.reader.evaluation_bytes() if is_filling else 0, capacity)
            self._spool.tidy()

    def stop(self) -> None:
        self._stopping.set()

    def _relieve(self, kept: int, capacity: int) -> None:
        was_under_pressure = self._backlog.under_pressure
        self._backlog.under_pressure = kept > capacity * (PRESSURE_DOWN_TO if was_under_pressure else PRESSURE_ABOVE)
        if not self._backlog.under_pressure:
            return
        log.warn(
            "the spool is filling with traces that wait for evaluation, so the oldest close early and the model is "
            "not asked. Raise max_spool_bytes, workers or judge_concurrency, or lower idle_seconds."
        )
        oldest = self._spool.reader.oldest_parts(kept - capacity * PRESSURE_DOWN_TO)
        self._assembler.close_early({part.trace_id for part in oldest})
        # Drop evaluations only if skipping the model did not free enough room.
        if was_under_pressure and kept > capacity * ABANDON_ABOVE:
            parts = self._spool.reader.oldest_parts(kept - capacity * ABANDON_DOWN_TO)
            trace_ids = list({part.trace_id for part in parts})
            self._spool.settle(parts, judged=dict.fromkeys(trace_ids))
            self._metrics.skipped.labels("abandoned").inc(len(trace_ids))

    def _count_lost(self, lost: Counter[str], reason: str) -> None:
        for signal, count in lost.items():
            self._metrics.dropped.labels(signal, reason).inc(count)
            why = "were older than retention_days" if reason == "expired" else "the backend had refused, to make room"
            log.warn(f"dropped {count:,} spooled items of {signal} that {why}.", kind=f"dropped {signal} {reason}")


def _ago(seconds: float) -> int:
    return int(max(time.time() - seconds, 0) * 1e9)
