"""Takes each job from the backlog to a saved verdict: through a worker, then the model if need be, then the spool."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from otel_trajeval.errors import TrajevalError, describe
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.judge import content_capture_hint
from otel_trajeval.live import Revisions
from otel_trajeval.live.worker import PendingCall, Worker, WorkerError, WorkerTimeout
from otel_trajeval.model import Compliance, JudgeRun, OfflineFindings, Span, Trajectory, Verdict
from otel_trajeval.pipeline import PreparedRun, Snapshot
from otel_trajeval.receiver import log
from otel_trajeval.receiver.approvals import ApprovalTracker
from otel_trajeval.receiver.backlog import Backlog, Job
from otel_trajeval.receiver.jobs import (
    FinishedJob,
    JobFailure,
    JobResult,
    JobService,
    PreparedJob,
    conclude,
    load_traces,
)
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.receiver.spool import Spool
from otel_trajeval.settings import Settings

logger = logging.getLogger("otel_trajeval.receiver")

SLOW_SECONDS = 2.0
"""After this long on one job, the rest of its bundle is left to the other workers."""
START_SECONDS, RESTART_PAUSE_SECONDS = 300.0, 2.0
MAX_CRASHES = 2
"""A job is given up at its second crash, since the first may not have been its fault."""
REPLACE_AFTER_BYTES = 32 << 20
"""A worker is replaced after a job of this size, since a process does not give all of its memory back."""
LINGER_SECONDS = 0.05
MAX_UNSAVED = 256
_CRASH = JobFailure("crash", "it crashed the process that was reading it, perhaps for lack of memory")


class JobRunner:
    """A thread that keeps one worker process busy, and replaces it when a job crashes it or hangs it."""

    def __init__(
        self,
        settings: Settings,
        snapshot: Snapshot,
        spool: Spool,
        backlog: Backlog,
        on_result: Callable[[Job, JobResult], None],
    ) -> None:
        self._settings, self._snapshot, self._spool = settings, snapshot, spool
        self._backlog, self._on_result = backlog, on_result
        self._worker: Worker | None = None
        self._stopping = threading.Event()

    def run(self) -> None:
        while not self._stopping.is_set():
            bundle = self._backlog.take()
            if worker := self._ready_worker():
                self._run_bundle(worker, bundle)
            else:
                self._backlog.put_back(bundle)
                self._stopping.wait(RESTART_PAUSE_SECONDS)

    def stop(self) -> None:
        self._stopping.set()
        if self._worker:
            self._worker.kill()

    def _ready_worker(self) -> Worker | None:
        """Return the worker, starting one if need be. Return None if that fails, or the receiver is stopping."""
        try:
            if not (self._stopping.is_set() or (self._worker and self._worker.is_alive)):
                self._worker = Worker()
                self._worker.start(JobService, self._spool.path, self._settings, self._snapshot, timeout=START_SECONDS)
        except WorkerError as error:
            if not self._stopping.is_set():
                log.warn(f"a worker did not start, so runs wait in the spool: {error}")
            return None
        return None if self._stopping.is_set() else self._worker

    def _run_bundle(self, worker: Worker, bundle: Sequence[Job]) -> None:
        if not self._read(worker, bundle):
            return
        jobs = deque(bundle)
        call = worker.submit("evaluate_next")
        while jobs:
            job = jobs.popleft()
            result = self._await_result(call, jobs)
            if self._stopping.is_set():
                return
            if jobs:
                # The worker goes on with the next job while this one is passed on.
                call = worker.submit("evaluate_next")
            self._pass_on(job, result)
        if max(job.size for job in bundle) > REPLACE_AFTER_BYTES:
            worker.kill()

    def _read(self, worker: Worker, bundle: Sequence[Job]) -> bool:
        """Have the worker read a bundle. If that fails, any job may be at fault, so each is tried again alone."""
        failure = self._await_result(worker.submit("read", bundle), deque())
        if failure and not self._stopping.is_set():
            for job in bundle:
                self._pass_on(job, failure if len(bundle) == 1 else _CRASH)
        return not failure

    def _pass_on(self, job: Job, result: JobResult) -> None:
        if result is _CRASH and job.crashes + 1 < MAX_CRASHES:
            job.crashes += 1
            self._backlog.put_back([job])
        else:
            self._on_result(job, result)

    def _await_result(self, call: PendingCall, rest: deque[Job]) -> JobResult:
        """Wait for one job. If it is slow or ends the worker, move the rest of its bundle back to the backlog."""
        limit = self._settings.worker_timeout_seconds
        if not call.wait(min(SLOW_SECONDS, limit)):
            self._give_back(rest)
        try:
            result: JobResult = call.result(max(limit - SLOW_SECONDS, 0))
            return result
        except WorkerTimeout:
            failure = JobFailure("timeout", f"reading and checking it took over {limit:g} s (worker_timeout_seconds)")
        except TrajevalError:
            failure = _CRASH
        self._give_back(rest)
        return failure

    def _give_back(self, jobs: deque[Job]) -> None:
        self._backlog.put_back(jobs)
        jobs.clear()


class JudgeQueue:
    """Takes the workers' results, and asks the model about the jobs that need it."""

    def __init__(
        self,
        settings: Settings,
        evaluator: RunEvaluator,
        spool: Spool,
        backlog: Backlog,
        metrics: Metrics,
        save: Callable[[Job, FinishedJob], None],
    ) -> None:
        self._settings, self._evaluator, self._save = settings, evaluator, save
        self._spool, self._backlog, self._metrics = spool, backlog, metrics
        self._for_model: queue.SimpleQueue[tuple[Job, PreparedJob]] = queue.SimpleQueue()
        metrics.waiting_runs.set_function(lambda: len(backlog))
        metrics.queue_age.labels("evaluation").set_function(backlog.age)

    def take(self, job: Job, result: JobResult) -> None:
        """Finish a job, or queue it for the model. This never waits for the model."""
        if isinstance(result, FinishedJob):
            if not result.verdicts and job.earlier is None:
                self._metrics.skipped.labels("no_run").inc()
            self._save(job, result)
        elif isinstance(result, JobFailure) or not self._backlog.may_ask_model(job):
            self._conclude(job, result, judge=False)
        elif self._backlog.reserve_judge_slot(job):
            self._for_model.put((job, result))

    def ask_model(self) -> None:
        """Judge queued jobs for ever. `judge_concurrency` threads run this."""
        while True:
            job, prepared = self._for_model.get()
            self._conclude(job, prepared, judge=self._backlog.may_ask_model(job))

    def _conclude(self, job: Job, result: PreparedJob | JobFailure, *, judge: bool) -> None:
        try:
            # This reads what the worker failed on. An error that escaped would stop the receiver at every start.
            prepared = self._given_up(job, result) if isinstance(result, JobFailure) else result
            done = conclude(job, prepared, self._evaluator, self._settings, judge=judge)
        except Exception as error:
            log.warn(f"trace {job.trace_ids[0]} got no verdict: {describe(error)}. Please report it.", kind="conclude")
            self._metrics.skipped.labels("error").inc()
            done = FinishedJob([])
        self._save(job, done)

    def _given_up(self, job: Job, failure: JobFailure) -> PreparedJob:
        """Stand in for a job that failed, with empty runs that end as `not_evaluated` on its last spans to arrive."""
        self._metrics.worker_failures.labels(failure.cause).inc()
        log.warn(f"trace {job.trace_ids[0]} was not evaluated: {failure.detail}.", kind=f"worker {failure.cause}")
        for part in sorted(job.parts, reverse=True):
            [loaded] = load_traces(self._spool.reader, [[part]])
            if loaded.spans:
                service = str(loaded.spans[-1].origin.resource.get("service.name", "")) or None
                judge = JudgeRun(self._settings.for_service(service).judge, "given_up", error=failure.detail)
                run = Trajectory("", trace_id=part.trace_id, service=service, coverage="structure_only", redactions={})
                runs = [
                    PreparedRun(replace(run, id=run_id), Compliance(), OfflineFindings(), judge, {}, revision=revision)
                    for run_id, revision in _runs_left_open(job, loaded.spans[-1])
                ]
                return PreparedJob(runs, [*loaded.stubs.values()], is_revision=job.earlier is not None)
        return PreparedJob([], [])


def _runs_left_open(job: Job, span: Span) -> Iterator[tuple[str, int]]:
    """Yield the id and next revision of each run that unread spans put in doubt. A failed run stays failed."""
    if job.earlier is None or not (job.earlier.runs or job.earlier.failures_only):
        yield span.trace_id, 1
    elif job.earlier.runs:
        verdicts = (last.verdict for last in job.earlier.runs)
        yield from ((last.trajectory_id, last.revision + 1) for last in verdicts if last.outcome != "fail")
    else:
        yield f"{span.trace_id}-{span.span_id}", 1


class VerdictWriter:
    """A thread that saves each verdict with the spans that carry it. Those close in time share a transaction."""

    def __init__(
        self,
        settings: Settings,
        spool: Spool,
        backlog: Backlog,
        revisions: Revisions,
        approvals: ApprovalTracker,
        metrics: Metrics,
        on_saved: Callable[[FinishedJob], None],
    ) -> None:
        self._revisions, self._approvals, self._on_saved = revisions, approvals, on_saved
        self._spool, self._backlog, self._metrics = spool, backlog, metrics
        self._logs_every_verdict = not settings.forward
        self._has_logged_a_verdict = False
        self._unsaved: queue.Queue[tuple[Job, FinishedJob]] = queue.Queue(MAX_UNSAVED)

    def take(self, job: Job, done: FinishedJob) -> None:
        """Queue a job to be saved. This waits only while the spool cannot keep up, as on a full disk."""
        self._unsaved.put((job, done))

    def run(self) -> None:
        while True:
            first = self._unsaved.get()
            time.sleep(LINGER_SECONDS)
            self.save([first, *(self._unsaved.get() for _ in range(self._unsaved.qsize()))])

    def save(self, finished: Sequence[tuple[Job, FinishedJob]]) -> None:
        judged: dict[str, bytes | None] = {}
        for job, done in finished:
            # This adds to the backlog any later spans of the trace that have closed meanwhile.
            record = self._revisions.finish(job.trace_ids, done.verdicts, done.packed)
            judged |= dict.fromkeys(Revisions.traces_of(record), record)
        parts = [part for job, _ in finished for part in job.parts if part not in job.shared_parts]
        # This comes first, so that a kill cannot leave a verdict saved and its blame forgotten.
        for job, done in finished:
            self._approvals.judged(job, done)
        self._spool.settle(parts, judged=judged, verdicts=[done.encoded for _, done in finished if done.encoded])
        self._approvals.forget(parts)
        for job, done in finished:
            for verdict in done.verdicts:
                self._report(verdict)
            self._on_saved(done)
            self._backlog.finish(job)

    def _report(self, verdict: Verdict) -> None:
        self._metrics.count_verdict(verdict)
        if verdict.judge.failed:
            log.warn(f"the judge gave no verdict on some runs: {verdict.judge.status}. See their trajeval.reason.")
        has_calls = verdict.efficiency.model_turns or verdict.efficiency.tool_calls  # a root may come before them
        if has_calls and (hint := content_capture_hint(verdict)):
            log.warn_once(hint)
        if self._logs_every_verdict or not self._has_logged_a_verdict:
            self._has_logged_a_verdict = True
            blamed = "".join(f" at step {step.step_id}, {step.category}" for step in verdict.failure_steps[:1])
            rest = "" if self._logs_every_verdict else ". Later verdicts are not logged."
            revision = f" (revision {verdict.revision})" if verdict.revision > 1 else ""
            logger.info("trace %s: %s%s%s%s", verdict.trace_id, verdict.outcome, blamed, revision, rest)
