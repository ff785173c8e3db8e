"""Scores each method's predictions against the labels, with bootstrap intervals, and lays out the results."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from otel_trajeval.bench.datasets import DataSet, LabelledRun
from otel_trajeval.model import Category, JudgeRun, Role
from otel_trajeval.reports import Estimate, Section, proportion
from otel_trajeval.util.text import counted


@dataclass(frozen=True, slots=True)
class Blame:
    """A step that a method blames."""

    position: int
    """As the labels count."""
    category: Category | None = None
    rule: str | None = None
    explanation: str = ""
    role: Role | None = None


@dataclass(frozen=True, slots=True)
class Prediction:
    """What one method says of one run."""

    blames: tuple[Blame, ...] = ()
    """Root cause first."""
    calls: tuple[JudgeRun, ...] = ()
    """The record of each time that a model was wanted."""
    for_review: bool | None = None
    """Whether the run was marked for review. None for a method that marks no run."""
    undecided: bool | None = None
    """Whether the judge needed cut steps and named no failure. Such a run counts as one with no finding."""

    @property
    def failure(self) -> str | None:
        """Why the model gave no answer, if it gave none. Such a run counts neither for nor against the method."""
        return next((call.status for call in self.calls if call.status != "ok"), None)


def predict(blames: Iterable[Blame], limit: int, calls: Iterable[JudgeRun] = ()) -> Prediction:
    """Make a prediction of at most `limit` blames. Several steps can come from one message, which is named once."""
    distinct: dict[int, Blame] = {}
    for blame in blames:
        distinct.setdefault(blame.position, blame)
    answered = tuple(calls)
    usable = all(call.status == "ok" for call in answered)
    return Prediction(tuple(distinct.values())[:limit] if usable else (), answered)


GROUP_GAP = 7
RESAMPLES = 1000
METRICS = {
    "detected": "Detected",
    "false_alarms": "False alarms",
    "align_1": "Align@1",
    "align_3": "Align@3",
    "precision_1": "Precision@1",
    "root_0": "Root exact",
    "root_1": "Root@1",
    "root_3": "Root@3",
    "root_top_3": "Root in top 3",
    "category": "Category",
}
WORKLOAD = {"for_review": "For review", "undecided": "Undecided"}
"""The shares of all runs that are left to a person."""
PLAIN = "plain prompt"
_OF_THE_ROOT = ("root_0", "root_1", "root_3", "root_top_3", "category")
_PAIRED = ("detected", "false_alarms", "root_1", "root_top_3", "precision_1")


@dataclass(frozen=True, slots=True)
class Rate(Estimate):
    """An estimated share, with the counts behind it."""

    hits: int
    total: int


def score(pairs: Sequence[tuple[LabelledRun, Prediction]]) -> dict[str, Rate | None]:
    """Compute every metric. One that no run bears on is None."""
    counts: dict[str, list[tuple[int, int]]] = {name: [] for name in METRICS | WORKLOAD}
    for run, prediction in pairs:
        for name, hits, total in _counts(run, prediction):
            if total:
                counts[name].append((hits, total))
    return {name: _rate(runs) if runs else None for name, runs in counts.items()}


def groups(steps: Sequence[int]) -> list[list[int]]:
    """Group labelled steps. Those at most GROUP_GAP apart count as one failure."""
    found: list[list[int]] = []
    for step in sorted(steps):
        if found and step - found[-1][-1] <= GROUP_GAP:
            found[-1].append(step)
        else:
            found.append([step])
    return found


def _counts(run: LabelledRun, prediction: Prediction) -> Iterator[tuple[str, int, int]]:
    label, named = run.label, [blame.position for blame in prediction.blames]
    yield "detected" if label.failed else "false_alarms", bool(named), 1
    if named and label.step_ids:
        failures = groups(label.step_ids)
        for k in (1, 3):
            yield f"align_{k}", sum(_near(group, named, k) for group in failures), len(failures)
        yield "precision_1", sum(_near([position], label.step_ids, 1) for position in named), len(named)
    if run.root is not None:
        for k in (0, 1, 3):
            yield f"root_{k}", _near([run.root], named[:1], k), 1
        yield "root_top_3", _near([run.root], named[:3], 1), 1
    for name, flag in ("for_review", prediction.for_review), ("undecided", prediction.undecided):
        if flag is not None:
            yield name, flag, 1
    if label.category:
        yield "category", bool(named) and prediction.blames[0].category == label.category, 1


def _near(these: Sequence[int], those: Sequence[int], k: int) -> bool:
    return any(abs(this - that) <= k for this in these for that in those)


def _rate(runs: Sequence[tuple[int, int]]) -> Rate:
    """Estimate a share by seeded bootstrap. Whole runs are resampled, since a run's steps are not independent."""
    hits, total = map(sum, zip(*runs, strict=True))
    low, high = _interval(part / whole for part, whole in _resampled(runs))
    # Where every run agrees, resampling would claim certainty.
    if low == high and (wilson := proportion([part / whole for part, whole in runs])):
        low, high = wilson.low, wilson.high
    return Rate(hits / total, low, high, hits, total)


def differences(runs: Sequence[tuple[LabelledRun, Prediction, Prediction]]) -> dict[str, Estimate]:
    """Estimate by how much the first predictions' metrics exceed the second's. Both are resampled on the same runs."""
    counted_runs = [
        [{name: (hits, total) for name, hits, total in _counts(run, said)} for said in both] for run, *both in runs
    ]
    found = {}
    for name in _PAIRED:
        rows = [(*one.get(name, (0, 0)), *other.get(name, (0, 0))) for one, other in counted_runs]
        rows = [row for row in rows if any(row)]
        if any(row[1] for row in rows) and any(row[3] for row in rows):
            sums = [tuple(map(sum, zip(*rows, strict=True))), *_resampled(rows)]
            value, *resampled = (a / of_a - b / of_b for a, of_a, b, of_b in sums if of_a and of_b)
            found[name] = Estimate(value, *_interval(resampled))
    return found


def _resampled(rows: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """Yield the sums of the columns in each seeded resample of the rows."""
    generator = random.Random(0)
    for _ in range(RESAMPLES):
        yield tuple(map(sum, zip(*generator.choices(rows, k=len(rows)), strict=True)))


def _interval(values: Iterable[float]) -> tuple[float, float]:
    ordered = sorted(values)
    return ordered[len(ordered) // 40], ordered[-1 - len(ordered) // 40]


@dataclass(frozen=True, slots=True)
class Trial:
    """One method's predictions on one data set."""

    method: str
    predictions: Sequence[Prediction]
    """One for each run of the data set, in its order."""
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Result:
    """One method's figures on one data set. `bench --format json` prints it as it is."""

    dataset: str
    method: str
    runs: int
    """Those that were judged. The rest are in `judge_failures`, by cause, and in no metric."""
    judge_failures: Mapping[str, int]
    metrics: Mapping[str, Rate | None]
    steps_named: float | None
    """On average, for a failed run."""
    calls: int
    cached: int
    """Replies that came from the cache, at no cost in tokens."""
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    seconds: float
    characters: float | None
    """The mean length of a run's prompts, over all runs, answered or not."""
    versus_plain: Mapping[str, Estimate]
    """A model judge's lead over the plain prompt in each main metric, on the runs that both answered."""


def summarise(data: DataSet, trials: Sequence[Trial]) -> list[Result]:
    """Score each method, and compare those that ask a model with the plain prompt, if it was tried."""
    plain = next((trial for trial in trials if trial.method == PLAIN), None)
    return [_result(data, trial, None if trial is plain else plain) for trial in trials]


def _result(data: DataSet, trial: Trial, plain: Trial | None) -> Result:
    pairs = [(run, said) for run, said in zip(data.runs, trial.predictions, strict=True) if not said.failure]
    named = [len(said.blames) for run, said in pairs if run.label.failed]
    calls = [call for said in trial.predictions for call in said.calls]
    costs = [call.cost_usd for call in calls if call.cost_usd is not None]
    metrics = score(pairs)
    if any(named) and not any(blame.category for _, said in pairs for blame in said.blames):
        metrics["category"] = None
    both = zip(data.runs, trial.predictions, plain.predictions, strict=True) if plain and calls else ()
    return Result(
        dataset=data.name,
        method=trial.method,
        runs=len(pairs),
        judge_failures=dict(Counter(said.failure for said in trial.predictions if said.failure)),
        metrics=metrics,
        steps_named=fmean(named) if named else None,
        calls=sum(call.calls for call in calls),
        cached=sum(call.cached for call in calls),
        input_tokens=sum(call.input_tokens for call in calls),
        output_tokens=sum(call.output_tokens for call in calls),
        cost_usd=sum(costs) if len(costs) == len(calls) else None,
        seconds=round(trial.seconds, 3),
        characters=sum(call.characters for call in calls) / len(data.runs) if calls else None,
        versus_plain=differences([(run, one, other) for run, one, other in both if not (one.failure or other.failure)]),
    )


LEGEND = (
    "Percentages, over their 95% bootstrap intervals. Align counts only detected runs and rewards guessing: "
    "read it beside Precision, Root and Steps (named in a failed run)."
)


def result_sections(data: DataSet, results: Sequence[Result]) -> Iterator[Section]:
    """Lay out a data set's results as tables: accuracy, the lead over the plain prompt, workload and cost."""
    failed = [run for run in data.runs if run.label.failed]
    failures = sum(len(groups(run.label.step_ids)) for run in failed)
    sizes = [sum(len(step.input) + len(step.output) for step in run.trajectory.steps) for run in data.runs]
    lines = [
        f"{counted(len(failed), 'failed run')} with {counted(failures, 'group')} of labelled steps, "
        f"and {len(data.runs) - len(failed)} successful. A run averages {fmean(sizes):,.0f} characters."
    ]
    for result in results:
        if result.judge_failures:
            causes = ", ".join(f"{count} {cause}" for cause, count in result.judge_failures.items())
            lines.append(f"{result.method} gave no answer on some runs, which its figures leave out: {causes}.")
    shown = [name for name in METRICS if any(result.metrics[name] for result in results)]
    general = [name for name in shown if name not in _OF_THE_ROOT]
    yield Section(
        data.name,
        lines,
        header=("Method", *(f">{METRICS[name]}" for name in general), ">Steps"),
        rows=[
            [each.method, *(_rate_cell(each.metrics[name]) for name in general), _number(each.steps_named, ".1f")]
            for each in results
        ],
    )
    if of_the_root := [name for name in shown if name in _OF_THE_ROOT]:
        yield Section(
            "Root cause",
            header=("Method", *(f">{METRICS[name]}" for name in of_the_root)),
            rows=[[each.method, *(_rate_cell(each.metrics[name]) for name in of_the_root)] for each in results],
        )
    if compared := [result for result in results if result.versus_plain]:
        yield Section(
            "Points above the plain prompt, paired by run",
            header=("Method", *(f">{METRICS[name]}" for name in _PAIRED)),
            rows=[[each.method, *(_lead_cell(each.versus_plain.get(name)) for name in _PAIRED)] for each in compared],
        )
    yield Section(
        "Workload",
        header=("Method", ">Characters / run", *(f">{title}" for title in WORKLOAD.values())),
        rows=[
            [each.method, _number(each.characters, ",.0f"), *(_rate_cell(each.metrics[name]) for name in WORKLOAD)]
            for each in results
            if each.seconds
        ],
    )
    yield Section(
        "Cost",
        header=(
            "Method",
            ">Calls",
            ">Cached",
            ">Tokens in / run",
            ">Tokens out / run",
            ">Total cost",
            ">Seconds / run",
        ),
        rows=[_costs(result, len(data.runs)) for result in results if result.seconds],
    )


def _rate_cell(rate: Rate | None) -> list[str]:
    return ["–"] if rate is None else [f"{100 * rate.value:.1f}", f"{100 * rate.low:.0f}–{100 * rate.high:.0f}"]


def _lead_cell(lead: Estimate | None) -> list[str]:
    return ["–"] if lead is None else [f"{100 * lead.value:+.1f}", f"{100 * lead.low:+.0f} to {100 * lead.high:+.0f}"]


def _costs(result: Result, runs: int) -> list[str]:
    """Make a row of the cost table. Tokens are averaged over paid calls, since a cached reply records none."""
    bought = runs * result.calls / (result.calls + result.cached) if result.calls else 0
    tokens = [
        _number(count / bought if bought else None, ",.0f") for count in (result.input_tokens, result.output_tokens)
    ]
    cost = "unknown" if result.cost_usd is None else f"${result.cost_usd:.2f}"
    return [result.method, str(result.calls), str(result.cached), *tokens, cost, f"{result.seconds / runs:.3f}"]


def _number(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)
