"""A tool call, as the checks see it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from otel_trajeval.model import Record, Step
from otel_trajeval.model.events import arguments_digest, field_of
from otel_trajeval.policy.findings import CannotCheck
from otel_trajeval.text.jsontext import digest, loads, parse_or_none


@dataclass(eq=False)
class Call:
    step: Step
    earliest_ns: int | None = None
    """The bounds on when it began. They are equal where the time is known."""
    latest_ns: int | None = None
    decision: Record | None = None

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

    @property
    def arguments(self) -> dict[str, Any]:
        """Raises CannotCheck where the trace lacks them."""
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
            return arguments_digest(self.arguments)
        except (CannotCheck, RecursionError):
            return digest(self.step.input)

    @cached_property
    def _arguments(self) -> dict[str, Any] | None:
        if self.step.input_lost:
            return None
        parsed = parse_or_none(self.step.input.strip() or "{}")
        return parsed if isinstance(parsed, dict) else None


def is_denial(decision: Record) -> bool:
    return field_of(decision, "result") == "deny"
