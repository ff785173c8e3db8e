"""The assembler's bounded memories: of the traces that have closed, and of the model calls seen lately."""

from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from otel_trajeval.ingest.duplicates import CallRecord
from otel_trajeval.live.arrival import Arrival, Root

MAX_CLOSED_TRACES = 50_000
MAX_CLOSED_SPANS = 1_000_000
PLAIN_SHARE = 0.5
"""Traces without an agent have limits of their own, which are this share of the two above."""
MAX_CALL_KEYS = 20_000
MAX_RECORDS_OF_A_KEY = 8
MAX_LOOPS_OF_A_KEY = 64


@dataclass(slots=True)
class ClosedTrace:
    """What the assembler needs to know about a trace in case more of its spans come."""

    span_hashes: "array[int]" = field(default_factory=lambda: array("q"))
    """The hashes of its span ids, sorted."""
    has_agent: bool = False
    is_ignored: bool = False
    """It is evaluated elsewhere."""
    is_copy: bool = False
    has_gap: bool = False
    """A span of it was dropped."""
    has_conversation: bool = False
    is_after_root: bool = False
    """Its agent began after its root had closed, and no span since has lacked its parent."""
    root: Root | None = None
    running_spans: int = 0
    open_roots: int = 0

    def holds(self, span_hash: int) -> bool:
        position = bisect_left(self.span_hashes, span_hash)
        return position < len(self.span_hashes) and self.span_hashes[position] == span_hash


class ClosedTraces:
    """Tells a retried span from a late one, and a late one from a new trace. A span costs eight bytes.

    Traces without an agent have limits of their own, so that no number of them pushes out an agent's.
    """

    def __init__(self) -> None:
        self._traces: dict[bool, OrderedDict[str, ClosedTrace]] = {True: OrderedDict(), False: OrderedDict()}
        self._span_counts = {True: 0, False: 0}

    def get(self, trace_id: str) -> ClosedTrace | None:
        return self._traces[True].get(trace_id) or self._traces[False].get(trace_id)

    def update(self, trace_id: str, span_hashes: Collection[int] = (), *, has_agent: bool = True) -> ClosedTrace:
        """Add spans to a trace's record, which is returned for the caller to fill in."""
        trace = self.get(trace_id) or ClosedTrace()
        if self._traces[trace.has_agent].pop(trace_id, None):
            self._span_counts[trace.has_agent] -= len(trace.span_hashes)
        if len(span_hashes) == 1:
            insort(trace.span_hashes, next(iter(span_hashes)))
        elif span_hashes:
            trace.span_hashes = array("q", sorted([*trace.span_hashes, *span_hashes]))
        kind = trace.has_agent = trace.has_agent or has_agent
        traces = self._traces[kind]
        traces[trace_id] = trace
        self._span_counts[kind] += len(trace.span_hashes)
        share = 1 if kind else PLAIN_SHARE
        while len(traces) > MAX_CLOSED_TRACES * share or self._span_counts[kind] > MAX_CLOSED_SPANS * share:
            self._span_counts[kind] -= len(traces.popitem(last=False)[1].span_hashes)
        return trace


class RecentResponses:
    """Finds the traces of a chain of Responses calls, each of which names the one before. Either may come first."""

    def __init__(self) -> None:
        self._traces: OrderedDict[tuple[bool, int], str] = OrderedDict()

    def neighbours(self, call: Arrival) -> list[str]:
        """Remember the call, and name the other traces that hold the call before it and the call after it."""
        found = []
        for is_own, response_id in ((True, call.response_id), (False, call.previous_response_id)):
            if response_id:
                self._traces[is_own, hash(response_id)] = call.trace_id
                found.append(self._traces.get((not is_own, hash(response_id)), call.trace_id))
        while len(self._traces) > MAX_CALL_KEYS:
            self._traces.popitem(last=False)
        return [trace_id for trace_id in found if trace_id != call.trace_id]


class RecentLoops:
    """Finds the call of a rootless chat loop that another call has continued. Either may come first."""

    def __init__(self) -> None:
        self._requests: OrderedDict[int, list[str]] = OrderedDict()
        self._replays: OrderedDict[int, int] = OrderedDict()

    def continued(self, call: Arrival) -> Iterator[str]:
        """Remember the call, and yield the traces that are now known not to end their loop. Its own may be one.

        Each replay answers one request, because two loops may make the same tool call.
        """
        if (key := call.replayed_call) is not None:
            if waiting := self._requests.get(key):
                yield waiting.pop()
            else:
                self._replays[key] = call.start_ns
        for key in call.requested_calls:
            if self._replays.pop(key, -1) > call.start_ns:
                yield call.trace_id
            else:
                self._requests[key] = [*self._requests.pop(key, ()), call.trace_id][-MAX_LOOPS_OF_A_KEY:]
        for recent in (self._requests, self._replays):
            while len(recent) > MAX_CALL_KEYS:
                recent.popitem(last=False)


class RecentCalls:
    """Finds the call that a second instrumentation recorded again in a trace of its own, whichever comes first."""

    def __init__(self) -> None:
        self._records: OrderedDict[int, tuple[CallRecord, ...]] = OrderedDict()

    def copies(self, call: Arrival) -> Iterator[tuple[str, str]]:
        """Remember the call, and yield the trace ids of each copy that it reveals and of that copy's original."""
        new = CallRecord(call.trace_id, call.start_ns, call.end_ns, not call.has_parent, call.scope, call.content_size)
        for key in map(hash, call.call_keys):
            earlier = self._records.pop(key, ())
            self._records[key] = (new, *earlier[: MAX_RECORDS_OF_A_KEY - 1])
            if len(self._records) > MAX_CALL_KEYS:
                self._records.popitem(last=False)
            for old in earlier:
                if new.is_copy_of(old):
                    yield new.trace_id, old.trace_id
                elif old.is_copy_of(new):
                    yield old.trace_id, new.trace_id
