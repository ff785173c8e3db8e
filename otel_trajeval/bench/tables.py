"""A data set's results as text."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from otel_trajeval.bench.labelled import DataSet
from otel_trajeval.bench.metrics import METRICS, Rate, groups
from otel_trajeval.bench.results import Result
from otel_trajeval.reports.wording import counted
from otel_trajeval.text.safe import one_line

LEGEND = Text(
    "Percentages, over their 95% bootstrap intervals. Align counts only detected runs and rewards guessing: "
    "read it beside Precision, Root and Steps (named in a failed run).",
    style="dim",
)


def tables(data: DataSet, results: Sequence[Result]) -> Iterator[RenderableType]:
    failed = [run for run in data.runs if run.truth.failed]
    failures = sum(len(groups(run.truth.steps)) for run in failed)
    sizes = [sum(len(step.input) + len(step.output) for step in run.trajectory.steps) for run in data.runs]
    yield Text.assemble(
        (one_line(data.name, 80), "bold"),
        f": {counted(len(failed), 'failed run')} with {counted(failures, 'group')} of labelled "
        f"steps, and {len(data.runs) - len(failed)} successful. A run averages {fmean(sizes):,.0f} characters.",
    )
    shown = [name for name in METRICS if any(result.metrics[name] for result in results)]
    yield _table(
        [*(METRICS[name] for name in shown), "Steps"],
        (
            [result.method, *(_rate(result.metrics[name]) for name in shown), _number(result.steps_named, ".1f")]
            for result in results
        ),
    )
    yield _table(
        ["Calls", "Cached", "Tokens in / run", "Tokens out / run", "Total cost", "Seconds / run"],
        (_costs(result, len(data.runs)) for result in results if result.seconds),
    )
    for result in results:
        if result.judge_failures:
            causes = ", ".join(f"{count} {cause}" for cause, count in result.judge_failures.items())
            note = f"{result.method} gave no answer on some runs, which its figures leave out: {causes}.\n"
            yield Text(note, style="yellow")


def _table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column("Method", overflow="fold")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    return table


def _rate(rate: Rate | None) -> Text:
    if rate is None:
        return Text("–")
    return Text.assemble(f"{100 * rate.value:.1f}\n", (f"{100 * rate.low:.0f}–{100 * rate.high:.0f}", "dim"))


def _costs(result: Result, runs: int) -> list[str]:
    """A cached reply records no tokens, so the mean is taken over the share of replies that were bought."""
    bought = runs * result.calls / (result.calls + result.cached) if result.calls else 0
    tokens = [
        _number(count / bought if bought else None, ",.0f") for count in (result.input_tokens, result.output_tokens)
    ]
    cost = "unknown" if result.cost_usd is None else f"${result.cost_usd:.2f}"
    return [result.method, str(result.calls), str(result.cached), *tokens, cost, f"{result.seconds / runs:.3f}"]


def _number(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)
