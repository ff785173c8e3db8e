"""`trajeval diagnose`: evaluates runs side by side, shows them in input order, and sums them up."""

import signal
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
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
from otel_trajeval.errors import ConfigError, Unjudged

if TYPE_CHECKING:
    from otel_trajeval.backends.follow import Follower
    from otel_trajeval.model import Evaluation, Unchecked
    from otel_trajeval.settings import Settings
    from otel_trajeval.sinks import Sink
    from otel_trajeval.sources import LoadedRun

# The progress bar knows its total when there are fewer runs than this. Past it, they are streamed.
_READ_AHEAD = 1000


class Gate(StrEnum):
    violation = "violation"
    failure = "failure"


def diagnose(
    context: Context,
    paths: options.Paths,
    since: options.Since = None,
    until: options.Until = None,
    traces: options.Traces = None,
    writes_back: Annotated[
        bool, Option("--write-back", help="Write each verdict to the backend that its run came from.")
    ] = False,
    follow: Annotated[
        bool, Option("--follow", help="Keep reading a backend's new runs. It resumes where it stopped.")
    ] = False,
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
    With --fail-on, it also exits with 3 if a rule could not be checked or a run, its steps or its content are missing.
    """
    from otel_trajeval.api import Evaluator
    from otel_trajeval.backends.follow import for_following
    from otel_trajeval.backends.sink import WriteBackSink, check_writable
    from otel_trajeval.backfill import BatchEvaluator
    from otel_trajeval.sinks import OtlpSink

    settings, gates, as_json = options.settings_from(context.params), fail_on or (), output is options.TextOrJson.json
    wanted = options.run_filter_from(context.params)
    if follow:
        _check_can_follow(paths, {"--until": until, "--trace": traces, "--batch": batch})
        settings = for_following(settings)
    sinks: list[Sink] = [OtlpSink(export, settings, complain)] if export else []
    if writes_back:
        check_writable(paths, settings)
        # A follower writes back by itself, since it must know whether to try again.
        sinks += [] if follow else [WriteBackSink(complain, complain)]
    problems, totals = Problems(), _Totals()
    with ExitStack() as stack:
        kind = BatchEvaluator if batch else Evaluator
        evaluator = kind(settings, on_problem=problems.report, on_warning=totals.warn)
        stack.callback(evaluator.close)
        alerts = alert or (follow and bool(settings.alert_webhook))
        send_alerts = stack.enter_context(alerting(settings, problems, wanted=alerts))
        for sink in sinks:
            stack.callback(_close, sink, problems)
        announce_cap(settings)
        if follow:
            follower = stack.enter_context(_following(paths[0], settings, wanted.since_ns, writes_back, problems))
            evaluated, total = follower.evaluations(evaluator.evaluations), None
        else:
            runs, total = _counted(evaluator.read(paths, wanted), paths)
            evaluated = evaluator.evaluations(runs)
        with progress("Following" if follow else "Diagnosing", total) as advance:
            for run, evaluation in evaluated:
                _show(evaluation, as_json)
                totals.add(evaluation)
                if evaluation.verdict.outcome == "fail":
                    send_alerts([evaluation.verdict.trajectory_id])
                for sink in sinks:
                    sink.write(run, evaluation)
                advance()
    totals.sum_up(gates, as_json)
    problems.exit_if_any()
    raise Exit(totals.exit_code(gates))


def _counted(runs: "Iterator[LoadedRun]", paths: list[str]) -> "tuple[Iterator[LoadedRun], int | None]":
    """Return the runs with their number, if they are few. A backend's are never held, since they come slowly."""
    from otel_trajeval.sources import is_backend

    if any(map(is_backend, paths)):
        return runs, None
    first = list(islice(runs, _READ_AHEAD))
    return chain(first, runs), len(first) if len(first) < _READ_AHEAD else None


def _close(sink: "Sink", problems: Problems) -> None:
    problems.any |= not sink.close()


def _check_can_follow(paths: list[str], flags: Mapping[str, object]) -> None:
    from otel_trajeval.sources import is_backend

    if len(paths) > 1 or not is_backend(paths[0]):
        raise ConfigError("--follow reads one backend. Give one address, such as phoenix+http://localhost:6006/shop.")
    if given := [name for name, value in flags.items() if value]:
        raise ConfigError(f"--follow takes each new run as it comes, so it cannot have {given[0]}. Drop one of them.")


@contextmanager
def _following(
    address: str, settings: "Settings", since_ns: int | None, writes_back: bool, problems: Problems
) -> "Iterator[Follower]":
    """Open a follower that stops at Ctrl-C or SIGTERM, once the calls under way are done. A second signal is fatal."""
    from otel_trajeval.backends import open_backend
    from otel_trajeval.backends.follow import Follower

    backend = open_backend(address, settings)
    follower = Follower(backend, since_ns, writes_back=writes_back, on_problem=problems.report, on_warning=complain)

    def stop(number: int, _: object) -> None:
        follower.stop()
        signal.signal(number, signal.SIG_DFL)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        complain(f"following {backend.address}, and keeping its place in {follower.state_file}. Ctrl-C stops it.")
        yield follower
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        follower.close()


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
        self._lost_input = False

    def warn(self, warning: str) -> None:
        complain(warning)
        self._lost_input |= isinstance(warning, Unjudged)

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
        several = self._outcomes.total() > 1
        if several and self._judge_errors:
            complain(f"the judge failed on {self._judge_errors.total()} of the runs: {_listed(self._judge_errors)}.")
        if several and not as_json:
            cost = f"${self._cost:.4f}" + (f" and {self._unpriced} of unknown cost" if self._unpriced else "")
            spend = f" Judge calls: {self._calls}, for {cost}." if self._calls else ""
            console().print(f"{self._outcomes.total()} runs: {self._counts()}.{spend}", style="bold")
        if self._offline and not as_json:
            show(OFFLINE_NOTE)

    def _counts(self) -> str:
        """List the outcomes. With no model, the failures that were found are only a floor."""
        if not self._offline:
            return _listed(self._outcomes)
        others = Counter({name: count for name, count in self._outcomes.items() if name != "fail"})
        return ", ".join(filter(None, (f"at least {self._outcomes['fail']} failed", _listed(others))))

    def exit_code(self, gates: Collection[Gate]) -> int:
        if (Gate.violation in gates and self._violating) or (Gate.failure in gates and self._outcomes["fail"]):
            return GATE_FAILED
        return NOT_EVALUATED if self._judge_errors or (gates and (self._lacking or self._lost_input)) else 0


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.most_common())
