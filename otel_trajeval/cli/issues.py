"""`trajeval issues`: the commands that read a store's issues and record what people decide about them."""

import gc
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option, Typer

from otel_trajeval.cli import options
from otel_trajeval.cli.output import Problems, complain, console, show, write, write_json
from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.util.text import counted, one_line

if TYPE_CHECKING:
    from otel_trajeval.issues import IssueEditor, Issues
    from otel_trajeval.store import WeightedVerdict

app = Typer(
    help="The causes behind failed runs, and what to do about each.", no_args_is_help=True, rich_markup_mode=None
)

StorePath = Annotated[Path, Argument(metavar="STORE", help="The store, which also keeps what is decided.")]
IssueId = Annotated[str, Argument(metavar="ID", help="The issue, as `trajeval issues list` names it.")]


class ShowFormat(StrEnum):
    text = "text"
    json = "json"
    markdown = "markdown"


def load_issues(context: Context, path: Path) -> "Issues":
    """Return the issues of one store, with all its runs."""
    from otel_trajeval.issues import read_issues

    # Verdicts hold no cycles and live until the command ends, yet the collector would take longer than parsing.
    gc.disable()
    return read_issues(path, options.settings_from(context.params))


@app.command("list")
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


@app.command("show")
def show_issue(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    output: Annotated[ShowFormat, Option("--format", metavar="|".join(ShowFormat))] = ShowFormat.text,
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


@app.command()
def resolve(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    fixed_in: Annotated[
        str | None, Option("--version", metavar="NAME", help="The first version with the fix.  [default: from now on]")
    ] = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Mark an issue as mended. A later run of it makes it regressed."""
    _edit(context, path, issue_id, lambda editor: editor.resolve(issue_id, fixed_in))


@app.command()
def ignore(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    reason: Annotated[str, Option(metavar="TEXT", help="Why your team accepts this. The judge is told.")],
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Accept an issue. Its runs still count in rates and gates."""
    _edit(context, path, issue_id, lambda editor: editor.ignore(issue_id, reason))


@app.command()
def reopen(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Make a resolved, regressed or ignored issue open again."""
    _edit(context, path, issue_id, lambda editor: editor.reopen(issue_id))


@app.command()
def rename(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    title: Annotated[str, Argument(metavar="TITLE", help="A sentence that states the cause.")],
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Give an issue another title."""
    _edit(context, path, issue_id, lambda editor: editor.rename(issue_id, title))


@app.command()
def merge(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    into: Annotated[str, Argument(metavar="INTO", help="The issue that stays, with its title and state.")],
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Merge an issue into another. Its id then leads there."""
    _edit(context, path, into, lambda editor: editor.merge(issue_id, into))


@app.command()
def move(
    context: Context,
    path: StorePath,
    run_id: Annotated[str, Argument(metavar="RUN", help="The id of a failed run.")],
    issue_id: Annotated[str | None, Argument(metavar="ID", help="The issue to put it in.")] = None,
    new: Annotated[str | None, Option(metavar="TITLE", help="Put it in a new issue with this title.")] = None,
    out_of: Annotated[
        str | None, Option("--from", metavar="ID", help="The issue that it leaves.  [default: that of its root cause]")
    ] = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Move a run to another issue, or to a new one."""
    from otel_trajeval.issues import IssueEditor, NewIssue

    if (issue_id is None) == (new is None):
        raise ConfigError("say where the run goes, with either an issue's ID or --new TITLE.")
    editor = IssueEditor(path, options.settings_from(context.params), load_issues(context, path))
    target = editor.move(_run_named(run_id, editor.issues), issue_id or NewIssue(new or ""), out_of=out_of)
    _say_state(context, path, editor.issues, target)


def _run_named(name: str, issues: "Issues") -> "WeightedVerdict":
    runs = {"{}@{}".format(*run.entry.key): run for run in issues.runs}
    matches = [full for full, run in runs.items() if name in (full, run.verdict.trajectory_id, run.verdict.trace_id)]
    if not matches:
        raise InputError(f"there is no run {name}. `trajeval issues show` gives the ids of an issue's runs.")
    if len(matches) > 1:
        raise InputError(f"{len(matches):,} runs have the id {name}. Name one in full: {', '.join(matches[:10])}.")
    return runs[matches[0]]


def _edit(context: Context, path: Path, issue_id: str, change: Callable[["IssueEditor"], None]) -> None:
    from otel_trajeval.issues import IssueEditor

    editor = IssueEditor(path, options.settings_from(context.params), load_issues(context, path))
    change(editor)
    _say_state(context, path, editor.issues, issue_id)


def _say_state(context: Context, path: Path, before: "Issues", issue_id: str) -> None:
    from otel_trajeval.issues import find_issues, read_decisions

    issue = find_issues(before.runs, read_decisions([path], options.settings_from(context.params))).get(issue_id)
    back = f", {len(issue.regressions):,} of them since the fix" if issue.regressions else ""
    runs = counted(len(issue.runs), "run")
    console().print(f"{issue.id} is {issue.state}, with {runs}{back}: {one_line(issue.title, 200)}", soft_wrap=True)
