"""What the reports count of a run, each as the function that reads a column of the runs.

A table knows a column by its function, so those that take a name are cached. None reads a run's weight, which depends
on the filter.
"""

from collections.abc import Callable, Mapping
from functools import cache
from operator import attrgetter
from sys import intern

from otel_trajeval.model import Efficiency
from otel_trajeval.store import WeightedVerdict
from otel_trajeval.store.selection import is_answered, is_offline, unevaluated_cause

MEASURES: Mapping[str, Callable[[Efficiency], float | None]] = {
    "tool_calls": attrgetter("tool_calls"),
    "retries": attrgetter("retries"),
    "model_turns": attrgetter("model_turns"),
    # No tokens means that none were recorded.
    "tokens": lambda used: used.input_tokens + used.output_tokens or None,
    "latency_seconds": attrgetter("latency_seconds"),
    "cost_usd": attrgetter("cost_usd"),
}


@cache
def measure(name: str) -> Callable[[WeightedVerdict], float | None]:
    return lambda run: MEASURES[name](run.verdict.efficiency)


@cache
def score(dimension: str) -> Callable[[WeightedVerdict], float]:
    return lambda run: run.verdict.scores.get(dimension) or 0.0


@cache
def score_weight(dimension: str) -> Callable[[WeightedVerdict], float]:
    """A score weighs the inverse of its run's chance of being judged. Where there is no score, the weight is 0."""

    def weight(run: WeightedVerdict) -> float:
        verdict = run.verdict
        is_scored = verdict.scores.get(dimension) is not None and is_answered(verdict)
        return 1 / (verdict.judge.sample_rate or 1) if is_scored else 0.0

    return weight


def dimensions(run: WeightedVerdict) -> tuple[str, ...]:
    return tuple(run.verdict.scores)


# Each verdict has its own copy of a name, and names are counted far faster when they are one object.
def judge(run: WeightedVerdict) -> str:
    return intern(run.verdict.judge.name)


def version(run: WeightedVerdict) -> str:
    return intern(run.verdict.version or "")


def offline(run: WeightedVerdict) -> bool:
    return is_offline(run.verdict)


def why_not_evaluated(run: WeightedVerdict) -> str | None:
    return unevaluated_cause(run.verdict) if run.verdict.outcome == "not_evaluated" else None


def failure_category(run: WeightedVerdict) -> str | None:
    return run.category if run.failed else None
