"""`trajeval issues list` and `show`."""

from enum import StrEnum
from typing import Annotated

from typer import Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.issues.arguments import IssueId, StorePath, load_issues
from otel_trajeval.cli.output import Problems, complain, show, write, write_json
from otel_trajeval.util.text import counted


class ShowFormat(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"


def list_issues(
    context: Context,
    path: StorePath,
    output: options.Format = options.TextOrJson.text,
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
    """List every issue, the most pressing first."""
    from otel_trajeval.reports import for_terminal
    from otel_trajeval.reports.issues import GROUP_HINT, list_sections

    settings, wanted, problems = options.settings_from(context.params), options.filter_from(context.params), Problems()
    issues = options.load_snapshot([path], settings, problems).issues(wanted)
    if not issues.runs:
        problems.exit_if_any()
    if output is options.TextOrJson.text:
        show(for_terminal(list_sections(issues)))
    else:
        for issue in issues:
            write_json(issue.to_dict())
        if issues.ungrouped:
            complain(f"{counted(len(issues.ungrouped), 'ungrouped failure')}. {GROUP_HINT}")
    problems.exit_if_any()


def show_issue(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    output: Annotated[
        ShowFormat, Option("--format", metavar="|".join(ShowFormat), help="markdown suits a ticket or a coding agent.")
    ] = ShowFormat.text,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Show one issue: its cause, its fix and its latest runs."""
    from otel_trajeval.issues.ticket import ticket
    from otel_trajeval.reports import for_terminal
    from otel_trajeval.reports.issues import issue_details, issue_sections

    issue = load_issues(context, path).get(issue_id)
    if output is ShowFormat.json:
        write_json(issue_details(issue))
    elif output is ShowFormat.markdown:
        write(ticket(issue, options.settings_from(context.params)))
    else:
        show(for_terminal(issue_sections(issue)))
