"""The step outputs of many runs. They are redacted on the way in, so nothing made from them holds a secret."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from otel_trajeval.model import StepType, Trajectory
from otel_trajeval.privacy.redaction import Redactor


class Output(NamedTuple):
    text: str
    type: StepType = "tool"
    name: str = ""
    failed: bool = False
    """Whether the telemetry itself recorded an error."""


@dataclass(frozen=True, slots=True)
class Corpus:
    outputs: Mapping[Output, int]
    """Each distinct output, and how often it came."""
    runs: int

    @property
    def size(self) -> int:
        return sum(self.outputs.values())


def gather(trajectories: Iterable[Trajectory], redactor: Redactor) -> Corpus:
    outputs: Counter[Output] = Counter()
    runs = 0
    for trajectory in trajectories:
        runs += 1
        for step in redactor.redact(trajectory).trajectory.steps:
            if (text := step.output or step.error or "").strip():
                outputs[Output(text, step.type, step.name, step.error is not None)] += 1
    return Corpus(outputs, runs)
