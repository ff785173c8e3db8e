"""`trajeval compare`: the gate between two versions of an agent."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.output import GATE_FAILED, Problems, show, write_file, write_json
from otel_trajeval.errors import InputError

if TYPE_CHECKING:
    from otel_trajeval.reports import WeightedVerdict


def compare(
    context: Context,
    base: Annotated[
        Path, Argument(metavar="BASE", help="The verdicts to compare with: a store, a file of JSON lines, or a folder.")
    ],
    candidate: Annotated[Path, Argument(metavar="CANDIDATE", help="The verdicts of the version under test.")],
    output: options.Format = options.TextOrJson.text,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Also write a comment for a pull request.")] = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    max_unevaluated: Annotated[
        float,
        Option(metavar="SHARE", min=0, max=1, help="Fail if a larger share of either side's runs was not judged."),
    ] = 0.1,
    base_version: Annotated[str | None, Option(metavar="NAME", help="Only this version's runs in BASE.")] = None,
    candidate_version: Annotated[
        str | None, Option(metavar="NAME", help="Only this version's runs in CANDIDATE.")
    ] = None,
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
    before, after = (
        select(snapshots[path].entries, replace(wanted, version=version), snapshots[path].labels)
        for path, version in ((base, base_version), (candidate, candidate_version))
    )
    if base_version is None and candidate_version is not None:
        before = _without(before, after)
    elif candidate_version is None and base_version is not None:
        after = _without(after, before)
    sides = before, after
    for path, side in zip((base, candidate), sides, strict=True):
        if not side:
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


def _without(runs: "Sequence[WeightedVerdict]", others: "Sequence[WeightedVerdict]") -> "list[WeightedVerdict]":
    """Leave out the other side's runs, where one store holds both. On both sides, a new violation would look old."""
    resolved = cache(Path.resolve)
    taken = {(resolved(run.entry.source), run.entry.key) for run in others}
    return [run for run in runs if (resolved(run.entry.source), run.entry.key) not in taken]
