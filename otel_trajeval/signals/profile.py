"""Rule profiles, which tell a failed step from its output: their file format, their matching and their loading.

A profile is found by name or path, joined to those that it extends, and compiled so that one pass tries every rule.
"""

import os
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from otel_trajeval.errors import ConfigError, did_you_mean
from otel_trajeval.model import Category, RuleMatch, StepType
from otel_trajeval.util.json import fingerprint
from otel_trajeval.util.regex import RegexSet, checked_regex, compile_regex
from otel_trajeval.util.yaml import Strict, YamlFile

TOP_LEVEL_KEY = r"\J"
"""A pattern that begins with this matches at any top-level key of a JSON object, or of a Python dict's repr."""
_MAX_NESTING = 8


@cache
def _before_top_level_key() -> str:
    """Build the pattern that skips whole values. RE2 has no recursion, so each level of nesting is spelt out."""
    plain = r"""[^{}\[\]"']|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
    values = f"(?:{plain})*"
    for _ in range(_MAX_NESTING):
        values = rf"(?:{plain}|[{{\[]{values}[}}\]])*"
    return rf"\A\s*\{{(?:{values},)?\s*"


def _with_flags(pattern: str) -> bytes:
    """Make a rule's pattern ignore case, with ^ and $ meaning the ends of a line."""
    if pattern.startswith(TOP_LEVEL_KEY):
        pattern = _before_top_level_key() + pattern.removeprefix(TOP_LEVEL_KEY)
    return b"(?im)" + pattern.encode(errors="replace")


def compile_pattern(pattern: str) -> Any:
    """Compile a rule's pattern to search UTF-8 bytes. Raises ValueError with the reason if RE2 refuses it."""
    return compile_regex(_with_flags(pattern))


def _checked(pattern: str) -> str:
    checked_regex(pattern.removeprefix(TOP_LEVEL_KEY))
    return pattern


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Pattern = Annotated[str, StringConstraints(min_length=1, max_length=2000), AfterValidator(_checked)]
Patterns = Annotated[tuple[Pattern, ...], BeforeValidator(_listed)]


class Rule(Strict):
    """Patterns that mark a step's output as a warning or an error.

    Patterns ignore case. ^ and $ are the ends of a line; \\A and \\z are the ends of the output.
    """

    id: Annotated[str, StringConstraints(pattern=r"^[\w.-]{1,80}$")]
    description: str = ""
    priority: int = 50
    """Of the rules that match a step, the one with the highest priority sets its status."""
    scope: Annotated[tuple[StepType, ...], BeforeValidator(_listed), Field(min_length=1)] = ("tool",)
    patterns: Annotated[Patterns, Field(min_length=1)]
    exclusions: Patterns = ()
    """The rule is silent on an output that holds one of these."""
    names: Patterns = ()
    """If given, the tool or speaker must match one."""
    exclude_names: Patterns = ()
    max_length: int | None = Field(None, ge=1)
    """The rule is silent on longer outputs, which are more likely to discuss an error than to be one."""
    status: Literal["warning", "error"]
    categories: Annotated[tuple[Category, ...], BeforeValidator(_listed)] = ()
    examples: tuple[str, ...] = ()
    support: int | None = Field(None, ge=0)
    """How many outputs it matched when it was mined."""


class MinedOn(Strict):
    """The traffic that a profile was mined on, so that drift from it can be measured."""

    runs: int = 0
    outputs: int = 0
    expected_unlike: float = Field(0.0, ge=0, le=1)
    """The share of fresh traffic of the same kind that would belong to no cluster here."""
    clusters: tuple[Annotated[str, StringConstraints(pattern=r"^([0-9a-f]{4})+$")], ...] = ()
    """Each is the 16-bit hashes of one representative's tokens."""


class ProfileFile(Strict):
    """A profile as its author writes it, before the rules that it inherits are added."""

    description: str = ""
    extends: str | None = None
    """A shipped profile's name, or a path from this file's folder. A rule replaces an inherited one with its id."""
    disable: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    mined_on: MinedOn | None = None


QUOTE_BYTES = 240
_QUOTE_LEAD = 80


class Matcher:
    """Tries every rule on an output in one pass. Raises ValueError if the rules are too large to compile together."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = sorted(rules, key=lambda rule: (-rule.priority, rule.status != "error"))
        self._applicable = lru_cache(maxsize=1024)(self._applicable_to)
        # Rules for short outputs have a set of their own, which keeps the pass over long ones fast.
        self._longest_short = max((rule.max_length or 0 for rule in self._rules), default=0)
        self._for_short = _PatternSet(self._rules)
        self._for_long = _PatternSet([rule for rule in self._rules if rule.max_length is None])

    def match(self, text: str, type: StepType = "tool", name: str = "") -> tuple[RuleMatch, ...]:
        """Return the rules that match the output of such a step, highest priority first."""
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
        self._set = RegexSet(map(_with_flags, self._patterns))

    def found_in(self, data: bytes) -> set[str]:
        return {self._patterns[index] for index in self._set.found_in(data)}

    def quote(self, pattern: str, data: bytes) -> str:
        """Return the line on which the match ends, because a stack trace gives its cause last."""
        start, end = compile_pattern(pattern).search(data).span()
        end = start + len(data[start:end].rstrip())
        start = end if pattern.startswith(TOP_LEVEL_KEY) else start
        line_start = data.rfind(b"\n", 0, end) + 1
        first = line_start if end - line_start <= QUOTE_BYTES else max(line_start, start - _QUOTE_LEAD)
        return data[first : first + QUOTE_BYTES].partition(b"\n")[0].decode(errors="ignore").strip()


SHIPPED = Path(__file__).with_name("profiles")
MAX_RULES = 2000
MAX_EXTENDS = 16
_FOR_READERS = {"description", "examples", "support"}


class Profile:
    """A compiled set of rules, which is safe to share between threads.

    Raises:
        ValueError: The rules are too large to compile together.
    """

    def __init__(self, rules: Iterable[Rule], mined_on: MinedOn | None = None) -> None:
        self.rules = tuple(rules)
        self.mined_on = mined_on
        self.fingerprint = fingerprint([rule.model_dump(exclude=_FOR_READERS) for rule in self.rules])
        self.match = Matcher(self.rules).match


def load_profile(spec: str | None) -> Profile:
    """Load and compile a profile, as in `load_profile("default")`.

    Args:
        spec: A file's path, a shipped profile's name, or None for the default profile.

    Raises:
        ConfigError: The profile, or one that it extends, is missing or invalid.
    """
    spec = spec or "default"
    if spec in shipped_names():
        return _shipped(spec)
    path = Path(os.path.expanduser(spec))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if path.name == spec and not path.suffix and not path.exists():
        raise ConfigError(f"{spec}: no such file or shipped rule profile. {did_you_mean(spec, shipped_names())}")
    return _compiled(path)


def shipped_names() -> list[str]:
    """Return the names of the profiles that come with the package."""
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


@cache
def _shipped(name: str) -> Profile:
    return _compiled(SHIPPED / f"{name}.yaml")


def _compiled(path: Path) -> Profile:
    rules, mined_on = _read(path, ())
    try:
        return Profile(rules.values(), mined_on)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}.") from None


def _read(path: Path, descendants: tuple[Path, ...]) -> tuple[dict[str, Rule], MinedOn | None]:
    """Return a file's rules by id, with those that it inherits. `descendants` are the files that extend it."""
    file = YamlFile.read(path)
    written = file.parse(ProfileFile)
    if not (written.rules or written.extends or "rules" in written.model_fields_set):
        raise file.error((), "the profile is empty. Give it `rules`, or `extends: default`.")
    rules, mined_on = _inherited(file, written.extends, (*descendants, path.resolve()))
    for position, name in enumerate(written.disable):
        if rules.pop(name, None) is None:
            raise file.error(("disable", position), f"no inherited rule is called {name}. {did_you_mean(name, rules)}")
    own: dict[str, Rule] = {}
    for position, rule in enumerate(written.rules):
        if own.setdefault(rule.id, rule) is not rule:
            raise file.error(("rules", position), f"two rules are called {rule.id}. Rename one.")
    if len(rules | own) > MAX_RULES:
        raise file.error(("rules",), f"more than {MAX_RULES:,} rules. Merge some, or split the profile by service.")
    return rules | own, written.mined_on or mined_on


def _inherited(file: YamlFile, parent: str | None, chain: tuple[Path, ...]) -> tuple[dict[str, Rule], MinedOn | None]:
    if parent is None:
        return {}, None
    path = SHIPPED / f"{parent}.yaml" if parent in shipped_names() else file.path.parent / parent
    if not path.is_file():
        raise file.error(
            ("extends",), f"{parent} is no file or shipped profile. {did_you_mean(parent, shipped_names())}"
        )
    if path.resolve() in chain or len(chain) > MAX_EXTENDS:
        raise file.error(("extends",), f"profiles extend in a circle, or over {MAX_EXTENDS} deep. Cut the chain.")
    return _read(path, chain)
