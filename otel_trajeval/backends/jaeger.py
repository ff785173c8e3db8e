"""Jaeger's query API, version 3: a service's traces. Jaeger has no scores, so verdicts go to it as markers, by OTLP."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otel_trajeval.annotate import is_marker, with_revision
from otel_trajeval.backends.base import Backend, ListedTrace
from otel_trajeval.backends.http import BackendError, NotFound, iso_time
from otel_trajeval.backends.scores import WriteBack
from otel_trajeval.errors import ConfigError
from otel_trajeval.model import Span
from otel_trajeval.model import span as names
from otel_trajeval.otlp import TRACES, Sender, SendError, request_from_json, spans_from_proto
from otel_trajeval.otlp.endpoint import variable

PAGE_SIZE = 100
ARRIVAL_SECONDS = 60.0
"""How long the first markers may take to show in Jaeger, through any Collector."""
_SEND_SECONDS = 30
_MILLISECOND = 10**6
_HOUR = 3600 * 10**9


class Jaeger(Backend):
    """The traces that have a span of one service."""

    title = "Jaeger"
    project_noun = "service"
    options = ("otlp",)
    _has_arrived = False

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

    def write(self, verdicts: Sequence[WriteBack]) -> None:
        """Send only the markers that Jaeger lacks, since it would show a second copy."""
        unsent = [marker for verdict in verdicts for marker in self._unsent(verdict)]
        if not unsent:
            return
        with self._sender() as sender:
            try:
                sender.send_spans(unsent, timeout=_SEND_SECONDS)
            except SendError as error:
                raise BackendError(f"the markers for Jaeger were not taken by {error}", 400) from None
            if not self._has_arrived:
                self._await(unsent[-1], str(sender.destination()))

    def _unsent(self, verdict: WriteBack) -> Sequence[Span]:
        """No span can be deleted, so a verdict that differs from the one in Jaeger becomes its next revision."""
        trace_ids = {marker.trace_id for marker in verdict.markers}
        held = {span.span_id: span for trace_id in trace_ids for span in self._trace(trace_id)}
        if verdict.root_span_id not in held:
            raise NotFound(f"Jaeger does not have all of the trace {verdict.trace_id}.")
        summaries = (span for span in held.values() if span.parent_id == verdict.root_span_id and is_marker(span))
        latest = max((_revision(span) for span in summaries if names.OUTCOME in span.attributes), default=0)
        if latest < _revision(verdict.markers[0]):
            return [marker for marker in verdict.markers if marker.span_id not in held]
        if all(with_revision(marker, verdict.run_id, latest).span_id in held for marker in verdict.markers):
            return ()
        return [with_revision(marker, verdict.run_id, latest + 1) for marker in verdict.markers]

    def _await(self, marker: Span, destination: str) -> None:
        """Make sure that the OTLP address leads to this Jaeger, before any more verdicts are sent there."""
        deadline = time.monotonic() + ARRIVAL_SECONDS
        while all(span.span_id != marker.span_id for span in self._trace(marker.trace_id)):
            if time.monotonic() > deadline:
                cause = f"the markers that were sent to {destination} did not reach Jaeger at {self.address.url}"
                raise BackendError(f"{cause}. Give its own OTLP address, as in {self._example()}.", 400)
            time.sleep(0.25)
        self._has_arrived = True

    def _sender(self) -> Sender:
        """Never guess the port, since whatever listens there would be sent the verdicts."""
        if not (url := self.address.options.get("otlp")) and not variable(TRACES, "ENDPOINT"):
            raise ConfigError(
                "Jaeger takes verdicts at its OTLP port, and the address names only its query port. "
                f"Write it as {self._example()}, or set OTEL_EXPORTER_OTLP_ENDPOINT."
            )
        return Sender(url or None, self.settings)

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


def _revision(marker: Span) -> int:
    return int(str(marker.attributes.get(names.REVISION, 1)))
