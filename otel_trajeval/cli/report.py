"""trajeval report"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from otel_trajeval.cli import options, verdict_inputs
from otel_trajeval.cli.output_files import write_file
from otel_trajeval.cli.terminal import complain, show, write, write_json
from otel_trajeval.cli.verdict_inputs import Loader, filter_from


class ReportFormat(StrEnum):
    text = "text"
    json = "json"
    csv = "csv"


def report(
    paths: verdict_inputs.Sources,
    output: Annotated[
        ReportFormat, Option("--format", metavar="text|json|csv", help="csv has a row for each run.")
    ] = ReportFormat.text,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a self-contained page.")] = None,
    trace_url: Annotated[
        str | None, Option(metavar="URL", help="Jaeger's address, or any URL with {trace_id}, for the page's links.")
    ] = None,
    since: verdict_inputs.Since = None,
    until: verdict_inputs.Until = None,
    service: verdict_inputs.Service = None,
    agent: verdict_inputs.Agent = None,
    version: verdict_inputs.Version = None,
    category: verdict_inputs.Category = None,
    judge: verdict_inputs.JudgedBy = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Rank what keeps going wrong across many runs."""
    from otel_trajeval.reports.patterns import group_failures
    from otel_trajeval.reports.summary import summarise
    from otel_trajeval.reports.views.document import for_terminal
    from otel_trajeval.reports.views.summary import runs_as_csv, summary_sections

    settings = options.settings_from(config, assignments, trace_url=trace_url)
    wanted = filter_from(since, until, service=service, agent=agent, version=version, category=category, judge=judge)
    loader = Loader(settings)
    runs = loader.runs(paths, wanted)
    if not runs:
        loader.exit_if_bad_input()
        complain("no verdict was found. Check the paths and the filters.")
    groups = group_failures(runs)
    if html:
        from otel_trajeval.reports.html.page import render_page

        write_file(html, render_page(runs, groups, settings))
    if output is ReportFormat.csv:
        write(runs_as_csv(runs, groups))
    elif output is ReportFormat.json:
        write_json(summarise(runs, groups))
    else:
        show(for_terminal(summary_sections(summarise(runs, groups))))
    loader.exit_if_bad_input()
