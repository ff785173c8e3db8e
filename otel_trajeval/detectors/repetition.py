"""Detects work that makes no progress: the same call, message or instruction again and again, or results with no news.

Repeating is a fault only if the run never got out of it. Otherwise it is waste, which may explain a later fault.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise

from otel_trajeval.detectors.base import (
    Finding,
    Turn,
    Weight,
    fault_if,
    opening,
    parsed,
    quote_of,
    succeeded,
    turns,
)
from otel_trajeval.model import Step, Trajectory
from otel_trajeval.signals import shows_media
from otel_trajeval.util.json import canonical
from otel_trajeval.util.text import jaccard, normalise, words

REPEATS = 3
LAST_CALLS = 10
WASTED_CALLS = 5
"""An agent that answers was still in a loop if so many of its `LAST_CALLS` only repeated earlier ones."""
NEW_SHARE = 0.1
SAME_WORDS = 0.7
_HEAD = 20_000
_SHORT_RESULT = 500

# These tools are meant to be called again and again, and these results ask for it.
_REPEATABLE = re.compile(r"sleep|wait|poll|scroll|click|press|key(?!word)|screenshot|think")
_WAITING = re.compile(r"(?i)(?:runn|pend|process|wait|creat|start)ing|queued|in.progress|not ready|进行中|处理中")
_ASKS_TO_WATCH = re.compile(r"(?i)(?:\A|[.,] |(?:please|and|you|then) )(?:watch|monitor|poll|wait|keep checking) ")
_ASKS_FOR_SEVERAL = re.compile(r"(?i)\b(?:twice|\w+ times|(?:two|three|four|five|[2-5]) (?:\w+ ){0,2}\w+s)\b")
_ADDS_UP = re.compile(r"refund|charge|pay|transfer|order|book|reserve|send|create|issue|退款|支付|转账|发送")
_SEEKS = re.compile(r"search|retriev|browse|搜索|检索")
_PARTICULAR = re.compile(r"(?<=[^.] )[A-Z]\w+|\d+")

Request = tuple[str | None, str, str]


def loops(run: Trajectory) -> Iterator[Finding]:
    """Find the call that each turn repeats most with the same result."""
    for turn in turns(run):
        calls = [call for call in turn.calls if not (call.paused or _REPEATABLE.search(call.name.lower()))]
        # Comparing arguments means parsing them, which is needless unless results recur.
        if len(calls) - len(set(map(_result, calls))) >= REPEATS - 1:
            yield from _loop(run, turn, calls)


def _loop(run: Trajectory, turn: Turn, calls: list[Step]) -> Iterator[Finding]:
    repeats = _repeats(calls)
    if not repeats:
        return
    [(most, again)] = Counter(repeats.values()).most_common(1)
    if again + 1 < REPEATS:
        return
    step = next(call for call in calls if repeats.get(call.step_id) == most)
    last = [call.step_id in repeats for call in calls[-LAST_CALLS:]]
    if turn.steps[-1].step_id == len(run.steps) and not turn.reply and not run.steps_lost:
        weight = fault_if(all(last[-2:]), Weight.DOUBT)
    elif (len(step.output) < _SHORT_RESULT and _WAITING.search(step.output)) or _ASKS_TO_WATCH.search(turn.request):
        return
    else:
        weight = fault_if(sum(last) >= WASTED_CALLS) if any(last[-2:]) else Weight.DOUBT
    explanation = f"{step.name} was called {again + 1} times with the same arguments and the same result."
    quote = opening(step.input or step.output)
    yield Finding(step, weight, "loop", "plan_adherence", explanation, quote, "repeated_call", may_be_cause=True)


def _repeats(calls: list[Step]) -> dict[int, Request]:
    """Return the calls that brought nothing new, by step id.

    A check after a new write is no repeat, and neither is polling that ends in a new result, however long it waited.
    """
    seen: set[tuple[Request, str]] = set()
    repeats: dict[Request, list[int]] = {}
    for call in calls:
        request = _request(call)
        exchange = (request, _result(call))
        if exchange in seen and not (call.input_lost or call.output_lost or shows_media(call.output)):
            repeats.setdefault(request, []).append(call.step_id)
            continue
        repeats.pop(request, None)
        if call.effect == "write" and succeeded(call):
            seen.clear()
        seen.add(exchange)
    return {step_id: request for request, step_ids in repeats.items() for step_id in step_ids}


def _request(step: Step) -> Request:
    value = parsed(step.input)
    try:
        return step.agent, step.name, step.input if value is None else canonical(value)
    except RecursionError:
        return step.agent, step.name, step.input


def _result(step: Step) -> str:
    """Return a result for comparing. An error's request id or time is left out, since it changes with every try."""
    return normalise(step.output) if step.status == "error" and len(step.output) < _SHORT_RESULT else step.output


def repeated_writes(run: Trajectory) -> Iterator[Finding]:
    """Find a write that was made twice running.

    It is a fault where effects add up, as refunds do, and two different results show that both took effect.
    """
    for turn in turns(run):
        for first, step in pairwise(call for call in turn.calls if call.effect == "write" and succeeded(call)):
            # Equal calls in one reply were meant, as when two of a thing are ordered.
            apart = step.requested_by is None or step.requested_by != first.requested_by
            if apart and step.input and not step.input_lost and _request(step) == _request(first):
                twice = step.output != first.output and first.status == step.status == "ok"
                adds_up = _ADDS_UP.search(step.name.lower()) and "idempot" not in step.input.lower()
                unasked = fault_if(not _ASKS_FOR_SEVERAL.search(turn.request[:_HEAD]))
                weight = unasked if twice and adds_up and parsed(step.input) else Weight.DOUBT
                explanation = f"{step.name} had already succeeded with the same arguments at step {first.step_id}."
                evidence = opening(step.input)
                yield Finding(step, weight, "repeated_write", "plan_adherence", explanation, evidence, "repeated_call")


def stalls(run: Trajectory) -> Iterator[Finding]:
    """Find searches and sub-agents that bring nothing new. Other tools may rightly give one answer many times."""
    results = [step for step in run.steps if step.type != "llm"]
    if not any(seeks and len(list(row)) >= REPEATS for seeks, row in groupby(results, key=_seeks)):
        return
    seen: dict[str, set[str]] = defaultdict(set)

    def is_stale(step: Step) -> bool:
        if not _seeks(step) or step.output_lost or len(step.output) > _HEAD or shows_media(step.output):
            return False
        said = set(step.output.split())
        new = said - seen[step.name]
        seen[step.name] |= new
        return len(new) < NEW_SHARE * len(said)

    for stale, row in groupby(results, key=is_stale):
        if stale and len(idle := list(row)) >= REPEATS:
            first = idle[0]
            weight = (
                fault_if(first.type == "agent" or not run.final_output) if idle[-1] is results[-1] else Weight.DOUBT
            )
            explanation = f"{first.name} brought nothing new here, nor in the next {len(idle) - 1} tries."
            yield Finding(first, weight, "stall", "plan_adherence", explanation, quote_of(first), may_be_cause=True)


def _seeks(step: Step) -> bool:
    is_search = step.type == "tool" and _SEEKS.search(step.name.lower())
    return bool(step.output and (is_search or step.type in ("agent", "retrieval")))


def echoes(run: Trajectory) -> Iterator[Finding]:
    """Find an agent in a team that says the very same thing time after time, with no call between."""
    said: dict[str | None, list[Step]] = {}
    for step in run.steps:
        if step.type != "llm":
            said.clear()
        elif step.output.strip() and not step.output_lost:
            same = said.setdefault(step.agent, [])
            if same and same[0].output != step.output:
                same.clear()
            same.append(step)
    # Only what still stands at the end of the run was never left.
    for agent, same in said.items():
        if len(same) >= REPEATS:
            explanation = f"{agent or 'The model'} said the same thing {len(same)} times running."
            weight = fault_if(same[-1].step_id > len(run.steps) - 2, Weight.DOUBT)
            yield Finding(same[1], weight, "echo", "plan_adherence", explanation, quote_of(same[1]))


def repeated_instructions(run: Trajectory) -> Iterator[Finding]:
    """Find one instruction that an agent is given time after time, with the same names and numbers in it."""
    orders = [step for step in run.steps if step.recipient and step.type == "llm" and step.output]
    streaks: list[list[Step]] = []
    current: dict[str | None, list[Step]] = {}
    for order in orders:
        if (streak := current.get(order.recipient)) and _is_same_instruction(streak[-1], order):
            streak.append(order)
        else:
            current[order.recipient] = [order]
            streaks.append(current[order.recipient])
    for streak in streaks:
        if len(streak) >= REPEATS:
            step = streak[1]
            # The last try may have worked, so even a streak that ends the run proves nothing.
            weight = Weight.REVIEW if streak[-1] is orders[-1] else Weight.DOUBT
            explanation = f"{step.recipient} was given the same instruction {len(streak)} times running."
            quote = opening(step.output)
            yield Finding(step, weight, "repeated_instruction", "plan_adherence", explanation, quote, may_be_cause=True)


def _is_same_instruction(one: Step, other: Step) -> bool:
    first, second = one.output[:2000], other.output[:2000]
    same_particulars = set(_PARTICULAR.findall(first)) == set(_PARTICULAR.findall(second))
    return same_particulars and jaccard(set(words(first)), set(words(second))) >= SAME_WORDS
