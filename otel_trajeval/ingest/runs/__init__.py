"""Spans in, trajectories out."""

from otel_trajeval.ingest.runs.traces import read_spans, read_trace

__all__ = ["read_spans", "read_trace"]
