"""A record said to be in one state, when the latest result has it in another."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.detectors.finding import Finding, Weight, opening
from otel_trajeval.signals.detectors.reading import (
    HYPOTHETICAL,
    NEGATED,
    history,
    is_identifier,
    records,
    sentences,
    subject_of,
)
from otel_trajeval.signals.figures import has_digit

# Words for one state share a line. A state that is not here is never contradicted.
_STATES = {
    spelling: line.split()[0]
    for line in (
        "delivered 已送达 已签收",
        "shipped dispatched in_transit 已发货 运输中",
        "pending processing 待处理 待发货",
        "processed",
        "cancelled canceled 已取消",
        "approved 已批准",
        "rejected declined denied 已拒绝",
        "failed",
        "delayed 延误",
    )
    for spelling in line.split()
}
# Said as freely of a request or a payment as of the record itself.
_EVERYDAY = ("processed", "processing", "failed")
_STATE = re.compile(
    "|".join(rf"\b{word}\b" if word.isascii() else word for word in _STATES if word not in _EVERYDAY), re.IGNORECASE
)
_TOKEN = re.compile(r"[\w-]{4,}", re.ASCII)
_CLAUSE_END = re.compile(r"[:;：；]\s")


class _Claim(NamedTuple):
    """A clause that puts some records in one state."""

    clause: str
    state: str | None
    names: list[str]


def misread_states(run: Trajectory) -> Iterator[Finding]:
    known: dict[str, str] = {}
    unread: list[Step] = []
    for step in history(run):
        if step.type == "tool":
            unread.append(step)
        elif step.type == "llm" and step.step_id > 0 and (known or unread) and (claims := list(_claims(step))):
            # Parsing the results is the costly part, so it waits for a claim to check.
            for result in unread:
                _learn(result, known)
            unread.clear()
            yield from _contradicted(step, claims, known)


def _claims(step: Step) -> Iterator[_Claim]:
    if not (has_digit(step.output) and _speaks_of_a_state(step.output)):
        return
    for sentence in sentences(step):
        for clause in _CLAUSE_END.split(sentence):
            if names := list(filter(has_digit, _TOKEN.findall(clause))):
                said = {_STATES.get(word.lower()) for word in _STATE.findall(clause)}
                if len(said) == 1 and not (NEGATED.search(clause) or HYPOTHETICAL.search(clause)):
                    yield _Claim(clause, said.pop(), names)


def _speaks_of_a_state(text: str) -> bool:
    lowered = text.lower()
    return any(word in lowered for word in _STATES)


def _learn(result: Step, known: dict[str, str]) -> None:
    if result.output_lost:
        known.clear()
    elif result.effect == "write":
        known.pop((subject_of(result) or "").lstrip("#"), None)
    if '"status"' in result.output or '"state"' in result.output:
        for record in records(result.output):
            if name := _name_of(record):
                known[name] = str(record.get("status", record.get("state"))).lower()


def _name_of(record: dict[str, Any]) -> str:
    """Its first identifier, which always holds a digit."""
    return next(filter(is_identifier, record.values()), "").lstrip("#")


def _contradicted(step: Step, claims: list[_Claim], known: dict[str, str]) -> Iterator[Finding]:
    for clause, said, names in claims:
        for name in names:
            state = known.get(name, "")
            if state in _STATES and state not in clause.lower() and not _fits(_STATES[state], said):
                explanation = f"It calls {name} {said}, but the latest result has it {state}."
                yield Finding(step, Weight.FAULT, "misread_state", "misread_output", explanation, opening(clause))
                return


def _fits(state: str, said: str | None) -> bool:
    """What has been delivered was also shipped."""
    return said == state or (said, state) in (("shipped", "delivered"), ("delayed", "shipped"))
