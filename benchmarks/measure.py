"""What every benchmark shares: a CPU clock, and a row of the table."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass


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


def show(rows: Iterable[Row]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print("| Work | Ours | Baseline | Ratio | Target |\n| --- | --- | --- | --- | --- |")
    for row in rows:
        ours, baseline = f"{_figure(row.ours)} {row.unit}", f"{row.against}: {_figure(row.baseline)} {row.unit}"
        print(f"| {row.work} | {ours} | {baseline} | {_figure(row.ratio)}× | {row.target} |", flush=True)


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
