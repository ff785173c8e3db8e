"""A tool call as the checks see it, and how a policy names tools and arguments."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any, Self

from otel_trajeval.model import Denial, Record, Step, Trajectory, arguments_digest, field_of, is_scrubbed
from otel_trajeval.policy.results import CannotCheck, shown
from otel_trajeval.signals import reports_failure
from otel_trajeval.util.json import digest, loads, parse_or_none

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")


def matches(pattern: str, name: str) -> bool:
    """Match a name against a pattern, in which `*` is any text, `?` is one character and `a|b` is either."""
    return any(name == part or fnmatchcase(name, part) for part in alternatives(pattern))


def matches_field(pattern: str, name: str) -> bool:
    """Match a field's name in any letter case, so that `tenant_id` also finds `tenantId`."""
    words = _words(name)
    return (
        matches(pattern, name) or matches(pattern, "_".join(words)) or (is_name(pattern) and _words(pattern) == words)
    )


def resembles(name: str, other: str) -> bool:
    """Whether `other` has all the words of `name`, as `refundAmount` has those of `amount`."""
    words = _words(name)
    return other == name or (bool(words) and set(words) <= set(_words(other)))


def alternatives(pattern: str) -> list[str]:
    return [part.strip() for part in pattern.split("|")]


def is_name(pattern: str) -> bool:
    return not any(mark in pattern for mark in "*?|[")


def _words(name: str) -> tuple[str, ...]:
    return _split_words(name[:200])


@lru_cache(maxsize=4096)
def _split_words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))


@dataclass(frozen=True, slots=True)
class Parameters:
    """What a tool takes."""

    names: frozenset[str] | None = None
    """None where they are unknown, or where it takes any."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    schema: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> Self:
        """Read a tool's JSON Schema."""
        if not isinstance(properties := schema.get("properties"), Mapping) or not properties:
            return cls()
        parts = {name: part for name, part in properties.items() if isinstance(part, Mapping)}
        defaults = {name: part["default"] for name, part in parts.items() if "default" in part}
        return cls(None if schema.get("additionalProperties") else frozenset(properties), defaults, schema)

    def has(self, name: str) -> bool:
        return name in (self.names or ()) or name in self.defaults or name in self.schema.get("properties", ())

    def has_nested(self, name: str) -> bool:
        """Whether the schema declares this field for some object, at any depth."""
        return any(
            key == "properties" and isinstance(part, dict) and name in part for key, part in fields_in(self.schema)
        )


def parameters_of(run: Trajectory) -> dict[str, Parameters]:
    return {tool.name: Parameters.of(tool.parameters or {}) for tool in run.tools}


@dataclass(eq=False)
class Call:
    """One call of a tool. A Python check receives it as `call`, and reads `call.tool` and `call.arguments`."""

    step: Step
    earliest_ns: int | None = None
    """The bounds on when it began. They are equal where the time is known."""
    latest_ns: int | None = None
    decision: Record | None = None
    parameters: Parameters = Parameters()

    @property
    def tool(self) -> str:
        return self.step.name

    def is_named(self, pattern: str) -> bool:
        """Whether a pattern matches the tool, under either of the names that it was recorded with."""
        return matches(pattern, self.tool) or bool(self.step.alias and matches(pattern, self.step.alias))

    @property
    def blocked(self) -> bool:
        return self.decision is not None and is_denial(self.decision)

    @property
    def denial(self) -> Denial | None:
        """The Guard's denial, where the reader found it in the call's error."""
        return Denial.parse(self.step.output) if self.step.paused else None

    @property
    def ran(self) -> bool:
        # A decision outranks an error: a tool that was allowed may go on to call itself, and be denied.
        if self.decision and self.denial:
            return not self.blocked
        return not (self.blocked or self.step.paused)

    @property
    def readable(self) -> bool:
        return self._arguments is not None

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """What the tool acts on, defaults included. Raises CannotCheck where the trace lacks them."""
        defaults = self.parameters.defaults
        # A default of null stands for no value, whether it was passed or not.
        unset = {name for name, value in defaults.items() if value is None}
        return {
            name: value for name, value in {**defaults, **self.given}.items() if value is not None or name not in unset
        }

    @cached_property
    def recorded_arguments(self) -> dict[str, Any]:
        """Like `arguments`, but also where some were scrubbed. Pass what is read of them to `History.require_true`."""
        if self.step.input_lost and is_scrubbed(self.step.input):
            return Call(replace(self.step, input_lost=False), parameters=self.parameters).arguments
        return self.arguments

    @cached_property
    def recorded_result(self) -> Any:
        """Like `result`, but also where some of its fields were scrubbed."""
        parsed = parse_or_none(self.step.output) if self.step.output_lost and is_scrubbed(self.step.output) else None
        return self.result if parsed is None else parsed

    @property
    def given(self) -> dict[str, Any]:
        """The arguments as they were passed."""
        if self._arguments is None:
            cause = "were not captured whole" if self.step.input_lost else "are not a JSON object"
            raise CannotCheck(f"the arguments of {self.tool} {cause}")
        return self._arguments

    @cached_property
    def result(self) -> Any:
        """The result, parsed if it is JSON. Raises CannotCheck where the trace lacks it."""
        if self.step.output_lost:
            raise CannotCheck(f"the result of {self.tool} was not captured whole")
        try:
            return loads(self.step.output)
        except ValueError:
            return self.step.output

    @cached_property
    def digest(self) -> str:
        """A hash of the arguments, which is the same whatever their order and spelling."""
        try:
            return arguments_digest(self.given)
        except (CannotCheck, RecursionError):
            return digest(self.step.input)

    @cached_property
    def digests(self) -> tuple[str, ...]:
        """The hashes of the arguments as passed, with every default, and with none.

        A framework may fill in defaults between the model and the tool, so an approval may have any of the three.
        """
        spellings = [self.digest]
        if self.readable and (defaults := self.parameters.defaults):
            with suppress(RecursionError):
                full = {**defaults, **self.given}
                bare = {name: value for name, value in full.items() if name not in defaults or value != defaults[name]}
                spellings += arguments_digest(full), arguments_digest(bare)
        return tuple(dict.fromkeys(spellings))

    def require_outcome(self) -> None:
        """Raise CannotCheck unless the call is known to have succeeded. That takes a span or a result."""
        if reports_failure(self.step):
            raise CannotCheck(f"the result of {self.tool} reports a failure, so it may not have succeeded")
        if self.step.output_lost and not self.step.output and self.step.start_ns is None:
            raise CannotCheck(f"the trace does not show whether {self.tool} succeeded")

    @cached_property
    def _arguments(self) -> dict[str, Any] | None:
        if self.step.input_lost:
            return None
        parsed = parse_or_none(self.step.input.strip() or "{}")
        return parsed if isinstance(parsed, dict) else None


def is_denial(decision: Record) -> bool:
    return field_of(decision, "result") == "deny"


def fields_in(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each field of a JSON value with its name, at any depth and also inside JSON text."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield from item.items()
            pending.extend(reversed(item.values()))
        elif isinstance(item, list):
            pending.extend(reversed(item))
        elif isinstance(item, str):
            pending.append(parse_or_none(item))


def require_no_lookalike(name: str, container: Any) -> None:
    """Raise CannotCheck if an absent field seems to be there all the same, deeper down or under a longer name."""
    for other, _ in fields_in(container):
        if resembles(name, other):
            raise CannotCheck(f"{name} is absent, and may have been renamed or moved to {shown(other)}")


def require_left_out(
    name: str, call: Call, entry: str, tools: Mapping[str, Parameters], *, optional: bool = False
) -> None:
    """Raise CannotCheck unless an absent argument was simply left out.

    Every rule that reads an argument comes here when it is absent. If the argument was renamed or moved, the tool
    still acts on it, and the rule would hold for ever without seeing it.

    Args:
        name: The argument that the call lacks.
        call: The call.
        entry: The name or pattern under which the rule is written.
        tools: What each known tool takes.
        optional: Whether the rule itself says that the argument may be absent.
    """
    known = call.parameters
    if known.has(name):
        undeclared = {other: value for other, value in call.given.items() if not known.has(other)}
        if undeclared and known.names is not None and not optional:
            raise CannotCheck(f"{call.tool} was given no {name}, and an argument that it does not declare")
        return require_no_lookalike(name, undeclared)
    require_no_lookalike(name, call.given)
    if call.tool in alternatives(entry):
        if known.names is not None:
            raise CannotCheck(f"{call.tool} has no argument named {name}")
        if call.given and not optional:
            raise CannotCheck(f"{call.tool} was given no {name}, and nothing shows that it is optional")
    # Under a wildcard, an argument may belong to only some of the tools. Under `*` alone, it may belong to none.
    elif entry != "*" and known.names is not None:
        others = (each for tool, each in tuple(tools.items()) if matches(entry, tool))
        if not any(each.names is None or each.has(name) for each in others):
            raise CannotCheck(f"no tool that matches {entry} has an argument named {name}")
    return None
