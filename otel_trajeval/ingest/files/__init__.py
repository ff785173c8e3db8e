"""Runs from files, whose format is recognised by content."""

from otel_trajeval.ingest.files.reader import Run, read_files

__all__ = ["Run", "read_files"]
