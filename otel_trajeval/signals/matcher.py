"""Every rule of a profile tried on an output in one pass."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import re2

from otel_trajeval.model import RuleMatch, StepType
from otel_trajeval.signals.rules import Rule, compile_pattern, line_wise, pattern_options

QUOTE_BYTES = 240
_QUOTE_LEAD = 80


class Matcher:
    """Raises ValueError if the rules are too large to compile together."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = sorted(rules, key=lambda rule: (-rule.priority, rule.status != "error"))
        self._applicable = lru_cache(maxsize=1024)(self._applicable_to)
        # Rules for short outputs have a set of their own, which keeps the pass over long ones fast.
        self._longest_short = max((rule.max_length or 0 for rule in self._rules), default=0)
        self._for_short = _PatternSet(self._rules)
        self._for_long = _PatternSet([rule for rule in self._rules if rule.max_length is None])

    def match(self, text: str, type: StepType = "tool", name: str = "") -> tuple[RuleMatch, ...]:
        """The rules that match the output of such a step, highest priority first."""
        rules = self._applicable(type, name)
        if not (text and rules):
            return ()
        data = text.encode(errors="replace")
        patterns = self._for_short if len(text) <= self._longest_short else self._for_long
        found = patterns.found_in(data)
        if not found:
            return ()
        return tuple(
            RuleMatch(rule.id, rule.status, rule.categories, patterns.quote(pattern, data))
            for rule in rules
            if len(text) <= (rule.max_length or len(text))
            and (pattern := next(filter(found.__contains__, rule.patterns), None))
            and found.isdisjoint(rule.exclusions)
        )

    def _applicable_to(self, type: StepType, name: str) -> list[Rule]:
        def named(patterns: Sequence[str]) -> bool:
            return any(compile_pattern(pattern).search(name.encode(errors="replace")) for pattern in patterns)

        return [
            rule
            for rule in self._rules
            if type in rule.scope and (not rule.names or named(rule.names)) and not named(rule.exclude_names)
        ]


class _PatternSet:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._patterns = list(dict.fromkeys(p for rule in rules for p in (*rule.patterns, *rule.exclusions)))
        self._compiled = lru_cache(maxsize=None)(compile_pattern)
        self._set = re2.Set.SearchSet(pattern_options())
        try:
            for pattern in self._patterns:
                self._set.Add(line_wise(pattern))
            self._set.Compile()
        except re2.error:
            raise ValueError("the patterns are too large to compile together. Shorten their {m,n} counts") from None

    def found_in(self, data: bytes) -> set[str]:
        return {self._patterns[index] for index in self._set.Match(data) or ()}

    def quote(self, pattern: str, data: bytes) -> str:
        """The line on which the match ends. A stack trace gives its cause last."""
        start, end = self._compiled(pattern).search(data).span()
        end = start + len(data[start:end].rstrip())
        line_start = data.rfind(b"\n", 0, end) + 1
        first = line_start if end - line_start <= QUOTE_BYTES else max(line_start, start - _QUOTE_LEAD)
        return data[first : first + QUOTE_BYTES].partition(b"\n")[0].decode(errors="ignore").strip()
