"""What reading a file yields, and the limits on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from otel_trajeval.traces.span import LogRecord, Span

MAX_DOCUMENT_BYTES = 512 << 20
"""For one JSON document, line or protobuf message. A file may hold any number of them."""
MAX_DEPTH = 128
MAX_EXPANSION = 1000
FREE_EXPANSION_BYTES = 128 << 20
"""Compressed data may expand to this size at any ratio."""

TOO_LARGE = (
    f"holds a document of more than {MAX_DOCUMENT_BYTES >> 20} MiB. Split it, or write one request or run per line"
)
TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep. Check what wrote it"


class Unreadable(Exception):
    """Nothing more can be read from the file. The message follows the file's name."""


@dataclass(frozen=True, slots=True)
class Telemetry:
    spans: Sequence[Span] = ()
    logs: Sequence[LogRecord] = ()
    from_console: bool = False
    """It was printed, so the application's own output may surround it."""


@dataclass(frozen=True, slots=True)
class Flaw:
    """A part of a file that gave nothing. Reading goes on after it."""

    kind: Literal["broken", "cut", "text", "foreign"]
    """`cut` is an end that was never written, `text` is not JSON at all, and `foreign` is JSON but no run."""
    message: str
