"""A team's own runs, joined to its labels."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from otel_trajeval.bench.labelled import DataSet, LabelledRun, Truth
from otel_trajeval.model import Trajectory
from otel_trajeval.store.labels import Label


def own_data_set(name: str, pairs: Iterable[tuple[Trajectory, Label]], warn: Callable[[str], None]) -> DataSet:
    runs = []
    for trajectory, label in pairs:
        if (last := max(label.step_ids, default=0)) > len(trajectory.steps):
            warn(f"{name}: run {trajectory.id} has no step {last}, so it is left out. Number steps as `inspect` does.")
            continue
        root = next(iter(label.step_ids), None)
        runs.append(LabelledRun(trajectory, Truth(label.failed, label.step_ids, root, label.category, label.note)))
    return DataSet(name, tuple(runs))


def joined(
    trajectories: Iterable[Trajectory], labels: Sequence[Label], warn: Callable[[str], None]
) -> list[tuple[Trajectory, Label]]:
    """By id. An id that several runs or labels share joins nothing, since a guess would corrupt the figures."""
    label_counts = Counter(label.trajectory_id for label in labels)
    runs = [trajectory for trajectory in trajectories if trajectory.id in label_counts]
    run_counts = Counter(run.id for run in runs)
    if absent := [name for name in label_counts if name not in run_counts]:
        warn(f"{len(absent)} labelled runs are not among the inputs and are left out, such as {absent[0]}.")
    shared = [name for name, count in run_counts.items() if count > 1 or label_counts[name] > 1]
    if shared:
        warn(f"{len(shared)} ids belong to several runs or labels and are left out, such as {shared[0]}.")
    by_id = {label.trajectory_id: label for label in labels}
    return [(run, by_id[run.id]) for run in runs if run_counts[run.id] == label_counts[run.id] == 1]
