"""The stored trajectories of an issue's runs."""

from collections.abc import Iterable, Iterator

from otel_trajeval.model import Trajectory
from otel_trajeval.settings import Settings
from otel_trajeval.store import WeightedVerdict, with_trajectories


def with_evidence(runs: Iterable[WeightedVerdict], settings: Settings) -> Iterator[tuple[WeightedVerdict, Trajectory]]:
    """Yield each run with its redacted trajectory, one at a time. A run that was deleted meanwhile is left out."""
    by_key = {run.entry.key: run for run in runs}
    for entry, trajectory in with_trajectories([run.entry for run in by_key.values()], settings):
        if trajectory:
            yield by_key[entry.key], trajectory
