"""Sending spans and log records to an OTLP backend."""

from otel_trajeval.traces.sender.client import Sender
from otel_trajeval.traces.sender.failure import SendError

__all__ = ["SendError", "Sender"]
