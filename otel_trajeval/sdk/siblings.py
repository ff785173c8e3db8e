"""The other processors on the same provider. The SDK has no public way to list them, so this does its best."""

from collections.abc import Callable

from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor


class _ShutdownHook(SpanProcessor):
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def shutdown(self) -> None:
        self._action()


def sibling_exporters(span: ReadableSpan) -> list[object]:
    """The exporters of the batch and simple processors that will get this span."""
    processors = getattr(getattr(span, "_span_processor", None), "_span_processors", ())
    exporters = (getattr(processor, "span_exporter", None) for processor in processors)
    return [
        exporter for exporter in exporters if exporter is not None and not getattr(exporter, "sends_nothing", False)
    ]


def shut_down_first(span: ReadableSpan, shutdown: Callable[[], None]) -> None:
    """Processors shut down in the order added, so an exporter that we share would close before our last verdicts."""
    chain = vars(span)["_span_processor"]
    chain._span_processors = (_ShutdownHook(shutdown), *chain._span_processors)
