"""Issues: the few causes behind many failed runs, and what was decided about each."""

from otel_trajeval.issues.editor import IssueEditor, NewIssue, assign
from otel_trajeval.issues.issue import (
    Diagnosis,
    Issue,
    Issues,
    State,
    find_issues,
    root_diagnosis,
    run_time_ns,
)
from otel_trajeval.issues.snapshot import StoreSnapshot, read_issues, read_snapshot
from otel_trajeval.issues.versions import version_key
from otel_trajeval.store.decisions import Decisions, IssueRecord, read_decisions

__all__ = [
    "Decisions",
    "Diagnosis",
    "Issue",
    "IssueEditor",
    "IssueRecord",
    "Issues",
    "NewIssue",
    "State",
    "StoreSnapshot",
    "assign",
    "find_issues",
    "read_decisions",
    "read_issues",
    "read_snapshot",
    "root_diagnosis",
    "run_time_ns",
    "version_key",
]
