"""The background half of a processor, in one process: inbox → assembler → evaluation → outbox."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor
from opentelemetry.trace import SpanContext, format_span_id, format_trace_id

from otel_trajeval.guard import listen
from otel_trajeval.live import Arrival, Assembler, Closed
from otel_trajeval.llm import describe_cap
from otel_trajeval.model import APPROVAL, LogRecord, Record
from otel_trajeval.otlp import as_dict, from_readable
from otel_trajeval.processor import termination
from otel_trajeval.processor.approvals import ApprovalCollector
from otel_trajeval.processor.config import ProcessorConfig
from otel_trajeval.processor.deliveries import Deliveries
from otel_trajeval.processor.inbox import Entry, Inbox, LostLog, RootStarted
from otel_trajeval.processor.outbox import Outbox, SdkExporter, exporter_for
from otel_trajeval.processor.scheduler import ProcessorScheduler
from otel_trajeval.processor.spans import SPAN_BYTES, EmptySpan, Item, LostSpan, SharedSpan, size_of
from otel_trajeval.processor.threads import Pacer, new_log, seconds_until, start_thread

TICK_SECONDS = 0.1
TIGHT_TICK_SECONDS = 0.002
APPROVAL_SEARCH_SECONDS = 1.0
"""While a run is blamed, the log is searched this often for approvals that other processes have added."""
# Shares of the buffer. What they leave is for spans on their way in and out, which are the last to be given up.
OPEN_SHARE = 0.4
WAITING_SHARE = 0.4
UNEVALUATED_SHARE = 0.05  # more, for runs that wait only for a verdict that says that they were not evaluated
# Shares of the time for shutdown, by which judging and then all evaluation is given up. The rest is for the export.
JUDGING_TIME = 0.7
EVALUATING_TIME = 0.85

_Request = tuple[Callable[[], None], threading.Event]


class Engine:
    """Owns the threads of one process. Its own thread empties the inbox into the assembler every tick."""

    def __init__(self, config: ProcessorConfig, is_inherited: Callable[[str], bool] = lambda trace_id: False) -> None:
        settings = config.settings
        self.has_met_provider = False
        self._config = config
        self._log = new_log()
        self._pacer = Pacer()
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._approvals = ApprovalCollector() if config.has_policy and not settings.receiver else None
        self._has_new_approval, self._next_approval_search = False, 0.0
        self._listener = self._hear  # `listen` keeps only a weak reference
        self.inbox = Inbox(
            settings.max_buffer_bytes, wake=lambda: self._requests.put(None), tracks_open_spans=bool(self._approvals)
        )
        self._assembler: Assembler[Item] = Assembler(
            settings,
            live=True,
            by_conversation=settings.group_by == "conversation" and not settings.receiver,
            max_bytes=settings.max_buffer_bytes * OPEN_SHARE,
            is_inherited=is_inherited,
        )
        self._exporter = exporter_for(config, self._pacer)
        self._outbox = Outbox(self._exporter, self._pacer, self._log, config)
        self._deliveries = Deliveries(config, self._log)
        self._scheduler = ProcessorScheduler(config, self._outbox, self._deliveries, self._pacer, self._log)
        self._shutting_down = threading.Lock()
        self._is_running = True
        self._has_closed_all, self._has_ended = threading.Event(), threading.Event()
        self._judging_deadline = inf
        """After SIGTERM, the time past which an application that is exiting must not wait for the model."""
        self._is_exiting = False

    def start(self, *, check: bool) -> None:
        """Start the threads. With `check`, the policy and the other files are loaded first, so a bad one raises."""
        if not self.inbox.is_open:
            return
        if check:
            self._deliveries.check()
        if not self._config.settings.receiver:
            self._scheduler.start(check=check)
            if check and (cap := describe_cap(self._config.settings)):
                self._log.warn(cap)
        if self._approvals:
            listen(self._listener)
        self._outbox.start()
        self._deliveries.start()
        start_thread("assemble", self._run)
        _at_multiprocessing_exit(self.shutdown)
        if self._config.settings.finish_on_sigterm:
            termination.finish_on_sigterm(self)

    def after_fork(self) -> "Engine":
        """Return an engine for a forked process. The spans that began before the fork are the parent's to evaluate."""
        queued = set(map(format_trace_id, self.inbox.trace_ids()))
        child = Engine(self._config, lambda trace_id: trace_id in queued or self._assembler.knows(trace_id))
        if not self.inbox.is_open:
            child.inbox.close()
        return child

    def meet_provider(self, span: ReadableSpan, processor: SpanProcessor) -> None:
        """Look at the provider's other processors, which can be reached only through its first span."""
        self.has_met_provider = True
        siblings = _exporting_siblings(span)
        exporters = [sibling.span_exporter for sibling in siblings]
        self._deliveries.find_traces_with(lambda: [sibling.force_flush() for sibling in siblings])
        if exporters and self._config.owns_spans:
            self._log.warn(
                "with delivery annotate, TrajectoryProcessor exports every span itself, and another "
                "processor exports them too. A backend that gets both may show each span twice, or lose the verdict. "
                "Remove the other"
            )
        if isinstance(self._exporter, SdkExporter) and any(e is self._config.exporter for e in exporters):
            self._exporter.is_shared = True
            _shut_down_first(span, processor.shutdown)

    def flush(self, seconds: float) -> bool:
        """Evaluate and send every run that has ended. Return False if time ran out, or an export failed."""
        if not self.inbox.is_open:
            return True
        deadline, losses = time.monotonic() + seconds, self._outbox.losses
        self._pacer.is_awaited = True
        try:
            is_evaluated = self._ask(self._assembler.close_whole, deadline) and self._scheduler.wait(deadline)
            is_sent = is_evaluated and self._outbox.flush(deadline) and self._outbox.losses == losses
            return self._deliveries.flush(deadline) and is_sent
        finally:
            self._pacer.is_awaited = False

    def shutdown(self) -> None:
        self._end(self._config.settings.shutdown_seconds, JUDGING_TIME)

    def terminate(self, seconds: float) -> None:
        """Shut down without waiting for the model, or finish a shutdown that the signal has interrupted."""
        self._scheduler.give_up_judging()
        if self._end(min(seconds, self._config.settings.shutdown_seconds), 0) or self._has_ended.is_set():
            return
        deadline = time.monotonic() + seconds
        is_evaluated = self._stop_assembling(deadline) and self._scheduler.wait(deadline)
        if not (is_evaluated and self._outbox.flush(deadline) and self._deliveries.flush(deadline)):
            self._log.count("SIGTERM cut the shutdown short, and the last verdicts are lost")

    def expect_exit(self, deadline: float, *, is_certain: bool) -> None:
        """Note that the application is handling SIGTERM. If it exits, the model is given up at `deadline`."""
        if not is_certain and (self._held_bytes or self.inbox.trace_ids()):
            self._log.warn(
                "SIGTERM came while verdicts are pending. They are sent at exit, but not by os._exit or SIGKILL"
            )
        self._judging_deadline, self._is_exiting = deadline, is_certain

    @property
    def _held_bytes(self) -> int:
        return self._assembler.held_bytes + self._scheduler.held_bytes + self._outbox.held_bytes

    def _end(self, seconds: float, judging_time: float) -> bool:
        """Shut down within `seconds`, of which the model gets a share. Return False if another call has begun to."""
        if not self.inbox.is_open or not self._shutting_down.acquire(blocking=False):
            return False
        began = time.monotonic()
        try:
            self._stop_assembling(began + seconds * EVALUATING_TIME)
            self._scheduler.wait(min(began + seconds * judging_time, self._judging_deadline))
        finally:  # Ctrl-C gives up the judge, and not the spans that wait for it.
            self._scheduler.give_up_judging()
            self._scheduler.wait(began + seconds * EVALUATING_TIME)
            self._scheduler.stop()
            self._outbox.close(began + seconds)
            self._deliveries.close(began + seconds)
            self._scheduler.close(began + seconds)
            self._has_ended.set()
            termination.forget(self)
        return True

    def _stop_assembling(self, deadline: float) -> bool:
        """Take no more spans, and wait until every open run has been handed on. It can be repeated."""
        self.inbox.close()
        self._pacer.is_awaited = True
        self._scheduler.begin_ending()
        self._requests.put((self._close_all, threading.Event()))
        return self._has_closed_all.wait(seconds_until(deadline))

    def _ask(self, action: Callable[[], None], deadline: float) -> bool:
        """Have the assembler's thread run `action`, once it has emptied the inbox."""
        done = threading.Event()
        self._requests.put((action, done))
        return done.wait(seconds_until(deadline))

    def _close_all(self) -> None:
        self._assembler.close_all()
        self._is_running = False

    def _run(self) -> None:
        while self._is_running:
            request = None
            with suppress(queue.Empty):
                request = self._requests.get(timeout=TIGHT_TICK_SECONDS if self.inbox.is_tight else TICK_SECONDS)
            with self._log.catching("spans could not be assembled"):
                self._tick(request[0] if request else None)
                termination.repeat_missed_signal()
            if request:
                request[1].set()
        self._has_closed_all.set()

    def _tick(self, action: Callable[[], None] | None) -> None:
        self._pacer.is_behind = self.inbox.is_tight
        self._assemble(self._pacer.paced(self.inbox.drain()))
        if action:
            action()
        closed_runs = self._assembler.take_closed(self._pacer.pause)
        with self._log.catching("approvals could not be read"):
            self._hand_on_approvals(closed_runs, is_awaited=bool(action))
        for closed in self._pacer.paced(closed_runs):
            self._dispatch(closed)
        if self._config.owns_spans:
            self._scheduler.release_overdue()
        # Python shuts us down only after the application's other threads have ended, which may be never.
        if self._is_exiting and time.monotonic() > self._judging_deadline:
            self._is_exiting = False
            self._scheduler.give_up_judging()
        if self.inbox.lost_spans:
            self._scheduler.revisions.drop_spans()
        self.inbox.recount(self._held_bytes + self._scheduler.revisions.held_bytes, self._pacer.pause)
        if lost := self.inbox.lost_spans:
            self.inbox.lost_spans -= lost
            fate = "was dropped" if self._config.owns_spans else "was left out of evaluation"
            self._log.count(f"a span {fate}, because max_buffer_bytes is used up", times=lost)

    def _assemble(self, entries: Iterable[Entry]) -> None:
        with_gaps: set[str] = set()
        for entry in entries:
            match entry:
                case SpanContext():
                    self._assembler.start(format_trace_id(entry.trace_id))
                case RootStarted():
                    self._assembler.start(format_trace_id(entry.context.trace_id), local_root=True)
                case ReadableSpan():
                    self._add_span(entry)
                case LogRecord():
                    self._add_log(entry)
                case LostSpan():
                    trace_id = format_trace_id(entry.context.trace_id)
                    if trace_id not in with_gaps:
                        with_gaps.add(trace_id)
                        # It shows no agent, so it is evaluated only in a trace that has one.
                        arrival = Arrival(trace_id, format_span_id(entry.context.span_id), SPAN_BYTES)
                        self._assembler.add(arrival, (EmptySpan(entry), SPAN_BYTES))
                    self._assembler.lose_span(trace_id)
                    if self._approvals:
                        self._approvals.note_ended(entry, entry.conversation_id)
                case LostLog():
                    self._assembler.lose_span(format_trace_id(entry.trace_id))

    def _add_span(self, span: ReadableSpan) -> None:
        size, admission = SPAN_BYTES, None
        with self._log.catching("a span could not be read"):
            size = size_of(span)
            held, arrival = span, _arrival_of(span, size)
            if replays := self._assembler.replays_of(arrival.trace_id):
                before = replays.saved
                held = SharedSpan(span, replays, size)
                arrival.size = max(size - (replays.saved - before), SPAN_BYTES)
            admission = self._assembler.add(arrival, (held, arrival.size))
            if self._approvals:
                self._approvals.note_ended(span, arrival.conversation_id)
        if admission != "held":
            self._pass_on([(span, size)])

    def _add_log(self, record: LogRecord) -> None:
        size = size_of(record)
        if replays := self._assembler.replays_of(record.trace_id):
            before = replays.saved
            record = replays.log(record)
            size = max(size - (replays.saved - before), SPAN_BYTES)
        self._assembler.add_log(record.trace_id, (record, size), size=size, record=lambda: record)

    def _hand_on_approvals(self, closed_runs: list[Closed[Item]], *, is_awaited: bool) -> None:
        """Give the scheduler the new approvals.

        The open spans are read when a run here may need theirs, and when `record_approval` has been called, since a
        run in another process may need that one.
        """
        if not self._approvals:
            return
        if self._has_new_approval or any(not closed.skip and self._conversation_of(closed) for closed in closed_runs):
            self._has_new_approval = False
            self._approvals.note_open(self._pacer.paced(self.inbox.undrained_spans()))
        new, now = self._approvals.take_new(), time.monotonic()
        if new or is_awaited or now > self._next_approval_search:
            self._next_approval_search = now + APPROVAL_SEARCH_SECONDS
            self._scheduler.add_approvals(new)

    def _hear(self, record: Record) -> None:
        """Note that the application has recorded something. This runs on its thread."""
        if record.name == APPROVAL:
            self._has_new_approval = True

    def _conversation_of(self, closed: Closed[Item]) -> str | None:
        return self._approvals.conversation_of(closed.trace_ids) if self._approvals else None

    def _dispatch(self, closed: Closed[Item]) -> None:
        """Send a closed trace on to the receiver or the scheduler, or let it go if it needs no verdict."""
        settings = self._config.settings
        if closed.skip:
            self._pass_on(closed.items)
        elif settings.receiver:
            self._outbox.put(closed.items)
        elif not self._has_room(closed.size, WAITING_SHARE):
            self._give_up(closed)
        elif self._config.owns_spans and closed.reason not in ("memory", "too_large", "still_running"):
            hold_until = time.monotonic() + settings.max_hold_seconds
            self._scheduler.submit(closed, self._conversation_of(closed), hold_until=hold_until)
        else:
            self._pass_on(closed.items)
            self._scheduler.submit(closed, self._conversation_of(closed))

    def _give_up(self, closed: Closed[Item]) -> None:
        """Let a run's spans go unevaluated, and give it a verdict that says that they were lost."""
        self._log.count("a run was not evaluated, to stay within max_buffer_bytes")
        self._pass_on(closed.items)
        self._scheduler.revisions.drop_spans()
        spans = [item for item, _ in closed.items if isinstance(item, ReadableSpan)]
        # A late part always gets its verdict, or a clean one might be left standing.
        if spans and (closed.is_late or self._has_room(SPAN_BYTES, WAITING_SHARE + UNEVALUATED_SHARE)):
            items: list[Item] = [(EmptySpan(LostSpan.of(spans[-1])), SPAN_BYTES)]
            self._scheduler.submit(replace(closed, items=items, size=SPAN_BYTES, reason="memory"), None)

    def _has_room(self, size: int, share: float) -> bool:
        waiting_bytes = self._scheduler.held_bytes
        return not waiting_bytes or waiting_bytes + size <= self._config.settings.max_buffer_bytes * share

    def _pass_on(self, items: list[Item]) -> None:
        """Export spans as they are, if no other processor does."""
        if self._config.owns_spans:
            self._outbox.put([item for item in items if isinstance(item[0], ReadableSpan)])


def _arrival_of(span: ReadableSpan, size: int) -> Arrival:
    return Arrival.of(
        format_trace_id(span.context.trace_id),
        format_span_id(span.context.span_id),
        format_span_id(span.parent.span_id) if span.parent else None,
        as_dict(span.attributes),
        event_names=(str(event.name) for event in span.events),
        remote_parent=bool(span.parent and span.parent.is_remote),
        scope=span.instrumentation_scope.name if span.instrumentation_scope else "",
        start_ns=span.start_time or 0,
        end_ns=span.end_time or 0,
        size=size,
        events=lambda: from_readable(span).events,
    )


class _ShutdownHook(SpanProcessor):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def shutdown(self) -> None:
        self._action()


def _exporting_siblings(span: ReadableSpan) -> list[Any]:
    """Return the batch and simple processors that get this span. The SDK has no public way to."""
    processors = getattr(getattr(span, "_span_processor", None), "_span_processors", ())
    return [
        processor
        for processor in processors
        if (exporter := getattr(processor, "span_exporter", None)) is not None
        and not getattr(exporter, "sends_nothing", False)
    ]


def _shut_down_first(span: ReadableSpan, shutdown: Callable[[], None]) -> None:
    """Have the provider shut us down first, or an exporter that we share would close before our last verdicts."""
    chain = vars(span)["_span_processor"]
    chain._span_processors = (_ShutdownHook(shutdown), *chain._span_processors)


def _at_multiprocessing_exit(action: Callable[[], None]) -> None:
    """Run `action` when a `multiprocessing` worker ends, since a forked one does not run `atexit`."""
    if termination.is_multiprocessing_worker():
        sys.modules["multiprocessing"].util.Finalize(None, action, exitpriority=100)
