"""How far a judge agrees with people's labels or another judge, and moving labels to and from a spreadsheet."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from otel_trajeval.errors import InputError
from otel_trajeval.model import Trajectory, Verdict
from otel_trajeval.reports.layout import Section, percent_range
from otel_trajeval.reports.statistics import Estimate, cohens_kappa, proportion
from otel_trajeval.settings import Settings
from otel_trajeval.store import (
    COLUMNS,
    Entry,
    Label,
    RunKey,
    on_revision,
    read_labels,
    save_labels,
    to_cells,
    to_csv,
    with_trajectories,
)
from otel_trajeval.store.labels import EXPORTED_AS, read_tagged_labels, tag_of
from otel_trajeval.store.selection import WeightedVerdict
from otel_trajeval.util.text import counted, one_line

Pair = tuple[Label, Label]
"""The judge's answer, and the reference's."""


@dataclass(frozen=True, slots=True)
class Agreement:
    agreed: int
    out_of: int
    rate: Estimate | None


@dataclass(frozen=True, slots=True)
class Disagreement:
    about: str
    judge: Label
    reference: Label


@dataclass(frozen=True, slots=True)
class Calibration:
    """The result of `trajeval calibrate`. `--format json` prints it as it is."""

    judges: tuple[str, ...]
    runs: int
    """Those that both sides answered for."""
    not_evaluated: int
    unmatched: int
    """Reference answers that name no run, or several."""
    outcome: Agreement
    kappa: float | None
    both_fail: int
    only_judge_fails: int
    only_reference_fails: int
    both_pass: int
    root_step: Agreement
    """Among runs where both blame a step, as are the next two."""
    root_step_within_1: Agreement
    root_step_among_blamed: Agreement
    category: Agreement
    category_kappa: float | None
    disagreements: tuple[Disagreement, ...]


class RunIndex:
    """Finds the runs that a label may speak of."""

    def __init__(self, runs: Iterable[WeightedVerdict]) -> None:
        self._by_id = defaultdict(list)
        for run in runs:
            self._by_id[run.verdict.trajectory_id].append(run)

    def find(self, label: Label) -> list[WeightedVerdict]:
        runs = self._by_id.get(label.trajectory_id, [])
        return [
            run
            for run in runs
            if label.run is None or any(entry.key[1] in (None, label.run) for entry in (run.entry, *run.superseded))
        ]


def as_label(verdict: Verdict) -> Label | None:
    """Turn a verdict into a label. None means that the judge gave no answer, which is not held against it."""
    unanswered = verdict.judge.failed or verdict.judge.status == "not_sampled"
    if verdict.outcome == "not_evaluated" or (unanswered and not verdict.violations):
        return None
    steps = verdict.failure_steps
    return Label(
        verdict.trajectory_id,
        failed=verdict.outcome == "fail",
        step_ids=tuple(step.step_id for step in steps),
        category=steps[0].category if steps else None,
        note=verdict.root_cause or verdict.reason,
        run=verdict.fingerprints.get("run"),
    )


def calibrate(runs: Sequence[WeightedVerdict], reference: Sequence[Label]) -> Calibration:
    index = RunIndex(runs)
    found = [(matches[0], label) for label in reference if len(matches := index.find(label)) == 1]
    matched = {run.entry.key: (run.verdict, label) for run, label in found}.values()
    pairs = [(answer, label) for verdict, label in matched if (answer := as_label(verdict))]
    outcomes = [(judge.failed, other.failed) for judge, other in pairs]
    steps = [(judge.step_ids, other.step_ids[0]) for judge, other in pairs if judge.step_ids and other.step_ids]
    categories = [(judge.category, other.category) for judge, other in pairs if judge.category and other.category]
    return Calibration(
        judges=tuple(sorted({verdict.judge.name for verdict, _ in matched})),
        runs=len(pairs),
        not_evaluated=len(matched) - len(pairs),
        unmatched=len(reference) - len(found),
        outcome=_agreement([judge == other for judge, other in outcomes]),
        kappa=cohens_kappa(outcomes),
        both_fail=outcomes.count((True, True)),
        only_judge_fails=outcomes.count((True, False)),
        only_reference_fails=outcomes.count((False, True)),
        both_pass=outcomes.count((False, False)),
        root_step=_agreement([blamed[0] == root for blamed, root in steps]),
        root_step_within_1=_agreement([abs(blamed[0] - root) <= 1 for blamed, root in steps]),
        root_step_among_blamed=_agreement([root in blamed for blamed, root in steps]),
        category=_agreement([judge == other for judge, other in categories]),
        category_kappa=cohens_kappa(categories),
        disagreements=tuple(sorted(_disagreements(pairs), key=lambda found: found.about != "outcome")),
    )


def _agreement(answers: Sequence[bool]) -> Agreement:
    return Agreement(sum(answers), len(answers), proportion(answers))


def _disagreements(pairs: Iterable[Pair]) -> Iterator[Disagreement]:
    for judge, other in pairs:
        if judge.failed != other.failed:
            yield Disagreement("outcome", judge, other)
        elif judge.step_ids and other.step_ids and judge.step_ids[0] != other.step_ids[0]:
            yield Disagreement("step", judge, other)
        elif judge.category and other.category and judge.category != other.category:
            yield Disagreement("category", judge, other)


_CONTEXT = ("task", "judge_outcome", "judge_reason", "review_because")


def labels_for(runs: Sequence[WeightedVerdict], path: Path, settings: Settings) -> list[Label]:
    """The labels in a CSV file or a store. One that was given on an earlier revision is moved to its run's latest."""
    index = RunIndex(runs)
    return [
        on_revision(label, matches[0], settings) if len(matches := index.find(label)) == 1 else label
        for label in read_labels(path, settings)
    ]


def export_labels(runs: Sequence[WeightedVerdict], labels: Mapping[RunKey, Label], settings: Settings) -> str:
    """Write the runs as CSV, with their labels so far and enough context to label them."""
    rows = [[*COLUMNS, *_CONTEXT, EXPORTED_AS]]
    for entry, trajectory in with_trajectories([run.entry for run in runs], settings):
        verdict, label = entry.verdict, labels.get(entry.key)
        context = (
            trajectory.task if trajectory else "",
            verdict.outcome,
            verdict.reason,
            " ".join(verdict.review_reasons),
        )
        rows.append([*to_cells(*entry.key, label), *(one_line(text, 500) for text in context), tag_of(label)])
    return to_csv(rows)


class Imported(NamedTuple):
    saved: int
    outdated: int
    """Rows that were left as exported, while the run's label has changed since."""
    filtered: int


def import_labels(
    path: Path,
    runs: Sequence[WeightedVerdict],
    labels: Mapping[RunKey, Label],
    settings: Settings,
    *,
    every_run: Sequence[WeightedVerdict] = (),
) -> Imported:
    """Save a file's labels, given the runs' present `labels`. A row for one of `every_run` alone is skipped.

    Raises InputError, and saves none, unless each fits one run and replaces only a label that its author saw.
    """
    index, unfiltered = RunIndex(runs), RunIndex(every_run)
    entries, outdated, filtered = {}, 0, 0
    for given, tag in read_tagged_labels(path, settings).items():
        if not (matches := index.find(given)) and unfiltered.find(given):
            filtered += 1
            continue
        entry = _only_run(path, given, matches)
        label, held = on_revision(given, matches[0], settings), labels.get(entry.key)
        if not (tag and held) or tag_of(held) in (tag, tag_of(label)):
            entries[entry.key] = entry, replace(label, run=entry.key[1])
        elif tag == tag_of(given):
            outdated += 1
        else:
            raise InputError(
                f"{path}: run {label.trajectory_id} has been labelled since this file was exported, so nothing was "
                f"imported. Export again to read that label, or clear the row's {EXPORTED_AS} cell to replace it."
            )
    by_store = defaultdict(list)
    for entry, trajectory in with_trajectories([entry for entry, _ in entries.values()], settings):
        label = entries[entry.key][1]
        try:
            if trajectory:
                checked_steps(label.step_ids, trajectory)
        except ValueError as error:
            raise InputError(f"{path}: run {label.trajectory_id}: {error}") from None
        by_store[entry.source].append(label)
    for store, its_labels in by_store.items():
        save_labels(store, its_labels, settings)
    return Imported(len(entries), outdated, filtered)


def checked_steps(step_ids: tuple[int, ...], trajectory: Trajectory) -> tuple[int, ...]:
    """Return the step ids. Raises ValueError if the run lacks one of them."""
    for step_id in step_ids:
        if trajectory.step(step_id) is None:
            raise ValueError(f"there is no step {step_id}. Choose from 1 to {len(trajectory.steps)}.")
    return step_ids


def _only_run(path: Path, label: Label, matches: Sequence[WeightedVerdict]) -> Entry:
    if len(matches) == 1:
        return matches[0].entry
    problem = f"{len(matches)} runs have" if matches else "no run in the store has"
    raise InputError(
        f"{path}: {problem} the id {label.trajectory_id}, so nothing was imported. "
        "Take the run column from `trajeval label --all --export FILE`, which spreadsheets leave intact."
    )


def calibration_sections(calibration: Calibration, reference: str) -> Iterator[Section]:
    agreements = {
        "Pass or fail": calibration.outcome,
        "Root cause, same step": calibration.root_step,
        "Root cause, within one step": calibration.root_step_within_1,
        "Root cause, among the judge's steps": calibration.root_step_among_blamed,
        "Category": calibration.category,
    }
    yield Section(
        f"{', '.join(calibration.judges)} against {reference}, on {counted(calibration.runs, 'run')}",
        list(_notes(calibration)),
        header=("Agreement on", ">Runs", "Share"),
        rows=[
            (name, f"{found.agreed:,} of {found.out_of:,}", percent_range(found.rate))
            for name, found in agreements.items()
            if found.rate
        ],
    )
    yield Section(
        "Outcomes",
        header=("", ">Reference: fail", ">Reference: pass"),
        rows=[
            ("Judge: fail", f"{calibration.both_fail:,}", f"{calibration.only_judge_fails:,}"),
            ("Judge: pass", f"{calibration.only_reference_fails:,}", f"{calibration.both_pass:,}"),
        ],
    )
    yield Section(
        "Disagreements to read",
        header=("Run", "Judge", "Reference"),
        rows=[
            (found.judge.trajectory_id, _answer(found.judge), _answer(found.reference))
            for found in calibration.disagreements
        ],
        limit=20,
    )


def _notes(calibration: Calibration) -> Iterator[str]:
    yield f"Cohen's kappa on pass or fail: {_kappa(calibration.kappa)}"
    if calibration.category.out_of:
        yield f"Cohen's kappa on the category: {_kappa(calibration.category_kappa)}"
    if calibration.not_evaluated:
        yield f"Left out, as not evaluated or not judged: {counted(calibration.not_evaluated, 'run')}"
    if calibration.unmatched:
        yield f"Left out, as they name no run or several: {calibration.unmatched:,} of the reference's answers"


def _kappa(kappa: float | None) -> str:
    return "undefined, as both sides always gave one answer" if kappa is None else f"{kappa:.2f}"


def _answer(label: Label) -> list[str]:
    step = f" at step {label.step_ids[0]}" if label.step_ids else ""
    category = f", {label.category}" if label.category else ""
    return [f"{'fail' if label.failed else 'pass'}{step}{category}", one_line(label.note, 200)]
