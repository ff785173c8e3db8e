"""What ten times the size costs, in time and in memory."""

import gc
from collections.abc import Callable

from benchmarks.measure import Row, cpu_seconds, middle_round, peak_megabytes

Work = Callable[[], object]

TIMES = 10
LIMIT = 12


def time_growth(name: str, small: Work, large: Work, *, rounds: int = 5) -> Row:
    """The small work is done ten times, half before the large and half after, so that drift touches both alike."""

    def half() -> None:
        for _ in range(TIMES // 2):
            small()

    def one_round() -> tuple[float, float]:
        before, ours, after = cpu_seconds(half, large, half, rounds=1)
        return ours, (before + after) / TIMES

    # A full collection, which only the large work may set off, would walk all of the benchmark's own data.
    gc.freeze()
    ours, baseline = middle_round(one_round() for _ in range(rounds))
    gc.unfreeze()
    return Row(name, 1000 * ours, 1000 * baseline, "ms", "a tenth", at_most=LIMIT)


def memory_growth(name: str, small: Work, large: Work) -> Row:
    return Row(name, _peak(large), _peak(small), "MB", "a tenth", at_most=LIMIT)


def _peak(work: Work) -> float:
    # This empties Python's free lists, from which a small work would take much of its memory unseen.
    gc.collect()
    return peak_megabytes(work)
