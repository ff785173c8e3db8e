"""OTLP's export requests, cut and filtered as protobuf, so that fields we do not know survive."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as trace

# The most that a field's tag and length add to a message inside another.
_FRAMING = 6


@dataclass(frozen=True)
class Signal:
    """One of OTLP's services. Each nests its items in scopes in resources, under field names of its own."""

    name: str
    service: str
    request: Any
    response: Any
    resources: str
    scopes: str
    items: str
    rejected: str

    @property
    def path(self) -> str:
        return f"/v1/{self.name}"

    @property
    def method(self) -> str:
        return f"/opentelemetry.proto.collector.{self.service}/Export"

    def walk(self, request: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Each scope of a request, as its resource, itself and its items."""
        for resource in getattr(request, self.resources):
            for scope in getattr(resource, self.scopes):
                yield resource, scope, getattr(scope, self.items)

    def count(self, request: Any) -> int:
        return sum(len(items) for _, _, items in self.walk(request))

    def keep(self, request: Any, wanted: Callable[[Any], bool]) -> None:
        """Remove the other items, and the scopes and resources that are then empty. `wanted` is asked in order."""
        resources = getattr(request, self.resources)
        for resource in resources:
            scopes = getattr(resource, self.scopes)
            for scope in scopes:
                _retain(getattr(scope, self.items), wanted)
            _retain(scopes, lambda scope: bool(getattr(scope, self.items)))
        _retain(resources, lambda resource: bool(getattr(resource, self.scopes)))

    def split(self, data: bytes, limit: int) -> list[bytes]:
        """Requests of at most `limit` bytes that hold the same items. A larger item goes alone."""
        if len(data) <= limit:
            return [data]
        pieces, piece, size = [], self.request(), 0
        for resource, scope, items in self._taken_apart(self.request.FromString(data)):
            header, target = resource.ByteSize() + scope.ByteSize() + 2 * _FRAMING, None
            for item in items:
                cost = item.ByteSize() + _FRAMING
                if size and size + cost + (header if target is None else 0) > limit:
                    pieces.append(piece.SerializeToString())
                    piece, size, target = self.request(), 0, None
                if target is None:
                    target = self._add_scope(piece, resource, scope)
                    size += header
                target.append(item)
                size += cost
        return [*pieces, piece.SerializeToString()]

    def _taken_apart(self, request: Any) -> Iterator[tuple[Any, Any, list[Any]]]:
        for resource in getattr(request, self.resources):
            for scope in _take(getattr(resource, self.scopes)):
                yield resource, scope, _take(getattr(scope, self.items))

    def _add_scope(self, request: Any, resource: Any, scope: Any) -> Any:
        resources = getattr(request, self.resources)
        resources.append(resource)
        scopes = getattr(resources[-1], self.scopes)
        scopes.append(scope)
        return getattr(scopes[-1], self.items)


TRACES = Signal(
    "traces",
    "trace.v1.TraceService",
    trace.ExportTraceServiceRequest,
    trace.ExportTraceServiceResponse,
    "resource_spans",
    "scope_spans",
    "spans",
    "rejected_spans",
)
LOGS = Signal(
    "logs",
    "logs.v1.LogsService",
    logs.ExportLogsServiceRequest,
    logs.ExportLogsServiceResponse,
    "resource_logs",
    "scope_logs",
    "log_records",
    "rejected_log_records",
)
METRICS = Signal(
    "metrics",
    "metrics.v1.MetricsService",
    metrics.ExportMetricsServiceRequest,
    metrics.ExportMetricsServiceResponse,
    "resource_metrics",
    "scope_metrics",
    "metrics",
    "rejected_data_points",
)


def _take(repeated: Any) -> list[Any]:
    taken = list(repeated)
    del repeated[:]
    return taken


def _retain(repeated: Any, wanted: Callable[[Any], bool]) -> None:
    kept = [item for item in repeated if wanted(item)]
    if len(kept) < len(repeated):
        del repeated[:]
        repeated.extend(kept)
