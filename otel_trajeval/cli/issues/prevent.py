"""`trajeval issues rule` and `trajeval issues cases`: the commands that keep an issue from coming back."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option, confirm

from otel_trajeval.cli import options
from otel_trajeval.cli.issues.arguments import IssueId, StorePath
from otel_trajeval.cli.output import GATE_FAILED, JUDGE_FAILED, announce_cap, complain, write
from otel_trajeval.util.text import counted, printable

Accept = Annotated[
    str | None, Option(metavar="CODE", help="Add the rule that was offered under this code. No model is called.")
]


def rule(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    accept: Accept = None,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    policy: options.Policy = None,
    budget: options.Budget = None,
    max_usd_per_day: options.MaxUsd = None,
    max_tokens_per_day: options.MaxTokens = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Have a model propose a policy rule for an issue.

    The rule is tried on the stored runs, and offered as a diff.
    """
    from otel_trajeval.issues.rules import accept_rule, propose_rule

    settings = options.settings_from(context.params)
    if accept is None:
        if settings.uses_model:
            announce_cap(settings)
        proposal = propose_rule(path, settings, issue_id)
        write("\n".join(filter(None, [proposal.diff, proposal.report()])))
        call = proposal.judge
        cost = "unknown" if call.cost_usd is None else f"${call.cost_usd:.4f}"
        complain(f"model calls: {call.calls}, tokens: {call.input_tokens + call.output_tokens:,}, cost: {cost}.")
        if proposal.status != "offered":
            raise Exit(JUDGE_FAILED if proposal.status == "judge_failed" else GATE_FAILED)
        write(f"\nThe policy is unchanged. To add this rule, repeat the command with --accept {proposal.code}\n")
        if not (sys.stdin.isatty() and sys.stdout.isatty() and confirm("Or add it now?")):
            return
        accept = proposal.code
    file, names = accept_rule(path, settings, issue_id, accept)
    write(printable(f"Added {', '.join(names)} to {file}. Runs that break it now count towards {issue_id}.\n"))


def cases(
    context: Context,
    path: StorePath,
    issue_id: IssueId,
    folder: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output folder.")] = Path("regressions"),
    limit: Annotated[int, Option(min=1, metavar="N", help="How many of the latest runs to write as cases.")] = 20,
    policy: options.Policy = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Write an issue's runs as regression cases, with a pytest file. Existing cases only gain new rules."""
    from otel_trajeval.issues import read_issues
    from otel_trajeval.issues.cases import case_files, write_cases

    settings = options.settings_from(context.params)
    issues = read_issues(path, settings)
    issue = issues.get(issue_id)
    files = case_files(issue, issues, settings, folder, limit=limit)
    written, updated, without_rule = write_cases(files, folder)
    test, kept = folder / files.test_file, len(files.texts) - len(written) - updated
    lines = [f"Wrote {counted(len({*written} - {test}), 'case')} from the issue's {counted(len(issue.runs), 'run')}."]
    if updated:
        lines.append(f"Added the issue's new rules to {counted(updated, 'case')} that you had.")
    if kept:
        lines.append(f"Kept {counted(kept, 'file')} that you had. Delete one to have it written again.")
    if test in written:
        lines.append(f"Fill in agent() in {test}, and run it with pytest.")
    if without_rule:
        lines.append(
            f"No rule catches {counted(without_rule, 'case')}. Unless the test has a judge, such a case fails "
            "only on an exact repeat of the blamed step. If the issue has a rule, give its --policy."
        )
    write(printable("\n".join(lines)) + "\n")
