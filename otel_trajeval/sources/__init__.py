"""Where runs are read from: files in any listed format, stores, and objects in memory."""

from otel_trajeval.sources.files import LoadedRun, read_files
from otel_trajeval.sources.locations import SOURCES, OnProblem, OnWarning, RunFilter, Source, is_backend
from otel_trajeval.sources.objects import Objects

__all__ = [
    "SOURCES",
    "LoadedRun",
    "Objects",
    "OnProblem",
    "OnWarning",
    "RunFilter",
    "Source",
    "is_backend",
    "read_files",
]
