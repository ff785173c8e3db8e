"""Roughly the memory that a span or a log record takes. A character counts as a byte."""

from collections.abc import Mapping

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link

from otel_trajeval.traces.span import LogRecord

SPAN_BYTES = 1500
"""What the SDK's objects take, whatever they hold. So for each event and value."""
EVENT_BYTES = 500
VALUE_BYTES = 60


def size_of(item: ReadableSpan | LogRecord) -> int:
    if isinstance(item, LogRecord):
        return SPAN_BYTES + _value_size((item.body, item.attributes))
    parts: list[Event | Link] = [*item.events, *item.links]
    return SPAN_BYTES + _value_size(item.attributes) + sum(EVENT_BYTES + _value_size(p.attributes) for p in parts)


def _value_size(value: object) -> int:
    if isinstance(value, (str, bytes)):
        return VALUE_BYTES + len(value)
    if isinstance(value, (list, tuple)):
        return VALUE_BYTES + sum(map(_value_size, value))
    return VALUE_BYTES + (sum(map(_value_size, value.values())) if isinstance(value, Mapping) else 0)
