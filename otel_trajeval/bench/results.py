"""One method's figures on one data set: a row of the tables."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from otel_trajeval.bench.labelled import DataSet
from otel_trajeval.bench.metrics import Rate, score
from otel_trajeval.bench.prediction import Prediction


@dataclass(frozen=True, slots=True)
class Trial:
    method: str
    predictions: Sequence[Prediction]
    """One for each run of the data set, in its order."""
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Result:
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


def summarise(data: DataSet, trial: Trial) -> Result:
    pairs = [(run.truth, said) for run, said in zip(data.runs, trial.predictions, strict=True) if not said.failure]
    named = [len(said.blames) for truth, said in pairs if truth.failed]
    calls = [call for said in trial.predictions for call in said.calls]
    costs = [call.cost_usd for call in calls if call.cost_usd is not None]
    metrics = score(pairs)
    if any(named) and not any(blame.category for _, said in pairs for blame in said.blames):
        metrics["category"] = None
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
    )
