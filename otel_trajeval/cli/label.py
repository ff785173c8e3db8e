"""trajeval label"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Argument, Option

from otel_trajeval.cli import options, verdict_inputs
from otel_trajeval.cli.output_files import write_file
from otel_trajeval.cli.terminal import complain, console, show, write
from otel_trajeval.cli.verdict_inputs import Loader, filter_from
from otel_trajeval.errors import InputError
from otel_trajeval.text.safe import printable

if TYPE_CHECKING:
    from otel_trajeval.model import Trajectory, Verdict
    from otel_trajeval.reports.selection import Run
    from otel_trajeval.settings import Settings
    from otel_trajeval.store.labels import Label

T = TypeVar("T")


def label(
    stores: Annotated[list[Path], Argument(metavar="STORE", help="The stores, which also keep the labels.")],
    every: Annotated[bool, Option("--all", help="Every run, and not only those marked for review.")] = False,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Write the labels as CSV, with a blank row for each run to review.")
    ] = None,
    import_from: Annotated[Path | None, Option("--import", metavar="FILE", help="Read labels from CSV.")] = None,
    since: verdict_inputs.Since = None,
    until: verdict_inputs.Until = None,
    service: verdict_inputs.Service = None,
    agent: verdict_inputs.Agent = None,
    version: verdict_inputs.Version = None,
    category: verdict_inputs.Category = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Label the runs marked for review, here or in a spreadsheet."""
    from otel_trajeval.reports.labelling import export_labels, import_labels, stored_labels
    from otel_trajeval.reports.wording import counted

    settings = options.settings_from(config, assignments)
    wanted = filter_from(since, until, service=service, agent=agent, version=version, category=category)
    loader = Loader(settings)
    runs = loader.runs(stores, wanted)
    loader.exit_if_bad_input()
    if lines := next((run.entry.source for run in runs if run.entry.row is None), None):
        raise InputError(f"{lines}: labels are kept in a store. Make one with `trajeval diagnose --store DIR`.")
    if import_from:
        console().print(f"Imported {counted(import_labels(import_from, runs, settings), 'label')}.")
    labels = stored_labels(runs, stores, settings)
    listed = [run for run in runs if every or run.verdict.review_reasons or run.entry.key in labels]
    if export:
        write_file(export, export_labels(listed, labels, settings))
        console().print(f"Exported {counted(len(listed), 'run')}.{'' if listed else ' Add --all for every run.'}")
    elif not import_from:
        waiting = [run for run in listed if run.entry.key not in labels]
        done = _walk(waiting, settings)
        hint = "" if every or waiting else " Add --all for the runs that are not marked for review."
        console().print(f"Labelled {counted(done, 'run')}, and {len(waiting) - done:,} left.{hint}")


def _walk(runs: Sequence["Run"], settings: "Settings") -> int:
    """Each label is saved as it is given, so stopping loses nothing."""
    from otel_trajeval.reports.timeline import timeline
    from otel_trajeval.store.labels import save_labels
    from otel_trajeval.store.reading import with_trajectories

    done = 0
    try:
        for number, (entry, trajectory) in enumerate(with_trajectories([run.entry for run in runs], settings), 1):
            if trajectory is None:
                continue
            console().rule(f"{number} of {len(runs)}")
            show(timeline(trajectory, entry.verdict))
            if given := _ask_for_label(trajectory, entry.verdict):
                save_labels(entry.source, [given], settings)
                done += 1
    except (EOFError, KeyboardInterrupt):
        console().print()
    return done


def _ask_for_label(trajectory: "Trajectory", verdict: "Verdict") -> "Label | None":
    from otel_trajeval.reports.calibration import as_label
    from otel_trajeval.reports.labelling import checked_steps
    from otel_trajeval.store.labels import Label, parse_category, parse_steps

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
    """The timeline gives a step one line, which is too little to judge it by, so its number shows it whole."""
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
