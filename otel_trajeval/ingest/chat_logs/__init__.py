"""Runs from logs of messages, which have no spans."""

from otel_trajeval.ingest.chat_logs.reader import read_chat_log

__all__ = ["read_chat_log"]
