"""`trajeval label`: a person's labels for stored runs, typed in or read from CSV."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import Problems, complain, console, show, write, write_file
from otel_trajeval.errors import InputError
from otel_trajeval.util.text import counted, printable

if TYPE_CHECKING:
    from otel_trajeval.model import Trajectory, Verdict
    from otel_trajeval.reports import WeightedVerdict
    from otel_trajeval.settings import Settings
    from otel_trajeval.store import Label

T = TypeVar("T")


def label(
    context: Context,
    stores: Annotated[list[Path], Argument(metavar="STORE", help="The stores, which also keep the labels.")],
    every: Annotated[bool, Option("--all", help="Every run, and not only those marked for review.")] = False,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Write the labels as CSV, with a blank row for each run to review.")
    ] = None,
    import_from: Annotated[Path | None, Option("--import", metavar="FILE", help="Read labels from CSV.")] = None,
    since: options.Since = None,
    until: options.Until = None,
    service: options.Service = None,
    agent: options.Agent = None,
    version: options.Version = None,
    category: options.Category = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Label the runs marked for review, here or in a spreadsheet."""
    from otel_trajeval.reports import Filter, export_labels, import_labels, stored_labels

    settings = options.settings_from(context.params)
    wanted = options.filter_from(context.params)
    problems = Problems()
    runs = options.load_verdicts(stores, wanted, settings, problems)
    problems.exit_if_any()
    if lines := next((run.entry.source for run in runs if run.entry.row is None), None):
        raise InputError(f"{lines}: labels are kept in a store. Make one with `trajeval diagnose --store DIR`.")
    if import_from:
        every_run = runs if wanted == Filter() else options.load_verdicts(stores, Filter(), settings, problems)
        rows = import_labels(import_from, runs, stored_labels(runs, stores, settings), settings, every_run=every_run)
        console().print(f"Imported {counted(rows.saved, 'label')}.")
        if rows.outdated:
            console().print(f"Kept {counted(rows.outdated, 'label')} given since the export, for unedited rows.")
        if rows.filtered:
            console().print(f"Skipped {counted(rows.filtered, 'row')} that the filter leaves out.")
    labels = stored_labels(runs, stores, settings)
    listed = [run for run in runs if every or run.verdict.review_reasons or run.entry.key in labels]
    if export:
        write_file(export, export_labels(listed, labels, settings))
        console().print(f"Exported {counted(len(listed), 'run')}.{'' if listed else ' Add --all for every run.'}")
    elif not import_from:
        waiting = [run for run in listed if run.entry.key not in labels]
        done = _ask_for_labels(waiting, settings)
        hint = "" if every or waiting else " Add --all for the runs that are not marked for review."
        console().print(f"Labelled {counted(done, 'run')}, and {len(waiting) - done:,} left.{hint}")


def _ask_for_labels(runs: Sequence["WeightedVerdict"], settings: "Settings") -> int:
    """Ask for each run's label, and return how many were given. Each is saved at once, so stopping loses nothing."""
    from otel_trajeval.reports import render_timeline
    from otel_trajeval.store import save_labels, with_trajectories

    done = 0
    try:
        for number, (entry, trajectory) in enumerate(with_trajectories([run.entry for run in runs], settings), 1):
            if trajectory is None:
                continue
            console().rule(f"{number} of {len(runs)}")
            show(render_timeline(trajectory, entry.verdict))
            if given := _ask_for_label(trajectory, entry.verdict):
                save_labels(entry.source, [given], settings)
                done += 1
    except (EOFError, KeyboardInterrupt):
        console().print()
    return done


def _ask_for_label(trajectory: "Trajectory", verdict: "Verdict") -> "Label | None":
    from otel_trajeval.reports import as_label, checked_steps
    from otel_trajeval.store import Label, parse_category, parse_steps

    judged = as_label(verdict)
    choices = [*["agree"] * bool(judged), "pass", "fail", "skip", "quit"]
    choice = _choose(choices, trajectory)
    if choice == "quit":
        raise EOFError
    if choice == "skip":
        return None
    given = Label(verdict.trajectory_id, choice == "fail", run=verdict.fingerprints.get("run"))
    if choice == "agree" and judged:
        given = judged
    elif choice == "fail":
        steps = _ask("Steps at fault, root cause first", lambda text: checked_steps(parse_steps(text), trajectory))
        given = replace(given, step_ids=steps, category=_ask("Category (? lists them)", parse_category))
    return replace(given, note=_ask("Note", str))


def _choose(choices: Sequence[str], trajectory: "Trajectory") -> str:
    """Ask for one of the choices. A step's number shows it whole, since its one line is too little to judge it by."""
    question = ", ".join(f"[{word[0]}]{word[1:]}" for word in choices) + ", or a step's number to read it"
    steps = {str(step.step_id): step for step in trajectory.steps}
    while True:
        answer = _ask(question, str.lower)
        if step := steps.get(answer):
            for part, text in (("Input", step.input), ("Output", step.output), ("Error", step.error)):
                if text:
                    write(f"{part} of step {answer}:\n{printable(text)}\n")
        elif chosen := [choice for choice in choices if answer and choice.startswith(answer)]:
            return chosen[0]
        else:
            complain(f"type one of: {', '.join(choices)}, or a step from 1 to {len(steps)}.")


def _ask(question: str, parse: Callable[[str], T]) -> T:
    while True:
        try:
            return parse(input(f"{question}: ").strip())
        except ValueError as error:
            complain(str(error))
