"""Which spans make up a run: a trace, a part of one, or all the traces of a conversation."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from otel_trajeval.ingest.observations.tree import outline, selected
from otel_trajeval.ingest.runs.copies import copied_traces
from otel_trajeval.ingest.runs.facts import conversation_in
from otel_trajeval.ingest.runs.run import read_run
from otel_trajeval.model import Trajectory
from otel_trajeval.settings.reading import ReadingSettings
from otel_trajeval.traces.names import SERVICE
from otel_trajeval.traces.span import LogRecord, Span, Trace


def read_trace(trace: Trace, settings: ReadingSettings) -> list[Trajectory]:
    """The runs in one trace, or in the traces of one conversation. No content makes this raise.

    There is none if no agent is in it, or if it is a lone model call that asks for a tool.
    """
    branches = outline([span for span in trace.spans if not _is_marker(span)])
    parts = selected(branches, settings.root_selector) if settings.root_selector else []
    if len(parts) <= 1:
        run = read_run(parts[0] if parts else branches, trace.logs, trace.close_reason)
        return [run] if run else []
    logs: defaultdict[str, list[LogRecord]] = defaultdict(list)
    for record in trace.logs:
        logs[record.span_id].append(record)
    runs = (
        read_run(part, [r for branch in part for r in logs.get(branch.span.span_id, ())], trace.close_reason)
        for part in parts
    )
    return [replace(run, id=f"{run.id}-{run.root_span_id}") for run in runs if run]


def read_spans(spans: Iterable[Span], logs: Iterable[LogRecord], settings: ReadingSettings) -> list[Trajectory]:
    """The runs in any number of traces, in the order of each one's first span in the input."""
    traces: defaultdict[str, list[Span]] = defaultdict(list)
    for span in spans:
        if not _is_marker(span):
            traces[span.trace_id].append(span)
    records: defaultdict[str, list[LogRecord]] = defaultdict(list)
    for record in logs:
        records[record.trace_id].append(record)
    for trace_id in copied_traces(traces):
        del traces[trace_id]
    runs = []
    for group in _groups(traces, settings):
        grouped = tuple(span for trace_id in group for span in traces[trace_id])
        runs += read_trace(Trace(grouped, tuple(r for trace_id in group for r in records[trace_id])), settings)
    return runs


def _groups(traces: dict[str, list[Span]], settings: ReadingSettings) -> Iterable[list[str]]:
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for trace_id, spans in traces.items():
        conversation = settings.group_by == "conversation" and conversation_in(b.span for b in outline(spans))
        groups[("conversation", conversation) if conversation else ("trace", trace_id)].append(trace_id)
    return groups.values()


def _is_marker(span: Span) -> bool:
    return span.origin.resource.get("service.name") == SERVICE
