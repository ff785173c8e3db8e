"""Predictions scored against labels, with bootstrap intervals."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from otel_trajeval.bench.labelled import Truth
from otel_trajeval.bench.prediction import Prediction
from otel_trajeval.reports.statistics import proportion

GROUP_GAP = 7
RESAMPLES = 1000
METRICS = {
    "detected": "Detected",
    "false_alarms": "False alarms",
    "align_1": "Align@1",
    "align_3": "Align@3",
    "precision_1": "Precision@1",
    "root_0": "Root exact",
    "root_1": "Root@1",
    "root_3": "Root@3",
    "category": "Category",
}


@dataclass(frozen=True, slots=True)
class Rate:
    """A share from 0 to 1, with its 95% interval."""

    value: float
    low: float
    high: float
    hits: int
    total: int


def score(pairs: Sequence[tuple[Truth, Prediction]]) -> dict[str, Rate | None]:
    """None where no run bears on the metric."""
    counts: dict[str, list[tuple[int, int]]] = {name: [] for name in METRICS}
    for truth, prediction in pairs:
        for name, hits, total in _counts(truth, prediction):
            if total:
                counts[name].append((hits, total))
    return {name: _rate(runs) if runs else None for name, runs in counts.items()}


def groups(steps: Sequence[int]) -> list[list[int]]:
    """Labelled steps at most GROUP_GAP apart are one failure."""
    found: list[list[int]] = []
    for step in sorted(steps):
        if found and step - found[-1][-1] <= GROUP_GAP:
            found[-1].append(step)
        else:
            found.append([step])
    return found


def _counts(truth: Truth, prediction: Prediction) -> Iterator[tuple[str, int, int]]:
    named = [blame.position for blame in prediction.blames]
    yield "detected" if truth.failed else "false_alarms", bool(named), 1
    if named and truth.steps:
        failures = groups(truth.steps)
        for k in (1, 3):
            yield f"align_{k}", sum(_near(group, named, k) for group in failures), len(failures)
        yield "precision_1", sum(_near([position], truth.steps, 1) for position in named), len(named)
    if truth.root is not None:
        for k in (0, 1, 3):
            yield f"root_{k}", _near([truth.root], named[:1], k), 1
    if truth.category:
        yield "category", bool(named) and prediction.blames[0].category == truth.category, 1


def _near(these: Sequence[int], those: Sequence[int], k: int) -> bool:
    return any(abs(this - that) <= k for this in these for that in those)


def _rate(runs: Sequence[tuple[int, int]]) -> Rate:
    """Whole runs are resampled, since the steps of one run are not independent. The seed is fixed."""
    hits, total = map(sum, zip(*runs, strict=True))
    generator = random.Random(0)
    resampled = (map(sum, zip(*generator.choices(runs, k=len(runs)), strict=True)) for _ in range(RESAMPLES))
    shares = sorted(part / whole for part, whole in resampled)
    low, high = shares[RESAMPLES // 40], shares[-1 - RESAMPLES // 40]
    # Where every run agrees, resampling would claim certainty.
    if low == high and (wilson := proportion([(part / whole, 1.0) for part, whole in runs])):
        low, high = wilson.low, wilson.high
    return Rate(hits / total, low, high, hits, total)
