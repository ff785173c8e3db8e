"""The receiver's metrics, which Prometheus scrapes and which can also be sent by OTLP."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_CUMULATIVE
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
)
from prometheus_client.core import CounterMetricFamily
from prometheus_client.samples import Sample

from otel_trajeval.model import Verdict
from otel_trajeval.model import span as names
from otel_trajeval.otlp import METRICS, Sender, SendError, attributes_to_proto
from otel_trajeval.receiver import log
from otel_trajeval.settings import ExportSettings, Settings
from otel_trajeval.util.background import BackgroundDelivery
from otel_trajeval.util.text import one_line

MAX_SERVICES = 200
"""The most service names that become labels. Senders choose the names, and each adds a set of series."""


class Metrics:
    """Every counter and gauge, in a registry of its own."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._services: set[str] = set()
        counter, gauge = self._counter, self._gauge
        self.received = counter("received", "Spans and log records taken.", "signal")
        self.duplicates = counter("duplicates", "Those that had been taken before.", "signal")
        self.invalid_spans = counter("invalid_spans", "Spans rejected for their ids.")
        self.refused = counter("refused_requests", "Requests that were not taken.", "reason")
        self.forwarded = counter("forwarded", "Spans and log records that the backend took.", "signal")
        self.forward_failures = counter("forward_failures", "Failed attempts to forward.", "signal", "cause")
        self.set_aside = counter("set_aside", "Not taken by the backend, and kept, at each attempt.", "signal")
        self.dropped = counter("dropped", "Spans and log records that will never reach it.", "signal", "reason")
        self.loops = counter("forward_loops", "Times that what we forwarded came back.")
        self.damaged = counter("damaged_requests", "Spooled requests that could not be read back.")
        self.closed = counter("closed_traces", "Traces that closed.", "reason")
        self.skipped = counter("skipped_traces", "Traces that got no verdict.", "reason")
        self.late = counter("late", "Spans and log records that came after their trace closed.")
        self.worker_failures = counter("worker_failures", "Runs that a worker did not finish.", "cause")
        self.open_traces = gauge("open_traces", "Traces being assembled.")
        self.waiting_runs = gauge("waiting_runs", "Closed runs that have no verdict yet.")
        self.queue_age = gauge("queue_age_seconds", "How long the oldest in a queue has waited.", "queue")
        self.spool_bytes = gauge("spool_bytes", "What the spool holds, compressed.")
        self._verdicts = counter("verdicts", "Verdicts.", "service", "outcome")
        self._failures = counter("failures", "Failed runs, by their root cause.", "service", "category")
        self._violating = counter("violating_runs", "Runs that broke a rule of the policy.", "service")
        self._judgements = counter("judgements", "Runs, by what became of the judge.", "status")
        self._calls = counter("judge_calls", "Calls to the model.")
        self._tokens = counter("judge_tokens", "The model's tokens.", "direction")
        self._cost = counter("judge_cost_usd", "The model's cost, where its price is known.")
        self.grouped = counter("grouped_failures", "Failed runs that a model put in an issue.")
        self.deliveries: list[BackgroundDelivery] = []
        """Each keeps its own counts, which are read at a scrape."""
        self.registry.register(self)
        self._scores = Histogram(
            "trajeval_score",
            "The model's scores.",
            ("service", "dimension"),
            buckets=(0.2, 0.4, 0.6, 0.8, 1.0),
            registry=self.registry,
        )

    def count_verdict(self, verdict: Verdict) -> None:
        service, judge = self._service_label(verdict.service), verdict.judge
        self._verdicts.labels(service, verdict.outcome).inc()
        for root_cause in verdict.failure_steps[:1]:
            self._failures.labels(service, root_cause.category).inc()
        if verdict.violations:
            self._violating.labels(service).inc()
        for dimension, score in verdict.scores.items():
            if score is not None:
                self._scores.labels(service, dimension).observe(score)
        self._judgements.labels(judge.status).inc()
        self.count_cost(judge.calls, judge.cost_usd)
        self._tokens.labels("input").inc(judge.input_tokens)
        self._tokens.labels("output").inc(judge.output_tokens)

    def collect(self) -> Iterator[Metric]:
        description = "Alerts and write-backs, by what became of them."
        family = CounterMetricFamily("trajeval_deliveries", description, labels=("destination", "result"))
        for delivery in self.deliveries:
            family.add_metric((delivery.destination, "sent"), delivery.sent)
            family.add_metric((delivery.destination, "lost"), delivery.lost)
        yield family

    def count_cost(self, calls: int, cost_usd: float | None) -> None:
        self._calls.inc(calls)
        self._cost.inc(cost_usd or 0)

    def _service_label(self, service: str | None) -> str:
        name = one_line(service or "unknown", 100)
        if len(self._services) < MAX_SERVICES:
            self._services.add(name)
        return name if name in self._services else "other"

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"trajeval_{name}", description, labels, registry=self.registry)

    def _gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"trajeval_{name}", description, labels, registry=self.registry)


DEFAULT_INTERVAL_SECONDS = 60.0
TIMEOUT_SECONDS = 10.0


def wants_metrics(settings: Settings) -> bool:
    """Whether an endpoint for metrics is set. The general one does not count, as it often takes only traces."""
    return bool(settings.metrics_url or os.environ.get("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"))


class MetricsExporter:
    """Sends the metrics by OTLP at an interval."""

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
        """Send until stopped, and once more then."""
        last = False
        while not last:
            last = self._stopping.wait(self._interval)
            try:
                self._sender.send(METRICS, self._request().SerializeToString(), timeout=TIMEOUT_SECONDS)
            except SendError as error:
                log.warn(f"metrics were not sent to {error}")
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
