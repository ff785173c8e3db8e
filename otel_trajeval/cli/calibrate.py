"""`trajeval calibrate`: how well a judge agrees with people or with another judge."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import Problems, show, write_json
from otel_trajeval.errors import ConfigError, InputError


def calibrate(
    context: Context,
    paths: options.VerdictPaths,
    labels: Annotated[
        Path | None, Option(metavar="PATH", help="A CSV file or store of labels.  [default: those in the stores]")
    ] = None,
    against: Annotated[
        str | None, Option(metavar="PATH|SPEC", help="Another judge: its verdicts, or its name in the same stores.")
    ] = None,
    judged_by: options.JudgedBy = None,
    output: options.Format = options.TextOrJson.text,
    since: options.Since = None,
    until: options.Until = None,
    service: options.Service = None,
    agent: options.Agent = None,
    version: options.Version = None,
    category: options.Category = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Measure a judge against people's labels or another judge."""
    from otel_trajeval.reports import calibration, calibration_sections, for_terminal, labels_for, stored_labels

    if labels and against:
        raise ConfigError("--labels and --against each name what to measure the judge against. Give one.")
    settings = options.settings_from(context.params)
    wanted = options.filter_from(context.params)
    problems = Problems()
    if against is None:
        runs = options.load_verdicts(paths, wanted, settings, problems)
        reference = (
            labels_for(runs, labels, settings) if labels else list(stored_labels(runs, paths, settings).values())
        )
        cure = "Label some with `trajeval label`, or give --labels or --against."
    else:
        elsewhere = Path(against).exists()
        runs = options.load_verdicts(
            paths, replace(wanted, other_than=None if elsewhere else against), settings, problems
        )
        theirs = replace(wanted, category=None, judge=None if elsewhere else against)
        others = options.load_verdicts([Path(against)] if elsewhere else paths, theirs, settings, problems)
        reference = [label for run in others if (label := calibration.as_label(run.verdict))]
        cure = "Judge the same runs with both, or check the path or name after --against."
    result = calibration.calibrate(runs, reference)
    if not result.runs:
        problems.exit_if_any()
        raise InputError(f"no run has both a verdict and an answer to measure it against. {cure}")
    if output is options.TextOrJson.json:
        write_json(result)
    else:
        show(for_terminal(calibration_sections(result, against or "the labels")))
    problems.exit_if_any()
