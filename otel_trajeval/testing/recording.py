"""Collects a test's spans and GenAI events, from the global providers and from any that the test names."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

from opentelemetry import trace
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider

from otel_trajeval.judge.suppression import is_judging
from otel_trajeval.sdk.log_processor import EventTap, add_to_global_logger_provider
from otel_trajeval.traces.readable import from_readable
from otel_trajeval.traces.span import LogRecord, Span


class Recorder:
    def __init__(self, provider: TracerProvider) -> None:
        self.provider = provider
        self.spans: list[Span] = []
        self.logs: list[LogRecord] = []


class _Tap(SpanProcessor):
    """A processor cannot be taken off a provider, so one stays on and each test points it at a new recorder."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._providers: WeakSet[TracerProvider] = WeakSet()
        self._has_logs = False

    def watch(self, provider: TracerProvider) -> None:
        if provider not in self._providers:
            self._providers.add(provider)
            provider.add_span_processor(self)
        self._has_logs = self._has_logs or add_to_global_logger_provider(EventTap(self._on_event))

    def on_end(self, span: ReadableSpan) -> None:
        if (recorder := self.recorder) and not is_judging():
            recorder.spans.append(from_readable(span))

    def _on_event(self, record: LogRecord) -> None:
        if recorder := self.recorder:
            recorder.logs.append(record)


_tap = _Tap()
watch = _tap.watch


@contextmanager
def recording() -> Iterator[Recorder]:
    recorder = _tap.recorder = Recorder(_global_provider())
    watch(recorder.provider)
    try:
        yield recorder
    finally:
        _tap.recorder = None


def _global_provider() -> TracerProvider:
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(TracerProvider())
    provider = trace.get_tracer_provider()
    return provider if isinstance(provider, TracerProvider) else TracerProvider()
