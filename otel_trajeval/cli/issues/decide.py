"""The commands that record what a person decides about an issue."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.issues.arguments import IssueId, StorePath, load_issues
from otel_trajeval.cli.output import console
from otel_trajeval.errors import ConfigError, InputError
from otel_trajeval.util.text import counted, one_line

if TYPE_CHECKING:
    from otel_trajeval.issues import IssueEditor, Issues
    from otel_trajeval.store import WeightedVerdict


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
    """Mark an issue as fixed. A later run that fails the same way makes it regressed."""
    _edit(context, path, issue_id, lambda editor: editor.resolve(issue_id, fixed_in))


def ignore(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    reason: Annotated[str, Option(metavar="TEXT", help="Why your team accepts this. Later judge prompts include it.")],
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Ignore an issue that you accept. Its runs still count in rates and gates."""
    _edit(context, path, issue_id, lambda editor: editor.ignore(issue_id, reason))


def reopen(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Make a resolved, regressed or ignored issue open again."""
    _edit(context, path, issue_id, lambda editor: editor.reopen(issue_id))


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


def merge(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    into: Annotated[str, Argument(metavar="INTO", help="The issue that stays, with its title and state.")],
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Merge an issue into another. Its id then refers to the other issue."""
    _edit(context, path, into, lambda editor: editor.merge(issue_id, into))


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
    if issue.state == "resolved" and issue.record.resolved_version and issue.record.released_ns is None:
        console().print(f"No run had version {one_line(issue.record.resolved_version, 200)} when it was resolved.")
