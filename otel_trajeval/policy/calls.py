"""A tool call, as the checks see it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from otel_trajeval.model import Record, Step, ToolDefinition
from otel_trajeval.model.events import arguments_digest, field_of
from otel_trajeval.policy.findings import CannotCheck
from otel_trajeval.text.jsontext import digest, loads, parse_or_none


@dataclass(frozen=True, slots=True)
class Parameters:
    """What a tool takes."""

    names: frozenset[str] | None = None
    """None where they are unknown, or where it takes any."""
    defaults: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, definition: ToolDefinition) -> Self:
        schema = definition.parameters or {}
        if not isinstance(properties := schema.get("properties"), Mapping) or not properties:
            return cls()
        parts = {name: part for name, part in properties.items() if isinstance(part, Mapping)}
        defaults = {name: part["default"] for name, part in parts.items() if "default" in part}
        return cls(None if schema.get("additionalProperties") else frozenset(properties), defaults)


@dataclass(eq=False)
class Call:
    step: Step
    earliest_ns: int | None = None
    """The bounds on when it began. They are equal where the time is known."""
    latest_ns: int | None = None
    decision: Record | None = None
    parameters: Parameters = Parameters()

    @property
    def tool(self) -> str:
        return self.step.name

    @property
    def blocked(self) -> bool:
        return self.decision is not None and is_denial(self.decision)

    @property
    def ran(self) -> bool:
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

    @property
    def given(self) -> dict[str, Any]:
        """The arguments as they were passed."""
        if self._arguments is None:
            cause = "were not captured whole" if self.step.input_lost else "are not a JSON object"
            raise CannotCheck(f"the arguments of {self.tool} {cause}")
        return self._arguments

    @cached_property
    def result(self) -> Any:
        """Parsed where it is JSON. Raises CannotCheck where the trace lacks it."""
        if self.step.output_lost:
            raise CannotCheck(f"the result of {self.tool} was not captured whole")
        try:
            return loads(self.step.output)
        except ValueError:
            return self.step.output

    @cached_property
    def digest(self) -> str:
        """The same for equal arguments, whatever their order and spelling."""
        try:
            return arguments_digest(self.given)
        except (CannotCheck, RecursionError):
            return digest(self.step.input)

    @cached_property
    def digests(self) -> tuple[str, ...]:
        """As passed, with every default and with none: a framework may fill them in between the model and the tool."""
        spellings = [self.digest]
        if self.readable and (defaults := self.parameters.defaults):
            with suppress(RecursionError):
                full = {**defaults, **self.given}
                bare = {name: value for name, value in full.items() if name not in defaults or value != defaults[name]}
                spellings += arguments_digest(full), arguments_digest(bare)
        return tuple(dict.fromkeys(spellings))

    def require_outcome(self) -> None:
        """With neither a span nor a result, nothing shows that a call succeeded."""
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
