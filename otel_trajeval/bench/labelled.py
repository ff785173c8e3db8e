"""Runs with what people said of them."""

from dataclasses import dataclass

from otel_trajeval.model import Category, Step, Trajectory


@dataclass(frozen=True, slots=True)
class Truth:
    failed: bool
    steps: tuple[int, ...] = ()
    root: int | None = None
    category: Category | None = None
    """The root cause's."""
    note: str = ""


@dataclass(frozen=True, slots=True)
class LabelledRun:
    """The truth stays beside the trajectory, where no judge can see it."""

    trajectory: Trajectory
    truth: Truth
    messages: int | None = None
    """How many messages its log has, if the labels count messages. Otherwise they count steps."""

    @property
    def length(self) -> int:
        return self.messages or len(self.trajectory.steps)

    def position(self, step: Step) -> int:
        """Where the step is, as the labels count."""
        return (self.messages and step.source_index) or step.step_id


@dataclass(frozen=True, slots=True)
class DataSet:
    name: str
    runs: tuple[LabelledRun, ...]
