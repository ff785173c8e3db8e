"""What a run used, and what it wasted."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from otel_trajeval.model import Efficiency, Record, Trajectory
from otel_trajeval.model.events import STATE, field_of
from otel_trajeval.policy.calls import Call
from otel_trajeval.policy.document import Budget
from otel_trajeval.policy.timeline import CallEdge, Moment
from otel_trajeval.prices import cost_of
from otel_trajeval.settings.evaluation import Price

_Signature = tuple[str, str, str]
"""A tool, its arguments and its result."""


def measure(
    run: Trajectory, calls: Sequence[Call], moments: Sequence[Moment], prices: Mapping[str, Price]
) -> Efficiency:
    signatures = _signatures(calls)
    return Efficiency(
        tool_calls=len(calls),
        retries=sum(step.retry_of is not None for step in run.steps),
        distinct_tools=len({call.tool for call in calls}),
        model_turns=sum(step.type == "llm" for step in run.steps),
        input_tokens=run.usage.input_tokens,
        output_tokens=run.usage.output_tokens,
        latency_seconds=None if run.start_ns is None or run.end_ns is None else (run.end_ns - run.start_ns) / 1e9,
        cost_usd=_cost(run, prices),
        repeated_requests=tuple(_repeats(signatures)),
        cycles=tuple(sorted({*_call_cycles(signatures), *_state_cycles(moments)})),
    )


def spending(efficiency: Efficiency, budget: Budget) -> Iterator[tuple[str, float | None, float]]:
    """Each budgeted measure with its amount, None where the trace cannot tell, and its limit."""
    for name, limit in budget:
        if limit is None:
            continue
        if name == "tokens":
            yield name, efficiency.input_tokens + efficiency.output_tokens or None, limit
        else:
            yield name, getattr(efficiency, name), limit


def _cost(run: Trajectory, prices: Mapping[str, Price]) -> float | None:
    total = None
    # Priced call by call, since some rates depend on the size of the prompt.
    for step in run.steps:
        if step.type == "llm" and (step.usage or step.status != "error"):
            cost = cost_of(step.name, step.usage, prices) if step.usage else None
            if cost is None:
                return None
            total = (total or 0.0) + cost
    return total


def _legible(call: Call) -> bool:
    return not (call.step.input_lost or call.step.output_lost or call.step.paused)


def _signatures(calls: Sequence[Call]) -> dict[Call, _Signature]:
    """A result that never recurs sets its call apart already, which saves digesting the arguments."""
    results = Counter(call.step.output for call in calls)
    return {call: (call.tool, call.digest if results[call.step.output] > 1 else "", call.step.output) for call in calls}


def _repeats(signatures: Mapping[Call, _Signature]) -> Iterator[int]:
    """The same request with the same answer. Polling a job that advances, or reading again after a write, is none."""
    seen: set[_Signature] = set()
    for call, signature in signatures.items():
        if signature in seen:
            yield call.step.step_id
            continue
        if call.step.effect == "write" and call.step.status != "error":
            seen = set()
        if _legible(call):
            seen.add(signature)


def _call_cycles(signatures: Mapping[Call, _Signature]) -> Iterator[int]:
    """Going from one call to another for a second time, with the same answers to both."""
    moves = set()
    for before, call in pairwise(filter(_legible, signatures)):
        move = (signatures[before], signatures[call])
        if move in moves and move[0] != move[1]:
            yield call.step.step_id
        moves.add(move)


def _state_cycles(moments: Sequence[Moment]) -> Iterator[int]:
    """Writes that brought back a state which the run had left."""
    states: set[str] = set()
    current, writer = None, 0
    for moment in moments:
        if isinstance(moment, CallEdge) and moment.call.step.effect == "write":
            writer = moment.call.step.step_id
        elif isinstance(moment, Record) and moment.name == STATE:
            state = field_of(moment, "value")
            if state != current and state in states and writer > 0:
                yield writer
            states.add(current := state)
