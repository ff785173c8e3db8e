"""Jaeger's query API, version 3: a service's traces. Jaeger has no scores, so verdicts go to it as markers, by OTLP."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_trajeval.annotate import is_marker, with_revision
from otel_trajeval.backends.base import Backend, ListedTrace
from otel_trajeval.backends.http import BackendError, NotFound, iso_time
from otel_trajeval.backends.scores import OFFLINE, WriteBack
from otel_trajeval.errors import ConfigError
from otel_trajeval.model import Span
from otel_trajeval.model import span as names
from otel_trajeval.otlp import TRACES, Sender, SendError, request_from_json, spans_from_proto
from otel_trajeval.otlp.endpoint import HTTP_PORT, variable
from otel_trajeval.util.json import dumps, loads

PAGE_SIZE = 100
ARRIVAL_SECONDS = 60.0
"""How long the first markers may take to show in Jaeger, through any Collector."""
_SEND_SECONDS = 30
_MISROUTED_SECONDS = 300
_QUERY_PORT = 16686
_BASIS = "trajeval.basis"
"""The attribute of a summary marker that holds `WriteBack.metadata`, as JSON."""
_MILLISECOND = 10**6
_HOUR = 3600 * 10**9


class Jaeger(Backend):
    """The traces that have a span of one service."""

    title = "Jaeger"
    project_noun = "service"
    options = ("otlp",)
    _has_arrived = False
    _misrouted = (0.0, "")
    """Until when no more markers are sent, and why, once the first have gone elsewhere."""

    def projects(self) -> Iterable[str]:
        return sorted(self.api.get("/api/v3/services").get("services") or ())

    def search(self, since_ns: int | None, until_ns: int | None) -> Iterator[Sequence[ListedTrace]]:
        """Jaeger has no cursor, and a full page is any part of what it found. So halve a range until it fits in one."""
        if self.address.project not in self.projects():
            raise NotFound(f"Jaeger has no service {self.address.project}.")
        ranges = [(since_ns or 0, time.time_ns() + _HOUR if until_ns is None else until_ns, PAGE_SIZE)]
        while ranges:
            start, end, depth = ranges.pop()
            found = self._search(start, end, depth) if start < end else {}
            if _count_traces(found) < depth:
                yield [ListedTrace(trace_id, spans=spans) for trace_id, spans in _traces(found).items()]
            elif end - start > _MILLISECOND:
                middle = (start + end) // 2
                ranges += [(middle, end, depth), (start, middle, depth)]
            else:
                # Some stores tell time no finer than this.
                ranges.append((start, end, depth * 2))

    def fetch(self, trace_ids: Sequence[str]) -> Iterable[Span]:
        for spans in map(self._trace, trace_ids):
            if any(span.origin.resource.get("service.name") == self.address.project for span in spans):
                yield from spans

    def check_writable(self) -> None:
        self._sender().close()

    def write(self, verdicts: Sequence[WriteBack]) -> int:
        """Send only the markers that Jaeger lacks, since it would show a second copy."""
        if time.monotonic() < self._misrouted[0]:
            raise BackendError(self._misrouted[1], 400)
        lacking = [self._unsent(verdict) for verdict in verdicts]
        if unsent := [marker for markers in lacking for marker in markers or ()]:
            with self._sender() as sender:
                try:
                    sender.send_spans(unsent, timeout=_SEND_SECONDS)
                except SendError as error:
                    cause = f"the markers for Jaeger were not taken by {error} Its OTLP address is given as in"
                    raise BackendError(f"{cause} {self._example()}.", None if error.retryable else 400) from None
                if not self._has_arrived:
                    self._await(unsent[-1], str(sender.destination()))
        return lacking.count(None)

    def _unsent(self, verdict: WriteBack) -> Sequence[Span] | None:
        """Return the markers to send, or None if the verdict gives way to the one in Jaeger.

        No span can be deleted, so a verdict that differs from that one becomes its next revision.
        """
        trace_ids = {marker.trace_id for marker in verdict.markers}
        held = {span.span_id: span for trace_id in trace_ids for span in self._trace(trace_id)}
        if verdict.root_span_id not in held:
            raise NotFound(f"Jaeger does not have all of the trace {verdict.trace_id}.")
        # A root that came late is not the span that the earlier verdict is under.
        summaries = (
            span
            for span in held.values()
            if is_marker(span) and names.OUTCOME in span.attributes
            if span.parent_id == verdict.root_span_id or _metadata(span, ()).get("run") == verdict.run_id
        )
        summary = max(summaries, key=_revision, default=None)
        if summary and verdict.gives_way_to(_metadata(summary, held.values())):
            return None
        latest = _revision(summary) if summary else 0
        if latest < _revision(verdict.markers[0]):
            unsent = [marker for marker in verdict.markers if marker.span_id not in held]
        elif all(with_revision(marker, verdict.run_id, latest).span_id in held for marker in verdict.markers):
            unsent = []
        else:
            unsent = [with_revision(marker, verdict.run_id, latest + 1) for marker in verdict.markers]
        basis = {_BASIS: dumps(verdict.metadata)}
        return [
            replace(marker, attributes={**marker.attributes, **basis}) if names.OUTCOME in marker.attributes else marker
            for marker in unsent
        ]

    def _await(self, marker: Span, destination: str) -> None:
        """Make sure that the OTLP address leads to this Jaeger, before any more verdicts are sent there."""
        deadline = time.monotonic() + ARRIVAL_SECONDS
        while all(span.span_id != marker.span_id for span in self._trace(marker.trace_id)):
            if time.monotonic() > deadline:
                cause = f"the markers that were sent to {destination} did not reach Jaeger at {self.address.url}"
                message = f"{cause}. Give its own OTLP address, as in {self._example()}."
                self._misrouted = time.monotonic() + _MISROUTED_SECONDS, message
                raise BackendError(message, 400)
            time.sleep(0.25)
        self._has_arrived = True

    def _sender(self) -> Sender:
        """A Jaeger on its usual query port takes OTLP on the usual one too. No other port is guessed."""
        url, parts = self.address.options.get("otlp"), urlsplit(self.address.url)
        if url or variable(TRACES, "ENDPOINT"):
            return Sender(url or None, self.settings)
        if parts.port != _QUERY_PORT:
            raise ConfigError(
                "Jaeger takes verdicts at its OTLP port, and the address names only its query port. "
                f"Write it as {self._example()}, or set OTEL_EXPORTER_OTLP_ENDPOINT."
            )
        return Sender(f"{parts.scheme}://{parts.netloc.rpartition(':')[0]}:{HTTP_PORT}", self.settings)

    def _example(self) -> str:
        return f"'{self.address}?otlp=http://HOST:4318'"

    def _search(self, start_ns: int, end_ns: int, depth: int) -> Mapping[str, Any]:
        """These spellings are the ones that both old and new releases take."""
        query = {
            "query.service_name": self.address.project,
            "query.start_time_min": iso_time(start_ns),
            "query.start_time_max": iso_time(end_ns + 999),
            "query.num_traces": depth,
            "query.raw_traces": "true",
        }
        return self._get("/api/v3/traces", query)

    def _trace(self, trace_id: str) -> tuple[Span, ...]:
        return _traces(self._get(f"/api/v3/traces/{trace_id}", {"raw_traces": "true"})).get(trace_id, ())

    def _get(self, path: str, query: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return traces in OTLP's JSON. Jaeger answers 404 when it finds none."""
        try:
            return dict(self.api.get(path, query)["result"])
        except NotFound:
            return {}


def _count_traces(found: Mapping[str, Any]) -> int:
    """Count without decoding, since a full page is thrown away."""
    scopes = (scope for resource in found.get("resourceSpans", ()) for scope in resource.get("scopeSpans", ()))
    return len({span["traceId"] for scope in scopes for span in scope.get("spans", ())})


def _traces(found: Mapping[str, Any]) -> dict[str, tuple[Span, ...]]:
    """Group the spans by trace. A span that was sent to Jaeger twice is kept once."""
    traces: defaultdict[str, dict[str, Span]] = defaultdict(dict)
    for span in spans_from_proto(request_from_json(found, ExportTraceServiceRequest)):
        traces[span.trace_id].setdefault(span.span_id, span)
    return {trace_id: tuple(spans.values()) for trace_id, spans in traces.items()}


def _metadata(summary: Span, spans: Iterable[Span]) -> Mapping[str, object]:
    """Return what a verdict in Jaeger rests on. One that the processor or the receiver sent says only a part."""
    said = summary.attributes
    if _BASIS in said:
        return dict(loads(str(said[_BASIS])))
    blames = (span.attributes for span in spans if is_marker(span) and _revision(span) == _revision(summary))
    rules = {str(each.get(names.FAILURE_RULE)) for each in blames if each.get(names.FAILURE_SOURCE) == "policy"}
    return {
        "judge": said.get(names.JUDGE) if said.get(names.JUDGE_STATUS) == "ok" else OFFLINE,
        "violated": ", ".join(sorted(rules)) or None,
        "unchecked": said.get(names.UNCHECKED),
    }


def _revision(marker: Span) -> int:
    return int(str(marker.attributes.get(names.REVISION, 1)))
