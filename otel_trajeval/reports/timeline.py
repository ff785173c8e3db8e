"""One run as a column of steps, with the blamed ones standing out."""

from collections.abc import Iterator
from io import StringIO
from itertools import groupby

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from otel_trajeval.model import FailureStep, JudgeRun, Step, Trajectory, Verdict
from otel_trajeval.reports.layout import OFFLINE_NOTE, Unpadded
from otel_trajeval.store.labels import Label
from otel_trajeval.store.selection import is_offline
from otel_trajeval.util.text import counted, one_line

# A longer run is folded around its blamed steps, when it has a verdict.
UNFOLDED_STEPS = 24
_LINE = 400
_PARAGRAPH = 1500
_OUTCOME_STYLES = {"fail": "bold red", "not_evaluated": "bold yellow", "pass": "bold green", "no_findings": "bold"}
_ROLES = {"contender": "may be the cause", "symptom": "where it showed"}
_STATUS_MARKS = {"ok": (" ", ""), "warning": ("?", "yellow"), "error": ("!", "yellow")}


def render_timeline(
    trajectory: Trajectory, verdict: Verdict | None = None, label: Label | None = None
) -> RenderableType:
    """Return the run's title, task, steps and findings, for Rich to print. Trace content stays text.

    The caller adds OFFLINE_NOTE, once for all the runs that it shows.
    """
    return Group(
        _title(trajectory, verdict),
        _facts(_before(trajectory, label)),
        Text(),
        _steps(trajectory, verdict),
        Text(),
        _facts(_after(trajectory, verdict, label)),
    )


def timeline_text(trajectory: Trajectory, verdict: Verdict) -> str:
    """Return the timeline as plain text."""
    return _recorded(trajectory, verdict).export_text().rstrip("\n")


def timeline_html(trajectory: Trajectory, verdict: Verdict) -> str:
    """Return the timeline as an HTML fragment for a notebook. Rich escapes all of its text."""
    page = '<pre style="white-space:pre;overflow-x:auto;line-height:1.3">{code}</pre>'
    return _recorded(trajectory, verdict).export_html(inline_styles=True, code_format=page)


def _recorded(trajectory: Trajectory, verdict: Verdict) -> Console:
    # In a notebook, Rich would otherwise display the text itself.
    console = Console(file=StringIO(), width=120, record=True, force_jupyter=False)
    console.print(Unpadded(render_timeline(trajectory, verdict)))
    if is_offline(verdict):
        console.print(Unpadded(Text(f"\n{OFFLINE_NOTE}")))
    return console


def _title(trajectory: Trajectory, verdict: Verdict | None) -> Text:
    title = Text()
    if verdict:
        title.append(verdict.outcome.replace("_", " ").upper() + "  ", _OUTCOME_STYLES[verdict.outcome])
    title.append(one_line(trajectory.id, 100), "bold")
    coverage = "" if trajectory.coverage == "full" else trajectory.coverage.replace("_", " ")
    details = filter(None, (trajectory.service, counted(len(trajectory.steps), "step"), coverage))
    return title.append("  " + one_line(" · ".join(details), 100), "dim")


def _facts(facts: Iterator[tuple[str, str]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", min_width=10, no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in facts:
        if text:
            table.add_row(label, Text(one_line(text, _PARAGRAPH)))
    return table


def _before(trajectory: Trajectory, label: Label | None) -> Iterator[tuple[str, str]]:
    if label:
        yield "Label", f"{_labelled(label)} (this overrides the judge)"
        yield "Note", label.note
    yield "Task", one_line(trajectory.task, _LINE)
    yield "Expected", one_line(trajectory.expected, _LINE)
    if trajectory.earlier_steps:
        yield "Context", f"{counted(len(trajectory.earlier_steps), 'step')} of earlier turns"


def _labelled(label: Label) -> str:
    steps = f" at step {', '.join(map(str, label.step_ids))}" if label.step_ids else ""
    category = f" · {label.category}" if label.category else ""
    return f"fail{steps}{category}" if label.failed else "pass"


def _after(trajectory: Trajectory, verdict: Verdict | None, label: Label | None) -> Iterator[tuple[str, str]]:
    yield "Answer", one_line(trajectory.final_output, _LINE)
    yield from (("Warning", warning) for warning in trajectory.warnings)
    if verdict is None:
        return
    if verdict.failure_steps:
        yield "Root cause", f"Step {verdict.failure_steps[0].step_id}: {verdict.root_cause}"
    else:
        yield "Reason", verdict.reason
    yield "Fix", verdict.fix or ""
    yield "Severity", verdict.severity or ""
    yield "Confidence", verdict.confidence or ""
    yield from (("Violation", f"{found.rule}: {found.explanation}") for found in verdict.violations[:10])
    yield from (("Unchecked", f"{check.rule}: {check.reason}") for check in verdict.unchecked[:10])
    yield from (("State", f"{diff.path} is {diff.actual!r}, not {diff.expected!r}") for diff in verdict.state_diff[:10])
    yield from (("Question", f"{given.question}: {given.answer}. {given.explanation}") for given in verdict.answers)
    yield from (("Noted", observation) for observation in verdict.observations[:10])
    if label is None:
        yield from (("Review", reason) for reason in verdict.review_reasons[:10])
    yield "Scores", " · ".join(f"{name} {score:.2f}" for name, score in verdict.scores.items() if score is not None)
    yield "Judge", "offline, with no model" if is_offline(verdict) else _judge(verdict.judge)


def _judge(judge: JudgeRun) -> str:
    parts = [judge.name]
    if judge.cached:
        parts.append("answered before, at no cost")
    if judge.input_tokens:
        cost = "price unknown" if judge.cost_usd is None else f"${judge.cost_usd:.4f}"
        parts += [f"{judge.input_tokens:,} tokens in, {judge.output_tokens:,} out", cost]
    if judge.failed:
        parts.append(f"{judge.status}: {judge.error}")
    return " · ".join(parts)


def _steps(trajectory: Trajectory, verdict: Verdict | None) -> Table:
    table = Table.grid(padding=(0, 1), expand=True)
    table.add_column(min_width=1)
    table.add_column(justify="right", min_width=len(str(len(trajectory.steps))) + 1)
    table.add_column(style="dim", no_wrap=True)
    table.add_column(no_wrap=True, max_width=28)
    table.add_column(ratio=1, overflow="fold")
    failures = verdict.failure_steps if verdict else ()
    blamed = {failure.step_id: (rank, failure) for rank, failure in enumerate(failures)}
    requests: dict[int | None, list[str]] = {}
    for step in trajectory.steps:
        requests.setdefault(step.requested_by, []).append(step.name)
    shown = _shown(trajectory, verdict)
    for visible, steps in groupby(trajectory.steps, lambda step: step.step_id in shown):
        if not visible:
            table.add_row("", "⋮", "", "", Text(f"{sum(1 for _ in steps)} more", "dim"))
            continue
        for step in steps:
            mark, style = ("✗", "bold red") if step.step_id in blamed else _STATUS_MARKS[step.status]
            name = Text(one_line(step.name, 80) if step.type != "user" else "", style)
            summary = _summary(step, requests.get(step.step_id, []))
            table.add_row(Text(mark, style), Text(str(step.step_id), style), step.type, name, summary)
            if step.step_id in blamed:
                table.add_row("", "", "", "", _blame(*blamed[step.step_id]))
    return table


def _shown(trajectory: Trajectory, verdict: Verdict | None) -> set[int]:
    last = len(trajectory.steps)
    if verdict is None or last <= UNFOLDED_STEPS:
        return set(range(1, last + 1))
    centres = (1, last, *(failure.step_id for failure in verdict.failure_steps))
    return {centre + offset for centre in centres for offset in range(-2, 3)}


def _summary(step: Step, requests: list[str]) -> Text:
    summary = Text(no_wrap=True, overflow="ellipsis")
    if step.retry_of:
        summary.append(f"retry of {step.retry_of} ", "dim")
    if step.input and step.type != "llm":
        summary.append(one_line(step.input, 48)).append(" → ", "dim")
    summary.append(one_line(step.output or step.error or "", _LINE))
    if requests and not step.output:
        summary.append(one_line(f"asks for {', '.join(requests)}", _LINE), "dim")
    return summary


def _blame(rank: int, failure: FailureStep) -> Text:
    label = "root cause" if rank == 0 else _ROLES.get(failure.role or "", "also failed")
    blame = Text().append(f"{label} · {failure.category}", "bold red")
    blame.append("\n" + one_line(failure.explanation, _PARAGRAPH), "red")
    if failure.evidence:
        blame.append(f"\n“{one_line(failure.evidence, _LINE)}”", "italic")
    return blame if failure.verified else blame.append(" (quote not verified)", "yellow")
