"""The commands that read verdicts: `trajeval report`, `compare` and `calibrate`."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import GATE_FAILED, Problems, complain, show, write, write_file, write_json
from otel_trajeval.errors import ConfigError, InputError


class ReportFormat(StrEnum):
    text = "text"
    json = "json"
    csv = "csv"


def report(
    context: Context,
    paths: options.VerdictPaths,
    output: Annotated[
        ReportFormat, Option("--format", metavar="text|json|csv", help="csv has a row for each run.")
    ] = ReportFormat.text,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a self-contained page.")] = None,
    trace_url: options.TraceUrl = None,
    since: options.Since = None,
    until: options.Until = None,
    service: options.Service = None,
    agent: options.Agent = None,
    version: options.Version = None,
    category: options.Category = None,
    judged_by: options.JudgedBy = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Rank what keeps going wrong across many runs."""
    from otel_trajeval.reports import for_terminal, runs_as_csv, summarise, summary_sections

    settings = options.settings_from(context.params)
    wanted = options.filter_from(context.params)
    problems = Problems()
    snapshot = options.load_snapshot(paths, settings, problems)
    issues = snapshot.issues(wanted)
    if not issues.runs:
        problems.exit_if_any()
        complain("no verdict was found. Check the paths and the filters.")
    if html:
        from otel_trajeval.settings import doubt_about
        from otel_trajeval.ui import export_page

        write_file(html, export_page(snapshot, wanted, settings))
        if doubt := doubt_about(settings.trace_url):
            complain(doubt)
        if settings.trace_url and not any(run.verdict.trace_id for run in issues.runs):
            complain("no run has a trace id, so the page has no links to --trace-url.")
    if output is ReportFormat.csv:
        write(runs_as_csv(issues))
    elif output is ReportFormat.json:
        write_json(summarise(issues))
    else:
        show(for_terminal(summary_sections(summarise(issues))))
    problems.exit_if_any()


def compare(
    context: Context,
    base: Annotated[
        Path, Argument(metavar="BASE", help="A store, a file of JSON verdict lines, or a folder of either.")
    ],
    candidate: Annotated[Path, Argument(metavar="CANDIDATE", help="The same, for the version under test.")],
    output: options.Format = options.TextOrJson.text,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Also write a comment for a pull request.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    max_unevaluated: Annotated[
        float, Option(metavar="SHARE", min=0, max=1, help="The gate fails if the judge missed more of either side.")
    ] = 0.1,
    base_version: Annotated[str | None, Option(metavar="NAME", help="Only this version's runs in BASE.")] = None,
    candidate_version: Annotated[str | None, Option(metavar="NAME", help="The same, in CANDIDATE.")] = None,
    since: options.Since = None,
    until: options.Until = None,
    service: options.Service = None,
    agent: options.Agent = None,
    judged_by: options.JudgedBy = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Compare two versions, and exit 1 if the candidate is worse."""
    from otel_trajeval.reports import as_junit, as_markdown, comparison, comparison_sections, for_terminal, select

    wanted = options.filter_from(context.params)
    settings, problems = options.settings_from(context.params), Problems()
    snapshots = {path: options.load_snapshot([path], settings, problems) for path in dict.fromkeys((base, candidate))}
    sides = []
    for path, version in ((base, base_version), (candidate, candidate_version)):
        sides.append(select(snapshots[path].entries, replace(wanted, version=version), snapshots[path].labels))
        if not sides[-1]:
            problems.exit_if_any()
            raise InputError(f"{path}: no verdict to compare. Check the path and the filters.")
    decisions = snapshots[base].decisions | snapshots[candidate].decisions
    result = comparison.compare(*sides, max_unevaluated=max_unevaluated, all_read=not problems.any, decisions=decisions)
    if markdown:
        write_file(markdown, as_markdown(comparison_sections(result)))
    if junit:
        write_file(junit, as_junit(result))
    if output is options.TextOrJson.json:
        write_json(result)
    else:
        show(for_terminal(comparison_sections(result)))
    problems.exit_if_any()
    if not result.passed:
        raise Exit(GATE_FAILED)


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
