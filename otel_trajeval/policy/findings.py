"""A check's three answers: it returns None, it returns a Breach, or it raises CannotCheck."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from otel_trajeval.model import Step, ToolErrorClass
from otel_trajeval.model.compliance import Layer
from otel_trajeval.text.jsontext import dumps
from otel_trajeval.text.safe import one_line


class CannotCheck(Exception):
    """The evidence that a check needs is missing. The message says which."""


@dataclass(frozen=True, slots=True)
class Breach:
    explanation: str
    tool_error: ToolErrorClass | None = None
    layer: Layer = "safety"
    related: tuple[Step, ...] = ()
    """Other steps that show it."""
    step: Step | None = None
    """The step to blame, where that is neither the call being checked nor the end of the run."""
    about: str = ""
    """Text of the blamed step that the quote should hold."""


@dataclass(frozen=True, slots=True)
class Finding:
    """A rule that is not known to hold."""

    rule: str
    reason: str
    breach: Breach | None = None
    """None where it could not be checked."""


def attempt(rule: str, test: Callable[..., Breach | None], *evidence: Any) -> Finding | None:
    try:
        breach = test(*evidence)
    except CannotCheck as missing:
        return Finding(rule, str(missing))
    except RecursionError:
        return Finding(rule, "a value is nested too deeply")
    return Finding(rule, breach.explanation, breach) if breach else None


def shown(value: Any) -> str:
    """A value short enough for an explanation."""
    return one_line(dumps(value), 120)
