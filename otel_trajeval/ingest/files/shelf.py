"""Holds spans until every file has been read, since the next one may complete any trace."""

import pickle
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

import zstandard

from otel_trajeval.ingest.files.content import Telemetry
from otel_trajeval.ingest.runs import read_spans
from otel_trajeval.ingest.survey import survey
from otel_trajeval.model import Trajectory
from otel_trajeval.settings.reading import ReadingSettings
from otel_trajeval.traces.span import LogRecord, Span

_LOOSE_RECORDS = 2000

Found = tuple[Trajectory, tuple[Span, ...]]


@dataclass(slots=True)
class _Held:
    """One trace's records. All but the latest are compressed, so a large file takes a fraction of its size."""

    loose: list[Span | LogRecord] = field(default_factory=list)
    packed: list[bytes] = field(default_factory=list)

    def pack(self) -> None:
        self.packed.append(zstandard.compress(pickle.dumps(self.loose), 1))
        self.loose = []

    def records(self) -> Iterator[Span | LogRecord]:
        for batch in self.packed:
            # These are bytes that `pack` made in this process, never a file's.
            yield from pickle.loads(zstandard.decompress(batch))
        yield from self.loose


class Shelf:
    def __init__(self, settings: ReadingSettings) -> None:
        self._settings = settings
        self._traces: defaultdict[str, _Held] = defaultdict(_Held)
        self._loose: list[_Held] = []
        # Traces that share a conversation or a model call have to be read together.
        self._keys_of: defaultdict[str, set[Hashable]] = defaultdict(set)
        self._traces_with: defaultdict[Hashable, list[str]] = defaultdict(list)
        self._found: defaultdict[str, list[Found]] = defaultdict(list)
        self._used: set[str] = set()

    def add(self, telemetry: Telemetry) -> None:
        if len(self._loose) > _LOOSE_RECORDS:
            for held in self._loose:
                if held.loose:
                    held.pack()
            self._loose.clear()
        for span in telemetry.spans:
            self._hold(span)
            self._relate(span)
        for log in telemetry.logs:
            if log.trace_id:
                self._hold(log)

    def take(self, trace_id: str) -> list[Found]:
        """The runs that begin in a trace, each with the spans of all its traces. Nothing may be added afterwards."""
        if trace_id in self._traces:
            self._read(self._related(trace_id))
        return self._found.pop(trace_id, [])

    def gave_a_run(self, trace_id: str) -> bool:
        return trace_id in self._used

    def _hold(self, record: Span | LogRecord) -> None:
        held = self._traces[record.trace_id]
        held.loose.append(record)
        self._loose.append(held)

    def _relate(self, span: Span) -> None:
        facts = survey(span.attributes)
        keys: set[Hashable] = set(facts.call_keys)
        if facts.conversation_id and self._settings.group_by == "conversation":
            keys.add(("conversation", facts.conversation_id))
        for key in keys - self._keys_of[span.trace_id]:
            self._keys_of[span.trace_id].add(key)
            self._traces_with[key].append(span.trace_id)

    def _related(self, trace_id: str) -> list[str]:
        group, seen = [trace_id], {trace_id}
        for member in group:
            for key in self._keys_of.pop(member, ()):
                group += [other for other in self._traces_with.get(key, ()) if other not in seen]
                seen.update(self._traces_with.pop(key, ()))
        return group

    def _read(self, group: list[str]) -> None:
        records = [record for trace_id in group for record in self._traces.pop(trace_id).records()]
        spans = [record for record in records if isinstance(record, Span)]
        logs = [record for record in records if isinstance(record, LogRecord)]
        by_trace: defaultdict[str | None, dict[str, Span]] = defaultdict(dict)
        for span in spans:
            by_trace[span.trace_id].setdefault(span.span_id, span)
        for run in read_spans(spans, logs, self._settings):
            traces = dict.fromkeys([run.trace_id, *(step.trace_id for step in run.steps)])
            own = tuple(span for trace_id in traces for span in by_trace[trace_id].values())
            self._found[group[0] if group[0] in traces else run.trace_id or group[0]].append((run, own))
            self._used.update(group)
