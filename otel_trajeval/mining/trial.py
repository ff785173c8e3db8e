"""A proposed rule is compiled, timed and tried on the corpus before it may join a profile."""

import random
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from pydantic import ValidationError

from otel_trajeval.disk.yaml_file import explain
from otel_trajeval.mining.corpus import Corpus
from otel_trajeval.signals.profile import Profile
from otel_trajeval.signals.rules import Rule
from otel_trajeval.text.safe import one_line

NEARLY_EVERYTHING = 0.8
MIN_BYTES_PER_SECOND = 2_000_000
EXAMPLES = 3
EXAMPLE_CHARACTERS = 200

_SECONDS_PER_OUTPUT = 0.0002
_SECONDS_TO_WARM_UP = 0.1
_PROBES, _WORDS_PER_PROBE = 100, 600


class Refused(Exception):
    """Its message is the reason."""


@dataclass(frozen=True)
class Trial:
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
        pace = _Pace()
        for output, count in self.corpus.outputs.items():
            if output.type in rule.scope:
                in_scope += count
                for match in profile.match(output.text, output.type, output.name):
                    support += count
                    if len(examples) < EXAMPLES:
                        examples[one_line(match.quote, EXAMPLE_CHARACTERS)] = None
                pace.keep(output.text)
        if not support:
            raise Refused(f"it matches nothing among the {in_scope:,} outputs in its scope")
        if support > NEARLY_EVERYTHING * in_scope:
            raise Refused(f"it matches nearly everything: {support:,} of the {in_scope:,} outputs in its scope")
        return rule.model_copy(update={"support": support, "examples": tuple(examples)})

    def _time(self, rule: Rule) -> None:
        unconditional = Profile(
            [Rule.model_validate(rule.model_dump(include={"id", "status", "patterns", "exclusions"}))]
        )
        pace = _Pace()
        for text in self._probes:
            unconditional.match(text)
            pace.keep(text)

    @cached_property
    def _probes(self) -> list[str]:
        """Long, varied texts in the corpus's words. A small corpus alone would not show a pattern to be slow."""
        vocabulary, rng = list(islice(self._words(), 50_000)), random.Random(0)
        return [" ".join(rng.choices(vocabulary, k=_WORDS_PER_PROBE)) for _ in range(_PROBES)]

    def _words(self) -> Iterator[str]:
        for output in self.corpus.outputs:
            yield from (word[:40] for word in output.text.split(maxsplit=200))


class _Pace:
    """Stops a rule as soon as it falls behind, so that a slow one cannot hold up the mining either."""

    def __init__(self) -> None:
        self._deadline = time.thread_time() + _SECONDS_TO_WARM_UP

    def keep(self, text: str) -> None:
        self._deadline += _SECONDS_PER_OUTPUT + len(text.encode(errors="replace")) / MIN_BYTES_PER_SECOND
        if time.thread_time() > self._deadline:
            speed = f"{MIN_BYTES_PER_SECOND / 1e6:g} MB/s"
            raise Refused(f"it is slow, under {speed}. Counts such as .{{0,500}} are the usual cause")
