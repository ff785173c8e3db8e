"""A second instrumentor can record a model call again, as a trace of its own."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from otel_trajeval.ingest.observations.duplicates import overlap
from otel_trajeval.ingest.survey import kind_of, survey
from otel_trajeval.traces.span import Span

_NEIGHBOURS = 8


@dataclass(frozen=True, slots=True)
class _Sighting:
    span: Span
    worth: tuple[bool, int, str]
    """Of two traces with one call, the one kept is more than that call, or else says more about it."""


def copied_traces(traces: Mapping[str, Sequence[Span]]) -> set[str]:
    """The ids of the traces that are only a copy of a call in another."""
    lone = {trace_id for trace_id, spans in traces.items() if _is_lone_call(spans)}
    if not lone or len(traces) == 1:
        return set()
    sightings: defaultdict[str, list[_Sighting]] = defaultdict(list)
    for trace_id, spans in traces.items():
        for span in spans:
            for key in survey(span.attributes).call_keys:
                sightings[key].append(_Sighting(span, (trace_id not in lone, _content_size(span), trace_id)))
    copies: set[str] = set()
    for group in sightings.values():
        group.sort(key=lambda sighting: (sighting.span.start_ns, sighting.worth))
        copies.update(s.span.trace_id for s in group if s.span.trace_id in lone and _has_better(s, group))
    return copies


def _is_lone_call(spans: Sequence[Span]) -> bool:
    ids = {span.span_id for span in spans}
    tops = {span.span_id: span for span in spans if span.parent_id not in ids}
    return len(tops) == 1 and all(kind_of(top.attributes) == "model" for top in tops.values())


def _content_size(span: Span) -> int:
    return sum(len(value) for value in span.attributes.values() if isinstance(value, str))


def _has_better(ours: _Sighting, group: list[_Sighting]) -> bool:
    position = bisect_left(group, ours.span.start_ns, key=lambda sighting: sighting.span.start_ns)
    return any(
        other.worth > ours.worth
        and other.span.trace_id != ours.span.trace_id
        and not _are_samples(other, ours)
        and overlap(other.span, ours.span)
        for other in group[max(position - _NEIGHBOURS, 0) : position + _NEIGHBOURS]
    )


def _are_samples(other: _Sighting, ours: _Sighting) -> bool:
    """Equal lone calls from one instrumentor are one question asked twice. The console exporter names no scope."""
    is_in_a_run, scope = other.worth[0], ours.span.origin.scope_name
    return not is_in_a_run and bool(scope) and other.span.origin.scope_name == scope
