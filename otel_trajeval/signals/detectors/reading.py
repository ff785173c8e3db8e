"""The ways of reading a run that several detectors share."""

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.text.jsontext import leaves, parse_or_none

# What an agent says to a person is short. Past these sizes a text is data, and only its head is read.
MAX_PROSE = 20_000
MAX_JSON = 200_000

CALLS = ("tool", "retrieval")

NEGATED = re.compile(
    r"n['’]t\b|\b(?:not|no|never|cannot|unable|fail\w*|unfortunately|errors?|sorry)\b|未|没|不|无法|失败|抱歉",
    re.IGNORECASE,
)
HYPOTHETICAL = re.compile(
    r"\b(?:if|once|when|whether|after|until|unless|will|would|can|could|should|must|may|only|to be)\b|['’]ll\b|[?？]"
    r"|如果|是否|将|会|可以",
    re.IGNORECASE,
)
_SENTENCE = re.compile(r"(?:[^\n.!?。！？]|\.(?=\w))++[.!?。！？]?")
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*+`|https?://\S+", re.DOTALL)
_IDENTIFIER = re.compile(r"(?=[A-Za-z_#@.:+-]{0,79}+\d)[\w#@.:+-]{4,80}+", re.ASCII)


def phrases(pattern: str, *, initials: str) -> re.Pattern[str]:
    """A pattern that ignores case. Knowing every letter that a match can start with makes the search thrice as fast."""
    return re.compile(f"(?=[{initials}])(?:{pattern})", re.IGNORECASE)


def replies(run: Trajectory) -> Iterator[Step]:
    """What the model said to the user: the last words of each turn."""
    for step, following in zip_longest(run.steps, run.steps[1:]):
        if step.type == "llm" and step.output and not step.recipient and (not following or following.type == "user"):
            yield step


def history(run: Trajectory) -> tuple[Step, ...]:
    """The whole conversation. Only a step whose id is above zero may be blamed."""
    return (*run.earlier_steps, *run.steps)


def prose(step: Step) -> str:
    """The step's words with code and links blanked out, each character still in its place."""
    return _CODE.sub(lambda code: "\n" * len(code[0]), step.output[:MAX_PROSE])


def sentences(step: Step) -> Iterator[str]:
    return (sentence for match in _SENTENCE.finditer(prose(step)) if (sentence := match[0].strip()))


def parsed(text: str) -> Any:
    return parse_or_none(text) if len(text) <= MAX_JSON else None


def records(text: str) -> Iterator[dict[str, Any]]:
    """Every object in a JSON text."""
    pending = [parsed(text)]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            yield value
            value = list(value.values())
        if isinstance(value, list):
            pending += [inner for inner in value if isinstance(inner, dict | list)]


def is_identifier(value: Any) -> bool:
    return isinstance(value, str) and bool(_IDENTIFIER.fullmatch(value))


def subject_of(call: Step) -> str | None:
    """The first identifier among a call's arguments, which by custom is the thing that it acts on."""
    for key, value in leaves(parsed(call.input)):
        if is_identifier(value) or (key.lower().endswith(("id", "path", "file")) and isinstance(value, str | int)):
            return str(value)
    return None


def succeeded(call: Step) -> bool:
    return call.type == "tool" and call.status != "error" and not call.paused
