"""A span's fields, from formats that spell them as text. Each raises ValueError on what OTLP could not carry."""

from typing import Any

from otel_trajeval.traces.otlp_json import id_from_text
from otel_trajeval.traces.span import SpanStatus

_KINDS = {"server": 2, "client": 3, "producer": 4, "consumer": 5}
_STATUSES: dict[str, SpanStatus] = {"ok": "ok", "error": "error"}


def trace_id(text: str) -> str:
    return id_from_text(text, 16).hex()


def span_id(text: str) -> str:
    return id_from_text(text, 8).hex()


def kind_number(name: Any) -> int:
    return _KINDS.get(str(name).lower().removeprefix("spankind."), 1)


def status_of(name: Any) -> SpanStatus:
    return _STATUSES.get(str(name).lower(), "unset")


def nanoseconds(microseconds: int) -> int:
    if not 0 <= microseconds * 1000 < 2**64:
        raise ValueError("a time is out of range")
    return microseconds * 1000
