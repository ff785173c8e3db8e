"""How much of a step's output its tool or agent had not given before."""

from collections import defaultdict

from otel_trajeval.model import Step
from otel_trajeval.text.similarity import words

_HEAD = 8000


class Novelty:
    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = defaultdict(set)

    def of(self, step: Step) -> float:
        """The share of its words that are new. What was cut may have been new, so a cut step counts as all new."""
        said = set(words(step.output[:_HEAD]))
        seen = self._seen[step.name]
        new = len(said - seen)
        seen |= said
        return 1.0 if step.output_lost or len(step.output) > _HEAD else new / max(len(said), 1)
