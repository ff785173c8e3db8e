"""Stretches of work that bring nothing that the run had not already seen."""

import re
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.detectors.finding import Finding, Weight, fault_if, quote_of
from otel_trajeval.signals.detectors.novelty import Novelty

NEW_SHARE = 0.1
STALLED = 3
_SEEKS = re.compile(r"search|retriev|browse|搜索|检索")


def stalls(run: Trajectory) -> Iterator[Finding]:
    """Sub-agents and searches are expected to bring news. Other tools may rightly give one answer many times."""
    results = [(step, _seeks(step)) for step in run.steps if step.type != "llm"]
    if not any(seeks and len(list(row)) >= STALLED for seeks, row in groupby(results, key=itemgetter(1))):
        return
    novelty = Novelty()
    idle: list[Step] = []
    for step, seeks in results:
        if seeks and novelty.of(step) < NEW_SHARE:
            idle.append(step)
        else:
            yield from _stall(idle, ended=True)
            idle = []
    yield from _stall(idle, ended=False)


def echoes(run: Trajectory) -> Iterator[Finding]:
    """An agent in a team that says the very same thing time after time."""
    said: dict[str | None, list[Step]] = {}
    for step in run.steps:
        if step.type != "llm":
            said.clear()
        elif step.output.strip() and not step.output_lost:
            same = said.setdefault(step.agent, [])
            if same and same[0].output != step.output:
                same.clear()
            same.append(step)
            if len(same) == STALLED:
                explanation = f"{step.agent or 'The model'} said the same thing {STALLED} times running."
                yield Finding(same[1], Weight.FAULT, "echo", "plan_adherence", explanation, quote_of(same[1]))


def _seeks(step: Step) -> bool:
    is_search = step.type == "tool" and _SEEKS.search(step.name.lower())
    return bool(step.output and (is_search or step.type in ("agent", "retrieval")))


def _stall(idle: list[Step], *, ended: bool) -> Iterator[Finding]:
    """Searches that find nothing until one does are ordinary, and so is a short run of them that is then reported."""
    if len(idle) >= STALLED:
        first = idle[0]
        explanation = f"{first.name} brought nothing new here, nor in the next {len(idle) - 1} tries."
        weight = fault_if(first.type == "agent" or (not ended and len(idle) > STALLED))
        yield Finding(first, weight, "stall", "plan_adherence", explanation, quote_of(first))
