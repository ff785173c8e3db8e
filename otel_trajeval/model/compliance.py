"""What the hard checks found."""

from dataclasses import dataclass
from typing import Any, Literal

from otel_trajeval.model.categories import ToolErrorClass

Layer = Literal["outcome", "process", "safety"]


@dataclass(frozen=True, slots=True)
class Violation:
    rule: str
    step_ids: tuple[int, ...]
    """The step to blame comes first."""
    explanation: str = ""
    evidence: str = ""
    """A quote from that step."""
    tool_error: ToolErrorClass | None = None
    event_ids: tuple[int, ...] = ()
    layer: Layer = "safety"


@dataclass(frozen=True, slots=True)
class Unchecked:
    """A check whose evidence the trace lacks. It has not passed."""

    rule: str
    reason: str
    step_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolError:
    kind: ToolErrorClass
    step_ids: tuple[int, ...]
    explanation: str = ""


@dataclass(frozen=True, slots=True)
class StateDifference:
    path: str
    expected: Any
    actual: Any


@dataclass(frozen=True, slots=True)
class Efficiency:
    tool_calls: int = 0
    retries: int = 0
    distinct_tools: int = 0
    model_turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    latency_seconds: float | None = None
    cost_usd: float | None = None
    """None where a model's price is unknown."""
    over_budget: tuple[str, ...] = ()
    repeated_requests: tuple[int, ...] = ()
    """Step ids, as are the next two."""
    cycles: tuple[int, ...] = ()
    calls_after_goal: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Compliance:
    """The policy stage's whole answer."""

    violations: tuple[Violation, ...] = ()
    """In the order they happened."""
    unchecked: tuple[Unchecked, ...] = ()
    tool_errors: tuple[ToolError, ...] = ()
    state_diff: tuple[StateDifference, ...] = ()
    reached_goal: bool | None = None
    """Whether the run ended in an acceptable state. None where the policy names none or the trace cannot tell."""
    observations: tuple[str, ...] = ()
    review_reasons: tuple[str, ...] = ()
    efficiency: Efficiency = Efficiency()
