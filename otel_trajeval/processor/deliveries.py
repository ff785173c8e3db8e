"""Where a processor's verdicts go besides their traces: a backend's own scores, and the webhook."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from otel_trajeval.model import Evaluation, Span
from otel_trajeval.processor.config import ProcessorConfig
from otel_trajeval.util.background import BackgroundDelivery, close_all
from otel_trajeval.util.log import RateLimitedLog

if TYPE_CHECKING:
    from otel_trajeval.issues.alerts import Alerts
    from otel_trajeval.live.write_back import WriteBackQueue

FLUSH_SECONDS = 5.0
"""The most that a flush waits for them, since an application may flush after every request while a service is down."""


class Deliveries:
    """Makes those that the settings ask for, and imports no other. Raises ConfigError if one is set wrongly."""

    def __init__(self, config: ProcessorConfig, log: RateLimitedLog) -> None:
        settings = config.settings
        self._write_backs: WriteBackQueue | None = None
        if settings.write_back and not settings.receiver:
            from otel_trajeval.live import write_back

            self._write_backs = write_back.WriteBackQueue(settings, log, config.environment)
        self._alerts: Alerts | None = None
        if settings.alert_webhook and not settings.receiver:
            from otel_trajeval.issues import alerts

            self._alerts = alerts.Alerts(settings, log)
        self._all: list[BackgroundDelivery] = [part for part in (self._alerts, self._write_backs) if part]

    def check(self) -> None:
        if self._alerts:
            self._alerts.check()

    def start(self) -> None:
        for delivery in self._all:
            delivery.start()

    def find_traces_with(self, send_traces: Callable[[], object]) -> None:
        """Say how to make the application export the spans that it holds, which a write-back waits for."""
        if self._write_backs:
            self._write_backs.send_traces = send_traces

    def add(self, evaluation: Evaluation, spans: Sequence[Span]) -> None:
        if self._alerts and evaluation.verdict.outcome == "fail":
            self._alerts.add([evaluation.verdict.trajectory_id])
        if self._write_backs:
            from otel_trajeval.backends import as_write_back

            if scores := as_write_back(evaluation, spans):
                self._write_backs.add(scores)

    def flush(self, deadline: float) -> bool:
        deadline = min(deadline, time.monotonic() + FLUSH_SECONDS)
        return all([delivery.flush(deadline) for delivery in self._all])  # noqa: C419  # each must be flushed

    def close(self, deadline: float) -> None:
        close_all(self._all, deadline)
