"""A profile under revision: the rules that it began with, those admitted since, and those refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from otel_trajeval.mining.trial import Refused, Trial
from otel_trajeval.signals.profile import MAX_RULES, Profile
from otel_trajeval.signals.rules import Rule
from otel_trajeval.text.safe import one_line


@dataclass(frozen=True, slots=True)
class Refusal:
    rule: str
    reason: str


class Revision:
    def __init__(self, profile: Profile, trial: Trial) -> None:
        self.profile = profile
        self.admitted: dict[str, Rule] = {}
        self.refusals: list[Refusal] = []
        self._trial = trial

    def propose(self, proposal: Mapping[str, Any]) -> None:
        """A proposal with an existing rule's id changes the fields that it gives."""
        rules = {rule.id: rule for rule in self.profile.rules}
        name = str(proposal.get("id"))
        try:
            rule = self._trial.admit({**(rules[name].model_dump() if name in rules else {}), **proposal})
            if len(rules) >= MAX_RULES and name not in rules:
                raise Refused(f"the profile already has {MAX_RULES:,} rules")
            self.profile = Profile((rules | {name: rule}).values())
        except (Refused, ValueError) as error:
            self.refusals.append(Refusal(one_line(name, 80), one_line(str(error), 300)))
        else:
            self.admitted[name] = rule
