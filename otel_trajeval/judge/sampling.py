"""Which runs are worth a model call."""

from otel_trajeval.settings.evaluation import EvaluationSettings
from otel_trajeval.text.jsontext import digest


def sample_rate(settings: EvaluationSettings, *, suspicious: bool) -> float:
    if settings.sampling == "all" or (settings.sampling == "suspicious" and suspicious):
        return 1.0
    return settings.sample_share


def is_sampled(run_id: str, rate: float) -> bool:
    """The same answer on every machine. The id is hashed, as an upstream sampler may have chosen by its bits."""
    return int(digest(run_id)[:13], 16) < rate * 16**13
