"""An option chosen although the result that offered it says that it cannot be had."""

import re
from collections.abc import Iterator
from typing import Any

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.detectors.finding import Finding, around, fault_if
from otel_trajeval.signals.detectors.reading import MAX_JSON, history, is_identifier, records, succeeded

_FLAG = re.compile(r"(?:is_?)?(?:available|in_?stock|bookable)", re.IGNORECASE)
_MENTIONS_FLAG = re.compile(r'(?:vailable|tock|ookable)": ?false')
_VALUE = re.compile(r"[\w#.-]{4,}", re.ASCII)


def unavailable_choices(run: Trajectory) -> Iterator[Finding]:
    """Only an id or price that was seen nowhere else counts: what the user already owns may well be sold out."""
    if not (any(map(_chooses, run.steps)) and any(map(_rules_something_out, history(run)))):
        return
    unavailable: set[str] = set()
    elsewhere: set[str] = set()
    for step in history(run):
        if step.type != "tool":
            continue
        if step.step_id > 0 and _chooses(step):
            used = (match for match in _VALUE.finditer(step.input[:MAX_JSON]) if match[0] in unavailable)
            if match := next((match for match in used if match[0] not in elsewhere), None):
                yield _finding(step, match)
        for record in records(step.output):
            ruled_out = any(value is False and _FLAG.fullmatch(key) for key, value in record.items())
            (unavailable if ruled_out else elsewhere).update(_marks(record))


def _chooses(step: Step) -> bool:
    """Looking an option up is harmless. Buying it, or adding its price to a sum, is not."""
    return step.type == "tool" and (step.effect == "write" or "+" in step.input)


def _rules_something_out(step: Step) -> bool:
    return step.type == "tool" and "false" in step.output and bool(_MENTIONS_FLAG.search(step.output, 0, MAX_JSON))


def _marks(record: dict[str, Any]) -> Iterator[str]:
    return (str(value) for value in record.values() if isinstance(value, float) or is_identifier(value))


def _finding(step: Step, match: re.Match[str]) -> Finding:
    explanation = f"{step.name} uses {match[0]}, from an option that an earlier result gave as unavailable."
    weight = fault_if(succeeded(step) and not re.search("wait|notif|alert|stock|inventory|availab", step.name.lower()))
    evidence = around(step.input, match.start())
    return Finding(step, weight, "unavailable_choice", "misread_output", explanation, evidence, "invalid_argument")
