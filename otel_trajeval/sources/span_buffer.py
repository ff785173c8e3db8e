"""Holds spans until every file has been read, since the next one may complete any trace."""

import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from os import SEEK_END
from tempfile import SpooledTemporaryFile

import zstandard

from otel_trajeval.errors import InputError
from otel_trajeval.ingest import Unread, loop_keys, may_be_lone_call, read_spans, span_facts, with_unread
from otel_trajeval.ingest.values import list_of
from otel_trajeval.model import LogRecord, Span, Trajectory
from otel_trajeval.settings import ReadingSettings
from otel_trajeval.sources.approvals import LoneApprovals, approves
from otel_trajeval.sources.framing import CHILDREN, Telemetry

_IN_MEMORY_BYTES = 8 << 20

Found = tuple[Trajectory, tuple[Span, ...]]


class SpanBuffer:
    """Spans and log records by trace, compressed: in memory while they are few, and then in a nameless file."""

    def __init__(self, settings: ReadingSettings) -> None:
        self._settings = settings
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._compressor = zstandard.ZstdCompressor(level=1)
        self._places: defaultdict[str, list[tuple[int, int]]] = defaultdict(list)
        # Traces that share a conversation, a model call or a chain of responses have to be read together.
        self._keys_of: defaultdict[str, set[Hashable]] = defaultdict(set)
        self._traces_with: defaultdict[Hashable, list[str]] = defaultdict(list)
        self._found: defaultdict[str, list[Found]] = defaultdict(list)
        self._used: set[str] = set()
        self._rootless: set[str] = set()
        """The traces whose outermost span is a model call, which may be one turn of a chat loop."""
        self._approving: set[str] = set()
        self._with_agent: set[str] = set()
        self._approvals = LoneApprovals()

    def add(self, telemetry: Telemetry) -> None:
        """Hold the records. A failure of the temporary file raises InputError, since any trace may be incomplete."""
        by_trace: defaultdict[str, list[Span | LogRecord]] = defaultdict(list)
        for span in telemetry.spans:
            by_trace[span.trace_id].append(span)
        for log in telemetry.logs:
            if log.trace_id:
                by_trace[log.trace_id].append(log)
        for trace_id, records in by_trace.items():
            place = self._put(records)
            self._places[trace_id].append(place)
        for span in telemetry.spans:
            self._relate(span)

    def take(self, trace_id: str) -> list[Found]:
        """Return the runs that begin in a trace, each with its spans. Nothing may be added afterwards."""
        while self._rootless:
            # This waits until now because a call's messages may be in log records of a later file.
            rootless = self._rootless.pop()
            self._link(rootless, loop_keys(*self._load([rootless])))
        while self._approving:
            # These come first, since another service's file may be read after that of the run which they approve.
            if (approving := self._approving.pop()) not in self._with_agent:
                self._approvals.add(self._load([approving])[0])
        if trace_id in self._places:
            self._read(self._related(trace_id))
        return self._found.pop(trace_id, [])

    def gave_a_run(self, trace_id: str) -> bool:
        return trace_id in self._used

    def close(self) -> None:
        # What could not be written is no longer wanted.
        with suppress(OSError):
            self._file.close()

    def _put(self, records: list[Span | LogRecord]) -> tuple[int, int]:
        try:
            place = self._file.seek(0, SEEK_END), self._file.write(self._compressor.compress(pickle.dumps(records)))
            self._file.flush()
        except OSError as error:
            cause = f"Spans cannot wait in the temporary folder ({error.strerror})."
            raise InputError(f"{cause} Set TMPDIR to a folder with room.") from None
        return place

    def _records(self, trace_id: str) -> Iterator[Span | LogRecord]:
        for start, size in self._places[trace_id]:
            self._file.seek(start)
            # These are bytes that `_put` made in this process, never an input's.
            yield from pickle.loads(zstandard.decompress(self._file.read(size)))

    def _relate(self, span: Span) -> None:
        facts = span_facts(span.attributes)
        keys: set[Hashable] = {*facts.call_keys, *filter(None, (facts.response_id, facts.previous_response_id))}
        if facts.conversation_id and self._settings.group_by == "conversation":
            keys.add(("conversation", facts.conversation_id))
        if facts.is_agent:
            self._with_agent.add(span.trace_id)
        if approves(span):
            self._approving.add(span.trace_id)
        if may_be_lone_call(span):
            self._rootless.add(span.trace_id)
        self._link(span.trace_id, keys)

    def _link(self, trace_id: str, keys: set[Hashable]) -> None:
        for key in keys - self._keys_of[trace_id]:
            self._keys_of[trace_id].add(key)
            self._traces_with[key].append(trace_id)

    def _related(self, trace_id: str) -> list[str]:
        group, seen = [trace_id], {trace_id}
        for member in group:
            for key in self._keys_of.pop(member, ()):
                group += [other for other in self._traces_with.get(key, ()) if other not in seen]
                seen.update(self._traces_with.pop(key, ()))
        return group

    def _load(self, group: list[str]) -> tuple[list[Span], list[LogRecord]]:
        records = [record for trace_id in group for record in self._records(trace_id)]
        spans = [record for record in records if isinstance(record, Span)]
        return spans, [record for record in records if isinstance(record, LogRecord)]

    def _read(self, group: list[str]) -> None:
        spans, logs = self._load(group)
        for trace_id in group:
            del self._places[trace_id]
        for run, own in runs_with_spans(spans, logs, self._settings, self._approvals):
            self._found[group[0] if group[0] in _traces_of(run) else run.trace_id or group[0]].append((run, own))
            self._used.update(group)


def runs_with_spans(
    spans: Sequence[Span], logs: Sequence[LogRecord], settings: ReadingSettings, approvals: LoneApprovals | None = None
) -> Iterator[Found]:
    """Yield the runs in the spans, each with the spans of all its traces. `approvals` lasts from call to call."""
    by_trace: defaultdict[str | None, dict[str, Span]] = defaultdict(dict)
    for span in spans:
        by_trace[span.trace_id].setdefault(span.span_id, span)
    runs, approvals = read_spans(spans, logs, settings), approvals or LoneApprovals()
    for trace_id in by_trace.keys() - {trace_id for run in runs for trace_id in _traces_of(run)}:
        approvals.add(list(by_trace[trace_id].values()))
    for run in map(approvals.given_to, runs):
        own = tuple(span for trace_id in _traces_of(run) for span in by_trace[trace_id].values())
        is_whole = all(child in by_trace[span.trace_id] for span in own for child in _children(span))
        yield run if is_whole else with_unread(run, [Unread("the child runs that the export left out")]), own


def _children(span: Span) -> list[str]:
    return [str(child) for child in list_of(span.attributes.get(CHILDREN))]


def _traces_of(run: Trajectory) -> list[str | None]:
    return list(dict.fromkeys([run.trace_id, *(step.trace_id for step in run.steps)]))
