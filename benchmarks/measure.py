"""What every benchmark shares: a CPU clock, and a row of the table."""

import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

HEADER = "| Work | Ours | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |"


@dataclass(frozen=True)
class Row:
    work: str
    ours: float
    baseline: float
    unit: str
    against: str
    """What the baseline is."""
    at_most: float | None = None
    """The target for ours ÷ baseline, as is `at_least`."""
    at_least: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.baseline

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"≤ {self.at_most:g}×, {'met' if self.ratio <= self.at_most else 'missed'}"
        if self.at_least is not None:
            return f"≥ {self.at_least:g}×, {'met' if self.ratio >= self.at_least else 'missed'}"
        return "none"

    def __str__(self) -> str:
        ours, baseline = f"{_figure(self.ours)} {self.unit}", f"{self.against}: {_figure(self.baseline)} {self.unit}"
        return f"| {self.work} | {ours} | {baseline} | {_figure(self.ratio)}× | {self.target} |"


@dataclass(frozen=True)
class Absent:
    """A row that cannot be measured on this machine."""

    work: str
    why: str

    def __str__(self) -> str:
        return f"| {self.work} | not measured: {self.why} | | | |"


def cpu_seconds(*works: Callable[[], object], rounds: int = 5) -> list[float]:
    """The median CPU time of each work. They take turns, so that drift in the machine touches all alike."""
    samples: list[list[float]] = [[] for _ in works]
    for _ in range(rounds):
        for work, times in zip(works, samples, strict=True):
            gc.collect()
            started = time.process_time()
            work()
            times.append(time.process_time() - started)
    return [statistics.median(times) for times in samples]


def middle_round(rounds: Iterable[Sequence[float]]) -> Sequence[float]:
    """Of rounds that each begin with ours and end with its baseline, the one with the median ratio."""
    ordered = sorted(rounds, key=lambda figures: figures[0] / figures[-1])
    return ordered[len(ordered) // 2]


def peak_megabytes(work: Callable[[], object]) -> float:
    """The most that the work holds at once, of what Python allocates."""
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def show(rows: Iterable[Row | Absent]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print(HEADER, flush=True)
    for row in rows:
        print(row, flush=True)


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
