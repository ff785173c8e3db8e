"""The figures of `trajeval report`, and their layout for the terminal and as CSV."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean, mode
from typing import Any, Literal, get_args

from otel_trajeval.issues import Diagnosis, Issue, Issues, State, root_diagnosis
from otel_trajeval.judge import broken_rules
from otel_trajeval.model import Outcome, Severity, Unchecked, Violation
from otel_trajeval.reports import columns
from otel_trajeval.reports.columns import MEASURES
from otel_trajeval.reports.issues import GROUP_HINT, newest
from otel_trajeval.reports.layout import OFFLINE_NOTE, Section, figure, moment, percent, percent_range
from otel_trajeval.reports.statistics import Distribution, Estimate, distribution, proportion
from otel_trajeval.store import to_csv
from otel_trajeval.store.selection import WeightedVerdict, is_offline, is_sampled
from otel_trajeval.util.table import attribute, column
from otel_trajeval.util.text import counted, one_line

PERIODS = 12
EXAMPLES = 3
_TYPICAL_OF = 200
Trend = Literal["rising", "falling", "steady"]


@dataclass(frozen=True, slots=True)
class Example:
    trajectory_id: str
    step_id: int | None
    evidence: str
    explanation: str


@dataclass(frozen=True, slots=True)
class FailurePattern:
    """An issue with its figures."""

    id: str
    name: str
    """The issue's title."""
    state: State
    category: str
    """The commonest category among its latest runs. `tool` is chosen in the same way."""
    tool: str | None
    rule: str | None
    evidence: str | None
    """None unless all its runs quote the same."""
    explanation: str
    """The title, unless all its runs give the same explanation."""
    count: int
    rate: float
    """Its share of the evaluated runs, corrected for sampling."""
    trend: Trend | None
    """The later half of the runs against the earlier. None where runs have no times."""
    by_period: tuple[int, ...]
    examples: tuple[Example, ...]
    severity: Severity
    fix: str | None


@dataclass(frozen=True, slots=True)
class Spend:
    calls: int
    input_tokens: int
    output_tokens: int
    cost_usd: float
    unpriced_runs: int
    """Runs whose judge has no known price. They are not in `cost_usd`."""


@dataclass(frozen=True, slots=True)
class Summary:
    """What a set of runs adds up to. `report --format json` prints it as it is."""

    runs: int
    first_ns: int | None
    last_ns: int | None
    judges: Mapping[str, int]
    outcomes: Mapping[str, int]
    not_evaluated: Mapping[str, int]
    """By cause: the judge's status, `needed_steps`, `unchecked_rule` or `steps_lost`."""
    sampled: bool
    failure_rate: Estimate | None
    needs_review: int
    corrected: int
    """The runs whose outcome or root cause a label changed. Every figure here follows the label."""
    categories: Mapping[str, int]
    patterns: tuple[FailurePattern, ...]
    """The issues that have runs here, from the largest. Resolved and ignored ones come last."""
    ungrouped: int
    """The runs whose failure, found by a model or a person, is in no issue yet."""
    ungrouped_examples: tuple[Example, ...]
    scores: Mapping[str, float]
    violations: Mapping[str, int]
    """How many runs broke each rule."""
    unchecked: Mapping[str, int]
    efficiency: Mapping[str, Distribution]
    spend: Spend
    lower_bound: str | None
    """Where some runs had no model: how many failed at least, and what was not looked for. `failure_rate` is then only
    the share that was proven."""


def summarise(issues: Issues, *, brief: bool = False) -> Summary:
    """Sum up runs. If `brief`, the judges, scores, efficiency and spend are left empty, which halves the time."""
    runs = issues.runs
    weights = weights_of(runs)
    times = _TimeRange(attribute(runs, "verdict.start_ns"), weights)
    outcomes = dict.fromkeys(get_args(Outcome), 0) | _ranked(attribute(runs, "verdict.outcome"))
    offline = sum(column(runs, columns.offline))
    return Summary(
        runs=len(runs),
        first_ns=times.first_ns,
        last_ns=times.last_ns,
        outcomes=outcomes,
        not_evaluated=_ranked(filter(None, column(runs, columns.why_not_evaluated))),
        sampled=is_sampled(runs),
        failure_rate=proportion(attribute(runs, "failed"), weights),
        needs_review=sum(map(bool, attribute(runs, "verdict.review_reasons"))),
        corrected=sum(attribute(runs, "corrected")),
        categories=_ranked(filter(None, column(runs, columns.failure_category))),
        patterns=tuple(_pattern(issue, times) for issue in _largest_first(issues)),
        ungrouped=len(issues.ungrouped),
        ungrouped_examples=tuple(_example(run, root_diagnosis(run)) for run in newest(issues.ungrouped, _TOP)),
        violations=_runs_by_rule(attribute(runs, "verdict.violations")),
        unchecked=_runs_by_rule(attribute(runs, "verdict.unchecked")),
        lower_bound=f"{_at_least(len(runs), outcomes['fail'], offline)} {OFFLINE_NOTE}" if offline else None,
        **measurements(() if brief else runs),
    )


def measurements(runs: Sequence[WeightedVerdict]) -> dict[str, Any]:
    """The fields that a brief summary leaves empty."""
    spreads = {
        name: distribution([value for value in column(runs, columns.measure(name)) if value is not None])
        for name in MEASURES
    }
    scores = {dimension: scores_on(dimension, runs) for dimension in dimensions_of(runs)}
    costs = attribute(runs, "verdict.judge.cost_usd")
    return {
        "judges": _ranked(column(runs, columns.judge)),
        "scores": {name: fmean(values, weights) for name, (values, weights) in scores.items() if any(weights)},
        "efficiency": {name: spread for name, spread in spreads.items() if spread},
        "spend": Spend(
            calls=sum(attribute(runs, "verdict.judge.calls")),
            input_tokens=sum(attribute(runs, "verdict.judge.input_tokens")),
            output_tokens=sum(attribute(runs, "verdict.judge.output_tokens")),
            cost_usd=sum(filter(None, costs), 0.0),
            unpriced_runs=costs.count(None),
        ),
    }


def _at_least(runs: int, failed: int, offline: int) -> str:
    some = f" No model judged {offline:,} of them." if offline < runs else ""
    return f"Of {counted(runs, 'run')}, at least {failed:,} failed.{some}"


def weights_of(runs: Iterable[WeightedVerdict]) -> list[float]:
    """A weight depends on the filter, so it cannot be a column."""
    return [run.weight for run in runs]


def scores_on(dimension: str, runs: Sequence[WeightedVerdict]) -> tuple[Sequence[float], Sequence[float]]:
    """Return each run's score on a dimension, and the weights of those scores."""
    return column(runs, columns.score(dimension)), column(runs, columns.score_weight(dimension))


def dimensions_of(runs: Sequence[WeightedVerdict]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(dict.fromkeys(column(runs, columns.dimensions)))))


def _runs_by_rule(findings: Iterable[Sequence[Violation | Unchecked]]) -> dict[str, int]:
    return _ranked(rule for found in filter(None, findings) for rule in {each.rule for each in found})


class _TimeRange:
    """When the runs began, and how they divide into an earlier and a later half."""

    def __init__(self, starts: Sequence[int | None], weights: Sequence[float]) -> None:
        timed = sorted(filter(None, starts))
        self.first_ns: int | None = timed[0] if timed else None
        self.last_ns: int | None = timed[-1] if timed else None
        self.weight = sum(weights)
        self._middle_ns = timed[len(timed) // 2] if timed else 0
        self._halves = [0.0, 0.0]
        for start_ns, weight in zip(starts, weights, strict=True):
            if start_ns:
                self._halves[start_ns >= self._middle_ns] += weight

    def by_period(self, runs: Iterable[WeightedVerdict]) -> tuple[int, ...]:
        if self.first_ns is None or self.last_ns is None or self.first_ns == self.last_ns:
            return ()
        counts = [0] * PERIODS
        for run in runs:
            if run.verdict.start_ns:
                counts[(run.verdict.start_ns - self.first_ns) * PERIODS // (self.last_ns - self.first_ns + 1)] += 1
        return tuple(counts)

    def trend(self, runs: Iterable[WeightedVerdict]) -> Trend | None:
        """Say whether more of these runs are in one half of the range than its size explains."""
        timed = [(start_ns, run.weight) for run in runs if (start_ns := run.verdict.start_ns)]
        share = proportion([start_ns >= self._middle_ns for start_ns, _ in timed], [weight for _, weight in timed])
        if share is None or not all(self._halves):
            return None
        expected = self._halves[1] / sum(self._halves)
        return "rising" if share.low > expected else "falling" if share.high < expected else "steady"


def _largest_first(issues: Issues) -> list[Issue]:
    seen = (issue for issue in issues if issue.runs)
    return sorted(seen, key=lambda issue: (issue.state in ("resolved", "ignored"), -issue.weight, -len(issue.runs)))


def _pattern(issue: Issue, times: _TimeRange) -> FailurePattern:
    typical = [issue.diagnosis(run) for run in issue.runs[-_TYPICAL_OF:]]
    return FailurePattern(
        id=issue.id,
        name=issue.title,
        state=issue.state,
        category=mode(found.category for found in typical),
        tool=mode(found.tool for found in typical),
        rule=issue.record.rule,
        evidence=shared_by_all(issue, "evidence"),
        explanation=shared_by_all(issue, "explanation") or issue.title,
        count=len(issue.runs),
        rate=issue.weight / (times.weight or 1),
        trend=times.trend(issue.runs),
        by_period=times.by_period(issue.runs),
        examples=tuple(_example(run, issue.diagnosis(run)) for run in newest(issue.runs, EXAMPLES)),
        severity=issue.severity,
        fix=issue.fix or None,
    )


def shared_by_all(issue: Issue, part: Literal["evidence", "explanation"]) -> str | None:
    """Return a text only if every run of the issue has it, so that no run is shown under another's."""
    texts = (getattr(issue.diagnosis(run), part) for run in issue.runs)
    first = next(texts, None)
    return first if all(text == first for text in texts) else None


def _example(run: WeightedVerdict, found: Diagnosis) -> Example:
    return Example(run.verdict.trajectory_id, found.step_id, found.evidence, found.explanation)


def _ranked(names: Iterable[str]) -> dict[str, int]:
    return dict(sorted(Counter(names).items(), key=lambda item: (-item[1], item[0])))


_BARS = "▁▂▃▄▅▆▇█"
_TOP = 10


def summary_sections(summary: Summary) -> Iterator[Section]:
    yield Section(counted(summary.runs, "run"), list(_overview(summary)))
    trends = any(pattern.trend for pattern in summary.patterns)
    yield Section(
        "Issues",
        header=(">Runs", ">Share" if summary.lower_bound else ">Rate", *[">Trend"] * trends, "Issue"),
        rows=[
            (f"{pattern.count:,}", percent(pattern.rate), *[_trend(pattern)] * trends, _described(pattern))
            for pattern in summary.patterns
        ],
        limit=_TOP,
    )
    if summary.ungrouped:
        yield Section(
            counted(summary.ungrouped, "ungrouped failure"),
            [GROUP_HINT],
            header=("Run", "Cause"),
            rows=[
                (_place(example), [one_line(example.explanation, 200), one_line(example.evidence, 160)])
                for example in summary.ungrouped_examples
            ],
        )
    yield _counts("Root causes", "Category", summary.categories)
    yield _counts("Policy violations", "Rule", summary.violations)
    yield _counts("Checks that could not be made", "Rule", summary.unchecked)
    yield _counts("Not evaluated, and left out of the rates", "Cause", summary.not_evaluated)
    rows = [(dimension, f"{score:.2f}") for dimension, score in summary.scores.items()]
    yield Section("Scores", header=("Dimension", ">Mean"), rows=rows)
    yield Section(
        "Efficiency per run",
        header=("Measure", ">Mean", ">Median", ">p90", ">p99", ">Most"),
        rows=[
            (name.replace("_", " "), *map(figure, (spread.mean, spread.p50, spread.p90, spread.p99, spread.max)))
            for name, spread in summary.efficiency.items()
            if spread.max
        ],
    )


def runs_as_csv(issues: Issues) -> str:
    """A row for each run, from which a pivot table gives any other view."""
    ranks = {issue.id: rank for rank, issue in enumerate(_largest_first(issues), 1)}
    dimensions = dimensions_of(issues.runs)
    header = (
        *("trajectory_id", "started_utc", "service", "agent", "version", "case_id", "outcome", "weight", "reason"),
        *("pattern_rank", "pattern", "category", "step_id", "evidence", "violations"),
        *(f"score_{dimension}" for dimension in dimensions),
        *MEASURES,
        *("judge", "judge_status", "judge_cost_usd", "severity", "confidence", "fix", "note"),
        *("issues", "issue_state", "label", "corrected"),
    )
    rows = (_row(run, issues, ranks, dimensions) for run in issues.runs)
    return to_csv(chain([header], rows))


def _row(
    run: WeightedVerdict, issues: Issues, ranks: Mapping[str, int], dimensions: Sequence[str]
) -> tuple[object, ...]:
    ids = issues.of_run.get(run.entry.key, ())
    first = issues.by_id[ids[0]] if ids else None
    pattern = (ranks[first.id], first.title) if first else (None, None)
    verdict = run.verdict
    steps = verdict.failure_steps
    root = (steps[0].step_id, steps[0].evidence) if steps else (None, None)
    return (
        *(verdict.trajectory_id, moment(verdict.start_ns) if verdict.start_ns else None),
        *(verdict.service, verdict.agent, verdict.version, verdict.case_id, verdict.outcome, run.weight),
        *(verdict.reason, *pattern, run.category, *root, " ".join(sorted(broken_rules(verdict)))),
        *map(verdict.scores.get, dimensions),
        *[measure(verdict.efficiency) for measure in MEASURES.values()],
        *(verdict.judge.name, verdict.judge.status, verdict.judge.cost_usd),
        *(verdict.severity, verdict.confidence, verdict.fix, OFFLINE_NOTE if is_offline(verdict) else None),
        *(" ".join(ids), first.state if first else "ungrouped" if run.failed else None),
        *(run.label and ("fail" if run.label.failed else "pass"), int(run.corrected)),
    )


def _overview(summary: Summary) -> Iterator[str]:
    if summary.first_ns and summary.last_ns:
        yield f"From {moment(summary.first_ns)} to {moment(summary.last_ns)} UTC"
    outcomes = [f"{count:,} {outcome.replace('_', ' ')}" for outcome, count in summary.outcomes.items() if count]
    yield f"Outcomes: {', '.join(outcomes) or 'none'}"
    if summary.lower_bound:
        yield summary.lower_bound
    elif summary.failure_rate:
        estimated = ", estimated from the runs that the judge sampled" if summary.sampled else ""
        evaluated = summary.runs - summary.outcomes["not_evaluated"]
        among = f" among the {counted(evaluated, 'evaluated run')}" if evaluated < summary.runs else ""
        yield f"Failure rate: {percent_range(summary.failure_rate)}{among}{estimated}"
    if summary.corrected:
        yield f"Corrected by labels: {counted(summary.corrected, 'run')}"
    if summary.needs_review:
        yield f"Marked for review: {summary.needs_review:,} (see trajeval label)"
    if summary.judges:
        yield f"Judge: {', '.join(summary.judges)}"
    if (spend := summary.spend).calls:
        unpriced = f", and an unknown price for {counted(spend.unpriced_runs, 'run')}" if spend.unpriced_runs else ""
        tokens = spend.input_tokens + spend.output_tokens
        yield f"Spend: {counted(spend.calls, 'call')}, {tokens:,} tokens, ${figure(spend.cost_usd)}{unpriced}"


def _described(pattern: FailurePattern) -> list[str]:
    example = pattern.examples[0]
    return [
        pattern.name,
        f"{pattern.id}: {pattern.state}, {pattern.severity} severity",
        f"Fix: {one_line(pattern.fix, 300)}" if pattern.fix else "",
        f"In {_place(example)}: {one_line(example.explanation, 200)}",
        f"Evidence: {one_line(example.evidence, 160)}" if example.evidence else "",
    ]


def _place(example: Example) -> str:
    return one_line(example.trajectory_id, 64) + (f" step {example.step_id}" if example.step_id else "")


def _trend(pattern: FailurePattern) -> list[str]:
    peak = max(pattern.by_period, default=0) or 1
    return ["".join(_BARS[-(-count * 7 // peak)] for count in pattern.by_period), pattern.trend or ""]


def _counts(title: str, what: str, counts: Mapping[str, int]) -> Section:
    rows = [(f"{count:,}", name) for name, count in counts.items()]
    return Section(title, header=(">Runs", what), rows=rows, limit=2 * _TOP)
