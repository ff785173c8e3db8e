"""Verdicts made readable: timelines, summaries, comparisons and calibration."""

from otel_trajeval.reports.calibration import (
    as_label,
    calibration_sections,
    checked_steps,
    export_labels,
    import_labels,
    labels_for,
)
from otel_trajeval.reports.comparison import as_junit, comparison_sections
from otel_trajeval.reports.layout import OFFLINE_NOTE, Section, Unpadded, as_markdown, for_terminal
from otel_trajeval.reports.statistics import Estimate, proportion
from otel_trajeval.reports.summary import runs_as_csv, summarise, summary_sections
from otel_trajeval.reports.timeline import render_timeline, timeline_text
from otel_trajeval.store import stored_labels
from otel_trajeval.store.selection import Filter, WeightedVerdict, select

__all__ = [
    "OFFLINE_NOTE",
    "Estimate",
    "Filter",
    "Section",
    "Unpadded",
    "WeightedVerdict",
    "as_junit",
    "as_label",
    "as_markdown",
    "calibration_sections",
    "checked_steps",
    "comparison_sections",
    "export_labels",
    "for_terminal",
    "import_labels",
    "labels_for",
    "proportion",
    "render_timeline",
    "runs_as_csv",
    "select",
    "stored_labels",
    "summarise",
    "summary_sections",
    "timeline_text",
]
