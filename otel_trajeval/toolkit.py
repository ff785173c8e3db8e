"""The files that settings name, loaded and checked once, at start-up."""

from collections.abc import Mapping
from dataclasses import dataclass

from otel_trajeval.judge.rubric import Rubric, load_rubric
from otel_trajeval.policy import Policy, load_policy
from otel_trajeval.privacy.redaction import Redactor
from otel_trajeval.serialize import Stages
from otel_trajeval.settings import Settings
from otel_trajeval.signals.profile import Profile, load_profile
from otel_trajeval.text.jsontext import fingerprint

# Settings that can change a verdict only where a model judges.
_MODEL_SETTINGS = {"budget", "sampling", "sample_share"}


@dataclass(frozen=True, eq=False)
class Toolkit:
    settings: Settings
    profile: Profile
    policy: Policy
    rubric: Rubric
    redactor: Redactor
    stages: Stages
    fingerprints: Mapping[str, str]

    @classmethod
    def load(cls, settings: Settings, stages: Stages | None = None) -> "Toolkit":
        stages = stages or Stages()
        profile, policy, rubric = (
            load_profile(settings.rules),
            load_policy(settings.policy),
            load_rubric(settings.rubric),
        )
        prints = {"rules": profile.fingerprint, "policy": policy.fingerprint}
        shaping = settings.model_dump(include={"judge", "max_failure_steps"})
        if settings.uses_model:
            prints["rubric"] = fingerprint(rubric.model_dump())
            shaping |= settings.model_dump(include=_MODEL_SETTINGS) | {"stages": stages}
        prints["evaluation"] = fingerprint([prints, shaping])
        return cls(settings, profile, policy, rubric, Redactor(settings), stages, prints)


class Toolkits:
    """One toolkit for each service that has settings of its own, and one for the rest."""

    def __init__(self, settings: Settings, stages: Stages | None = None) -> None:
        self._by_service = {
            service: Toolkit.load(settings.for_service(service), stages) for service in (None, *settings.services)
        }

    def of(self, service: str | None) -> Toolkit:
        return self._by_service.get(service) or self._by_service[None]

    def all(self) -> list[Toolkit]:
        return list(self._by_service.values())
