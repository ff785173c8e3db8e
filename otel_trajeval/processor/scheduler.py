"""Takes closed traces to verdicts, with one thread that prepares them and one for each judge call under way."""

import queue
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from opentelemetry.sdk.trace import ReadableSpan

from otel_trajeval.annotate import stamp_late, write_verdicts
from otel_trajeval.judge import content_capture_hint
from otel_trajeval.live import LARGE_RUN_BYTES, BlamedTrace, Closed, Replays, Revisions, joined
from otel_trajeval.model import Evaluation, LogRecord, Span, Trace, Trajectory, Verdict
from otel_trajeval.otlp import AnnotatedSpan, from_readables
from otel_trajeval.processor.approvals import BlamedRuns
from otel_trajeval.processor.config import ProcessorConfig
from otel_trajeval.processor.deliveries import Deliveries
from otel_trajeval.processor.outbox import Outbox
from otel_trajeval.processor.runner import EvaluationRunner, Run, wants_model
from otel_trajeval.processor.spans import EmptySpan, Item, size_of
from otel_trajeval.processor.threads import Pacer, seconds_until, start_thread
from otel_trajeval.revision import Earlier
from otel_trajeval.util.log import RateLimitedLog

JUDGING_SHARE = 0.25
"""Once waiting traces take this share of the buffer, new ones get the deterministic checks alone."""
REVISIONS_SHARE = 0.1
"""The share of the buffer for what is kept of evaluated runs in case more of their spans come."""
PREPARERS = 4
TURN_SECONDS = 0.5
"""Runs are prepared one at a time, in order. With Python checks, the next begins anyway after this long."""
NOT_EVALUATED = "a run could not be evaluated"

Task = Callable[[], None]
Tasks = queue.SimpleQueue[Task | None]


class HeldTrace:
    """One closed trace, from the time that it waits for evaluation until its verdicts are in the outbox.

    With `hold_until`, it has the only copy of the spans, and sends them exactly once: with the verdicts on them if
    those come in time.
    """

    def __init__(
        self, closed: Closed[Item], conversation_id: str | None, outbox: Outbox, pacer: Pacer, hold_until: float | None
    ) -> None:
        self.closed = closed
        self.conversation_id = conversation_id
        self.last_entry = 0
        """The conversation log's newest entry when the checks began."""
        self.lifting: BlamedTrace | None = None
        """Set if this checks a run again, for an approval that came after its verdict."""
        self.hold_until = hold_until
        self.done = threading.Event()
        self.earlier: Earlier | None = None
        self.verdicts: list[Verdict] = []
        self.packed: bytes | None = None
        """The spans as they were evaluated, to be kept for a revision."""
        self._outbox = outbox
        self._pacer = pacer
        self._lock = threading.Lock()
        spans = [(item, size) for item, size in closed.items if isinstance(item, ReadableSpan)]
        self._originals = [item for item in spans if not isinstance(item[0], EmptySpan)] or spans
        self.has_lost_spans = any(isinstance(span, EmptySpan) for span, _ in spans)
        self.spans: list[Span] = []
        self._annotated: list[Span] = []
        self._runs: dict[int, Run] = {}
        self._undelivered = self._unfinished = 0

    def trace(self) -> Trace:
        """Convert the spans, and add the earlier ones if these are late."""
        spans = from_readables(self._pacer.paced(original for original, _ in self._originals))
        if self.closed.size > LARGE_RUN_BYTES:
            spans = map(Replays().span, spans)
        logs = tuple(item for item, _ in self.closed.items if isinstance(item, LogRecord))
        trace = joined(Trace(tuple(spans), logs, self.closed.reason), self.earlier)
        trace = self.lifting.or_root(trace) if self.lifting else trace
        self.spans = list(trace.spans)
        return trace

    def blame(self) -> BlamedTrace | None:
        """Return the blame for a missing approval that stands now. A revision that changes nothing has no verdicts."""
        closed = self.closed
        blame = (
            BlamedTrace.of(closed.trace_ids, closed.reason, self.verdicts, self.spans)
            if self.verdicts
            else self.lifting
        )
        return blame and replace(blame, last_entry=self.last_entry)

    def expect(self, runs: Sequence[Run]) -> None:
        with self._lock:
            self._runs = {id(run): run for run in runs}
            self._undelivered = self._unfinished = len(runs)

    def unclaimed(self) -> list[Run]:
        with self._lock:
            return list(self._runs.values())

    def claim(self, run: Run) -> bool:
        """Return True the first time only. At shutdown a run may be concluded twice, with the judge and without."""
        with self._lock:
            return self._runs.pop(id(run), None) is not None

    def deliver(self, evaluation: Evaluation) -> None:
        """Write a verdict onto the spans if they are still held, and otherwise send it as markers."""
        with self._lock:
            self._undelivered -= 1
            self.verdicts.append(evaluation.verdict)
            spans = self._annotated or self.spans
            self._annotated, markers = write_verdicts(
                [evaluation], spans, "annotate", already_sent=self.hold_until is None
            )
        markers = stamp_late(markers, beside_trace=True)
        self._outbox.put([(marker, size_of(marker)) for marker in self._pacer.paced(markers)])
        if not self._undelivered:
            self.release()

    def finish_run(self) -> bool:
        """Count a run as finished, and return whether it was the last."""
        with self._lock:
            self._unfinished -= 1
            return not self._unfinished

    def release(self) -> None:
        """Send the held spans, with whatever verdicts they have by now."""
        with self._lock:
            if self.hold_until is None:
                return
            self.hold_until = None
            items: list[Item] = list(self._originals)
            for index, annotated in enumerate(self._annotated):
                if annotated is not self.spans[index]:
                    original, size = self._originals[index]
                    items[index] = AnnotatedSpan(original, annotated), size
            self._outbox.put(items)

    def free(self) -> None:
        """Drop the spans, once they are released and every run is finished."""
        for held in (self._annotated, self.spans, self._originals, self.closed.items):
            self._pacer.clear(held)


class ProcessorScheduler:
    """Queues closed traces in memory. Runs that need no model never wait behind those that do."""

    def __init__(
        self, config: ProcessorConfig, outbox: Outbox, deliveries: Deliveries, pacer: Pacer, log: RateLimitedLog
    ) -> None:
        self.held_bytes = 0
        self.revisions = Revisions(
            config.settings.max_buffer_bytes * REVISIONS_SHARE, max_trace_bytes=config.settings.max_trace_bytes
        )
        self._config = config
        self._outbox, self._deliveries = outbox, deliveries
        self._blamed = BlamedRuns()
        self._searches: list[threading.Event] = []
        """One for each queued task that logs approvals and searches for new ones."""
        self._log = log
        self._lock = threading.Lock()
        self._jobs: dict[HeldTrace, None] = {}  # a set, oldest first
        self._to_prepare: Tasks = queue.SimpleQueue()
        self._to_judge: Tasks = queue.SimpleQueue()
        self._judges = config.settings.judge_concurrency if config.uses_model else 0
        self._preparing: list[threading.Thread] = []
        self._taking_turn = threading.Lock()
        self._last_turn: threading.Event | None = None
        self._runner = EvaluationRunner(config, pacer, log)
        self._has_given_up = self._may_have_calls = self._is_stopped = False
        self._pacer = pacer

    def start(self, *, check: bool) -> None:
        """Start the threads. With `check`, first load the files that evaluation needs, so that a bad one raises."""
        if check:
            self._runner.load()
        for _ in range(self._judges):
            start_thread("judge", partial(self._work, self._to_judge.get))
        for _ in range(PREPARERS if self._config.snapshot.has_python_checks else 1):
            self._preparing.append(start_thread("prepare", partial(self._work, self._next_in_turn)))

    def submit(self, closed: Closed[Item], conversation_id: str | None, *, hold_until: float | None = None) -> None:
        """Queue a trace for evaluation. With `hold_until`, its spans are sent from here, by that time at the latest."""
        self._add(HeldTrace(closed, conversation_id, self._outbox, self._pacer, hold_until))

    def add_approvals(self, runs: Sequence[Trajectory]) -> None:
        """Log approvals ahead of every trace that is submitted later, and check again the runs that lacked one."""
        if runs or (self._blamed and not self._searches):
            self._searches.append(done := threading.Event())
            self._to_prepare.put(partial(self._log_approvals, runs, done))

    def wait(self, deadline: float) -> bool:
        """Wait for the approvals and traces that have been submitted so far. Return False if time ran out."""
        if not all(done.wait(seconds_until(deadline)) for done in self._searches.copy()):
            return False
        return all(job.done.wait(seconds_until(deadline)) for job in self._unfinished())

    def release_overdue(self) -> None:
        """Send the spans that have waited too long for their verdict."""
        now = time.monotonic()
        for job in self._unfinished():
            if (hold_until := job.hold_until) is not None:
                if hold_until > now:
                    return
                self._log.count("a trace was sent before its verdict, after max_hold_seconds")
                job.release()

    def begin_ending(self) -> None:
        """Start no worker process from now on."""
        self._runner.is_ending = True

    def give_up_judging(self) -> None:
        """Conclude what waits on the model without it, on the one thread that never does."""
        self._has_given_up = True
        if self._unfinished():
            self._may_have_calls = True
            self._to_prepare.put(self._conclude_waiting)

    def stop(self) -> None:
        """Send what is still held, and start no more work."""
        self._is_stopped = True
        unfinished = self._unfinished()
        for job in unfinished:
            job.release()
        if unfinished:
            self._log.count("a run was not evaluated within shutdown_seconds", times=len(unfinished))
        for _ in range(self._judges):
            self._to_judge.put(None)
        for _ in self._preparing:
            self._to_prepare.put(None)
        self._runner.stop()

    def close(self, deadline: float) -> None:
        """Wait for the preparing threads, since one that is inside re2 when Python exits aborts the process."""
        for thread in self._preparing:
            thread.join(seconds_until(deadline))
            if thread.is_alive():
                return
        # A judge call that was given up may yet return, and write to the ledger.
        if not self._may_have_calls:
            self._runner.close()

    def _add(self, job: HeldTrace) -> None:
        with self._lock:
            self._jobs[job] = None
            self.held_bytes += job.closed.size
        self.revisions.begin(job.closed, partial(self._begin, job))

    def _log_approvals(self, runs: Sequence[Trajectory], done: threading.Event) -> None:
        try:
            if conversations := self._runner.conversations:
                for run in runs:
                    conversations.join(run)
                for job in self._answered():
                    self._add(job)
        finally:
            self._searches.remove(done)
            done.set()

    def _answered(self) -> list[HeldTrace]:
        """Return a job for each of the blamed traces whose approval may have come since."""
        jobs = []
        if self._blamed and (conversations := self._runner.conversations):
            for conversation_id, blame in self._blamed.take_answered(conversations):
                jobs.append(job := HeldTrace(blame.reopened(), conversation_id, self._outbox, self._pacer, None))
                job.lifting = blame
        return jobs

    def _unfinished(self) -> list[HeldTrace]:
        with self._lock:
            return list(self._jobs)

    def _next_in_turn(self) -> Task | None:
        """Return the next task to prepare, once the one before has ended or has had `TURN_SECONDS`."""
        with self._taking_turn:
            if (task := self._to_prepare.get()) is None:
                return None
            if self._last_turn:
                self._last_turn.wait(TURN_SECONDS)
            turn = self._last_turn = threading.Event()

        def take_turn() -> None:
            try:
                task()
            finally:
                turn.set()

        return take_turn

    def _work(self, next_task: Callable[[], Task | None]) -> None:
        while (task := next_task()) and not self._is_stopped:
            with self._log.catching(NOT_EVALUATED):
                task()
            self._pacer.pause()
            del task  # or its spans would be kept alive while we wait for the next

    def _begin(self, job: HeldTrace, earlier: Earlier | None) -> None:
        job.earlier = earlier
        if earlier:
            job.release()  # the spans that the verdict belongs on have gone, so it follows as markers
        self._to_prepare.put(partial(self._prepare, job))

    def _prepare(self, job: HeldTrace) -> None:
        runs: Sequence[Run] = []
        with self._log.catching(NOT_EVALUATED):
            if job.conversation_id and (conversations := self._runner.conversations):
                with suppress(sqlite3.Error):  # the checks then report that the log could not be used
                    job.last_entry = conversations.last_entry()
            runs, job.packed = self._runner.prepare(job.trace(), job.earlier, job.closed.is_inherited)
        if not runs:
            self._finish(job)
        job.expect(runs)
        for run in runs:
            if wants_model(run) and self._may_judge(job):
                self._to_judge.put(partial(self._conclude, job, run, judge=True))
            else:
                self._conclude(job, run, judge=False)

    def _may_judge(self, job: HeldTrace) -> bool:
        waiting_bytes = self.held_bytes - job.closed.size
        if job.closed.reason == "memory" or waiting_bytes > self._config.settings.max_buffer_bytes * JUDGING_SHARE:
            self._log.count("a judge call was given up to stay within max_buffer_bytes")
            return False
        return not self._has_given_up

    def _conclude_waiting(self) -> None:
        for job in self._unfinished():
            for run in job.unclaimed():
                self._conclude(job, run, judge=False)

    def _conclude(self, job: HeldTrace, run: Run, *, judge: bool) -> None:
        if judge and self._has_given_up:
            return
        evaluation = None
        with self._log.catching(NOT_EVALUATED):
            self._pacer.pause()
            evaluation = self._runner.conclude(run, judge=judge)
        if not job.claim(run):
            return
        if evaluation:
            with self._log.catching("a verdict could not be written into its trace"):
                job.deliver(evaluation)
            with self._log.catching("a verdict could not be passed on"):
                self._deliveries.add(evaluation, job.spans)
            if not job.has_lost_spans and (hint := content_capture_hint(evaluation.verdict)):
                self._log.warn_once(hint)
            self._pacer.pause()
            if self._config.on_verdict:
                with self._log.catching("on_verdict raised"):
                    self._config.on_verdict(evaluation.verdict)
        if job.finish_run():
            self._finish(job)

    def _finish(self, job: HeldTrace) -> None:
        job.release()
        with self._log.catching("a run was not kept for revision"):
            self.revisions.finish(job.closed.trace_ids, job.verdicts, None if job.has_lost_spans else job.packed)
        again = []
        if job.conversation_id and (job.verdicts or job.lifting):
            with self._log.catching("approvals could not be read"):
                self._blamed.set(job.conversation_id, job.closed.trace_ids, blame := job.blame())
                again = self._answered() if blame else []
        if again:
            again[-1].done = job.done  # so that a flush waits for it too
        for each in again:
            self._add(each)
        with self._lock:
            del self._jobs[job]
            self.held_bytes -= job.closed.size
        if not again:
            job.done.set()
        job.free()
