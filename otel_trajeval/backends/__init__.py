"""Reads runs from the backends in which teams keep their traces, and writes verdicts back to them.

A vendor's file knows only its API. To add one, subclass `Backend` and list the class in `registry`. The rest is shared:
    address: parses `phoenix+http://HOST:PORT/PROJECT`.
    http: makes the requests, retries them, and keeps credentials from any other server.
    scores: states a verdict as the scores that are written back.
    pages: downloads whole traces, and reports what could not be downloaded.
    source: reads them into runs, with `index` for the runs that span traces and `ratings` for what people said.
    sink: writes verdicts back, a batch at a time.
    follow: does both for as long as it runs.
"""

from otel_trajeval.backends.address import BackendAddress
from otel_trajeval.backends.base import Backend, ListedTrace, Rating
from otel_trajeval.backends.http import BackendError, NotFound
from otel_trajeval.backends.registry import open_backend
from otel_trajeval.backends.scores import Score, WriteBack, as_write_back

__all__ = [
    "Backend",
    "BackendAddress",
    "BackendError",
    "ListedTrace",
    "NotFound",
    "Rating",
    "Score",
    "WriteBack",
    "as_write_back",
    "open_backend",
]
