"""The frozen values that pass between the stages."""

from otel_trajeval.model.categories import CATEGORIES, TOOL_ERROR_CLASSES, Category, ToolErrorClass
from otel_trajeval.model.compliance import Compliance, Efficiency, StateDifference, ToolError, Unchecked, Violation
from otel_trajeval.model.findings import FailureStep, Hint, OfflineFindings, Source
from otel_trajeval.model.trajectory import (
    Coverage,
    Effect,
    Record,
    RuleMatch,
    Status,
    Step,
    StepType,
    ToolDefinition,
    Trajectory,
    Usage,
)
from otel_trajeval.model.verdict import (
    DIMENSIONS,
    Answer,
    Evaluation,
    Grade,
    JudgeRun,
    JudgeStatus,
    Layers,
    Outcome,
    Verdict,
)

__all__ = [
    "CATEGORIES", "DIMENSIONS", "TOOL_ERROR_CLASSES", "Answer", "Category", "Compliance", "Coverage", "Effect",
    "Efficiency", "Evaluation", "FailureStep", "Grade", "Hint", "JudgeRun", "JudgeStatus", "Layers",
    "OfflineFindings", "Outcome", "Record", "RuleMatch", "Source", "StateDifference", "Status", "Step", "StepType",
    "ToolDefinition", "ToolError", "ToolErrorClass", "Trajectory", "Unchecked", "Usage", "Verdict", "Violation",
]  # fmt: skip
