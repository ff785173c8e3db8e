"""What a judge must beat: guessing, and the rule profile alone."""

from otel_trajeval.bench.labelled import LabelledRun
from otel_trajeval.bench.prediction import Blame, Prediction, predict
from otel_trajeval.model import Trajectory


def evenly_spaced(run: LabelledRun, count: int) -> Prediction:
    positions = (max(round(run.length * part / (count + 1)), 1) for part in range(1, count + 1))
    return predict(map(Blame, positions), count)


def status_only(run: LabelledRun, marked: Trajectory, limit: int) -> Prediction:
    """The paper's variant without a model: the steps that are marked as warnings or errors."""
    blames = (
        Blame(run.position(step), next(iter(step.matches[0].categories), None), step.matches[0].rule)
        for step in marked.steps
        if step.matches
    )
    return predict(blames, limit)
