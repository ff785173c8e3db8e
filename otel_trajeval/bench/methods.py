"""The judge and its baselines, each tried on every run of a data set."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from operator import itemgetter

from otel_trajeval.bench.baselines import evenly_spaced, status_only
from otel_trajeval.bench.labelled import DataSet, LabelledRun
from otel_trajeval.bench.plain import ask_plainly
from otel_trajeval.bench.prediction import Blame, Prediction, predict
from otel_trajeval.bench.results import Trial
from otel_trajeval.bench.turns import split_turns
from otel_trajeval.evaluator import Evaluator
from otel_trajeval.judge.client import Allowance, JudgeClient
from otel_trajeval.model import JudgeRun, Trajectory
from otel_trajeval.serialize import Stages
from otel_trajeval.settings import Settings

Split = Callable[[Trajectory], Iterable[tuple[int, Trajectory]]]


@dataclass(frozen=True)
class Bench:
    settings: Settings
    without: Sequence[str] = ()
    """Names of Stages to switch off."""
    plain: bool = False
    per_turn: bool = False
    advance: Callable[[], None] = lambda: None
    """Called each time that a run has been judged."""

    def trials(self, data: DataSet) -> list[Trial]:
        # Every run is judged, and none of it reaches the store that production uses.
        settings = self.settings.model_copy(update={"store": None, "sampling": "all", "services": {}})
        offline, marked = self._judged(data, "offline", settings.model_copy(update={"judge": "offline"}), _whole)
        name = settings.judge + (f" without {', '.join(self.without)}" if self.without else "")
        trials = [self._judged(data, name, settings, _whole)[0]] if settings.uses_model else [offline]
        if self.per_turn and any(len(list(split_turns(run.trajectory))) > 1 for run in data.runs):
            trials.append(self._judged(data, f"{name}, per turn", settings, split_turns)[0])
        if self.plain:
            trials.append(self._plain(data, marked))
        if settings.uses_model:
            trials.append(offline)
        limit = settings.max_failure_steps
        trials.append(Trial("status only", [status_only(*pair, limit) for pair in zip(data.runs, marked, strict=True)]))
        trials += [Trial(f"{n} evenly spaced", [evenly_spaced(run, n) for run in data.runs]) for n in (3, 5)]
        return trials

    def _judged(self, data: DataSet, name: str, settings: Settings, split: Split) -> tuple[Trial, list[Trajectory]]:
        """The trial, and the marked and redacted trajectories that it judged."""
        blames: list[list[Blame]] = [[] for _ in data.runs]
        calls: list[list[JudgeRun]] = [[] for _ in data.runs]
        seen = []
        parts = ((at, *part) for at, run in enumerate(data.runs) for part in split(run.trajectory))
        with Evaluator(settings, stages=Stages(**dict.fromkeys(self.without, False))) as evaluator:
            started = time.perf_counter()
            for (at, offset, _), evaluation in evaluator.evaluate_each(parts, itemgetter(2)):
                run, verdict = data.runs[at], evaluation.verdict
                for failure in verdict.failure_steps:
                    position = run.position(run.trajectory.steps[offset + failure.step_id - 1])
                    blames[at].append(Blame(position, failure.category, failure.rule, failure.explanation))
                if settings.uses_model:
                    calls[at].append(verdict.judge)
                seen.append(evaluation.trajectory)
                self.advance()
        predictions = [
            predict(said, settings.max_failure_steps, made) for said, made in zip(blames, calls, strict=True)
        ]
        return Trial(name, predictions, time.perf_counter() - started), seen

    def _plain(self, data: DataSet, redacted: Sequence[Trajectory]) -> Trial:
        with (
            closing(Allowance(self.settings)) as allowance,
            ThreadPoolExecutor(self.settings.judge_concurrency) as pool,
        ):
            client = JudgeClient(self.settings, allowance)

            def ask(run: LabelledRun, trajectory: Trajectory) -> Prediction:
                prediction = ask_plainly(run, trajectory, client, self.settings)
                self.advance()
                return prediction

            started = time.perf_counter()
            predictions = list(pool.map(ask, data.runs, redacted))
        return Trial("plain prompt", predictions, time.perf_counter() - started)


def _whole(trajectory: Trajectory) -> Iterator[tuple[int, Trajectory]]:
    yield 0, trajectory
