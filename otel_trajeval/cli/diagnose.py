"""`trajeval diagnose`: evaluates runs side by side, shows them in input order, and sums them up."""

from collections import Counter
from collections.abc import Collection
from enum import StrEnum
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated

from typer import Context, Exit, Option

from otel_trajeval.cli import options
from otel_trajeval.cli.alerts import alerting
from otel_trajeval.cli.output import (
    GATE_FAILED,
    NOT_EVALUATED,
    Problems,
    announce_cap,
    complain,
    console,
    progress,
    show,
    write_json,
)

if TYPE_CHECKING:
    from otel_trajeval.model import Evaluation, Unchecked

# The progress bar knows its total when there are fewer runs than this. Past it, they are streamed.
_READ_AHEAD = 1000


class Gate(StrEnum):
    violation = "violation"
    failure = "failure"


def diagnose(
    context: Context,
    paths: options.Paths,
    judge: options.Judge = None,
    judge_url: options.JudgeUrl = None,
    policy: options.Policy = None,
    rules: options.Rules = None,
    rubric: options.Rubric = None,
    budget: options.Budget = None,
    second_look: options.SecondLook = False,
    batch: Annotated[
        bool, Option("--batch", help="Use the provider's batch API: half the price, and up to a day. It can resume.")
    ] = False,
    group_by: options.GroupBy = None,
    output: options.Format = options.TextOrJson.text,
    fail_on: Annotated[
        list[Gate] | None,
        Option(
            metavar="violation|failure", help="Exit 1 on a policy violation, or on any failed run.", show_default=False
        ),
    ] = None,
    store: options.Store = None,
    alert: Annotated[bool, Option("--alert", help="Send alerts about these runs, as --follow does.")] = False,
    export: Annotated[str | None, Option(metavar="URL", help="Send the diagnosed traces to this OTLP backend.")] = None,
    protocol: options.Protocol = None,
    delivery: options.Delivery = None,
    emit: options.Emit = None,
    sampling: options.Sampling = None,
    sample_share: options.SampleShare = None,
    max_usd_per_day: options.MaxUsd = None,
    max_tokens_per_day: options.MaxTokens = None,
    data_dir: options.DataDir = None,
    config: options.Config = None,
    assignments: options.Assignments = None,
) -> None:
    """Find where each run went wrong.

    Exits with 2 on bad input, else 1 if --fail-on applies, else 3 if the judge failed on some run.
    With --fail-on, it also exits with 3 if a rule could not be checked or a run's steps or content are missing.
    """
    from otel_trajeval.api import Evaluator
    from otel_trajeval.backfill import BatchEvaluator
    from otel_trajeval.sinks import open_sink

    settings, gates, as_json = options.settings_from(context.params), fail_on or (), output is options.TextOrJson.json
    sink = open_sink(export, settings, complain) if export else None
    problems, totals = Problems(), _Totals()
    with (
        (BatchEvaluator if batch else Evaluator)(
            settings, on_problem=problems.report, on_warning=complain
        ) as evaluator,
        alerting(settings, problems, wanted=alert) as send_alerts,
    ):
        announce_cap(settings)
        runs = evaluator.read(paths)
        first = list(islice(runs, _READ_AHEAD))
        with progress("Diagnosing", len(first) if len(first) < _READ_AHEAD else None) as advance:
            for run, evaluation in evaluator.evaluations(chain(first, runs)):
                _show(evaluation, as_json)
                totals.add(evaluation)
                if evaluation.verdict.outcome == "fail":
                    send_alerts([evaluation.verdict.trajectory_id])
                if sink:
                    sink.write(run, evaluation)
                advance()
    if sink and not sink.close():
        problems.any = True
    totals.sum_up(gates, as_json)
    problems.exit_if_any()
    raise Exit(totals.exit_code(gates))


def _show(evaluation: "Evaluation", as_json: bool) -> None:
    if as_json:
        write_json(evaluation.verdict)
    else:
        from otel_trajeval.reports import render_timeline

        show(render_timeline(evaluation.trajectory, evaluation.verdict), "")


class _Totals:
    """Counts the verdicts, for the closing lines and the exit code."""

    def __init__(self) -> None:
        self._outcomes: Counter[str] = Counter()
        self._judge_errors: Counter[str] = Counter()
        self._unchecked: dict[str, Unchecked] = {}
        self._violating = self._lacking = self._calls = self._unpriced = self._offline = 0
        self._cost = 0.0

    def add(self, evaluation: "Evaluation") -> None:
        """Count a verdict, and report the first failure of each kind of the judge."""
        from otel_trajeval.judge import lacks_evidence

        verdict = evaluation.verdict
        self._outcomes[verdict.outcome] += 1
        self._violating += bool(verdict.violations)
        self._lacking += lacks_evidence(evaluation)
        self._unchecked |= {entry.rule: entry for entry in verdict.unchecked}
        self._offline += verdict.judge.name == "offline"
        self._calls += verdict.judge.calls
        self._cost += verdict.judge.cost_usd or 0
        self._unpriced += verdict.judge.cost_usd is None
        if verdict.judge.failed:
            if verdict.judge.status not in self._judge_errors:
                complain(f"the judge failed on run {verdict.trajectory_id}: {verdict.judge.error}.")
            self._judge_errors[verdict.judge.status] += 1

    def sum_up(self, gates: Collection[Gate], as_json: bool) -> None:
        from otel_trajeval.judge import unchecked_reason
        from otel_trajeval.reports import OFFLINE_NOTE

        if self._unchecked or (gates and self._lacking):
            rules = unchecked_reason(list(self._unchecked.values()))
            complain(f"on {self._lacking} of the runs, the trace lacks the evidence for a full check. {rules}".strip())
        if self._outcomes.total() < 2:
            return
        if self._judge_errors:
            complain(f"the judge failed on {self._judge_errors.total()} of the runs: {_listed(self._judge_errors)}.")
        if not as_json:
            cost = f"${self._cost:.4f}" + (f" and {self._unpriced} of unknown cost" if self._unpriced else "")
            spend = f" Judge calls: {self._calls}, for {cost}." if self._calls else ""
            console().print(f"{self._outcomes.total()} runs: {self._counts()}.{spend}", style="bold")
            if self._offline:
                console().print(OFFLINE_NOTE, markup=False)

    def _counts(self) -> str:
        """List the outcomes. With no model, the failures that were found are only a floor."""
        if not self._offline:
            return _listed(self._outcomes)
        others = Counter({name: count for name, count in self._outcomes.items() if name != "fail"})
        return ", ".join(filter(None, (f"at least {self._outcomes['fail']} failed", _listed(others))))

    def exit_code(self, gates: Collection[Gate]) -> int:
        if (Gate.violation in gates and self._violating) or (Gate.failure in gates and self._outcomes["fail"]):
            return GATE_FAILED
        return NOT_EVALUATED if self._judge_errors or (gates and self._lacking) else 0


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.most_common())
