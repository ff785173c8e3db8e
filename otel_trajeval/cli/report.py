"""`trajeval report`: what keeps going wrong across many runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import Problems, complain, show, write, write_file, write_json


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
