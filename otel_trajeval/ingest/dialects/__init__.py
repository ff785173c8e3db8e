"""The conventions in which telemetry describes an agent. Each span's dialect is recognised by its attributes.

The modules are:
    base: `Dialect` and `Content`, which are what a dialect is and what it returns.
    reader: `SpanReader`, which a dialect is given to read one span.
    registry: the list of dialects, and the ways to add to it.
    genai: OpenTelemetry's GenAI conventions.
    adk, claude_code, livekit, openinference, openllmetry, pydantic_ai, vercel: one vendor each.
    table, tables: the short form of a dialect that differs only in attribute names, and the dialects in that form.
    endings: how instrumentations say that a span failed or paused.
    payloads: finds the messages in a request or a response that was recorded as it was.

To build in a new dialect, add an `AttributeTable` to `tables`. If that is not enough, write a module with `MARKS` and
`DIALECT`, and add it to `_VENDORS` in `registry`.
"""

from otel_trajeval.ingest.dialects.base import Content, Dialect, Kind
from otel_trajeval.ingest.dialects.claude_code import spans_from_events
from otel_trajeval.ingest.dialects.endings import is_pause, stated_ending
from otel_trajeval.ingest.dialects.genai import SDK_TRUNCATED
from otel_trajeval.ingest.dialects.reader import LengthLimit, Relatives, Repeats, SpanReader
from otel_trajeval.ingest.dialects.registry import (
    CONTENT_KEYS,
    has_registered_dialects,
    recognise,
    register_dialect,
)

__all__ = [
    "CONTENT_KEYS",
    "SDK_TRUNCATED",
    "Content",
    "Dialect",
    "Kind",
    "LengthLimit",
    "Relatives",
    "Repeats",
    "SpanReader",
    "has_registered_dialects",
    "is_pause",
    "recognise",
    "register_dialect",
    "spans_from_events",
    "stated_ending",
]
