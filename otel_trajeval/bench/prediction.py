"""What one method says of one run."""

from collections.abc import Iterable
from dataclasses import dataclass

from otel_trajeval.model import Category, JudgeRun


@dataclass(frozen=True, slots=True)
class Blame:
    position: int
    """As the labels count."""
    category: Category | None = None
    rule: str | None = None
    explanation: str = ""


@dataclass(frozen=True, slots=True)
class Prediction:
    blames: tuple[Blame, ...] = ()
    """Root cause first."""
    calls: tuple[JudgeRun, ...] = ()
    """The record of each time that a model was wanted."""

    @property
    def failure(self) -> str | None:
        """Why the model gave no answer, if it gave none. Such a run counts neither for nor against the method."""
        return next((call.status for call in self.calls if call.status != "ok"), None)


def predict(blames: Iterable[Blame], limit: int, calls: Iterable[JudgeRun] = ()) -> Prediction:
    """Several steps can come from one message, which is then named once."""
    distinct: dict[int, Blame] = {}
    for blame in blames:
        distinct.setdefault(blame.position, blame)
    answered = tuple(calls)
    usable = all(call.status == "ok" for call in answered)
    return Prediction(tuple(distinct.values())[:limit] if usable else (), answered)
