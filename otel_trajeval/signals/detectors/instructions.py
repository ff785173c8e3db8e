"""Instructions from one agent to another that the reply did not carry out."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals.detectors.finding import Finding, Weight, fault_if, opening
from otel_trajeval.signals.detectors.loops import REPEATS
from otel_trajeval.signals.detectors.novelty import Novelty
from otel_trajeval.text.similarity import jaccard, words

SAME_INSTRUCTION = 0.4
VERBATIM = 0.7
LITTLE_NEW = 0.2
_PARTICULAR = re.compile(r"(?<=[^.] )[A-Z]\w+|\d+")
_HEAD = 2000


@dataclass
class _Order:
    step: Step
    terms: frozenset[str]
    reply: Step | None = None
    repeated: bool = False


def unheeded_instructions(run: Trajectory) -> Iterator[Finding]:
    """Three clues, none enough alone: the reply opens on something else, it holds little that is new, and the
    instruction is given again. The first with another is a doubt. All three are a fault, and so is a second
    doubt in a row."""
    novelty = Novelty()
    for orders in _orders(run).values():
        astray = False
        for order in orders:
            if (reply := order.reply) is None:
                continue
            stale = novelty.of(reply) < LITTLE_NEW
            elsewhere = order.terms.isdisjoint(_terms(opening(reply.output)))
            was_astray, astray = astray, elsewhere and (stale or order.repeated)
            if astray:
                yield _finding(order, reply, fault_if((stale and order.repeated) or was_astray))


def repeated_instructions(run: Trajectory) -> Iterator[Finding]:
    """One instruction given time after time, with the same names and numbers in it, is a loop between agents."""
    for orders in _orders(run).values():
        streak: list[_Order] = []
        for order in orders:
            if streak and not _is_verbatim(streak[-1], order):
                streak = []
            streak.append(order)
            if len(streak) == REPEATS and (reply := streak[1].reply):
                explanation = f"{order.step.recipient} was given the same instruction {REPEATS} times running."
                quote = opening(reply.output)
                yield Finding(reply, Weight.FAULT, "repeated_instruction", "plan_adherence", explanation, quote)


def _is_verbatim(one: _Order, other: _Order) -> bool:
    particulars = (set(_PARTICULAR.findall(order.step.output[:_HEAD])) for order in (one, other))
    return jaccard(one.terms, other.terms) >= VERBATIM and next(particulars) == next(particulars)


def _orders(run: Trajectory) -> dict[str, list[_Order]]:
    """Each agent's instructions, with its last words on each."""
    orders: dict[str, list[_Order]] = defaultdict(list)
    for step in run.steps:
        if step.recipient and step.type == "llm" and not step.output_lost and (terms := _terms(step.output[:_HEAD])):
            earlier = orders[step.recipient]
            if earlier:
                earlier[-1].repeated = jaccard(terms, earlier[-1].terms) >= SAME_INSTRUCTION
            earlier.append(_Order(step, terms))
        elif step.type in ("llm", "agent") and step.output and (own := orders.get(step.agent or step.name)):
            own[-1].reply = None if step.output_lost else step
    return orders


def _terms(text: str) -> frozenset[str]:
    return frozenset(word for word in words(text) if len(word) > 3 or word.isdigit() or not word.isascii())


def _finding(order: _Order, reply: Step, weight: Weight) -> Finding:
    proof = "it had to be asked again" if order.repeated else "it brought little that was new"
    explanation = f"{order.step.recipient} did not do what step {order.step.step_id} asked, and {proof}."
    return Finding(reply, weight, "unheeded_instruction", "plan_adherence", explanation, opening(reply.output))
