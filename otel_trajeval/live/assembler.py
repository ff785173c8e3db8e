"""Gathers spans into runs, and decides when each run closes. The processor and the receiver share it.

`OpenRun.deadline` holds the rules for when a run is over. `Assembler` keeps the timers and the limits on memory.
"""

import heapq
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf
from typing import Generic

from otel_trajeval.live.arrival import Admission, Arrival, Closed, Root, Skip, T, logged_position, outermost
from otel_trajeval.live.closed_traces import ClosedTrace, ClosedTraces, RecentCalls, RecentLoops, RecentResponses
from otel_trajeval.live.replays import LARGE_RUN_BYTES, Replays
from otel_trajeval.model import CloseReason, LogRecord
from otel_trajeval.settings import AssemblySettings

SETTLE_SECONDS = 1.0
"""The wait for what is known to be on its way: the outer record of a lone call, or the rest of an assembled trace."""
RELIEF_SHARE = 0.8
"""Shedding goes down to this share of the limit, so that it is not needed again at the next span."""


@dataclass(slots=True)
class OpenTrace:
    """What has been seen of one trace in an open run."""

    past: ClosedTrace | None = None
    """The part of it that has closed before."""
    is_inherited: bool = False
    """It began in the process that this one was forked from, which has its root."""
    last_call_ns: int = 0
    """When the model call that ended last began."""
    span_hashes: set[int] = field(default_factory=set)
    root: Root | None = None
    is_rooted: bool = False
    """No root is awaited: it has come, now or before."""
    running_spans: int = 0
    open_roots: int = 0
    has_conversation: bool = False
    parent_hashes: set[int] = field(default_factory=set)
    """For a trace with a `past`, the parents of its spans that are not in it."""

    @property
    def is_after_root(self) -> bool:
        """Whether the parents that it lacks are no loss: another process's, or plain spans that closed before it."""
        if self.is_inherited:
            return True
        past = self.past
        if past is None or past.root is None or self.root or not self.parent_hashes <= self.span_hashes:
            return False
        return past.is_after_root if past.has_agent else not past.has_conversation


@dataclass(slots=True, eq=False)
class OpenRun(Generic[T]):
    """The spans gathered so far for one trace, one conversation or one chain of responses."""

    opened_at: float
    touched_at: float
    traces: dict[str, OpenTrace] = field(default_factory=dict)
    items: list[T] = field(default_factory=list)
    size: int = 0
    replays: Replays | None = None
    running_spans: int = 0
    open_roots: int = 0
    rootless_traces: int = 0
    root: Root | None = None
    root_ids: list[str] = field(default_factory=list)
    root_at: float | None = None
    """When a span with no parent at all arrived."""
    conversation_id: str | None = None
    continues: tuple[str, ...] = ()
    """The closed traces that hold other calls of its chain of responses."""
    last_call: tuple[int, bool] = (0, False)
    """When the latest call of a chain of responses ended, and whether its loop goes on in another trace."""
    is_lone_call: bool = False
    awaits_result: bool = False
    """It is one model call that asks for a tool, and no later call has continued it. Its loop may have stopped."""
    unplaced: Arrival | None = None
    """Its lone call, if that span shows no tool call. Its messages may be in log records, which may come later."""
    logged: tuple[int | None, tuple[int, ...]] = (None, ())
    """The keys of the tool calls that its log records replay, and of those that they ask for."""
    is_copy: bool = False
    is_late: bool = False
    has_agent: bool = False
    has_verdict: bool = False
    assembled: bool = False
    scheduled_at: float = inf

    def open_trace(self, trace_id: str, past: ClosedTrace | None, *, is_inherited: bool) -> None:
        trace = self.traces[trace_id] = OpenTrace(past, is_inherited)
        if past:
            self._count(trace, past.running_spans, past.open_roots)
            self.is_late = self.has_agent = past.has_agent
            trace.is_rooted = past.has_agent and past.root == "own"
        trace.is_rooted |= is_inherited
        self.rootless_traces += not trace.is_rooted

    def note_start(self, trace_id: str, *, local_root: bool) -> None:
        self._count(self.traces[trace_id], 1, local_root)

    def note(self, span: Arrival, now: float) -> None:
        trace = self.traces[span.trace_id]
        trace.span_hashes.add(hash(span.span_id))
        trace.has_conversation |= span.conversation_id is not None
        self.has_agent |= span.is_agent
        self.has_verdict |= span.has_verdict
        self.assembled |= span.assembled
        root: Root | None = "own" if not span.has_parent else "remote" if span.remote_parent else None
        if trace.is_inherited and trace.running_spans == 1 and span.start_ns < trace.last_call_ns:
            root = root or "remote"  # the outermost span in this process, around a model call
        if span.is_model_call:
            trace.last_call_ns = span.start_ns
        if trace.running_spans:
            self._count(trace, -1, -bool(root and trace.open_roots))
        if root:
            trace.root, self.root = outermost(trace.root, root), outermost(self.root, root)
            self.root_ids.append(span.span_id)
        if root == "own":
            self.root_at = now
            self.is_lone_call = bool(span.call_keys) and len(self.traces) == 1
        if root:
            # A remote caller's second request in one trace is no lone call.
            is_lone = span.is_lone_call and not span.previous_response_id and (root == "own" or self._is_first_request)
            self.awaits_result = is_lone and bool(span.requested_calls)
            self.unplaced = span if is_lone and span.replayed_call is None and not span.requested_calls else None
        if span.previous_response_id:
            self.last_call = max(self.last_call, (span.end_ns, span.asks_for_tool and root == "own"))
        past = trace.past
        follows_root = False
        if past and span.parent_id:
            if not past.holds(parent_hash := hash(span.parent_id)):
                trace.parent_hashes.add(parent_hash)
            elif past.has_agent:
                follows_root = past.root is not None
        if (root or follows_root) and not trace.is_rooted:
            trace.is_rooted = True
            self.rootless_traces -= 1

    @property
    def _is_first_request(self) -> bool:
        return len(self.root_ids) == 1 and not self.is_late

    def absorb(self, other: "OpenRun[T]") -> None:
        """Take in another run that has turned out to be part of this one."""
        self.traces |= other.traces
        self.items += other.items
        self.size += other.size
        self.replays = self.replays or other.replays
        self.running_spans += other.running_spans
        self.open_roots += other.open_roots
        self.rootless_traces += other.rootless_traces
        self.root = outermost(self.root, other.root)
        self.root_at = None if self.rootless_traces else other.root_at or self.root_at
        self.root_ids += other.root_ids
        self.continues += other.continues
        self.last_call = max(self.last_call, other.last_call)
        self.touched_at = max(self.touched_at, other.touched_at)
        self.is_copy = self.awaits_result = False
        self.unplaced = None
        self.is_late |= other.is_late
        self.has_agent |= other.has_agent
        self.has_verdict |= other.has_verdict

    @property
    def is_whole(self) -> bool:
        """Whether every trace has its root, and no span is known to be running."""
        return not self.rootless_traces and not self.running_spans

    @property
    def skip(self) -> Skip | None:
        if self.has_verdict:
            return "has_verdict"
        if self.is_copy and self.is_lone_call and self.conversation_id is None:
            return "copy"
        return None if self.has_agent else "no_agent"

    def may_close_sooner(self, *, live: bool) -> bool:
        """Whether the deadline may now be earlier than the timer. While a root is awaited, a span only puts it off."""
        return self.scheduled_at == inf or not self.rootless_traces or (live and not self.open_roots)

    def deadline(self, settings: AssemblySettings, *, live: bool) -> tuple[float, CloseReason]:
        """When the run closes if no more spans come, and why."""
        oldest = self.opened_at + settings.max_age_seconds
        if self.open_roots:
            return oldest, "still_running"
        at = self._natural_end(settings, live)
        if self.is_whole and not self.awaits_result:
            return min(at, oldest), "root_ended"
        return (at, "idle") if at <= oldest else (oldest, "max_age")

    def _count(self, trace: OpenTrace, spans: int, roots: int) -> None:
        trace.running_spans += spans
        trace.open_roots += roots
        self.running_spans += spans
        self.open_roots += roots

    def _natural_end(self, settings: AssemblySettings, live: bool) -> float:
        """When the run is taken to be over, apart from the limit on its age."""
        # Late spans and work that outlived its root have no root to say that they are over.
        lull = self.touched_at + min(settings.root_grace_seconds, settings.idle_seconds)
        if self.is_whole and self.root is None:
            return lull
        if self.conversation_id is not None:
            quiet = settings.conversation_idle_seconds
            return self.touched_at + (quiet if self.is_whole else max(quiet, settings.idle_seconds))
        _, awaits_next_call = self.last_call
        if awaits_next_call or self.awaits_result:
            return self.touched_at + settings.idle_seconds
        if self.is_whole and live:
            return self.touched_at + (SETTLE_SECONDS if self.is_lone_call else 0)
        if self.root_at is not None and not live:
            grace = settings.root_grace_seconds
            return self.root_at + (min(SETTLE_SECONDS, grace) if self.assembled else grace)
        if self.is_whole:
            return self.touched_at + settings.remote_root_seconds
        return lull if live and not self.running_spans else self.touched_at + settings.idle_seconds


class Assembler(Generic[T]):
    """Holds an item of the caller's choosing for each span, until the span's run closes. It is not thread-safe.

    A `live` assembler is told when each span starts, so it knows when a trace is over and need not wait to be sure.
    Spans that come after their run has closed are gathered in the same way, and close as a late part.

    `is_inherited` knows the traces that began before a fork. Their spans that start here are a run of their own.
    """

    def __init__(
        self,
        settings: AssemblySettings,
        *,
        clock: Callable[[], float] = time.monotonic,
        by_conversation: bool = False,
        live: bool = False,
        max_bytes: float = inf,
        is_inherited: Callable[[str], bool] = lambda trace_id: False,
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._by_conversation = by_conversation
        self._live = live
        self._max_bytes = max_bytes
        self._is_inherited = is_inherited
        self._runs: OrderedDict[OpenRun[T], None] = OrderedDict()  # a set, oldest first
        self._plain: OrderedDict[OpenRun[T], None] = OrderedDict()  # those of them that show no agent so far
        self._by_trace: dict[str, OpenRun[T]] = {}
        self._conversations: dict[str, OpenRun[T]] = {}
        self._timers: list[tuple[float, int, str]] = []
        self._order = count()
        self._closed: list[Closed[T]] = []
        self._past = ClosedTraces()
        self._calls = RecentCalls()
        self._loops = RecentLoops()
        self._responses = RecentResponses()
        self.held_bytes = 0

    @property
    def open_traces(self) -> int:
        return len(self._by_trace)

    def knows(self, trace_id: str) -> bool:
        return trace_id in self._by_trace or bool(self._past.get(trace_id)) or self._is_inherited(trace_id)

    def start(self, trace_id: str, *, local_root: bool = False) -> None:
        """Note that a span has started. A local root is a new request, so it opens a run even in an ignored trace."""
        now = self._clock()
        if local_root and (past := self._past.get(trace_id)):
            past.is_ignored = False
        if run := self._run_of(trace_id, now):
            run.note_start(trace_id, local_root=local_root)
            self._hold(run, trace_id, now)

    def add(self, span: Arrival, item: T) -> Admission:
        """Add a span that has ended."""
        now = self._clock()
        span_hash = hash(span.span_id)
        if (past := self._past.get(span.trace_id)) and past.holds(span_hash):
            return "duplicate"
        run = self._run_of(span.trace_id, now)
        if run is None:
            self._past.update(span.trace_id, [span_hash])
            return "late"
        trace = run.traces[span.trace_id]
        if span_hash in trace.span_hashes:
            return "duplicate"
        if trace.is_inherited and not trace.running_spans:  # it started before the fork, so it is the parent's
            self._hold(run, span.trace_id, now)
            return "late"
        run.note(span, now)
        run.items.append(item)
        if run.has_agent:
            self._plain.pop(run, None)
        if span.call_keys:
            self._mark_copies(span)
        self._continue_loops(span)
        if self._by_conversation and span.conversation_id and run.conversation_id is None:
            run = self._join(self._conversations.setdefault(span.conversation_id, run), run)
            run.conversation_id = span.conversation_id
        if span.response_id or span.previous_response_id:
            run = self._chain(run, span)
        self._hold(run, span.trace_id, now, span.size)
        return "held"

    def add_log(self, trace_id: str, item: T, *, size: int, record: Callable[[], LogRecord] | None = None) -> Admission:
        """Add a log record of the trace, which may come before any of its spans.

        `record` decodes it. That is called only while the trace may be a lone model call.
        """
        now = self._clock()
        run = self._run_of(trace_id, now)
        if run is None:
            return "late"
        run.items.append(item)
        if record and (run.unplaced or not run.has_agent):
            replayed, requested = logged_position(record(), run.logged[0])
            run.logged = replayed, requested or run.logged[1]
        self._hold(run, trace_id, now, size)
        return "held"

    def replays_of(self, trace_id: str) -> Replays | None:
        """Get what counts and holds a large run's next span without its replayed history. A small run has none."""
        run = self._by_trace.get(trace_id)
        if run and not run.replays and run.size > min(LARGE_RUN_BYTES, self._settings.max_trace_bytes / 16):
            run.replays = Replays()
        return run.replays if run else None

    def remember(self, trace_id: str) -> None:
        """Record a trace that is evaluated elsewhere, such as by the processor that sent it."""
        self._past.update(trace_id).is_ignored = True

    def recall(self, trace_id: str, root: Root | None) -> None:
        """Record a trace that was evaluated here, such as before a restart. Its further spans are late."""
        if not self._past.get(trace_id):
            self._past.update(trace_id).root = root

    def lose_span(self, trace_id: str) -> None:
        """Note that a span was dropped for lack of memory. Its trace closes, and what follows is marked incomplete."""
        self.close(trace_id, "memory")
        past = self._past.update(trace_id, has_agent=False)
        past.has_gap, past.running_spans, past.open_roots = True, 0, 0

    def take_closed(self, pause: Callable[[], None] = lambda: None) -> list[Closed[T]]:
        """Return the runs that have closed since the last call. Only those that are due are looked at."""
        now = self._clock()
        while self._timers and self._timers[0][0] <= now:
            pause()
            scheduled_at, _, trace_id = heapq.heappop(self._timers)
            run = self._by_trace.get(trace_id)
            if run is None or run.scheduled_at != scheduled_at:
                continue
            at, reason = run.deadline(self._settings, live=self._live)
            if at <= now and run.unplaced:
                self._place(run)
                at, reason = run.deadline(self._settings, live=self._live)
            if at <= now:
                self._close(run, reason)
            else:
                self._schedule(run, trace_id, at)
        closed, self._closed = self._closed, []
        return closed

    def close(self, trace_id: str, reason: CloseReason) -> None:
        if run := self._by_trace.get(trace_id):
            self._close(run, reason)

    def close_whole(self) -> None:
        """Stop waiting on traces whose roots have ended. A conversation or a loop that may go on stays open."""
        for run in self._runs:
            self._place(run)
        for run in [run for run in self._runs if run.is_whole and run.conversation_id is None]:
            if not run.awaits_result:
                self._close(run, "root_ended")

    def close_all(self) -> None:
        for run in self._runs:
            self._place(run)
        for run in list(self._runs):
            self._close(run, "shutdown")

    def _shed(self, down_to_bytes: float) -> None:
        """Close the runs without an agent and then the others, the heaviest first, until those that stay open fit."""
        for run in sorted(self._runs, key=lambda run: (run.has_agent, -run.size)):
            if self.held_bytes <= down_to_bytes:
                return
            if run.size:
                self._close(run, "memory")

    def _run_of(self, trace_id: str, now: float) -> OpenRun[T] | None:
        if run := self._by_trace.get(trace_id):
            return run
        past = self._past.get(trace_id)
        if past and past.is_ignored:
            return None
        if len(self._runs) >= self._settings.max_open_traces:
            self._close(next(iter(self._plain or self._runs)), "memory")
        run = self._by_trace[trace_id] = OpenRun(now, now)
        run.open_trace(trace_id, past, is_inherited=self._is_inherited(trace_id))
        self._runs[run] = None
        if not run.has_agent:
            self._plain[run] = None
        return run

    def _continue_loops(self, call: Arrival) -> None:
        for trace_id in self._loops.continued(call):
            if other := self._by_trace.get(trace_id):
                other.awaits_result = False
                self._schedule_sooner(other, trace_id)

    def _place(self, run: OpenRun[T]) -> None:
        """Find where a lone call stands in its loop from its log records, once they have had their time to come."""
        call, run.unplaced = run.unplaced, None
        if call and not run.is_copy:
            replayed, requested = run.logged
            run.awaits_result = bool(requested)
            self._continue_loops(replace(call, replayed_call=replayed, requested_calls=requested))

    def _mark_copies(self, call: Arrival) -> None:
        for copy_id, original_id in self._calls.copies(call):
            # Traces of several spans could each look like a copy of the other, and one must be evaluated.
            original, past = self._by_trace.get(original_id), self._past.get(original_id)
            is_dropped = original.is_copy if original else bool(past and past.is_copy)
            if (run := self._by_trace.get(copy_id)) and not is_dropped:
                run.is_copy, run.awaits_result = True, False
                self._schedule_sooner(run, copy_id)

    def _chain(self, run: OpenRun[T], call: Arrival) -> OpenRun[T]:
        """Join the run with those that hold the call before this one and the call after it."""
        for trace_id in self._responses.neighbours(call):
            if (other := self._by_trace.get(trace_id)) is None:
                run.continues += (trace_id,)
            elif run.conversation_id is None:
                run = self._join(other, run)
            elif other.conversation_id is None:
                run = self._join(run, other)
        return run

    def _join(self, kept: OpenRun[T], other: OpenRun[T]) -> OpenRun[T]:
        if kept is not other:
            kept.absorb(other)
            self._by_trace.update(dict.fromkeys(other.traces, kept))
            del self._runs[other]
            self._plain.pop(other, None)
            if kept.has_agent:
                self._plain.pop(kept, None)
        return kept

    def _hold(self, run: OpenRun[T], trace_id: str, now: float, size: int = 0) -> None:
        """Count new bytes against the limits, and set the run's timer."""
        run.touched_at = max(run.touched_at, now)
        run.size += size
        self.held_bytes += size
        if run.size > self._settings.max_trace_bytes:
            self._close(run, "too_large")
            return
        self._schedule_sooner(run, trace_id)
        if self.held_bytes > self._max_bytes:
            self._shed(self._max_bytes * RELIEF_SHARE)

    def _schedule_sooner(self, run: OpenRun[T], trace_id: str) -> None:
        """Bring the run's timer forward if need be. A deadline that moves later is noticed when the timer fires."""
        if run.may_close_sooner(live=self._live):
            at, _ = run.deadline(self._settings, live=self._live)
            if at < run.scheduled_at:
                self._schedule(run, trace_id, at)

    def _schedule(self, run: OpenRun[T], trace_id: str, at: float) -> None:
        run.scheduled_at = at
        heapq.heappush(self._timers, (at, next(self._order), trace_id))
        if len(self._timers) > 3 * len(self._runs) + 1000:
            # Most timers belong to runs that have closed.
            self._timers = sorted((run.scheduled_at, next(self._order), next(iter(run.traces))) for run in self._runs)

    def _close(self, run: OpenRun[T], reason: CloseReason) -> None:
        del self._runs[run]
        self._plain.pop(run, None)
        if run.conversation_id is not None:
            del self._conversations[run.conversation_id]
        # A run that was only waiting to be sure has lost nothing by closing early.
        reason = "root_ended" if run.is_whole and reason == "shutdown" and not run.awaits_result else reason
        is_after_root = not run.running_spans and all(trace.is_after_root for trace in run.traces.values())
        skip = run.skip
        if is_after_root and not (skip or run.awaits_result) and reason in ("root_ended", "idle", "shutdown"):
            reason = "after_root"
        for trace_id, trace in run.traces.items():
            del self._by_trace[trace_id]
            past = self._past.update(trace_id, trace.span_hashes, has_agent=skip != "no_agent")
            past.is_ignored, past.is_copy = skip in ("has_verdict", "copy"), skip == "copy"
            past.has_conversation |= trace.has_conversation
            past.is_after_root = is_after_root
            past.root = outermost(past.root, trace.root)
            past.running_spans, past.open_roots = trace.running_spans, trace.open_roots
            reason = "memory" if past.has_gap else reason
        self.held_bytes -= run.size
        if run.items:
            self._closed.append(
                Closed(
                    tuple(run.traces),
                    run.items,
                    run.size,
                    reason,
                    skip,
                    run.root,
                    is_late=run.is_late,
                    root_ids=tuple(run.root_ids),
                    is_inherited=any(trace.is_inherited for trace in run.traces.values()),
                    continues=tuple(trace_id for trace_id in run.continues if trace_id not in run.traces),
                )
            )
