"""Decides where each half of an evaluation runs: in the worker process where it can, or else on the calling thread."""

import pickle
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from otel_trajeval.errors import InputError
from otel_trajeval.evaluator import RunEvaluator
from otel_trajeval.ingest.dialects import has_registered_dialects
from otel_trajeval.live import pack
from otel_trajeval.live.worker import PendingCall, Worker, WorkerError
from otel_trajeval.llm import reading_from
from otel_trajeval.model import CloseReason, Evaluation, LogRecord, Span, Trace, Trajectory
from otel_trajeval.pipeline import PreparedRun, Snapshot
from otel_trajeval.processor.config import ProcessorConfig
from otel_trajeval.processor.threads import Pacer, new_log
from otel_trajeval.revision import Earlier
from otel_trajeval.settings import Settings
from otel_trajeval.store import ConversationLog, disconnected, state_dir
from otel_trajeval.util.log import RateLimitedLog

LOADING_CHECK_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class PickledRun:
    """A run that waits for the model. The application keeps it unopened, and so still has it if the worker dies."""

    pickled: bytes


Run = PreparedRun | PickledRun | Evaluation
"""A run after its checks. The worker takes one that needs no model all the way to its verdict."""


def wants_model(run: Run) -> bool:
    return isinstance(run, PickledRun) or (isinstance(run, PreparedRun) and run.prompt is not None)


class EvaluationRunner:
    """Evaluates for the scheduler. One thread at a time prepares through the worker, and any may conclude.

    If a rule needs approvals, the conversation log is on disk even without `data_dir`. The worker and the
    application's other processes then share it, and it outlasts a restart.
    """

    def __init__(self, config: ProcessorConfig, pacer: Pacer, log: RateLimitedLog) -> None:
        self.is_ending = False
        self._config, self._pacer, self._log = config, pacer, log
        self._lock = threading.Lock()
        self._evaluator: RunEvaluator | None = None
        self._worker: Worker | None = None
        self._loading_judges: PendingCall | None = None
        self._being_judged: set[int] = set()  # the id of each run
        self._wants_worker = config.settings.evaluate_in == "process"
        self._is_stopped = False

    def load(self) -> None:
        """Load the policy, the other files and the judges' SDKs. A bad file raises ConfigError."""
        # On a thread of ours, the import would take the GIL for seconds, and a fork would inherit its lock held.
        self._own_evaluator().load_judges()
        # Some servers fork their workers without telling Python.
        disconnected().close()

    @property
    def conversations(self) -> ConversationLog | None:
        """The log of approvals, or None if no rule needs one."""
        return self._own_evaluator().conversations if self._config.snapshot.needs_approvals else None

    def prepare(self, trace: Trace, earlier: Earlier | None, is_inherited: bool) -> tuple[list[Run], bytes | None]:
        """Run the checks on a trace. Return its runs, and the trace packed for a later revision."""
        # The worker would not know the dialects, nor have the application's state, which a Python check may read.
        if has_registered_dialects() or self._config.snapshot.has_python_checks:
            return self._prepare_here(trace, earlier, is_inherited)
        if self.conversations and not self.conversations.folder:
            return self._prepare_here(trace, earlier, is_inherited)  # a log in memory cannot be shared
        if self._worker:
            try:
                return self._prepare_in(self._worker, trace, earlier, is_inherited)
            except WorkerError as error:
                if self._is_stopped:
                    return [], None
                self._worker = None
                self._log.count("the worker process is being replaced", cause=str(error))
        # An application that is only waiting on us gets its verdict sooner from this thread.
        if self._wants_worker and not self.is_ending and not self._pacer.is_awaited:
            self._start_worker()
        if self._is_stopped:
            self.stop()  # the worker may have been starting
            return [], None
        if self._worker:
            return self._prepare_in(self._worker, trace, earlier, is_inherited)
        return self._prepare_here(trace, earlier, is_inherited)

    def conclude(self, run: Run, *, judge: bool) -> Evaluation | None:
        """Take a run to its verdict, asking the model if `judge` is set. Return None if `stop` cut it short."""
        if isinstance(run, Evaluation):
            return run
        if id(run) in self._being_judged:
            return self._abandon(run, "its answer had not come by shutdown")
        if not judge:
            return self._conclude(run, judge=False)
        self._being_judged.add(id(run))
        try:
            return self._conclude(run, judge=True)
        finally:
            self._being_judged.remove(id(run))

    def stop(self) -> None:
        self._is_stopped = True
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        if self._evaluator:
            self._evaluator.close()

    def _conclude(self, run: PreparedRun | PickledRun, *, judge: bool) -> Evaluation | None:
        if isinstance(run, PickledRun) and (worker := self._worker_to_conclude(judge=judge)):
            try:
                return cast(Evaluation, worker.call("conclude", run, judge))
            except WorkerError as error:
                if self._is_stopped:
                    return None
                if judge:
                    self._log.count("a judge call was given up with the worker process", cause=str(error))
                    return self._abandon(run, str(error))
        return self._own_evaluator().conclude(_unpickled(run), judge=judge)

    def _abandon(self, run: PreparedRun | PickledRun, cause: str) -> Evaluation:
        """Conclude without the model's answer. The call may have been billed, so it is counted and not made again."""
        run = _unpickled(run)
        unanswered = replace(run.judge, calls=1, cost_usd=None, error=cause)
        return self._own_evaluator().conclude(replace(run, judge=unanswered), judge=False)

    def _own_evaluator(self) -> RunEvaluator:
        """Return this process's evaluator. It is made on first use, so that a fork does not wait for it."""
        with self._lock, reading_from(self._config.environment):
            if self._evaluator is None:
                config = self._config
                self._evaluator = _make_evaluator(config.settings, config.snapshot, self._log, self._shared_log())
            return self._evaluator

    def _shared_log(self) -> ConversationLog | None:
        """Open the conversation log in the default folder, if a rule needs one and `data_dir` is not set."""
        settings, snapshot = self._config.settings, self._config.snapshot
        for own in (settings, *settings.services.values()):
            snapshot.policy(own.policy)
        if settings.data_dir or not snapshot.needs_approvals:
            return None
        try:
            return ConversationLog(settings, state_dir())
        except (InputError, RuntimeError) as error:  # RuntimeError means that the user has no home.
            self._log.warn(
                "approvals cannot be shared with other processes, so a call in a conversation that has none is "
                f"unchecked. Set data_dir to a folder that can be written ({error})"
            )
            return ConversationLog(settings, is_partial=True)

    def _prepare_here(self, trace: Trace, earlier: Earlier | None, is_inherited: bool) -> tuple[list[Run], bytes]:
        return [*_prepared(self._own_evaluator(), trace, earlier, is_inherited)], pack(trace)

    def _prepare_in(
        self, worker: Worker, trace: Trace, earlier: Earlier | None, is_inherited: bool
    ) -> tuple[list[Run], bytes]:
        earlier = earlier and replace(earlier, spans=())  # the trace has them already
        # Each span is an argument of its own, so that the GIL can be yielded between them.
        runs, packed = worker.call("prepare", earlier, is_inherited, trace.logs, trace.close_reason, *trace.spans)
        return runs, packed

    def _start_worker(self) -> None:
        config = self._config
        try:
            worker = Worker(
                threads=config.settings.judge_concurrency + 2,  # one more to prepare, and one to import the SDKs
                isolated=True,
                environment=config.environment,
                directory=config.directory,
                pause=self._pacer.pause,
            )
            folder = self.conversations.folder if self.conversations else None
            worker.start(_EvaluationService, config.settings, config.snapshot, folder)
        except WorkerError as error:
            self._wants_worker = False
            self._log.count("runs are evaluated on a thread, for want of a worker process", cause=str(error))
        else:
            self._loading_judges, self._worker = None, worker

    def _worker_to_conclude(self, *, judge: bool) -> Worker | None:
        """Return the worker once it is ready, or None if the application is waiting and this thread would be quicker.

        The judges' SDKs take seconds to import, so the worker begins that only when the first call is due.
        """
        while (worker := self._worker) and worker.is_alive:
            loading = self._loading_judges
            is_ready = bool(loading and loading.wait(0)) if judge else not self._pacer.is_awaited
            if is_ready:
                return worker
            if self._pacer.is_awaited:
                break
            loading = self._loading_judges = loading or worker.submit("load_judges")
            loading.wait(LOADING_CHECK_SECONDS)
        return None


class _EvaluationService:
    """What the worker process runs."""

    def __init__(self, settings: Settings, snapshot: Snapshot, log_folder: Path | None) -> None:
        conversations = ConversationLog(settings, log_folder) if log_folder else None
        self._evaluator = _make_evaluator(settings, snapshot, new_log(), conversations)

    def load_judges(self) -> None:
        self._evaluator.load_judges()

    def prepare(
        self,
        earlier: Earlier | None,
        is_inherited: bool,
        logs: tuple[LogRecord, ...],
        reason: CloseReason,
        *spans: Span,
    ) -> tuple[list[Run], bytes]:
        """Return a trace's runs, and the trace packed for a later revision."""
        trace = Trace(spans, logs, reason)
        runs: list[Run] = [
            PickledRun(pickle.dumps(run)) if run.prompt else self.conclude(run, judge=False)
            for run in _prepared(self._evaluator, trace, earlier, is_inherited)
        ]
        return runs, pack(trace)

    def conclude(self, run: PreparedRun | PickledRun, judge: bool) -> Evaluation:
        """Return the verdict without the run's steps, which the application would unpickle for nothing."""
        run = _unpickled(run)
        whole = run.trajectory
        outline = Trajectory(whole.id, trace_id=whole.trace_id, root_span_id=whole.root_span_id, service=whole.service)
        return Evaluation(outline, self._evaluator.conclude(run, judge=judge).verdict)


def _make_evaluator(
    settings: Settings, snapshot: Snapshot, log: RateLimitedLog, conversations: ConversationLog | None
) -> RunEvaluator:
    with snapshot.in_use():
        return RunEvaluator(
            settings,
            conversations=conversations,
            on_store_error=lambda cause: log.count("the store could not be used", cause=cause),
        )


def _prepared(evaluator: RunEvaluator, trace: Trace, earlier: Earlier | None, is_inherited: bool) -> list[PreparedRun]:
    """Check a trace's runs. One in an inherited trace gets an id of its own, or it could supersede the parent's."""
    read = evaluator.read_closed(trace)
    if is_inherited:
        runs = [replace(run, id=f"{run.id}-{run.root_span_id}") if run.id == run.trace_id else run for run in read.runs]
        read = read._replace(runs=runs)
    return evaluator.prepare_trace(read, earlier)


def _unpickled(run: PreparedRun | PickledRun) -> PreparedRun:
    return cast(PreparedRun, pickle.loads(run.pickled)) if isinstance(run, PickledRun) else run
