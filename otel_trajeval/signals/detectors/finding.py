"""What a detector says of a step."""

from dataclasses import dataclass
from enum import IntEnum

from otel_trajeval.model import Category, Step, ToolErrorClass

QUOTE_CHARACTERS = 200


class Weight(IntEnum):
    NOTE = 0
    """Worth a mention, such as an error that the agent recovered from."""
    DOUBT = 1
    """Worth a model call, and too common in good runs ever to be blamed."""
    SIGN = 2
    """Worth a model call, and blamed in a run that has a fault as well."""
    FAULT = 3
    """Fails the run."""


@dataclass(frozen=True, slots=True)
class Finding:
    step: Step
    weight: Weight
    rule: str
    category: Category
    explanation: str
    evidence: str
    """Copied from the step's input, output or error."""
    tool_error: ToolErrorClass | None = None


def fault_if(condition: object, otherwise: Weight = Weight.DOUBT) -> Weight:
    return Weight.FAULT if condition else otherwise


def opening(text: str) -> str:
    """The first line of a text, as a quote."""
    return text[: 4 * QUOTE_CHARACTERS].strip().partition("\n")[0][:QUOTE_CHARACTERS].strip()


def around(text: str, position: int) -> str:
    """The line at a position, as a quote. A long one is cut to the part around it."""
    earliest = max(position - QUOTE_CHARACTERS // 2, 0)
    start = text.rfind("\n", earliest, position) + 1
    if not start and earliest:
        start = max(text.find(" ", earliest, position), earliest)
    return opening(text[start : start + QUOTE_CHARACTERS])


def quote_of(step: Step) -> str:
    """What got the step its status, or failing that how it begins."""
    marks = (match.quote for match in step.matches if match.quote)
    return next(marks, "") or opening(step.output or step.error or step.input)
