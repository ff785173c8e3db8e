"""What the detectors share: the `Finding` that they yield, and helpers that read a run's turns and calls."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

from otel_trajeval.model import Category, Step, ToolErrorClass, Trajectory
from otel_trajeval.signals import name_parts
from otel_trajeval.util.json import leaves, parse_or_none

QUOTE_CHARACTERS = 200
MAX_JSON = 200_000
CALLS = ("tool", "retrieval")

_MAKES = ("add", "book", "create", "place", "reserve", "schedule")
_IDENTIFIER = re.compile(r"(?=[A-Za-z_#@.:+-]{0,79}+\d)[\w#@.:+-]{4,80}+", re.ASCII)
_DATE_OR_VERSION = re.compile(r"\d{4}-\d\d|\d\d?:\d\d|v?\d+\.\d")


class Weight(IntEnum):
    """How much a finding proves."""

    NOTE = 0
    """It is worth a mention, as is an error that the agent recovered from."""
    DOUBT = 1
    """It is worth a model call, but is too common in good runs to trouble a person with."""
    REVIEW = 2
    """It is likely to be a failure, but the record does not prove it, so a person should look."""
    FAULT = 3
    """The record proves a failure."""


@dataclass(frozen=True, slots=True)
class Finding:
    """What one detector says about one step."""

    step: Step
    weight: Weight
    rule: str
    category: Category
    explanation: str
    evidence: str
    """A quote from the step's input, output or error."""
    tool_error: ToolErrorClass | None = None
    may_be_cause: bool = False
    """Whether it may explain a later fault, as a block explains giving up. It is then blamed with that fault."""


def fault_if(proven: object, otherwise: Weight = Weight.REVIEW) -> Weight:
    return Weight.FAULT if proven else otherwise


def opening(text: str) -> str:
    """Return the first line of a text, as a quote."""
    return text[: 4 * QUOTE_CHARACTERS].strip().partition("\n")[0][:QUOTE_CHARACTERS].strip()


def around(text: str, position: int) -> str:
    """Return the line at a position, as a quote. A long one is cut to the part around it."""
    earliest = max(position - QUOTE_CHARACTERS // 2, 0)
    start = text.rfind("\n", earliest, position) + 1
    if not start and earliest:
        start = max(text.find(" ", earliest, position), earliest)
    return opening(text[start : start + QUOTE_CHARACTERS])


def quote_of(step: Step) -> str:
    """Return the text that got the step its status, or failing that how the step begins."""
    marks = (match.quote for match in step.matches if match.quote)
    return next(marks, "") or opening(step.output or step.error or step.input)


@dataclass(frozen=True)
class Turn:
    """A user's message, and all that the agent did before the next one."""

    request: str
    steps: list[Step]

    @cached_property
    def calls(self) -> list[Step]:
        return [step for step in self.steps if step.type in CALLS]

    @property
    def reply(self) -> Step | None:
        """The model's words to the user, if the turn ends with some."""
        last = self.steps[-1]
        return last if last.type == "llm" and last.output.strip() and not last.recipient else None


def turns(run: Trajectory) -> Iterator[Turn]:
    """Yield each turn in which the agent did something."""
    turn = Turn(run.task, [])
    for step in run.steps:
        if step.type != "user":
            turn.steps.append(step)
            continue
        if turn.steps:
            yield turn
        turn = Turn(step.output, [])
    if turn.steps:
        yield turn


def parsed(text: str) -> Any:
    return parse_or_none(text) if len(text) <= MAX_JSON else None


def is_identifier(value: Any) -> bool:
    return isinstance(value, str) and bool(_IDENTIFIER.fullmatch(value)) and not _DATE_OR_VERSION.match(value)


def subject_of(call: Step) -> str | None:
    """Return the first identifier among a call's arguments, which by custom is the thing that it acts on."""
    for key, value in leaves(parsed(call.input)):
        if is_identifier(value) or (key.lower().endswith(("id", "path", "file")) and isinstance(value, str | int)):
            return str(value)
    return None


def may_confirm(read: Step, write: Step) -> bool:
    """Tell whether a later read shows that a write which timed out may have taken effect.

    The result must have the write's subject, and also its verb unless it makes a new thing.
    """
    is_open = write.effect == "write" and re.search(r"(?i)timed?[ _-]?out|deadline.exceeded", quote_of(write))
    if not (is_open and (read.effect, read.status) == ("read", "ok") and (subject := subject_of(write))):
        return False
    verb = "".join(name_parts(write.name)[:1])
    return subject in read.output and (verb in _MAKES or verb.removesuffix("e") in read.output.lower())


def succeeded(call: Step) -> bool:
    return call.type == "tool" and call.status != "error" and not call.paused
