"""How often two samples of one version trip `trajeval compare`, over all its checks together."""

from collections.abc import Iterator

from benchmarks.measure import Row, show
from tests.support.simulation import SUITES, trip_rate

ROUNDS = 2000


def measure() -> Iterator[Row]:
    for name, suite in SUITES.items():
        yield Row(f"False alarms of the gate: {name}", 100 * trip_rate(suite, ROUNDS), 5, "%", "the promise", at_most=1)


if __name__ == "__main__":
    show(measure())
