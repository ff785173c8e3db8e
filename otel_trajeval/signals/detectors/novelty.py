"""How much of a step's output its tool or agent had not given before."""

from collections import defaultdict

from otel_trajeval.model import Step
from otel_trajeval.signals.sources import shows_media

_HEAD = 20_000


class Novelty:
    def __init__(self) -> None:
        self._seen: dict[str, set[str]] = defaultdict(set)

    def of(self, step: Step) -> float:
        """The share of its words that are new. What we cannot see, being cut or an image, may have been all new."""
        said = set(step.output[:_HEAD].split())
        seen = self._seen[step.name]
        new = len(said - seen)
        seen |= said
        unseen = step.output_lost or len(step.output) > _HEAD or shows_media(step.output)
        return 1.0 if unseen else new / max(len(said), 1)
