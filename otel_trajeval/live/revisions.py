"""Keeps the verdicts and spans of evaluated traces, so that spans which come later can revise the verdicts.

The processor and the receiver call `Revisions.begin` with each trace that closes, and `Revisions.finish` when its
verdicts are out. In between, possibly in another process, they call `joined`, evaluate the trace and `pack` it.
"""

import pickle
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import zstandard

from otel_trajeval.live.arrival import Closed, Root, outermost
from otel_trajeval.model import Efficiency, Trace, Verdict, parse
from otel_trajeval.revision import Earlier, LatestVerdict
from otel_trajeval.util.compression import compress
from otel_trajeval.util.json import dumps, loads

MAX_ROOT_IDS = 64
ENTRY_BYTES = 500
"""About what it costs to remember one trace, beside its verdicts."""


@dataclass(frozen=True, slots=True)
class _SavedEntry:
    """The part of an entry that the receiver keeps on disk, so that it outlasts a restart."""

    root: Root | None = None
    runs: tuple[LatestVerdict, ...] = ()
    root_ids: tuple[str, ...] = ()
    """The local roots that have come. A trace that brings one of them again is being sent again."""
    trace_ids: tuple[str, ...] = ()
    is_forgotten: bool = False
    """The trace had a verdict before these, of which nothing is known."""


@dataclass(slots=True, eq=False)
class _EvaluatedTraces:
    """One trace, or the traces that were evaluated together."""

    trace_ids: set[str]
    record: bytes = b""
    """An encoded `_SavedEntry`."""
    spans: list[bytes] = field(default_factory=list)
    size: int = 0
    """The size of the spans before they were packed."""
    is_whole: bool = False


@dataclass(slots=True)
class _PendingEvaluation:
    entry: _EvaluatedTraces
    record: _SavedEntry
    waiting: list[Callable[[], None]] = field(default_factory=list)


class Revisions:
    """A bounded memory of evaluated traces, which is safe to share between threads.

    Half of `max_bytes` is for spans and half is for verdicts. The oldest are forgotten first.
    """

    def __init__(self, max_bytes: float, *, max_trace_bytes: int) -> None:
        self._share, self._max_trace_bytes = max_bytes / 2, max_trace_bytes
        self._lock = threading.Lock()
        self._by_trace: dict[str, _EvaluatedTraces] = {}
        self._under_way: dict[str, _PendingEvaluation] = {}
        self._records, self._finished, self._unfinished = _Queue(), _Queue(), _Queue()

    @property
    def held_bytes(self) -> int:
        return self._records.bytes + self._finished.bytes + self._unfinished.bytes

    def begin(self, closed: Closed[Any], start: Callable[[Earlier | None], None]) -> None:
        """Call `start` with what is known about the trace, or None if it has not closed before. `finish` must follow.

        While an earlier part of the trace is being evaluated, `start` is put off until that one's `finish`.
        """
        trace_ids = (*closed.trace_ids, *closed.continues)
        with self._lock:
            if busy := next(filter(None, map(self._under_way.get, trace_ids)), None):
                busy.waiting.append(partial(self.begin, closed, start))
                return
            evaluation, earlier = self._take(closed, trace_ids)
            self._under_way |= dict.fromkeys(evaluation.entry.trace_ids, evaluation)
        start(earlier)

    def finish(self, trace_ids: Sequence[str], verdicts: Sequence[Verdict], spans: bytes | None) -> bytes:
        """Record a trace's new verdicts, and return the record that `restore` takes after a restart.

        `spans` is the packed trace as it was evaluated, or None if it could not be.
        """
        with self._lock:
            evaluation = self._under_way[trace_ids[0]]
            entry, record = evaluation.entry, _with_verdicts(evaluation.record, verdicts)
            record = replace(record, trace_ids=tuple(sorted(entry.trace_ids)))
            for trace_id in entry.trace_ids:
                del self._under_way[trace_id]
            entry.record = encoded = zlib.compress(dumps(record).encode(), 1)
            entry.spans = [spans] if spans else []
            entry.is_whole &= bool(spans)
            self._keep(entry, is_finished=record.root is not None and bool(record.runs))
        for begin in evaluation.waiting:
            begin()
        return encoded

    def restore(self, trace_id: str, record: bytes | None) -> Root | None:
        """Take back what `finish` returned, or None where that was not kept. Returns what `Assembler.recall` takes."""
        with self._lock:
            if record and trace_id not in self._by_trace and trace_id not in self._under_way:
                trace_ids = {trace_id, *_decoded(record).trace_ids}
                unknown = {each for each in trace_ids if each not in self._by_trace and each not in self._under_way}
                self._keep(_EvaluatedTraces(unknown, record), is_finished=True)
        return _decoded(record).root if record else "own"

    @staticmethod
    def traces_of(record: bytes) -> tuple[str, ...]:
        """List every trace that a record from `finish` stands for, including a conversation's earlier ones."""
        return tuple(loads(zlib.decompress(record))["trace_ids"])

    def drop_spans(self) -> None:
        """Free the memory that the spans take. The verdicts stay."""
        with self._lock:
            self._trim_spans(0)

    def _take(self, closed: Closed[Any], trace_ids: Sequence[str]) -> tuple[_PendingEvaluation, Earlier | None]:
        """Merge what is known about these traces into one entry, which stays out of the queues until `finish`."""
        past = list(dict.fromkeys(filter(None, map(self._by_trace.get, trace_ids))))
        entry = _EvaluatedTraces(set(trace_ids), size=closed.size, is_whole=bool(past) or not closed.is_late)
        record = self._merge(past, entry) if past else _SavedEntry(is_forgotten=closed.is_late)
        if entry.size > self._max_trace_bytes and past:
            entry.spans, entry.size, entry.is_whole = [], closed.size, False
        is_resent = not entry.is_whole and bool(closed.root_ids) and set(closed.root_ids) <= set(record.root_ids)
        earlier = Earlier(
            record.runs, tuple(entry.spans), entry.is_whole, failures_only=is_resent or record.is_forgotten
        )
        root_ids = (*record.root_ids, *closed.root_ids)[-MAX_ROOT_IDS:]
        record = replace(record, root=outermost(record.root, closed.root), root_ids=root_ids)
        return _PendingEvaluation(entry, record), earlier if past or closed.is_late else None

    def _merge(self, past: Sequence[_EvaluatedTraces], entry: _EvaluatedTraces) -> _SavedEntry:
        """Move the past entries into the new one, and return their joint record."""
        for old in past:
            self._forget(old)
            entry.trace_ids |= old.trace_ids
            entry.spans += old.spans
            entry.size += old.size
            entry.is_whole &= old.is_whole
        records = [_decoded(old.record) for old in past]
        runs = sorted((run for record in records for run in record.runs), key=lambda run: run.verdict.revision)
        return _SavedEntry(
            root=outermost(*(record.root for record in records)),
            runs=tuple({run.verdict.trajectory_id: run for run in runs}.values()),
            root_ids=tuple(root_id for record in records for root_id in record.root_ids),
            is_forgotten=any(record.is_forgotten for record in records),
        )

    def _keep(self, entry: _EvaluatedTraces, *, is_finished: bool) -> None:
        self._by_trace |= dict.fromkeys(entry.trace_ids, entry)
        self._records.add(entry, len(entry.record) + ENTRY_BYTES * len(entry.trace_ids))
        if (size := sum(map(len, entry.spans))) > self._share:
            _drop_spans(entry)
        elif size:
            (self._finished if is_finished else self._unfinished).add(entry, size)
        self._trim_spans(self._share)
        while self._records.bytes > self._share:
            self._forget(self._records.oldest())

    def _trim_spans(self, max_bytes: float) -> None:
        """Drop spans until they fit. Those of unfinished runs go last, since these runs are the likeliest to go on."""
        while self._finished.bytes + self._unfinished.bytes > max_bytes:
            queue = self._finished if self._finished.bytes else self._unfinished
            queue.discard(entry := queue.oldest())
            _drop_spans(entry)

    def _forget(self, entry: _EvaluatedTraces) -> None:
        for queue in (self._records, self._finished, self._unfinished):
            queue.discard(entry)
        for trace_id in entry.trace_ids:
            del self._by_trace[trace_id]


class _Queue:
    """Entries with their sizes, oldest first."""

    def __init__(self) -> None:
        self.bytes = 0
        self._sizes: OrderedDict[_EvaluatedTraces, int] = OrderedDict()

    def add(self, entry: _EvaluatedTraces, size: int) -> None:
        self._sizes[entry] = size
        self.bytes += size

    def discard(self, entry: _EvaluatedTraces) -> None:
        self.bytes -= self._sizes.pop(entry, 0)

    def oldest(self) -> _EvaluatedTraces:
        return next(iter(self._sizes))


def pack(trace: Trace) -> bytes:
    """Compress a trace's spans and log records. The bytes are a pickle, so they must never be written to disk."""
    return compress(pickle.dumps((trace.spans, trace.logs)))


def joined(trace: Trace, earlier: Earlier | None) -> Trace:
    """Add the earlier spans and log records that are still in memory to a trace."""
    if not (earlier and earlier.spans):
        return trace
    parts = [*(pickle.loads(zstandard.decompress(packed)) for packed in earlier.spans), (trace.spans, trace.logs)]
    spans = {(span.trace_id, span.span_id): span for spans, _ in parts for span in spans}
    return Trace(tuple(spans.values()), tuple(record for _, logs in parts for record in logs), trace.close_reason)


def _with_verdicts(record: _SavedEntry, verdicts: Sequence[Verdict]) -> _SavedEntry:
    """Make these the latest verdicts on their runs, without the fields that a revision does not read."""
    runs = {run.verdict.trajectory_id: run for run in record.runs}
    for verdict in verdicts:
        last = runs.get(verdict.trajectory_id) or LatestVerdict(verdict)
        end_ns = (verdict.start_ns or 0) + int((verdict.efficiency.latency_seconds or 0) * 1e9)
        prints = {"run": verdict.fingerprints.get("run", "")}
        needed = replace(
            verdict, fingerprints=prints, efficiency=Efficiency(), warnings=(), review_reasons=(), policy_rules=None
        )
        runs[verdict.trajectory_id] = LatestVerdict(
            needed, last.judge_calls + (verdict.judge.calls > 0), max(last.end_ns, end_ns)
        )
    return replace(record, runs=tuple(runs.values()))


def _decoded(record: bytes) -> _SavedEntry:
    return parse(_SavedEntry, zlib.decompress(record))


def _drop_spans(entry: _EvaluatedTraces) -> None:
    entry.spans, entry.size, entry.is_whole = [], 0, False
