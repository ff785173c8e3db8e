"""Roughly the memory that a span or a log record takes. A character counts as a byte."""

from collections.abc import Mapping

from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.trace import Link

from otel_trajeval.traces.readable import as_dict
from otel_trajeval.traces.span import Attributes, LogRecord

SPAN_BYTES = 1500
"""What the SDK's objects take, whatever they hold. So for each event and value."""
EVENT_BYTES = 500
VALUE_BYTES = 60


def size_of(item: ReadableSpan | LogRecord) -> int:
    if isinstance(item, LogRecord):
        return SPAN_BYTES + _value_size((item.body, item.attributes))
    size = SPAN_BYTES + _attributes_size(item.attributes)
    parts: list[Event | Link] = [*item.events, *item.links]
    for part in parts:
        size += EVENT_BYTES + _attributes_size(part.attributes)
    return size


def _attributes_size(attributes: Attributes | None) -> int:
    size = VALUE_BYTES
    for value in as_dict(attributes).values():
        size += VALUE_BYTES + len(value) if type(value) is str else _value_size(value)
    return size


def _value_size(value: object) -> int:
    if isinstance(value, (str, bytes)):
        return VALUE_BYTES + len(value)
    if isinstance(value, (int, float)):
        return VALUE_BYTES
    if isinstance(value, (list, tuple)):
        return VALUE_BYTES + sum(map(_value_size, value))
    return VALUE_BYTES + (sum(map(_value_size, value.values())) if isinstance(value, Mapping) else 0)
