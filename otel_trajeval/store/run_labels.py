"""Finds each chosen run's label, and moves one that was given on an earlier revision to the latest."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from otel_trajeval.settings import Settings
from otel_trajeval.store.labels import Label, read_labels
from otel_trajeval.store.queries import Entry, RunKey, stores_among, with_trajectories
from otel_trajeval.store.selection import WeightedVerdict


def stored_labels(runs: Sequence[WeightedVerdict], paths: Iterable[Path], settings: Settings) -> dict[RunKey, Label]:
    """Read each run's label from the stores. Where several have one, the store that holds its verdict wins."""
    own_store = {key: run.entry.source for run in runs for key in run.revision_keys}
    labels: dict[RunKey, Label] = {}
    for store in stores_among(paths):
        for label in read_labels(store, settings):
            key = label.trajectory_id, label.run
            if key in own_store and (key not in labels or store == own_store[key]):
                labels[key] = label
    latest = {}
    for run in runs:
        if given := [labels[key] for key in run.revision_keys if key in labels]:
            latest[run.entry.key] = on_revision(given[-1], run, settings)
    return latest


def on_revision(label: Label, run: WeightedVerdict, settings: Settings) -> Label:
    """Move a label to its run's latest revision.

    Late spans can renumber steps, so the blamed ones are found again by their spans. The label names no step if its
    root cause is not in this revision.
    """
    labelled = next((entry for entry in run.superseded if entry.key[1] == label.run), None)
    if labelled is None:
        return label
    before, after = (_step_ids(entry, settings) for entry in (labelled, run.entry))
    renumbered = {step_id: after[identity] for identity, step_id in before.items() if identity in after}
    step_ids = tuple(renumbered[step_id] for step_id in label.step_ids if step_id in renumbered)
    return replace(
        label, run=run.entry.key[1], step_ids=step_ids if step_ids and label.step_ids[0] in renumbered else ()
    )


def _step_ids(entry: Entry, settings: Settings) -> dict[object, int]:
    """Each step's id, under a key that does not change when other steps are added."""
    [(_, trajectory)] = with_trajectories([entry], settings)
    seen: Counter[object] = Counter()
    step_ids: dict[object, int] = {}
    for step in trajectory.steps if trajectory else ():
        kind = step.span_id, step.type, step.name
        seen[kind] += 1
        step_ids[kind, seen[kind]] = step.step_id
    return step_ids
