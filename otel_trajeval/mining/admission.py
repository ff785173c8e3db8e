"""Admits proposed rules to a profile after trying them on the corpus, and writes that profile as YAML."""

import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from otel_trajeval.mining.clusters import Corpus
from otel_trajeval.signals import MAX_RULES, MinedOn, Profile, ProfileFile, Rule, load_profile, shipped_names
from otel_trajeval.util.text import one_line
from otel_trajeval.util.yaml import YamlFile, explain

NEARLY_EVERYTHING = 0.8
MIN_BYTES_PER_SECOND = 2_000_000
"""A slower rule is refused, since it would run on every output of every run."""
EXAMPLES = 3
EXAMPLE_CHARACTERS = 200

_SECONDS_PER_OUTPUT = 0.0002
_SECONDS_TO_WARM_UP = 0.1
_PROBES, _WORDS_PER_PROBE = 100, 600


class Refused(Exception):
    """A proposed rule may not join the profile. The message is the reason."""


@dataclass(frozen=True)
class RuleTrial:
    """Compiles and times a proposed rule, and tries it on the corpus."""

    corpus: Corpus

    def admit(self, proposal: Mapping[str, Any]) -> Rule:
        """The rule, with its support and examples. Raises Refused."""
        try:
            rule = Rule.model_validate(proposal)
            profile = Profile([rule])
        except ValidationError as error:
            raise Refused(explain(error, Rule)[1].rstrip(".")) from None
        except ValueError as error:
            raise Refused(str(error)) from None
        self._time(rule)
        support = in_scope = 0
        examples: dict[str, None] = {}
        limit = _SpeedLimit()
        for output, count in self.corpus.outputs.items():
            if output.type in rule.scope:
                in_scope += count
                for match in profile.match(output.text, output.type, output.name):
                    support += count
                    if len(examples) < EXAMPLES:
                        examples[one_line(match.quote, EXAMPLE_CHARACTERS)] = None
                limit.check(output.text)
        if not support:
            raise Refused(f"it matches nothing among the {in_scope:,} outputs in its scope")
        if support > NEARLY_EVERYTHING * in_scope:
            raise Refused(f"it matches nearly everything: {support:,} of the {in_scope:,} outputs in its scope")
        return rule.model_copy(update={"support": support, "examples": tuple(examples)})

    def _time(self, rule: Rule) -> None:
        unconditional = Profile(
            [Rule.model_validate(rule.model_dump(include={"id", "status", "patterns", "exclusions"}))]
        )
        limit = _SpeedLimit()
        for text in self._probes:
            unconditional.match(text)
            limit.check(text)

    @cached_property
    def _probes(self) -> list[str]:
        """Long, varied texts in the corpus's words. A small corpus alone would not show a pattern to be slow."""
        vocabulary, rng = list(islice(self._words(), 50_000)), random.Random(0)
        return [" ".join(rng.choices(vocabulary, k=_WORDS_PER_PROBE)) for _ in range(_PROBES)]

    def _words(self) -> Iterator[str]:
        for output in self.corpus.outputs:
            yield from (word[:40] for word in output.text.split(maxsplit=200))


class _SpeedLimit:
    """Stops a rule as soon as it is too slow, so that it cannot hold up the mining either."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + _SECONDS_TO_WARM_UP

    def check(self, text: str) -> None:
        self._deadline += _SECONDS_PER_OUTPUT + len(text.encode(errors="replace")) / MIN_BYTES_PER_SECOND
        if time.thread_time() > self._deadline:
            speed = f"{MIN_BYTES_PER_SECOND / 1e6:g} MB/s"
            raise Refused(f"it is slow, under {speed}. Counts such as .{{0,500}} are the usual cause")


@dataclass(frozen=True, slots=True)
class RejectedRule:
    rule: str
    reason: str


class ProfileBuilder:
    """A profile that is being added to, with the rules admitted and refused so far."""

    def __init__(self, profile: Profile, trial: RuleTrial) -> None:
        self.profile = profile
        self.admitted: dict[str, Rule] = {}
        self.refusals: list[RejectedRule] = []
        self._trial = trial

    def propose(self, proposal: Mapping[str, Any]) -> None:
        """Admit or refuse a rule. A proposal with an existing rule's id changes the fields that it gives."""
        rules = {rule.id: rule for rule in self.profile.rules}
        name = str(proposal.get("id"))
        try:
            rule = self._trial.admit({**(rules[name].model_dump() if name in rules else {}), **proposal})
            if len(rules) >= MAX_RULES and name not in rules:
                raise Refused(f"the profile already has {MAX_RULES:,} rules")
            self.profile = Profile((rules | {name: rule}).values())
        except (Refused, ValueError) as error:
            self.refusals.append(RejectedRule(one_line(name, 80), one_line(str(error), 300)))
        else:
            self.admitted[name] = rule


def starting_point(spec: str | None) -> ProfileFile:
    """The profile to add to, written so that it refers to no other file and can be saved anywhere."""
    profile, spec = load_profile(spec), spec or "default"
    if spec in shipped_names():
        return ProfileFile(extends=spec)
    written = YamlFile.read(Path(spec)).parse(ProfileFile)
    if written.extends in (None, *shipped_names()):
        return written
    return ProfileFile(description=written.description, rules=profile.rules)


def profile_text(start: ProfileFile, admitted: Mapping[str, Rule], mined_on: MinedOn) -> str:
    """Write the mined profile as YAML, for a person to review."""
    rules = {rule.id: rule for rule in start.rules} | dict(admitted)
    document = start.model_dump(mode="json", exclude_defaults=True, exclude={"rules", "mined_on"})
    document["rules"] = [rule.model_dump(mode="json", exclude_unset=True, exclude_none=True) for rule in rules.values()]
    for rule in document["rules"]:
        for key in [key for key, value in rule.items() if value in ([], "")]:
            del rule[key]
    return (
        _yaml(document)
        + "\n# Hashes of the traffic that this was mined on, for `trajeval rules check`.\n"
        + _yaml({"mined_on": mined_on.model_dump(mode="json")})
    )


def _yaml(document: object) -> str:
    return yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=1000)
