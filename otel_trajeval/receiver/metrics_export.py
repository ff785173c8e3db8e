"""The same metrics that Prometheus scrapes, sent by OTLP."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE
from prometheus_client import Metric
from prometheus_client.samples import Sample

from otel_trajeval.receiver.complaints import complain
from otel_trajeval.receiver.metrics import Metrics
from otel_trajeval.settings import Settings
from otel_trajeval.settings.export import ExportSettings
from otel_trajeval.traces import names
from otel_trajeval.traces.envelopes import METRICS
from otel_trajeval.traces.otlp import attributes_to_proto
from otel_trajeval.traces.sender import Sender, SendError

DEFAULT_INTERVAL_SECONDS = 60.0
TIMEOUT_SECONDS = 10.0


def wants_metrics(settings: Settings) -> bool:
    """The general endpoint is not enough: it often names a backend that takes only traces."""
    return bool(settings.metrics_url or os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"))


class MetricsExporter:
    def __init__(self, metrics: Metrics, settings: Settings, instance: str) -> None:
        self._metrics = metrics
        # The export settings hold the trace backend's credentials, which are not for another host.
        self._sender = Sender(settings.metrics_url, ExportSettings.model_validate({}))
        self._sender.destination(METRICS)
        self._resource = {
            "service.name": names.SERVICE,
            "service.instance.id": instance,
            "host.name": socket.gethostname(),
        }
        milliseconds = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "")
        self._interval = (int(milliseconds) / 1000 if milliseconds.isdecimal() else 0) or DEFAULT_INTERVAL_SECONDS
        self._started_ns = time.time_ns()
        self._stopping = threading.Event()

    def run(self) -> None:
        """Sends once more when it is stopped."""
        last = False
        while not last:
            last = self._stopping.wait(self._interval)
            try:
                self._sender.send(METRICS, self._request().SerializeToString(), timeout=TIMEOUT_SECONDS)
            except SendError as error:
                complain(f"metrics were not sent to {error}")
        self._sender.close()

    def stop(self) -> None:
        self._stopping.set()

    def _request(self) -> Any:
        request = METRICS.request()
        resource = request.resource_metrics.add(resource={"attributes": attributes_to_proto(self._resource)})
        scope = resource.scope_metrics.add(scope={"name": names.SCOPE})
        for family in self._metrics.registry.collect():
            if family.samples:
                self._write(scope.metrics.add(name=family.name, description=family.documentation), family)
        return request

    def _write(self, metric: Any, family: Metric) -> None:
        if family.type == "histogram":
            self._write_histogram(metric.histogram, family)
            return
        data = metric.gauge
        if family.type == "counter":
            data = metric.sum
            data.is_monotonic, data.aggregation_temporality = True, AGGREGATION_TEMPORALITY_CUMULATIVE
        for sample in family.samples:
            self._point(data, sample.labels).as_double = sample.value

    def _write_histogram(self, data: Any, family: Metric) -> None:
        data.aggregation_temporality = AGGREGATION_TEMPORALITY_CUMULATIVE
        series: dict[tuple[tuple[str, str], ...], list[Sample]] = defaultdict(list)
        for sample in family.samples:
            series[tuple(label for label in sample.labels.items() if label[0] != "le")].append(sample)
        for labels, (*buckets, count, total) in series.items():
            point = self._point(data, dict(labels))
            point.count, point.sum = int(count.value), total.value
            point.explicit_bounds.extend(float(bucket.labels["le"]) for bucket in buckets[:-1])
            running = [0, *(int(bucket.value) for bucket in buckets)]
            point.bucket_counts.extend(upper - lower for lower, upper in pairwise(running))

    def _point(self, data: Any, labels: Mapping[str, str]) -> Any:
        return data.data_points.add(
            attributes=attributes_to_proto(labels), start_time_unix_nano=self._started_ns, time_unix_nano=time.time_ns()
        )
