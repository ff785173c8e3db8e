"""The page on which people read, label and resolve runs: live from a store, or exported as one file."""

from otel_trajeval.ui.export import export_page
from otel_trajeval.ui.server import PageServer

__all__ = ["PageServer", "export_page"]
