"""What the receiver counts."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

from otel_trajeval.model import Verdict
from otel_trajeval.text.safe import one_line

MAX_SERVICES = 200
"""Senders choose their own names, and each name is a set of series."""


class Metrics:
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
        self._judgements = counter("judgements", "Runs, by what became of the judge.", "status")
        self._calls = counter("judge_calls", "Calls to the model.")
        self._tokens = counter("judge_tokens", "The model's tokens.", "direction")
        self._cost = counter("judge_cost_usd", "The model's cost, where its price is known.")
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
        for dimension, score in verdict.scores.items():
            if score is not None:
                self._scores.labels(service, dimension).observe(score)
        self._judgements.labels(judge.status).inc()
        self._calls.inc(judge.calls)
        self._tokens.labels("input").inc(judge.input_tokens)
        self._tokens.labels("output").inc(judge.output_tokens)
        self._cost.inc(judge.cost_usd or 0)

    def _service_label(self, service: str | None) -> str:
        name = one_line(service or "unknown", 100)
        if len(self._services) < MAX_SERVICES:
            self._services.add(name)
        return name if name in self._services else "other"

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"trajeval_{name}", description, labels, registry=self.registry)

    def _gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"trajeval_{name}", description, labels, registry=self.registry)
