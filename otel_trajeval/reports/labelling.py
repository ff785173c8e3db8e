"""Labels on their way between stores and a spreadsheet."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

from otel_trajeval.errors import InputError
from otel_trajeval.model import Trajectory
from otel_trajeval.reports.calibration import RunIndex
from otel_trajeval.reports.selection import Run
from otel_trajeval.settings import Settings
from otel_trajeval.store.labels import COLUMNS, Label, read_labels, save_labels, to_cells
from otel_trajeval.store.reading import Entry, RunKey, sources_at, with_trajectories
from otel_trajeval.store.schema import is_store
from otel_trajeval.store.spreadsheet import to_csv
from otel_trajeval.text.safe import one_line

_CONTEXT = ("task", "judge_outcome", "judge_reason", "review_because")


def stored_labels(runs: Sequence[Run], paths: Iterable[Path], settings: Settings) -> dict[RunKey, Label]:
    """From any of the stores. That of a run's verdict, where new labels go, has the last word."""
    homes = {run.entry.key: run.entry.source for run in runs}
    labels: dict[RunKey, Label] = {}
    for store in filter(is_store, chain.from_iterable(map(sources_at, paths))):
        for label in read_labels(store, settings):
            key = label.trajectory_id, label.run
            if key in homes and (key not in labels or store == homes[key]):
                labels[key] = label
    return labels


def export_labels(runs: Sequence[Run], labels: Mapping[RunKey, Label], settings: Settings) -> str:
    rows = [[*COLUMNS, *_CONTEXT]]
    for entry, trajectory in with_trajectories([run.entry for run in runs], settings):
        verdict = entry.verdict
        context = (
            trajectory.task if trajectory else "",
            verdict.outcome,
            verdict.reason,
            " ".join(verdict.review_reasons),
        )
        rows.append([*to_cells(*entry.key, labels.get(entry.key)), *(one_line(text, 500) for text in context)])
    return to_csv(rows)


def import_labels(path: Path, runs: Sequence[Run], settings: Settings) -> int:
    """Nothing is saved unless every label fits a run. Returns how many were."""
    index = RunIndex(runs)
    entries = {}
    for label in read_labels(path, settings):
        entry = _only_run(path, label, index.find(label))
        entries[entry.key] = entry, replace(label, run=entry.key[1])
    by_store = defaultdict(list)
    for entry, trajectory in with_trajectories([entry for entry, _ in entries.values()], settings):
        label = entries[entry.key][1]
        try:
            if trajectory:
                checked_steps(label.step_ids, trajectory)
        except ValueError as error:
            raise InputError(f"{path}: run {label.trajectory_id}: {error}") from None
        by_store[entry.source].append(label)
    for store, labels in by_store.items():
        save_labels(store, labels, settings)
    return len(entries)


def checked_steps(step_ids: tuple[int, ...], trajectory: Trajectory) -> tuple[int, ...]:
    """Raises ValueError."""
    for step_id in step_ids:
        if trajectory.step(step_id) is None:
            raise ValueError(f"there is no step {step_id}. Choose from 1 to {len(trajectory.steps)}.")
    return step_ids


def _only_run(path: Path, label: Label, matches: Sequence[Run]) -> Entry:
    if len(matches) == 1:
        return matches[0].entry
    problem = f"{len(matches)} runs have" if matches else "no run in the store has"
    raise InputError(
        f"{path}: {problem} the id {label.trajectory_id}, so nothing was imported. "
        "Take the run column from `trajeval label --all --export FILE`, which spreadsheets leave intact."
    )
