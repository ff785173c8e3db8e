"""What the stages say about particular steps."""

from dataclasses import dataclass
from typing import Literal

from otel_trajeval.model.categories import Category, ToolErrorClass

Source = Literal["policy", "judge", "offline"]


@dataclass(frozen=True, slots=True)
class Hint:
    """A region around a warning or an error. It guides the judge, and decides nothing."""

    anchor: int
    step_ids: tuple[int, ...]
    rules: tuple[str, ...] = ()
    categories: tuple[Category, ...] = ()


@dataclass(frozen=True, slots=True)
class FailureStep:
    step_id: int
    category: Category
    explanation: str
    evidence: str
    """A quote from the step."""
    source: Source
    verified: bool = True
    """Whether code found the quote in the text that was judged."""
    rule: str | None = None
    """The detector or policy rule behind it."""
    tool_error: ToolErrorClass | None = None
    # Copied from the step by the pipeline, so that a verdict can be read without its trajectory.
    span_id: str | None = None
    trace_id: str | None = None
    source_index: int | None = None
    step_type: str | None = None
    step_name: str | None = None
    agent: str | None = None


@dataclass(frozen=True, slots=True)
class OfflineFindings:
    failure_steps: tuple[FailureStep, ...] = ()
    """Root cause first."""
    observations: tuple[str, ...] = ()
    """What deserves a mention and does not fail the run, such as an error that the agent recovered from."""
    suspicious: bool = False
    """Whether the run is worth a model call. True also on evidence too weak to blame a step."""
