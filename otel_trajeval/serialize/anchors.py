"""Anchors: the words that make a unit of a text relevant, and so worth keeping."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, filterfalse

from otel_trajeval.model import Trajectory
from otel_trajeval.serialize.logs import ALARMS
from otel_trajeval.serialize.parts import Kind, Part
from otel_trajeval.text.similarity import words

_REQUEST_CHARACTERS = 8000
_NEIGHBOURS = 3
_COMMON_WORDS = """a an and are as at be been but by can com could do for from has have here how http https i if in is
it its me my of on or our please s should so that the their there these they this to was we were what which will with
would www you your"""
_COMMON = frozenset(_COMMON_WORDS.split())
_ALARMS = frozenset(ALARMS) | {"failed", "cannot", "unable", "invalid", "warning", "blocked", "traceback"}
_OBLIGATIONS = frozenset({"must", "never", "only", "not", "cannot", "before", "always", "必须", "不得", "禁止"})
_NO_WORDS = frozenset[str]()
_FAMILIAR, _NOVEL = 0.7, 1.4


@dataclass(frozen=True, slots=True)
class Anchor:
    weights: Mapping[str, float]
    signals: Set[str] = _ALARMS
    """Words that make any unit worth a look."""
    boilerplate: Set[str] = frozenset()
    """Units that recur all over the run."""
    asked: Set[str] = frozenset()
    """The words that the step was given. A unit that only echoes them tells nothing."""
    shown_nearby: Set[str] = frozenset()
    """The words of a neighbouring text that shows the same thing anyway."""


class Anchors:
    """The request, the step's input, the statements around it, and the values that are used later."""

    def __init__(self, run: Trajectory, parts: Sequence[Part]) -> None:
        """`parts` are the run's story, in order: all but the system prompt and the tools' definitions."""
        self._run = run
        self._parts = parts
        self._places = {part: place for place, part in enumerate(parts)}

    def of(self, part: Part, vocabulary: Set[str]) -> Anchor:
        """Only the part's own words, its `vocabulary`, need a weight."""
        place = self._places.get(part)
        if place is None:
            # A system prompt or a tool's definition matters where it bears on what was asked and done.
            return Anchor(self._request | self._actions, _OBLIGATIONS)
        before = self._words[max(place - _NEIGHBOURS + 1, 0) : place]
        after = self._words[place + 1 : place + 1 + _NEIGHBOURS]
        weights = dict.fromkeys(vocabulary & self._request.keys(), 1.0)
        for word in {word for nearby in (*before, *after) for word in vocabulary & nearby}:
            weights[word] = weights.get(word, 0) + 1.5 / math.sqrt(self._spread[word])
        for word in self._last_use.keys() & (self._words[place] or words("".join(part.units))):
            if self._last_use[word] > place:
                weights[word] = weights.get(word, 0) + min(len(word), 6) * (1.5 if word in self._acted_on else 0.6)
        asked = _COMMON.union(self._request, *before[-1:]) if part.kind in (Kind.RESULT, Kind.NOTES) else _NO_WORDS
        return Anchor(weights, _ALARMS, self._boilerplate, asked, self._shown_nearby(place))

    def _shown_nearby(self, place: int) -> Set[str]:
        """Notes lead to the statement after them, and a result echoes its arguments."""
        part = self._parts[place]
        if part.kind is Kind.NOTES and place + 1 < len(self._parts):
            return self._words[place + 1]
        if place and self._parts[place - 1].kind is Kind.ARGUMENTS and self._parts[place - 1].source == part.source:
            return self._words[place - 1]
        return _NO_WORDS

    def novelty(self) -> dict[Part, float]:
        """A weight for each statement: more where it says something new, less where it rephrases earlier ones."""
        said: set[str] = set()
        weights = {}
        for place, part in enumerate(self._parts):
            if part.kind is Kind.STATEMENT and (found := self._words[place]):
                weights[part] = min(_FAMILIAR + 2 * len(found - said) / len(found), _NOVEL)
                said |= found
        return weights

    @cached_property
    def _words(self) -> list[Set[str]]:
        return [_NO_WORDS if part.kind is Kind.RESULT else _words_of("".join(part.units)) for part in self._parts]

    @cached_property
    def _spread(self) -> Counter[str]:
        """How many parts have each word."""
        return Counter(chain.from_iterable(self._words))

    @cached_property
    def _last_use(self) -> dict[str, int]:
        """For each id or figure, the place of the last statement or call that has it."""
        return {
            word: place
            for place, part in enumerate(self._parts)
            if part.kind is not Kind.NOTES
            for word in filterfalse(str.isalpha, self._words[place])
            if len(word) > 1
        }

    @cached_property
    def _acted_on(self) -> set[str]:
        calls = (self._words[place] for place, part in enumerate(self._parts) if part.kind is Kind.ARGUMENTS)
        return set(chain.from_iterable(calls))

    @cached_property
    def _boilerplate(self) -> set[str]:
        counts = Counter(chain.from_iterable(part.units for part in self._parts))
        return {unit for unit, count in counts.items() if count > 2}

    @cached_property
    def _request(self) -> dict[str, float]:
        """Every message of the user counts, since this turn's may be just "yes"."""
        run = self._run
        messages = (step.output[:1000] for step in (*run.earlier_steps, *run.steps) if step.type == "user")
        return dict.fromkeys(_words_of(" ".join([run.task, *messages])[:_REQUEST_CHARACTERS]), 1.0)

    @cached_property
    def _actions(self) -> dict[str, float]:
        """The words in the names of the tools that were called. Those that write count most."""
        weights: dict[str, float] = {}
        for name, effect in dict.fromkeys((step.name, step.effect) for step in self._run.tool_steps):
            for word in _words_of(f"{name} {name.replace('_', ' ')}"):
                weights[word] = max(weights.get(word, 0), 3.0 if effect == "write" else 1.0)
        return weights


def _words_of(text: str) -> set[str]:
    return set(words(text)) - _COMMON
