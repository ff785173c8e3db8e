"""A loaded policy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from otel_trajeval.model import Effect
from otel_trajeval.policy.document import Document, ToolRules
from otel_trajeval.policy.patterns import matches


@dataclass(frozen=True, eq=False)
class Policy:
    document: Document
    fingerprint: str
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    signing_key: bytes | None = field(default=None, repr=False)
    is_given: bool = True
    """False where there is no policy file, and so the document is empty."""

    def rules_for(self, tool: str) -> dict[str, ToolRules]:
        return {pattern: rules for pattern, rules in self.document.tools.items() if matches(pattern, tool)}

    def effect_of(self, tool: str) -> Effect | None:
        """The tool's own entry decides, and otherwise the first pattern that says. What may not be repeated writes."""
        entries = self.rules_for(tool)
        effects = {pattern: rules.effect for pattern, rules in entries.items() if rules.effect}
        if effects:
            return effects.get(tool) or next(iter(effects.values()))
        return "write" if any(rules.repeats_are_unsafe for rules in entries.values()) else None
