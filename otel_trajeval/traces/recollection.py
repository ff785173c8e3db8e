"""The assembler's two bounded memories: of the traces that have closed, and of the model calls seen lately."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otel_trajeval.traces.arrival import Arrival

MAX_CLOSED_TRACES = 50_000
MAX_CLOSED_SPANS = 1_000_000
MAX_CALL_KEYS = 20_000
MAX_SIGHTINGS_OF_A_KEY = 8
CLOCK_SLACK_NS = 1_000_000
"""Some instrumentations round their times to a millisecond."""


class ClosedTraces:
    """Lets neither a retried span be sent twice, nor a late one buy a second evaluation. A span costs eight bytes."""

    def __init__(self) -> None:
        self._spans: OrderedDict[str, array[int]] = OrderedDict()
        self._settled: set[str] = set()
        self._span_count = 0

    def add(self, trace_id: str, span_hashes: Iterable[int], *, settled: bool) -> None:
        """A trace that held no agent is not settled: one may yet start in it, as a request's background task does."""
        earlier = self._spans.pop(trace_id, ())
        self._spans[trace_id] = hashes = array("q", sorted([*earlier, *span_hashes]))
        self._span_count += len(hashes) - len(earlier)
        if settled:
            self._settled.add(trace_id)
        self._trim()

    def add_late(self, trace_id: str, span_hash: int) -> None:
        hashes = self._spans[trace_id]
        hashes.insert(bisect_left(hashes, span_hash), span_hash)
        self._span_count += 1
        self._trim()

    def holds(self, trace_id: str, span_hash: int) -> bool:
        hashes = self._spans.get(trace_id)
        if not hashes:
            return False
        position = bisect_left(hashes, span_hash)
        return position < len(hashes) and hashes[position] == span_hash

    def is_settled(self, trace_id: str) -> bool:
        return trace_id in self._settled

    def _trim(self) -> None:
        while len(self._spans) > MAX_CLOSED_TRACES or self._span_count > MAX_CLOSED_SPANS:
            trace_id, hashes = self._spans.popitem(last=False)
            self._span_count -= len(hashes)
            self._settled.discard(trace_id)


class _Sighting(NamedTuple):
    trace_id: str
    start_ns: int
    end_ns: int
    lone: bool

    def is_copy_of(self, other: "_Sighting") -> bool:
        """A copy has lost its parent, and ran at the same time. The same question asked again later is a new call."""
        if not self.lone or self.trace_id == other.trace_id:
            return False
        if other.lone:
            return other.start_ns <= self.start_ns and self.end_ns <= other.end_ns
        return self.start_ns <= other.end_ns + CLOCK_SLACK_NS and other.start_ns <= self.end_ns + CLOCK_SLACK_NS


class RecentCalls:
    """Finds the call that a second instrumentation recorded again in a trace of its own, whichever comes first."""

    def __init__(self) -> None:
        self._sightings: OrderedDict[int, tuple[_Sighting, ...]] = OrderedDict()

    def copies(self, call: Arrival) -> list[str]:
        """Remember the call, and name the traces that it shows to be copies. Its own may be one."""
        new = _Sighting(call.trace_id, call.start_ns, call.end_ns, lone=not call.has_parent)
        found = []
        for old in self._swap(call, new):
            if new.is_copy_of(old):
                found.append(new.trace_id)
            elif old.is_copy_of(new):
                found.append(old.trace_id)
        return found

    def _swap(self, call: Arrival, new: _Sighting) -> Iterator[_Sighting]:
        for key in map(hash, call.call_keys):
            earlier = self._sightings.pop(key, ())
            self._sightings[key] = (new, *earlier[: MAX_SIGHTINGS_OF_A_KEY - 1])
            if len(self._sightings) > MAX_CALL_KEYS:
                self._sightings.popitem(last=False)
            yield from earlier
